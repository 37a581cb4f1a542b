"""Training on 2 data x 2 tensor ranks against one unsharded model.

The vocabulary is uneven, and the replicas have unequal token counts.
"""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import oracle
import shardloss
from dtensors import spread
from manual import recipe
from oracle import batch, whole
from ranks import on_ranks

CLASSES, HIDDEN, STEPS = 21, 16, 4


class Model(nn.Module):
    """Returns the summed loss. `loss(self, hidden, target)` is the part that the tests vary."""

    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(CLASSES, HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, CLASSES)
        self.loss = unsharded

    def forward(self, ids, target, reduction="sum"):
        return self.loss(self, self.body(self.embed(ids)).tanh(), target, reduction=reduction)


def unsharded(model, hidden, target, **options):
    logits = model.head(hidden)
    return F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), target, **options
    )


def in_context(model, hidden, target, **options):
    with shardloss.loss_parallel():
        return F.cross_entropy(model.head(hidden), target, **options).to_local().clone()


def plain_loss(model, hidden, target, **options):
    return shardloss.cross_entropy(model.head(hidden), target, **options).to_local().clone()


def fused_head(model, hidden, target, **options):
    weight, bias = model.head.weight, model.head.bias
    loss = shardloss.linear_cross_entropy(
        hidden, weight, target, linear_bias=bias, chunk_size=4, **options
    )
    return loss.to_local().clone()


def sharded_copy(model, mesh, loss):
    model = copy.deepcopy(model).to(mesh.device_type)
    model.loss = loss
    parallelize_module(
        model.head, mesh, ColwiseParallel(use_local_output=False), src_data_rank=None
    )
    return model


def batches():
    """Per step, the ids and targets of each replica."""
    return [
        [(torch.randint(CLASSES, (count,)), batch(count, CLASSES)[1]) for count in (5, 12)]
        for _ in range(STEPS)
    ]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, foreach=False)


def train_unsharded(model, data, dtype=torch.float64):
    """In bfloat16, with float32 master weights, as mixed precision does it."""
    model = copy.deepcopy(model).to(torch.promote_types(dtype, torch.float32))
    optimizer, losses = sgd(model), []
    for step in data:
        ids, target = map(torch.cat, zip(*step, strict=True))
        weights = {name: weight.to(dtype) for name, weight in model.named_parameters()}
        losses.append(torch.func.functional_call(model, weights, (ids, target, "mean")))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [torch.stack(losses), torch.cat([p.flatten() for p in model.parameters()])]


def train_sharded(model, data, mesh, optimizer=None):
    """With the manual's recipe for a true global mean."""
    optimizer, losses = optimizer or sgd(model), []
    for step in data:
        ids, target = (each.to(mesh.device_type) for each in step[mesh.get_local_rank()])
        names = recipe(
            "global mean", loss_sum=model(ids, target), target=target, dp_group=mesh.get_group()
        )
        losses.append(names["mean"])
        optimizer.step()
        optimizer.zero_grad()
    return losses


def check_training(losses, parameters, initial, data, dtype=torch.float32):
    ours = [torch.stack(losses), torch.cat([whole(p.detach()).flatten() for p in parameters])]
    exact, stock = train_unsharded(initial, data), train_unsharded(initial, data, dtype)
    oracle.assert_accurate(ours[1], exact[1], stock[1], "weights")
    assert oracle.error(ours[0], exact[0]) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("loss", [plain_loss, fused_head])
@on_ranks(4)
def test_fsdp2_with_tensor_parallelism(ranks, any_device, loss, dtype):
    mesh, initial, data = ranks.mesh(shape=(2, 2)), Model(), batches()
    model = sharded_copy(initial, mesh["b"], loss)
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    fully_shard(model, mesh=mesh["a"], mp_policy=policy)
    check_training(train_sharded(model, data, mesh["a"]), model.parameters(), initial, data, dtype)


@pytest.mark.parametrize("loss", [plain_loss, in_context, fused_head])
@on_ranks(4)
def test_distributed_data_parallel(ranks, any_device, loss):
    mesh, initial, data = ranks.mesh(shape=(2, 2)), Model(), batches()
    model = sharded_copy(initial, mesh["b"], loss)
    wrapped = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["a"])
    losses = train_sharded(wrapped, data, mesh["a"])
    parameters = [
        getattr(m, name)
        for m in (model.embed, model.body, model.head)
        for name in ("weight", "bias")
        if hasattr(m, name)
    ]
    check_training(losses, parameters, initial, data)


@on_ranks(4)
def test_replicate_with_accumulation_and_a_comm_hook(ranks):
    mesh, initial, data = ranks.mesh("cpu", (2, 2)), Model(), batches()
    rows, dp = [slice(0, 11), slice(11, 21)][mesh["b"].get_local_rank()], mesh["a"].get_group()
    model = copy.deepcopy(initial)
    for name in ("weight", "bias"):
        setattr(model.head, name, nn.Parameter(getattr(initial.head, name).detach()[rows].clone()))
    model.loss = lambda model, hidden, target, **options: shardloss.linear_cross_entropy(
        hidden, model.head.weight, target, linear_bias=model.head.bias,
        group=mesh["b"], vocab_size=CLASSES, **options,
    )  # fmt: skip
    reductions = []

    def hook(state, bucket):
        reductions.append(bucket.index())
        return allreduce_hook(dp, bucket)

    replicate(model, process_group=dp)
    model.register_comm_hook(None, hook)
    optimizer, losses = sgd(model), []
    for step in data:
        ids, target = step[mesh["a"].get_local_rank()]
        count, total = (target != -100).sum(), 0
        dist.all_reduce(count, group=dp)
        for part in (0, 1):
            model.set_requires_gradient_sync(part == 1)
            loss = model(ids[part::2], target[part::2]) / count
            (loss * dp.size()).backward()
            total += loss.detach()
        dist.all_reduce(total, group=dp)
        losses.append(total)
        optimizer.step()
        optimizer.zero_grad()
    assert reductions == [0] * STEPS
    head = [
        oracle.joined(ranks, p, rows, (CLASSES, *p.shape[1:]), 0) for p in model.head.parameters()
    ]
    check_training(
        losses, [*model.embed.parameters(), *model.body.parameters(), *head], initial, data
    )


@pytest.mark.parametrize("loss", [plain_loss, fused_head])
@on_ranks(4)
def test_an_overflow_on_one_shard_skips_the_step_everywhere(ranks, loss):
    mesh, initial, data = ranks.mesh("cpu", (2, 2)), Model(), batches()
    model = sharded_copy(initial, mesh["b"], loss)
    policy = MixedPrecisionPolicy(param_dtype=torch.float16, reduce_dtype=torch.float32)
    fully_shard(model, mesh=mesh["a"], mp_policy=policy)
    optimizer = sgd(model)

    def step(scaler, ids, target, spoil=False):
        count = (target != -100).sum()
        dist.all_reduce(count, group=mesh["a"].get_group())
        loss = model(ids, target) / count
        scaler.scale(loss * 2).backward()
        if spoil and ranks.rank == 3:
            model.head.weight.grad.to_local()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach(), group=mesh["a"].get_group())
        return loss.detach()

    replica = mesh["a"].get_local_rank()
    # The gradient of the targets' logits overflows, on the one shard that holds them.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    step(scaler, data[0][replica][0], torch.full_like(data[0][replica][1], CLASSES - 1))
    assert scaler.get_scale() == 2.0**21
    # One element of one rank's weight gradient overflows, and nothing else does.
    scaler = recipe("loss scaling", device_type="cpu")["scaler"]
    step(scaler, *data[0][replica], spoil=True)
    assert scaler.get_scale() == 512
    assert all(map(torch.equal, map(whole, model.parameters()), initial.parameters()))
    losses = [step(scaler, *each[replica]) for each in data]
    check_training(losses, model.parameters(), initial, data, torch.float16)


@on_ranks(4)
def test_checkpoints_resume_on_any_number_of_shards(ranks):
    mesh, initial, data = ranks.mesh("cpu", (2, 2)), Model(), batches()
    three = dist.new_group([0, 1, 2])
    model = sharded_copy(initial, mesh["b"], fused_head)
    fully_shard(model, mesh=mesh["a"])
    optimizer = sgd(model)
    first_losses = train_sharded(model, data[:2], mesh["a"], optimizer)

    with tempfile.TemporaryDirectory() as own_folder:
        folder = ranks.gather(own_folder)[0]
        dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
        if ranks.rank < 3:
            model = sharded_copy(Model(), DeviceMesh.from_group(three, "cpu"), plain_loss)
        else:
            model = Model()
        optimizer = sgd(model)
        state = dict(enumerate(get_state_dict(model, optimizer)))
        dcp.load(
            state,
            checkpoint_id=folder,
            process_group=three if ranks.rank < 3 else None,
            no_dist=ranks.rank == 3,
        )
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        dist.barrier()

    losses = []
    for step in data[2:]:
        losses.append(model(*map(torch.cat, zip(*step, strict=True)), "mean"))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    check_training(first_losses + losses, model.parameters(), initial, data)


@on_ranks(2)
def test_the_recipe_from_flash_attn(ranks):
    logits, labels = batch(6, 20, dtype=torch.bfloat16)
    options = {"label_smoothing": 0.1, "logit_scale": 0.5, "z_loss": 1e-4}
    expected = oracle.Expected(lambda x: oracle.cross_entropy(x, labels, **options), logits)
    leaf = logits[:, ranks.span(20)].clone().requires_grad_()
    loss = recipe("flash-attn", logits=leaf * 1, labels=labels, tp_group=ranks.group)["loss"]
    oracle.backward(loss)
    expected.check_result(loss)
    expected.check_gradient(oracle.joined(ranks, leaf.grad, ranks.span(20), logits.shape))


@on_ranks(2)
def test_the_recipe_for_a_policy_loss(ranks):
    logits, actions = batch(2, 5, 21)
    advantages = torch.randn(2, 5)
    old = oracle.token_stats(logits, actions, temperature=0.8).logprob + torch.randn(2, 5) * 0.3

    def policy_loss(x):
        logprob, _, entropy, _ = oracle.token_stats(x, actions, temperature=0.8, entropy=True)
        ratio = (logprob - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return -(gain + 0.01 * entropy)[actions != -100].mean()

    expected, leaf = (
        oracle.Expected(policy_loss, logits),
        logits[..., ranks.span(21)].requires_grad_(),
    )
    old, advantages = (each.masked_fill(actions == -100, torch.nan) for each in (old, advantages))
    inputs = {"actions": actions, "old_logprobs": old, "advantages": advantages, "vocab_size": 21}
    loss = recipe("policy loss", logits=leaf, tp_group=ranks.group, **inputs)["loss"]
    oracle.backward(loss)
    expected.check_result(loss)
    expected.check_gradient(oracle.joined(ranks, leaf.grad, ranks.span(21), logits.shape))
    inputs["actions"] = torch.full_like(actions, -100)
    assert recipe("policy loss", logits=leaf, tp_group=ranks.group, **inputs)["loss"] == 0


@on_ranks(2)
def test_the_readme(ranks):
    (logits, target), hidden, weight = batch(6, 21), torch.randn(6, 4), torch.randn(21, 4)
    span = ranks.span(21)
    inputs = {"target": target, "tp_group": ranks.group, "vocab_size": 21}
    leaf = spread(logits, ranks.mesh(), Shard(1)).requires_grad_()
    names = recipe("context", logits=leaf, **inputs)
    oracle.Expected(lambda x: F.cross_entropy(x, target), logits).check_result(names["loss"])
    assert leaf.grad is not None
    names = recipe(
        "functions",
        shard=(hidden @ weight.t())[:, span],
        hidden=hidden,
        weight_shard=weight[span],
        **inputs,
    )
    oracle.Expected(lambda x, w: F.cross_entropy(x @ w.t(), target), hidden, weight).check_result(
        names["loss"]
    )
