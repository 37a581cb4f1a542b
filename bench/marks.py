"""Judges the results of `python -m shardloss bench` by this project's own pass marks.

    python bench/marks.py results/cpu-2ranks.json    # exits with status 1 if a mark is missed

`gpu_check.py` does so for each suite that it runs.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from math import isnan, nan
from pathlib import Path
from typing import Any, NamedTuple

from checkout import parser_for

from shardloss._bench.contenders import CONTENDERS, is_ours
from shardloss._bench.inputs import Case
from shardloss._bench.suites import SUITES

OURS = "shardloss"
HEAD = "shardloss fused head"
IN_PLACE = "shardloss, in place"
EAGER = "torch loss_parallel"
PEAK = "peak_bytes"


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
    Mark(range(-6, 0), HEAD, 1.05, "the manual's peak", PEAK),
    Mark(range(-6, 0), f"{HEAD}, none", 1.05, "the manual's peak", PEAK),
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
    "distil": _DISTIL,
    "sampler": _SAMPLER,
    # In the last case, 8 ranks have more tokens than there are classes.
    "fsdp": [
        Mark(range(3), "shardloss data_parallel", 1),
        Mark(range(3), "shardloss data_parallel", 1, "FSDP2, shardloss head"),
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


def _figures(results: dict[str, Any], case: Case, field: str) -> dict[str, float]:
    rows = results["rows"]
    return {r["contender"]: r[field] for r in rows if r["case"] == case.name and field in r}


def _reference(mark: Mark, case: Case, results: dict[str, Any]) -> float:
    """Return the figure with which the mark compares its contender's."""
    figures = _figures(results, case, mark.field)
    row_bytes = -(-case.vocab // results["ranks"]) * case.dtype.itemsize  # of a token's logits
    match mark.other:
        case "the best peer":
            peers = (n for n in figures if not is_ours(n) and CONTENDERS[n].loss)
            return min(map(figures.__getitem__, peers), default=nan)
        case "a shard":
            return case.tokens * row_bytes
        case "a rank's share of the gathered head":
            return figures.get("FSDP2, shardloss head", nan) / results["ranks"]
        case "the manual's peak":  # docs/head.md
            least = 32 << 20 if results["suite"].startswith("cpu") else 256 << 20
            room = max(least, row_bytes * max(1024, min(case.tokens / 6, case.hidden + 2048)))
            inputs = 1 if mark.contender == HEAD else 3
            return room + case.hidden * (row_bytes + inputs * case.tokens * case.dtype.itemsize)
    return figures.get(mark.other, nan)


def verdict(what: str, ratio: float, goal: float) -> str:
    word = "unmeasured" if isnan(ratio) else "met" if ratio <= goal else "MISSED"
    return f"{word:11}{ratio:8.3f} <= {goal:<7.3f}{what}"


def verdicts(results: dict[str, Any]) -> Iterator[str]:
    """Judge a JSON file of `bench`. There are no marks unless it has a suite's own shapes."""
    for mark in () if results["changes"] else MARKS.get(results["suite"], ()):
        suite = SUITES[results["suite"]]
        for place in mark.cases:
            case = suite[place]
            other_case = suite[place if mark.other_case is None else mark.other_case]
            figure = _figures(results, case, mark.field).get(mark.contender, nan)
            other = mark.other if other_case is case else other_case.name
            what = f"{case.name}: {mark.contender}: {mark.field} over {other}"
            yield verdict(what, figure / _reference(mark, other_case, results), mark.goal)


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
