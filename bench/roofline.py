"""Estimates forward plus backward on an H100, at real shapes, beside the peers. It needs no GPU.

    python bench/roofline.py
    python bench/roofline.py --tokens 2048 131072 --hidden 1024 8192 --ranks 1 4 8 --no-peers
    python bench/roofline.py --table       # rewrites the manual's tables and the README's plot
    python bench/roofline.py --recorded    # how good the estimate is

It starts itself under the emulator, whose dry run counts each launch at the GPU's roofline and
computes nothing. The times are estimates, and leave out the collectives and the host. This process
is rank 0, which has a full shard, and a fake process group stands in for the others. The
gradients' errors come from real steps of the same contenders, on a narrower head and one rank.
"""

import gc
import itertools
import json
import os
import re
import sys
from unittest import mock

from checkout import ROOT, parser_for

if __name__ == "__main__" and "CUDARUN" not in os.environ:
    _EMULATOR = f"{ROOT}/tests/emulator/cudarun/run"
    os.environ.update(PTXRUN_SHARED_RACES="allow", PTXRUN_GLOBAL_RACES="allow")  # for the peers
    os.execv(_EMULATOR, [_EMULATOR, sys.executable, *sys.argv])

import cudarun  # type: ignore[import-not-found,unused-ignore]
import torch
import torch._inductor.config

import compared
from compared import CALLS, COLUMNS, ESTIMATES
from shardloss._bench import memory
from shardloss._bench.arguments import SIZES, add_out, integer_from
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.inputs import PADDING, Case, Skipped
from shardloss._bench.tables import Row, sections, table
from shardloss._bench.trial import is_our_failure, trials_of
from shardloss._head import fp8
from shardloss._head.products import ALIGNMENT
from shardloss._head.schedule import Workload, make_schedule
from shardloss._self_check.machine import package_versions

BYTES_PER_MS = 2.8e9  # the emulator's rates
FLOPS_PER_MS = 650e9
SHRINKING = 128  # of the hidden size and the vocabulary, for the steps that give the errors
GRID = {"tokens": [8192], "hidden": [4096], "vocab": [128256], "ranks": [1, 8]}
PLOT_TITLE = "ESTIMATES for an H100: 8192 tokens x 4096 hidden x 128256 vocabulary, bfloat16"
RECORD_COLUMNS = {
    "Contender": "{contender}",
    "Tokens": "{tokens:d}",
    "Vocabulary": "{vocab:d}",
    "GPU": "{gpu}",
    "Commit": "{commit}",
    "Recorded ms": "{recorded_ms:.2f}",
    "Estimate over record": "{ratio:.2f}",
    "Skipped": "{skipped}",
    "Failed": "{error}",
}


def estimate(name: str, case: Case, ranks: int) -> Row:
    """Return the figures of one step, or the reason why there are none."""
    memory.wait_for_autograd("cuda")
    gc.collect()
    torch.cuda.empty_cache()  # or the peak would depend on the blocks that others left
    with compared.one_of(ranks) as mesh, cudarun.dry():
        (trial,) = trials_of([case._replace(contenders=(name,))], mesh)
        with trial.noting_failure():
            if name.startswith("cut cross-entropy"):
                raise Skipped("the emulator cannot count the matmuls in its kernels")
            trial.first_steps()
            before = cudarun.counts()
            trial.step()
            step = cudarun.counts() - before
            trial.row.update(
                estimated_ms=step.nanoseconds / 1e6, launches=step.launches, syncs=step.syncs
            )
    return trial.row


def _error(name: str, case: Case, ranks: int) -> Row:
    """With all tokens and the same ratio of the other sizes, every head cuts as many chunks."""
    width = -(-case.vocab // ranks)
    shape = Workload(case.tokens, case.tokens, case.hidden, width, ranks, on_cpu=False, itemsize=2)
    run = make_schedule(shape, width, True, True).runs[-1]
    vocab = case.vocab // SHRINKING
    vocab += (case.vocab - vocab) % (ALIGNMENT * ranks)  # an unaligned shard has one more rounding
    narrow = case._replace(
        hidden=-(-case.hidden // SHRINKING),
        vocab=max(vocab, PADDING + 1),
        chunk_size=run[-1].stop - run[0].start,
    )
    with (
        torch._inductor.config.patch(inplace_buffers=False),  # they race in the emulator
        mock.patch.object(fp8, "pays", return_value=True),  # or a narrow head would take 16 bits
    ):
        return compared.gradient_error(name, narrow)


def rows_of(key: str, shape: tuple[int, ...], with_peers: bool, with_errors: bool) -> list[Row]:
    """Return the estimates of one call at a shape of tokens, hidden size, vocabulary and ranks."""
    tokens, hidden, vocab, ranks = shape
    call = CALLS[key]
    case = call.case(*shape)
    ms_per_logit = call.matmuls * 2 * hidden / FLOPS_PER_MS + call.bytes_per_logit / BYTES_PER_MS
    ms_per_weight = call.bytes_per_weight / BYTES_PER_MS
    floor = -(-vocab // ranks) * (tokens * ms_per_logit + hidden * ms_per_weight)
    names = case.contenders if with_peers else case.contenders[:1]
    rows = [estimate(name, case, ranks) for name in names]
    for name, row in zip(names, rows, strict=True):
        if "estimated_ms" in row:
            row["over_floor"] = row["estimated_ms"] / floor
            if with_errors and CONTENDERS[name].loss:
                row |= _error(name, case, ranks)
    return rows


def beside_the_records() -> str:
    """Return a table of the estimates for the calls that others have timed on GPUs."""
    recorded = json.loads((ROOT / "bench/recorded.json").read_text())
    for row in recorded["records"]:
        row |= estimate(row["contender"], Case(*row["shape"]), 1)
        if "estimated_ms" in row:
            row["ratio"] = row["estimated_ms"] / row["recorded_ms"]
    return f"{recorded['credit']}\n\n{table(recorded['records'], RECORD_COLUMNS, aligned=False)}"


def update_the_manual(rows: list[Row]) -> None:
    """Store the rows, a line each, and show them. The stored rows of other contenders stay."""
    from shardloss._bench.plots import plot

    fields = "call", "contender", "estimated_ms", "peak_bytes", "gradient_error"
    lines = ",\n".join(
        json.dumps({field: row[field] for field in fields if field in row})
        for row in compared.beside_estimates(rows).values()
    )
    versions = json.loads(ESTIMATES.read_text())["versions"] | package_versions()
    ESTIMATES.write_text(f'{{"versions": {json.dumps(versions)}, "rows": [\n{lines}\n]}}\n')
    estimated_table = re.compile(r"\| Call \| Contender \| Estimated ms .*(\n\|.*)*")
    for page in compared.PAGES:
        path = ROOT / page
        path.write_text(estimated_table.sub(compared.table_of_page(page), path.read_text()))
    shown = [dict(row, case=row["call"]) for row in compared.rows_of_page("README.md")]
    plot(shown, PLOT_TITLE, ROOT / "docs/estimates.png")


def main() -> int:
    parser = parser_for(__doc__)
    add = parser.add_argument
    for size, default in GRID.items():
        kind = SIZES.get(size, integer_from(1))
        add(f"--{size}", type=kind, nargs="+", default=default, help=f"default: {default}")
    add("--calls", nargs="+", choices=CALLS, default=CALLS)
    add("--no-peers", action="store_true", help="shardloss alone")
    add("--errors", action="store_true", help="of the gradients; takes minutes")
    add("--table", action="store_true", help="update estimates.json and the manual, with errors")
    add("--recorded", action="store_true", help="compare with others' records")
    add_out(parser)
    args = parser.parse_args()
    grid = {size: getattr(args, size) for size in GRID}
    if args.table and grid != GRID:
        parser.error("--table takes the README's own shape")
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    versions = package_versions()
    print(f"An estimate for an H100, in bfloat16. No time here was measured.\n{versions}\n")
    if args.recorded:
        print(beside_the_records())
        return 0

    rows: list[Row] = []
    with memory.old_objects_frozen():
        for shape, key in itertools.product(itertools.product(*grid.values()), args.calls):
            found = rows_of(key, shape, not args.no_peers, args.errors or args.table)
            print(sections(found, COLUMNS), flush=True)
            rows += found
            results = json.dumps({"versions": versions, "rows": rows}, indent=1)
            (args.out / "roofline.json").write_text(results)
    if args.table:
        update_the_manual(rows)
    return any(map(is_our_failure, rows))


if __name__ == "__main__":
    sys.exit(main())
