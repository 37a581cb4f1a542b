"""Times the calls of the README's table on one GPU: alone, and as the first of 8 ranks.

    python bench/table.py

A rank of several runs the kernels of a sharded job, with all their checks, but no collective. Ours
pay for a copy in each all-reduce's place. `gpu_check.py` runs this, and writes the table.
"""

import sys
from typing import Any

from checkout import parser_for

import torch
import torch.distributed as dist
from torch import Tensor

from compared import CALLS, HEADLINE, LLAMA, gradient_error, one_of
from shardloss._bench import memory
from shardloss._bench.contenders import CONTENDERS, is_ours
from shardloss._bench.contenders.registry import Contender
from shardloss._bench.inputs import Case, Inputs, Step
from shardloss._bench.results import Results
from shardloss._bench.run import add_output_arguments, run_in_turns, trials_of
from shardloss._bench.trial import ONCE, PACES, Pace, is_our_failure
from shardloss._self_check import machine


class _NoSumYet(BaseException):
    """Its argument is the buffer of an all-reduce whose sum is unknown."""


def _given(sums: list[Tensor], step: Step) -> Step:
    """Give the step's all-reduces these sums in turn, except that of the input's gradient."""
    kind: Any = dist.ProcessGroup
    fake = kind.allreduce
    method = vars(kind)["allreduce"]  # unlike `fake`, it binds its group

    def replaying() -> object:
        pending = list(sums)

        def allreduce(group: Any, tensors: list[Tensor], *options: Any) -> Any:
            (buffer,) = tensors
            if buffer.dim() == 1:
                if not pending:
                    raise _NoSumYet(buffer.clone())
                buffer.copy_(pending.pop(0))
            return fake(group, tensors, *options)

        kind.allreduce = allreduce
        try:
            return step()
        finally:
            kind.allreduce = method

    return replaying


def with_true_sums(name: str, case: Case, ranks: int) -> Contender:
    """Return a contender of ours whose all-reduces give what all ranks would have added up.

    Its kernels check those sums, and would stop at the other ranks' absence. So this process takes
    every rank's step up to the first all-reduce whose sum is unknown, until there is none.
    """
    sums: list[Tensor] = []

    def make_step(inputs: Inputs) -> Step:
        return _given(sums, CONTENDERS[name].make_step(inputs))

    while True:
        buffers: list[Tensor] = []
        for rank in range(ranks):
            with one_of(ranks, rank) as mesh:
                try:
                    make_step(Inputs(case, mesh))()
                    return CONTENDERS[name]._replace(make_step=make_step)
                except _NoSumYet as reached:
                    buffers += reached.args
        sums.append(sum(buffers[1:], buffers[0]))


def measure(key: str, ranks: int, case: Case, results: Results, pace: Pace) -> None:
    names = tuple(name for name in case.contenders if "torchtitan" not in name)
    ours = {
        name: with_true_sums(name, case, ranks) for name in names if is_ours(name) and ranks > 1
    }
    with one_of(ranks) as mesh:
        trials = trials_of([case._replace(contenders=names)], mesh)
        for name, trial in zip(names, trials, strict=True):
            trial.contender = ours.get(name, trial.contender)
            trial.row.update(call=key, case=f"{key}, 1 of {ranks} ranks: {case.name}")
        run_in_turns(trials, results, pace)
    for row in results.rows[-len(names) :]:
        if ranks > 1 and "ms" in row and not case.graph:
            row |= gradient_error(row["contender"], case)
    results.save()


def main() -> int:
    parser = parser_for(__doc__)
    add_output_arguments(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU. bench/roofline.py estimates the same calls")
    args.out.mkdir(parents=True, exist_ok=True)
    with one_of(1):
        results = Results(args.out, "table", ["small"] * args.small, machine.describe("cuda"))
    jobs = [(key, ranks, CALLS[key].case(*LLAMA, ranks)) for key, ranks in HEADLINE]
    # On a narrow shard, only a graph keeps the host's time from hiding the kernels'.
    graph = Case(*LLAMA, ("shardloss", "device copy"), graph=True)._replace(hidden=0)
    pace = ONCE if args.small else PACES["cuda"]
    with memory.old_objects_frozen():
        for key, ranks, case in [*jobs, ("graph", 8, graph), ("graph", 64, graph)]:
            measure(key, ranks, case.shrunk() if args.small else case, results, pace)
    return any(map(is_our_failure, results.rows))


if __name__ == "__main__":
    sys.exit(main())
