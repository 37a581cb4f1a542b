"""Bytes and launches, counted under Triton's interpreter."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import backends
import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS, batch
from ranks import counted_collectives, on_ranks
from teachers import pair

if not backends.INTERPRETER:
    pytest.skip("needs Triton's interpreter", allow_module_level=True)

from triton.runtime.interpreter import GridExecutor

from interpreter import traffic


@pytest.fixture(autouse=True)
def _on_triton():
    backends.select("triton")


@pytest.mark.parametrize(
    "width, name, options",
    [
        (128256, "cross_entropy", {}),
        (50257, "cross_entropy", {}),
        (128256, "cross_entropy", {**ALL_LOSS_OPTIONS, "valid_vocab_size": 128200}),
        (128256, "token_stats", {"entropy": True, "argmax": True, "temperature": 0.7}),
    ],
    ids=["plain", "odd width", "all options", "token_stats"],
)
def test_six_bytes_per_bfloat16_logit(width, name, options):
    logits, target = batch(2, width, dtype=torch.bfloat16, ignored=0, classes=50000)
    with traffic() as seen:
        oracle.backward(getattr(shardloss, name)(logits.requires_grad_(), target, **options))
    per_logit = (seen.bytes("load") + seen.bytes("store")) / logits.numel()
    print(f"{per_logit:.3f} bytes per logit")
    assert 5.99 <= per_logit <= 6.1


@pytest.mark.parametrize("beta, most", [(0.0, 10.2), (1.0, 10.2), (0.5, 14.2)])
def test_bytes_per_pair_of_bfloat16_logits(beta, most):
    logits, teacher, target = pair(3, 128256, dtype=torch.bfloat16, ignored=0)
    target[1], options = -100, {"beta": beta, "temperature": 2.0, "hard_weight": 0.5}
    with traffic() as seen:
        oracle.backward(
            shardloss.distillation_loss(logits.requires_grad_(), teacher, target, **options)
        )
    assert seen.bytes("load", logits[1]) == seen.bytes("load", teacher[1]) == 0
    per_pair = (seen.bytes("load") + seen.bytes("store") - logits[1].nbytes) / logits[::2].numel()
    print(f"{per_pair:.3f} bytes per pair")
    assert most - 0.21 <= per_pair <= most


@pytest.mark.parametrize("width", [16032, 128256])
def test_the_top_64_read_little_more_than_the_shard(width):
    logits, again = batch(2, width, dtype=torch.bfloat16)[0], []

    class MemTracker(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            ours = [
                t
                for t in tree_leaves(args)
                if torch.is_tensor(t) and torch._C._is_alias_of(t, logits)
            ]
            if ours and not op.is_view and "new_" not in op.name() and "set_" not in op.name():
                again.append(result.nbytes if "gather" in op.name() else ours[0].nbytes)
            return result

    with traffic() as seen:
        shardloss.top_logprobs(logits, 64)
    backends.select("cpu")  # the interpreter's own copies would count
    with MemTracker():
        shardloss.top_logprobs(logits, 64)
    reads = (seen.bytes("load", logits) + sum(again)) / logits.nbytes
    print(f"{reads:.3f} reads")
    assert 1.01 < reads <= 1.5


@pytest.mark.parametrize("width", [50, 1000, 9001])
def test_ignored_rows_are_not_read(width):
    logits, target = batch(3, width, dtype=torch.bfloat16, ignored=0)
    target[1] = -100
    with traffic() as seen:
        shardloss.cross_entropy(logits.requires_grad_(), target).backward()
    assert seen.bytes("load", logits[1]) == 0
    assert seen.bytes("load", logits[2]) == 2 * (2 * width + 1)  # both passes, and the target


@pytest.mark.parametrize("width", [50, 1000, 17001])
def test_no_address_is_stored_twice(width):
    """The interpreter cannot show a race, but two programs that never share an output have none."""
    logits, target = batch(5, width, classes=width - 9)
    options = {"valid_vocab_size": width - 9, "entropy": True, "argmax": True}
    kept = []  # or the allocator would hand out an address again
    real = torch.Tensor.new_empty

    def new_empty(*args, **kwargs):
        tensor = real(*args, **kwargs)
        if tensor.numel():  # the interpreter makes empty ones of its own
            kept.append(tensor)
        return tensor

    with traffic() as seen, mock.patch.object(torch.Tensor, "new_empty", new_empty):
        oracle.backward(shardloss.token_stats(logits.requires_grad_(), target, **options))
    assert seen.most_stores_to_one_address() == 1
    assert seen.bytes("store") == sum(tensor.nbytes for tensor in kept) + logits.nbytes


def test_ignored_tokens_of_the_fused_head_cost_no_traffic():
    hidden, weight = torch.randn(8, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    target = torch.tensor([7, -100] * 4)
    with traffic() as seen:
        shardloss.linear_cross_entropy(hidden, weight, target).backward()
    assert seen.bytes("load") + seen.bytes("store") < 1.05 * 12 * 4 * 5000


@on_ranks(2)
def test_a_mean_takes_three_launches_and_one_collective(ranks):
    launches, others = [], []
    launch = GridExecutor.__call__

    def counted(self, *args, **kwargs):
        launches.append(self.fn.__name__)
        with torch.utils._python_dispatch._disable_current_modes():  # the interpreter's own copies
            return launch(self, *args, **kwargs)

    class MemTracker(TorchDispatchMode):  # by this name, shardloss runs as it does unwatched
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.name() and op.namespace == "aten":
                others.append(op.name())
            return op(*args, **(kwargs or {}))

    logits, target = batch(4, 2000, dtype=torch.bfloat16)
    one = torch.ones(())
    with mock.patch.object(GridExecutor, "__call__", counted), counted_collectives() as collectives:  # noqa: SIM117
        with MemTracker():
            shardloss.cross_entropy(logits.requires_grad_(), target, group=ranks.group).backward(
                one
            )
    assert launches == ["statistics_kernel", "merge_kernel", "gradient_kernel"]
    assert others == []
    assert collectives == ["all_reduce"]
