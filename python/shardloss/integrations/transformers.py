"""Hugging Face transformers: the fused head for a causal LM, its per-token results, and a loss."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import shardloss
from shardloss._contract.options import make_options
from shardloss._placement.plain import Group, process_group
from shardloss.integrations._deferred import Unsupported
from shardloss.integrations._sharded_modules import plain
from shardloss.integrations._transformers.data_parallel import shard_for_own_tokens
from shardloss.integrations._transformers.head import Obstacle, uncast
from shardloss.integrations._transformers.labels import check_support
from shardloss.integrations._transformers.loss import CausalLMLoss, StatsRequest
from shardloss.integrations._transformers.sharding import shard_head
from shardloss.integrations._transformers.switch import FusedForward, obstacle, refusal, switched
from shardloss.integrations._transformers.trial import try_model

__all__ = ["causal_lm_loss", "clip_grad_norm_", "token_stats", "use_fused_head"]

_CausalLMLoss = CausalLMLoss  # its name in pickles of format 1


def causal_lm_loss(group: Group = None) -> Callable[..., Tensor]:
    """A `model.loss_function` for logits that are sharded over `group`, or are a DTensor.

    Plain shards are `torch.chunk`'s, as `ColwiseParallel` gives them. The loss is a plain tensor.
    """
    return CausalLMLoss(process_group(group))


def _causal_lm(wrapped: nn.Module) -> tuple[Any, str]:
    """The model inside PEFT's, FSDP's, DDP's or a compiler's wrappers, and its head's path."""
    from transformers import PreTrainedModel

    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"use_fused_head needs a model, got {type(wrapped).__name__}")
    models = [each for each in wrapped.modules() if isinstance(each, PreTrainedModel)]
    if not models or not set(models) <= set(models[0].modules()):
        raise refusal(wrapped, "it does not hold exactly one transformers model")
    model: Any = models[0]
    head = model.get_output_embeddings()
    path = next((name for name, module in model.named_modules() if module is head), None)
    if not path or model.config.is_encoder_decoder:
        raise refusal(model, "it is no causal LM whose output head is a plain nn.Linear")
    return model, path


def use_fused_head(
    model: nn.Module,
    group: Group = None,
    *,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    skip_ignored: bool = True,
    eval_logits: bool = True,
) -> None:
    """Switches a causal LM, bare or wrapped, to `linear_cross_entropy`, in place.

    In training mode with `labels`, the model then returns the loss and no logits. Otherwise it
    returns whole logits on every rank, so `generate()` gives the unsharded model's tokens. If a
    later change to the model needs whole logits in training, it builds them and warns once.

    Args:
        group: the head's weight, and an embedding tied to it, become one row-sharded DTensor.
            With a group, call this before making the optimizer and before FSDP.
        data_parallel: "mean" or "sum" if each rank has its own batch, as under FSDP or DDP.
            `group` is then their mesh, and FSDP must be told to ignore the head's parameters.
            Under `Trainer` or accelerate with FSDP2, no group is needed.
        skip_ignored: as in `linear_cross_entropy`. It is off while a graph is compiled or captured.
        eval_logits: False leaves the logits out in evaluation mode too, if there are `labels`.

    `logits_dtype`, `chunk_size`, `label_smoothing` and `z_loss` are `linear_cross_entropy`'s.

    Raises:
        ValueError: naming the model and the cause, if its head cannot be fused. Nothing is changed.
    """
    if data_parallel is None:
        process_group(group)
    make_options(
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        chunk_size=chunk_size,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        skip_ignored=skip_ignored,
    )
    wrapped, (model, path) = model, _causal_lm(model)
    if switched(model):
        raise refusal(model, "it has the fused head already")
    if cause := obstacle(model, path, tensor_parallel=True):
        raise refusal(model, cause)
    try:
        try_model(model, path)
        if data_parallel is None:
            shard_head(model, group)
        else:
            shard_for_own_tokens(wrapped, model, group, data_parallel)
    except (Unsupported, Obstacle) as error:
        raise refusal(model, error) from error
    FusedForward(model, path, chunk_size, logits_dtype, skip_ignored, eval_logits).install()
    model.loss_function = CausalLMLoss(None, label_smoothing, z_loss)  # type: ignore[assignment]


def token_stats(
    model: nn.Module,
    *,
    labels: Tensor,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    support_offsets: Tensor | None = None,
    **inputs: Any,
) -> shardloss.TokenStats:
    """`shardloss.token_stats` of a switched model's logits, which are never built.

    Pass the model as you would call it, inside its wrappers. The results have the labels' shape
    and are shifted as for the loss: position `t` scores `labels[:, t + 1]`, and the last is
    ignored. `labels` may be `[batch, sequence, K]`, for K ids per token. A `temperature` per token
    is indexed like the results. `support` holds each label's kept set, so it is indexed and
    shifted like the labels.
    """
    if not switched(model):
        raise ValueError(
            f"{type(model).__name__} has no fused head. Call use_fused_head(model) first"
        )
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}")
    check_support(labels, support, support_offsets)
    options = {"temperature": temperature, "entropy": entropy, "argmax": argmax}
    request = StatsRequest({"support": support, "support_offsets": support_offsets, **options})
    returned = model(**inputs, labels=labels, shardloss_stats=request)
    if not request.made:
        raise RuntimeError(
            f"token_stats did not reach the fused head: another forward has replaced that of "
            f"{type(model).__name__}"
        )
    results = [uncast(*pair) for pair in zip(returned, request.made, strict=True)]
    if results[0].shape[-1] > labels.shape[-1]:  # PEFT has put a learned prompt in front
        results = [each[..., -labels.shape[-1] :] for each in results]
    logprob, logsumexp, *extras = results
    return shardloss.TokenStats(
        logprob, logsumexp, extras[0] if entropy else None, extras[-1] if argmax else None
    )


def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """PyTorch's function, for parameters that are a mix of tensors and DTensors on any meshes.

    Returns the 2-norm of all gradients before clipping, as a plain tensor.
    """
    by_mesh: dict[Any, list[Any]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter)
    norms = [
        plain(nn.utils.get_total_norm([each.grad for each in alike])) for alike in by_mesh.values()
    ]
    total = nn.utils.get_total_norm(norms)
    for alike in by_mesh.values():
        nn.utils.clip_grads_with_norm_(alike, max_norm, total)
    return total
