"""verl: one call reroutes its functions on sharded logits, and its fused head."""

import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardloss.integrations import _verl

__all__ = ["use_fused_loss"]

_TESTED = "0.9"
_HEAD = {
    "verl.utils.kernel.linear_cross_entropy": {"linear_cross_entropy": _verl.linear_cross_entropy}
}
_ON_MEGATRON: dict[str, dict[str, Any]] = {
    "verl.utils.megatron.tensor_parallel": {
        "vocab_parallel_log_probs_from_logits": _verl.vocab_parallel_log_probs_from_logits,
        "vocab_parallel_entropy": _verl.vocab_parallel_entropy,
        "vocab_parallel_entropy_with_chunking": _verl.vocab_parallel_entropy_with_chunking,
        "vocab_parallel_sum_pi_squared": _verl.vocab_parallel_sum_pi_squared,
    },
    "verl.trainer.distillation.megatron.losses": {
        "_VocabParallelKLDivergence": _verl.TopKDivergence
    },
}


def _arguments(function: Any) -> list[str]:
    """Those of a function, of an autograd function or its `apply`, or of a class with `apply`."""
    owner = getattr(function, "__self__", function)
    called: Callable[..., Any] = getattr(owner, "forward", getattr(owner, "apply", owner))
    return [name for name in inspect.signature(called).parameters if name != "ctx"]


def _originals(version: str) -> list[tuple[Any, Any]]:
    """Each of verl's functions that is not rerouted yet, with its twin."""
    pairs = []
    modules = {**_HEAD, **(_ON_MEGATRON if importlib.util.find_spec("megatron") else {})}
    for path, twins in modules.items():
        try:
            module = importlib.import_module(path)
        except ImportError as error:
            # A job on FSDP may have a Megatron-Core that verl cannot use, and does not need.
            message = f"shardloss has not rerouted {path}, which does not import ({error})"
            warnings.warn(message, stacklevel=3)
            continue
        for name, twin in twins.items():
            original = getattr(module, name, None)
            if original is None or _arguments(original) != _arguments(twin):
                raise RuntimeError(
                    f"shardloss cannot reroute verl {version}: {path}.{name} is gone or has other "
                    f"arguments. Use verl {_TESTED}"
                )
            if original is not twin:
                pairs.append((original, twin))
    return pairs


def use_fused_loss() -> None:
    """Reroutes verl's functions to the fused kernels, in this process.

    They are its sharded log-probabilities, entropy, sum of squared probabilities and top-k
    distillation loss, if Megatron-Core is installed, and its `linear_cross_entropy`. Modules that
    have imported one by name are rerouted too. A second call does nothing.

    Raises:
        RuntimeError: if this release of verl has changed one of them. Nothing is rerouted.
    """
    import verl

    pairs = _originals(verl.__version__)  # it keeps them alive, so that no id is reused
    twins = {id(original): twin for original, twin in pairs}
    if twins and not verl.__version__.startswith(f"{_TESTED}."):
        warnings.warn(
            f"shardloss is tested with verl {_TESTED}, not {verl.__version__}. It has rerouted the "
            "functions that it knows, but this release may call others",
            stacklevel=2,
        )
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Past a lazy module's own `__getattribute__`, which would load it.
            names = object.__getattribute__(module, "__dict__")
            names.update({k: twins[id(v)] for k, v in list(names.items()) if id(v) in twins})
