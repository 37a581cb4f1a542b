"""What holds for every kind of call in `calls.CALLS`.

`check_alone` and `check_sharded` put NaN into ignored tokens and padding.
"""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import calls
import oracle
from calls import CALLS, FEW, HEADS, LOGITS, check_alone, check_sharded, each_call, tensors_for
from dtensors import spread
from heads import in_blocks_of
from ranks import counted_collectives, on_ranks
from shardloss._head import products, schedule

each_trained_call = each_call(when=lambda call: call.has_gradient)
DTYPES = [torch.float16, torch.float32, torch.bfloat16]


def _chunks(call, size=4):
    return {"chunk_size": size} if call.head else {}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_call()
def test_on_one_rank(compiled_device, call, dtype):
    call = CALLS[call].in_dtype(dtype)
    whole = tensors_for(call, 3, 7, padding=2)
    check_alone(call, whole, compiled_device, **_chunks(call, 8))
    if call.head:  # in one chunk, a reduction puts the weight's matmul off until the backward pass
        check_alone(call, calls.unbiased(whole), compiled_device)


@each_call(HEADS, quick=["head, sum", "head, stats", "head, several ids", "head, JSD"])
def test_recomputing_by_blocks_of_classes(compiled_device, call):
    """An odd width, whose last block ends in padding. A second backward pass recomputes too."""
    call = CALLS[call].in_dtype(torch.bfloat16)

    def twice(call, given, **options):
        result = call(given, **options)
        if call.has_gradient:
            first = oracle.listed(result)[0].sum()
            torch.autograd.grad(first, calls.leaves(given), retain_graph=True)
        return result

    whole = tensors_for(call, 40, classes=1101, padding=11)
    with (
        mock.patch.object(products, "project", wraps=products.project) as project,
        mock.patch.object(schedule, "_ON_GPU", schedule._ON_CPU),  # which takes narrow blocks
        # Rounded logits are overwritten by their gradient, so at this size they need no blocks.
        in_blocks_of(384) if call.function == "cross_entropy" else nullcontext(),
    ):
        check_alone(call, whole, compiled_device, twice, chunk_size=8)
    if not (call.is_reduced or "support" in whole):
        assert all(each.args[0].shape[1] < 1090 for each in project.call_args_list)


@pytest.mark.gpu_each("world")
@each_call()
@on_ranks(3, 2, slow=[4])
def test_on_shards(ranks, device, call):
    """Uneven shards. Of three ranks the last has only padding, and of four it has no class."""
    call = CALLS[call].in_dtype(torch.bfloat16) if ranks.world == 2 else CALLS[call]
    classes, padding = {2: (21, 0), 3: (20, 7), 4: (9, 0)}[ranks.world]
    whole = tensors_for(call, 2, 5, classes=classes, padding=padding)
    check_sharded(ranks, call, whole, device, **_chunks(call))


@each_call()
@on_ranks(2)
def test_collectives(ranks, any_device, call):
    """Those of each chunk, and one more for a head's input gradient. A support is one chunk."""
    call = CALLS[call]
    whole = tensors_for(call, 14)
    given = calls.placed(whole, any_device, ranks.span(21))
    with counted_collectives() as collectives:
        result = call(given, group=ranks.group, vocab_size=21, **_chunks(call))
        in_forward = len(collectives)
        calls.backward(call, result)
    chunks = -(-_multiplied(whole, any_device) // 4) if call.head and "support" not in whole else 1
    of_input = call.head and call.has_gradient
    assert len(collectives) == call.collectives * chunks + of_input
    assert in_forward == len(collectives) - of_input
    assert set(collectives) == {"all_reduce"} or not call.has_gradient


def _multiplied(whole, device, skip_ignored=False):
    """A CPU skips the ignored tokens. A GPU masks them, unless it is asked to skip."""
    counted = calls.counted(whole)
    return int(counted.sum()) if device == "cpu" or skip_ignored else counted.numel()


@pytest.mark.parametrize("chunk_size, skip_ignored", [(16, True), (None, False), (16, False)])
@each_call(HEADS)
def test_operations(any_device, call, chunk_size, skip_ignored):
    """Per-token results compute their logits twice, a teacher's too. A support has no product."""
    call = CALLS[call]
    whole, options = calls.unbiased(tensors_for(call, 50)), {"chunk_size": chunk_size}
    if call.has_gradient:
        options["skip_ignored"] = skip_ignored

    def operations(trains):
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(trains):
            result = call(calls.placed(whole, any_device), **options)
            if trains:
                calls.backward(call, result)
        return counter.get_total_flops()

    per_channel = 2 * _multiplied(whole, any_device, skip_ignored) * 21 * ("support" not in whole)
    forward = calls.HIDDEN + calls.TEACHER_HIDDEN * ("teacher_w" in whole)
    backward = 2 * calls.HIDDEN + forward * (not call.is_reduced)
    assert operations(trains=False) == per_channel * forward
    assert operations(trains=True) == per_channel * (forward + backward * call.has_gradient)


@pytest.mark.parametrize("tokens", [(2, 0), (3,), (0,)], ids=["none inside", "ignored", "none"])
@each_trained_call
def test_no_counted_token(device, call, tokens):
    """A mean is then NaN, as in PyTorch. No gradient is, even if a sum is divided by its count."""
    call = CALLS[call]
    whole = tensors_for(call, *tokens, ignored=1)
    given = calls.placed(calls.poisoned(whole), device)
    result, right = oracle.listed(call(given)), oracle.listed(call.formula(whole))
    torch.testing.assert_close([each.cpu() for each in result], right, equal_nan=True)
    (result[0].sum() / 0).backward()
    assert all(x.grad.shape == x.shape and not x.grad.any() for x in calls.leaves(given))


def _on_a_grid(whole, grid):
    """Tokens are cut along the first axis, and classes along the second."""
    given = dict(whole)
    for name, tensor in whole.items():
        if name in ("x", "teacher_x"):  # as with sequence parallelism
            given[name] = spread(tensor, grid, Shard(0), Shard(1))
        elif name in ("logits", "teacher"):
            given[name] = spread(tensor, grid, Shard(0), Shard(2))
        elif name in calls.CLASS_DIMS:
            given[name] = spread(tensor, grid, Replicate(), Shard(0))
        elif torch.is_tensor(tensor):
            given[name] = tensor.to(grid.device_type)
    for leaf in calls.leaves(given):
        leaf.requires_grad_()
    return given


def _check_dtensors(ranks, call, wrap=lambda step: step):
    whole = tensors_for(call, 3, 5, padding=2)
    given = _on_a_grid(calls.poisoned(whole), ranks.mesh(shape=(2, 2)))
    result = wrap(partial(call, **_chunks(call, 3)))(given)
    calls.backward(call, result)
    grads = calls.gradients(given)
    result = [oracle.whole(each.detach()) for each in oracle.listed(result)]
    if ranks.rank == 0:
        call.check(whole, result, grads)


@each_call()
@on_ranks(4)
def test_dtensors(ranks, any_device, call):
    _check_dtensors(ranks, CALLS[call])


@each_call(when=lambda call: call.function != "token_loss", quick=["head, mean"])
@on_ranks(4)
def test_compiled_dtensors(ranks, call):
    torch.compiler.reset()
    _check_dtensors(ranks, CALLS[call], torch.compile(fullgraph=True, backend="aot_eager"))


def _checkpointed(call, given, **options):
    return checkpoint(call, given, use_reentrant=False, **options)


def _offloaded(call, given, **options):
    with torch.autograd.graph.save_on_cpu():
        return call(given, **options)


@pytest.mark.parametrize("run", [_checkpointed, _offloaded])
@each_trained_call
def test_inside_a_wrapper_of_saved_tensors(any_device, call, run):
    call = CALLS[call]
    check_alone(call, tensors_for(call, 2, 6), any_device, run, **_chunks(call))


@each_call(when=lambda call: call.function != "token_loss", quick=FEW)  # `loss_fn` breaks it
def test_one_graph_for_any_number_of_tokens(any_device, call):
    call = CALLS[call]
    torch.compiler.reset()
    compiled = torch.compile(call.__call__, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (9, 14):
            whole = tensors_for(call, tokens)
            check_alone(call, whole, any_device, lambda _, given: compiled(given))


@each_call(LOGITS, lambda call: call.has_gradient, ["invariant", "support", "several ids", "JSD"])
def test_a_gradient_in_the_logits_memory_has_the_same_bits(kernel_device, call):
    """Both runs use one buffer, since the order of a row's sums follows its address."""
    call = CALLS[call].in_dtype(torch.bfloat16)
    given = calls.placed(tensors_for(call, 5, classes=1301), kernel_device)
    leaf, memory, grads = given["logits"], torch.empty_like(given["logits"]), []
    for inplace in (False, True):
        logits = memory.detach().copy_(leaf).mul_(1)
        result = call(given | {"logits": logits}, inplace_backward=inplace)
        grads += torch.autograd.grad(oracle.listed(result)[0].sum(), leaf)
        assert torch.equal(memory, grads[-1]) == inplace
        grads[-1] = grads[-1].clone()
    assert torch.equal(*grads)
