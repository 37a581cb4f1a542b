"""TRL: one call puts the fused head under a trainer.

TRL has no hook for its head, so this replaces names that these lines of TRL 1.20 read:

    trainer/utils.py, `_fused_forward`:  per_token = _ChunkedLogProbFunction.apply(...)
                                         if isinstance(weight, DTensor):
                                         compact = _use_triton(hidden_states.device)
    trainer/distillation_trainer.py, `_compute_loss`:  _chunked_divergence_loss(...)
"""

import importlib
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from shardloss.integrations._arguments import check_options
from shardloss.integrations._overriding import arguments_of, overridden
from shardloss.integrations.transformers import _data_parallel as own_tokens
from shardloss.integrations.transformers import _trainer as patches
from shardloss.integrations.transformers._head import Obstacle
from shardloss.integrations.transformers._switch import language_model, refusal
from shardloss.integrations.trl._heads import Heads

__all__ = ["use_fused_head"]

_TESTED = "1.20"
_METHODS = ("SFT", "DPO", "GRPO", "AsyncGRPO", "KTO", "RLOO", "Distillation")
_TRAINERS = {f"{name}Trainer" for name in _METHODS}
_UTILS, _DISTILLATION = "trl.trainer.utils", "trl.trainer.distillation_trainer"


class _NoDTensor:
    """TRL gathers a weight that is an instance of `DTensor`."""


def _twins(module: str, heads: Heads) -> dict[str, Any]:
    if module == _DISTILLATION:
        return {"_chunked_divergence_loss": heads.divergence}
    # Where it believes that it uses Triton, TRL passes only the tokens that count.
    return {"_ChunkedLogProbFunction": heads, "DTensor": _NoDTensor, "_use_triton": bool}


class _Rerouted:
    """A function of TRL's. Its module has our twins only during its calls."""

    options: tuple[Any, ...] = ()  # those of `Heads`

    def __init__(self, function: Any, module: str, model: Any) -> None:
        self.__wrapped__, self.module, self.model = function, module, model
        self.__name__ = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vars(self.model)["_shardloss_entered"] = True  # or a switched model would warn
        if (own := own_tokens.setting(self.model)) is not None and (cause := own.before_forward()):
            warnings.warn(f"shardloss: the head is whole, because {cause}", stacklevel=2)
        twins = _twins(self.module, Heads(self.model, *self.options))
        changes = [(importlib.import_module(self.module), *twin) for twin in twins.items()]
        if own is not None and kwargs.get("inputs_embeds") is not None:
            changes += own.placeholder_rows()
        with overridden(changes):
            return self.__wrapped__(*args, **kwargs)


def _rerouted(function: Any, module: str, model: Any) -> _Rerouted | None:
    """Return an earlier call's wrapper. What `function` wraps must read the names of our twins."""
    import trl

    twins, theirs = _twins(module, Heads(model)), vars(importlib.import_module(module))
    while function is not None and getattr(function, "__globals__", None) is not theirs:
        if isinstance(function, _Rerouted):
            return function
        function = getattr(function, "__wrapped__", None)
    head, twin = next(iter(twins.items()))
    missing = [name for name in twins if not function or name not in function.__code__.co_names]
    if missing or arguments_of(theirs[head]) != arguments_of(twin):
        raise RuntimeError(
            f"shardloss cannot reroute TRL {trl.__version__}: {module}.{[*missing, head][0]} is "
            f"no longer used, or has other arguments. Use TRL {_TESTED}"
        )
    return None


def _input_in_float32(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].float()


def _shard(trainer: Any, model: Any, mode: str) -> None:
    """For `cast_lm_head_to_fp32`, GRPO has `lm_head.forward = cast_forward_to_fp32`."""
    head = model.get_output_embeddings()
    casts = getattr(vars(head).get("forward"), "__name__", None) == "cast_forward_to_fp32"
    try:
        with overridden([(head, "forward", nn.Linear.forward)] * casts):
            own_tokens.shard_once(trainer.model, model, None, mode)
    except Obstacle as error:
        raise refusal(model, error) from error
    if casts:  # a sharded head follows its input's dtype
        del head.forward
        head.register_forward_pre_hook(_input_in_float32)
    patches.patch()


def _stored_reference(trainer: Any, model: Any, logits_dtype: Any) -> tuple[bool, bool]:
    """Return whether to precompute the reference anew, and else whether to round as it did.

    DPO and KTO precompute it as they are made, from rounded logits. Any other logits would give
    the untrained model rewards.
    """
    dtypes = {each.dtype for each in model.get_output_embeddings().parameters()}
    is_exact = trainer.accelerator.mixed_precision == "no" and dtypes == {torch.float32}
    was_rounded = vars(trainer).get("_shardloss_reference_rounds", True)
    if is_exact or was_rounded == (logits_dtype in (torch.bfloat16, torch.float16)):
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
            return dataset and {key: again(each, key, batch_size) for key, each in dataset.items()}
        stored = [x for x in dataset.column_names if x.startswith("ref_") and x.endswith("logps")]
        size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(dataset.remove_columns(stored), name, size)

    trainer.train_dataset = again(trainer.train_dataset, "train", args.per_device_train_batch_size)
    trainer.eval_dataset = again(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)
    trainer._shardloss_reference_rounds = logits_dtype in (torch.bfloat16, torch.float16)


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
        RuntimeError: if this release of TRL has changed its head. Nothing is rerouted.
    """
    import trl
    from transformers.integrations import is_deepspeed_zero3_enabled

    kinds = {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
    if not kinds & _TRAINERS:
        names = ", ".join(sorted(_TRAINERS))
        raise TypeError(f"use_fused_head needs one of TRL's {names}, got {type(trainer).__name__}")
    if data_parallel not in (None, "mean"):
        raise ValueError(f"data_parallel must be None or 'mean', got {data_parallel!r}")
    check_options(logits_dtype=logits_dtype, chunk_size=chunk_size)
    model = language_model(trainer.model)[0]
    if is_deepspeed_zero3_enabled():
        raise refusal(model, "ZeRO-3 frees a head that TRL reads without a call. Use FSDP2")
    if "DistillationTrainer" in kinds:
        places = [(trainer, "_compute_loss", _DISTILLATION, model)]
    else:
        others = [
            language_model(x)[0] for x in [getattr(trainer, "ref_model", None)] if x is not None
        ]
        places = [(each, "forward", _UTILS, each) for each in (model, *others)]
    earlier = [_rerouted(getattr(owner, name, None), *rest) for owner, name, *rest in places]
    is_stale = rounds = False
    if getattr(trainer, "precompute_ref_logps", False):
        is_stale, rounds = _stored_reference(trainer, model, logits_dtype)
    if data_parallel:
        _shard(trainer, model, data_parallel)
    if not trl.__version__.startswith(f"{_TESTED}."):
        warnings.warn(
            f"shardloss is tested with TRL {_TESTED}, not {trl.__version__}", stacklevel=2
        )
    for wrapper, (owner, name, module, each) in zip(earlier, places, strict=True):
        if wrapper is None:
            setattr(owner, name, wrapper := _Rerouted(getattr(owner, name), module, each))
        wrapper.options = logits_dtype, chunk_size, rounds
    if is_stale:
        _precompute_again(trainer, logits_dtype)
