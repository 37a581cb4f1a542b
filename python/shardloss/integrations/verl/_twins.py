"""Twins of verl's functions, with verl's argument names."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._fsdp import for_own_tokens
from shardloss.integrations._operands import matched
from shardloss.integrations._status import Status
from shardloss.integrations.megatron._switch import in_batch_invariant_mode
from shardloss.integrations.verl import _responses

STATUS = Status("the verl adapter")
_INVARIANT = "the head is verl's own in batch-invariant mode, as ours varies in its last bits"


def _group() -> Any:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    return get_tensor_model_parallel_group()


def _is_batch_invariant() -> bool:
    """verl sets vLLM's variable in every worker for `rollout.full_determinism`."""
    return os.environ.get("VLLM_BATCH_INVARIANT") == "1" or in_batch_invariant_mode()


def _logprob(logits: Tensor, labels: Tensor, group: Any, **options: Any) -> Tensor:
    """Return the log-probabilities. As in Megatron, a negative label is left to the loss mask."""
    STATUS.ran()
    options |= {"group": group, "ignore_index": -1, "invariant": _is_batch_invariant()}
    return shardloss.token_stats(logits, labels.clamp(min=-1), **options).logprob


def _stats(logits: Tensor, group: Any, **wanted: Any) -> Any:
    """Return the statistics that need no target."""
    target = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=logits.device)
    return shardloss.token_stats(logits, target, group=group, **wanted)


def _sum_of_squares(logits: Tensor, group: Any) -> Tensor:
    """At half the temperature, a class of probability p has p**2 over the sum of the squares.

    The likeliest class keeps both terms small. Two log-sum-exps would cancel instead, and verl
    divides the logits of padding by 1e-8.
    """
    top = _stats(logits.detach(), group, argmax=True).argmax
    return (2 * _logprob(logits, top, group) - _logprob(logits, top, group, temperature=0.5)).exp()


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = False) -> Tensor:
    labels = labels.reshape(logits.shape[:-1])
    return _logprob(logits, labels, None, inplace_backward=inplace_backward)


def entropy_from_logits(logits: Tensor, chunk_size: int = 0) -> Any:
    """The kernels make no temporaries that chunks would shrink."""
    return _stats(logits, None, entropy=True).entropy


def calculate_sum_pi_squared_from_logits(logits: Tensor) -> Tensor:
    return _sum_of_squares(logits, None)


def vocab_parallel_log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    return _logprob(logits, labels, _group())


def vocab_parallel_entropy(vocab_parallel_logits: Tensor, chunk_size: int = 0) -> Any:
    return _stats(vocab_parallel_logits, _group(), entropy=True).entropy


entropy_from_logits_with_chunking = entropy_from_logits
vocab_parallel_entropy_with_chunking = vocab_parallel_entropy


def vocab_parallel_sum_pi_squared(vocab_parallel_logits: Tensor) -> Tensor:
    return _sum_of_squares(vocab_parallel_logits, _group())


def _VocabParallelKLDivergence(
    vp_logits: Tensor,
    target_topk_logps: Tensor,
    target_topk_indices: Tensor,
    log_prob_min_clamp: float | None,
) -> tuple[Tensor, ...]:
    """Return the loss, both masses on the teacher's ids, and the overlap's size and advantage."""
    group = _group()
    ids = target_topk_indices
    # A teacher may have more classes than its student.
    known = (ids >= 0) & (ids < vp_logits.shape[-1] * group.size())
    teacher = target_topk_logps.detach().float()
    student = _logprob(vp_logits, ids.where(known, -1), group)
    if log_prob_min_clamp is not None:
        teacher = teacher.clamp(min=log_prob_min_clamp)
        student = student.clamp(min=log_prob_min_clamp)
    weights = teacher.exp()
    terms = (weights * (teacher - student)).where(known & (weights > 0), 0)
    with torch.no_grad():
        likeliest = shardloss.top_logprobs(vp_logits, ids.shape[-1], group=group).ids
        shared = (ids[..., None] == likeliest[..., None, :]).any(-1)
        count = shared.sum(-1)
        advantage = (0 - terms).where(shared, 0).sum(-1) / count.clamp(min=1)
        mass = student.exp().where(known, 0).sum(-1)
    return terms.sum(-1), mass, weights.sum(-1), count, advantage


def _head(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Return log-probabilities and entropies, both with the tokens flattened."""
    STATUS.ran()
    labels = labels.flatten()
    mode = None
    target = labels.clamp(min=0)  # a token without a label still has an entropy
    wanted = _responses.wanted(labels)
    if isinstance(weight, DTensor):  # FSDP2 gives an untied head a unit, which verl never calls
        tokens = len(labels) if wanted is None else wanted.sum()
        weight, _, mode = for_own_tokens(hidden, weight, None, tokens)
    stats: Any = shardloss.linear_token_stats(
        hidden.flatten(0, -2),
        matched(weight, hidden),
        target if wanted is None else target.where(wanted, -100),
        skip_ignored=wanted is not None,
        group=group,
        data_parallel=mode,
        temperature=temperature,
        entropy=True,
        reduce_input_grad=group is None,  # verl sums it where it gathered the sequence
    )
    return stats.logprob.where(labels >= 0, 0), stats.entropy


def _needs_verls_head() -> bool:
    if is_invariant := _is_batch_invariant():
        STATUS.warn(_INVARIANT)
        STATUS.has_trained = True  # the step needs no second warning
    return is_invariant


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor | None]:
    if _needs_verls_head():
        from verl.utils.kernel.linear_cross_entropy import LinearCrossEntropy

        arguments = hidden, weight, labels, temperature, reduction, dist_process_group
        return LinearCrossEntropy.apply(*arguments)  # type: ignore[no-any-return]
    reduce: Any = {"none": torch.clone, "sum": torch.sum, "mean": torch.mean}.get(reduction.lower())
    if reduce is None:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    logprob, entropy = _head(hidden, weight, labels, temperature, dist_process_group)
    return reduce(logprob), entropy


def fused_linear_for_ppo(
    self: Any,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> Any:
    """The head of verl's `torch` and `liger` back ends. It picks its own chunks."""
    arguments = hidden_states, vocab_weights, input_ids.long(), temperature
    if _needs_verls_head():
        from verl.utils.experimental.torch_functional import FusedLinearForPPOFunction

        return FusedLinearForPPOFunction.apply(*arguments, self.chunk_size)
    return tuple(result.view_as(input_ids) for result in _head(*arguments, None))
