"""Hugging Face transformers: a language model's fused head, its per-token results, and a loss."""

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import shardloss
from shardloss.integrations._operands import check_options, map_tensors, plain
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._head import (
    TENSOR_PARALLEL_HOOKS,
    Obstacle,
    comes_from,
    head_path,
    language_model,
    refusal,
)
from shardloss.integrations.transformers._loss import CausalLMLoss, LossArguments, shifts_labels
from shardloss.integrations.transformers._requests import (
    distil,
    results_of,
    shifted_support,
    switched,
)
from shardloss.integrations.transformers._sharding import Group, shard_once
from shardloss.integrations.transformers._switch import FOR_LIGER, FusedForward, check_fusible
from shardloss.integrations.transformers._trainer import trainer_patch

__all__ = [
    "FusedHeadCallback",
    "causal_lm_loss",
    "clip_grad_norm_",
    "distillation_loss",
    "token_stats",
    "use_fused_head",
]

_check_release = trainer_patch
FusedHeadCallback: Any  # `__getattr__` imports it, and transformers with it


def __getattr__(name: str) -> Any:
    if name != "FusedHeadCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}._callback:{name}")


def _check_group(group: object, most_dimensions: int = 1) -> None:
    if not isinstance(group, Group):
        raise TypeError(
            f"group must be a ProcessGroup, a DeviceMesh or None, got {type(group).__name__}"
        )
    if isinstance(group, DeviceMesh) and group.ndim > most_dimensions:
        raise ValueError(
            f"group has {group.ndim} dimensions. Pass the vocabulary's, such as mesh['tp']"
        )


def causal_lm_loss(group: Group = None) -> Callable[..., Tensor]:
    """A `model.loss_function` for logits that are sharded over `group`, or are a DTensor.

    Plain shards are `torch.chunk`'s, as `ColwiseParallel` gives them. The loss is a plain tensor.
    """
    _check_group(group)
    group = group.get_group() if isinstance(group, DeviceMesh) else group
    return CausalLMLoss(group, status=Status("the fused loss of causal_lm_loss"))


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
    fp8_backward: bool = False,
) -> None:
    """Switches a language model, bare or wrapped, to `linear_cross_entropy`, in place.

    In training mode with `labels`, the model then returns the loss and no logits. Otherwise it
    returns whole logits on every rank, so `generate()` gives the unsharded model's tokens. If a
    later change to the model needs whole logits in training, it builds them and warns once.
    Another call replaces the options, and leaves the head sharded as it is.

    Args:
        group: the head's weight, and an embedding tied to it, become one row-sharded DTensor.
            With a group, call this before making the optimizer and before FSDP.
        data_parallel: "mean" or "sum" if each rank has its own batch, as under FSDP or DDP.
            `group` is then their mesh, and FSDP must be told to ignore the head's parameters.
            Under `Trainer` or accelerate with FSDP2, no group is needed.
        skip_ignored: as in `linear_cross_entropy`. It is off while a graph is compiled or captured.
        eval_logits: False leaves the logits out in evaluation mode too, if there are `labels`.

    `chunk_size`, `label_smoothing`, `z_loss` and `fp8_backward` are `linear_cross_entropy`'s.
    `logits_dtype` goes to every fused call, so by default the loss rounds its logits, and
    statistics do not.

    Raises:
        ValueError: naming the model and the cause, if its head cannot be fused. Nothing is changed.
            What the model does with its logits shows only at its first step, which raises likewise.
    """
    _check_group(group, 1 if data_parallel is None else 2)
    check_options(
        data_parallel=data_parallel,
        logits_dtype=logits_dtype,
        chunk_size=chunk_size,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        skip_ignored=skip_ignored,
        fp8_backward=fp8_backward,
    )
    bare = language_model(model)
    try:
        if comes_from(inspect.unwrap(bare.forward), "liger_kernel"):
            raise Obstacle(f"Liger has replaced its forward. {FOR_LIGER}")
        path = head_path(bare)
        check_fusible(bare, path, TENSOR_PARALLEL_HOOKS)
        shard_once(model, bare, group, data_parallel)
    except Obstacle as error:
        raise refusal(bare, error) from error
    forward = switched(bare) or FusedForward(bare, path).install()
    forward.chunk_size = chunk_size
    forward.logits_dtype = logits_dtype
    forward.skip_ignored = skip_ignored
    forward.eval_logits = eval_logits
    shifts = bool(shifts_labels(bare.loss_function))
    bare.loss_function = CausalLMLoss(None, label_smoothing, z_loss, shifts, fp8_backward)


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
    and are shifted as for the loss: in a causal LM, position `t` scores `labels[:, t + 1]`, and the
    last is ignored. `labels` may be `[batch, sequence, K]`, for K ids per token. A `temperature`
    per token is indexed like the results. `support` holds each label's kept set, so it is indexed
    and shifted like the labels.
    """

    def stats(batch: LossArguments) -> Any:
        ids = support
        offsets = support_offsets
        # The call below refuses anything but tensors.
        if isinstance(ids, Tensor) and isinstance(offsets, Tensor | None) and not batch.was_shifted:
            ids, offsets = shifted_support(ids, offsets, labels, batch)
        return batch.score(
            shardloss.token_stats,
            shardloss.linear_token_stats,
            temperature=temperature,
            entropy=entropy,
            argmax=argmax,
            support=ids,
            support_offsets=offsets,
        )

    return results_of(model, stats, labels, inputs)  # type: ignore[no-any-return]


def distillation_loss(
    student: nn.Module,
    teacher: nn.Module,
    *,
    labels: Tensor,
    beta: float | None = None,
    divergence: str | None = None,
    temperature: float = 1.0,
    soft_weight: float = 1.0,
    hard_weight: float = 0.0,
    reduction: str = "mean",
    valid_vocab_size: int | None = None,
    **inputs: Any,
) -> shardloss.Distillation:
    """`shardloss.distillation_loss` of two switched models, each with its own scale and cap.

    Both get `inputs`, and the teacher runs without gradients. The tokens that count are those of
    the student's own loss, and a mean honours `num_items_in_batch`. If the heads differ by at most
    1024 classes, `valid_vocab_size` defaults to the smaller one's.
    """
    results: shardloss.Distillation = distil(
        student,
        teacher,
        labels,
        inputs,
        beta=beta,
        divergence=divergence,
        temperature=temperature,
        soft_weight=soft_weight,
        hard_weight=hard_weight,
        reduction=reduction,
        valid_vocab_size=valid_vocab_size,
    )
    # Wrappers may have given the two terms a graph.
    return map_tensors(Tensor.detach, results)._replace(loss=results.loss)


def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """PyTorch's function, for parameters that are a mix of tensors and DTensors on any meshes.

    Returns the 2-norm of all gradients before clipping, as a plain tensor.
    """
    by_mesh = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter.grad, "device_mesh", None)].append(parameter)
    grads: Any = [[parameter.grad for parameter in alike] for alike in by_mesh.values()]
    total = nn.utils.get_total_norm(plain([*map(nn.utils.get_total_norm, grads)]))
    for alike in by_mesh.values():
        nn.utils.clip_grads_with_norm_(alike, max_norm, total)
    return total
