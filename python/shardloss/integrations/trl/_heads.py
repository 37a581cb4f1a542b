"""Twins of TRL's two chunked heads, with TRL's argument names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import shardloss
from shardloss._dtensor.guard import admitted
from shardloss.integrations._fsdp import autocasts, for_own_tokens, in_dtype_of, matmul_dtype
from shardloss.integrations._status import Status
from shardloss.integrations.transformers._modules import plain


def _mean_logits(
    hidden: Tensor, weight: Tensor, target: Tensor, logsumexp: Tensor, options: dict[str, Any]
) -> Tensor:
    options = dict(options)
    temperature, cap, bias = options.pop("temperature"), options["softcap"], options["linear_bias"]
    options["logit_scale"] /= temperature
    if cap or options["valid_vocab_size"]:
        options["softcap"] = cap and cap / temperature
        smoothed = shardloss.linear_cross_entropy(
            hidden, weight, target, reduction="none", label_smoothing=1.0, **options
        )
        return logsumexp - plain(smoothed)  # with all the smoothing, the loss is their difference
    with torch.autocast(hidden.device.type, enabled=False):
        total = hidden.float() @ plain(weight.sum(0, dtype=torch.float32))
    total += 0 if bias is None else plain(bias.sum(dtype=torch.float32))
    return total * (options["logit_scale"] / len(weight))


def _with_scored(targets: Tensor, scored: Tensor, support: Tensor | None) -> Tensor:
    """Return each token's target and scored ids. Any outside its support would join the softmax."""
    counts = scored >= 0
    if support is not None:
        kept = torch.cat([targets[:, None], support], 1).sort(1).values
        places = torch.searchsorted(kept, scored.to(kept.dtype)).clamp(max=kept.shape[1] - 1)
        counts &= kept.gather(1, places) == scored
    return torch.cat([targets[:, None], scored.where(counts, -100)], 1)


class Heads(NamedTuple):
    """For one model."""

    model: Any
    status: Status
    logits_dtype: torch.dtype | None = None
    chunk_size: int | None = None
    rounds: bool = False  # the logits, to whatever dtype the products have

    def _operands(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor | int
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return the weight, and the options that go with it."""
        self.status.ran()
        head = self.model.get_output_embeddings()
        mode = next(filter(None, (getattr(x, "data_parallel", None) for x in head.modules())), None)
        if hidden.dtype == torch.float32 != weight.dtype and not autocasts(hidden):
            weight = admitted(weight).float()
            bias = bias if bias is None else admitted(bias).float()
        is_alone = (self.model.tp_size or 1) == 1
        if not mode and isinstance(weight, DTensor) and (weight.device_mesh.ndim > 1 or is_alone):
            weight, bias, mode = for_own_tokens(hidden, weight, bias, tokens)
        return weight, {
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
        """Only the log-probabilities are over the support."""
        weight, options = self._operands(hidden, weight, bias, len(hidden))
        options.update(logit_scale=logit_scale, softcap=final_logit_softcapping)
        options.update(temperature=temperature, valid_vocab_size=vocab_size)

        def stats(ids: Tensor = targets, **more: Any) -> Any:
            found: Any = shardloss.linear_token_stats(hidden, weight, ids, **options | more)
            return found._make(each if each is None else plain(each) for each in found)

        ids = targets if score_ids is None else _with_scored(targets, score_ids, support_ids)
        whole = squares = mean = is_top = None
        with in_dtype_of(hidden):
            if support_ids is None or set(outputs) - {"log_probs"}:
                wanted = {"entropy": "entropy" in outputs, "argmax": "is_top1" in outputs}
                whole = stats(ids if support_ids is None else targets, **wanted)
            own: Any = whole
            if support_ids is not None:
                own = stats(ids, support=support_ids.masked_fill(support_ids < 0, -100))
            logprob, scores = own.logprob, None
            if score_ids is not None:
                logprob, scores = logprob[:, 0], logprob[:, 1:]
            if whole is None:
                return logprob, None, None, None, None, scores
            with torch.no_grad():
                if "log_sum_sq_probs" in outputs:
                    squares = stats(temperature=temperature / 2).logsumexp - 2 * whole.logsumexp
                if "mean_logits" in outputs:
                    mean = _mean_logits(hidden, weight, targets, whole.logsumexp, options)
                if "is_top1" in outputs:
                    is_top = whole.argmax == targets
        return logprob, whole.entropy, squares, mean, is_top, scores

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
        """The loss, the sum of the student's entropies, and the count of tokens."""
        hidden, count = student_hidden_states, completion_mask.count_nonzero()
        target = torch.where(completion_mask != 0, 0, -100)
        weight, options = self._operands(
            hidden, student_lm_head_weight, student_lm_head_bias, count
        )
        options.update(logit_scale=student_logit_scale, softcap=student_final_logit_softcapping)
        options.update(temperature=temperature, valid_vocab_size=vocab_size, skip_ignored=True)

        def of_teacher(each: Any) -> Any:
            each = each if each is None or isinstance(weight, DTensor) else plain(each)
            return each if each is None else each.to(teacher_hidden_states.dtype)

        with in_dtype_of(hidden):
            total = shardloss.linear_distillation_loss(
                hidden,
                weight,
                teacher_hidden_states,
                of_teacher(teacher_lm_head_weight),
                target,
                teacher_bias=of_teacher(teacher_lm_head_bias),
                teacher_logit_scale=teacher_logit_scale,
                teacher_softcap=teacher_final_logit_softcapping,
                beta=beta,
                reduction="sum",
                **options,
            ).loss
            with torch.no_grad():
                stats: Any = shardloss.linear_token_stats(
                    hidden, weight, target, entropy=True, **options
                )
        items = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
        return plain(total) / items, plain(stats.entropy).sum(), count
