"""`python -m shardloss bench`."""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardloss._bench import arguments, cases, memory, tables
from shardloss._bench.inputs import Inputs
from shardloss._bench.results import Results
from shardloss._bench.trial import ONCE, PACES, Trial, is_our_failure
from shardloss._self_check import machine, shared_gpu

SUMMARY = "time forward plus backward beside PyTorch and the installed peers, with memory and error"


def _run_batch(
    batch: list[cases.Case], results: Results, args: argparse.Namespace, mesh: DeviceMesh
) -> None:
    """Only rows outlive this call: NCCL cannot end a group while a graph holds its collective."""
    pace, trials = ONCE if args.small else PACES[mesh.device_type], []
    torch.compiler.reset()  # or after a few shapes it would stop compiling
    for case in batch:
        inputs = Inputs(case, mesh)
        trials += [Trial(name, inputs) for name in case.contenders if name not in args.without]
    results.rows += [trial.row for trial in trials]
    for trial in trials * pace.rounds:
        torch.set_num_threads(trial.inputs.case.threads)
        trial.run_round(pace)
        if dist.get_rank() == 0:
            results.save()
    machine.say(tables.text([trial.row for trial in trials]))


def _run_suite(results: Results, args: argparse.Namespace, mesh: DeviceMesh) -> None:
    machine.say(f"[{results.suite}]")
    batches = cases.batches(results.cases)
    for batch in batches:
        _run_batch(batch, results, args, mesh)
        if dist.get_rank() == 0 and (batch is batches[-1] or not args.small):
            results.save()
            results.plot()
    machine.say(results.report())


def main(args: argparse.Namespace) -> int:
    device = arguments.device_for(args)
    suites, rows = arguments.chosen(args, device), []
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise machine.UsageError(f"--out must be a folder that can be written: {error}") from None

    with machine.ranks_on(device) as mesh, memory.old_objects_frozen():
        # Or a rank may load another's compiled loss_parallel from the disk, and compute nonsense.
        torch.compiler.config.cache_key_tag = f"rank {dist.get_rank()}"
        if device == "cuda" and not machine.has_own_gpu():
            shared_gpu.stage_gathers_on_the_host()
        described = machine.describe(device)
        machine.say("\n".join(described.lines()))
        for suite, chosen in suites.items():
            results = Results(args.out, suite, arguments.changes(args), chosen, described)
            _run_suite(results, args, mesh)
            rows += results.rows
        if machine.has_own_gpu():
            (outside,) = machine.largest([memory.outside_allocator()], device)
            machine.say(f"In use outside PyTorch's allocator at the end: {outside / 2**20:.0f} MiB")
    return int(any(map(is_our_failure, rows)))
