"""What ranks need that share a GPU, and so use gloo."""

from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import GroupName, _resolve_process_group


def _all_gather(input: Tensor, ranks: int, group: GroupName | ProcessGroup) -> Tensor:
    gathered = input.new_empty((ranks * len(input), *input.shape[1:]))
    group = _resolve_process_group(group) if isinstance(group, str) else group
    dist.all_gather_into_tensor(gathered, input.contiguous(), group=group)
    return gathered


@cache
def stage_gathers_on_the_host() -> torch.library.Library:
    """Replace DTensor's all-gather, which hands gloo a device pointer and so ends the process."""
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", _all_gather, "CUDA")
    return library
