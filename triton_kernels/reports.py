"""Reporting a fault from a kernel: once, by one thread of one program.

A kernel that calls these needs `debug=True`, without which Triton drops its asserts.
"""

import triton
import triton.language as tl

from .arguments import FaultReport

NO_ROW = tl.constexpr(2**31 - 1)


@triton.jit
def is_first_to_report(buffer: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """It counts the fault, which is how the host learns of it where asserts do nothing."""
    return tl.atomic_add(buffer + V.fields.faults, 1.0, sem="relaxed") == 0


@triton.jit
def fail_if(condition: tl.tensor, TEXT: tl.constexpr) -> None:
    """Every thread would assert a scalar. Of this tensor, one thread holds the first element."""
    tl.device_assert(~condition | (tl.arange(0, 256) != 0), TEXT)


@triton.jit
def _thread() -> tl.tensor:
    """Triton takes it for a scalar that all threads share, so a branch on it selects threads."""
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)


@triton.jit
def report_token(
    flags: tl.tensor,
    row: tl.tensor,
    values: tl.tensor,
    TEXT: tl.constexpr,
    buffer: tl.tensor,
    report: FaultReport,
    V: tl.constexpr,
) -> None:
    """The first flagged row, if there is one."""
    first = tl.min(tl.where(flags, row, NO_ROW))
    if first != NO_ROW:
        value = tl.sum(tl.where(row == first, values, 0))
        if is_first_to_report(buffer, V):
            if V.prints:  # noqa: SIM102
                if _thread() == 0:
                    tl.device_print(TEXT + ", at token", report.first_token + first)
                    tl.device_print("shardloss: this rank's value there is", value)
            fail_if(report.deferred == 0, TEXT)
