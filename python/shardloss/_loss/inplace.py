"""`inplace_backward`: whether anything else will read the logits once the gradient is written.

Autograd's version counter cannot tell, because DTensor's views, compiled graphs and saved-tensor
hooks go around it. So the graph is asked. A reader is either the logits' producer, which is
inspected, or was recorded after that producer, and is made to run before the loss's backward.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from shardloss._loss.strides import overlaps_itself
from shardloss._torch_private import local_of, saved_tensor_hooks, shares_memory


def _nodes(names: str) -> frozenset[str]:
    return frozenset(f"{name}Backward{n}" for name in names.split() for n in ("", 0, 1, 2))


# Their result may share their input's memory, and they save neither. Ours set `ctx.is_view`.
_VIEWS = _nodes(
    "Alias AsStrided Expand Permute ReshapeAlias Select Slice Split SplitWithSizes Squeeze T "
    "Transpose Unbind Unfold UnsafeView Unsqueeze View Redistribute _FromTorchTensor "
    "_ToTorchTensor"
)
_SAVES_NO_RESULT = _nodes(
    "Add Addmm Baddbmm Bmm Cat Clone Div Index Linear MaskedFill Mm Mul Sub ToCopy"
)
_KEY = "shardloss: overwritten by"


def _may_keep_result(function: Any, logits: Tensor) -> bool:
    """For a Python autograd function, such as a trainer's linear layer or a compiled graph."""
    saved = [tensor for tensor in function._raw_saved_tensors if tensor is not None]
    held = [*(tensor.data for tensor in saved), *vars(function).values()]
    return any(tensor.unpack_hook is not None for tensor in saved) or shares_memory(held, logits)


def _is_sole_owner(logits: Tensor, wrappers: list[Tensor], producer: Any) -> bool:
    """Return whether no tensor shares the memory but the logits and those that they view."""
    views = [logits, *map(local_of, [*wrappers, getattr(producer, "variable", logits)])]
    bases = [view._base for view in views if view._base is not None]
    known = [*views, *(base for base in bases if base.grad_fn in (None, producer))]
    if any(isinstance(tensor, torch.nn.Parameter) for tensor in known):
        return False
    owners = {tensor._cdata for tensor in known if shares_memory(tensor, logits)}
    storage = logits.untyped_storage()  # itself one user
    return bool(torch._C._storage_Use_Count(storage._cdata) == len(owners) + 1)


class Claim:
    """A loss's right to overwrite its logits. Each producer grants one at a time."""

    def __init__(self, logits: Tensor, producer: Any) -> None:
        self.logits = weakref.ref(logits)
        self.producer = producer

    def take(self, logits: Tensor, wrappers: list[Tensor]) -> bool:
        """In backward, return whether the gradient may overwrite the unpacked `logits`."""
        producer, self.producer = self.producer, None
        if producer is None or self.logits() is not logits:
            return False
        if torch._C._autograd._get_current_graph_task_keep_graph():
            return False
        wrappers = [wrapper for wrapper in wrappers if shares_memory(wrapper, logits)]
        if type(producer).__name__ not in _SAVES_NO_RESULT:
            is_function = isinstance(producer, torch.autograd.function.BackwardCFunction)
            if is_function and _may_keep_result(producer, logits):
                return False
            if not _is_sole_owner(logits, wrappers, producer):
                return False
        # For a reader in some later backward pass.
        torch.autograd.graph.increment_version([logits, *wrappers])
        return True


def claim(ctx: Any, logits: Tensor, teacher: Tensor | None) -> Claim | None:
    """In forward, return a claim if the graph allows one. `ctx` is the loss's node."""
    if not ctx.next_functions or saved_tensor_hooks() is not None:
        return None
    if overlaps_itself(logits) or shares_memory(teacher, logits):
        return None
    producer = ctx.next_functions[0][0]
    while type(producer).__name__ in _VIEWS or getattr(producer, "is_view", False):
        producer = producer.next_functions[0][0]
    name = type(producer).__name__
    is_leaf = name == "AccumulateGrad" and not isinstance(producer.variable, torch.nn.Parameter)
    is_function = isinstance(producer, torch.autograd.function.BackwardCFunction)
    if not (name in _SAVES_NO_RESULT or name == "CopySlices" or is_leaf or is_function):
        return None
    earlier = producer.metadata.get(_KEY, lambda: None)()
    if earlier is not None and earlier.producer is not None:
        return None
    granted = Claim(logits, producer)
    producer.metadata[_KEY] = weakref.ref(granted)
    # Of the nodes that are ready, autograd runs the one with the highest number.
    ctx._set_sequence_nr(0 if is_leaf else producer._sequence_nr())
    return granted
