"""TRL: one call puts the fused head under a trainer.

TRL has no hook for its head, so this replaces names that these lines of TRL 1.21 read:

    trainer/utils.py, `_fused_forward`:  per_token = _ChunkedLogProbFunction.apply(...)
                                         if isinstance(weight, DTensor):
                                         compact = _use_triton(hidden_states.device)
    trainer/distillation_trainer.py, `_compute_loss`:  _chunked_divergence_loss(...)
"""

import fnmatch
import functools
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._operands import ROUNDED, check_options
from shardloss.integrations._patch import Function, Patch, is_a
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._head import Model, Obstacle, language_model, refusal
from shardloss.integrations.transformers._sharding import before_forward, shard_once
from shardloss.integrations.transformers._switch import TRL_KEY
from shardloss.integrations.transformers._trainer import patch_trainer
from shardloss.integrations.trl._heads import Heads

__all__ = ["use_fused_head"]

_METHODS = ("SFT", "DPO", "GRPO", "AsyncGRPO", "KTO", "RLOO", "Distillation")
_TRAINERS = sorted(f"{name}Trainer" for name in _METHODS)
_UTILS = "trl.trainer.utils"
_DISTILLATION = "trl.trainer.distillation_trainer"
_BYPASSED = (
    "TRL computed this step's loss in another way, as it does for compute_loss_func and "
    "label_smoothing_factor, or as this release may"
)


def _with_twins(patch: Patch, module: str, heads: Heads) -> Patch:
    if module == _DISTILLATION:
        return patch.replace(module, "_chunked_divergence_loss", heads.divergence)
    patch.replace(module, "_ChunkedLogProbFunction", heads.log_probs)
    patch.set(module, "DTensor", ())  # nothing is an instance of that, so TRL gathers no weight
    # Where it believes that it uses Triton, TRL passes only the tokens that count.
    return patch.set(module, "_use_triton", bool)


def _check_release(modules: tuple[str, ...] = (_UTILS, _DISTILLATION)) -> None:
    for module in modules:
        _with_twins(Patch(), module, Heads(None, Status("")))


def _rerouted(module: str, call: Any, self: Any) -> Any:
    """Make a call of a model's or a trainer's. TRL's module has our twins only meanwhile."""
    model = self if module == _UTILS else language_model(self.model)
    heads = Heads(model, *vars(model)[TRL_KEY])
    with _with_twins(before_forward(model, heads.status, call.keywords), module, heads):
        return call()


def _training_step(call: Function, self: Any) -> Any:
    loss = call()
    vars(self)[TRL_KEY].end_step(_BYPASSED)
    return loss


def _input_in_float32(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def _shard(trainer: Any, model: Model, mode: str) -> None:
    """For `cast_lm_head_to_fp32`, GRPO has `lm_head.forward = cast_forward_to_fp32`."""
    head = model.get_output_embeddings()
    casts = getattr(vars(head).get("forward"), "__name__", None) == "cast_forward_to_fp32"
    try:
        with Patch().set(head, "forward", nn.Linear.forward if casts else head.forward):
            shard_once(trainer.model, model, None, mode)
    except Obstacle as error:
        raise refusal(model, error) from error
    if casts:  # a sharded head follows its input's dtype
        del head.forward
        head.register_forward_pre_hook(_input_in_float32)
    patch_trainer()


def _stored_reference(trainer: Any, model: Model, logits_dtype: Any) -> tuple[bool, bool]:
    """Return whether to precompute the reference anew, and else whether to round as it did.

    DPO and KTO precompute it as they are made, from rounded logits. Any other logits would give
    the untrained model rewards.
    """
    dtypes = {parameter.dtype for parameter in model.get_output_embeddings().parameters()}
    is_exact = trainer.accelerator.mixed_precision == "no" and dtypes == {torch.float32}
    was_rounded = vars(trainer).get("_shardloss_reference_rounds", True)
    if is_exact or was_rounded == (logits_dtype in ROUNDED):
        return False, False
    is_gone = trainer.ref_model is None and (trainer.is_fsdp_enabled or trainer.state.global_step)
    if is_gone and (logits_dtype is not None or not was_rounded):
        raise ValueError(
            f"logits_dtype={logits_dtype} does not match the precomputed reference, and TRL has "
            "not kept the reference model. Pass the trainer a ref_model, or leave logits_dtype out"
        )
    return not is_gone, bool(is_gone)


def _precompute_again(trainer: Any, logits_dtype: Any) -> None:
    """Repeat the lines of `__init__` that call `self._precompute_ref_logps(...)`."""
    args = trainer.args
    trainer._precompute_model_hash = trainer._precompute_model_hash, "shardloss", str(logits_dtype)

    def again(dataset: Any, name: str, batch_size: int) -> Any:
        if dataset is None or isinstance(dataset, dict):
            return dataset and {key: again(dataset[key], key, batch_size) for key in dataset}
        stored = fnmatch.filter(dataset.column_names, "ref_*logps")
        size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(stored), name, size)

    trainer.train_dataset = again(trainer.train_dataset, "train", args.per_device_train_batch_size)
    trainer.eval_dataset = again(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)
    trainer._shardloss_reference_rounds = logits_dtype in ROUNDED


def use_fused_head(
    trainer: Any,
    *,
    data_parallel: str | None = None,
    logits_dtype: torch.dtype | None = None,
    chunk_size: int | None = None,
) -> None:
    """Has an SFT, DPO, GRPO, asynchronous GRPO, KTO, RLOO or distillation trainer use our head.

    Call it before `train()`. It covers the reference model too, and no other trainer. Another call
    replaces `logits_dtype` and `chunk_size`, which are those of `linear_token_stats`.

    Args:
        data_parallel: "mean" keeps the trained model's head sharded under FSDP2.

    Raises:
        RuntimeError: if this release of TRL needs what our head cannot give. Nothing is rerouted.
    """
    from transformers.integrations import is_deepspeed_zero3_enabled

    if not is_a(trainer, *_TRAINERS):
        names = ", ".join(_TRAINERS)
        raise TypeError(f"use_fused_head needs one of TRL's {names}, got {type(trainer).__name__}")
    if data_parallel not in (None, "mean"):
        raise ValueError(f"data_parallel must be None or 'mean', got {data_parallel!r}")
    check_options(logits_dtype=logits_dtype, chunk_size=chunk_size)
    model = language_model(trainer.model)
    if is_deepspeed_zero3_enabled():
        raise refusal(model, "ZeRO-3 frees a head that TRL reads without a call. Use FSDP2")
    module = _DISTILLATION if is_a(trainer, "DistillationTrainer") else _UTILS
    _check_release((module,))
    reference = getattr(trainer, "ref_model", None)
    models = [model] if reference is None else [model, language_model(reference)]
    patch = Patch()
    status = vars(trainer).get(TRL_KEY)
    if status is None:
        status = Status(f"the fused head of {type(trainer).__name__}")
        patch.set(trainer, TRL_KEY, status)
        patch.replace(trainer, "training_step", _training_step)
        for owner in models if module == _UTILS else [trainer]:
            rerouted = functools.partial(_rerouted, module, self=owner)
            patch.replace(owner, "forward" if module == _UTILS else "_compute_loss", rerouted)
    is_stale = rounds = False
    if getattr(trainer, "precompute_ref_logps", False):
        is_stale, rounds = _stored_reference(trainer, model, logits_dtype)
    if data_parallel:
        _shard(trainer, model, data_parallel)
    for owner in models:
        patch.set(owner, TRL_KEY, (status, logits_dtype, chunk_size, rounds))
    patch.apply()
    if is_stale:
        _precompute_again(trainer, logits_dtype)
