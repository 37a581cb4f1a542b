"""What is particular to the C++ back end."""

import sys
import threading

import pytest
import torch

import backends
import shardloss
from oracle import batch
from shardloss._buffer.options import Options
from shardloss._buffer.plan import make_plan
from shardloss._buffer.tensors import Reporting, Targets, Upstream

cpu = pytest.importorskip("shardloss._backends.cpu", reason="the C++ kernels are not built")
LOGITS, TARGET = torch.randn(1, 4, 6), torch.zeros(4, dtype=torch.long)


def kernels_of(width):
    return cpu.Kernels(make_plan(Options(), width, 1), torch.float32, torch.device("cpu"))


def test_it_is_the_default_for_cpu_tensors():
    assert shardloss._backends.choose(None, "cpu", torch.float32) is cpu.Kernels


def freed():
    tensor = LOGITS.repeat(2, 1, 1)[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "name, value",
    [
        ("logits", lambda: LOGITS.double()),
        ("logits", lambda: LOGITS[..., :5]),
        ("logits", lambda: LOGITS.to("meta")),
        ("logits", freed),
        ("out", lambda: LOGITS[:, :3]),
        ("out", lambda: LOGITS.double()),
        ("out", lambda: LOGITS.short()),
        ("targets", lambda: Targets(TARGET.int())),
        ("targets", lambda: Targets(TARGET[:3])),
        ("targets", lambda: Targets(TARGET[:1].expand(4))),
        ("targets", lambda: Targets(TARGET, torch.ones(5))),
        ("targets", lambda: Targets(TARGET, None, torch.ones(3))),
        ("saved", lambda: torch.ones(4, 4)),
        ("upstream", lambda: Upstream(torch.ones(3))),
        ("upstream", lambda: Upstream(torch.ones(4), totals=torch.ones(1))),
    ],
)
def test_no_unchecked_pointer_crosses(name, value):
    out = torch.zeros_like(LOGITS)
    arguments = {"logits": LOGITS, "out": out, "targets": Targets(TARGET)}
    arguments |= {"saved": torch.ones(4, 5), "upstream": Upstream(torch.ones(4)), name: value()}
    try:
        kernels_of(6).gradient(**arguments)
    except ValueError:
        assert not out.any()
    else:  # not pytest.raises, whose report would print the freed tensor
        pytest.fail(f"a bad {name} was accepted", pytrace=False)


def test_a_buffer_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="buffer"):
        kernels_of(6).merge(torch.zeros(5), Targets(TARGET), Reporting())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("instruction_set", backends.INSTRUCTION_SETS)
def test_every_16_bit_value_is_read_and_rounded_exactly(instruction_set, dtype):
    backends.select(f"cpu-{instruction_set}")
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()]
    target = torch.zeros(len(values), dtype=torch.long)
    # The log-sum-exp of a single class is its logit, and its gradient is the upstream one.
    logits = values[:, None].requires_grad_()
    stats = shardloss.token_stats(logits, target)
    assert torch.equal(stats.logsumexp, values.float())
    halfway = (values.float() / 2 + values.roll(1).float() / 2).abs()
    for upstream in (halfway, halfway * 1.0001, -halfway * 0.9999, halfway * 1e6):
        (grad,) = torch.autograd.grad(stats.logsumexp, logits, upstream, retain_graph=True)
        assert torch.equal(grad[:, 0], upstream.to(dtype))


def test_threads_do_not_change_the_bits():
    logits, target = batch(64, 9001, dtype=torch.bfloat16)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            loss = shardloss.cross_entropy(logits.requires_grad_(), target)
            results.append((loss, *torch.autograd.grad(loss, logits)))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_gil_is_released():
    logits, target = (
        torch.randn(1, 1, 100_000).expand(1, 500, -1),
        torch.zeros(500, dtype=torch.long),
    )
    kernels = kernels_of(100_000)
    arguments = Targets(target), logits, torch.empty(kernels.plan.buffer_size(500)), None
    go, seen = threading.Event(), []
    other = threading.Thread(target=lambda: seen.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the other thread runs only if the kernel lets it
    try:
        other.start()
        go.set()
        for _ in range(200):
            if not seen:
                cpu.compiled.statistics(kernels.packed_plan, *arguments)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        other.join()
