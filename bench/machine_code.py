"""Compiles the Triton kernels for a GPU that need not be there, and reads the machine code.

    python bench/machine_code.py                   # registers and instructions per element
    python bench/machine_code.py --all bfloat16    # every variant that the launchers can ask for

Triton is given a stand-in driver, so the real launchers and Triton's own specialisation run on
CPU tensors, and each launch compiles where it would have run.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import checkout  # noqa: F401
from shardloss import triton_kernels
from shardloss._options import TOKEN_STATS, Options
from shardloss._plan import Tokens, Upstream, make_plan, parts_for
from shardloss.triton_kernels import gradient_kernel, launch, merge_kernel, statistics_kernel

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
DTYPES = ("bfloat16", "float16", "float32")
WIDTHS = (24, 200, 1000, 16032, 131072)  # between them, every tile, contiguous or not


class Variant(NamedTuple):
    options: Options
    dtype: torch.dtype = torch.bfloat16
    width: int = 131072
    stride: int = 1
    weighted: bool = False
    per_token_temperature: bool = False
    rows: int = 2


_EVERYTHING = Options("mean", label_smoothing=0.1, z_loss=1e-4, logit_scale=0.5, softcap=30.0)
MAIN = {
    "plain": Variant(Options("mean")),
    "plain, odd width": Variant(Options("mean"), width=50257),
    "plain, 16032 classes": Variant(Options("mean"), width=16032),
    "plain, float16": Variant(Options("mean"), torch.float16),
    "plain, float32": Variant(Options("mean"), torch.float32),
    "smoothing": Variant(Options("mean", label_smoothing=0.1)),
    "soft cap": Variant(Options("mean", softcap=30.0)),
    "all loss options": Variant(_EVERYTHING),
    "all, with class weights": Variant(_EVERYTHING, weighted=True),
    "soft cap, float32": Variant(Options("mean", softcap=30.0), torch.float32),
    "narrow rows": Variant(Options("mean"), width=100),
    "strided classes": Variant(Options("mean"), stride=2),
    "entropy": Variant(Options(TOKEN_STATS, entropy=True)),
    "entropy and argmax": Variant(Options(TOKEN_STATS, entropy=True, argmax=True)),
}


def all_variants(dtype: torch.dtype) -> Iterator[Variant]:
    """Each combination of compile-time switches, tile and optional input."""
    caps, flags = (0.0, 30.0, 1000.0), (False, True)
    for width, stride, cap in itertools.product(WIDTHS, (1, 2), caps):
        for output, smoothing, z_loss, weighted, odd in itertools.product(
            ("mean", "sum", "none"), (0.0, 0.1), (0.0, 1e-4), flags, flags
        ):
            options = Options(output, label_smoothing=smoothing, z_loss=z_loss, softcap=cap)
            yield Variant(options, dtype, width - odd, stride, weighted)
        for entropy, argmax, temperature in itertools.product(flags, flags, flags):
            options = Options(TOKEN_STATS, entropy=entropy, argmax=argmax, softcap=cap)
            yield Variant(options, dtype, width, stride, False, temperature)


class Launch(NamedTuple):
    compiled: Any
    tile: launch.Tile | None


@contextmanager
def compiling_for(target: GPUTarget) -> Iterator[list[Launch]]:
    launches: list[Launch] = []

    def compile_only(kernel: Any, grid: Any, like: Any, *args: Any, **options: Any) -> None:
        tile = next((arg for arg in args if isinstance(arg, launch.Tile)), None)
        launches.append(Launch(kernel.warmup(*args, grid=grid, **options), tile))

    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = str(target)  # Triton keeps a cache per device
    triton.runtime.driver.set_active(driver)
    launch.row_switches.cache_clear()
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(launch, "_takes_ptx", lambda: target.backend == "cuda")
        )
        for module in (statistics_kernel, merge_kernel, gradient_kernel):
            stack.enter_context(mock.patch.object(module, "launch", compile_only))
        yield launches


def run_launchers(variant: Variant) -> None:
    options, dtype, width, stride, weighted, temperature, rows = variant
    logits = torch.empty(1, rows, width * stride, dtype=dtype)[..., ::stride]
    tokens = Tokens(
        torch.empty(rows, dtype=torch.int64),
        torch.empty(width) if weighted else None,
        torch.empty(rows) if temperature else None,
    )
    plan = make_plan(options, width, parts_for(rows), rank=0, world=8)
    merged = triton_kernels.merge(triton_kernels.statistics(logits, tokens, plan), tokens, plan)
    upstream = Upstream(*merged[:3], merged.totals if options.output == "mean" else None)
    triton_kernels.gradient(logits, logits, tokens, plan, merged.saved, upstream)


def _cuobjdump(cubin: bytes, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _main_loop(code: list[tuple[str, str]], exp: str, tile: launch.Tile) -> list[str]:
    """From (place, instruction) pairs, the first loop that holds a whole step.

    A masked twin may follow it. Rows that share a program have no loop, so all their code counts.
    """
    texts = [text for _, text in code]
    if tile.rows > 1:
        return texts
    places = {place: index for index, (place, _) in enumerate(code)}
    for end, text in enumerate(texts):
        jump = re.search(r"\bbra\b.*?(?:0x0*|\$)(\w+)", text, re.IGNORECASE)
        loop = texts[places.get(jump[1], end) : end + 1] if jump else []
        if sum(exp in each for each in loop) >= tile.columns // tile.lanes:
            return loop
    raise ValueError("the kernel has no main loop")


def instructions_per_element(compiled: Any, tile: launch.Tile, exps_per_element: int) -> float:
    sass = _cuobjdump(compiled.asm["cubin"], "-sass")
    loop = _main_loop(re.findall(r"/\*0*([0-9a-f]+)\*/\s+(.*?);", sass), "MUFU.EX2", tile)
    per_step = tile.columns // tile.lanes
    unrolled = sum("MUFU.EX2" in text for text in loop) // (per_step * exps_per_element)
    return len(loop) / (unrolled * per_step)


def inspect(compiled: Any, tile: launch.Tile | None) -> dict[str, Any]:
    """Accesses are read from the PTX, which is much quicker than disassembling."""
    facts: dict[str, Any] = {"kernel": compiled.name.removesuffix("_kernel"), "hash": compiled.hash}
    if "cubin" not in compiled.asm:
        return facts
    listing, ptx = _cuobjdump(compiled.asm["cubin"], "-res-usage"), compiled.asm["ptx"]
    usage = {key: int(n) for key, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    facts |= {"registers": usage["REG"], "spill_bytes": usage["STACK"] + usage["LOCAL"]}
    facts |= {"asserts": "__assertfail" in ptx}
    if tile is None:
        return facts
    loop = _main_loop(re.findall(r"^(?:\$(\w+):)?(.*)$", ptx, re.MULTILINE), "ex2.approx", tile)
    patterns = {
        "wide_loads": r"ld\.global\S*\.v4\.b32",
        "narrow_loads": r"ld\.global(?!\S*\.v4\.b32)",
        "wide_stores": r"st\.global\S*\.v4\.b32",
        "narrow_stores": r"st\.global(?!\S*\.v4\.b32)",
        "exchanges": r"\b(bar|shfl|redux)\.|\.shared",
    }
    counts = {name: len(re.findall(pattern, "\n".join(loop))) for name, pattern in patterns.items()}
    return facts | counts | {"tile": tile._asdict()}


def report(variants: dict[str, Variant], target: str, count: bool = True) -> list[dict[str, Any]]:
    """With `count`, a row per variant and kernel. Without, a row per distinct kernel."""
    rows, seen = [], set()
    with compiling_for(TARGETS[target]) as launches:
        for name, variant in variants.items():
            launches.clear()
            run_launchers(variant)
            for compiled, tile in launches:
                if count or compiled.hash not in seen:
                    seen.add(compiled.hash)
                    rows.append({"variant": name, **inspect(compiled, tile)})
                if count and target == "sm_90" and tile is not None and tile.rows == 1:
                    exps = 2 if variant.options.softcap else 1
                    rows[-1]["per_element"] = instructions_per_element(compiled, tile, exps)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--all", choices=DTYPES, help="every variant for this dtype")
    parser.add_argument("--only", nargs="+", choices=MAIN, help="some of the main variants")
    parser.add_argument("--json", type=Path, help="also write the facts to this file")
    args = parser.parse_args()
    if launch.INTERPRETED:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    variants = {name: MAIN[name] for name in args.only or MAIN}
    if args.all:
        variants = {str(each): each for each in all_variants(getattr(torch, args.all))}
    rows = report(variants, args.target, count=not args.all)
    if args.json:
        args.json.write_text(json.dumps(rows))
    print(f"Triton {triton.__version__}, {args.target}: {len({r['hash'] for r in rows})} kernels")
    for row in [] if args.all else rows:
        if "per_element" in row:
            print(
                f"{row['variant']:26}{row['kernel']:12}{row['registers']:4} registers"
                f"{row['per_element']:6.1f} instructions per element"
            )


if __name__ == "__main__":
    main()
