"""A sharded head in plain PyTorch: beside plain parameters, and after a body under FSDP."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

import oracle
import shardloss
from backends import DEVICE
from breadth import also_on_gpus
from manual import recipe
from ranks import on_ranks
from shardloss.integrations import _fsdp

CLASSES, HIDDEN = 21, 8


def weights(model):
    return [oracle.whole(each.detach()) for each in model.parameters()]


@also_on_gpus
@on_ranks(4)  # the scaler reduces over the default group
def test_the_scaler_and_the_average_take_a_mix_of_parameters(ranks):
    stock = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Linear(HIDDEN, CLASSES, False)).to(DEVICE)
    model = copy.deepcopy(stock)
    model[1].weight = nn.Parameter(
        distribute_tensor(stock[1].weight.data, ranks.mesh(), [Shard(0)])
    )
    made = recipe("mixed parameters", model=model)
    scaler = recipe("loss scaling", device_type=DEVICE)["scaler"]
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-3)
    averaged = AveragedModel(stock, avg_fn=get_ema_avg_fn(0.999))
    for overflows in (False, True, False, False):
        input, target = torch.randn(6, HIDDEN).to(DEVICE), torch.randint(CLASSES, (6,)).to(DEVICE)
        loss = shardloss.linear_cross_entropy(model[0](input), model[1].weight, target)
        scaler.scale(oracle.whole(loss)).backward()
        if not overflows:
            F.cross_entropy(stock(input), target).backward()
            optimizer.step()
        elif ranks.rank == 1:
            model[1].weight.grad.to_local()[0, 0] = torch.inf
        scaler.step(made["optimizer"])
        scaler.update()
        if not overflows:  # Adam would hide a gradient that is still scaled
            grads = [[oracle.whole(p.grad) for p in each.parameters()] for each in (model, stock)]
            torch.testing.assert_close(*grads)
        for each, average in [(model, made["averaged"]), (stock, averaged)]:
            each.zero_grad()
            average.update_parameters(each)
    assert scaler.get_scale() == 512
    torch.testing.assert_close(weights(model), weights(stock))
    torch.testing.assert_close(weights(made["averaged"]), weights(averaged))


@also_on_gpus
@on_ranks(4)
def test_tokens_that_are_sharded_over_fsdps_ranks_are_refused(ranks):
    mesh = ranks.mesh(DEVICE, (2, 2))
    weight, target = torch.randn(CLASSES, HIDDEN).to(DEVICE), torch.arange(6).to(DEVICE)
    sharded, inputs = distribute_tensor(weight, mesh["a"], [Shard(0)]), torch.randn(2, 3, HIDDEN)

    def loss(body):
        hidden = body(inputs[mesh.get_local_rank("a")].to(DEVICE)).tanh()
        hidden = DTensor.from_local(hidden, mesh["a"], [Shard(0)])
        return shardloss.linear_cross_entropy(hidden, sharded, target)

    stock = nn.Linear(HIDDEN, HIDDEN).to(DEVICE)
    body, crosswise = (fully_shard(copy.deepcopy(stock), mesh=mesh[name]) for name in "ab")
    with pytest.raises(ValueError, match=r"too small.*data_parallel.*divide_factor\(1.0\)"):
        loss(body)
    with torch.no_grad():
        loss(body)
    loss(crosswise), loss(stock)  # `body` exists, but has no part in these
    body.set_gradient_divide_factor(1.0)
    body.set_force_sum_reduction_for_comms(True)
    loss(body).backward()
    F.cross_entropy(stock(inputs.flatten(0, 1).to(DEVICE)).tanh() @ weight.T, target).backward()
    torch.testing.assert_close(body.weight.grad.full_tensor(), stock.weight.grad)


@also_on_gpus
@pytest.mark.parametrize("shape", [None, (2, 2)], ids=["FSDP", "HSDP"])
@on_ranks(4)
def test_a_trainers_sharded_weight_takes_the_cheaper_way_with_the_same_gradient(ranks, shape):
    head, mesh = nn.Linear(HIDDEN, CLASSES).to(DEVICE), ranks.mesh(DEVICE, shape)
    sharded = fully_shard(copy.deepcopy(head), mesh=mesh)
    for longest, expected_mode in [(4, "mean"), (80, None)]:
        batches = [torch.randn(count, HIDDEN).to(DEVICE) for count in (longest, 1, 2, 1)]
        targets = [torch.randint(CLASSES, (len(each),)).to(DEVICE) for each in batches]
        hidden = batches[ranks.rank]
        weight, bias, mode = _fsdp.for_own_tokens(hidden, sharded.weight, sharded.bias, len(hidden))
        assert mode == expected_mode
        shardloss.linear_cross_entropy(
            hidden, weight, targets[ranks.rank], linear_bias=bias, data_parallel=mode
        ).backward()
        (sum(map(F.cross_entropy, map(head, batches), targets)) / 4).backward()
        grads = [[oracle.whole(p.grad) for p in each.parameters()] for each in (sharded, head)]
        torch.testing.assert_close(*grads)
    weight, *_ = _fsdp.for_own_tokens(hidden.bfloat16(), sharded.weight, None, 1000)
    assert weight.dtype == torch.bfloat16  # so the gather sends half the bytes


@pytest.mark.parametrize(
    "gpus, tokens, trains, stays_sharded",
    [
        (8, 4096, True, True),
        (8, 24000, True, True),
        (8, 25000, True, False),
        (8, 16384, False, False),
        (64, 2000, True, True),
        (64, 2100, True, False),
        (64, 16384, True, False),
        (512, 1, True, False),
    ],
)
def test_the_choice_at_the_sizes_in_the_manual(monkeypatch, gpus, tokens, trains, stays_sharded):
    mesh = mock.Mock(size=lambda axis=None: gpus, get_all_groups=lambda: [None])
    weight = mock.MagicMock(device_mesh=mesh, placements=[Shard(0)], requires_grad=True)
    weight.__len__.return_value, weight.element_size.return_value = 128256, 4
    monkeypatch.setattr("torch.distributed.all_reduce", lambda total, group: total.mul_(gpus))
    with torch.set_grad_enabled(trains):
        assert _fsdp._is_cheaper_sharded(torch.ones(1).bfloat16(), weight, tokens) == stays_sharded
