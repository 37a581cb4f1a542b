"""Refuses bad arguments at the switch, and not at the first step."""

from typing import Any, TypeAlias

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

import shardloss

Group: TypeAlias = ProcessGroup | DeviceMesh | None
ROUNDED = torch.bfloat16, torch.float16  # as `logits_dtype`


def check_options(**options: Any) -> None:
    """On meta tensors, a call computes nothing."""
    dtype = options.get("logits_dtype")
    head = torch.empty((1, 1), device="meta", dtype=dtype if dtype in ROUNDED else None)
    shardloss.linear_cross_entropy(head, head, head[0].long(), **options)


def check_group(group: object, most_dimensions: int = 1) -> None:
    if not isinstance(group, Group):
        raise TypeError(
            f"group must be a ProcessGroup, a DeviceMesh or None, got {type(group).__name__}"
        )
    if isinstance(group, DeviceMesh) and group.ndim > most_dimensions:
        raise ValueError(
            f"group has {group.ndim} dimensions. Pass the vocabulary's, such as mesh['tp']"
        )
