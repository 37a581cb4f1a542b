"""One forward and backward pass of each head, on the same inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import shardloss
from shardloss._bench import cases
from shardloss._bench.inputs import Contender, Inputs, Skipped, Step
from shardloss._head.schedule import Shape, make_schedule

_TRL_CHUNK = 32768  # classes, as its trainers ask for


def chunk_length(inputs: Inputs) -> int:
    """Return the tokens of which shardloss's head holds the logits' gradient at once."""
    case, world = inputs.case, inputs.mesh.size()
    sizes = case.tokens, case.tokens, case.hidden, -(-case.classes // world), world
    shape = Shape(*sizes, inputs.target.is_cpu, case.dtype.itemsize)
    runs = make_schedule(shape, inputs.width, True, True).runs
    return max(chunks[-1].stop - chunks[0].start for chunks in runs)


def _fused(inputs: Inputs, **options: Any) -> Step:
    options |= {"skip_ignored": inputs.case.ignored, **inputs.head_options}
    return inputs.step(
        lambda w, t: shardloss.linear_cross_entropy(inputs.hidden, w, t, **options).mean()
    )


def _float32_logits(inputs: Inputs) -> Step:
    if inputs.case.dtype == torch.float32:
        raise Skipped("needs a 16-bit dtype")
    return _fused(inputs, logits_dtype=torch.float32)


def _unfused_head(inputs: Inputs) -> Step:
    return inputs.step(
        lambda w, t: shardloss.cross_entropy(
            inputs.logits(w), t, inplace_backward=True, **inputs.placing
        )
    )


def _products(inputs: Inputs) -> Step:
    """Into buffers that exist already, so that nothing but the products is timed."""
    hidden, weight = inputs.hidden.detach(), inputs.original
    logits = hidden.new_empty((inputs.case.tokens, inputs.width))
    grads = torch.empty_like(hidden), torch.empty_like(weight)

    def step() -> None:
        torch.mm(hidden, weight.t(), out=logits)
        torch.mm(logits, weight, out=grads[0])
        torch.mm(logits.t(), hidden, out=grads[1])

    return step


def _torch_head(inputs: Inputs, **settings: Any) -> Step:
    """Without options it builds the whole logits."""
    if not hasattr(F, "linear_cross_entropy"):
        raise Skipped(f"not in torch {torch.__version__}")
    inputs.need_one_rank()
    settings = settings and {"chunking_method": None} | settings
    options = torch.nn.LinearCrossEntropyOptions(**settings) if settings else None
    return inputs.step(lambda w, t: F.linear_cross_entropy(inputs.hidden, w, t, options=options))


def liger_head(inputs: Inputs, **settings: Any) -> Step:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as head

    inputs.need_gpu()
    inputs.need_one_rank()
    return inputs.step(lambda w, t: head(inputs.hidden, w, t, **settings).mean())


def _liger_parallel(inputs: Inputs, **settings: Any) -> Step:
    """It takes no chunk size."""
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as liger

    inputs.need_gpu()
    inputs.need_equal_shards()
    head = liger.LigerFusedLinearScaledCrossEntropyTPFunction.apply
    return inputs.step(lambda w, t: head(inputs.hidden, w, t, inputs.group, **settings).mean())


def _cut(inputs: Inputs, **settings: Any) -> Step:
    """As it comes, it drops the blocks of the logits' gradient whose entries are all small."""
    from cut_cross_entropy import linear_cross_entropy  # type: ignore[import-not-found]

    inputs.need_gpu()
    inputs.need_one_rank()
    if inputs.case.dtype == torch.float32:
        raise Skipped("needs a 16-bit dtype")
    return inputs.step(lambda w, t: linear_cross_entropy(inputs.hidden, w, t, **settings))


def _variants(head: Callable[..., Step], settings: cases.Settings) -> dict[str, Contender]:
    return {name: partial(head, **keywords) for name, keywords in settings.items()}


def _ppo(logprob: Tensor, entropy: Tensor | None, old: Tensor, advantage: Tensor) -> Tensor:
    assert entropy is not None
    ratio = (logprob - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) - 0.01 * entropy


def _rollout(inputs: Inputs) -> tuple[Tensor, Tensor]:
    spread = torch.linspace(-1, 1, inputs.case.tokens, device=inputs.target.device)
    return spread - torch.tensor(inputs.case.classes).log(), spread.flip(0)


def _policy(inputs: Inputs) -> Step:
    rollout = _rollout(inputs)

    def loss_fn(stats: shardloss.TokenStats, old: Tensor, advantage: Tensor) -> Tensor:
        return _ppo(stats.logprob, stats.entropy, old, advantage)

    def loss(weight: Tensor, target: Tensor) -> Tensor:
        total, _ = shardloss.linear_token_loss(
            inputs.hidden, weight, target, loss_fn, *rollout, entropy=True, **inputs.head_options
        )
        return total / len(target)

    return inputs.step(loss)


def _stats_policy(inputs: Inputs) -> Step:
    rollout = _rollout(inputs)

    def loss(weight: Tensor, target: Tensor) -> Tensor:
        stats = shardloss.linear_token_stats(
            inputs.hidden, weight, target, entropy=True, **inputs.head_options
        )
        return _ppo(stats.logprob, stats.entropy, *rollout).mean()

    return inputs.step(loss)


def _logprobs(inputs: Inputs, **options: Any) -> Step:
    options |= inputs.head_options
    return inputs.step(
        lambda w, t: -shardloss.linear_token_stats(inputs.hidden, w, t, **options).logprob.mean()
    )


def _trl(inputs: Inputs, policy: bool = False, support: Tensor | None = None) -> Step:
    from trl.kernels import ChunkedLogProbFunction

    inputs.need_one_rank()
    rollout, outputs = _rollout(inputs), ("entropy",) if policy else ()

    def loss(weight: Tensor, target: Tensor) -> Tensor:
        chunk = min(_TRL_CHUNK, inputs.width)
        logprob, entropy, *_ = ChunkedLogProbFunction.apply(
            inputs.hidden, weight, None, target, 1.0, chunk, None, 1.0, outputs, support
        )
        return (_ppo(logprob, entropy, *rollout) if policy else -logprob).mean()

    return inputs.step(loss)


CONTENDERS: dict[str, Contender] = {
    cases.FUSED: _fused,
    cases.FUSED_NONE: lambda inputs: _fused(inputs, reduction="none"),
    cases.FUSED_FLOAT32: _float32_logits,
    cases.PRODUCTS: _products,
    cases.UNFUSED: _unfused_head,
    **_variants(_torch_head, cases.TORCH_HEADS),
    cases.TRL: _trl,
    **_variants(liger_head, cases.LIGER_HEADS | cases.LIGER_PER_TOKEN),
    **_variants(_liger_parallel, cases.LIGER_SHARDED_HEADS),
    **_variants(_cut, cases.CUT_HEADS),
    cases.POLICY: _policy,
    cases.STATS_POLICY: _stats_policy,
    cases.TRL_POLICY: lambda inputs: _trl(inputs, policy=True),
    cases.DENSE_HEAD: _logprobs,
    cases.SUPPORT_HEAD: lambda inputs: _logprobs(inputs, support=inputs.support()),
    cases.TRL_SUPPORT: lambda inputs: _trl(inputs, support=inputs.support()),
}
