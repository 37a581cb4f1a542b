"""torchtitan's loss and log-probabilities, from logits."""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
from torch import Tensor
from torch.distributed import ProcessGroup
from torchtitan.components import loss as titan
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.spmd_types import spmd_mesh_group

import shardloss


def placing(group: ProcessGroup | None, vocab_size: int | None) -> dict[str, Any]:
    if group is None:
        return {"ignore_index": titan.IGNORE_INDEX}
    if vocab_size is None:
        raise ValueError("global_vocab_size is required when the vocabulary is sharded")
    return {"group": group, "vocab_size": vocab_size, "ignore_index": titan.IGNORE_INDEX}


def _typed(result: Tensor, logits: Tensor, group: ProcessGroup | None) -> Tensor:
    """Tells torchtitan's SPMD type checker that all ranks of the group hold the same result."""
    if spmd.is_type_checking():
        spmd.assert_local_type_like(result, logits, {} if group is None else {group: spmd.I})
    return result


class CrossEntropyLoss(titan.CrossEntropyLoss):
    """torchtitan's `CrossEntropyLoss` on the fused kernels, with no float32 copy of the logits."""

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CrossEntropyLoss.Config):
        inplace_backward: bool = False
        """The gradient overwrites the logits."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inplace_backward = config.inplace_backward
        self.fn = self._summed_loss

    def _summed_loss(
        self, pred: Tensor, labels: Tensor, *, global_vocab_size: int | None = None
    ) -> Tensor:
        group = spmd_mesh_group("tp")
        with spmd.no_typecheck():
            loss = shardloss.cross_entropy(
                pred,
                labels,
                reduction="sum",
                inplace_backward=self.inplace_backward,
                invariant=is_in_batch_invariant_mode(),
                **placing(group, global_vocab_size),
            )
        return _typed(loss, pred, group)


def logprobs(
    logits: Tensor,
    labels: Tensor,
    group: ProcessGroup | None,
    entropy: bool,
    vocab_size: int | None,
) -> Any:
    invariant = is_in_batch_invariant_mode()
    # That mode promises the generator's bits, and the generator calls whatever has this name.
    if invariant and not titan.compute_logprobs.__module__.startswith("shardloss."):
        return titan.compute_logprobs(
            logits,
            labels,
            vocab_parallel_group=group,
            return_entropy=entropy,
            global_vocab_size=vocab_size,
        )
    with spmd.no_typecheck():
        stats = shardloss.token_stats(
            logits, labels, entropy=entropy, invariant=invariant, **placing(group, vocab_size)
        )
        metric = None if stats.entropy is None else stats.entropy.detach()
    logprob = _typed(stats.logprob, logits, group)
    return logprob if metric is None else (logprob, _typed(metric, logits, group))
