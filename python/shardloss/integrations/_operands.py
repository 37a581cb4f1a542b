"""Checks and conversions of what the adapters pass to shardloss's functions, and get back."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import shardloss
from shardloss._dtensor.guard import admitted

Tree = TypeVar("Tree")  # a tensor, None, or tuples, lists and dictionaries of such things
ROUNDED = torch.bfloat16, torch.float16  # as `logits_dtype`


def check_options(**options: Any) -> None:
    """Refuse bad options now, and not at the first step. A meta call computes nothing."""
    dtype = options.get("logits_dtype")
    head = torch.empty((1, 1), device="meta", dtype=dtype if dtype in ROUNDED else None)
    shardloss.linear_cross_entropy(head, head, head[0].long(), **options)


def map_tensors(function: Callable[..., Tensor], tree: Tree, kind: type = Tensor) -> Tree:
    return tree_map_only(kind, function, tree)  # type: ignore[no-any-return]


def moved(tree: Tree, device: torch.device) -> Tree:
    return map_tensors(lambda tensor: tensor.to(device), tree)


def plain(tree: Tree) -> Tree:
    """Return the tree with whole tensors in place of its DTensors."""

    def gather(tensor: DTensor) -> Tensor:
        whole = tensor.full_tensor()
        # Models change these in place, which autograd forbids for the view that DTensor returns.
        return whole.clone() if whole.requires_grad else whole

    return map_tensors(gather, tree, DTensor)


def autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def matmul_dtype(input: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(input.device.type) if autocasts(input) else input.dtype


def matched(parameters: Tree, input: Tensor) -> Tree:
    """Convert those of a head's parameters whose dtype the head would refuse beside `input`."""

    def convert(parameter: Tensor) -> Tensor:
        if autocasts(input) or parameter.dtype in (input.dtype, torch.float32):
            return parameter
        return admitted(parameter).to(input.dtype)

    return map_tensors(convert, parameters)
