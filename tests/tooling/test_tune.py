"""`bench/tune.py`: it prints a table, and picks no candidate that computes something else."""

import json

import pytest
import torch
from commands import run

import breadth

pytest.importorskip("triton")

import tune
from shardloss.triton_kernels.tuning import TUNINGS, WIDE_ROW


@pytest.mark.gpu
@breadth.cases("entries", [["gradient"]], [list(TUNINGS)])
def test_the_small_form(tmp_path, entries):
    output = run("bench/tune.py", "--small", "--only", *entries, "--out", tmp_path)
    names = {"Tuning": lambda *values: values}
    exec(output, names)
    times = json.loads((tmp_path / "tune.json").read_text())
    for entry in entries:
        tried = [(row["elements"], row["warps"], row["registers"]) for row in times[entry]]
        assert len(tried) == 2 and names["TUNINGS"][entry] in tried


def slot_field(name):
    def field(workload, buffer):
        plan = workload.plan
        records = buffer[plan.records :].view(-1, plan.record_size)
        return records[:, plan.fields.record.slots + getattr(plan.fields.slot, name)]

    return field


# For an entry: some numbers of its result, and a factor that a faulty candidate gives them.
FAULTS = {
    "statistics": (slot_field("sum_exp"), 0.999),  # as if it left out a row's edge
    "gradient": (lambda workload, out: out[:, 1000:1008], 0.0),
    "pair_statistics": (slot_field("cross"), 0.0),  # it is stored times 2^-26
    "pair_sums": (lambda workload, sums: sums[1], 0.999),
}


@breadth.cases("entry", ["gradient", "pair_statistics"], ["statistics", "pair_sums"])
def test_a_candidate_with_small_wrong_numbers_is_refused(entry, monkeypatch):
    workload, other = tune.TunedKernel(entry, 1, WIDE_ROW, "cpu"), tune.CANDIDATES[0]
    right, (numbers, factor) = workload.compiled(TUNINGS[entry])().clone(), FAULTS[entry]
    tune.assert_same_result(workload, workload.compiled(other)(), right)
    wrong = right.clone()
    numbers(workload, wrong).mul_(factor)
    torch.testing.assert_close(wrong, right, rtol=2**-7, atol=1e-2)  # a fixed tolerance passes it
    monkeypatch.setattr(workload, "compiled", lambda t: (wrong if t == other else right).clone)
    with pytest.raises(AssertionError, match="not close"):
        tune.sweep(workload, [other], repeats=1)
