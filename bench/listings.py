"""Reading a compiled kernel's listings, and estimating from them what bounds it."""

import re
import struct
import subprocess
import tempfile
from collections import Counter
from functools import cache
from typing import Any

import triton
from torch.utils._pytree import tree_leaves

import execution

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
