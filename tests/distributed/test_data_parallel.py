"""`data_parallel`: each rank's own tokens on a sharded head, against an unsharded head."""

import copy
import random
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import backends
import calls
import oracle
import seeds
import shardloss
from calls import CLASS_DIMS, HEADS, HIDDEN, each_call
from heads import head, leaves_on
from manual import recipe
from ranks import on_ranks
from shardloss._bench.memory import peak_bytes
from shardloss._head import data_parallel, products

SHAPES = [(2, 5), (0,), (3,), (17,)]
IN_FLOAT32 = [call for call in HEADS.values() if call.dtype == torch.float32]
MODES = ("mean", "sum")


def batches_for(call, shapes, classes=21, ignored=None):
    """Each rank's tensors, with the same head. Every rank makes them all."""
    batches = [
        calls.tensors_for(call, *shape, classes=classes, ignored=share)
        for shape, share in zip(shapes, ignored or [0.25] * len(shapes), strict=True)
    ]
    head = {name: each for name, each in batches[0].items() if name in (*CLASS_DIMS, "weight")}
    return [batch | head for batch in batches]


def _expected(call, batches, scales, dtype, divisor):
    """Each rank's results and input gradient, and the parameters' gradients."""

    def leaf(tensor):
        tensor = tensor.to(dtype, copy=True).requires_grad_()
        tensor.grad = torch.zeros_like(tensor)
        return tensor

    head, own = {name: leaf(batches[0][name]) for name in "wb"}, []
    for batch, scale in zip(batches, scales, strict=True):
        result = call.formula(batch | head | {"x": (x := leaf(batch["x"]))})
        if calls.counted(batch).any():
            calls.backward(call, result, scale)
        own.append([*oracle.listed(result), x.grad])
    return own, [each.grad / divisor for each in head.values()]


def _assert_close(found, exact, stock, what):
    """A gradient is rounded as each rank's part of it is added, and again as it is scaled."""
    found = oracle.whole(found.detach())
    if not exact.is_floating_point():
        assert torch.equal(found.cpu(), exact), what
    else:
        bound = 4 * oracle.error(stock.to(found.dtype), exact) + 8 * oracle.FLOOR
        assert oracle.error(found, exact) <= bound, what


def check(ranks, call, batches, device="cpu", scales=None, run=None, place=None, **options):
    """`place` has the head's DTensors and the number of this rank's batch, if the shards are not
    plain ones. `scales` multiply each batch's loss."""
    classes, scales = len(batches[0]["w"]), scales or [1.0] * len(batches)
    (head, own), span = place or ({}, ranks.rank), ranks.span(classes)
    options = {"data_parallel": "mean", **options}
    if place is None:
        options |= {"group": ranks.group, "vocab_size": classes}
    given = calls.placed(batches[own], device, span) | head

    def ours(*leaves):
        return oracle.listed(call(given | dict(zip("xwb", leaves, strict=True)), **options))

    results = (run or (lambda function, *leaves: function(*leaves)))(ours, *calls.leaves(given))
    divisor = len(batches) if options["data_parallel"] == "mean" else 1
    (exact, of_exact), (stock, of_stock) = (
        _expected(call, batches, scales, dtype, divisor) for dtype in (torch.float64, call.dtype)
    )
    if call.has_gradient:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "shardloss: the ranks multiply")
            oracle.backward(results, scales[own])
        results.append(given["x"].grad)
        for leaf, *others in zip((given["w"], given["b"]), of_exact, of_stock, strict=True):
            assert place is None or leaf.grad.placements == leaf.placements
            grad = leaf.grad if place else oracle.joined(ranks, leaf.grad, span, others[0].shape, 0)
            _assert_close(grad, *others, "a parameter's gradient")
    for index, three in enumerate(zip(results, exact[own], stock[own], strict=False)):
        _assert_close(*three, f"output {index}")


@pytest.mark.gpu_each("world")
@each_call(HEADS)
@on_ranks(2, 3)
def test_every_function(ranks, any_device, call):
    call = HEADS[call].in_dtype(torch.bfloat16) if ranks.world == 2 else HEADS[call]
    batches = batches_for(call, [(2, 15), (13,), (0,)][: ranks.world])
    check(ranks, call, batches, any_device, chunk_size=12)


@pytest.mark.parametrize("count", [20, pytest.param(60, marks=pytest.mark.slow)])
@on_ranks(3, slow=[2, 4])
def test_random_batches(ranks, count):
    """Ranks with no token or only ignored ones, empty shards, and losses that are scaled apart."""

    def of_seed(seed):
        rng, call = random.Random(seed), IN_FLOAT32[seed % len(IN_FLOAT32)]
        classes, scales = rng.choice([5, 21, 48]), rng.choice([[0.5], [0.5], [0.0, 1.0, 3.0]])
        shapes, ignored, scales = (
            rng.choices(each, k=ranks.world) for each in ([(), *SHAPES], [0, 0.3, 1], scales)
        )
        options = {"chunk_size": rng.choice([None, 1, 7]), "data_parallel": rng.choice(MODES)}
        check(ranks, call, batches_for(call, shapes, classes, ignored), scales=scales, **options)

    seeds.run_each(range(count), of_seed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@each_call(["head, mean", "head, stats"])
@on_ranks(2)
def test_other_dtypes(ranks, any_device, call, dtype):
    call = HEADS[call].in_dtype(dtype)
    check(ranks, call, batches_for(call, [(40,), (25,)]), any_device, [64.0] * 2, chunk_size=16)


def _fsdp_linear(weight, bias, mesh, tensor_mesh=None):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    linear.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    linear.to(mesh.device_type)
    if tensor_mesh is not None:
        parallelize_module(linear, tensor_mesh, ColwiseParallel())
    return list(fully_shard(linear, mesh=mesh).parameters())


def _under_fsdp(batch, *meshes):
    head = {}
    for prefix in ("", "teacher_")[: 1 + ("teacher_w" in batch)]:
        names = [prefix + "w", prefix + "b"]
        head.update(zip(names, _fsdp_linear(*map(batch.get, names), *meshes), strict=True))
    return head


@pytest.mark.gpu_each("layout")
@pytest.mark.parametrize("layout", ["FSDP", "HSDP", "tensor"])
@on_ranks(4)
def test_fsdp2s_own_weights(ranks, any_device, layout):
    grid = ranks.mesh(shape=(2, 2))
    meshes = {"FSDP": [ranks.mesh()], "HSDP": [grid], "tensor": [grid["a"], grid["b"]]}[layout]
    sharing = 2 if layout == "tensor" else 1  # ranks with the same tokens
    shapes = SHAPES[::sharing]
    for index, call in enumerate(call for call in IN_FLOAT32 if not call.low_rank):
        batches = batches_for(call, shapes, [22, 6][index % 2])
        scales = [1.0 + (index % 2) * len(each) for each in shapes]
        place = _under_fsdp(batches[0], *meshes), ranks.rank // sharing
        options = {"chunk_size": 8, "data_parallel": MODES[index % 3 == 0]}
        check(ranks, call, batches, any_device, scales, place=place, **options)


@on_ranks(4)
def test_fsdp_and_tensor_parallelism_on_a_part_of_the_ranks(ranks, any_device):
    """As in one stage of a pipeline. Their group is then made by flattening the mesh."""
    for shape in [(2, 1, 2), (2, 2, 1)]:
        cube, call = ranks.mesh(shape=shape), HEADS["head, mean"]
        batches = batches_for(call, [(5 + index,) for index in range(shape[1])])
        place = _under_fsdp(batches[0], cube["b"], cube["c"]), cube["b"].get_local_rank()
        check(ranks, call, batches, any_device, place=place, chunk_size=4)


def _checkpointed(reentrant):
    return lambda f, *leaves: list(
        checkpoint(lambda *each: tuple(f(*each)), *leaves, use_reentrant=reentrant)
    )


def _selective(function, *leaves):
    contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: True)
    return checkpoint(function, *leaves, use_reentrant=False, context_fn=contexts)


def _compiled(function, *leaves):
    return list(torch.compile(function, backend="aot_eager")(*leaves))


@each_call(["head, mean", "head, token loss", "head, stats"])
@on_ranks(2)
def test_checkpointed_and_compiled(ranks, any_device, call):
    torch._dynamo.reset()
    for run in (_checkpointed(False), _checkpointed(True), _selective, _compiled):
        batches = batches_for(HEADS[call], [(9,), (4,)])
        check(ranks, HEADS[call], batches, any_device, run=run, chunk_size=4)


def _call(ranks, tokens=12, classes=20, device="cpu"):
    w = head(1, classes=classes, bias=False)[0][1]
    (x, _), target = [head(tokens, classes=22, bias=False) for _ in "abcd"][ranks.rank]
    leaves = leaves_on(device, [x, w[ranks.span(classes)]])
    return *leaves, target.to(device), {"group": ranks.group, "data_parallel": "mean"}


@on_ranks(2)
def test_autocast_accumulation_and_a_second_backward(ranks):
    x, w, target, where = _call(ranks)
    with torch.autocast("cpu", torch.bfloat16):
        loss = shardloss.linear_cross_entropy(x, w, target, chunk_size=8, **where)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    narrow = leaves_on("cpu", [x.detach().bfloat16().float(), w.detach().bfloat16().float()])
    (3 * shardloss.linear_cross_entropy(*narrow, target, **where)).backward()
    for found, exact in zip((x, w), narrow, strict=True):
        assert found.grad.dtype == torch.float32
        assert 0 < oracle.error(found.grad, exact.grad) < torch.finfo(torch.bfloat16).eps


@on_ranks(2)
def test_a_rank_may_freeze_its_input_or_its_rows(ranks):
    x, w, target, where = _call(ranks)
    for options in ({}, {"reduction": "none"}):
        for scale in (1, 1 + ranks.rank):

            def grads(x, w, options=options, scale=scale):
                loss = shardloss.linear_cross_entropy(x, w, target, **where, **options)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    trained = [each for each in (x, w) if each.requires_grad]
                    return torch.autograd.grad(loss.sum() * scale, trained)

            expected = grads(x, w)
            found = grads(x.detach(), w) if ranks.rank else grads(x, w.detach())
            torch.testing.assert_close(found, expected[ranks.rank : ranks.rank + 1])


@on_ranks(2)
def test_a_teacher_that_is_padded_differently(ranks):
    x, w, target, where = _call(ranks, 5 + ranks.rank)
    teacher, options = torch.randn(32, HIDDEN), {"valid_vocab_size": 20, "vocab_size": 20}
    teacher = ranks.gather(teacher)[0]
    found = shardloss.linear_distillation_loss(
        x, w, x, teacher[ranks.span(32)], target, teacher_vocab_size=32, **options, **where
    )
    whole = torch.cat(ranks.gather(w.detach()))
    expected = oracle.distillation_loss(x @ whole.T, x @ teacher[:20].T, target)
    torch.testing.assert_close(found.loss, expected[0])


@contextmanager
def _events():
    """Notes each product of logits, and each collective with the shape that this rank sends."""
    events = []

    class CommDebugMode(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            if op.namespace == "c10d":
                sent = args[0][0] if isinstance(args[0], list) else args[1]
                events.append((op.overloadpacket.__name__.strip("_"), sent.shape))
            return op(*args, **(kwargs or {}))

    project = products.project
    with (
        CommDebugMode(),
        mock.patch.object(
            products, "project", lambda *a: (events.append(("logits", ())), project(*a))
        ),
    ):
        yield events
    assert {name for name, _ in events} <= {"logits", *_RING_COLLECTIVES}


_RING_COLLECTIVES = {
    "allgather_base": "gather",
    "reduce_scatter_base": "scatter",
    "allreduce": "sum",
}


@pytest.mark.parametrize(
    "reduction, apart, count", [("mean", 0, 3), ("sum", 0, 3), ("none", 0, 4), ("mean", 1, 5)]
)
@on_ranks(2)
def test_operations_and_traffic(ranks, reduction, apart, count):
    x, w, target, where = _call(ranks, 50)
    data_parallel.warn_once.cache_clear()
    warning = pytest.warns(RuntimeWarning, match="different numbers") if apart else nullcontext()
    with FlopCounterMode(display=False) as counter, _events() as events, warning:
        loss = shardloss.linear_cross_entropy(
            x, w, target, chunk_size=16, reduction=reduction, **where
        )
        (loss.sum() * (1 + apart * ranks.rank)).backward()
    counted = sum(ranks.gather(int((target != -100).sum())))
    assert sum(ranks.gather(counter.get_total_flops())) == count * 2 * counted * HIDDEN * 20
    # Each counted token is sent once, with at most one row of padding a chunk beyond the longest
    # rank's. Recomputing sends it again.
    sent = sum(shape[0] for name, shape in events if "gather" in name and shape[1:] == (HIDDEN,))
    passes, longest = 1 + (count > 3), max(ranks.gather(int((target != -100).sum())))
    assert passes * longest <= sent <= passes * (longest + -(-counted // 16))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_ranks(2)
def test_tokens_travel_while_the_previous_chunk_multiplies(ranks, any_device, reduction):
    """A communicator runs in order. So between the start of a chunk's hidden states and the
    previous chunk's product there must be no collective, for which that product would wait."""
    x, w, target, where = _call(ranks, 6, device=any_device)
    with _events() as events:
        options = {"chunk_size": 4, "reduction": reduction, **where}
        shardloss.linear_cross_entropy(x, w, target.abs() % 20, **options).sum().backward()
    names = [
        "states"
        if "gather" in name and shape[1:] == (HIDDEN,)
        else _RING_COLLECTIVES.get(name, name)
        for name, shape in events
    ]
    expected = {
        "mean": "gather gather states states logits sum gather scatter "
        "states logits sum scatter logits sum scatter gather",
        "none": "gather gather states states logits sum states logits sum logits sum "
        "gather gather states states logits scatter states logits scatter logits scatter",
    }
    assert " ".join(names) == expected[reduction]


@pytest.mark.gpu
@each_call(HEADS, when=lambda call: call.has_gradient)
@on_ranks(2)
def test_the_host_waits_once_in_each_pass(ranks, call):
    call = HEADS[call]
    given = calls.placed(batches_for(call, [(9,), (14,)])[ranks.rank], "cuda", ranks.span(21))
    where = {"group": ranks.group, "vocab_size": 21, "data_parallel": "mean", "chunk_size": 4}
    for frozen in ({}, {name: given[name].detach() for name in "wb"}):
        with _events(), backends.counted_waits() as waits:
            results = oracle.listed(call(given | frozen, **where))
            results[0].sum().backward()
        assert len(waits) == 2 + ("support" in given)  # whose sizes take another


@on_ranks(4)
def test_replicas_add_up_a_tied_weights_gradient_once_beside_the_body(ranks, any_device):
    grid, order = ranks.mesh(shape=(2, 2)), []
    whole, ids = torch.randn(21, HIDDEN), torch.randint(21, (2, 4, 6))
    (weight,), exact = _fsdp_linear(whole, None, grid), whole.double().requires_grad_()
    sum(
        F.cross_entropy(exact[x].tanh() @ exact.T, y) / 4 for x, y in zip(*ids, strict=True)
    ).backward()
    x, y = ids[:, ranks.rank].to(any_device)

    def spy(tensor, *, group, async_op=False, all_reduce=dist.all_reduce):
        work = all_reduce(tensor, group=group, async_op=async_op)
        if group is not grid["a"].get_group():
            return work
        order.append("start")
        return mock.Mock(wait=lambda: (order.append("wait"), work.wait()))

    kept = []  # on one rank alone, as for logging
    for tied in (True, True, False):
        looked_up, weight.grad = weight if tied else weight.detach(), None
        hidden = shardloss.embedding(x, looked_up, data_parallel="mean").requires_grad_().tanh()
        hidden.grad_fn.register_hook(lambda *_: order.append("body"))
        loss = shardloss.linear_cross_entropy(hidden, weight, y, data_parallel="mean")
        with mock.patch.object(dist, "all_reduce", spy):
            loss.backward()
        assert order == (["body", "start", "wait"] if tied else ["start", "body", "wait"])
        assert not tied or oracle.error(weight.grad.full_tensor(), exact.grad) < 2e-6
        kept += [loss] * (ranks.rank == 0)
        order.clear()
        del loss, hidden
    torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach()))  # as `Module.to` does


@on_ranks(2)
def test_a_float16_mean_whose_sum_would_overflow(ranks, any_device):
    x = torch.full((1, HIDDEN), 50000.0, dtype=torch.float16, device=any_device)
    (w,) = leaves_on(any_device, [torch.zeros(4, HIDDEN, dtype=torch.float16)])
    where = {"group": ranks.group, "vocab_size": 8, "data_parallel": "mean"}
    shardloss.linear_cross_entropy(x, w, x.new_zeros(1, dtype=torch.long), **where).backward()
    expected = (1 / 8 - (torch.arange(8) == 0).double()[ranks.span(8), None]) * 50000
    assert oracle.error(w.grad, expected.expand(4, HIDDEN)) < 2**-10


@each_call(["head, mean", "head, stats"])
@on_ranks(2)
def test_meta_tensors(ranks, call):
    given = calls.placed(calls.tensors_for(HEADS[call], 3 + ranks.rank), "meta", ranks.span(21))
    calls.backward(
        HEADS[call], HEADS[call](given, group=ranks.group, vocab_size=21, data_parallel="mean")
    )
    assert [leaf.grad.shape for leaf in calls.leaves(given)] == [
        x.shape for x in calls.leaves(given)
    ]


@on_ranks(2)
def test_small_chunks_take_linear_work(ranks):
    sizes = []

    class MemTracker(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if torch.is_tensor(result) and result.dtype == torch.int64 and not op.is_view:
                sizes[-1] += result.numel()
            return result

    for tokens in (64, 256):
        x, w, target, where = _call(ranks, tokens)
        sizes.append(0)
        with MemTracker():
            shardloss.linear_cross_entropy(x, w, target.abs() % 20, chunk_size=16, **where)
    assert sizes[1] <= 4.1 * sizes[0]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_ranks(4)
def test_no_rank_holds_the_whole_weight_or_all_tokens(ranks, reduction):
    for tokens, classes in [(16, 16384), (2048, 64)]:
        x, w = leaves_on("cpu", [torch.randn(tokens, 256), torch.randn(classes // 4, 256)])
        target, options = (
            torch.randint(classes, (tokens,)),
            {"reduction": reduction, "vocab_size": classes},
        )
        with peak_bytes(scratch=False) as peak:
            shardloss.linear_cross_entropy(
                x, w, target, group=ranks.group, data_parallel="mean", chunk_size=256, **options
            ).sum().backward()
        # Its own gradient counts 1, and the whole weight or all tokens would add 4.
        assert peak.bytes < 3 * max(x.nbytes, w.nbytes)


def _model_and_reference(ranks):
    """The reference has the mean of all ranks' gradients."""
    parts = {"body": torch.nn.Embedding(21, HIDDEN), "head": torch.nn.Linear(HIDDEN, 21)}
    model, ids = torch.nn.ModuleDict(parts), torch.randint(21, (2, ranks.world, 6))
    ids[1, :, 2] = -100
    reference = copy.deepcopy(model).double()
    losses = [
        F.cross_entropy(reference.head(reference.body(x)), y) for x, y in zip(*ids, strict=True)
    ]
    (sum(losses) / ranks.world).backward()
    return model, ids[:, ranks.rank], losses[ranks.rank], reference


def _gradient_error(model, reference):
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return max(oracle.error(ours.grad.full_tensor(), exact.grad) for ours, exact in pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_the_recipe_for_plain_pytorch(ranks, any_device, dtype):
    model, batch, expected, reference = _model_and_reference(ranks)
    model, batch = model.to(any_device), batch.to(any_device)
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    loss_of = recipe("fsdp", model=model, mesh=ranks.mesh(), policy=policy)["loss_of"]
    with torch.no_grad():
        model.head(torch.ones(HIDDEN, device=any_device))  # as if to print a sample
    loss = loss_of(*batch)
    loss.backward()
    assert oracle.error(loss, expected) <= 4 * torch.finfo(dtype).eps
    assert _gradient_error(model, reference) <= 4 * torch.finfo(dtype).eps


@on_ranks(2)
def test_token_sharded_dtensors_need_a_body_that_sums_its_gradients(ranks):
    (model, (ids, target), _, reference), mesh = _model_and_reference(ranks), ranks.mesh()
    fully_shard(model.body, mesh=mesh)
    fully_shard(model.head, mesh=mesh)
    model.body.set_gradient_divide_factor(1.0)
    model.body.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    hidden, target = (DTensor.from_local(x, mesh, [Shard(0)]) for x in (model.body(ids), target))
    head = model.head
    shardloss.linear_cross_entropy(hidden, head.weight, target, linear_bias=head.bias).backward()
    assert _gradient_error(model, reference) <= 4 * torch.finfo(torch.float32).eps


def test_one_rank_needs_no_group():
    (x, w), target = head(6, bias=False)
    loss = shardloss.linear_cross_entropy(x, w, target, data_parallel="sum")
    torch.testing.assert_close(loss, F.cross_entropy(x @ w.T, target))
    for text, options in [
        ("'mean', 'sum' or None", {"data_parallel": True}),
        ("data_parallel.*reduce_input_grad", {"data_parallel": "mean", "reduce_input_grad": False}),
    ]:
        with pytest.raises(ValueError, match=text):
            shardloss.linear_cross_entropy(x, w, target, **options)
