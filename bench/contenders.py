"""One forward and backward pass of each contender, on the same inputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

import cases
import checkout  # noqa: F401
import shardloss

Step = Callable[[], Any]  # returns the loss, if it has one
Context = Callable[[], AbstractContextManager[Any]]
_PADDING = 3  # classes that no target names


class Skipped(Exception):
    pass


class Inputs:
    """`shard` is this rank's logits, or its rows of the head's weight."""

    def __init__(self, case: cases.Case, mesh: DeviceMesh) -> None:
        self.case, self.mesh, self.group = case, mesh, mesh.get_group()
        self.placing: dict[str, Any] = {"group": self.group, "vocab_size": case.classes}
        device, rank = mesh.device_type, mesh.get_local_rank()
        chunk = -(-case.classes // mesh.size())
        self.width = max(0, min(chunk, case.classes - rank * chunk))
        torch.manual_seed(0)
        self.target = torch.randint(case.classes - _PADDING, (case.tokens,), device=device)
        if case.ignored:
            self.target[::2] = -100
        self.hidden = torch.randn(case.tokens, case.hidden, dtype=case.dtype, device=device)
        self.hidden.requires_grad_()
        torch.manual_seed(1 + rank)
        shape = (self.width, case.hidden) if case.hidden else (case.tokens, self.width)
        self.original = torch.randn(shape, dtype=case.dtype, device=device)
        self.original *= case.hidden**-0.5 if case.hidden else 2
        self.shard = self.original.clone().requires_grad_()

    def restore(self) -> None:
        """Several contenders overwrite their logits."""
        self.shard.data.copy_(self.original)

    def dtensor(self) -> Tensor:
        case = self.case
        shape = (case.classes, case.hidden) if case.hidden else (case.tokens, case.classes)
        return DTensor.from_local(
            self.shard.detach(),
            self.mesh,
            [Shard(0 if case.hidden else 1)],
            shape=torch.Size(shape),
            stride=(shape[1], 1),
        ).requires_grad_()

    def step(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
        leaves = [self.shard, self.hidden] if self.case.hidden else [self.shard]
        return lambda: _differentiated(loss(self.shard, self.target), leaves)

    def need_one_rank(self) -> None:
        if self.mesh.size() > 1:
            raise Skipped("cannot shard")

    def need_gpu(self) -> None:
        if self.mesh.device_type != "cuda":
            raise Skipped("needs a GPU")

    def need_equal_shards(self) -> None:
        if self.case.classes % self.mesh.size():
            raise Skipped("needs equal shards")


def _differentiated(loss: Tensor, leaves: list[Any]) -> Tensor:
    torch.autograd.grad(loss, leaves)
    return loss


def _ours(inputs: Inputs, **options: Any) -> Step:
    return inputs.step(lambda x, t: shardloss.cross_entropy(x, t, **inputs.placing, **options))


def _all_options(inputs: Inputs) -> Step:
    options = {"label_smoothing": 0.1, "z_loss": 1e-4, "logit_scale": 0.5, "softcap": 30.0}
    return _ours(inputs, valid_vocab_size=inputs.case.classes - _PADDING, **options)


def _entropy(inputs: Inputs) -> Step:
    def loss(logits: Tensor, target: Tensor) -> Tensor:
        stats = shardloss.token_stats(logits, target, entropy=True, **inputs.placing)
        assert stats.entropy is not None
        return -torch.add(stats.logprob, stats.entropy, alpha=0.01).mean()

    return inputs.step(loss)


def _in_context(inputs: Inputs, context: Context, compile: bool = False) -> Step:
    leaves = [inputs.dtensor()]
    if inputs.case.hidden:
        hidden = DTensor.from_local(inputs.hidden.detach(), inputs.mesh, [Replicate()])
        leaves.append(hidden.requires_grad_())

    def loss(target: Tensor, shard: Tensor, hidden: Tensor | None = None) -> Tensor:
        return F.cross_entropy(shard if hidden is None else F.linear(hidden, shard), target)

    if compile:
        torch.compiler.reset()
    function = torch.compile(loss, fullgraph=True, dynamic=False) if compile else loss

    def step() -> Any:
        with context():
            return _differentiated(function(inputs.target, *leaves), leaves)

    return step


def _copy(inputs: Inputs) -> Step:
    destination = torch.empty_like(inputs.original)
    return lambda: destination.copy_(inputs.original).shape


def _floor(inputs: Inputs) -> Step:
    # Summing words is the fastest read that PyTorch has.
    words = inputs.original.view(-1).view(torch.int64)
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
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    inputs.need_gpu()
    inputs.need_equal_shards()
    return inputs.step(CrossEntropyLoss(process_group=inputs.group))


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


def _fused_head(inputs: Inputs) -> Step:
    return inputs.step(
        lambda w, t: shardloss.linear_cross_entropy(inputs.hidden, w, t, **inputs.placing)
    )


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


def _liger_head(inputs: Inputs) -> Step:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    inputs.need_gpu()
    inputs.need_one_rank()
    return inputs.step(lambda w, t: liger_fused_linear_cross_entropy(inputs.hidden, w, t))


CONTENDERS: dict[str, Callable[[Inputs], Step]] = {
    cases.OURS: _ours,
    cases.INPLACE: lambda inputs: _ours(inputs, inplace_backward=True),
    cases.CONTEXT: lambda inputs: _in_context(inputs, shardloss.loss_parallel),
    cases.EAGER: lambda inputs: _in_context(inputs, loss_parallel),
    cases.COMPILED: lambda inputs: _in_context(inputs, loss_parallel, compile=True),
    cases.COPY: _copy,
    cases.FLOOR: _floor,
    "liger": _liger,
    "liger vocab-parallel": _liger_parallel,
    "flash-attn": _flash,
    "quack": _quack,
    "transformer-engine": _transformer_engine,
    cases.ALL_OPTIONS: _all_options,
    cases.ENTROPY: _entropy,
    cases.SOFTCAP: lambda inputs: _ours(inputs, softcap=30.0),
    cases.LIGER_SOFTCAP: lambda inputs: _liger(inputs, softcap=30.0),
    cases.FUSED: _fused_head,
    cases.PRODUCTS: _products,
    "linear + shardloss": _unfused_head,
    "linear + torch loss_parallel": lambda inputs: _in_context(inputs, loss_parallel),
    "F.linear_cross_entropy": _torch_head,
    "liger fused linear": _liger_head,
}
