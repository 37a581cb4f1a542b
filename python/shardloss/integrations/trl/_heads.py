"""Twins of TRL's two chunked heads, with TRL's argument names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._fsdp import for_own_tokens
from shardloss.integrations._operands import matched, matmul_dtype, plain
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._head import Model
from shardloss.integrations.transformers._sharding import MODE


def _mean_logits(
    hidden: Tensor, target: Tensor, logsumexp: Tensor, temperature: float, **head: Any
) -> Tensor:
    head["logit_scale"] /= temperature
    if head["softcap"] or head["valid_vocab_size"]:
        head["softcap"] = head["softcap"] and head["softcap"] / temperature
        smoothed = shardloss.linear_cross_entropy(
            hidden, target=target, reduction="none", label_smoothing=1.0, **head
        )
        return logsumexp - plain(smoothed)  # with all the smoothing, the loss is their difference
    weight = head["linear_weight"]
    bias = head["linear_bias"]
    with torch.autocast(hidden.device.type, enabled=False):
        total: Tensor = hidden.float() @ plain(weight.sum(0, dtype=torch.float32))
    if bias is not None:
        total += plain(bias.sum(dtype=torch.float32))
    return total.mul(head["logit_scale"] / len(weight))


def _with_scored(targets: Tensor, scored: Tensor, support: Tensor | None) -> Tensor:
    """Return each token's target and scored ids. Any outside its support would join the softmax."""
    counts = scored >= 0
    if support is not None:
        kept = torch.cat([targets[:, None], support], 1).sort(1).values
        places = torch.searchsorted(kept, scored.to(kept.dtype)).clamp(max=kept.shape[1] - 1)
        counts &= kept.gather(1, places) == scored
    return torch.cat([targets[:, None], scored.where(counts, -100)], 1)


class Heads(NamedTuple):
    """The twins for one model."""

    model: Model
    status: Status
    logits_dtype: torch.dtype | None = None
    chunk_size: int | None = None
    rounds: bool = False  # the logits, to the matmul's dtype

    def _head(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor | int
    ) -> dict[str, Any]:
        """Return the keywords that give a `linear_` function this head."""
        self.status.ran()
        weight, bias = matched((weight, bias), hidden)
        mode = None
        if isinstance(weight, DTensor):
            mode = vars(self.model).get(MODE)
            is_fsdps = weight.device_mesh.ndim > 1 or (self.model.tp_size or 1) == 1
            if is_fsdps and not mode:
                weight, bias, mode = for_own_tokens(hidden, weight, bias, tokens)
        return {
            "linear_weight": weight,
            "linear_bias": bias,
            "data_parallel": mode,
            "logits_dtype": matmul_dtype(hidden) if self.rounds else self.logits_dtype,
            "chunk_size": self.chunk_size,
        }

    def log_probs(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = (),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        """Return the log-probabilities over any support, and TRL's metrics over all classes."""
        head = self._head(hidden, weight, bias, len(hidden))
        head.update(logit_scale=logit_scale, softcap=final_logit_softcapping)
        head.update(temperature=temperature, valid_vocab_size=vocab_size)

        def stats(ids: Tensor, **options: Any) -> Any:
            return plain(shardloss.linear_token_stats(hidden, target=ids, **head | options))

        ids = targets if score_ids is None else _with_scored(targets, score_ids, support_ids)
        wanted = {"entropy": "entropy" in outputs, "argmax": "is_top1" in outputs}
        if support_ids is None:
            scored = whole = stats(ids, **wanted)
        else:
            scored = whole = stats(ids, support=support_ids.masked_fill(support_ids < 0, -100))
            if set(outputs) - {"log_probs"}:
                whole = stats(targets, **wanted)
        squares = mean = is_top = None
        with torch.no_grad():
            if "log_sum_sq_probs" in outputs:
                sharpened = stats(targets, temperature=temperature / 2)
                squares = sharpened.logsumexp - 2 * whole.logsumexp
            if "mean_logits" in outputs:
                mean = _mean_logits(hidden, targets, whole.logsumexp, **head)
            if "is_top1" in outputs:
                is_top = targets.eq(whole.argmax)
        metrics = whole.entropy, squares, mean, is_top
        if score_ids is None:
            return scored.logprob, *metrics, None
        return scored.logprob[:, 0], *metrics, scored.logprob[:, 1:]

    def divergence(
        self,
        student_hidden_states: Tensor,
        teacher_hidden_states: Tensor,
        student_lm_head_weight: Tensor,
        teacher_lm_head_weight: Tensor,
        completion_mask: Tensor,
        beta: float,
        num_items_in_batch: Tensor | int | None = None,
        student_lm_head_bias: Tensor | None = None,
        teacher_lm_head_bias: Tensor | None = None,
        student_logit_scale: float = 1.0,
        teacher_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_final_logit_softcapping: float | None = None,
        temperature: float = 1.0,
        vocab_size: int | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the sum of the student's entropies, and the count of tokens."""
        hidden = student_hidden_states
        count = completion_mask.count_nonzero()
        head = self._head(hidden, student_lm_head_weight, student_lm_head_bias, count)
        head.update(logit_scale=student_logit_scale, softcap=student_final_logit_softcapping)
        head.update(temperature=temperature, valid_vocab_size=vocab_size, skip_ignored=True)
        head["target"] = torch.where(completion_mask != 0, 0, -100)
        # As in TRL, the teacher multiplies in the dtype of its own hidden states.
        teacher: dict[str, Any] = matched(
            {"teacher_weight": teacher_lm_head_weight, "teacher_bias": teacher_lm_head_bias},
            teacher_hidden_states,
        )
        if not isinstance(head["linear_weight"], DTensor):  # its shards need the student's
            teacher = plain(teacher)
        total = shardloss.linear_distillation_loss(
            hidden,
            teacher_input=teacher_hidden_states,
            teacher_logit_scale=teacher_logit_scale,
            teacher_softcap=teacher_final_logit_softcapping,
            beta=beta,
            reduction="sum",
            **head | teacher,
        ).loss
        with torch.no_grad():
            entropy: Any = shardloss.linear_token_stats(hidden, entropy=True, **head).entropy
        items = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        return plain(total) / items, plain(entropy).sum(), count
