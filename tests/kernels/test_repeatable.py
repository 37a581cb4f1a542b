"""The same input gives the same bits, in whatever order threads and programs run.

The C++ kernels get other numbers of threads, and the emulator shuffles each launch's programs.
"""

import pytest
import torch

import backends
import calls
import oracle


@pytest.mark.parametrize(
    "call",
    [
        # A run on the CPU pays for compiling one call. A GPU's takes them all.
        pytest.param(name, marks=[pytest.mark.compiled] * (name == "mean"))
        for name in [*calls.LOGITS, "head, support"]
    ],
)
@pytest.mark.parametrize(
    "rows, width",
    [
        (130, 1001),  # rows share a program, and the merge has several
        (24, 9001),  # a row is summed over warps, and then over programs
    ],
)
@pytest.mark.parametrize("backend", [*[backends.case("triton")] * backends.COMPILED, "cpu"])
def test_the_same_bits_on_every_run(backend, call, rows, width):
    call, device = calls.CALLS[call], backends.select(backend)
    whole = calls.tensors_for(call, rows, classes=width)
    if "ids" in whole:  # many repeats, whose gradients are added up
        whole["ids"] = (whole["ids"][:, :1] + torch.arange(70) ** 2) % 23
    if not call.has_gradient:  # many ties
        whole["logits"].round_()
    given = calls.placed(whole, device)

    def run(threads):
        torch.set_num_threads(threads)
        for leaf in calls.leaves(given):
            leaf.grad = None
        calls.backward(call, result := call(given))
        return oracle.listed(result), calls.gradients(given)

    before = torch.get_num_threads()
    try:
        first, *others = [run(threads) for threads in (1, 3, 2, 5)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
