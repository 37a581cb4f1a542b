"""The calls that `roofline.py` estimates and `table.py` times, and the manual's tables of them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from checkout import ROOT

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardloss._bench.contenders import is_ours, named
from shardloss._bench.inputs import Case, Inputs
from shardloss._bench.tables import Row, table
from shardloss._bench.trial import ONCE, Trial

# `roofline.py --table` writes it. The emulator does not run beside a GPU, which reads it instead.
ESTIMATES = ROOT / "bench/estimates.json"
LLAMA = 8192, 4096, 128256  # tokens, and the head of a Llama 3 8B
COLUMNS = {
    "Call": "{title}",
    "Contender": "{contender}",
    "Measured ms": "{ms:.2f}",
    "Estimated ms": "{estimated_ms:.2f}",
    "Over the floor": "{over_floor:.2f}",
    "Launches": "{launches:d}",
    "Host syncs": "{syncs:d}",
    "Peak MiB": "{peak_mib:.0f}",
    "Gradient error": "{gradient_error:.2%}",
}


class CallKind(NamedTuple):
    """A kind of call. Its floor is its matmuls, plus the least passes over its logits."""

    title: str
    matmuls: float  # of tokens x hidden x vocabulary, in 16 bits. Without any it takes logits
    bytes_per_logit: int  # or per pair of them, with a teacher
    ours: str
    alone: tuple[str, ...] = ()  # the other contenders on one rank
    sharded: tuple[str, ...] = ()
    bytes_per_weight: int = 0

    def case(self, tokens: int, hidden: int, vocab: int, ranks: int) -> Case:
        return Case(
            tokens,
            hidden if self.matmuls else 0,
            vocab,
            named(self.ours, *(self.alone if ranks == 1 else self.sharded)),
            frozen=self.title.startswith("Frozen"),
            call=f"{self.title}, {ranks} GPU" + "s" * (ranks > 1),
        )


_HEAD = "shardloss fused head"
_STATS = "shardloss linear_token_stats"
_COMPILED = "F.linear + F.cross_entropy*compiled"
_FUSED = "liger fused linear", "liger fused linear, chunk_mem_const=4", "cut cross-entropy*"
_PER_TOKEN = _COMPILED, "liger*=none", "liger*=none, chunk_mem_const=4", "trl chunked head"
_SHARDED = "F.linear + torch loss_parallel*", "liger tensor-parallel head"
_TORCHTITAN = ("torchtitan*",)
CALLS = {
    "loss": CallKind(
        "Loss of logits",
        0,
        6,
        "shardloss",
        ("shardloss, in place", "F.cross_entropy*compiled", "liger", "flash-attn*"),
        ("torch loss_parallel*", "liger vocab-parallel", "flash-attn"),
    ),
    "mean": CallKind(
        "Head, mean loss",
        3,
        6,
        _HEAD,
        (
            "F.linear + F.cross_entropy",
            _COMPILED,
            "F.linear_cross_entropy, *",
            *_FUSED,
            "liger fused linear, chunk_mem_const=8*",
            "trl chunked head",
        ),
        ("linear + shardloss", *_SHARDED),
    ),
    # Two of its matmuls run at 1250 TFLOP/s in place of 650, and it casts the weight.
    "fp8": CallKind("Head, mean loss", 1 + 2 * 650 / 1250, 6, f"{_HEAD}, fp8*", bytes_per_weight=5),
    "mean32": CallKind("Head, float32 logits", 3, 10, f"{_HEAD}, float32 logits"),
    "frozen-mean": CallKind("Frozen head, mean loss", 2, 6, _HEAD, (_COMPILED, *_FUSED), _SHARDED),
    "stats": CallKind("Head, log-probabilities", 4, 10, _STATS, _PER_TOKEN, _SHARDED),
    "frozen": CallKind("Frozen head, log-probabilities", 2, 10, _STATS, _PER_TOKEN, _SHARDED),
    "kl": CallKind(
        "Two heads, KL",
        4,
        18,
        "shardloss two heads, KL",
        ("F.linear + log_softmax*compiled", "liger*jsd_beta=0", "trl chunked KL"),
        ("F.linear + log_softmax, KL",),
    ),
    "torchtitan": CallKind(
        "In torchtitan", 3, 6, "shardloss FusedHeadLoss*", _TORCHTITAN, _TORCHTITAN
    ),
}
# Each page's table, as calls and their ranks.
PAGES = {
    "README.md": [
        ("fp8", 1),
        ("mean", 1),
        ("frozen-mean", 1),
        ("fp8", 8),
        ("mean", 8),
        ("loss", 8),
    ],
    "docs/benchmarks.md": [
        ("loss", 1),
        ("stats", 1),
        ("frozen", 1),
        ("kl", 1),
        ("torchtitan", 1),
        ("torchtitan", 8),
    ],
}


@contextmanager
def one_of(ranks: int, rank: int = 0, device: str = "cuda") -> Iterator[DeviceMesh]:
    """Be one rank of a group whose collectives return at once, and change nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield DeviceMesh.from_group(dist.group.WORLD, device)  # type: ignore[arg-type]
    finally:
        dist.destroy_process_group()


def gradient_error(name: str, case: Case) -> Row:
    """Take one step in a group of one, since a fake group of more would sum nothing."""
    with one_of(1) as mesh:
        trial = Trial(name, Inputs(case._replace(timed=False), mesh))
        trial.take_turn(ONCE)
    return {key: trial.row[key] for key in ("gradient_error", "error") if key in trial.row}


def beside_estimates(rows: Iterable[Row]) -> dict[tuple[str, str], Row]:
    """Return the stored estimates, with these rows' figures laid over them."""
    merged: dict[tuple[str, str], Row] = {}
    for row in (*json.loads(ESTIMATES.read_text())["rows"], *rows):
        if "peak_bytes" in row:
            merged.setdefault((row["call"], row["contender"]), {}).update(row)
    return merged


def rows_of_page(page: str, measured: Iterable[Row] = ()) -> list[Row]:
    figures = beside_estimates(measured)
    cases = [CALLS[key].case(*LLAMA, ranks) for key, ranks in PAGES[page]]
    places = [(case.call, name) for case in cases for name in case.contenders]
    return [figures[place] for place in places if place in figures]


def table_of_page(page: str, measured: Iterable[Row] = ()) -> str:
    """Return the page's table. Our rows are bold, and a call's first row names the call."""
    rows = rows_of_page(page, measured)
    for row, above in zip(rows, [{}, *rows], strict=False):
        if row["call"] != above.get("call"):
            row["title"] = row["call"]
        if is_ours(row["contender"]):
            row["contender"] = f"**{row['contender']}**"
    return table(rows, COLUMNS, aligned=False)
