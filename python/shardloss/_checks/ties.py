"""Finds a `loss_fn` that ties tokens together. Its loss would depend on the head's chunks.

It watches the operations of the real call, and follows where the tokens lie in each tensor. Shapes
are all that it reads, so nothing waits for a device. Where it loses track, it reports nothing.
"""

import re
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardloss._checks.faults import WAY_OUT

# A range lists the tokens along the tensor's only dimension of that length. `...` stands for
# several tokens in an unknown layout. A string names the operation that has mixed them.
TokenMark: TypeAlias = range | EllipsisType | str | None

_ALONG_DIM = re.compile(
    r"(nan)?(sum|median)|prod|(a|arg|cum)?(min|max)|aminmax|(std|var)(_mean)?|mean|mode|kthvalue"
    r"|log(cum)?sumexp|(linalg_vector_)?norm|count_nonzero|cum(sum|prod)|(log_)?softmax"
    r"|sort|topk|roll"
)
_PRODUCTS = ("dot", "vdot", "mv", "addmv", "mm", "addmm", "bmm", "baddbmm")
_RESIZING = ("cat", "index", "nonzero", "repeat", "repeat_interleave")  # lengths match by chance
_INDEXING = ("index", "index_select", "index_put", "index_copy", "gather", "scatter", "take")


class Operation(NamedTuple):
    name: str  # without the underscores of private and in-place variants
    arguments: dict[str, Any]
    operands: list[Tensor]
    is_pointwise: bool


def _combined_dims(op: Operation, tensor: Tensor) -> Sequence[int]:
    """Return the dimensions of an operand along which `op` combines elements."""
    every = range(tensor.dim())
    if _ALONG_DIM.fullmatch(op.name) and tensor.dim():
        dims = op.arguments.get("dim", op.arguments.get("dims"))
        return [every[dim] for dim in ([dims] if isinstance(dims, int) else dims or every)]
    if op.name in _PRODUCTS:
        *_, left, right = op.operands
        return [*every[-1:]] * (tensor is left) + [*every[-2:][:1]] * (tensor is right)
    if op.name == "native_layer_norm":
        return every[-len(op.arguments["normalized_shape"]) :]
    return every if op.arguments.get("reduction") else ()  # as in F.mse_loss


def _moved(op: Operation, tensor: Tensor, tokens: range, axis: int, out: Tensor) -> range | None:
    """Return the tokens of `out`, where `op` picks from their `axis` or adds to it."""
    given = op.arguments
    before = None
    is_along = isinstance(given.get("dim"), int) and given["dim"] % tensor.dim() == axis
    if op.name == "slice" and is_along:
        return tokens[given["start"] : given["end"] : given["step"]]
    if op.name == "select" and is_along:
        return tokens[given["index"] :][:1]
    if op.name == "flip" and axis in (dim % tensor.dim() for dim in given["dims"]):
        return tokens[::-1]
    if op.name == "constant_pad_nd":
        before = [*given["pad"][::2], *[0] * tensor.dim()][tensor.dim() - 1 - axis]
    elif op.name == "cat" and is_along:
        place = [piece is tensor for piece in op.operands].index(True)
        before = sum(piece.shape[axis] for piece in op.operands[:place] if piece.numel())
    if before is None or tokens.step != 1:
        return None
    return range(tokens.start - before, tokens.start - before + out.shape[axis])


class TieWatcher(TorchDispatchMode):
    """A context around a call on `tensors`, whose first dimension holds a chunk's tokens."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self.chunk = range(len(tensors[0]))
        self.marks: dict[Tensor, TokenMark] = dict.fromkeys(tensors, self.chunk)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Leave a compiled function compiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or "foreach" in func.name():
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # in which composite operations arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__.strip("_")
        schema = func._schema
        arguments = {argument.name: argument.default_value for argument in schema.arguments}
        arguments.update(zip(list(arguments), args, strict=False), **kwargs)
        operands = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        op = Operation(
            name, arguments, operands, torch.Tag.pointwise in func.tags or name == "copy"
        )
        for out in tree_leaves(result):
            if type(out) is Tensor and not out.is_nested:
                self.marks[out] = mark = self._mark(op, out)
                if schema.is_mutable and out._base is not None and isinstance(mark, str):
                    self.marks[out._base] = mark
        return result

    def _passed_on(self, op: Operation, tensor: Tensor, mark: TokenMark, out: Tensor) -> TokenMark:
        """Return what one operand's tokens make of `out`."""
        if isinstance(mark, range) and len(mark) == 1 < len(self.chunk):  # it is all one token's
            return mark if out.numel() <= tensor.numel() else None
        combined = _combined_dims(op, tensor)
        if isinstance(mark, range) and tensor.shape.count(len(mark)) == 1:
            axis = tensor.shape.index(len(mark))
            if axis in combined:
                return op.name
            moved = _moved(op, tensor, mark, axis, out)
            # Where `cat` makes more than the chunk, its other pieces may be tokens too.
            if moved is not None and (op.name != "cat" or len(moved) == len(self.chunk)):
                return moved or None
            if out.shape.count(len(mark)) == 1 and op.name not in _RESIZING:
                before = out.shape[: out.shape.index(len(mark))].numel()
                if "view" not in op.name or before == tensor.shape[:axis].numel():
                    return mark
        if len(self.chunk) == 1:
            return None
        if len(combined) == tensor.dim() > 0:
            return op.name
        is_masked = any(operand.dtype == torch.bool for operand in op.operands[1:])
        return ... if is_masked or out.numel() >= tensor.numel() else None

    def _mark(self, op: Operation, out: Tensor) -> TokenMark:
        marked = [(tensor, mark) for tensor in op.operands if (mark := self.marks.get(tensor))]
        if op.name.endswith("_like"):  # which reads only the shape
            return next((mark for _, mark in marked if mark == self.chunk), None)
        factor = op.arguments.get("other")
        is_dropped = op.name == "mul" and not isinstance(factor, Tensor) and factor == 0
        if is_dropped or op.name == "zero" or op.name.startswith("new_"):
            return None
        if mixed := [(tensor, mark) for tensor, mark in marked if isinstance(mark, str)]:
            # Such indices may only move tokens, as when a sort is undone.
            moves = op.name in _INDEXING and any(x.dtype == torch.int64 for x, _ in mixed)
            return None if moves else mixed[0][1]
        if op.is_pointwise and len({mark for _, mark in marked} - {...}) > 1:
            return op.name
        marks = {self._passed_on(op, *operand, out) for operand in marked}
        known = marks - {None, ...} or marks - {None}
        if op.name in known:
            return op.name
        return known.pop() if len(known) == 1 else None

    def check(self, losses: Tensor) -> None:
        """Raise if the call's `losses` mix its tokens."""
        mark = self.marks.get(losses)
        if isinstance(mark, range) and len(mark) == len(losses) and mark != self.chunk:
            mark = "a shift or a flip"
        if isinstance(mark, str):
            raise ValueError(
                f"loss_fn ties tokens together: it applies {mark} across the tokens of its chunk, "
                "so the result would depend on chunk_size. Whiten or average per_token tensors "
                "before the call. For a loss over whole sequences, use linear_token_stats" + WAY_OUT
            )
