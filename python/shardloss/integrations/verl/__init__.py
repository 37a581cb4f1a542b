"""verl: one call reroutes its functions on logits, and its fused head."""

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor

from shardloss.integrations._overriding import arguments_of, overridden
from shardloss.integrations.verl import _responses, _twins

__all__ = ["use_fused_loss"]

_TESTED = "0.9"
_FUNCTIONS = {
    "verl.utils.kernel.linear_cross_entropy": ["linear_cross_entropy"],
    "verl.utils.experimental.torch_functional": ["FusedLinearForPPO"],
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
_MEGATRON_FORWARD = "verl.models.mcore.model_forward_fused"
_ENGINES = {
    "verl.workers.engine.fsdp.transformer_impl": "FSDPEngineWithLMHead",
    "verl.workers.engine.megatron.transformer_impl": "MegatronEngineWithLMHead",
}


def _modules(paths: Iterable[str]) -> Iterator[tuple[str, ModuleType]]:
    for path in paths:
        if "megatron" in path and not importlib.util.find_spec("megatron"):
            continue
        try:
            yield path, importlib.import_module(path)
        except ImportError as error:
            # A job on FSDP may have a Megatron-Core that verl cannot use, and does not need.
            message = f"shardloss has not rerouted {path}, which does not import ({error})"
            warnings.warn(message, stacklevel=4)


def _originals(version: str) -> list[tuple[Any, Any]]:
    """Each of verl's functions that is not rerouted yet, with its twin."""
    pairs = []
    for path, module in _modules(_FUNCTIONS):
        for name in _FUNCTIONS[path]:
            original, twin = getattr(module, name, None), getattr(_twins, name)
            if original is None or arguments_of(original) != arguments_of(twin):
                raise RuntimeError(
                    f"shardloss cannot reroute verl {version}: {path}.{name} is gone or has other "
                    f"arguments. Use verl {_TESTED}"
                )
            if original is not twin:
                pairs.append((original, twin))
    return pairs


def _with_responses(forward_step: Any, is_megatron: bool) -> Any:
    """Wrap an engine's method, so that the fused head learns which labels are responses.

    verl 0.9's `forward_step` calls `self.prepare_model_inputs(...)` before the model. Megatron's
    fused forward then packs the labels by `preprocess_thd_engine(labels, need_roll=True, ...)`.
    """

    @functools.wraps(forward_step)
    def step(engine: Any, *args: Any, **kwargs: Any) -> Any:
        prepare, marks, expected = engine.prepare_model_inputs, None, list[Tensor]()

        def noting(*args: Any, **kwargs: Any) -> Any:
            nonlocal marks
            (batch,) = *args, *kwargs.values()
            prepared = prepare(batch)
            if is_megatron:
                marks = _responses.marked(batch) if engine.engine_config.use_fused_kernels else None
            elif "shift_labels" in prepared[0] and (marks := _responses.marked(batch)) is not None:
                marked, _ = prepare(batch.exclude("multi_modal_inputs").set("input_ids", marks))
                expected[:] = prepared[0]["shift_labels"], marked["shift_labels"]
            return prepared

        def packing(pack: Any, ids: Any, **options: Any) -> Any:
            packed = pack(ids, **options)
            if options.get("need_roll") and marks is not None:  # only the labels are rolled
                expected[:] = packed[0], pack(marks, **options)[0]
            return packed

        changes = [(engine, "prepare_model_inputs", noting)]
        forward: Any = importlib.import_module(_MEGATRON_FORWARD) if is_megatron else None
        if hasattr(forward, "preprocess_thd_engine"):
            pack = functools.partial(packing, forward.preprocess_thd_engine)
            changes.append((forward, "preprocess_thd_engine", pack))
        token = _responses.expected_labels.set(expected)
        try:
            with overridden(changes):
                return forward_step(engine, *args, **kwargs)
        finally:
            _responses.expected_labels.reset(token)

    vars(step)["skips_prompts"] = True
    return step


def use_fused_loss(*, skip_prompts: bool = True) -> None:
    """Reroutes verl's functions to the fused kernels, in this process.

    They are its log-probabilities, entropy and sum of squared probabilities on whole or sharded
    logits, Megatron's top-k distillation loss, and its two fused heads. Modules that have imported
    one by name are rerouted too.

    Args:
        skip_prompts: in an engine's RL step, a fused head gives 0 for the prompts' tokens and does
            not multiply them.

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
    for path, module in _modules(_ENGINES):
        engine: Any = getattr(module, _ENGINES[path], None)
        if hasattr(engine, "prepare_model_inputs"):
            step = engine.forward_step
            step = step.__wrapped__ if hasattr(step, "skips_prompts") else step
            engine.forward_step = (
                _with_responses(step, "megatron" in path) if skip_prompts else step
            )
