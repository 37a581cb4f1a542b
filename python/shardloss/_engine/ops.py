"""Passes as custom ops, for `torch.compile`, other tracers and tensor subclasses.

An op holds its collective, and looks up its rank when it runs: ranks share compile caches, and
the fused head's loop has a length that depends on the token count.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._contract.options import OPTION_TYPES, as_keywords, from_keywords
from shardloss._contract.revision import REVISION
from shardloss._contract.tensors import Outputs, Support, Targets
from shardloss._engine.call import Call, Scheduled
from shardloss._engine.kinds import KINDS

UPSTREAM = (
    "Tensor saved, Tensor? of_value, Tensor? of_logsumexp, Tensor? of_entropy, Tensor? totals"
)
_RESULTS = max(len(kind.Results._fields) for kind in KINDS.values())
OUTPUTS = _RESULTS + 2
_PLAIN = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {bool: "bool", str: "str", int: "SymInt", float: "float", torch.dtype: "ScalarType"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}  # type: ignore[misc]
_CALL_ARGUMENTS = (
    "Tensor target",
    *(f"Tensor? {name}" for name in ("weight", "token_temperature", "token_ids", "teacher")),
    *(f"Tensor? {name}" for name in ("support", "support_offsets", "scheduled_values")),
    "str scheduled_names",
    "str groups",
    "int revision",
    *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in OPTION_TYPES.items()),
)


def records_autograd() -> bool:
    """Whether a tracer is at work above autograd, as those of `torch.compile` and export are."""
    return torch.compiler.is_dynamo_compiling() or _torch_private.pre_dispatch()


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether the kernels cannot just be handed these tensors' memory."""
    if torch.compiler.is_dynamo_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg()):
            return True
    has_modes = _torch_private.mode_count() and _torch_private.tracing_modes()
    return bool(has_modes or _torch_private.pre_dispatch())


def fake_outputs(call: Call, dtype: torch.dtype) -> Outputs:
    like = call.targets.target.new_empty(0, dtype=torch.promote_types(dtype, torch.float32))
    return KINDS[call.options.kind].fake(call, like)


def _padded(results: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return *results, *[None] * (_RESULTS - len(results))


def _unpadded(call: Call, results: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    return results[: len(KINDS[call.options.kind].Results._fields)]


def flatten(outputs: Outputs) -> tuple[Tensor | None, ...]:
    """As an op returns them: `OUTPUTS` tensors, whatever the kind."""
    return outputs.saved, outputs.totals, *_padded(outputs.results)


def unflatten(call: Call, tensors: Sequence[Any]) -> Outputs:
    saved, totals, *results = tensors
    return Outputs(KINDS[call.options.kind].Results(*_unpadded(call, results)), saved, totals)


def _with_schedule(call: Call) -> Call:
    """Moves numbers that Dynamo treats as variables into a tensor.

    As arguments of an op they would tie the graph to their values.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    given = as_keywords(call.options)
    names = [n for n, x in given.items() if isinstance(x, float) and not has_static_value(x)]
    if not names:
        return call
    one = torch.ones((), dtype=torch.float64, device="cpu")
    values = torch.stack([one * given.pop(name) for name in names])
    return call._replace(options=from_keywords(given), scheduled=Scheduled(tuple(names), values))


def _flatten_call(call: Call) -> tuple[Any, ...]:
    names, values = call.scheduled or ((), None)
    groups = ["" if each is None else each.group_name for each in (call.group, *call.batch_groups)]
    tensors = *call.targets, call.ids, call.teacher, *(call.support or (None, None)), values
    return (
        *tensors,
        " ".join(names),
        " ".join(groups),
        REVISION,
        *as_keywords(call.options).values(),
    )


def _unflatten_call(arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """Returns the call, and the op's own arguments."""
    own, given = arguments[: -len(_CALL_ARGUMENTS)], arguments[-len(_CALL_ARGUMENTS) :]
    target, weight, temperature, ids, teacher, support, offsets, *rest = given
    values, names, groups, _, *options = rest
    group, *batch_groups = (_torch_private.group_named(n) if n else None for n in groups.split(" "))
    return Call(
        from_keywords(dict(zip(OPTION_TYPES, options, strict=True))),
        Targets(target, weight, temperature),
        group,
        tuple(filter(None, batch_groups)),
        ids,
        teacher,
        None if values is None else Scheduled(tuple(names.split()), values),
        None if support is None else Support(support, offsets),
    ), own


def _runnable(call: Call) -> Call:
    options = call.options
    if call.scheduled is not None:
        numbers = zip(call.scheduled.names, call.scheduled.values.tolist(), strict=True)
        options = from_keywords(as_keywords(options) | dict(numbers))
    # A compiler may drop a `contiguous()` that it takes for a mere matter of layout.
    targets = Targets._make(None if each is None else each.contiguous() for each in call.targets)
    support = call.support and Support._make(each.contiguous() for each in call.support)
    return call._replace(options=options, targets=targets, scheduled=None, support=support)


def _refuse_gradient(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError(
        "shardloss does not support a backward pass through a graph that was traced below "
        "autograd, as make_fx's are. Trace the backward pass too, or pass pre_dispatch=True"
    )


def _schema(arguments: str, results: int) -> str:
    return f"({arguments}, {', '.join(_CALL_ARGUMENTS)}) -> ({', '.join(['Tensor'] * results)})"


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
            call, (_, *own) = _unflatten_call(flat)
            return packed(body(_runnable(call), *own))

        def run_fake(*flat: Any) -> Any:
            call, (_, *own) = _unflatten_call(flat)
            return packed(fake(call, *own))

        def packed(tensors: Sequence[Tensor | None]) -> Any:
            return tuple(tensors) if results > 1 else tensors[0]

        def define(name: str, *tags: torch.Tag) -> Any:
            schema = _schema(f"Tensor distinct, {arguments}", results)
            op = torch.library.custom_op(
                f"shardloss::{name}", run, mutates_args=(), schema=schema, tags=tags
            )
            op.register_fake(run_fake)
            op.register_autograd(_refuse_gradient)
            overload = getattr(torch.ops.shardloss, name).default
            return torch.fx.node.has_side_effect(overload) if communicates else overload

        self.body = body
        self.capturable = define(name)
        # A CUDA graph would freeze what this one reads on the host.
        self.uncaptured = define(f"{name}_uncaptured", torch.Tag.cudagraph_unsafe)

    def __call__(self, call: Call, *arguments: Any) -> Any:
        reads_on_host = call.scheduled is not None or call.options.head.skip_ignored
        op = self.uncaptured if reads_on_host else self.capturable
        # torch 2.11 merges equal calls despite their side effects, perhaps on one rank alone. It
        # never takes two results of `torch.empty` for equal.
        distinct = torch.empty(0, device=call.targets.target.device)
        return op(distinct, *arguments, *_flatten_call(call))

    def run(self, call: Call, *arguments: Any) -> Any:
        """Return the only result, without going through the op if no tracer is at work."""
        if is_traced(*(argument for argument in arguments if isinstance(argument, Tensor))):
            return self(call, *arguments)
        return self.body(call, *arguments)[0]


class Differentiable:
    """`body(call, *arguments)`, an autograd function over `Op`s, as one op.

    Dynamo and export record just this op. Whatever runs or lowers their graph steps into it, and
    finds the same autograd function as an eager call does.
    """

    def __init__(self, name: str, arguments: str, body: Callable[..., Sequence[Any]]) -> None:
        def run(*flat: Any) -> tuple[Tensor | None, ...]:
            call, own = _unflatten_call(flat)
            if call.scheduled is not None and not is_traced(call.scheduled.values):
                call = _runnable(call)
            return _padded(body(call, *own))

        schema, tags = _schema(arguments, _RESULTS), (torch.Tag.pt2_compliant_tag,)
        torch.library.define(f"shardloss::{name}", schema, tags=tags)
        torch.library.impl(f"shardloss::{name}", "CompositeImplicitAutograd", run)
        self.body = body
        self.op = torch.fx.node.has_side_effect(getattr(torch.ops.shardloss, name).default)

    def __call__(self, call: Call, *arguments: Any) -> Sequence[Tensor | None]:
        if torch.compiler.is_dynamo_compiling():
            call = _with_schedule(call)
        return _unpadded(call, self.op(*arguments, *_flatten_call(call)))

    def run(self, call: Call, *arguments: Any) -> Tensor:
        """Return the only result, without going through the op if no tracer would record it."""
        return (self if records_autograd() else self.body)(call, *arguments)[0]  # type: ignore[return-value]
