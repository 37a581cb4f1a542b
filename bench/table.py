"""Times the calls of the manual's tables on one GPU: alone, and as the first of 8 ranks.

    python bench/table.py

A rank of several runs the kernels of a sharded job, with all their checks, but no collective. Ours
pay for a copy in each all-reduce's place. `gpu_check.py` runs this, and writes the tables.
"""

import sys
from typing import Any
from unittest import mock

from checkout import parser_for

import torch
import torch.distributed as dist
from torch import Tensor

from compared import CALLS, LLAMA, PAGES, gradient_error, one_of
from shardloss._bench import memory
from shardloss._bench.arguments import add_out, add_small
from shardloss._bench.contenders import CONTENDERS, is_ours
from shardloss._bench.contenders.registry import Contender
from shardloss._bench.inputs import Case, Inputs, TimedStep
from shardloss._bench.results import SuiteResults
from shardloss._bench.trial import ONCE, PACES, Pace, is_our_failure, trials_of
from shardloss._self_check import machine

_FAKE_ALLREDUCE: Any = dist.ProcessGroup.allreduce


class _NoSumYet(BaseException):
    """Its argument is the buffer of an all-reduce whose sum is unknown."""


def _replay(sums: list[Tensor], step: TimedStep) -> object:
    """Give the step's all-reduces these sums in turn, except that of the input's gradient."""
    pending = list(sums)

    def allreduce(group: Any, tensors: list[Tensor], *options: Any) -> Any:
        (buffer,) = tensors
        if buffer.dim() == 1:
            if not pending:
                raise _NoSumYet(buffer.clone())
            buffer.copy_(pending.pop(0))
        return _FAKE_ALLREDUCE(group, tensors, *options)

    with mock.patch.object(dist.ProcessGroup, "allreduce", allreduce):
        return step()


def with_true_sums(ours: Contender, case: Case, ranks: int) -> Contender:
    """Return the contender with all-reduces that give what all ranks would have added up.

    Its kernels check those sums, and would stop at the other ranks' absence. So this process takes
    every rank's step up to the first all-reduce whose sum is unknown, until there is none.
    """
    sums: list[Tensor] = []

    def make_step(inputs: Inputs) -> TimedStep:
        step = ours.make_step(inputs)
        return lambda: _replay(sums, step)

    while True:
        buffers: list[Tensor] = []
        for rank in range(ranks):
            with one_of(ranks, rank) as mesh:
                try:
                    make_step(Inputs(case, mesh))()
                    return ours._replace(make_step=make_step)
                except _NoSumYet as reached:
                    buffers += reached.args
        sums.append(sum(buffers[1:], buffers[0]))


def measure(case: Case, ranks: int, results: SuiteResults, pace: Pace) -> None:
    ours = filter(is_ours, case.contenders) if ranks > 1 else ()
    replaying = {name: with_true_sums(CONTENDERS[name], case, ranks) for name in ours}
    with mock.patch.dict(CONTENDERS, replaying), one_of(ranks) as mesh:
        rows = results.take_turns(trials_of([case], mesh), pace)
    for row in rows:
        if ranks > 1 and "ms" in row and not case.graph:
            row |= gradient_error(row["contender"], case)
    results.save()


def main() -> int:
    parser = parser_for(__doc__)
    add_out(parser)
    add_small(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU. bench/roofline.py estimates the same calls")
    with one_of(1):
        results = SuiteResults(args.out, "table", ["small"] * args.small, machine.describe("cuda"))
    shown = [call for calls in PAGES.values() for call in calls if call[0] != "torchtitan"]
    jobs = [(CALLS[key].case(*LLAMA, ranks), ranks) for key, ranks in shown]
    # On a narrow shard, only a graph keeps the host's time from hiding the kernels'.
    for ranks in (8, 64):
        case = CALLS["loss"].case(*LLAMA, ranks)
        names = "shardloss", "device copy"
        jobs.append((case._replace(contenders=names, graph=True, call=f"{ranks} GPUs"), ranks))
    pace = ONCE if args.small else PACES["cuda"]
    with memory.old_objects_frozen():
        for case, ranks in jobs:
            measure(case.shrunk() if args.small else case, ranks, results, pace)
    return any(map(is_our_failure, results.rows))


if __name__ == "__main__":
    sys.exit(main())
