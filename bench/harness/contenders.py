"""One forward and backward pass of each loss on logits, and of PyTorch's after `F.linear`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor.parallel import loss_parallel

import shardloss
from shardloss._bench import (
    cases,
    distil_contenders,
    fsdp_contenders,
    head_contenders,
    peers,
)
from shardloss._bench.inputs import (
    PADDING,
    Contender,
    Inputs,
    Outcome,
    Step,
    differentiated,
)

Context = Callable[[], AbstractContextManager[Any]]


def _ours(inputs: Inputs, **options: Any) -> Step:
    return inputs.step(lambda x, t: shardloss.cross_entropy(x, t, **inputs.placing, **options))


def _all_options(inputs: Inputs) -> Step:
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "logit_scale": 0.5, "softcap": 30.0}
    return _ours(inputs, valid_vocab_size=inputs.case.classes - PADDING, **options)


def _entropy(inputs: Inputs) -> Step:
    def loss(logits: Tensor, target: Tensor) -> Tensor:
        stats = shardloss.token_stats(logits, target, entropy=True, **inputs.placing)
        assert stats.entropy is not None
        return -torch.add(stats.logprob, stats.entropy, alpha=0.01).mean()

    return inputs.step(loss)


def _over_a_support(inputs: Inputs) -> Step:
    options = {"support": inputs.support(), "inplace_backward": True, **inputs.placing}
    return inputs.step(lambda x, t: -shardloss.token_stats(x, t, **options).logprob.mean())


def _in_context(inputs: Inputs, context: Context, compile: bool = False) -> Step:
    """The DTensor of a head's logits is made in each step, and any other once."""
    leaf = None if inputs.case.hidden else inputs.dtensor(inputs.shard.detach()).requires_grad_()

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, target)

    function = torch.compile(loss, fullgraph=True, dynamic=False) if compile else loss

    def step() -> Outcome:
        with context():
            if leaf is not None:
                return differentiated(function(leaf, inputs.target), [leaf])
            mean = function(inputs.dtensor(inputs.logits(inputs.shard)), inputs.target)
            return differentiated(mean, inputs.leaves)

    return step


def _torch(inputs: Inputs, in_float32: bool = False, compile: bool = False) -> Step:
    """Trainers convert the logits to float32, or the loss would be rounded to their dtype."""
    inputs.need_one_rank()

    def loss(shard: Tensor, target: Tensor) -> Tensor:
        if in_float32:
            return F.cross_entropy(inputs.logits(shard).float(), target)
        return F.cross_entropy(inputs.logits(shard), target)

    return inputs.step(torch.compile(loss, dynamic=False) if compile else loss)


def _copy(inputs: Inputs) -> Step:
    destination = torch.empty_like(inputs.original)
    return lambda: destination.copy_(inputs.original).shape


def _floor(inputs: Inputs) -> Step:
    # Summing words is the fastest read that PyTorch has.
    words = inputs.original.view(-1)[: inputs.original.numel() // 4 * 4].view(torch.int64)
    return lambda: (words.sum(), inputs.original.clone())[1].shape


def _liger(inputs: Inputs, **options: Any) -> Step:
    from liger_kernel.transformers.functional import liger_cross_entropy

    inputs.need_gpu()
    inputs.need_one_rank()
    return inputs.step(lambda x, t: liger_cross_entropy(x, t, **options))


def _mean(losses: Tensor, target: Tensor) -> Tensor:
    return losses.sum() / (target != -100).sum()


def _liger_parallel(inputs: Inputs) -> Step:
    from liger_kernel.transformers.vocab_parallel_cross_entropy import (
        LigerVocabParallelCrossEntropy,
    )

    inputs.need_gpu()
    inputs.need_equal_shards()
    loss = LigerVocabParallelCrossEntropy()
    return inputs.step(lambda x, t: _mean(loss(x.unsqueeze(1), t[:, None], inputs.group), t))


def _flash(inputs: Inputs) -> Step:
    loss = peers.flash_attn_loss().cross_entropy_loss
    inputs.need_gpu()
    inputs.need_equal_shards()
    group = inputs.group if inputs.mesh.size() > 1 else None
    return inputs.step(lambda x, t: _mean(loss(x, t, process_group=group)[0], t))


def _quack(inputs: Inputs) -> Step:
    from quack.cross_entropy import cross_entropy

    inputs.need_gpu()
    inputs.need_one_rank()
    return inputs.step(cross_entropy)


def _transformer_engine(inputs: Inputs) -> Step:
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    inputs.need_gpu()
    inputs.need_equal_shards()
    return inputs.step(
        lambda x, t: parallel_cross_entropy(
            x.unsqueeze(0), t[None], reduce_loss=True, dist_process_group=inputs.group
        )
    )


_PYTORCH: dict[str, Contender] = {
    cases.TORCH: _torch,
    cases.TORCH_FLOAT: partial(_torch, in_float32=True),
    cases.TORCH_COMPILED: partial(_torch, in_float32=True, compile=True),
    cases.EAGER: partial(_in_context, context=loss_parallel),
    cases.COMPILED: partial(_in_context, context=loss_parallel, compile=True),
}
CONTENDERS: dict[str, Contender] = {
    cases.OURS: _ours,
    cases.INPLACE: lambda inputs: _ours(inputs, inplace_backward=True),
    cases.CONTEXT: lambda inputs: _in_context(inputs, shardloss.loss_parallel),
    **_PYTORCH,
    **{f"F.linear + {name}": contender for name, contender in _PYTORCH.items()},
    cases.COPY: _copy,
    cases.FLOOR: _floor,
    "liger": _liger,
    "liger vocab-parallel": _liger_parallel,
    "flash-attn": _flash,
    "quack": _quack,
    "transformer-engine": _transformer_engine,
    cases.ALL_OPTIONS: _all_options,
    cases.INVARIANT: lambda inputs: _ours(inputs, inplace_backward=True, invariant=True),
    cases.SUPPORT: _over_a_support,
    cases.ENTROPY: _entropy,
    cases.SOFTCAP: lambda inputs: _ours(inputs, softcap=30.0),
    cases.LIGER_SOFTCAP: lambda inputs: _liger(inputs, softcap=30.0),
    **head_contenders.CONTENDERS,
    **distil_contenders.CONTENDERS,
    **fsdp_contenders.CONTENDERS,
}
