"""Passes as custom ops, for `torch.compile`, other tracers and tensor subclasses.

An op holds its collective, and looks up its rank when it runs: ranks share compile caches, and
the fused head's loop has a length that depends on the token count.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._buffer import tensors
from shardloss._buffer.options import OPTION_TYPES, Options
from shardloss._buffer.tensors import Outputs, Results, Targets
from shardloss._loss.call import Call
from shardloss._loss.revision import REVISION

UPSTREAM = (
    "Tensor saved, Tensor? of_value, Tensor? of_logsumexp, Tensor? of_entropy, Tensor? totals"
)
RESULTS = len(Results._fields)
OUTPUTS = RESULTS + 2
_PLAIN = (Tensor, torch.nn.Parameter)
_SCHEMA_TYPES = {bool: "bool", str: "str", int: "SymInt", float: "float", torch.dtype: "ScalarType"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}  # type: ignore[misc]
_CALL_TENSORS = (
    "weight token_temperature token_ids teacher support support_offsets scheduled_values"
)
_CALL_ARGUMENTS = (
    "Tensor target",
    *(f"Tensor? {name}" for name in _CALL_TENSORS.split()),
    "str groups",
    "int revision",
    *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in OPTION_TYPES.items()),
)


def records_autograd() -> bool:
    """Whether a tracer is at work above autograd, as those of `torch.compile` and export are."""
    return torch.compiler.is_dynamo_compiling() or _torch_private.pre_dispatch()


def is_traced(*arguments: Tensor | None) -> bool:
    """Whether the kernels cannot just be handed these tensors' memory."""
    if torch.compiler.is_dynamo_compiling():
        return True
    for tensor in arguments:
        if tensor is not None and (type(tensor) not in _PLAIN or tensor.is_neg()):
            return True
    has_modes = _torch_private.mode_count() and _torch_private.tracing_modes()
    return bool(has_modes or _torch_private.pre_dispatch())


def fake_outputs(call: Call, dtype: torch.dtype) -> Outputs:
    """Return empty outputs, for logits of this `dtype`."""
    options = call.options
    target = call.targets.target
    like = target.new_empty(0, dtype=torch.promote_types(dtype, torch.float32))
    if options.kind == "distillation":
        return tensors.new_distilled(like, target, options.reduction, options.cross_entropy)
    outputs = tensors.new_outputs(like, target, options)
    if call.ids is not None:
        logprobs, saved = tensors.new_id_results(like, call.ids)
        return Outputs(outputs.results._replace(value=logprobs), saved)
    if options.k:
        logprobs, ids = tensors.new_top(like, target, options.k)
        return Outputs(Results(logprobs, ids=ids), outputs.saved)
    return outputs


def flatten(outputs: Outputs) -> tuple[Tensor | None, ...]:
    return outputs.saved, outputs.totals, *outputs.results


def unflatten(flat: Sequence[Any]) -> Outputs:
    saved, totals, *results = flat
    return Outputs(Results(*results), saved, totals)


def _with_schedule(call: Call) -> Call:
    """Move the numbers that Dynamo treats as variables into a tensor.

    As arguments of an op they would tie the graph to their values.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    given = {name: getattr(call.options, name) for name in OPTION_TYPES}
    names = [n for n, x in given.items() if isinstance(x, float) and not has_static_value(x)]
    if not names:
        return call
    one = torch.ones((), dtype=torch.float64, device="cpu")
    values = torch.stack([one * given.pop(name) for name in names])
    return call._replace(
        options=Options(**given)._replace(scheduled=" ".join(names)), scheduled_values=values
    )


def _flatten_call(call: Call) -> tuple[Any, ...]:
    groups = ["" if g is None else g.group_name for g in (call.group, *call.batch_groups)]
    return *call.tensors(), call.scheduled_values, " ".join(groups), REVISION, *call.options


def _unflatten_call(arguments: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
    """Return the call, and the op's other arguments."""
    first = -len(_CALL_ARGUMENTS)
    *of_call, values, groups, _ = arguments[first : -len(OPTION_TYPES)]
    group, *batch_groups = (_torch_private.group_named(n) if n else None for n in groups.split(" "))
    call = Call(
        Options(*arguments[-len(OPTION_TYPES) :]),
        Targets(of_call[0]),
        group,
        tuple(filter(None, batch_groups)),
        scheduled_values=values,
    )
    return call.with_tensors(of_call), arguments[:first]


def _runnable(call: Call) -> Call:
    if call.scheduled_values is not None:
        numbers = dict(
            zip(call.options.scheduled.split(), call.scheduled_values.tolist(), strict=True)
        )
        call = call._replace(
            options=call.options._replace(**numbers, scheduled=""), scheduled_values=None
        )
    # A compiler may drop a `contiguous()` that it takes for a mere matter of layout.
    dense = [x if x is None or x is call.teacher else x.contiguous() for x in call.tensors()]
    return call.with_tensors(dense)


def _refuse_gradient(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError(
        "shardloss does not support a backward pass through a graph that was traced below "
        "autograd, as make_fx's are. Trace the backward pass too, or pass pre_dispatch=True"
    )


def _schema(arguments: str, results: int) -> str:
    return f"({arguments}, {', '.join(_CALL_ARGUMENTS)}) -> ({', '.join(['Tensor'] * results)})"


class Op:
    """`body(call, *arguments)` as an op that tracers record whole. It has no gradient of its own.

    `body` and `fake` return a tensor, or a tuple of `results` tensors, of which any may be None.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        body: Callable[..., Any],
        fake: Callable[..., Any],
        results: int = 1,
        communicates: bool = True,
    ) -> None:
        def run(distinct: Tensor, *flat: Any) -> Any:
            call, others = _unflatten_call(flat)
            return body(_runnable(call), *others)

        def run_fake(distinct: Tensor, *flat: Any) -> Any:
            call, others = _unflatten_call(flat)
            return fake(call, *others)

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
        reads_on_host = call.options.scheduled or call.options.skip_ignored
        op = self.uncaptured if reads_on_host else self.capturable
        # torch 2.11 merges equal calls despite their side effects, perhaps on one rank alone. It
        # never takes two results of `torch.empty` for equal.
        distinct = torch.empty(0, device=call.targets.target.device)
        return op(distinct, *arguments, *_flatten_call(call))

    def run(self, call: Call, *arguments: Any) -> Any:
        """Go through the op only if a tracer is at work."""
        tensors = (argument for argument in arguments if isinstance(argument, Tensor))
        return (self if is_traced(*tensors) else self.body)(call, *arguments)


class Differentiable:
    """`body(call, *arguments)`, an autograd function over `Op`s that has `results` tensors.

    Dynamo and export record it as one op. Whatever runs or lowers their graph steps into it, and
    finds the same autograd function as an eager call does.
    """

    def __init__(
        self, name: str, arguments: str, body: Callable[..., Any], results: int = 1
    ) -> None:
        def run(*flat: Any) -> Any:
            call, others = _unflatten_call(flat)
            if call.options.scheduled and not is_traced(call.scheduled_values):
                call = _runnable(call)
            return body(call, *others)

        tags = (torch.Tag.pt2_compliant_tag,)
        torch.library.define(f"shardloss::{name}", _schema(arguments, results), tags=tags)
        torch.library.impl(f"shardloss::{name}", "CompositeImplicitAutograd", run)
        self.body = body
        self.op = torch.fx.node.has_side_effect(getattr(torch.ops.shardloss, name).default)

    def __call__(self, call: Call, *arguments: Any) -> Any:
        if not records_autograd():
            return self.body(call, *arguments)
        if torch.compiler.is_dynamo_compiling():
            call = _with_schedule(call)
        return self.op(*arguments, *_flatten_call(call))
