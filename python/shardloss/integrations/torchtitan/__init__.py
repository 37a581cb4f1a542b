"""Two losses for torchtitan's config, and a twin of its `compute_logprobs`."""

import importlib
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss.integrations._patch import Misfit, Patch

__all__ = ["CrossEntropyLoss", "FusedHeadLoss", "compute_logprobs"]

_NOT_ASSIGNED = (
    "batch-invariant mode needs the generator's bits. Assign our compute_logprobs to "
    "torchtitan.components.loss.compute_logprobs, in the trainer's and the generator's processes"
)


def _load() -> Any:
    """The losses derive from torchtitan's, so they exist only once they are asked for."""
    if not hasattr(importlib.import_module("torchtitan.components.loss"), "Loss"):
        raise Misfit("it needs torchtitan 0.5 or later. Upgrade torchtitan, or keep shardloss 0.2")
    return importlib.import_module(f"{__name__}._losses")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_load(), name)


def _check_release() -> Patch:
    patch: Patch = _load().CrossEntropyLoss.Config().build().patch()
    return patch.replace("torchtitan.components.loss", "compute_logprobs", compute_logprobs)


def compute_logprobs(
    logits: Tensor,
    labels: Tensor,
    *,
    vocab_parallel_group: ProcessGroup | None,
    return_entropy: bool = False,
    global_vocab_size: int | None = None,
    temperature: Tensor | None = None,
    **newer: object,
) -> Tensor | tuple[Tensor, Tensor]:
    """Per-token log-probabilities, and on request the entropy, in one pass and one all-reduce.

    As in torchtitan, the entropy is a metric without a gradient. Unlike there, it is 0 where the
    label is ignored.
    """
    losses = _load()
    if unknown := [name for name, value in newer.items() if value is not None]:
        raise Misfit(f"compute_logprobs got a value for its new argument `{unknown[0]}`")
    if losses.is_in_batch_invariant_mode():
        # That mode promises the generator's bits, and the generator divides its logits itself.
        if temperature is not None:
            logits = logits / temperature.unsqueeze(-1)
            temperature = None
        assigned = losses.titan.compute_logprobs
        if not assigned.__module__.startswith("shardloss."):
            losses.STATUS.missed(_NOT_ASSIGNED)
            return assigned(  # type: ignore[no-any-return]
                logits,
                labels,
                vocab_parallel_group=vocab_parallel_group,
                return_entropy=return_entropy,
                global_vocab_size=global_vocab_size,
            )
    stats = losses.token_stats(
        logits,
        labels,
        vocab_parallel_group,
        global_vocab_size,
        entropy=return_entropy,
        temperature=1.0 if temperature is None else temperature,
    )
    return (stats.logprob, stats.entropy.detach()) if return_entropy else stats.logprob
