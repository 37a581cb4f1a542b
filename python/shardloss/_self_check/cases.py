"""What `check` compares: each public loss on this rank's shard, and its formula on whole logits.

On a GPU most of the time goes to compiling, so the cases share their shapes where they can.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import shardloss
from shardloss._head import fp8
from shardloss._head.step import lack_of_fp8
from shardloss._self_check import formulas

_HIDDEN = 32
_PADDING = 3


class Batch:
    """Random tensors, the same on every rank. The last shard is shorter, and ends in padding.

    The logits are small multiples of 1/16, which every dtype and every matmul gets exactly.
    """

    def __init__(self, mesh: DeviceMesh, tokens: int, width: int, dtype: torch.dtype) -> None:
        self.mesh = mesh
        self.dtype = dtype
        self.random = torch.Generator().manual_seed(0)
        self.classes = classes = width * mesh.size() - (mesh.size() > 1)
        first = mesh.get_local_rank() * width
        self.span = slice(first, first + width)
        self.hidden, self.teacher_hidden = both = self.integers(-1, 2, 2, tokens, _HIDDEN).to(dtype)
        self.weight = (self.integers(-8, 9, classes, _HIDDEN) / 16).to(dtype)
        self.logits, self.teacher = F.linear(both.float(), self.weight.float()).to(dtype)
        self.ids = ids = self.integers(0, classes - _PADDING, tokens, 64)
        ids[:, 9] = ids[:, 3]
        ids[1::3, 5:8] = ids[2::5] = -100
        self.target = ids[:, 0]
        self.per_token = self.integers(4, 17, tokens) / 8

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.random).to(self.mesh.device_type)

    def call(self, name: str, *arguments: Any, **options: Any) -> Any:
        """Call a public function on this batch's ranks. A fused head takes several chunks."""
        if name.startswith("linear_"):
            options["chunk_size"] = 8
        function = getattr(shardloss, name)
        return function(*arguments, group=self.mesh, vocab_size=self.classes, **options)

    def logprob(self, logits: Tensor) -> Tensor:
        return formulas.token_stats(logits, self.target).logprob


class InexactBatch(Batch):
    """Its heads' logits lie around 40, where each way of rounding them gives other probabilities.

    The first channel adds the same to all of a token's logits.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh, 20, 4099, torch.bfloat16)
        self.hidden, self.teacher_hidden = both = self.normal(2, 20, _HIDDEN)
        self.weight = self.normal(self.classes, _HIDDEN)
        self.bias = self.normal(self.classes)
        both[..., 0] = 40
        self.weight[:, 0] = 1

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.random).to(self.mesh.device_type, self.dtype)


class Case(NamedTuple):
    name: str  # the public function, and after a comma what is special
    batch: Batch
    ours: Callable[..., Any]  # of this rank's logits, or of the hidden states and its weight
    formula: Callable[[Tensor], Any]  # of whole logits
    least_error: float = 0.0  # what PyTorch's error counts as, where the formula has none

    @property
    def head(self) -> bool:
        return self.name.lower().startswith(("linear", "embedding"))


def _plain(name: str, batch: Batch, argument: Any, **options: Any) -> Case:
    """Return the case of a function that takes its operands, any teacher's, and this argument."""
    function = name.partition(",")[0]
    distils = "distillation" in function

    def ours(*operands: Tensor) -> Any:
        if distils and len(operands) == 2:
            operands += batch.teacher_hidden, batch.weight[batch.span]
        elif distils:
            operands += (batch.teacher[:, batch.span],)
        return batch.call(function, *operands, argument, **options)

    def formula(logits: Tensor) -> Any:
        wholes = [logits, batch.teacher] if distils else [logits]
        return getattr(formulas, function.removeprefix("linear_"))(*wholes, argument, **options)

    return Case(name, batch, ours, formula)


def _in_place(batch: Batch) -> Case:
    module = batch.call("CrossEntropyLoss", reduction="none", inplace_backward=True)
    formula = partial(formulas.cross_entropy, target=batch.target, reduction="none")
    return Case("CrossEntropyLoss, in place", batch, lambda x: module(x * 1, batch.target), formula)


def _in_context(batch: Batch) -> Case:
    def ours(logits: Tensor) -> Tensor:
        whole = batch.logits
        sharded = DTensor.from_local(
            logits, batch.mesh, [Shard(1)], shape=whole.shape, stride=whole.stride()
        )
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

    def ours(*head: Tensor) -> Tensor:
        return batch.call("linear_token_loss", *head, batch.target, policy, batch.per_token)[0]

    def formula(logits: Tensor) -> Tensor:
        return (-batch.logprob(logits) * batch.per_token).sum()

    return Case("linear_token_loss", batch, ours, formula)


def _own_tokens(batch: Batch) -> Case:
    """Each rank takes some tokens. Their losses and input gradients add up to the whole's."""
    tokens = slice(batch.mesh.get_local_rank(), None, batch.mesh.size())

    def summed(tensor: Tensor) -> Tensor:
        total = tensor.detach().clone()
        dist.all_reduce(total, group=batch.mesh.get_group())
        return total

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        hidden.register_hook(summed)
        arguments = hidden[tokens], weight, batch.target[tokens]
        loss = batch.call("linear_cross_entropy", *arguments, reduction="sum", data_parallel="sum")
        return loss - loss.detach() + summed(loss)

    formula = partial(formulas.cross_entropy, target=batch.target, reduction="sum")
    return Case("linear_cross_entropy, own tokens", batch, ours, formula)


def _float32_logits(batch: Batch) -> Case:
    """These logits need more digits than 16 bits have, so rounding them would be a mismatch."""
    bias = (batch.integers(-2048, 2049, batch.classes) / 128).to(batch.dtype)
    name = "linear_token_stats, float32 logits"
    case = _plain(name, batch, batch.target, linear_bias=bias[batch.span])
    return case._replace(formula=lambda logits: formulas.token_stats(logits + bias, batch.target))


def _in_fp8(batch: Batch) -> Case:
    """A tail with so few distinct entries is off by 0.4%, and all entries in FP8 by 3%."""

    module = batch.call("LinearCrossEntropyLoss", chunk_size=8, fp8_backward=True)

    def ours(*head: Tensor) -> Any:
        with mock.patch.object(fp8, "pays", return_value=True):  # which it does not at this size
            return module(*head, batch.target)

    formula = partial(formulas.cross_entropy, target=batch.target)
    return Case("LinearCrossEntropyLoss, FP8", batch, ours, formula, least_error=2**-8)


def _frozen(batch: Batch) -> Case:
    """A frozen head forms the input's gradient in the forward pass, and the other the weight's."""

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        of_input, of_weight = (
            batch.call("linear_token_stats", *head, batch.target).logprob
            for head in [(hidden, weight.detach()), (hidden.detach(), weight)]
        )
        return of_input + (of_weight - of_weight.detach())

    return Case("linear_token_stats, frozen", batch, ours, batch.logprob)


def _embedding(batch: Batch) -> Case:
    ids = batch.target.clamp(min=0)

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return (hidden.float() * batch.call("embedding", ids, weight)).sum(-1)

    return Case("embedding", batch, ours, lambda logits: logits.gather(1, ids[:, None])[:, 0])


def _recomputed(function: str, batch: InexactBatch, **options: Any) -> Case:
    """The backward pass must recompute the very logits that the forward pass normalised.

    Only then do its probabilities add up to 1, so that the first channel has no gradient. Comparing
    gradients with float64 would not show this: rounding the logits at all costs as much. Logits of
    16 bits magnify a difference in the last bits.
    """
    options.update(linear_bias=batch.bias[batch.span], logits_dtype=batch.dtype)
    case = _plain(f"{function}, recomputed", batch, batch.target, **options)

    def ours(*head: Tensor) -> Tensor:
        return 1 + torch.autograd.grad(case.ours(*head)[0].sum(), head)[0][:, 0].float()

    one_rounding = torch.finfo(batch.dtype).eps / 2
    return Case(case.name, batch, ours, lambda logits: torch.ones_like(logits[:, 0]), one_rounding)


def _invariant(batch: Batch) -> Case:
    """A result is NaN unless it has the bits of a call on that token's whole logits alone."""

    def ours(logits: Tensor) -> Tensor:
        logprob = batch.call("token_stats", logits, batch.target, invariant=True).logprob
        tokens = zip(batch.logits.split(1), batch.target.split(1), strict=True)
        alone = [shardloss.token_stats(*token, invariant=True).logprob for token in tokens]
        return logprob.where(logprob == torch.cat(alone), torch.nan)

    return Case("token_stats, invariant", batch, ours, batch.logprob)


def cases(mesh: DeviceMesh) -> Iterator[Case]:
    wide = Batch(mesh, 6, 33001, torch.bfloat16)
    yield _plain("cross_entropy, wide rows", wide, wide.target)
    yield _in_context(wide)
    many = Batch(mesh, 1100, 101, torch.float32)
    yield _plain(
        "cross_entropy, all options",
        many,
        many.target,
        weight=many.integers(1, 9, many.classes) / 4,
        label_smoothing=0.1,
        z_loss=1e-3,
        logit_scale=0.7,
        softcap=8.0,
        valid_vocab_size=many.classes - _PADDING,
    )
    yield _in_place(Batch(mesh, 20, 4099, torch.float16))

    batch = Batch(mesh, 20, 4099, torch.bfloat16)
    target = batch.target
    extras = {"entropy": True, "argmax": True, "temperature": batch.per_token}
    yield _plain("token_stats, entropy and argmax", batch, target, **extras)
    yield _plain("token_stats, 64 ids", batch, batch.ids)
    yield _plain("token_stats, support", batch, target, support=batch.ids[:, 1:], **extras)
    yield _invariant(batch)
    yield _plain("top_logprobs, k=20", batch, 20)
    soft = {"temperature": 2.0, "hard_weight": 0.5}
    yield _plain("distillation_loss, forward KL", batch, target, **soft)
    yield _plain("distillation_loss, reverse KL", batch, target, beta=1.0)
    yield _plain("distillation_loss, JSD", batch, target, beta=0.3)
    yield _plain("distillation_loss, TV", batch, target, divergence="tv")
    yield _plain("distillation_loss, acceptance", batch, target, divergence="acceptance")
    yield _plain("linear_cross_entropy", batch, target)
    yield _own_tokens(batch)
    if not lack_of_fp8(batch.weight, batch.dtype):
        yield _in_fp8(batch)
    yield _plain("linear_token_stats", batch, batch.ids)
    yield _float32_logits(batch)
    narrow = Batch(mesh, 20, 101, torch.bfloat16)
    yield _plain("linear_token_stats, support", narrow, narrow.target, support=narrow.ids)
    yield _plain("token_stats, ids, support", narrow, narrow.ids[:, :12], support=narrow.ids)
    yield _token_loss(batch)
    yield _plain("linear_top_logprobs", batch, 20)
    yield _plain("linear_distillation_loss", batch, target, **soft)
    inexact = InexactBatch(mesh)
    yield _recomputed("linear_token_stats", inexact)
    yield _recomputed("linear_distillation_loss", inexact, reduction="none", **soft)
    yield _frozen(batch)
    yield _embedding(narrow)
    yield Case("linear", narrow, partial(narrow.call, "linear"), lambda logits: logits)
