"""Estimates from the machine code whether instructions or bytes bound each kernel. It needs no GPU.

    python bench/machine_code.py
    python bench/machine_code.py --only "plain, one rank" entropy --widths 2004 4000

Triton is given a stand-in driver, so the real launchers run on tensors without data, and each
launch compiles where it would have run.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import checkout  # noqa: F401

import torch
import triton
from triton.backends.compiler import GPUTarget

import listings
from shardloss import triton_kernels
from shardloss._buffer.fields import ENTRY, NOTES, OF_LOSSES, SECTIONS
from shardloss._buffer.options import Options, make_options
from shardloss._buffer.plan import make_plan, parts_for
from shardloss._buffer.tensors import AT_ONCE, SparseRows, Support, Targets, Upstream
from shardloss._checks.ledger import Ledger
from shardloss._head.products import Sum
from shardloss.triton_kernels import launch
from shardloss.triton_kernels.arguments import Rows
from shardloss.triton_kernels.tuning import TUNINGS

SM_90 = GPUTarget("cuda", 90, 32)
KERNELS = sorted({entry.partition(",")[0] for entry in TUNINGS})
WIDTHS = (500, 1000, 2000, 2153, 4000, 8001, 16032, 50257, 128256, 262144)
TOKENS = 8192


class Variant(NamedTuple):
    options: Options
    dtype: torch.dtype = torch.bfloat16
    width: int = 131072
    stride: int = 1
    weighted: bool = False
    head: bool = False
    rows: int = 2
    narrowed: bool = False  # float32 logits get a bfloat16 gradient, as in a head
    world: int = 8


_EVERYTHING = make_options(label_smoothing=0.1, z_loss=1e-4, logit_scale=0.5, softcap=30.0)
HARD: dict[str, Any] = {"temperature": 2.0, "hard_weight": 0.5, "cross_entropy": True}
CAPS: dict[str, Any] = {"softcap": 30.0, "teacher_softcap": 30.0}
MAIN = {
    "plain": Variant(Options()),
    "plain, one rank": Variant(Options(), world=1),
    "plain, float16": Variant(Options(), torch.float16),
    "plain, float32": Variant(Options(), torch.float32),
    "smoothing": Variant(make_options(label_smoothing=0.1)),
    "soft cap": Variant(make_options(softcap=30.0)),
    "all loss options": Variant(_EVERYTHING),
    "all, with class weights": Variant(_EVERYTHING, weighted=True),
    "soft cap, float32": Variant(make_options(softcap=30.0), torch.float32),
    "float32, narrowed": Variant(Options(), torch.float32, narrowed=True),
    "narrow rows": Variant(Options(), width=100),
    "narrow rows, entropy": Variant(make_options(kind="token_stats", entropy=True), width=100),
    "strided classes": Variant(Options(), stride=2),
    "entropy": Variant(make_options(kind="token_stats", entropy=True)),
    "entropy and argmax": Variant(make_options(kind="token_stats", entropy=True, argmax=True)),
    "invariant": Variant(make_options(kind="token_stats", invariant=True)),
    "invariant, entropy": Variant(make_options(kind="token_stats", invariant=True, entropy=True)),
    "support": Variant(
        make_options(kind="token_stats", has_support=True, entropy=True, argmax=True, softcap=30.0)
    ),
    "ids over a support": Variant(make_options(kind="token_stats", has_support=True, ids=20)),
    "several ids": Variant(make_options(kind="token_stats", ids=128)),
    "top-k": Variant(make_options(kind="top_k", k=64)),
    "head": Variant(Options(), head=True),
    "forward KL": Variant(make_options(kind="distillation", beta=0.0)),
    "reverse KL": Variant(make_options(kind="distillation", beta=1.0)),
    "TV": Variant(make_options(kind="distillation", divergence="tv")),
    "JSD": Variant(make_options(kind="distillation", beta=0.5)),
    "KL and cross-entropy": Variant(make_options(kind="distillation", beta=0.0, **HARD)),
    "KL with both soft caps": Variant(make_options(kind="distillation", beta=0.0, **CAPS)),
    "JSD with both soft caps": Variant(make_options(kind="distillation", beta=0.5, **CAPS)),
}


class Launch(NamedTuple):
    launcher: launch.Launcher
    grid: launch.Grid
    arguments: tuple[Any, ...]

    def compiled(self) -> Any:
        return self.launcher.compiled_for(self.arguments)


@contextmanager
def compiling_for(target: GPUTarget) -> Iterator[list[Launch]]:
    launches: list[Launch] = []

    def record(launcher: launch.Launcher, grid: launch.Grid, *arguments: Any) -> None:
        launches.append(Launch(launcher, grid, arguments))

    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = str(target)  # Triton keeps a cache per device
    triton.runtime.driver.set_active(driver)
    launch.launcher.cache_clear()
    with mock.patch.object(launch.Launcher, "_compile", record), torch.device("meta"):
        yield launches


def _run_over_a_support(kernels: Any, logits: torch.Tensor, tokens: Targets) -> None:
    support = Support(torch.empty(8, dtype=torch.int64), torch.empty(3, dtype=torch.int64))
    count = kernels.plan.options.ids
    ids = torch.empty(2, count, dtype=torch.int64) if count else None
    pattern, head = kernels.pattern_of(support, tokens, ids), logits.new_empty(2, 4096)
    values = kernels.gather_values(pattern, logits)
    buffer = kernels.support_statistics(pattern, values, support, tokens)
    outputs = kernels.merge(buffer, tokens, AT_ONCE)
    kernels.check_support(buffer, tokens, AT_ONCE)
    kernels.support_gradient(pattern, values, tokens, outputs.saved, Upstream(*outputs.results[:3]))
    if ids is not None:
        kernels.gather_sparse_ids(pattern, values, ids, tokens, buffer)
        grad, rest = torch.empty(ids.shape), Upstream(*outputs.results[:3])
        kernels.scatter_sparse_ids(pattern, values, ids, tokens, outputs.saved, grad, rest)
    kernels.scatter_values(pattern, values, logits)
    kernels.project_values(pattern, head, head, None)
    matrix = SparseRows(pattern.starts, pattern.columns, values.new_empty(1024))
    kernels.multiply_sparse(head, matrix, head, head.dtype, True)


def run_launchers(variant: Variant) -> None:
    options, dtype, width, stride, weighted, head, rows, narrowed, world = variant
    logits = torch.empty(rows, width * stride, dtype=dtype)[:, ::stride]
    out = logits.bfloat16() if narrowed else logits
    tokens = Targets(torch.empty(rows, dtype=torch.int64), torch.empty(width) if weighted else None)
    plan = make_plan(options, width, parts_for(rows), rank=0, world=world)
    kernels = triton_kernels.Kernels(plan, dtype, logits.device)
    kernels.ledger = Ledger(torch.empty(SECTIONS, NOTES.size))
    kernels.prints = kernels.is_nvidia  # as for tensors on a GPU
    if head:
        message, sums = torch.empty(1), torch.empty(rows, 64, dtype=dtype)
        kernels.write_head_checks(message, plan.entry[ENTRY.facts :], [logits], tokens.target)
        kernels.compare_inputs(message)
        kernels.note_upstream(tokens, torch.empty(rows, 6), Upstream(message), OF_LOSSES)
        Sum(sums, wide=True).finish(kernels, message)
        return
    if options.has_support:
        return _run_over_a_support(kernels, logits, tokens)
    if options.kind == "distillation":
        buffer = kernels.pair_statistics(logits, logits, tokens)
        hard = kernels.merge(buffer, tokens, AT_ONCE)
        pair = kernels.pair_merge(buffer, tokens, hard, None, "none")
        if plan.reads_twice:
            kernels.pair_sums(logits, logits, tokens, pair.saved)
        upstream = Upstream(pair.results.value)
        kernels.pair_gradient(logits, logits, out, tokens, pair.saved, upstream)
        return
    buffer = kernels.statistics(logits, tokens)
    outputs = kernels.merge(buffer, tokens, AT_ONCE)
    if options.k:
        kernels.merge_top(kernels.select(logits, tokens, buffer), tokens, outputs.saved)
        return
    upstream = Upstream(*outputs.results[:3])
    kernels.gradient(logits, out, tokens, outputs.saved, upstream)
    if options.ids:
        triton_kernels.first_ids(ids := torch.empty(rows, options.ids, dtype=torch.int64), -100)
        kernels.gather_ids(logits, ids, tokens, buffer)
        logprobs, saved = kernels.merge_ids(buffer, ids, tokens, outputs, AT_ONCE)
        kernels.split_upstream(ids, tokens, saved, Upstream(logprobs))
        kernels.scatter_ids(out, ids, tokens, saved, logprobs, upstream)


def _ratio(call: Launch, width: int) -> tuple[float, str]:
    """Takes the worse of an unaligned and an aligned row, both with their target on this rank."""
    compiled, tile = call.compiled(), call.launcher.variant.tile
    logits = tile.rows * width
    tensors = [rows.pointer for rows in call.arguments if isinstance(rows, Rows)]
    size = logits * sum(tensor.element_size() for tensor in tensors)
    rows = [listings.count_programs(compiled, call.grid, call.arguments, i, 70) for i in (1, 64)]
    if min(counts["MUFU"] for counts in rows) < logits:
        raise RuntimeError(f"the count of {compiled.name} missed some of its exponentials")
    return max(listings.bound(counts, size) for counts in rows)


def count(
    variant: Variant, widths: list[int], kernels: list[str]
) -> dict[str, list[tuple[float, str]]]:
    """Returns each kernel's ratio and busiest unit at each width."""
    ratios = defaultdict(list)
    with compiling_for(SM_90) as launches:
        for width in widths:
            launches.clear()
            run_launchers(variant._replace(width=width, rows=TOKENS))
            for call in launches:
                if (kernel := call.launcher.kernel.__name__.removesuffix("_kernel")) in kernels:
                    ratios[kernel].append(_ratio(call, width))
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=MAIN, default=["plain", "JSD", "invariant"])
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS, help="of a shard")
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    args = parser.parse_args()
    if launch.INTERPRETED:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    print(f"Triton {triton.__version__}, {TOKENS} tokens. An ESTIMATE for an H100, by shard width:")
    print("instructions' time over bytes' time, on the busiest unit (issue, logic or special).")
    print(" " * 40 + "".join(f"{width:8}" for width in args.widths))
    for name in args.only:
        for kernel, ratios in count(MAIN[name], args.widths, args.kernels).items():
            cells = "".join(f"{ratio:7.2f}{unit[0]}" for ratio, unit in ratios)
            print(f"{name:25}{kernel:16}{cells}", flush=True)


if __name__ == "__main__":
    main()
