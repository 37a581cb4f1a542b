"""verl: one call reroutes its functions on logits, and its fused head."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from shardloss.integrations._patch import Function, Patch, stand_in
from shardloss.integrations._status import report
from shardloss.integrations.verl import _responses, _twins

__all__ = ["use_fused_loss"]

_FUNCTIONS = {
    "verl.utils.kernel.linear_cross_entropy": ["linear_cross_entropy"],
    "verl.utils.torch_functional": [
        "logprobs_from_logits",
        "entropy_from_logits",
        "entropy_from_logits_with_chunking",
        "calculate_sum_pi_squared_from_logits",
    ],
    "verl.utils.megatron.tensor_parallel": [
        "vocab_parallel_log_probs_from_logits",
        "vocab_parallel_entropy",
        "vocab_parallel_entropy_with_chunking",
        "vocab_parallel_sum_pi_squared",
    ],
    "verl.trainer.distillation.megatron.losses": ["_VocabParallelKLDivergence"],
}
_TORCH_HEAD = "verl.utils.experimental.torch_functional:FusedLinearForPPO"
_ENGINES = {
    "verl.workers.engine.fsdp.transformer_impl": "FSDPEngineWithLMHead",
    "verl.workers.engine.megatron.transformer_impl": "MegatronEngineWithLMHead",
}
_BYPASSED = "this engine, a patch or this release of verl computes its log-probabilities otherwise"
_applied = ExitStack()


def _modules(paths: Iterable[str]) -> Iterator[tuple[str, ModuleType]]:
    for path in paths:
        if "megatron" in path and not importlib.util.find_spec("megatron"):
            continue
        try:
            yield path, importlib.import_module(path)
        except ImportError as error:
            # A job on FSDP may have a Megatron-Core that verl cannot use, and does not need.
            report(f"it has not rerouted {path}, which does not import ({error})")


def _forward_step(skip_prompts: bool, call: Function, self: Any, model: Any = None) -> Any:
    """Only Megatron's engine passes a `model`, which is one stage of a pipeline."""
    with _responses.noting(self, model is not None) if skip_prompts else Patch():
        output = call()
    modules = () if model is None else model.modules()
    is_last = next((part.post_process for part in modules if hasattr(part, "post_process")), True)
    if is_last and "ValueHead" not in type(self).__name__:
        _twins.STATUS.end_step(_BYPASSED)
    return output


def _check_release(skip_prompts: bool = True) -> Patch:
    """Return the patch. It replaces verl's functions wherever a module holds one."""
    twins = {
        id(getattr(module, name, None)): stand_in(module, name, getattr(_twins, name))
        for path, module in _modules(_FUNCTIONS)
        for name in _FUNCTIONS[path]
    }
    patch = Patch().replace(_TORCH_HEAD, "forward", _twins.fused_linear_for_ppo)
    for path, module in _modules(_ENGINES):
        step = functools.partial(_forward_step, skip_prompts)
        patch.replace(getattr(module, _ENGINES[path], None), "forward_step", step)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Past a lazy module's own `__getattribute__`, which would load it.
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if id(value) in twins:
                    patch.set(module, name, twins[id(value)])
    return patch


def use_fused_loss(*, skip_prompts: bool = True) -> None:
    """Reroutes verl's functions to the fused kernels, in this process.

    They are its log-probabilities, entropy and sum of squared probabilities on whole or sharded
    logits, Megatron's top-k distillation loss, and its two fused heads. Modules that have imported
    one by name are rerouted too.

    Args:
        skip_prompts: in an engine's RL step, a fused head gives 0 for the prompts' tokens and does
            not multiply them.

    Raises:
        RuntimeError: if this release of verl needs what ours cannot give. Nothing is rerouted.
    """
    import verl  # noqa: F401  # first, because its plugin may make this call too

    _applied.close()
    _applied.enter_context(_check_release(skip_prompts))
