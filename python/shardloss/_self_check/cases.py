"""What `check` compares: each public loss on this rank's shard, and its formula on whole logits.

On a GPU most of the time goes to compiling, so the cases share their shapes where they can.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import shardloss
from shardloss._self_check import formulas

_HIDDEN, _PADDING = 32, 3


class Batch:
    """Random tensors, the same on every rank. The last shard is shorter, and ends in padding.

    The logits are small multiples of 1/16, which every dtype and every matrix product gets exactly.
    """

    def __init__(self, mesh: DeviceMesh, tokens: int, width: int, dtype: torch.dtype) -> None:
        self.mesh, self.dtype, self.random = mesh, dtype, torch.Generator().manual_seed(0)
        self.classes = classes = width * mesh.size() - (mesh.size() > 1)
        self.span = slice(mesh.get_local_rank() * width, (mesh.get_local_rank() + 1) * width)
        self.where: dict[str, Any] = {"group": mesh, "vocab_size": classes}
        self.hidden, self.teacher_hidden = self.integers(-1, 2, 2, tokens, _HIDDEN).to(dtype)
        self.weight = (self.integers(-8, 9, classes, _HIDDEN) / 16).to(dtype)
        self.logits, self.teacher = (
            F.linear(each.float(), self.weight.float()).to(dtype)
            for each in (self.hidden, self.teacher_hidden)
        )
        self.ids = self.integers(0, classes - _PADDING, tokens, 64)
        self.ids[:, 9], self.ids[1::3, 5:8], self.ids[2::5] = self.ids[:, 3], -100, -100
        self.target, self.per_token = self.ids[:, 0], self.integers(4, 17, tokens) / 8

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.random).to(self.mesh.device_type)


class InexactBatch(Batch):
    """Its heads' logits lie around 40, where each way of rounding them gives other probabilities.

    The first channel adds the same to all of a token's logits.
    """

    def __init__(self, mesh: DeviceMesh, tokens: int, width: int, dtype: torch.dtype) -> None:
        super().__init__(mesh, tokens, width, dtype)
        both = self.normal(2, tokens, _HIDDEN)
        self.weight, self.bias = self.normal(self.classes, _HIDDEN), self.normal(self.classes)
        both[..., 0], self.weight[:, 0] = 40, 1
        self.hidden, self.teacher_hidden = both

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random).to(self.mesh.device_type, self.dtype)


class Case(NamedTuple):
    name: str
    batch: Batch
    ours: Callable[..., Any]  # of this rank's logits, or of the hidden states and its weight
    formula: Callable[[Tensor], Any]  # of whole logits
    head: bool = False
    least_error: float = 0.0  # what PyTorch's error counts as, where the formula has none


def _on_logits(name: str, detail: str, batch: Batch, *arguments: Any, **options: Any) -> Case:
    def ours(logits: Tensor) -> Any:
        own = [each[:, batch.span] if each is batch.teacher else each for each in arguments]
        return getattr(shardloss, name)(logits, *own, **batch.where, **options)

    def formula(logits: Tensor) -> Any:
        return getattr(formulas, name)(logits, *arguments, **options)

    return Case(f"{name}, {detail}", batch, ours, formula)


def _on_head(name: str, batch: Batch, *arguments: Any, **options: Any) -> Case:
    def ours(hidden: Tensor, weight: Tensor) -> Any:
        own = arguments
        if own[0] is batch.teacher:
            own = batch.teacher_hidden, batch.weight[batch.span], *own[1:]
        function = getattr(shardloss, f"linear_{name}")
        return function(hidden, weight, *own, chunk_size=8, **batch.where, **options)

    formula = _on_logits(name, "", batch, *arguments, **options).formula
    return Case(
        f"linear_{name}" + ", support" * ("support" in options), batch, ours, formula, head=True
    )


def _in_place(batch: Batch) -> Case:
    module = shardloss.CrossEntropyLoss(reduction="none", inplace_backward=True, **batch.where)
    formula = partial(formulas.cross_entropy, target=batch.target, reduction="none")
    return Case("CrossEntropyLoss, in place", batch, lambda x: module(x * 1, batch.target), formula)


def _in_context(batch: Batch) -> Case:
    def ours(logits: Tensor) -> Tensor:
        layout: dict[str, Any] = {"shape": batch.logits.shape, "stride": batch.logits.stride()}
        sharded = DTensor.from_local(logits, batch.mesh, [Shard(1)], **layout)
        with shardloss.loss_parallel():
            loss: Any = F.cross_entropy(sharded, batch.target)
        return loss.to_local()

    def formula(logits: Tensor) -> Tensor:
        """In the context, the loss has the logits' dtype, as in PyTorch."""
        loss = formulas.cross_entropy(logits, batch.target)
        return loss if loss.dtype == torch.float64 else loss.to(batch.dtype)

    return Case("loss_parallel", batch, ours, formula)


def _token_loss(batch: Batch) -> Case:
    def policy(stats: shardloss.TokenStats, advantage: Tensor) -> Tensor:
        return -stats.logprob * advantage

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        arguments = hidden, weight, batch.target, policy, batch.per_token
        return shardloss.linear_token_loss(*arguments, chunk_size=8, **batch.where)[0]

    def formula(logits: Tensor) -> Tensor:
        return policy(formulas.token_stats(logits, batch.target), batch.per_token).sum()

    return Case("linear_token_loss", batch, ours, formula, head=True)


def _own_tokens(batch: Batch) -> Case:
    """Each rank takes some tokens. Their losses and input gradients add up to the whole's."""
    own = slice(batch.mesh.get_local_rank(), None, batch.mesh.size())

    def summed(tensor: Tensor) -> Tensor:
        total = tensor.detach().clone()
        dist.all_reduce(total, group=batch.mesh.get_group())
        return total

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        hidden.register_hook(summed)
        options = {"reduction": "sum", "data_parallel": "sum", "chunk_size": 8, **batch.where}
        loss = shardloss.linear_cross_entropy(hidden[own], weight, batch.target[own], **options)
        return loss - loss.detach() + summed(loss)

    formula = partial(formulas.cross_entropy, target=batch.target, reduction="sum")
    return Case("linear_cross_entropy, own tokens", batch, ours, formula, head=True)


def _float32_logits(batch: Batch) -> Case:
    """These logits need more digits than 16 bits have, so rounding them would be a mismatch."""
    bias = (batch.integers(-2048, 2049, batch.classes) / 128).to(batch.dtype)

    def ours(hidden: Tensor, weight: Tensor) -> Any:
        options = {"linear_bias": bias[batch.span], **batch.where}
        return shardloss.linear_token_stats(hidden, weight, batch.target, chunk_size=8, **options)

    def formula(logits: Tensor) -> Any:
        return formulas.token_stats(logits + bias, batch.target)

    return Case("linear_token_stats, float32 logits", batch, ours, formula, head=True)


def _frozen(batch: Batch) -> Case:
    """A frozen head forms the input's gradient in the forward pass, and the other the weight's."""

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        of_input, of_weight = (
            shardloss.linear_token_stats(*head, batch.target, chunk_size=8, **batch.where).logprob
            for head in [(hidden, weight.detach()), (hidden.detach(), weight)]
        )
        return of_input + (of_weight - of_weight.detach())

    def formula(logits: Tensor) -> Tensor:
        return formulas.token_stats(logits, batch.target).logprob

    return Case("linear_token_stats, frozen", batch, ours, formula, head=True)


def _layers(batch: Batch) -> Iterator[Case]:
    ids = batch.target.clamp(min=0)

    def embedded(hidden: Tensor, weight: Tensor) -> Tensor:
        return (hidden.float() * shardloss.embedding(ids, weight, **batch.where)).sum(-1)

    def projected(hidden: Tensor, weight: Tensor) -> Tensor:
        return shardloss.linear(hidden, weight, **batch.where)

    yield Case("embedding", batch, embedded, lambda x: x.gather(1, ids[:, None])[:, 0], head=True)
    yield Case("linear", batch, projected, lambda logits: logits, head=True)


def _recomputed(name: str, batch: InexactBatch, **options: Any) -> Case:
    """The backward pass must recompute the very logits that the forward pass normalised.

    Only then do its probabilities add up to 1, so that the first channel has no gradient. Comparing
    gradients with float64 would not show this: rounding the logits at all costs as much.
    """

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        teacher = (batch.teacher_hidden, weight.detach()) * (name == "distillation_loss")
        function = partial(getattr(shardloss, f"linear_{name}"), chunk_size=8, **batch.where)
        bias = batch.bias[batch.span]
        per_token = function(hidden, weight, *teacher, batch.target, linear_bias=bias, **options)[0]
        return 1 + torch.autograd.grad(per_token.sum(), (hidden, weight))[0][:, 0].float()

    def formula(logits: Tensor) -> Tensor:
        return torch.ones_like(logits[:, 0])

    one_rounding = torch.finfo(batch.dtype).eps / 2
    return Case(f"linear_{name}, recomputed", batch, ours, formula, True, one_rounding)


def _invariant(batch: Batch) -> Case:
    """A result is NaN unless it has the bits of a call on that token's whole logits alone."""

    def ours(logits: Tensor) -> Tensor:
        stats = shardloss.token_stats(logits, batch.target, invariant=True, **batch.where)
        tokens = zip(batch.logits.split(1), batch.target.split(1), strict=True)
        alone = [shardloss.token_stats(*each, invariant=True).logprob for each in tokens]
        return stats.logprob.where(stats.logprob == torch.cat(alone), torch.nan)

    def formula(logits: Tensor) -> Tensor:
        return formulas.token_stats(logits, batch.target).logprob

    return Case("token_stats, invariant", batch, ours, formula)


def cases(mesh: DeviceMesh) -> Iterator[Case]:
    wide = Batch(mesh, 6, 33001, torch.bfloat16)
    yield _on_logits("cross_entropy", "wide rows", wide, wide.target)
    yield _in_context(wide)
    many = Batch(mesh, 1100, 101, torch.float32)
    options = {"label_smoothing": 0.1, "z_loss": 1e-3, "logit_scale": 0.7, "softcap": 8.0}
    extras = {
        "weight": many.integers(1, 9, many.classes) / 4,
        "valid_vocab_size": many.classes - _PADDING,
    }
    yield _on_logits("cross_entropy", "all options", many, many.target, **options, **extras)
    yield _in_place(Batch(mesh, 20, 4099, torch.float16))

    batch = Batch(mesh, 20, 4099, torch.bfloat16)
    target, teacher = batch.target, batch.teacher
    extras = {"entropy": True, "argmax": True, "temperature": batch.per_token}
    yield _on_logits("token_stats", "entropy and argmax", batch, target, **extras)
    yield _on_logits("token_stats", "64 ids", batch, batch.ids)
    yield _on_logits("token_stats", "support", batch, target, support=batch.ids[:, 1:], **extras)
    yield _invariant(batch)
    yield _on_logits("top_logprobs", "k=20", batch, 20)
    soft = {"temperature": 2.0, "hard_weight": 0.5}
    yield _on_logits("distillation_loss", "forward KL", batch, teacher, target, **soft)
    yield _on_logits("distillation_loss", "reverse KL", batch, teacher, target, beta=1.0)
    yield _on_logits("distillation_loss", "JSD", batch, teacher, target, beta=0.3)
    yield _on_logits("distillation_loss", "TV", batch, teacher, target, divergence="tv")
    yield _on_head("cross_entropy", batch, target)
    yield _own_tokens(batch)
    yield _on_head("token_stats", batch, batch.ids)
    yield _float32_logits(batch)
    narrow = Batch(mesh, 20, 101, torch.bfloat16)
    yield _on_head("token_stats", narrow, narrow.target, support=narrow.ids)
    yield _on_logits("token_stats", "ids, support", narrow, narrow.ids[:, :12], support=narrow.ids)
    yield _token_loss(batch)
    yield _on_head("top_logprobs", batch, 20)
    yield _on_head("distillation_loss", batch, teacher, target, **soft)
    inexact = InexactBatch(mesh, 20, 4099, torch.bfloat16)
    rounded = {"logits_dtype": inexact.dtype}  # which magnifies a difference in the last bits
    yield _recomputed("token_stats", inexact, **rounded)
    yield _recomputed("distillation_loss", inexact, reduction="none", **soft, **rounded)
    yield _frozen(batch)
    yield from _layers(narrow)
