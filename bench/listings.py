"""Reading a compiled kernel's listings, and estimating from them what bounds its main loop."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

# Results per clock of one multiprocessor.
_ISSUED, _SPECIAL = 128, 16
MOST_WARPS = 64


class Card(NamedTuple):
    """SXM cards, at their highest clock."""

    name: str
    target: str
    multiprocessors: int
    gigahertz: float
    terabytes_per_second: float


CARDS = [
    Card("H100", "sm_90", 132, 1.98, 3.35),
    Card("H200", "sm_90", 132, 1.98, 4.8),
    Card("B200", "sm_100", 148, 1.965, 8.0),
]
_REACHABLE = 0.9  # of the memory's nominal bandwidth


def bound(row: dict[str, Any], card: Card) -> tuple[str, float]:
    """The slowest of three units that each run at their peak, and its time over the memory's."""
    clocks = card.multiprocessors * card.gigahertz * 1e9
    times = {
        "memory": row["bytes"] / (card.terabytes_per_second * 1e12 * _REACHABLE),
        "issue": row["instructions"] / (_ISSUED * clocks),
        "special": row["special"] / (_SPECIAL * clocks),
    }
    slowest = max(times, key=times.__getitem__)
    return slowest, times[slowest] / times["memory"]


def _cuobjdump(cubin: bytes, *flags: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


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


def _sass(compiled: Any) -> list[tuple[str, str]]:
    return re.findall(r"/\*0*([0-9a-f]+)\*/\s+(.*?);", _cuobjdump(compiled.asm["cubin"], "-sass"))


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


def main_loop_facts(compiled: Any, per_step: int, exps: int, has_loop: bool) -> dict[str, float]:
    """For a thread that takes `per_step` elements in a step, with `exps` exponentials each."""
    code = _sass(compiled)
    loop = [text for _, text in code if "NOP" not in text]
    loop = _main_loop(code, "MUFU.EX2", per_step) if has_loop else loop
    elements = sum("MUFU.EX2" in text for text in loop) // (per_step * exps) * per_step
    return {
        "instructions": len(loop) / elements,
        "special": sum("MUFU" in text for text in loop) / elements,
        "bytes_per_thread": bytes_awaited(loop),
    }


def shuffled_products(ptx: str) -> int:
    """Products that go to another thread while their own may fuse them into a sum, unrounded."""
    products = re.findall(r"\bmul\.f32\s+(%\w+)", ptx)
    sent = re.findall(r"\bshfl\.sync\.bfly\.b32\s+%\w+, (%\w+)", ptx)
    return len(set(products) & set(sent))


def inspect(compiled: Any, tile: Any) -> dict[str, Any]:
    """Accesses are read from the PTX, which is much quicker than disassembling."""
    facts: dict[str, Any] = {"kernel": compiled.name.removesuffix("_kernel"), "hash": compiled.hash}
    if "cubin" not in compiled.asm:
        return facts
    listing, ptx = _cuobjdump(compiled.asm["cubin"], "-res-usage"), compiled.asm["ptx"]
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
    if (
        tile is not None and tile.rows == 1
    ):  # rows that share a program have no loop, so all their code counts
        per_step = tile.columns // tile.lanes
        code = re.findall(r"^(?:\$(\w+):)?(.*)$", ptx, re.MULTILINE)
        ptx = "\n".join(_main_loop(code, "ex2.approx", per_step))
        loop = _main_loop(_sass(compiled), "MUFU.EX2", per_step) if facts["spill_bytes"] else []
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
