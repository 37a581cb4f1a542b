"""shardloss's calls. One function serves a loss of logits and its fused head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import shardloss
from shardloss._bench.contenders.registry import contender, variant
from shardloss._bench.inputs import PADDING, Inputs, Skipped, TimedStep, policy_loss
from shardloss._head.step import lack_of_fp8


def _bound(name: str, inputs: Inputs, **options: Any) -> partial[Any]:
    """Return the public function for this case, with its operands and its group given."""
    if inputs.case.hidden:
        name = f"linear_{name}"
        options["chunk_size"] = inputs.case.chunk_size
    options.update(group=inputs.group, vocab_size=inputs.case.vocab)
    return partial(getattr(shardloss, name), *inputs.operands, **options)


@contender("shardloss")
@contender("shardloss, none", reduction="none")
@contender("shardloss, in place", inplace_backward=True)
@contender("shardloss, invariant, in place", inplace_backward=True, invariant=True)
@contender("shardloss, soft cap", loss=None, softcap=30.0)
@contender("shardloss fused head")
@contender("shardloss fused head, none", reduction="none")
@contender("shardloss fused head, float32 logits", logits_dtype=torch.float32)
@contender("shardloss data_parallel", data_parallel="mean")
def _cross_entropy(inputs: Inputs, **options: Any) -> TimedStep:
    if "logits_dtype" in options:
        inputs.need("a 16-bit dtype")
    if inputs.case.hidden:
        options["skip_ignored"] = inputs.case.ignored
    return inputs.step(_bound("cross_entropy", inputs, **options), inputs.target)


@variant("shardloss fused head", fp8_backward=True)
def _in_fp8(inputs: Inputs, **options: Any) -> TimedStep:
    inputs.need("a GPU")  # a CPU only shows the numerics
    if lack := lack_of_fp8(inputs.shard, inputs.case.dtype):
        raise Skipped(lack)
    return _cross_entropy(inputs, **options)


@contender("shardloss, all options", loss=None)
def _all_options(inputs: Inputs) -> TimedStep:
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "logit_scale": 0.5, "softcap": 30.0}
    return _cross_entropy(inputs, valid_vocab_size=inputs.case.vocab - PADDING, **options)


@contender("linear + shardloss")
def _unfused(inputs: Inputs) -> TimedStep:
    loss = partial(shardloss.cross_entropy, group=inputs.group, vocab_size=inputs.case.vocab)
    return inputs.step(
        lambda: loss(inputs.logits(inputs.shard), inputs.target, inplace_backward=True)
    )


@contender("shardloss linear_token_stats")
@contender("shardloss linear_token_stats, 8 kept ids", loss=None, kept=True)
@contender("shardloss, 8 kept ids", loss=None, passes=1, kept=True, inplace_backward=True)
def _logprobs(inputs: Inputs, kept: bool = False, **options: Any) -> TimedStep:
    stats = _bound("token_stats", inputs, support=inputs.support() if kept else None, **options)
    return inputs.step(lambda: -stats(inputs.target).logprob)


@contender("shardloss, 64 ids", loss=None)
def _several_ids(inputs: Inputs) -> TimedStep:
    offsets = torch.arange(64, device=inputs.device) * 1999
    ids = (inputs.target[:, None] + offsets) % (inputs.case.vocab - PADDING)
    stats = _bound("token_stats", inputs)
    return inputs.step(lambda: -stats(ids).logprob)


@contender("shardloss, top 64", loss=None, passes=1)
def _top(inputs: Inputs) -> TimedStep:
    return partial(_bound("top_logprobs", inputs), min(64, inputs.case.vocab))


def _with_bonus(stats: Any, *_: Tensor) -> Tensor:
    return -torch.add(stats.logprob, stats.entropy, alpha=0.01)


def _policy(stats: Any, *rollout: Tensor) -> Tensor:
    return policy_loss(stats.logprob, stats.entropy, *rollout)


@contender("shardloss token_stats, entropy", loss=None, loss_fn=_with_bonus)
@contender("shardloss linear_token_stats, policy", loss=None, loss_fn=_policy)
def _from_stats(inputs: Inputs, loss_fn: Any) -> TimedStep:
    stats = _bound("token_stats", inputs, entropy=True)
    rollout = inputs.rollout()
    return inputs.step(lambda: loss_fn(stats(inputs.target), *rollout))


@contender("shardloss linear_token_loss, policy", loss=None)
def _token_loss(inputs: Inputs) -> TimedStep:
    total = _bound("token_loss", inputs, entropy=True)
    rollout = inputs.rollout()
    return inputs.step(lambda: total(inputs.target, _policy, *rollout)[0] / inputs.counted)


@contender("shardloss, forward KL", "KL", passes=5, beta=0.0)
@contender("shardloss, reverse KL", loss=None, passes=5, beta=1.0)
@contender("shardloss, JSD", "JSD", passes=7, beta=0.5)
@contender("shardloss, TV", loss=None, passes=7, divergence="tv")
@contender("shardloss two heads, KL", "KL", beta=0.0)
@contender("shardloss two heads, JSD", "JSD", beta=0.5)
@contender("shardloss two heads, TV", loss=None, divergence="tv")
def _distillation(inputs: Inputs, **options: Any) -> TimedStep:
    distil = _bound("distillation_loss", inputs, **options)
    teacher = inputs.teacher()
    return inputs.step(lambda: distil(*teacher, inputs.target).loss)
