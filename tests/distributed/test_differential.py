"""Seeded programs that mix views, in-place gradients, checkpoints, compilation, DTensors and
several losses, against the same program in float64."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import oracle
import seeds
import shardloss
from heads import head, leaves_on
from oracle import Expected
from ranks import on_ranks

CLASSES = 24
PRODUCERS = [
    lambda x: x,
    lambda x: x,
    torch.tanh,
    lambda x: x * 0.5,
    lambda x: x.clone().sigmoid_(),
]
VIEWS = [
    lambda x: x,
    lambda x: x.flatten(0, 1),
    lambda x: x[:, :-1],
    lambda x: x[1:],
    lambda x: x.transpose(0, 1),
]


def _checkpointed(function, *arguments):
    return checkpoint(lambda **named: function(*named["all"]), all=arguments, use_reentrant=False)


def _offloaded(function, *arguments):
    with torch.autograd.graph.save_on_cpu():
        return function(*arguments)


def _called(function, *arguments):
    return function(*arguments)


class Exact:
    """The program's steps on whole tensors."""

    def wrapped(self, wrapper):
        return _called

    def compiled(self, function):
        return function

    def placed(self, logits, as_dtensor):
        return logits

    def reader(self, logits):
        return logits.sin().sum() / 64

    def loss(self, kind, inplace, logits, target):
        if kind == "stats":
            stats = oracle.token_stats(logits, target, entropy=True)
            return (stats.entropy - stats.logprob).mean()
        return oracle.cross_entropy(logits, target)

    def head(self, x, w, target):
        return oracle.cross_entropy(F.linear(x, w), target)


class Sharded:
    """The same on this rank's classes. Every loss is a plain tensor."""

    def __init__(self, ranks):
        self.group, self.mesh = ranks.group, ranks.mesh()

    def wrapped(self, wrapper):
        return wrapper

    def compiled(self, function):
        return torch.compile(function, backend="aot_eager")

    def placed(self, logits, as_dtensor):
        return DTensor.from_local(logits, self.mesh, [Shard(2)]) if as_dtensor else logits

    def reader(self, logits):
        """This rank's share, which has the right gradient."""
        return (logits.to_local() if isinstance(logits, DTensor) else logits).sin().sum() / 64

    def loss(self, kind, inplace, logits, target):
        is_dtensor = isinstance(logits, DTensor)
        options = {"inplace_backward": inplace, "group": None if is_dtensor else self.group}
        if kind == "stats":
            stats = shardloss.token_stats(logits, target, entropy=True, **options)
            loss = (stats.entropy - stats.logprob).mean()
        elif kind == "context" and is_dtensor:
            loss = F.cross_entropy(logits.movedim(-1, 1), target)
        else:
            loss = shardloss.cross_entropy(logits, target, **options)
        return loss.to_local() if is_dtensor else loss

    def head(self, x, w, target):
        options = {"group": self.group, "reduce_input_grad": False, "chunk_size": 5}
        return shardloss.linear_cross_entropy(x, w, target, **options)


def program(seed, steps, target, x, w):
    rng = random.Random(seed)

    def wrapper():
        return steps.wrapped(rng.choice([_called, _called, _called, _checkpointed, _offloaded]))

    producer, compiles = rng.choice(PRODUCERS), rng.random() < 0.15

    def model(x, w):
        logits = producer(F.linear(x, w))
        return logits, steps.reader(logits)

    if compiles:
        logits, total = steps.compiled(model)(x, w)
    else:
        logits, total = wrapper()(lambda *a: producer(F.linear(*a)), x, w), 0
    logits = steps.placed(logits, rng.random() < 0.5)
    kinds = [rng.choice(["loss", "stats", "context"])]
    kinds += rng.choices(["loss", "stats", "context", "reader", "head"], k=rng.randint(0, 3))
    for kind in rng.sample(kinds, len(kinds)):
        view, run = rng.choice(VIEWS), wrapper()
        if kind == "reader":
            total = total + run(steps.reader, view(logits))
        elif kind == "head":
            total = total + run(steps.head, view(x), w, view(target))
        else:
            loss = partial(steps.loss, kind, rng.random() < 0.8)
            if rng.random() < 0.1:
                run, loss = _called, steps.compiled(loss)
            total = total + run(loss, view(logits), view(target))
    return total


@pytest.mark.parametrize(
    "block", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
@on_ranks(2)
def test_random_programs(ranks, any_device, block):
    def check(seed):
        torch._dynamo.reset()
        (x, w), target = head(3, 4, classes=CLASSES, bias=False)
        span = ranks.span(CLASSES)
        leaves = leaves_on(any_device, [x, w[span]])
        with shardloss.loss_parallel():
            oracle.backward(program(seed, Sharded(ranks), target.to(any_device), *leaves))
        of_input = sum(ranks.gather(leaves[0].grad.cpu()))
        of_weight = oracle.joined(ranks, leaves[1].grad, span, w.shape, dim=0)
        if ranks.rank == 0:
            expected = Expected(partial(program, seed, Exact(), target), x, w)
            expected.check_gradient(of_input)
            expected.check_gradient(of_weight, 1)

    seeds.run_each(range(15 * block, 15 * block + 15), check)
