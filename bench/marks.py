"""Judges the results of `python -m shardloss bench` by this project's own pass marks.

    python bench/marks.py results/cpu-2ranks.json    # exits with status 1 if a mark is missed

`gpu_check.py` does so for each suite that it runs.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from math import isnan, nan
from pathlib import Path
from typing import NamedTuple

from checkout import parser_for

from shardloss._bench.contenders import CONTENDERS, is_ours
from shardloss._bench.inputs import Case
from shardloss._bench.suites import SUITES
from shardloss._bench.tables import Row

OURS = "shardloss"
HEAD = "shardloss fused head"
IN_PLACE = "shardloss, in place"
EAGER = "torch loss_parallel"
PEAK = "peak_bytes"
PROMISED = "the manual's peak"
PER_TOKEN = "shardloss, none"
_ON_THE_HOST = PER_TOKEN, OURS, "flash-attn", "liger vocab-parallel", "an empty autograd function"
HOST_CASES = {ranks: Case(16, 0, 16032 * ranks, _ON_THE_HOST) for ranks in (1, 8)}


class Mark(NamedTuple):
    """In each of these cases, the contender's figure is at most `goal` times the other's."""

    cases: Iterable[int]  # places in the suite
    contender: str
    goal: float
    other: str = "the best peer"  # a contender, or a figure that `_reference` works out
    field: str = "ms"
    other_case: int | None = None


_HEAD = [
    Mark([0], HEAD, 1),
    Mark([0], HEAD, 1, "linear + shardloss"),
    Mark([0], HEAD, 1.15, "three bare products"),
    Mark([1], HEAD, 1 / 1.8, HEAD, other_case=0),
    Mark([0], "shardloss linear_token_loss, policy", 1.15, HEAD),
]
_DISTIL = [
    *(Mark([0], f"shardloss, {loss}", 2.5, OURS) for loss in ("forward KL", "reverse KL", "JSD")),
    Mark([0], "shardloss, forward KL", 1 / 10, "KL from DTensor log_softmax"),
    Mark([0], "shardloss, 64 ids", 1.2, OURS),
    Mark([1], "shardloss two heads, KL", 1, "trl chunked KL"),
    Mark([1], "shardloss two heads, JSD", 1, "trl chunked JSD"),
]
_KEPT = "shardloss linear_token_stats, 8 kept ids"
_SAMPLER = [
    Mark([0, 1], "shardloss, invariant, in place", 1.5, IN_PLACE),
    Mark([2], _KEPT, 1 / 25, "shardloss linear_token_stats"),
    Mark([2], _KEPT, 1 / 25, "trl chunked head, 8 support_ids"),
]
_TINY = Mark([-1], "shardloss.loss_parallel", 1 / 5, EAGER)
_SWEEP = [  # of the last six cases, whose dtype has 16 bits
    Mark(range(-6, 0), HEAD, 1.05, "linear + shardloss", PEAK),
    Mark(range(-6, 0), HEAD, 1.05, PROMISED, PEAK),
    Mark(range(-6, 0), f"{HEAD}, none", 1.05, PROMISED, PEAK),
]
MARKS = {
    "loss": [
        # The loss moves three shards' worth of bytes where a copy moves two.
        Mark([0, 1], OURS, 1.5 / 0.9, "device copy"),
        Mark([0, 1], OURS, 1 / 8, EAGER),
        Mark([0, 1], OURS, 1 / 3, "liger vocab-parallel"),
        Mark([0, 1, 2, *range(4, 9)], OURS, 1),
        Mark([2], OURS, 1.05 * 50257 / 50304, OURS, other_case=3),
        Mark([6], OURS, 1 / 1.35, OURS, other_case=1),
    ],
    "options": [
        Mark([0], "shardloss, all options", 1.15, OURS),
        Mark([0], "shardloss token_stats, entropy", 1.15, OURS),
        Mark([0], "shardloss, soft cap", 1, "liger, soft cap"),
    ],
    "compiled": [Mark(range(5), OURS, 1)],
    "head": _HEAD,
    "sweep": _SWEEP,
    "distil": [*_DISTIL, Mark([1], "shardloss two heads, KL", 1.05, PROMISED, PEAK)],
    "sampler": _SAMPLER,
    # In the last case, 8 ranks have more tokens than there are classes.
    "fsdp": [
        Mark(range(3), "shardloss data_parallel", 1),
        Mark(range(3), "shardloss data_parallel", 1, "FSDP2, shardloss head"),
    ],
    "host": [
        Mark([0], PER_TOKEN, 1.2, "flash-attn", "microseconds"),
        Mark([1], PER_TOKEN, 0.66, field="microseconds"),
        Mark([0, 1], OURS, 1.15, PER_TOKEN, "microseconds"),
    ],
    "cpu": [
        Mark([0, 2], OURS, 1 / 10, EAGER),
        Mark([0, 2], IN_PLACE, 1 / 25, EAGER),
        Mark([0, 2], OURS, 1 / 4, "torch loss_parallel, compiled"),
        Mark([0, 2], OURS, 1.4, "one read and one clone"),
        Mark([0, 2], OURS, 1.1, "a shard", PEAK),
        Mark([0, 2], IN_PLACE, 0.1, "a shard", PEAK),
        Mark([1], OURS, 10, OURS, PEAK, other_case=0),
        *(Mark([1], name, 10, name, other_case=0) for name in (OURS, IN_PLACE)),
        _TINY,
    ],
    "cpu-alone": [*(Mark([1], n, 1 / 1.7, n, other_case=0) for n in (OURS, IN_PLACE)), _TINY],
    "cpu-head": [
        *_HEAD,
        Mark([0], "shardloss linear_token_loss, policy", 1 / 2.7, "trl chunked head, policy"),
    ],
    "cpu-sweep": _SWEEP,
    "cpu-distil": _DISTIL,
    "cpu-sampler": _SAMPLER,
    "cpu-fsdp": [
        Mark([1], "shardloss data_parallel", 1, "a rank's share of the gathered head", PEAK),
        Mark([1], "shardloss data_parallel", 1 / 2, "FSDP2, shardloss head"),
    ],
}


def _figures(results: Row, case: Case, field: str) -> dict[str, float]:
    rows = results["rows"]
    return {r["contender"]: r[field] for r in rows if r["case"] == case.name and field in r}


def _promised_peak(contender: str, case: Case, row_bytes: int, on_cpu: bool) -> float:
    """Return what docs/head.md promises for a trained head. `row_bytes` are a token's logits."""
    least = 32 << 20 if on_cpu else 256 << 20
    input_bytes = case.tokens * case.hidden * case.dtype.itemsize
    room = max(least, row_bytes * max(1024, min(case.tokens / 6, case.hidden + 2048)))
    if "two heads" in contender:
        room += max(least, 4 * 512 * row_bytes)
    elif contender.endswith("none"):
        room += 2 * input_bytes
    return case.hidden * row_bytes + input_bytes + room


def _reference(mark: Mark, case: Case, results: Row) -> float:
    """Return the figure with which the mark compares its contender's."""
    figures = _figures(results, case, mark.field)
    ranks = results.get("ranks", 1)
    row_bytes = -(-case.vocab // ranks) * case.dtype.itemsize
    peers = [name for name in CONTENDERS if not is_ours(name) and CONTENDERS[name].loss]
    figures |= {
        "the best peer": min((figures[name] for name in peers if name in figures), default=nan),
        "a shard": case.tokens * row_bytes,
        "a rank's share of the gathered head": figures.get("FSDP2, shardloss head", nan) / ranks,
        PROMISED: _promised_peak(mark.contender, case, row_bytes, "cpu" in results["suite"]),
    }
    return figures.get(mark.other, nan)


def verdicts(results: Row) -> Iterator[str]:
    """Judge a JSON file of results. There are no marks unless it has a suite's own shapes."""
    for mark in () if results["changes"] else MARKS.get(results["suite"], ()):
        suite = SUITES.get(results["suite"], list(HOST_CASES.values()))
        for place in mark.cases:
            case = suite[place]
            other_case = suite[place if mark.other_case is None else mark.other_case]
            figure = _figures(results, case, mark.field).get(mark.contender, nan)
            ratio = figure / _reference(mark, other_case, results)
            word = "unmeasured" if isnan(ratio) else "met" if ratio <= mark.goal else "MISSED"
            other = mark.other if other_case is case else other_case.name
            what = f"{case.name}: {mark.contender}: {mark.field} over {other}"
            yield f"{word:11}{ratio:8.3f} <= {mark.goal:<7.3f}{what}"


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="JSON from `bench`")
    missed = False
    for path in parser.parse_args().files:
        try:
            lines = "\n".join(verdicts(json.loads(path.read_text())))
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"{path} is no JSON file from `bench`: {error!r}")
        print(path, lines or "No marks: they are for a suite at its own shapes.", sep="\n")
        missed |= "MISSED" in lines
    return missed


if __name__ == "__main__":
    sys.exit(main())
