"""What PyTorch offers by itself, and the bare work that no implementation can avoid."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import loss_parallel

import shardloss
from shardloss._bench.contenders.registry import contender, variant
from shardloss._bench.inputs import UPSTREAM, Inputs, Outcome, Skipped, TimedStep, differentiated


@contender("F.cross_entropy", baseline=True)
@contender("F.cross_entropy, .float()", widen=True)
@contender("F.cross_entropy, .float(), compiled", widen=True, compile=True)
@contender("F.linear + F.cross_entropy", baseline=True)
@contender("F.linear + F.cross_entropy, .float()", widen=True)
@contender("F.linear + F.cross_entropy, .float(), compiled", widen=True, compile=True)
def _cross_entropy(inputs: Inputs, widen: bool = False, compile: bool = False) -> TimedStep:
    """Trainers convert the logits to float32, or the loss would be rounded to their dtype."""
    inputs.need("one rank")

    def loss(shard: Tensor, target: Tensor) -> Tensor:
        if widen:  # no variable holds the 16-bit logits, or they would count in the peak
            return F.cross_entropy(inputs.logits(shard).float(), target)
        return F.cross_entropy(inputs.logits(shard), target)

    function = torch.compile(loss, dynamic=False) if compile else loss
    return inputs.step(function, inputs.shard, inputs.target)


@contender("shardloss.loss_parallel", context=shardloss.loss_parallel)
@contender("torch loss_parallel", baseline=True)
@contender("torch loss_parallel, compiled", compile=True)
@contender("F.linear + torch loss_parallel", baseline=True)
@contender("F.linear + torch loss_parallel, compiled", compile=True)
def _in_context(inputs: Inputs, context: Any = loss_parallel, compile: bool = False) -> TimedStep:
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


@variant("F.linear_cross_entropy")
@variant("F.linear_cross_entropy", chunking_method="auto")
@variant("F.linear_cross_entropy", batch_chunk_size=2048)
def _head(inputs: Inputs, **settings: Any) -> TimedStep:
    """Without settings it builds the whole logits."""
    if not hasattr(F, "linear_cross_entropy"):
        raise Skipped(f"not in torch {torch.__version__}")
    inputs.need("one rank")
    options = None
    if settings:
        settings.setdefault("chunking_method", None)
        options = torch.nn.LinearCrossEntropyOptions(**settings)
    return inputs.step(F.linear_cross_entropy, *inputs.operands, inputs.target, options=options)


@contender("KL from DTensor log_softmax", "KL", passes=5, baseline=True)
@contender("F.linear + log_softmax, KL", "KL", baseline=True)
@contender("F.linear + log_softmax, KL, compiled", "KL", compile=True)
def _kl(inputs: Inputs, compile: bool = False) -> TimedStep:
    """On several ranks, DTensor gathers the classes for `log_softmax`."""

    def log_softmax(logits: Tensor) -> Tensor:
        whole = inputs.dtensor(logits) if inputs.mesh.size() > 1 else logits
        return whole.log_softmax(-1, dtype=torch.float32)

    def loss(student: Tensor, teacher: Tensor) -> Tensor:
        with torch.no_grad():
            logp = log_softmax(inputs.logits(teacher))
        return (logp.exp() * (logp - log_softmax(inputs.logits(student)))).sum(-1).mean()

    function = torch.compile(loss, dynamic=False) if compile else loss
    return inputs.step(function, inputs.shard, inputs.teacher()[-1])


def _stock_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)


@contender("FSDP2, stock loss", baseline=True, loss_fn=_stock_loss)
@contender("FSDP2, shardloss head", loss_fn=shardloss.linear_cross_entropy)
def _gathered(inputs: Inputs, loss_fn: Callable[..., Tensor]) -> TimedStep:
    """As in a model's outermost unit, the weight is gathered once for both passes."""
    case = inputs.case
    head: Any = torch.nn.Linear(case.hidden, case.vocab, False, "meta", case.dtype)
    head.forward = lambda hidden: loss_fn(hidden, head.weight, inputs.target)
    fully_shard(head, mesh=inputs.mesh, reshard_after_forward=False)
    head.to_empty(device=inputs.device)
    head.weight.detach().to_local().copy_(inputs.original)

    def step() -> Outcome:
        loss = head(inputs.hidden)
        loss.backward(torch.full_like(loss, UPSTREAM))
        head.weight.grad = inputs.hidden.grad = None
        return Outcome(loss)

    return step


@contender("device copy", loss=None, passes=2)
def _copy(inputs: Inputs) -> TimedStep:
    destination = torch.empty_like(inputs.original)
    return lambda: destination.copy_(inputs.original)


@contender("one read and one clone", loss=None)
def _floor(inputs: Inputs) -> TimedStep:
    # Summing words is the fastest read that PyTorch has.
    words = inputs.original.view(-1)[: inputs.original.numel() // 4 * 4].view(torch.int64)
    return lambda: (words.sum(), inputs.original.clone())


@contender("three bare products", loss=None)
def _matmuls(inputs: Inputs) -> TimedStep:
    """The results' buffers exist already, so that nothing but the matmuls is timed."""
    hidden = inputs.hidden.detach()
    weight = inputs.original
    logits = hidden.new_empty(len(hidden), len(weight))
    grad_hidden = torch.empty_like(hidden)
    grad_weight = torch.empty_like(weight)

    def step() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_hidden)
        torch.mm(logits.T, hidden, out=grad_weight)

    return step
