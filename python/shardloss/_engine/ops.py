"""Passes as custom ops, for `torch.compile`, other tracers and tensor subclasses.

An op holds its collective, and looks up its rank when it runs: ranks share compile caches, and
the fused head's loop has a length that depends on the token count.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.options import OPTION_TYPES, Options
from shardloss._contract.plan import Tokens
from shardloss._contract.revision import REVISION
from shardloss._engine.call import NO_OTHERS, Call, Others

_PLAIN = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {bool: "bool", str: "str", int: "SymInt", float: "float"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}  # type: ignore[misc]
_NUMBERS = tuple(name for name, kind in OPTION_TYPES.items() if kind in (float, float | None))
_CALL_ARGUMENTS = (
    "Tensor target",
    "Tensor? weight",
    "Tensor? token_temperature",
    *(f"Tensor? {name}" for name in ("token_ids", *Others._fields[1:])),
    "Tensor? scheduled",
    "str groups",
    "int revision",
    *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in OPTION_TYPES.items()),
)


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether the kernels cannot just be handed these tensors' memory."""
    if torch.compiler.is_dynamo_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg()):
            return True
    has_modes = _torch_private.mode_count() and _torch_private.tracing_modes()
    return bool(has_modes or _torch_private.pre_dispatch())


def with_schedule(call: Call) -> Call:
    """Moves numbers that Dynamo treats as variables into a tensor.

    As arguments of an op they would tie the graph to their values.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    numbers = [getattr(call.options, name) for name in _NUMBERS]
    varying = [n for n, x in zip(_NUMBERS, numbers) if x is not None and not has_static_value(x)]  # noqa: B905
    if not varying:
        return call
    one = torch.ones((), dtype=torch.float64, device="cpu")
    scheduled = torch.stack([one * (0.0 if number is None else number) for number in numbers])
    marks: dict[str, Any] = dict.fromkeys(varying, -1.0)
    options = call.options._replace(**marks)
    return Call(options, call.tokens, call.group, call.batch_groups, scheduled, call.others)


def _flatten(call: Call) -> tuple[Any, ...]:
    names = ["" if each is None else each.group_name for each in (call.group, *call.batch_groups)]
    return *call.tokens, *call.others, call.scheduled, " ".join(names), REVISION, *call.options


def _unflatten(arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """Returns the call, and the op's own arguments."""
    count = len(arguments) - len(_CALL_ARGUMENTS)
    given = iter(arguments[count:])
    tokens = Tokens._make(islice(given, len(Tokens._fields)))
    others = Others._make(islice(given, len(Others._fields)))
    others = others if any(each is not None for each in others) else NO_OTHERS
    scheduled, names, _, *options = given
    own, *batch = names.split(" ")
    group = _torch_private.group_named(own) if own else None
    batch_groups = tuple(map(_torch_private.group_named, batch))
    return Call(Options(*options), tokens, group, batch_groups, scheduled, others), arguments[
        :count
    ]


def _runnable(call: Call) -> Call:
    options = call.options
    if call.scheduled is not None:
        numbers = zip(_NUMBERS, call.scheduled.tolist(), strict=True)
        options = options._replace(**{n: x for n, x in numbers if getattr(options, n) == -1.0})
    # A compiler may drop a `contiguous()` that it takes for a mere matter of layout.
    tokens = Tokens._make(None if tensor is None else tensor.contiguous() for tensor in call.tokens)
    return Call(options, tokens, call.group, call.batch_groups, None, call.others)


def _refuse_gradient(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError(
        "shardloss does not support a backward pass through a graph that was traced below "
        "autograd, as make_fx's are. Trace the backward pass too, or pass pre_dispatch=True"
    )


def _signature(arguments: str) -> str:
    return f"({arguments}, {', '.join(_CALL_ARGUMENTS)})"


class Op:
    """`body(call, *arguments)` as an op that tracers record whole. It has no gradient of its own.

    `body` and `fake` return `results` tensors, of which any may be None.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        results: int,
        body: Callable[..., Sequence[Tensor | None]],
        fake: Callable[..., Sequence[Tensor | None]],
        communicates: bool = True,
    ) -> None:
        def run(*flat: Any) -> Any:
            call, own = _unflatten(flat)
            return packed(body(_runnable(call), *own))

        def run_fake(*flat: Any) -> Any:
            call, own = _unflatten(flat)
            return packed(fake(call, *own))

        def packed(tensors: Sequence[Tensor | None]) -> Any:
            return tuple(tensors) if results > 1 else tensors[0]

        def define(name: str, *tags: torch.Tag) -> Any:
            schema = f"{_signature(arguments)} -> ({', '.join(['Tensor'] * results)})"
            op = torch.library.custom_op(
                f"shardloss::{name}", run, mutates_args=(), schema=schema, tags=tags
            )
            op.register_fake(run_fake)
            op.register_autograd(_refuse_gradient)
            overload = getattr(torch.ops.shardloss, name).default
            return torch.fx.node.has_side_effect(overload) if communicates else overload

        self.capturable = define(name)
        # A CUDA graph would freeze what this one reads on the host.
        self.uncaptured = define(f"{name}_uncaptured", torch.Tag.cudagraph_unsafe)

    def __call__(self, call: Call, *arguments: Any) -> Any:
        reads_on_host = call.scheduled is not None or call.options.skip_ignored
        op = self.uncaptured if reads_on_host else self.capturable
        return op(*arguments, *_flatten(call))


class Differentiable:
    """`body(call, *arguments)`, an autograd function over `Op`s, as one op.

    Dynamo and export record just this op. Whatever runs or lowers their graph steps into it, and
    finds the same autograd function as an eager call does.
    """

    def __init__(self, name: str, arguments: str, body: Callable[..., Sequence[Tensor]]) -> None:
        def run(*flat: Any) -> list[Tensor]:
            call, own = _unflatten(flat)
            if call.scheduled is not None and not is_traced(call.scheduled):
                call = _runnable(call)
            return list(body(call, *own))

        schema, tags = f"{_signature(arguments)} -> Tensor[]", (torch.Tag.pt2_compliant_tag,)
        torch.library.define(f"shardloss::{name}", schema, tags=tags)
        torch.library.impl(f"shardloss::{name}", "CompositeImplicitAutograd", run)
        self.op = torch.fx.node.has_side_effect(getattr(torch.ops.shardloss, name).default)

    def __call__(self, call: Call, *arguments: Any) -> Sequence[Tensor]:
        if torch.compiler.is_dynamo_compiling():
            call = with_schedule(call)
        results: Sequence[Tensor] = self.op(*arguments, *_flatten(call))
        return results
