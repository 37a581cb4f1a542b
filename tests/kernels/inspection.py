"""Compiles kernels for a GPU that need not be there, and prints the facts of each as JSON.

PYTHONPATH=bench python tests/kernels/inspection.py --only plain    # registers, bytes in flight
PYTHONPATH=bench python tests/kernels/inspection.py --all bfloat16  # of every variant
"""

import argparse
import itertools
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from machine_code import SM_90, compiling_for, cuobjdump, sass
from shardloss import triton_kernels
from shardloss._buffer.fields import ENTRY, NOTES, OF_LOSSES, SECTIONS
from shardloss._buffer.options import Options, make_options
from shardloss._buffer.tensors import (
    Reporting,
    SplitGradient,
    Support,
    Targets,
    Upstream,
)
from shardloss._checks.ledger import Ledger
from shardloss._head.products import Sum
from workloads import SETUPS, KernelRun, Setup

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": SM_90,
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = ("bfloat16", "float16", "float32")
WIDTHS = (24, 200, 1000, 2004, 6400, 16032, 131072)  # between them, every tile, contiguous or not
MOST_WARPS = 64
HARD = {"temperature": 2.0, "hard_weight": 0.5}
CAPS = {"softcap": 30.0, "teacher_softcap": 30.0}
HEAD = Setup(Options())  # stands for the kernels that only a head has
MAIN = SETUPS | {
    "all, with class weights": SETUPS["all loss options"]._replace(weighted=True),
    "soft cap, float32": SETUPS["soft cap"]._replace(dtype=torch.float32),
    "float32, narrowed": Setup(Options(), torch.float32, narrowed=True),
    "narrow rows": Setup(Options(), width=100),
    "narrow rows, entropy": SETUPS["entropy"]._replace(width=100),
    "strided classes": Setup(Options(), stride=2),
    "support": Setup(
        make_options(kind="token_stats", has_support=True, entropy=True, argmax=True, softcap=30.0)
    ),
    "ids over a support": Setup(make_options(kind="token_stats", has_support=True, ids=20)),
    "several ids": Setup(make_options(kind="token_stats", ids=128)),
    "KL and cross-entropy": Setup(make_options(kind="distillation", beta=0.0, **HARD)),
    "head": HEAD,
    "FP8": Setup(make_options(fp8_backward=True)),
    "FP8, all options": Setup(
        make_options(fp8_backward=True, label_smoothing=0.1, softcap=30.0), weighted=True
    ),
}


def _run_over_a_support(kernels: Any, logits: torch.Tensor, tokens: Targets) -> None:
    support = Support(torch.empty(8, dtype=torch.int64), torch.empty(3, dtype=torch.int64))
    count = kernels.plan.options.ids
    ids = torch.empty(2, count, dtype=torch.int64) if count else None
    pattern, head = kernels.pattern_of(support, tokens, ids), logits.new_empty(2, 4096)
    values = kernels.gather_values(pattern, logits)
    buffer = kernels.support_statistics(pattern, values, support, tokens)
    outputs = kernels.merge(buffer, tokens, Reporting())
    kernels.check_support(buffer, tokens, Reporting())
    kernels.support_gradient(pattern, values, tokens, outputs.saved, Upstream(*outputs.results[:3]))
    if ids is not None:
        kernels.gather_sparse_ids(pattern, values, ids, tokens, buffer)
        grad, rest = torch.empty(ids.shape), Upstream(*outputs.results[:3])
        kernels.scatter_sparse_ids(pattern, values, ids, tokens, outputs.saved, grad, rest)
    kernels.scatter_values(pattern, values, logits)
    kernels.project_values(pattern, head, head, None)
    kernels.multiply_sparse(head, pattern, values.new_empty(1024), head, head.dtype, True)


def _run_for_a_head(kernels: Any, logits: torch.Tensor, tokens: Targets) -> None:
    message = torch.empty(1)
    kernels.write_head_checks(message, kernels.plan.entry[ENTRY.facts :], [logits], tokens.target)
    kernels.compare_inputs(message)
    kernels.note_upstream(tokens, torch.empty(len(logits), 6), Upstream(message), OF_LOSSES)
    Sum(logits.new_empty(len(logits), 64), wide=True).finish(kernels, message)


def _run_in_fp8(kernels: Any, logits: torch.Tensor, tokens: Targets) -> None:
    floats = torch.empty(len(logits))
    tail = torch.empty(128, 128, dtype=torch.float8_e5m2)
    out = SplitGradient(floats.int(), floats, floats, floats, tail, tail, 0)
    kernels.split_gradient(logits, out, tokens, floats, Upstream(floats))
    kernels.cast_transposed(tail.view(torch.float8_e4m3fn), logits, floats, floats)


def run_launchers(setup: Setup) -> None:
    """Launch every kernel of the variant."""
    run = KernelRun(setup)
    options, logits, tokens = setup.options, run.logits, run.call.targets
    kernels = run.make_kernels()
    kernels.ledger = Ledger(torch.empty(SECTIONS, NOTES.size))
    kernels.prints = kernels.is_nvidia  # as for tensors on a GPU
    if setup is HEAD:
        return _run_for_a_head(kernels, logits, tokens)
    if options.fp8_backward:
        return _run_in_fp8(kernels, logits, tokens)
    if options.has_support:
        return _run_over_a_support(kernels, logits, tokens)
    if options.ids:
        ids = torch.empty(len(logits), options.ids, dtype=torch.int64)
        triton_kernels.Kernels.first_ids(ids, -100)
        run.call = run.call._replace(ids=ids)
        run.upstream = run.upstream._replace(value=torch.empty(ids.shape))
    run.launch(kernels)


def all_variants(dtype: torch.dtype) -> Iterator[Setup]:
    """Each combination of compile-time switches and tile."""
    caps, flags = (None, 30.0, 1000.0), (False, True)
    for width, stride, cap in itertools.product(WIDTHS, (1, 2), caps):
        for smoothing, weighted, odd in itertools.product((0.0, 0.1), flags, flags):
            options = make_options(label_smoothing=smoothing, softcap=cap)
            yield Setup(options, dtype, width - odd, stride, weighted)
        for entropy, argmax, invariant in itertools.product(flags, flags, flags):
            extras = {"entropy": entropy, "argmax": argmax, "invariant": invariant}
            options = make_options(kind="token_stats", softcap=cap, **extras)
            yield Setup(options, dtype, width, stride)
    for width, k in itertools.product(WIDTHS, (8, 200)):
        # The blocks of maxima are read in vectors only from rows that start on a vector.
        options = make_options(kind="top_k", k=min(k, width), softcap=30.0)
        yield Setup(options, dtype, width // 8 * 8)
    heavy = {"kind": "token_stats", "entropy": True, "softcap": 30.0}
    for invariant in flags:
        yield Setup(make_options(has_support=True, invariant=invariant, **heavy), dtype)
    for ids in (8, 64, 128):
        yield Setup(make_options(ids=ids, **heavy), dtype)
    for width, cap in itertools.product(WIDTHS, caps if dtype == torch.float32 else ()):
        for kind in (
            {"label_smoothing": 0.1},
            {"kind": "token_stats", "entropy": True},
            {"kind": "distillation", **HARD},
        ):
            yield Setup(make_options(softcap=cap, **kind), dtype, width, narrowed=True)
    # With a teacher: each divergence on each tile, at its heaviest.
    divergences = [{"beta": beta} for beta in (0.0, 0.5, 1.0)]
    divergences += [{"divergence": name} for name in ("tv", "acceptance")]
    for width, picked in itertools.product(WIDTHS, divergences):
        yield Setup(make_options(kind="distillation", **picked, **CAPS, **HARD), dtype, width)


def _main_loop(code: list[tuple[str, str]], exp: str, per_step: int) -> list[str]:
    """From (place, instruction) pairs, the first loop that holds a whole step."""
    texts = [text for _, text in code]
    places = {place: index for index, (place, _) in enumerate(code)}
    for end, text in enumerate(texts):
        jump = re.search(r"\bbra\b.*?(?:0x0*|\$)(\w+)", text, re.IGNORECASE)
        loop = texts[places.get(jump[1], end) : end + 1] if jump else []
        if sum(exp in each for each in loop) >= per_step:
            return loop
    raise ValueError("the kernel has no main loop")


def bytes_awaited(loop: list[str]) -> int:
    """The most that a thread has asked for when it first needs some of it."""
    pending: list[tuple[set[str], int]] = []
    most = 0
    for text in loop * 2:  # a load may be for the next step
        registers = re.findall(r"\bR\d+", text)
        # Loads return in order, so needing one means waiting for the earlier ones too.
        used = [i for i, (loaded, _) in enumerate(pending) if loaded & set(registers[1:])]
        pending = pending[max(used, default=-1) + 1 :]
        if load := re.search(r"\bLDG\.E\.?(?:[US]?(\d+))?", text):
            size, first = int(load[1] or 32) // 8, int(registers[0][1:])
            pending.append(({f"R{first + i}" for i in range(-(-size // 4))}, size))
            most = max(most, sum(size for _, size in pending))
    return most


def resident_warps(registers: int, warps: int) -> int:
    """Of a multiprocessor's 64. Each quarter of it has 16384 registers, given out 256 at a time."""
    by_registers = 4 * (16384 // (-(-registers // 8) * 256))
    return min(by_registers // warps, MOST_WARPS // warps, 32) * warps


def shuffled_products(ptx: str) -> int:
    """Products that go to another thread while their own may fuse them into a sum, unrounded."""
    products = re.findall(r"\bmul\.f32\s+(%\w+)", ptx)
    sent = re.findall(r"\bshfl\.sync\.bfly\.b32\s+%\w+, (%\w+)", ptx)
    return len(set(products) & set(sent))


@cache
def inspect(compiled: Any, tile: Any) -> dict[str, Any]:
    """Accesses are read from the PTX, which is much quicker than disassembling."""
    facts: dict[str, Any] = {"kernel": compiled.name.removesuffix("_kernel"), "hash": compiled.hash}
    if "cubin" not in compiled.asm:
        return facts
    listing, ptx = cuobjdump(compiled.asm["cubin"], "-res-usage"), compiled.asm["ptx"]
    usage = {key: int(n) for key, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    # A print keeps its arguments on the stack.
    printed = sum(map(int, re.findall(r"\.local .*__local_depot\d+\[(\d+)\]", ptx)))
    facts |= {
        "registers": usage["REG"],
        "resident_warps": resident_warps(usage["REG"], compiled.metadata.num_warps),
        "spill_bytes": max(usage["STACK"] + usage["LOCAL"] - printed, 0),
        "asserts": "__assertfail" in ptx,
        "shuffled_products": shuffled_products(ptx),
    }
    # Rows that share a program have no loop, so all their code counts.
    if tile is not None and tile.rows == 1:
        per_step = tile.columns // tile.lanes
        code = re.findall(r"^(?:\$(\w+):)?(.*)$", ptx, re.MULTILINE)
        ptx = "\n".join(_main_loop(code, "ex2.approx", per_step))
        loop = _main_loop(sass(compiled), "MUFU.EX2", per_step)
        facts["in_flight"] = facts["resident_warps"] * 32 * bytes_awaited(loop)
        facts["spills_in_loop"] = sum(bool(re.search(r"\b(LDL|STL)\b", text)) for text in loop)
    patterns = {
        "wide_loads": r"ld\.global\S*\.v4\.b32",
        "narrow_loads": r"ld\.global(?!\S*\.v4\.b32)",
        "wide_stores": r"st\.global\S*\.v4\.b32",
        "narrow_stores": r"st\.global(?!\S*\.v4\.b32)",
        "exchanges": r"\b(bar|shfl|redux)\.|\.shared",
    }
    counts = {name: len(re.findall(pattern, ptx)) for name, pattern in patterns.items()}
    return facts | counts | ({} if tile is None else {"tile": tile._asdict()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--only", nargs="+", choices=MAIN, default=list(MAIN))
    parser.add_argument("--all", choices=DTYPES, help="every variant for this dtype")
    args = parser.parse_args()
    setups = {name: MAIN[name] for name in args.only}
    if args.all:
        setups = {str(setup): setup for setup in all_variants(getattr(torch, args.all))}
    with compiling_for(TARGETS[args.target]) as launches:
        for name, setup in setups.items():
            launches.clear()
            run_launchers(setup)
            for call in launches:
                tile = getattr(call.launcher.variant, "tile", None)
                print(json.dumps({"variant": name, **inspect(call.compiled(), tile)}))


if __name__ == "__main__":
    main()
