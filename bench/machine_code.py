"""Estimates from the machine code whether instructions or bytes bound each kernel. It needs no GPU.

    python bench/machine_code.py
    python bench/machine_code.py --only "plain, one rank" entropy --widths 2004 4000

Triton is given a stand-in driver, so the real launchers run on tensors without data, and each
launch compiles where it would have run.
"""

import re
import struct
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

from checkout import parser_for

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

import execution
from shardloss.triton_kernels import launch
from shardloss.triton_kernels.arguments import Rows
from shardloss.triton_kernels.tuning import TUNINGS
from workloads import SETUPS, KernelRun, Setup

# An H100 SXM: 132 multiprocessors at 1.98 GHz, and 0.9 of its nominal 3.35 TB/s.
_CLOCKS_PER_BYTE = 132 * 1.98e9 / (0.9 * 3.35e12)
# A multiprocessor's units: their results per clock, and their instructions.
_UNITS = {
    "issue": (128, r".*"),
    "logic": (64, r"[FI]SETP|F?SEL|.*MNMX|P?LOP3|PRMT|SHF|LEA|IADD3|IABS|F2FP|I2FP"),
    "special": (16, r"MUFU|I2F|F2I|F2F|FRND"),
}
_FIRST_ARGUMENT = 0x210  # in the constant bank


def bound(counts: Counter[str], size: float) -> tuple[float, str]:
    """Returns the busiest unit's time over the time for `size` bytes, and that unit's name."""
    return max(
        (
            sum(counts[n] for n in counts if re.fullmatch(names, n))
            / rate
            / (size * _CLOCKS_PER_BYTE),
            unit,
        )
        for unit, (rate, names) in _UNITS.items()
    )


def cuobjdump(cubin: bytes, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@cache
def sass(compiled: Any) -> list[tuple[str, str]]:
    return re.findall(r"/\*0*([0-9a-f]+)\*/\s+(.*?);", cuobjdump(compiled.asm["cubin"], "-sass"))


@cache
def _decoded(compiled: Any) -> list[execution.Instruction]:
    return [execution.decode(text) for _, text in sass(compiled)]


def count_programs(
    compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], index: int, target: int
) -> Counter[str]:
    """Returns the instructions of all threads of the programs `[index, :]` of a launch."""
    types = re.findall(r"\.param \.(\w+) .*_kernel_param_", compiled.asm["ptx"])
    layout = [{"64": "q", "32": "f" if kind == "f32" else "i"}[kind[1:]] for kind in types]
    values = [x.data_ptr() if hasattr(x, "data_ptr") else x for x in tree_leaves(arguments)]
    bank = struct.pack("3i3i", 0, 0, 0, *grid).ljust(_FIRST_ARGUMENT, b"\0")
    bank += struct.pack("".join(layout[: len(values)]), *values)
    given = {f"c[0x0][{4 * i:#x}]": word for i, word in enumerate(memoryview(bank).cast("I"))}
    given |= {"SR_TID.X": 0, "SR_LANEID": 0, "SR_CTAID.X": index}
    counts = Counter[str]()
    for span in range(grid[1]):
        counts += execution.executed(_decoded(compiled), given | {"SR_CTAID.Y": span}, target)
    threads = 32 * compiled.metadata.num_warps  # a program's warps all take one path
    return Counter({name: count * threads for name, count in counts.items()})


SM_90 = GPUTarget("cuda", 90, 32)
KERNELS = sorted({entry.partition(",")[0] for entry in TUNINGS})
WIDTHS = (500, 1000, 2000, 2153, 4000, 8001, 16032, 50257, 128256, 262144)
TOKENS = 8192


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


def _ratio(call: Launch, width: int) -> tuple[float, str]:
    """Return the worse of an unaligned and an aligned row, both with their target on this rank."""
    compiled = call.compiled()
    logits = call.launcher.variant.tile.rows * width
    tensors = [rows.pointer for rows in call.arguments if isinstance(rows, Rows)]
    size = logits * sum(tensor.element_size() for tensor in tensors)
    rows = [count_programs(compiled, call.grid, call.arguments, i, 70) for i in (1, 64)]
    if min(counts["MUFU"] for counts in rows) < logits:
        raise RuntimeError(f"the count of {compiled.name} missed some of its exponentials")
    return max(bound(counts, size) for counts in rows)


def count(
    setup: Setup, widths: list[int], kernels: list[str]
) -> dict[str, list[tuple[float, str]]]:
    """Return each kernel's ratio and busiest unit at each width."""
    ratios = defaultdict(list)
    with compiling_for(SM_90) as launches:
        for width in widths:
            launches.clear()
            run = KernelRun(setup._replace(width=width, rows=TOKENS))
            run.launch(run.make_kernels())
            for call in launches:
                if (kernel := call.launcher.kernel.__name__.removesuffix("_kernel")) in kernels:
                    ratios[kernel].append(_ratio(call, width))
    return ratios


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SETUPS, default=["plain", "JSD", "invariant"])
    add("--widths", nargs="+", type=int, default=WIDTHS, help="of a shard")
    add("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    args = parser.parse_args()
    if launch.INTERPRETED:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    print(f"Triton {triton.__version__}, {TOKENS} tokens. An ESTIMATE for an H100, by shard width:")
    print("instructions' time over bytes' time, on the busiest unit (issue, logic or special).")
    print(" " * 47 + "".join(f"{width:8}" for width in args.widths))
    for name in args.only:
        for kernel, ratios in count(SETUPS[name], args.widths, args.kernels).items():
            cells = "".join(f"{ratio:7.2f}{unit[0]}" for ratio, unit in ratios)
            print(f"{name:32}{kernel:16}{cells}", flush=True)


if __name__ == "__main__":
    main()
