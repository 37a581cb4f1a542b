"""TRL: one call puts the fused head under a trainer."""

import importlib
import warnings
from typing import Any

from shardloss.integrations._overriding import arguments_of, overridden
from shardloss.integrations._transformers import data_parallel as own_tokens
from shardloss.integrations._transformers.head import Obstacle
from shardloss.integrations._transformers.switch import causal_lm, refusal
from shardloss.integrations._trl import Heads

__all__ = ["use_fused_head"]

_TESTED = "1.20"
_TRAINERS = {f"{name}Trainer" for name in ("SFT", "DPO", "GRPO", "KTO", "RLOO", "Distillation")}
_UTILS, _DISTILLATION = "trl.trainer.utils", "trl.trainer.distillation_trainer"


class _NoDTensor:
    """TRL gathers a weight that is an instance of `DTensor`."""


def _twins(module: str, model: Any) -> dict[str, Any]:
    if module == _DISTILLATION:
        return {"_chunked_divergence_loss": Heads(model).divergence}
    # Where it believes that it uses Triton, TRL passes only the tokens that count.
    return {"_ChunkedLogProbFunction": Heads(model), "DTensor": _NoDTensor, "_use_triton": bool}


class _Rerouted:
    """A function of TRL's. Its module has our twins only during its calls."""

    def __init__(self, function: Any, module: str, model: Any) -> None:
        self.__wrapped__, self.module, self.model = function, module, model
        self.__name__ = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vars(self.model)["_shardloss_entered"] = True  # or a switched model would warn
        if (own := own_tokens.setting(self.model)) is not None and (cause := own.before_forward()):
            warnings.warn(f"shardloss: the head is whole, because {cause}", stacklevel=2)
        module, twins = importlib.import_module(self.module), _twins(self.module, self.model)
        with overridden([(module, name, twin) for name, twin in twins.items()]):
            return self.__wrapped__(*args, **kwargs)


def _check(function: Any, module: str, model: Any) -> None:
    """`function`, or one that it wraps, must read the names that get twins."""
    import trl

    twins, theirs = _twins(module, model), vars(importlib.import_module(module))
    while function is not None and getattr(function, "__globals__", None) is not theirs:
        if isinstance(function, _Rerouted):
            raise refusal(model, "it has the fused head already")
        function = getattr(function, "__wrapped__", None)
    head, twin = next(iter(twins.items()))
    missing = [name for name in twins if not function or name not in function.__code__.co_names]
    if missing or arguments_of(theirs[head]) != arguments_of(twin):
        raise RuntimeError(
            f"shardloss cannot reroute TRL {trl.__version__}: {module}.{[*missing, head][0]} is "
            f"no longer used, or has other arguments. Use TRL {_TESTED}"
        )


def use_fused_head(trainer: Any, *, data_parallel: str | None = None) -> None:
    """Has an SFT, DPO, GRPO, KTO, RLOO or distillation trainer use the fused head.

    Call it before `train()`. It covers the reference model too, and no other trainer.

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
    model = causal_lm(trainer.model)[0]
    if is_deepspeed_zero3_enabled():
        raise refusal(model, "ZeRO-3 frees a head that TRL reads without a call. Use FSDP2")
    if "DistillationTrainer" in kinds:
        places = [(trainer, "_compute_loss", _DISTILLATION, model)]
    else:
        others = [causal_lm(x)[0] for x in [getattr(trainer, "ref_model", None)] if x is not None]
        places = [(each, "forward", _UTILS, each) for each in (model, *others)]
    for owner, name, module, each in places:
        _check(getattr(owner, name, None), module, each)
    if data_parallel and own_tokens.setting(model) is None:
        try:
            own_tokens.shard_for_own_tokens(trainer.model, model, None, data_parallel)
        except Obstacle as error:
            raise refusal(model, error) from error
    if not trl.__version__.startswith(f"{_TESTED}."):
        warnings.warn(
            f"shardloss is tested with TRL {_TESTED}, not {trl.__version__}", stacklevel=2
        )
    for owner, name, module, each in places:
        setattr(owner, name, _Rerouted(getattr(owner, name), module, each))
