"""One forward and backward pass of each distillation loss, on the same inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

import shardloss
from shardloss._commands.bench import cases
from shardloss._commands.bench.inputs import PADDING, Inputs, Step, differentiated


def _teacher(inputs: Inputs) -> Tensor:
    """Logits, or the weight of a head."""
    return inputs.original.flip(0)


def _ours(beta: float | None, inputs: Inputs, **options: Any) -> Step:
    teacher, options = _teacher(inputs), {"beta": beta, **options, **inputs.placing}
    return inputs.step(lambda x, t: shardloss.distillation_loss(x, teacher, t, **options).loss)


def _by_hand(inputs: Inputs) -> Step:
    """DTensor gathers the classes for `log_softmax`."""
    leaf: Any = inputs.dtensor()
    layout = {"shape": leaf.shape, "stride": leaf.stride()}
    teacher = DTensor.from_local(_teacher(inputs), inputs.mesh, leaf.placements, **layout)

    def step() -> Tensor:
        p, q = (each.log_softmax(-1, dtype=torch.float32) for each in (teacher, leaf))
        return differentiated((p.exp() * (p - q)).sum(-1).mean(), [leaf])

    return step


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
    loss, teacher = functional.liger_jsd, _teacher(inputs)
    if name == "KL":
        loss = partial(functional.liger_kl_div, reduction="batchmean", log_target=True)
    return inputs.step(
        lambda x, _: loss(*(each.log_softmax(-1, dtype=torch.float32) for each in (x, teacher)))
    )


def two_heads(beta: float | None, inputs: Inputs, **options: Any) -> Step:
    teacher = inputs.hidden.detach(), _teacher(inputs)
    loss: Any = partial(shardloss.linear_distillation_loss, beta=beta, **options, **inputs.placing)
    return inputs.step(lambda w, t: loss(inputs.hidden, w, *teacher, t).loss)


def _trl(beta: float, inputs: Inputs) -> Step:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    inputs.need_one_rank()
    teacher, loss = (inputs.hidden.detach(), _teacher(inputs)), ChunkedDivergenceFunction.apply
    return inputs.step(lambda w, _: loss(inputs.hidden, w, None, *teacher, None, beta)[0].mean())


def liger_heads(beta: float, inputs: Inputs) -> Step:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    inputs.need_gpu()
    inputs.need_one_rank()
    teacher = inputs.hidden.detach(), _teacher(inputs)
    return inputs.step(
        lambda w, t: liger_fused_linear_jsd(
            inputs.hidden, w, *teacher, t, jsd_beta=beta, accum_dtype=torch.float32
        )
    )


CONTENDERS: dict[str, Callable[[Inputs], Step]] = {
    cases.KL: partial(_ours, 0.0),
    cases.REVERSE_KL: partial(_ours, 1.0),
    cases.JSD: partial(_ours, 0.5),
    cases.TV: partial(_ours, None, divergence="tv"),
    cases.TV_HEAD: partial(two_heads, None, divergence="tv"),
    cases.KL_BY_HAND: _by_hand,
    cases.IDS: _ids,
    cases.TOP: _top,
    "liger KL": partial(_liger, "KL"),
    "liger JSD": partial(_liger, "JSD"),
    cases.KL_HEAD: partial(two_heads, 0.0),
    cases.JSD_HEAD: partial(two_heads, 0.5),
    cases.TRL_KL: partial(_trl, 0.0),
    cases.TRL_JSD: partial(_trl, 0.5),
    "liger fused linear JSD": partial(liger_heads, 0.5),
}
