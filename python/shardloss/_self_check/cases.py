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


class Sample:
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
        """Call a public function on this sample's ranks. A fused head takes several chunks."""
        if name.startswith("linear_"):
            options["chunk_size"] = 8
        function = getattr(shardloss, name)
        return function(*arguments, group=self.mesh, vocab_size=self.classes, **options)

    def logprob(self, logits: Tensor) -> Tensor:
        return formulas.token_stats(logits, self.target).logprob


class InexactSample(Sample):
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


class Comparison(NamedTuple):
    name: str  # the public function, and after a comma what is special
    sample: Sample
    ours: Callable[..., Any]  # of this rank's logits, or of the hidden states and its weight
    formula: Callable[[Tensor], Any]  # of whole logits
    least_error: float = 0.0  # what PyTorch's error counts as, where the formula has none

    @property
    def head(self) -> bool:
        return self.name.lower().startswith(("linear", "embedding"))


def _plain(name: str, sample: Sample, argument: Any, **options: Any) -> Comparison:
    """Return the case of a function that takes its operands, any teacher's, and this argument."""
    function = name.partition(",")[0]
    distils = "distillation" in function

    def ours(*operands: Tensor) -> Any:
        if distils and len(operands) == 2:
            operands += sample.teacher_hidden, sample.weight[sample.span]
        elif distils:
            operands += (sample.teacher[:, sample.span],)
        return sample.call(function, *operands, argument, **options)

    def formula(logits: Tensor) -> Any:
        wholes = [logits, sample.teacher] if distils else [logits]
        return getattr(formulas, function.removeprefix("linear_"))(*wholes, argument, **options)

    return Comparison(name, sample, ours, formula)


def _in_place(sample: Sample) -> Comparison:
    module = sample.call("CrossEntropyLoss", reduction="none", inplace_backward=True)
    formula = partial(formulas.cross_entropy, target=sample.target, reduction="none")
    return Comparison(
        "CrossEntropyLoss, in place", sample, lambda x: module(x * 1, sample.target), formula
    )


def _in_context(sample: Sample) -> Comparison:
    def ours(logits: Tensor) -> Tensor:
        whole = sample.logits
        sharded = DTensor.from_local(
            logits, sample.mesh, [Shard(1)], shape=whole.shape, stride=whole.stride()
        )
        with shardloss.loss_parallel():
            loss: Any = F.cross_entropy(sharded, sample.target)
        return loss.to_local()

    def formula(logits: Tensor) -> Tensor:
        """In the context, the loss has the logits' dtype, as in PyTorch."""
        loss = formulas.cross_entropy(logits, sample.target)
        return loss if loss.dtype == torch.float64 else loss.to(sample.dtype)

    return Comparison("loss_parallel", sample, ours, formula)


def _token_loss(sample: Sample) -> Comparison:
    def policy(stats: shardloss.TokenStats, advantage: Tensor) -> Tensor:
        return -stats.logprob * advantage

    def ours(*head: Tensor) -> Tensor:
        return sample.call("linear_token_loss", *head, sample.target, policy, sample.per_token)[0]

    def formula(logits: Tensor) -> Tensor:
        return (-sample.logprob(logits) * sample.per_token).sum()

    return Comparison("linear_token_loss", sample, ours, formula)


def _own_tokens(sample: Sample) -> Comparison:
    """Each rank takes some tokens. Their losses and input gradients add up to the whole's."""
    tokens = slice(sample.mesh.get_local_rank(), None, sample.mesh.size())

    def summed(tensor: Tensor) -> Tensor:
        total = tensor.detach().clone()
        dist.all_reduce(total, group=sample.mesh.get_group())
        return total

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        hidden.register_hook(summed)
        arguments = hidden[tokens], weight, sample.target[tokens]
        loss = sample.call("linear_cross_entropy", *arguments, reduction="sum", data_parallel="sum")
        return loss - loss.detach() + summed(loss)

    formula = partial(formulas.cross_entropy, target=sample.target, reduction="sum")
    return Comparison("linear_cross_entropy, own tokens", sample, ours, formula)


def _float32_logits(sample: Sample) -> Comparison:
    """These logits need more digits than 16 bits have, so rounding them would be a mismatch."""
    bias = (sample.integers(-2048, 2049, sample.classes) / 128).to(sample.dtype)
    name = "linear_token_stats, float32 logits"
    case = _plain(name, sample, sample.target, linear_bias=bias[sample.span])
    return case._replace(formula=lambda logits: formulas.token_stats(logits + bias, sample.target))


def _in_fp8(sample: Sample) -> Comparison:
    """A tail with so few distinct entries is off by 0.4%, and all entries in FP8 by 3%."""

    module = sample.call("LinearCrossEntropyLoss", chunk_size=8, fp8_backward=True)

    def ours(*head: Tensor) -> Any:
        with mock.patch.object(fp8, "pays", return_value=True):  # which it does not at this size
            return module(*head, sample.target)

    formula = partial(formulas.cross_entropy, target=sample.target)
    return Comparison("LinearCrossEntropyLoss, FP8", sample, ours, formula, least_error=2**-8)


def _frozen(sample: Sample) -> Comparison:
    """A frozen head forms the input's gradient in the forward pass, and the other the weight's."""

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        of_input, of_weight = (
            sample.call("linear_token_stats", *head, sample.target).logprob
            for head in [(hidden, weight.detach()), (hidden.detach(), weight)]
        )
        return of_input + (of_weight - of_weight.detach())

    return Comparison("linear_token_stats, frozen", sample, ours, sample.logprob)


def _embedding(sample: Sample) -> Comparison:
    ids = sample.target.clamp(min=0)

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return (hidden.float() * sample.call("embedding", ids, weight)).sum(-1)

    return Comparison(
        "embedding", sample, ours, lambda logits: logits.gather(1, ids[:, None])[:, 0]
    )


def _recomputed(function: str, sample: InexactSample, **options: Any) -> Comparison:
    """The backward pass must recompute the very logits that the forward pass normalised.

    Only then do its probabilities add up to 1, so that the first channel has no gradient. Comparing
    gradients with float64 would not show this: rounding the logits at all costs as much. Logits of
    16 bits magnify a difference in the last bits.
    """
    options.update(linear_bias=sample.bias[sample.span], logits_dtype=sample.dtype)
    case = _plain(f"{function}, recomputed", sample, sample.target, **options)

    def ours(*head: Tensor) -> Tensor:
        return 1 + torch.autograd.grad(case.ours(*head)[0].sum(), head)[0][:, 0].float()

    one_rounding = torch.finfo(sample.dtype).eps / 2
    return Comparison(
        case.name, sample, ours, lambda logits: torch.ones_like(logits[:, 0]), one_rounding
    )


def _invariant(sample: Sample) -> Comparison:
    """A result is NaN unless it has the bits of a call on that token's whole logits alone."""

    def ours(logits: Tensor) -> Tensor:
        logprob = sample.call("token_stats", logits, sample.target, invariant=True).logprob
        tokens = zip(sample.logits.split(1), sample.target.split(1), strict=True)
        alone = [shardloss.token_stats(*token, invariant=True).logprob for token in tokens]
        return logprob.where(logprob == torch.cat(alone), torch.nan)

    return Comparison("token_stats, invariant", sample, ours, sample.logprob)


def cases(mesh: DeviceMesh) -> Iterator[Comparison]:
    wide = Sample(mesh, 6, 33001, torch.bfloat16)
    yield _plain("cross_entropy, wide rows", wide, wide.target)
    yield _in_context(wide)
    many = Sample(mesh, 1100, 101, torch.float32)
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
    yield _in_place(Sample(mesh, 20, 4099, torch.float16))

    sample = Sample(mesh, 20, 4099, torch.bfloat16)
    target = sample.target
    extras = {"entropy": True, "argmax": True, "temperature": sample.per_token}
    yield _plain("token_stats, entropy and argmax", sample, target, **extras)
    yield _plain("token_stats, 64 ids", sample, sample.ids)
    yield _plain("token_stats, support", sample, target, support=sample.ids[:, 1:], **extras)
    yield _invariant(sample)
    yield _plain("top_logprobs, k=20", sample, 20)
    soft = {"temperature": 2.0, "hard_weight": 0.5}
    yield _plain("distillation_loss, forward KL", sample, target, **soft)
    yield _plain("distillation_loss, reverse KL", sample, target, beta=1.0)
    yield _plain("distillation_loss, JSD", sample, target, beta=0.3)
    yield _plain("distillation_loss, TV", sample, target, divergence="tv")
    yield _plain("distillation_loss, acceptance", sample, target, divergence="acceptance")
    yield _plain("linear_cross_entropy", sample, target)
    yield _own_tokens(sample)
    if not lack_of_fp8(sample.weight, sample.dtype):
        yield _in_fp8(sample)
    yield _plain("linear_token_stats", sample, sample.ids)
    yield _float32_logits(sample)
    narrow = Sample(mesh, 20, 101, torch.bfloat16)
    yield _plain("linear_token_stats, support", narrow, narrow.target, support=narrow.ids)
    yield _plain("token_stats, ids, support", narrow, narrow.ids[:, :12], support=narrow.ids)
    yield _token_loss(sample)
    yield _plain("linear_top_logprobs", sample, 20)
    yield _plain("linear_distillation_loss", sample, target, **soft)
    inexact = InexactSample(mesh)
    yield _recomputed("linear_token_stats", inexact)
    yield _recomputed("linear_distillation_loss", inexact, reduction="none", **soft)
    yield _frozen(sample)
    yield _embedding(narrow)
    yield Comparison("linear", narrow, partial(narrow.call, "linear"), lambda logits: logits)
