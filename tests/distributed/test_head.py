"""The fused output head, against the product followed by the loss."""

import copy
import os
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import backends
import faults
import oracle
import shardloss
from dtensors import spread
from heads import check_all, fused, head, leaves_on, unfused
from oracle import ALL_LOSS_OPTIONS, Expected
from ranks import counted_collectives, on_ranks
from shardloss._head import gradients, passes, products
from shardloss._loss import call

CASES = {
    "sum": ("cross_entropy", {"reduction": "sum", "valid_vocab_size": 19, **ALL_LOSS_OPTIONS}),
    "stats": ("token_stats", {"entropy": True, "argmax": True, "softcap": 6.0}),
}


@on_ranks(2)
def test_partial_input_gradient(ranks, any_device):
    tensors, target = head(10, classes=20, bias=False)
    for reduction in ("mean", "none"):
        leaves = leaves_on(any_device, [tensors[0], tensors[1][ranks.span(20)]])
        options = {"group": ranks.group, "reduce_input_grad": False, "reduction": reduction}
        with counted_collectives() as collectives:
            oracle.backward(fused("cross_entropy", leaves, target, **options))
        assert collectives == ["all_reduce"]
        dist.all_reduce(leaves[0].grad, group=ranks.group)
        unfused("cross_entropy", target, tensors, reduction=reduction).check_gradient(
            leaves[0].grad
        )


@on_ranks(2)
def test_the_last_matmul_hides_the_sum_of_the_inputs_gradient(ranks):
    backends.select("cpu")
    tensors, target = head(12, classes=20, bias=False)
    leaves, events = leaves_on("cpu", [tensors[0], tensors[1][ranks.span(20)]]), []
    all_reduce = dist.ProcessGroup.allreduce

    def started(group, tensors, options):
        work = all_reduce(group, tensors, options)
        events.append("start" if options.asyncOp else "sum")
        if not options.asyncOp:
            return work
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def logged(owner, name, event):
        real = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a: (events.append(event), real(*a))[1])

    with (
        mock.patch.object(dist.ProcessGroup, "allreduce", started),
        logged(products, "project", "logits"),
        logged(products.Projection, "add_input_grad", "input"),
        logged(gradients.Gradients, "_add_to_parameters", "weight"),
    ):
        loss = fused("cross_entropy", leaves, target.abs() % 20, group=ranks.group, chunk_size=6)
        events.append("backward")
        loss.backward()
    runs = "logits sum input weight logits sum input"
    assert " ".join(events) == f"{runs} backward start weight wait"


@pytest.mark.parametrize("case", CASES)
@on_ranks(4)
def test_each_placement_of_dtensors(ranks, any_device, case):
    name, options = CASES[case]
    tensors, target = head(3, 5)
    expected = unfused(name, target, tensors, **options)
    line, grid = ranks.mesh(), ranks.mesh(shape=(2, 2))
    for mesh, of_input, of_weight, of_weight_grad in [
        (line, (Replicate(),), (Shard(0),), (Shard(0),)),
        (line, (Shard(1),), (Shard(0),), (Shard(0),)),
        (line, None, (Shard(0),), (Shard(0),)),
        (grid, (Shard(0), Replicate()), (Replicate(), Shard(0)), (Partial(), Shard(0))),
        (grid, (Shard(1), Shard(0)), (Shard(0), Replicate()), (Shard(0), Partial())),
        (grid, (Shard(0), Replicate()), (Replicate(), Replicate()), (Partial(), Replicate())),
    ]:
        leaves = [tensors[0].to(any_device, copy=True)]
        leaves = [spread(*leaves, mesh, *of_input)] if of_input else leaves
        leaves += [spread(tensor, mesh, *of_weight) for tensor in tensors[1:]]
        leaves = [leaf.requires_grad_() for leaf in leaves]
        check_all(expected, fused(name, leaves, target, chunk_size=4, **options), leaves)
        assert of_input is None or leaves[0].grad.placements == of_input
        assert leaves[1].grad.placements == of_weight_grad


@on_ranks(2)
def test_partial_dtensor_input_gradient(ranks):
    tensors, target = head(6, bias=False)
    leaves = [
        spread(tensors[0], ranks.mesh(), Replicate()),
        spread(tensors[1], ranks.mesh(), Shard(0)),
    ]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    result = fused("cross_entropy", leaves, target, reduce_input_grad=False)
    check_all(unfused("cross_entropy", target, tensors), result, leaves)
    assert leaves[0].grad.placements == (Partial(),)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs a newer PyTorch")
@on_ranks(2)
def test_pytorchs_function_takes_the_fused_path(ranks):
    tensors, target = head(6)
    mesh, imported_early = ranks.mesh(), F.linear_cross_entropy
    expected = unfused("cross_entropy", target, tensors, label_smoothing=0.1)

    def by_attribute(x, w, b):
        return F.linear_cross_entropy(x, w, target, linear_bias=b, label_smoothing=0.1)

    for function in (
        by_attribute,
        lambda x, w, b: imported_early(x, w, target, linear_bias=b, label_smoothing=0.1),
        lambda *leaves: checkpoint(
            lambda *a: by_attribute(*a) * torch.ones(()), *leaves, use_reentrant=False
        ),
    ):
        placements = (Replicate(), Shard(0), Shard(0))
        leaves = [
            spread(t, mesh, p).requires_grad_() for t, p in zip(tensors, placements, strict=True)
        ]
        spy = mock.patch.object(passes, "forward", wraps=passes.forward)
        with shardloss.loss_parallel(), spy as fused_pass:
            check_all(expected, function(*leaves), leaves)
        assert fused_pass.called
    with shardloss.loss_parallel():
        inside = by_attribute(*tensors)
        shares = torch.rand(6, 21).softmax(1)
        soft = F.linear_cross_entropy(*leaves[:2], shares)
    assert torch.equal(inside, by_attribute(*tensors))
    torch.testing.assert_close(soft.full_tensor(), F.linear_cross_entropy(*tensors[:2], shares))


def test_bfloat16_weight_gradient_over_1024_chunks(compiled_device):
    tensors, target = head(1024, hidden=4, classes=5, dtype=torch.bfloat16)
    tensors[0] += 3  # the chunks' gradients then pile up, and do not cancel
    target.fill_(1)
    leaves = leaves_on(compiled_device, tensors)
    result = fused("cross_entropy", leaves, target, chunk_size=1)
    check_all(unfused("cross_entropy", target, tensors), result, leaves)


@pytest.mark.parametrize(
    "options", [{}, {"z_loss": 1e-4}, {"z_loss": 0.5}, {"weight": torch.full((20000,), 300.0)}]
)
def test_float16_with_a_loss_scale_neither_underflows_nor_overflows(device, options):
    tensors, target = head(4, classes=20000, dtype=torch.float16)
    tensors[2] *= 3
    scale = 256.0 if options.get("z_loss") == 0.5 else 4096.0
    expected, leaves = (
        unfused("cross_entropy", target, tensors, scale, **options),
        leaves_on(device, tensors),
    )
    check_all(expected, fused("cross_entropy", leaves, target, **options), leaves, scale)
    assert (leaves[2].grad == 0).sum() <= (expected.runs[1][1][2] == 0).sum()


def test_float16_with_a_huge_weight_for_a_class_that_is_no_target(device):
    tensors, target = head(12, dtype=torch.float16)
    weight, leaves = torch.ones(21), leaves_on(device, tensors)
    weight[20] = 1e9
    expected = unfused("cross_entropy", target, tensors, weight=weight)
    check_all(expected, fused("cross_entropy", leaves, target, weight=weight, chunk_size=4), leaves)


def check_recomputed_logits_at_low_temperatures():
    """Against the same logits' gradient, since one bit of a logit decides it there."""
    (x, w), target = head(16, hidden=512, classes=4096, bias=False)
    x, target, seen = 6 * x, target.abs(), []
    real = products.project
    with mock.patch.object(products, "project", lambda *a: (real(*a), seen.append(a[0].clone()))):
        for temperature in (1e-3, 1e-6):
            leaves = leaves_on("cpu", [x, w])
            stats = fused("token_stats", leaves, target, chunk_size=8, temperature=temperature)
            blocks = len(seen) // 2
            logits = torch.cat([torch.cat(seen[:blocks], 1), torch.cat(seen[blocks:], 1)])
            stats.logprob.sum().backward()
            whole = shardloss.token_stats(logits.requires_grad_(), target, temperature=temperature)
            whole.logprob.sum().backward()
            assert oracle.error(leaves[0].grad, logits.grad.double() @ w.double()) < 1e-6
            assert oracle.error(leaves[1].grad, logits.grad.double().T @ x.double()) < 1e-6
            seen.clear()


def test_recomputed_logits_at_low_temperatures():
    """In a process whose BLAS picks its kernels by shape, as it does outside the tests."""
    own = {k: v for k, v in os.environ.items() if k not in ("MKL_CBWR", "ONEDNN_MAX_CPU_ISA")}
    code = "import test_head; test_head.check_recomputed_logits_at_low_temperatures()"
    own["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", code], env=own, check=True)


def test_the_cached_plan_does_not_follow_the_mask():
    leaves, target = leaves_on("cpu", head(2000, bias=False)[0]), torch.ones(2000, dtype=torch.long)
    misses = []
    for ignored in range(4):
        target[7 * ignored] = -100
        fused("cross_entropy", leaves, target).backward()
        misses.append(call._prepared.cache_info().misses)
    assert len(set(misses)) == 1


@on_ranks(4)
def test_a_weight_that_fsdp_shards_beside_tensor_parallelism(ranks):
    mesh, linear = ranks.mesh("cpu", (2, 2)), torch.nn.Linear(16, 24, bias=False)
    fully_shard(parallelize_module(linear, mesh["b"], ColwiseParallel()), mesh=mesh["a"])
    with pytest.raises(ValueError, match=r"FSDP.*inside that forward pass"):
        fused("cross_entropy", [torch.randn(4, 16), linear.weight], torch.arange(4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast(device, dtype, reduction):
    narrow, target = head(20, dtype=dtype)
    leaves = leaves_on(device, [tensor.float() for tensor in narrow])
    with (
        torch.autocast(device, dtype),
        mock.patch.object(torch, "addmm", wraps=torch.addmm) as addmm,
    ):
        result = fused("cross_entropy", leaves, target, chunk_size=8, reduction=reduction)
    assert addmm.call_args_list[0].kwargs["out"].dtype == dtype
    check_all(unfused("cross_entropy", target, narrow, reduction=reduction), result, leaves)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_float32_weight_beside_a_16_bit_input(any_device, dtype, reduction):
    """It gives what autocast does, and the weight's gradient is never rounded to 16 bits."""
    (x, w, b), target = head(20)
    results = []
    for autocasts in (False, True):
        leaves = leaves_on(any_device, [x.to(dtype), w, b])
        with torch.autocast(any_device, dtype, enabled=autocasts):
            loss = fused("cross_entropy", leaves, target, chunk_size=8, reduction=reduction)
        oracle.backward(loss)
        results.append([loss, *(leaf.grad for leaf in leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(leaves[1].grad, leaves[1].grad.to(dtype).float())


def test_tied_embeddings_accumulation_and_a_second_backward(device):
    table, (ids, target) = torch.randn(21, 16) / 4, torch.randint(21, (2, 12))

    def total(w):
        return 3 * sum(F.cross_entropy(F.linear(w[ids[i::2]], w), target[i::2]) for i in (0, 1))

    (leaf,) = leaves_on(device, [table])
    for i in (0, 1):
        loss = fused("cross_entropy", [leaf[ids[i::2]], leaf], target[i::2], chunk_size=4)
        upstream = torch.randint(4, 17, (), generator=torch.Generator().manual_seed(1)) / 8
        (loss * upstream).backward(retain_graph=True)
        (2 * loss * upstream).backward()
    Expected(total, table).check_gradient(leaf.grad)


@pytest.mark.parametrize("chunk_size", [3, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sum_over_no_tokens_divided_by_their_count(any_device, chunk_size, dtype, compiled):
    leaves, target = (
        leaves_on(any_device, head(7, dtype=dtype)[0]),
        torch.full((7,), -100, device=any_device),
    )

    def step(*leaves):
        return fused("cross_entropy", leaves, target, reduction="sum", chunk_size=chunk_size) / 0

    torch._dynamo.reset()
    (torch.compile(step, backend="aot_eager") if compiled else step)(*leaves).backward()
    assert not any(leaf.grad.any() for leaf in leaves)


@pytest.mark.parametrize("upstream", [0.0, torch.inf, torch.nan])
@pytest.mark.parametrize("chunk_size", [3, None])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_an_upstream_that_is_zero_or_not_finite(any_device, upstream, chunk_size, reduction):
    tensors, target = head(9)
    ours, theirs = leaves_on(any_device, tensors), leaves_on(any_device, tensors)
    target, options = target.to(any_device), {"reduction": reduction, "valid_vocab_size": 19}
    (
        fused("cross_entropy", ours, target, chunk_size=chunk_size, **options) * upstream
    ).sum().backward()
    (shardloss.cross_entropy(F.linear(*theirs), target, **options) * upstream).sum().backward()
    for found, expected in zip(ours, theirs, strict=True):
        finite = expected.grad.isfinite()
        assert finite.any() and torch.equal(found.grad[finite], expected.grad[finite])
        assert not found.grad[~finite].isfinite().any()  # a loss scaler must see the overflow


@pytest.mark.gpu
@pytest.mark.parametrize("ignored", [0, 0.5, 1])
@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_skipping_on_request(ranks, case, ignored):
    name, options = CASES[case]
    tensors, target = head(3, 6)
    target = (target.abs() % 19).masked_fill(torch.rand(3, 6) < ignored, -100)
    expected, counted = unfused(name, target, tensors, **options), int((target != -100).sum())

    on_device = target.cuda()

    def step(*leaves):
        return fused(name, leaves, on_device, skip_ignored=True, chunk_size=4, **options)

    torch._dynamo.reset()
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        places = zip(tensors, (Shard(1), Shard(0), Shard(0)), strict=True)
        leaves = [spread(tensor, ranks.mesh(), place).requires_grad_() for tensor, place in places]
        with mock.patch.object(products, "project", wraps=products.project) as project:
            check_all(expected, run(*leaves), leaves)
        rows = sum(len(each.args[0]) for each in project.call_args_list)
        assert rows == counted * (2 if case == "stats" else 1)


@pytest.mark.parametrize(
    "error, name, value",
    [
        (TypeError, "input", torch.ones(4, 16, dtype=torch.long)),
        (TypeError, "input", torch.ones(4, 16).double()),
        (TypeError, "linear_weight", torch.ones(21, 16).bfloat16()),
        (ValueError, "linear_weight", torch.ones(21, 15)),
        (ValueError, "linear_weight", torch.ones(21, 16, device="meta")),
        (ValueError, "linear_bias", torch.ones(20)),
        (ValueError, "target", torch.zeros(5, dtype=torch.long)),
        (IndexError, "target", torch.tensor([0, 0, 0, 21])),
        (ValueError, "chunk_size", 0),
        (TypeError, "chunk_size", 2.5),
        (ValueError, "vocab_size", 42),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_argument(error, name, value):
    (input, weight), target = head(4, bias=False)
    with pytest.raises(error, match=name):
        shardloss.linear_cross_entropy(
            **{"input": input, "linear_weight": weight, "target": target, name: value}
        )


@on_ranks(2)
def test_faults_in_a_middle_chunk_stop_every_rank(ranks, host_device):
    tensors, target = head(12, classes=10, bias=False)
    leaves = leaves_on(host_device, tensors)
    options = {"group": ranks.group, "chunk_size": 3}
    target[4] = ranks.rank
    with faults.raises(ValueError, "different targets: token 4", "different targets"):
        fused("cross_entropy", leaves, target, **options)
    target[4] = 20
    with faults.raises(IndexError, r"target 20 \(token 4\)", "out of range"):
        fused("cross_entropy", leaves, target, **options)
    with faults.raises(ValueError, "vocab_size"):
        fused("cross_entropy", leaves, target * 0, vocab_size=19, **options)
    assert ranks.gather(ranks.rank) == [0, 1]


def test_double_backward_is_refused():
    tensors, target = head(4)
    leaves = leaves_on("cpu", tensors)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(fused("cross_entropy", leaves, target), leaves, create_graph=True)


@on_ranks(2)
def test_the_module(ranks):
    tensors, target = head(3, 5)
    options = {"weight": torch.rand(21) + 0.5, "z_loss": 1e-3, "reduction": "sum"}
    where = {"group": ranks.group, "vocab_size": 21, "ignore_index": None}
    module = copy.deepcopy(shardloss.LinearCrossEntropyLoss(chunk_size=4, **options, **where))
    x, w, b = tensors
    span = ranks.span(21)
    unfused("cross_entropy", target, tensors, **options).check_result(
        module(x, w[span], target, b[span])
    )
    assert list(module.state_dict()) == ["weight"] and not list(module.parameters())


def test_the_module_is_stored_by_its_public_name():
    stored = pickle.dumps(shardloss.LinearCrossEntropyLoss(fp8_backward=True))
    assert pickle.loads(stored).fp8_backward and b"shardloss._" not in stored


@pytest.mark.parametrize("tokens", [(7,), (2, 7)])
@pytest.mark.parametrize("name", ["cross_entropy", "token_stats"])
def test_a_swapped_input_and_weight(name, tokens):
    (x, w), target = head(*tokens, bias=False)
    with pytest.raises(ValueError, match="input and linear_weight seem to be swapped"):
        fused(name, [w, x], target)
