"""Times the calls of the README's table on one GPU: alone, and as the first of 8 ranks.

    python bench/table.py

A rank of several runs the kernels of a sharded job, with all their checks, but no collective. Ours
pay for a copy in each all-reduce's place. `gpu_check.py` runs this, and writes the table.
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

import checkout  # noqa: F401

import torch

from compared import CALLS, CONTENDERS, HEADLINE, TORCHTITAN, gradient_error
from other_ranks import one_of, with_true_sums
from shardloss._bench import cases, memory, tables
from shardloss._bench.inputs import Inputs
from shardloss._bench.results import Results
from shardloss._bench.trial import ONCE, PACES, Pace, Trial, is_our_failure
from shardloss._self_check import machine


def jobs(small: bool) -> list[tuple[str, int, cases.Case]]:
    """Return each call's name, ranks and case."""
    found = []
    for name, ranks in HEADLINE:
        names = tuple(n for n in CALLS[name].contenders(ranks) if n not in TORCHTITAN)
        found.append((name, ranks, replace(CALLS[name].case(), contenders=names)))
    # On a narrow shard, only a graph keeps the host's time from hiding the kernels'.
    graph = replace(CALLS["loss"].case(), contenders=(cases.OURS, cases.COPY), graph=True)
    found += [("graph", ranks, graph) for ranks in (8, 64)]
    return [(name, ranks, case.shrunk() if small else case) for name, ranks, case in found]


def measure(name: str, ranks: int, case: cases.Case, pace: Pace) -> list[tables.Row]:
    case = replace(case, name=f"{case.name}{', graph' * case.graph}, 1 of {ranks} ranks")
    makers = {contender: CONTENDERS[contender] for contender in case.contenders}
    for contender in makers:
        if ranks > 1 and "shardloss" in contender:
            makers[contender] = with_true_sums(makers[contender], case, ranks)
    torch.compiler.reset()
    with one_of(ranks) as mesh:
        inputs = Inputs(case, mesh)
        trials = [Trial(contender, inputs, maker) for contender, maker in makers.items()]
        for trial in trials * pace.rounds:
            trial.run_round(pace)
    rows = [trial.row | {"call": name} for trial in trials]
    for row in rows:
        if ranks > 1 and "ms" in row and not case.graph:
            row |= gradient_error(row["contender"], case)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the results")
    parser.add_argument("--small", action="store_true", help="tiny shapes, to test this command")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU. bench/roofline.py estimates the same calls")
    args.out.mkdir(parents=True, exist_ok=True)
    device, versions = torch.cuda.get_device_name(), machine.package_versions()
    described = machine.Machine(device, 1, "fake", os.cpu_count(), "triton", versions)
    results = Results(args.out, "table", ["small"] * args.small, [], described)
    with memory.old_objects_frozen():
        for job in jobs(args.small):
            rows = measure(*job, ONCE if args.small else PACES["cuda"])
            results.rows += rows
            results.save()
            print(tables.text(rows), flush=True)
    return int(any(map(is_our_failure, results.rows)))


if __name__ == "__main__":
    sys.exit(main())
