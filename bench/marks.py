"""Judges the results of `python -m shardloss bench` by this project's own pass marks.

    python bench/marks.py results/cpu-2ranks.json    # exits with status 1 if a mark is missed

`gpu_check.py` does so for each suite that it runs.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import checkout  # noqa: F401

from shardloss._bench import cases
from shardloss._bench.cases import (
    ALL_OPTIONS,
    COMPILED,
    CONTEXT,
    COPY,
    EAGER,
    FLOOR,
    FUSED,
    INPLACE,
    OURS,
)
from shardloss._bench.tables import Row

Target = tuple[str, float, str, float]  # what, measured, ">=" or "<=", goal
_MISSING = float("nan")


class _Results:
    def __init__(self, rows: list[Row]) -> None:
        self.rows = {(row["case"], row["contender"]): row for row in rows}

    def get(self, case: str, contender: str, field: str = "ms") -> float:
        return float(self.rows.get((case, contender), {}).get(field, _MISSING))

    def ratio(self, case: str, contender: str, other: str, field: str = "ms") -> float:
        return self.get(case, contender, field) / self.get(case, other, field)

    def lead(self, case: str, peers: tuple[str, ...], ours: str) -> Iterator[Target]:
        ratios = [self.ratio(case, peer, ours) for peer in peers]
        best = min((ratio for ratio in ratios if ratio == ratio), default=_MISSING)
        yield f"{case}: speed-up over the best peer", best, ">=", 1


def _loss(results: _Results) -> Iterator[Target]:
    names = [case.name for case in cases.SUITES["loss"]]
    for name in names[:2]:
        # The loss moves three shards' worth of bytes where a copy moves two.
        yield f"{name}: share of copy bandwidth", 1.5 * results.ratio(name, COPY, OURS), ">=", 0.9
        yield f"{name}: speed-up over {EAGER}", results.ratio(name, EAGER, OURS), ">=", 8
        peer = "liger vocab-parallel"
        yield f"{name}: speed-up over {peer}", results.ratio(name, peer, OURS), ">=", 3
    for case in cases.SUITES["loss"]:
        if not case.beside_previous:
            yield from results.lead(case.name, (cases.TORCH, *cases.PEERS), OURS)
    odd = results.get(names[2], OURS) / results.get(names[3], OURS)
    yield "odd width over aligned", odd * 50304 / 50257, "<=", 1.05
    yield (
        "half ignored: speed-up",
        results.get(names[1], OURS) / results.get(f"{names[1]}, half ignored", OURS),
        ">=",
        1.35,
    )


def _options(results: _Results) -> Iterator[Target]:
    name = cases.SUITES["options"][0].name
    for contender in (ALL_OPTIONS, cases.ENTROPY):
        yield f"{contender}: time over plain", results.ratio(name, contender, OURS), "<=", 1.15
    ratio = results.ratio(name, cases.LIGER_SOFTCAP, cases.SOFTCAP)
    yield "soft cap: speed-up over liger", ratio, ">=", 1


def _compiled(results: _Results) -> Iterator[Target]:
    for case in cases.SUITES["compiled"]:
        yield from results.lead(case.name, (cases.TORCH_COMPILED, COMPILED), OURS)


def _head(suite: str, results: _Results) -> Iterator[Target]:
    name, half = (case.name for case in cases.SUITES[suite])
    yield "time over the bare products", results.ratio(name, FUSED, cases.PRODUCTS), "<=", 1.15
    yield from results.lead(name, cases.HEAD_PEERS, FUSED)
    yield "half ignored: speed-up", results.get(name, FUSED) / results.get(half, FUSED), ">=", 1.8
    yield "policy: time over the mean's", results.ratio(name, cases.POLICY, FUSED), "<=", 1.15
    if suite == "cpu-head":
        over_trl = results.ratio(name, cases.TRL_POLICY, cases.POLICY)
        yield "policy: speed-up over TRL", over_trl, ">=", 2.7


def _sweep(suite: str, results: _Results) -> Iterator[Target]:
    for case in cases.SUITES[suite]:
        if case.dtype.itemsize == 2:
            for contender in (FUSED, cases.FUSED_NONE):
                ratio = results.ratio(case.name, contender, cases.UNFUSED, "peak_bytes")
                yield f"{case.name}: {contender}: peak over unfused", ratio, "<=", 1.05
            chunks = results.get(case.name, FUSED, "chunks")
            yield f"{case.name}: chunks beside the gradients", chunks, "<=", 2.5


def _cpu_fsdp(results: _Results) -> Iterator[Target]:
    name, ours = cases.SUITES["cpu-fsdp"][1].name, cases.OWN_TOKENS
    peak = results.ratio(name, ours, cases.GATHERED, "peak_bytes") * results.get(
        name, ours, "ranks"
    )
    yield f"{name}: peak over one rank's share of the gathered head's", peak, "<=", 1
    speed_up = results.ratio(name, cases.GATHERED, ours)
    yield f"{name}: speed-up over the gathered head", speed_up, ">=", 2


def _fsdp(results: _Results) -> Iterator[Target]:
    for case in cases.SUITES["fsdp"]:
        if case.tokens <= 8192:  # beyond that, 8 ranks have more tokens than there are classes
            yield from results.lead(case.name, case.contenders[1:], cases.OWN_TOKENS)


def _distil(results: _Results) -> Iterator[Target]:
    for contender in (cases.KL, cases.REVERSE_KL, cases.JSD):
        yield (
            f"{contender}: time over the plain loss",
            results.ratio("logits", contender, OURS),
            "<=",
            2.5,
        )
    yield (
        "KL: speed-up over log_softmax",
        results.ratio("logits", cases.KL_BY_HAND, cases.KL),
        ">=",
        10,
    )
    yield "64 ids: time over the plain loss", results.ratio("logits", cases.IDS, OURS), "<=", 1.2
    yield (
        "two heads, KL: speed-up over TRL",
        results.ratio("heads", cases.TRL_KL, cases.KL_HEAD),
        ">=",
        1,
    )
    yield (
        "two heads, JSD: speed-up over TRL",
        results.ratio("heads", cases.TRL_JSD, cases.JSD_HEAD),
        ">=",
        1,
    )


def _sampler(results: _Results) -> Iterator[Target]:
    for name in ("bfloat16", "float32"):
        ratio = results.ratio(name, cases.INVARIANT, INPLACE)
        yield f"{name}: invariant: time over plain", ratio, "<=", 1.5
    for other in (cases.DENSE_HEAD, cases.TRL_SUPPORT):
        ratio = results.ratio("heads", other, cases.SUPPORT_HEAD)
        yield f"8 kept ids: speed-up over {other}", ratio, ">=", 25


def _tiny(results: _Results) -> Iterator[Target]:
    yield "tiny: speed-up of the context", results.ratio("tiny", EAGER, CONTEXT), ">=", 5


def _cpu(results: _Results) -> Iterator[Target]:
    for name in ("bfloat16", "float32"):
        yield f"{name}: speed-up over eager", results.ratio(name, EAGER, OURS), ">=", 10
        yield f"{name}: the same in place", results.ratio(name, EAGER, INPLACE), ">=", 25
        yield f"{name}: speed-up over compiled", results.ratio(name, COMPILED, OURS), ">=", 4
        yield f"{name}: time over the floor", results.ratio(name, OURS, FLOOR), "<=", 1.4
        yield f"{name}: extra shards", results.get(name, OURS, "shards"), "<=", 1.1
        yield f"{name}: extra shards in place", results.get(name, INPLACE, "shards"), "<=", 0.1
    for contender, field in [(OURS, "ms"), (INPLACE, "ms"), (OURS, "peak_bytes")]:
        larger, base = (
            results.get(name, contender, field) for name in ("ten times the tokens", "bfloat16")
        )
        yield f"ten times the tokens: {contender}: growth of {field}", larger / base, "<=", 10
    yield from _tiny(results)


def _cpu_alone(results: _Results) -> Iterator[Target]:
    for contender in (OURS, INPLACE):
        gain = results.get("one thread", contender) / results.get("two threads", contender)
        yield f"{contender}: speed-up on two threads", gain, ">=", 1.7
    yield from _tiny(results)


_TARGETS: dict[str, Callable[[_Results], Iterator[Target]]] = {
    "loss": _loss,
    "options": _options,
    "head": partial(_head, "head"),
    "sweep": partial(_sweep, "sweep"),
    "compiled": _compiled,
    "distil": _distil,
    "cpu-distil": _distil,
    "sampler": _sampler,
    "cpu-sampler": _sampler,
    "fsdp": _fsdp,
    "cpu-fsdp": _cpu_fsdp,
    "cpu": _cpu,
    "cpu-alone": _cpu_alone,
    "cpu-head": partial(_head, "cpu-head"),
    "cpu-sweep": partial(_sweep, "cpu-sweep"),
}


def verdict(what: str, measured: float, relation: str, goal: float) -> str:
    met = measured >= goal if relation == ">=" else measured <= goal
    word = "unmeasured" if measured != measured else "met" if met else "MISSED"
    return f"{word:11}{measured:8.2f} {relation} {goal:<5} {what}"


def verdicts(suite: str, rows: list[Row]) -> list[str]:
    return [verdict(*target) for target in _TARGETS[suite](_Results(rows))]


def judge(results: dict[str, Any]) -> list[str]:
    """The verdicts on a JSON file of `bench`. There are none unless it has a suite's own shapes."""
    as_defined = results["suite"] in _TARGETS and not results["changes"]
    return verdicts(results["suite"], results["rows"]) if as_defined else []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="JSON from `bench`")
    missed = False
    for path in parser.parse_args().files:
        try:
            lines = judge(json.loads(path.read_text()))
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"{path} is no JSON file from `bench`: {error!r}")
        print(path, *lines or ["No marks: they are for a suite at its own shapes."], sep="\n")
        missed |= any(line.startswith("MISSED") for line in lines)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
