"""The passes as custom ops, for `torch.compile`, fake tensors and other subclasses.

An op holds its collective, and looks up its rank when it runs: ranks share compile caches, and
the fused head's loop has a length that depends on the token count.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _head_passes, _passes
from shardloss._autograd import refuse_second_derivative
from shardloss._head_passes import Head, Settings
from shardloss._options import REDUCTIONS, TOKEN_STATS, Options
from shardloss._plan import SAVED_FIELDS, TOTALS_FIELDS, Merged, Tokens
from shardloss._sharding import Sharding

_OUTPUTS = (*REDUCTIONS, TOKEN_STATS)
CALL_SCHEMA = (
    "Tensor target, Tensor? weight, Tensor? temperature, SymInt[] ints, float[] floats, str groups"
)
_HEAD = "Tensor input, Tensor linear_weight, Tensor? bias, ScalarType dtype, SymInt[] settings"
_SAVED = "Tensor saved, Tensor totals, Tensor? of_value, Tensor? of_logsumexp, Tensor? of_entropy"


def pack(tokens: Tokens, options: Options, sharding: Sharding) -> tuple[Any, ...]:
    """The arguments that `CALL_SCHEMA` declares."""
    group, vocab_size, vocab_start, batch_groups = sharding
    ints = [
        _OUTPUTS.index(options.output),
        *(
            options.ignore_index,
            options.valid_vocab_size,
            int(options.entropy),
            int(options.argmax),
        ),
        *(size for size in (vocab_size, vocab_start) if size is not None),
    ]
    names = ["" if each is None else each.group_name for each in (group, *batch_groups)]
    return *tokens, ints, list(options[5:]), " ".join(names)


def _options(call: Sequence[Any]) -> Options:
    ints, floats = call[3], call[4]
    return Options(_OUTPUTS[ints[0]], ints[1], ints[2], bool(ints[3]), bool(ints[4]), *floats)


def unpack(call: Sequence[Any]) -> tuple[Tokens, Options, Sharding]:
    groups: list[Any] = [None]
    if call[5]:
        from shardloss._torch_private import group_named

        groups = [group_named(name) if name else None for name in call[5].split(" ")]
    vocab_size, vocab_start = [*call[3][5:], None, None][:2]
    # A compiler may drop a `contiguous()` that it takes for a mere matter of layout.
    tokens = Tokens._make(None if tensor is None else tensor.contiguous() for tensor in call[:3])
    return tokens, _options(call), Sharding(groups[0], vocab_size, vocab_start, tuple(groups[1:]))


def _filled(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op returns a fixed number of tensors, so absent ones are empty."""
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _merged_outputs(merged: Merged, options: Options) -> tuple[Tensor, ...]:
    return _filled((*merged[:5], merged.totals if options.reduces else None), merged.saved)


def _fake_merged(call: Sequence[Any], dtype: torch.dtype) -> Merged:
    target, options = call[0], _options(call)
    dtype = torch.promote_types(dtype, torch.float32)

    def floats(wanted: bool, *shape: int) -> Any:
        return target.new_empty(shape, dtype=dtype) if wanted else None

    rows = target.shape[0]
    return Merged(
        floats(True) if options.reduces else floats(True, rows),
        floats(options.output == TOKEN_STATS, rows),
        floats(options.entropy, rows),
        target.new_empty(rows) if options.argmax else None,
        floats(True, rows, SAVED_FIELDS),
        floats(True, TOTALS_FIELDS),
    )


def _wanted(outputs: Sequence[Any], options: Options) -> list[Any]:
    """The value, log-sum-exp, entropy and argmax, with None for those that are off."""
    on = (True, options.output == TOKEN_STATS, options.entropy, options.argmax)
    return [outputs[i] if on[i] else None for i in range(4)]


def _no_gradients(arguments: Sequence[Any]) -> list[Any]:
    return [None] * len(arguments)


@torch.library.custom_op(
    "shardloss::loss",
    mutates_args=(),
    schema=f"(Tensor logits, {CALL_SCHEMA}) -> ({'Tensor, ' * 5}Tensor)",
)
def loss_op(logits: Tensor, *call: Any) -> tuple[Tensor, ...]:
    tokens, options, sharding = unpack(call)
    return _merged_outputs(_passes.forward(logits, tokens, options, sharding), options)


@loss_op.register_fake
def _(logits: Tensor, *call: Any) -> tuple[Tensor, ...]:
    return _merged_outputs(_fake_merged(call, logits.dtype), _options(call))


@torch.library.custom_op(
    "shardloss::loss_backward",
    mutates_args=(),
    schema=f"(Tensor logits, {CALL_SCHEMA}, {_SAVED}) -> Tensor",
)
def loss_backward_op(logits: Tensor, *rest: Any) -> Tensor:
    tokens, options, sharding = unpack(rest[:6])
    saved, totals, *grads = rest[6:]
    upstream = _passes.make_upstream(tuple(grads), options, totals, saved.dtype)
    out = torch.empty_like(logits)
    return _passes.backward(logits, tokens, options, sharding, saved.contiguous(), upstream, out)


@loss_backward_op.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(logits)


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(*inputs[:4], *output[4:])
    ctx.constants = inputs[4:]


def _loss_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    logits, *tokens, saved, totals = ctx.saved_tensors
    call = (*tokens, *ctx.constants)
    upstream = _wanted(grads, _options(call))[:3]
    return loss_backward_op(logits, *call, saved, totals, *upstream), *_no_gradients(call)


loss_op.register_autograd(_loss_backward, setup_context=_save_loss)


def loss(logits: Tensor, tokens: Tokens, options: Options, sharding: Sharding) -> list[Any]:
    return _wanted(loss_op(logits, *pack(tokens, options, sharding)), options)


def _head(arguments: Sequence[Any]) -> tuple[Head, Settings]:
    dtype, (chunk_size, *flags) = arguments[3:5]
    return Head(*arguments[:3]), Settings(dtype, chunk_size, *map(bool, flags))


@torch.library.custom_op(
    "shardloss::head",
    mutates_args=(),
    schema=f"({_HEAD}, {CALL_SCHEMA}) -> ({'Tensor, ' * 9}Tensor)",
)
def head_op(*arguments: Any) -> tuple[Tensor, ...]:
    head, settings = _head(arguments)
    tokens, options, sharding = unpack(arguments[5:])
    merged, early, factor = _head_passes.forward(head, tokens, options, sharding, settings)
    return *_merged_outputs(merged, options), *_filled((*early, factor), merged.saved)


@head_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    head, settings = _head(arguments)
    merged, options = _fake_merged(arguments[5:], settings.dtype), _options(arguments[5:])
    early: Sequence[Tensor | None] = [None] * 4
    if _head_passes.forms_gradients_early(options, settings):
        early = (*_head_passes.new_gradients(head, settings, True), merged.saved.new_empty(()))
    return *_merged_outputs(merged, options), *_filled(early, merged.saved)


@torch.library.custom_op(
    "shardloss::head_backward",
    mutates_args=(),
    schema=f"({_HEAD}, {CALL_SCHEMA}, {_SAVED}) -> (Tensor, Tensor, Tensor)",
)
def head_backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    head, settings = _head(arguments)
    tokens, options, sharding = unpack(arguments[5:11])
    saved, totals, *grads = arguments[11:]
    upstream = _passes.make_upstream(tuple(grads), options, totals, saved.dtype)
    gradients = _head_passes.backward(
        head, tokens, options, sharding, settings, saved.contiguous(), upstream
    )
    return _filled(gradients, saved)


@head_backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _filled(_head_passes.new_gradients(*_head(arguments), early=False), arguments[11])


def _save_head(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[3:])
    ctx.save_for_backward(*inputs[:3], *inputs[5:8], *output[4:])
    ctx.head_constants, ctx.constants = inputs[3:5], inputs[8:]


def _head_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    tensors = ctx.saved_tensors
    arguments = (*tensors[:3], *ctx.head_constants, *tensors[3:6], *ctx.constants)
    saved, totals, *early, factor = tensors[6:]
    (head, settings), options = _head(arguments), _options(arguments[5:])
    if _head_passes.forms_gradients_early(options, settings) and grads[0] is not None:
        gradients = [grad * (factor * grads[0]).reshape(1) for grad in early]
    else:
        gradients = head_backward_op(*arguments, saved, totals, *_wanted(grads, options)[:3])
    finished = (
        grad.to(like.dtype) if needed and like is not None else None
        for grad, like, needed in zip(gradients, head, settings[3:], strict=True)
    )
    return *finished, *_no_gradients(arguments[3:])


head_op.register_autograd(_head_backward, setup_context=_save_head)


def head_loss(
    head: Head, tokens: Tokens, options: Options, sharding: Sharding, settings: Settings
) -> list[Any]:
    numbers = [settings.chunk_size, *(int(flag) for flag in settings[2:])]
    outputs = head_op(*head, settings.dtype, numbers, *pack(tokens, options, sharding))
    return _wanted(outputs, options)
