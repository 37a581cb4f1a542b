"""The calls that `roofline.py` estimates and `table.py` times, and the README's table of them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from checkout import ROOT

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardloss._bench.contenders import named
from shardloss._bench.inputs import Case
from shardloss._bench.run import trials_of
from shardloss._bench.suites import FUSED_PEERS
from shardloss._bench.tables import Row, table
from shardloss._bench.trial import ONCE

# `roofline.py --table` writes it. The emulator does not run beside a GPU, which reads it instead.
ESTIMATES = ROOT / "bench/estimates.json"
LLAMA = 8192, 4096, 128256  # tokens, and the head of a Llama 3 8B


class Call(NamedTuple):
    """A kind of call. Its floor is its matmuls, plus the least passes over its logits."""

    title: str
    matmuls: int  # of tokens x hidden x classes. A call without any takes logits
    bytes_per_logit: int  # or per pair of them, with a teacher
    ours: str
    alone: tuple[str, ...] = ()  # the other contenders on one rank
    sharded: tuple[str, ...] = ()

    def case(self, tokens: int, hidden: int, vocab: int, ranks: int) -> Case:
        contenders = named(self.ours, *(self.alone if ranks == 1 else self.sharded))
        frozen = self.title.startswith("Frozen")
        return Case(tokens, hidden if self.matmuls else 0, vocab, contenders, frozen=frozen)


_MEAN = "F.linear + F.cross_entropy*", *FUSED_PEERS
_PER_TOKEN = "F.linear + F.cross_entropy*", "liger fused linear, reduction*", "trl chunked head"
_SHARDED = "F.linear + torch loss_parallel*", "liger tensor-parallel head*"
CALLS = {
    "loss": Call(
        "Loss of logits",
        0,
        6,
        "shardloss",
        ("shardloss, in place", "F.cross_entropy*", "liger"),
        ("shardloss, in place", "torch loss_parallel*", "liger vocab-parallel"),
    ),
    "mean": Call(
        "Head, mean loss",
        3,
        6,
        "shardloss fused head",
        ("linear + shardloss", *_MEAN, "*torchtitan*"),
        ("linear + shardloss", *_SHARDED, "*torchtitan*"),
    ),
    "mean32": Call("Head, float32 logits", 3, 10, "shardloss fused head, float32 logits"),
    "frozen-mean": Call("Frozen head, mean loss", 2, 6, "shardloss fused head", _MEAN, _SHARDED),
    "stats": Call(
        "Head, log-probabilities", 4, 10, "shardloss linear_token_stats", _PER_TOKEN, _SHARDED
    ),
    "frozen": Call(
        "Frozen head, log-probabilities",
        2,
        10,
        "shardloss linear_token_stats",
        _PER_TOKEN,
        _SHARDED,
    ),
    "kl": Call(
        "Two heads, KL",
        4,
        18,
        "shardloss two heads, KL",
        ("F.linear + log_softmax*", "liger*jsd_beta=0", "trl chunked KL"),
        ("F.linear + log_softmax, KL",),
    ),
}
_COMPILED = "F.linear + F.cross_entropy*compiled"
_LIGER = "liger fused linear", "liger fused linear, chunk_mem_const=4"
# The README's rows beside ours, by the call and its ranks.
HEADLINE = {
    ("mean", 1): (
        "F.linear + F.cross_entropy",
        _COMPILED,
        "F.linear_cross_entropy, *",
        *_LIGER,
        "cut cross-entropy*",
        "trl chunked head",
    ),
    ("loss", 8): CALLS["loss"].sharded[1:],
    ("mean", 8): ("F.linear + torch loss_parallel*", "liger tensor-parallel head"),
    ("frozen-mean", 1): (_COMPILED, *_LIGER),
    ("frozen", 1): (_COMPILED, "liger*=none", "liger*=none, chunk_mem_const=4", "trl chunked head"),
    ("kl", 1): ("F.linear + log_softmax*compiled", *CALLS["kl"].alone[1:]),
}
_COLUMNS = {
    "Call": "{title}",
    "Contender": "{label}",
    "Measured ms": "{ms:.2f}",
    "Estimated ms": "{estimated_ms:.2f}",
    "Peak MiB": "{peak_mib:.0f}",
    "Gradient error": "{gradient_error:.2%}",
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
        (trial,) = trials_of([case._replace(contenders=(name,), timed=False)], mesh)
        trial.take_turn(ONCE)
    return {key: trial.row[key] for key in ("gradient_error", "error") if key in trial.row}


def by_place(rows: list[Row]) -> dict[tuple[str, int, str], Row]:
    return {(row["call"], row["ranks"], row["contender"]): row for row in rows if "ms" in row}


def readme_table(measured: list[Row] | None = None, is_whole: bool = False) -> str:
    """Return the README's rows, or all. Measured times stand beside the estimates."""
    estimates = by_place(json.loads(ESTIMATES.read_text())["rows"])
    figures = by_place(measured) if measured else estimates
    rows = []
    for key, ranks in [(key, ranks) for key in CALLS for ranks in (1, 8)] if is_whole else HEADLINE:
        call = CALLS[key]
        others = call.case(*LLAMA, ranks).contenders[1:] if is_whole else HEADLINE[key, ranks]
        for name in named(call.ours, *others):
            row = dict(figures.get((key, ranks, name), {}))
            if estimate := estimates.get((key, ranks, name)):
                row["estimated_ms"] = estimate["ms"]
            if row and name == call.ours:
                title = f"{call.title}, {ranks} GPU" + "s" * (ranks > 1)
                rows.append(dict(row, title=title, label=f"**{name}**"))
            elif row:
                rows.append(dict(row, label=name))
    return table(rows, _COLUMNS if measured else _COLUMNS | {"Measured ms": ""}, aligned=False)
