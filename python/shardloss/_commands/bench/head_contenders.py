"""One forward and backward pass of each head, on the same inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import shardloss
from shardloss._commands.bench import cases
from shardloss._commands.bench.inputs import Inputs, Skipped, Step
from shardloss._engine.head.schedule import Shape, make_schedule

_TRL_CHUNK = 32768  # classes, as its trainers ask for


def chunk_length(inputs: Inputs) -> int:
    """The tokens in one of shardloss's default chunks."""
    case, world = inputs.case, inputs.mesh.size()
    sizes = case.tokens, case.tokens, case.hidden, -(-case.classes // world), world
    shape = Shape(*sizes, inputs.target.is_cpu, case.dtype.itemsize)
    return make_schedule(shape, inputs.width, True, True).chunks[0].stop


def _fused(inputs: Inputs, **options: Any) -> Step:
    options |= {"skip_ignored": inputs.case.ignored, **inputs.placing}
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
            F.linear(inputs.hidden, w), t, inplace_backward=True, **inputs.placing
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


def _torch_head(inputs: Inputs) -> Step:
    if not hasattr(F, "linear_cross_entropy"):
        raise Skipped(f"not in torch {torch.__version__}")
    inputs.need_one_rank()
    options = torch.nn.LinearCrossEntropyOptions()
    return inputs.step(lambda w, t: F.linear_cross_entropy(inputs.hidden, w, t, options=options))


def _liger(inputs: Inputs) -> Step:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    inputs.need_gpu()
    inputs.need_one_rank()
    # Its chunks hold about `tokens * chunk_mem_const * hidden / classes` tokens.
    case = inputs.case
    like_ours = max(1, round(chunk_length(inputs) * case.classes / (case.tokens * case.hidden)))
    options = {"accum_dtype": torch.float32, "chunk_mem_const": like_ours}
    return inputs.step(
        lambda w, t: liger_fused_linear_cross_entropy(inputs.hidden, w, t, **options)
    )


def _liger_parallel(inputs: Inputs) -> Step:
    """It takes no chunk size."""
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as liger

    inputs.need_gpu()
    inputs.need_equal_shards()
    head = liger.LigerFusedLinearScaledCrossEntropyTPFunction.apply
    return inputs.step(
        lambda w, t: head(inputs.hidden, w, t, inputs.group, accum_dtype=torch.float32).mean()
    )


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
            inputs.hidden, weight, target, loss_fn, *rollout, entropy=True, **inputs.placing
        )
        return total / len(target)

    return inputs.step(loss)


def _stats_policy(inputs: Inputs) -> Step:
    rollout = _rollout(inputs)

    def loss(weight: Tensor, target: Tensor) -> Tensor:
        stats = shardloss.linear_token_stats(
            inputs.hidden, weight, target, entropy=True, **inputs.placing
        )
        return _ppo(stats.logprob, stats.entropy, *rollout).mean()

    return inputs.step(loss)


def logprobs(inputs: Inputs, **options: Any) -> Step:
    options |= inputs.placing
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


CONTENDERS: dict[str, Callable[[Inputs], Step]] = {
    cases.FUSED: _fused,
    cases.FUSED_NONE: lambda inputs: _fused(inputs, reduction="none"),
    cases.FUSED_FLOAT32: _float32_logits,
    cases.PRODUCTS: _products,
    cases.UNFUSED: _unfused_head,
    cases.TORCH_HEAD: _torch_head,
    cases.TRL: _trl,
    "liger fused linear": _liger,
    "liger tensor-parallel head": _liger_parallel,
    cases.POLICY: _policy,
    cases.STATS_POLICY: _stats_policy,
    cases.TRL_POLICY: lambda inputs: _trl(inputs, policy=True),
    cases.DENSE_HEAD: logprobs,
    cases.SUPPORT_HEAD: lambda inputs: logprobs(inputs, support=inputs.support()),
    cases.TRL_SUPPORT: lambda inputs: _trl(inputs, support=inputs.support()),
}
