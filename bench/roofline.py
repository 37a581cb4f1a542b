"""Estimates forward plus backward on an H100, at real shapes, beside the peers. It needs no GPU.

    python bench/roofline.py
    python bench/roofline.py --tokens 2048 131072 --hidden 1024 8192 --ranks 1 4 8 --no-peers
    python bench/roofline.py --table       # the README's table
    python bench/roofline.py --recorded    # how good the estimate is

It starts itself under the emulator, whose dry run counts each launch at the card's roofline and
computes nothing. The times are estimates, and leave out the collectives and the host. This process
is rank 0, which has a full shard, and a fake process group stands in for the others. The
gradients' errors come from real steps of the same contenders, on a narrower head and one rank.
"""

import gc
import itertools
import json
import os
import sys
from functools import cache
from pathlib import Path

from checkout import ROOT, parser_for

if __name__ == "__main__" and "CUDARUN" not in os.environ:
    _EMULATOR = f"{ROOT}/tests/emulator/cudarun/run"
    os.environ.update(PTXRUN_SHARED_RACES="allow", PTXRUN_GLOBAL_RACES="allow")  # for the peers
    os.execv(_EMULATOR, [_EMULATOR, sys.executable, *sys.argv])

import cudarun  # type: ignore[import-not-found,unused-ignore]
import torch
import torch._inductor.config

from compared import CALLS, ESTIMATES, LLAMA, by_place, gradient_error, one_of, readme_table
from shardloss._bench import memory
from shardloss._bench.contenders import CONTENDERS
from shardloss._bench.inputs import PADDING, Case, Skipped
from shardloss._bench.run import LEAST_SIZES, trials_of
from shardloss._bench.tables import Row, sections, table
from shardloss._bench.trial import is_our_failure
from shardloss._head.schedule import Workload, make_schedule
from shardloss._self_check.machine import package_versions

BYTES_PER_MS = 2.8e9  # the emulator's rates
FLOPS_PER_MS = 650e9
SHRINKING = 128  # of the hidden size and the vocabulary, for the steps that give the errors
GRID = {"tokens": [8192], "hidden": [4096], "vocab": [128256], "ranks": [1, 8]}
USUAL_SHAPES = [(*LLAMA, 1), (*LLAMA, 8), (8192, 4096, 100352, 8), (16384, 1024, 151936, 1)]
COLUMNS = {
    "Contender": "{contender}",
    "ms": "{ms:.2f}",
    "Over the floor": "{over_floor:.2f}",
    "Launches": "{launches:d}",
    "Host syncs": "{waits:d}",
    "Peak MiB": "{peak_mib:.0f}",
    "Gradient error": "{gradient_error:.2%}",
}
SIZE_COLUMNS = {"Tokens": "{tokens:d}", "Hidden": "{hidden:d}", "Classes": "{vocab:d}"}
RECORD_COLUMNS = {
    "Contender": "{contender}",
    **SIZE_COLUMNS,
    "GPU": "{gpu}",
    "Commit": "{commit}",
    "Recorded ms": "{recorded_ms:.2f}",
    "Estimated ms": "{ms:.2f}",
    "Ratio": "{ratio:.2f}",
    "Skipped": "{skipped}",
    "Failed": "{error}",
}


def estimate(name: str, case: Case, ranks: int) -> Row:
    """Return the figures of one step, or the reason why there are none."""
    memory.wait_for_autograd("cuda")
    gc.collect()
    torch.cuda.empty_cache()  # or the peak would depend on the blocks that others left
    with one_of(ranks) as mesh, cudarun.dry():
        (trial,) = trials_of([case._replace(contenders=(name,))], mesh)
        with trial.noting_failure():
            if name.startswith("cut cross-entropy"):
                raise Skipped("the emulator cannot count the matmuls in its kernels")
            trial.first_steps()
            before = cudarun.counts()
            trial.step()
            step = cudarun.counts() - before
            trial.row.update(ms=step.nanoseconds / 1e6, launches=step.launches, waits=step.syncs)
    return trial.row


@cache
def _error(name: str, case: Case, ranks: int) -> Row:
    """With all tokens and the same ratio of the other sizes, every head cuts as many chunks."""
    width = -(-case.vocab // ranks)
    shape = Workload(case.tokens, case.tokens, case.hidden, width, ranks, on_cpu=False, itemsize=2)
    run = make_schedule(shape, width, True, True).runs[-1]
    small = case._replace(
        hidden=-(-case.hidden // SHRINKING),
        vocab=max(case.vocab // SHRINKING, PADDING + 1),
        chunk_size=run[-1].stop - run[0].start,
    )
    with torch._inductor.config.patch(inplace_buffers=False):  # they race in the emulator
        return gradient_error(name, small)


def rows_of(key: str, shape: tuple[int, ...], with_peers: bool, with_errors: bool) -> list[Row]:
    """Return the estimates of one call at a shape of tokens, hidden size, classes and ranks."""
    tokens, hidden, vocab, ranks = shape
    call = CALLS[key]
    case = call.case(*shape)
    ms_per_logit = call.matmuls * 2 * hidden / FLOPS_PER_MS + call.bytes_per_logit / BYTES_PER_MS
    floor = tokens * -(-vocab // ranks) * ms_per_logit
    title = f"{call.title}, on {ranks} rank(s): {case.name}. The floor is {floor:.2f} ms"
    rows = []
    for name in case.contenders if with_peers else [call.ours]:
        row = estimate(name, case, ranks)
        row.update(call=key, case=title, floor_ms=floor, hidden=hidden)
        if "ms" in row:
            row["over_floor"] = row["ms"] / floor
            if with_errors and CONTENDERS[name].loss:
                row |= _error(name, case._replace(contenders=()), ranks)
        rows.append(row)
    return rows


def beside_the_records() -> str:
    """Return a table of the estimates for the calls that others have timed on GPUs."""
    recorded = json.loads((ROOT / "bench/recorded.json").read_text())
    for row in recorded["records"]:
        row |= estimate(row["contender"], Case(*row["shape"]), 1)
        if "ms" in row:
            row["ratio"] = row["ms"] / row["recorded_ms"]
    return f"{recorded['credit']}\n\n{table(recorded['records'], RECORD_COLUMNS, aligned=False)}"


def save_estimates(versions: dict[str, str], rows: list[Row]) -> None:
    """Store the rows, a line each. The stored rows of other calls and contenders stay."""
    stored = json.loads(ESTIMATES.read_text())
    fields = "call", "ranks", "contender", "ms", "peak_bytes", "gradient_error"
    lines = ",\n".join(
        json.dumps({field: row[field] for field in fields if field in row})
        for row in by_place(stored["rows"] + rows).values()
    )
    named = json.dumps(stored["versions"] | versions)
    ESTIMATES.write_text(f'{{"versions": {named}, "rows": [\n{lines}\n]}}\n')


def main() -> int:
    parser = parser_for(__doc__)
    add = parser.add_argument
    for size, default in GRID.items():
        add(f"--{size}", type=int, nargs="+", metavar="N", help=f"of a grid; default: {default}")
    add("--calls", nargs="+", choices=CALLS, default=CALLS)
    add("--no-peers", action="store_true", help="shardloss alone")
    add("--errors", action="store_true", help="of the gradients; takes minutes")
    add("--table", action="store_true", help="update estimates.json, with errors")
    add("--recorded", action="store_true", help="compare with others' records")
    add("--out", type=Path, default="results", help="the folder for roofline.json")
    args = parser.parse_args()
    given = {size: values for size in GRID if (values := getattr(args, size))}
    for size, values in given.items():
        if args.table:
            parser.error("--table takes the README's own shape")
        if min(values) < (least := LEAST_SIZES.get(size, 1)):
            parser.error(f"--{size} must be at least {least}, got {min(values)}")
    os.environ["SHARDLOSS_BACKEND"] = "triton"
    versions = package_versions()
    print(f"An estimate for an H100, in bfloat16. No time here was measured.\n{versions}\n")
    if args.recorded:
        print(beside_the_records())
        return 0

    args.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    ours = []
    with memory.old_objects_frozen():
        grid = itertools.product(*(GRID | given).values())
        for shape in grid if given or args.table else USUAL_SHAPES:
            ours.append(over_floor := dict(zip(GRID, shape, strict=True)))
            for key in args.calls:
                found = rows_of(key, shape, not args.no_peers, args.errors or args.table)
                print(sections(found, COLUMNS), flush=True)
                over_floor[key] = found[0].get("over_floor", torch.nan)
                rows += found
            results = json.dumps({"versions": versions, "rows": rows}, indent=1)
            (args.out / "roofline.json").write_text(results)
    if args.table:
        save_estimates(versions, rows)
        print(f"For the README:\n\n{readme_table()}\n\nAll rows:\n\n{readme_table(is_whole=True)}")
    else:
        calls = {CALLS[key].title: f"{{{key}:.2f}}" for key in args.calls}
        print("shardloss's estimated time over the floor:\n")
        print(table(ours, {**SIZE_COLUMNS, "Ranks": "{ranks:d}", **calls}, aligned=False))
    return any(map(is_our_failure, rows))


if __name__ == "__main__":
    sys.exit(main())
