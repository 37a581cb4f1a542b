"""Launch shapes by rule, and the arguments that the kernels share."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from shardloss._plan import Plan, Tokens

INTERPRETED = bool(triton.knobs.runtime.interpret)
VECTOR_BYTES = 16
_LINE_BYTES = 128
_ELEMENTS_PER_THREAD = 32
_LONGEST_SHARED_ROW = 1024
# The short tanh is off by about 1e-7 whatever its argument, and the cap multiplies that.
_LARGEST_CAP_FOR_SHORT_TANH = 64.0


class Tile(NamedTuple):
    """What a program loads in one step: `[rows, columns]`."""

    rows: int
    columns: int
    lanes: int  # threads that keep running sums of a row; 1 if the row takes a single step
    vector: int  # elements per access: 1 unless the classes are contiguous
    align: int  # the body of a row starts at a multiple of this many elements
    edge: int  # columns of the step that covers what lies before and after the body
    warps: int


class Switches(NamedTuple):
    """Compile-time options: what is off leaves no instruction behind."""

    softcap: bool = False
    exact_tanh: bool = False
    ptx: bool = False
    smoothing: bool = False
    entropy: bool = False
    argmax: bool = False
    z_loss: bool = False
    token_stats: bool = False


class Problem(NamedTuple):
    """A plan's run-time numbers.

    The counts travel as floats, which hold them exactly: Triton would compile a kernel anew for
    each pattern of integers in a tuple that are 1 or a multiple of 16.
    """

    rank: Any
    world: Any
    vocab_size: Any
    classes: Any
    start: Any
    width: Any
    live: Any
    parts: Any
    slot: Any
    has_temperature: Any
    gain: Any
    squash: Any
    smoothing: Any
    share: Any  # of the smoothing, per class
    z_loss: Any


@lru_cache(maxsize=512)
def tile_for(width: int, element_size: int, contiguous: bool) -> Tile:
    """Rows that fit in one step share a program; wider rows get one or more each."""
    vector = VECTOR_BYTES // element_size if contiguous else 1
    per_thread = _ELEMENTS_PER_THREAD if contiguous else 8
    if width <= 4 * per_thread:
        return Tile(32, 4 * per_thread, 1, vector, vector, edge=16, warps=4)
    if width <= _LONGEST_SHARED_ROW and contiguous:
        return Tile(4, _LONGEST_SHARED_ROW, 1, vector, vector, edge=32, warps=4)
    lanes = 256 if width >= 32768 and contiguous else 128
    align = _LINE_BYTES // element_size if contiguous else 1
    return Tile(1, lanes * per_thread, lanes, vector, align, edge=lanes, warps=lanes // 32)


def split(columns: int, tile: Tile, most: int) -> tuple[int, int]:
    """Cuts a row into at most `most` spans of whole steps. Returns their length and number."""
    steps = max(1, -(-columns // tile.columns))
    steps_per_span = -(-steps // most)
    return steps_per_span * tile.columns, -(-steps // steps_per_span)


def _takes_ptx() -> bool:
    return not INTERPRETED and torch.version.hip is None


@lru_cache(maxsize=512)
def _problem(plan: Plan, has_temperature: bool) -> Problem:
    options = plan.options
    counts = (plan.rank, plan.world, plan.vocab_size, plan.classes, plan.start, plan.width)
    return Problem._make(
        float(number)
        for number in (
            *(*counts, plan.live, plan.parts, plan.slot, has_temperature, plan.gain, plan.squash),
            *(options.label_smoothing, options.label_smoothing / max(plan.classes, 1)),
            options.z_loss,
        )
    )


def shared_arguments(tokens: Tokens, plan: Plan, weight: Tensor | None, floats: Tensor) -> Any:
    """`tokens`, `problem` and `ignore_index`. `floats` stands in for an absent temperature."""
    target, _, temperature = tokens
    tokens = Tokens(target, weight, floats if temperature is None else temperature)
    return tokens, _problem(plan, temperature is not None), plan.options.ignore_index


@lru_cache(maxsize=512)
def row_switches(plan: Plan, element_size: int, entropy: bool, argmax: bool) -> Switches:
    capped = plan.options.softcap > 0
    # Only long rows of 16-bit logits are short of instructions per byte.
    hurried = element_size == 2 and plan.width > _LONGEST_SHARED_ROW
    return Switches(
        softcap=capped,
        exact_tanh=capped and not (hurried and plan.gain <= _LARGEST_CAP_FOR_SHORT_TANH),
        ptx=capped and _takes_ptx(),
        smoothing=plan.options.label_smoothing > 0,
        entropy=entropy,
        argmax=argmax,
    )


def smoothing_weight(tokens: Tokens, plan: Plan) -> Tensor | None:
    """Only label smoothing needs the weight of every class."""
    return tokens.weight if plan.options.label_smoothing else None


def weights_line_up(logits: Tensor, weight: Tensor | None, plan: Plan, tile: Tile) -> bool:
    """Whether every row's body starts on a 16-byte boundary of the class weights too."""
    if weight is None or tile.vector == 1 or tile.rows > 1:
        return False
    outer, inner, _ = logits.stride()
    offsets = logits.data_ptr() // logits.element_size() | weight.data_ptr() // 4 + plan.start
    return (offsets | outer | inner) % 4 == 0


def compile_options(tile: Tile, switches: Switches, weight: Tensor | None) -> dict[str, int]:
    options = {"num_warps": tile.warps}
    if tile.rows == 1 and (switches.exact_tanh or weight is not None) and _takes_ptx():
        # Left alone, ptxas spills a few registers of these heavier kernels to fit one more
        # program on a multiprocessor. Given a limit, it uses what the limit allows.
        options["maxnreg"] = 128
    return options


def launch(kernel: Any, grid: tuple[int, ...], like: Tensor, *args: Any, **options: Any) -> None:
    """Runs `kernel` on the device of `like`; Triton alone would use the current one."""
    if INTERPRETED:
        import numpy

        # Masked lanes compute with infinities, which NumPy would warn of.
        with numpy.errstate(all="ignore"):
            kernel[grid](*args, **options)
    elif like.device.index == torch.cuda.current_device():
        kernel[grid](*args, **options)
    else:
        with torch.cuda.device(like.device):
            kernel[grid](*args, **options)
