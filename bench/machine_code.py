"""Compiles the Triton kernels for a GPU that need not be there, and reads the machine code.

    python bench/machine_code.py            # registers and instructions per element, for sm_90
    python bench/machine_code.py --all      # every variant that the launchers can ask for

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

import checkout  # noqa: F401
import torch
import triton
from triton.backends.compiler import GPUTarget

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
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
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
    "entropy": Variant(Options(TOKEN_STATS, entropy=True)),
    "entropy and argmax": Variant(Options(TOKEN_STATS, entropy=True, argmax=True)),
}


def all_variants() -> Iterator[Variant]:
    """Each combination of compile-time switches, tile, dtype and optional input."""
    caps, flags = (0.0, 30.0, 1000.0), (False, True)
    for dtype, width, stride, cap in itertools.product(DTYPES, WIDTHS, (1, 2), caps):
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


def _main_loop(sass: str, tile: launch.Tile) -> list[str]:
    """The loop over unmasked steps. Rows that share a program have none: all counts."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    if tile.rows > 1:
        return [text for _, text in code]
    loops = []
    for end, text in code:
        if (jump := re.search(r"BRA\b.*0x([0-9a-f]+)", text)) and int(jump[1], 16) < end:
            loops.append([text for at, text in code if int(jump[1], 16) <= at <= end])
    # A masked twin may follow the main loop, which is the first to hold a whole step.
    per_step = tile.columns // tile.lanes
    return next(loop for loop in loops if sum("MUFU.EX2" in text for text in loop) >= per_step)


def inspect(compiled: Any, tile: launch.Tile | None) -> dict[str, Any]:
    listing = _cuobjdump(compiled.asm["cubin"], "-res-usage", "-sass")
    usage = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing))
    facts: dict[str, Any] = {
        "kernel": compiled.name.removesuffix("_kernel"),
        "registers": int(usage["REG"]),
        "spill_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "asserts": "__assertfail" in compiled.asm["ptx"],
    }
    if tile is None:
        return facts
    loop = _main_loop(listing, tile)

    def count(pattern: str) -> int:
        return sum(bool(re.search(pattern, text)) for text in loop)

    return facts | {
        "tile": tile._asdict(),
        "instructions": len(loop),
        "exponentials": count(r"MUFU\.EX2"),
        "wide_loads": count(r"\bLDG\S*\.128"),
        "narrow_loads": count(r"\bLDG") - count(r"\bLDG\S*\.128"),
        "wide_stores": count(r"\bSTG\S*\.128"),
        "narrow_stores": count(r"\bSTG") - count(r"\bSTG\S*\.128"),
        "exchanges": count(r"\b(BAR|SHFL|LDS|STS)"),
    }


def report(variants: dict[str, Variant], target: str) -> list[dict[str, Any]]:
    rows, seen = [], {}
    with compiling_for(TARGETS[target]) as launches:
        for name, variant in variants.items():
            launches.clear()
            run_launchers(variant)
            for compiled, tile in launches:
                if compiled.hash not in seen:
                    cuda = "cubin" in compiled.asm
                    seen[compiled.hash] = (
                        inspect(compiled, tile) if cuda else {"kernel": compiled.name}
                    )
                facts = {"variant": name, "hash": compiled.hash, **seen[compiled.hash]}
                if "tile" in facts and tile is not None and tile.rows == 1:
                    per_step = tile.columns // tile.lanes
                    per_element = 2 if variant.options.softcap else 1
                    steps = max(1, facts["exponentials"] // (per_step * per_element))
                    facts["per_element"] = facts["instructions"] / (steps * per_step)
                rows.append(facts)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--all", action="store_true", help="every variant, not the main ones")
    parser.add_argument("--json", type=Path, help="also write the facts to this file")
    args = parser.parse_args()
    if launch.INTERPRETED:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    rows = report({str(each): each for each in all_variants()} if args.all else MAIN, args.target)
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
