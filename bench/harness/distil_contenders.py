"""One forward and backward pass of each distillation loss, on the same inputs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import shardloss
from shardloss._bench import cases
from shardloss._bench.inputs import PADDING, Contender, Inputs, Step


def _ours(beta: float | None, inputs: Inputs, **options: Any) -> Step:
    teacher, options = inputs.teacher(), {"beta": beta, **options, **inputs.placing}
    return inputs.step(lambda x, t: shardloss.distillation_loss(x, teacher, t, **options).loss)


def _by_hand(inputs: Inputs, compile: bool = False) -> Step:
    """On several ranks, DTensor gathers the classes for `log_softmax`."""
    teacher = inputs.teacher()

    def log_softmax(logits: Tensor) -> Tensor:
        whole = inputs.dtensor(logits) if inputs.mesh.size() > 1 else logits
        return whole.log_softmax(-1, dtype=torch.float32)

    def loss(shard: Tensor, _: Tensor) -> Tensor:
        with torch.no_grad():
            p = log_softmax(inputs.logits(teacher))
        return (p.exp() * (p - log_softmax(inputs.logits(shard)))).sum(-1).mean()

    return inputs.step(torch.compile(loss, dynamic=False) if compile else loss)


def _ids(inputs: Inputs) -> Step:
    places = torch.arange(64, device=inputs.target.device) * 1999
    ids = (inputs.target[:, None] + places) % (inputs.case.classes - PADDING)
    return inputs.step(lambda x, _: -shardloss.token_stats(x, ids, **inputs.placing).logprob.mean())


def _top(inputs: Inputs) -> Step:
    k = min(64, inputs.case.classes)
    return lambda: shardloss.top_logprobs(inputs.shard, k, **inputs.placing)


def _liger(name: str, inputs: Inputs) -> Step:
    """Its kernels take log-probabilities."""
    from liger_kernel.transformers import functional

    inputs.need_gpu()
    inputs.need_one_rank()
    loss, teacher = functional.liger_jsd, inputs.teacher()
    if name == "KL":
        loss = partial(functional.liger_kl_div, reduction="batchmean", log_target=True)
    return inputs.step(
        lambda x, _: loss(*(each.log_softmax(-1, dtype=torch.float32) for each in (x, teacher)))
    )


def _two_heads(beta: float | None, inputs: Inputs, **options: Any) -> Step:
    teacher = inputs.hidden.detach(), inputs.teacher()
    options |= inputs.head_options
    loss: Any = partial(shardloss.linear_distillation_loss, beta=beta, **options)
    return inputs.step(lambda w, t: loss(inputs.hidden, w, *teacher, t).loss)


def _trl(beta: float, inputs: Inputs) -> Step:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    inputs.need_one_rank()
    teacher, loss = (inputs.hidden.detach(), inputs.teacher()), ChunkedDivergenceFunction.apply
    return inputs.step(lambda w, _: loss(inputs.hidden, w, None, *teacher, None, beta)[0].mean())


def _liger_heads(beta: float, inputs: Inputs) -> Step:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    inputs.need_gpu()
    inputs.need_one_rank()
    teacher = inputs.hidden.detach(), inputs.teacher()
    return inputs.step(
        lambda w, t: liger_fused_linear_jsd(inputs.hidden, w, *teacher, t, jsd_beta=beta)
    )


CONTENDERS: dict[str, Contender] = {
    cases.KL: partial(_ours, 0.0),
    cases.REVERSE_KL: partial(_ours, 1.0),
    cases.JSD: partial(_ours, 0.5),
    cases.TV: partial(_ours, None, divergence="tv"),
    cases.TV_HEAD: partial(_two_heads, None, divergence="tv"),
    cases.KL_BY_HAND: _by_hand,
    cases.LINEAR_KL: _by_hand,
    cases.LINEAR_KL_COMPILED: partial(_by_hand, compile=True),
    cases.LIGER_KL: partial(_liger_heads, 0.0),
    cases.IDS: _ids,
    cases.TOP: _top,
    "liger KL": partial(_liger, "KL"),
    "liger JSD": partial(_liger, "JSD"),
    cases.KL_HEAD: partial(_two_heads, 0.0),
    cases.JSD_HEAD: partial(_two_heads, 0.5),
    cases.TRL_KL: partial(_trl, 0.0),
    cases.TRL_JSD: partial(_trl, 0.5),
    "liger fused linear JSD": partial(_liger_heads, 0.5),
}
