"""The calls that `roofline.py` estimates and `table.py` times, and the README's table of them."""

import json
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from checkout import ROOT

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from other_ranks import one_of
from recorded import LIGER_FLOAT32_SUM
from shardloss._bench import cases, contenders
from shardloss._bench.cases import Case
from shardloss._bench.head_contenders import liger_head
from shardloss._bench.inputs import Inputs, Step
from shardloss._bench.tables import Row, markdown_table
from shardloss._bench.trial import ONCE, Trial

# `roofline.py --table` writes it. The emulator does not run beside a GPU, which reads it instead.
ESTIMATES = ROOT / "bench/estimates.json"
TOKENS, HIDDEN, VOCAB = 8192, 4096, 128256  # a Llama 3 8B's head


class Call(NamedTuple):
    """Its floor is its matrix products, plus the least passes over its logits."""

    title: str
    products: int  # of tokens x hidden x classes; a call without any takes logits
    bytes_per_logit: int  # or per pair of them, with a teacher
    ours: str
    alone: tuple[str, ...] = ()  # the other contenders on one rank
    sharded: tuple[str, ...] = ()
    frozen: bool = False

    def contenders(self, ranks: int) -> tuple[str, ...]:
        return self.ours, *(self.alone if ranks == 1 else self.sharded)

    def case(self, tokens: int = TOKENS, hidden: int = HIDDEN, vocab: int = VOCAB) -> Case:
        hidden = hidden if self.products else 0
        return Case(self.title, tokens, vocab, (), hidden=hidden, frozen=self.frozen)


def _torchtitan(kind: str, inputs: Inputs) -> Step:
    """Its loss interface with its own head, as under tensor parallelism. Llama 3 compiles it."""
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.distributed.local_compile import LocalCompileConfig
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh
    from torchtitan.models.common.linear import Linear

    from shardloss.integrations.torchtitan import FusedHeadLoss

    size = {"global_vocab_size": inputs.case.classes}
    chunked = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(**size))
    loss_fn = (FusedHeadLoss.Config(**size) if kind == "fused" else chunked).build()
    LocalCompileConfig(regions=["loss"] * (kind == "compiled")).apply()
    with torch.device("meta"):
        head = Linear.Config(in_features=inputs.case.hidden, out_features=inputs.width).build()
    head.weight = torch.nn.Parameter(inputs.shard)
    head.weight.grad_dtype = torch.float32  # as FSDP sets it for torchtitan's float32 reduction
    loss_fn.set_lm_head(head)
    layout = torch.arange(inputs.mesh.size()).view(1, 1, -1)
    mesh = DeviceMesh("cuda", layout, mesh_dim_names=("dp", "cp", "tp"))

    def step() -> Tensor:
        with set_current_spmd_mesh(mesh):
            loss: Tensor = loss_fn(inputs.hidden, inputs.target)[0]
            loss.backward()
        head.weight.grad = inputs.hidden.grad = None
        return loss

    return step


TORCHTITAN = {
    "shardloss FusedHeadLoss, in torchtitan": partial(_torchtitan, "fused"),
    "torchtitan, chunked": partial(_torchtitan, "eager"),
    "torchtitan, chunked and compiled": partial(_torchtitan, "compiled"),
}
CONTENDERS = contenders.CONTENDERS | TORCHTITAN
CONTENDERS[LIGER_FLOAT32_SUM] = partial(liger_head, accum_dtype=torch.float32)

_LINEAR = cases.LINEAR, cases.LINEAR_FLOAT, cases.LINEAR_COMPILED
_MEAN = (*_LINEAR, *cases.TORCH_HEADS, *cases.LIGER_HEADS, *cases.CUT_HEADS, cases.TRL)
_PER_TOKEN = (*_LINEAR, *cases.LIGER_PER_TOKEN, cases.TRL)
_SHARDED = cases.LINEAR_PARALLEL, cases.LINEAR_PARALLEL_COMPILED, *cases.LIGER_SHARDED_HEADS
CALLS = {
    "loss": Call(
        "Loss of logits",
        products=0,
        bytes_per_logit=6,
        ours=cases.OURS,
        alone=(cases.INPLACE, cases.TORCH, cases.TORCH_FLOAT, cases.TORCH_COMPILED, "liger"),
        sharded=(cases.INPLACE, cases.EAGER, cases.COMPILED, "liger vocab-parallel"),
    ),
    "mean": Call(
        "Head, mean loss",
        products=3,
        bytes_per_logit=6,
        ours=cases.FUSED,
        alone=(cases.UNFUSED, *_MEAN, *TORCHTITAN),
        sharded=(cases.UNFUSED, *_SHARDED, *TORCHTITAN),
    ),
    "mean32": Call(
        "Head, float32 logits", products=3, bytes_per_logit=10, ours=cases.FUSED_FLOAT32
    ),
    "frozen-mean": Call(
        "Frozen head, mean loss",
        products=2,
        bytes_per_logit=6,
        ours=cases.FUSED,
        alone=_MEAN,
        sharded=_SHARDED,
        frozen=True,
    ),
    "stats": Call(
        "Head, log-probabilities",
        products=4,
        bytes_per_logit=10,
        ours=cases.DENSE_HEAD,
        alone=_PER_TOKEN,
        sharded=_SHARDED,
    ),
    "frozen": Call(
        "Frozen head, log-probabilities",
        products=2,
        bytes_per_logit=10,
        ours=cases.DENSE_HEAD,
        alone=_PER_TOKEN,
        sharded=_SHARDED,
        frozen=True,
    ),
    "kl": Call(
        "Two heads, KL",
        products=4,
        bytes_per_logit=18,
        ours=cases.KL_HEAD,
        alone=(cases.LINEAR_KL, cases.LINEAR_KL_COMPILED, cases.LIGER_KL, cases.TRL_KL),
        sharded=(cases.LINEAR_KL,),
    ),
}
_LIGER = list(cases.LIGER_HEADS)[:2]
# The README's rows beside ours, by the call and its ranks.
HEADLINE = {
    ("mean", 1): (
        *(cases.LINEAR, cases.LINEAR_COMPILED, *list(cases.TORCH_HEADS)[1:]),
        *(*_LIGER, *cases.CUT_HEADS, cases.TRL),
    ),
    ("loss", 8): (cases.EAGER, cases.COMPILED, "liger vocab-parallel"),
    ("mean", 8): _SHARDED[:3],
    ("frozen-mean", 1): (cases.LINEAR_COMPILED, *_LIGER),
    ("frozen", 1): (cases.LINEAR_COMPILED, *list(cases.LIGER_PER_TOKEN)[:2], cases.TRL),
    ("kl", 1): CALLS["kl"].alone[1:],
}


def gradient_error(contender: str, case: Case) -> Row:
    """Take one step in a group of one, since a fake group of more would sum nothing."""
    if not cases.loss_of(contender):
        return {}
    torch.compiler.reset()
    with one_of(1) as mesh:
        trial = Trial(contender, Inputs(replace(case, timed=False), mesh))
        trial.run_round(ONCE)
    return {key: trial.row[key] for key in ("gradient_error", "error") if key in trial.row}


def by_place(rows: list[Row]) -> dict[tuple[str, int, str], Row]:
    return {(row["call"], row["ranks"], row["contender"]): row for row in rows if "ms" in row}


def _figure(row: Row, field: str) -> str:
    if field not in row:
        return ""
    if field == "ms":
        return f"{row[field]:.{2 if row[field] < 10 else 1}f}"
    return f"{row[field] / 2**20:.0f}" if field == "peak_bytes" else f"{row[field]:.2%}"


def table(measured: list[Row] | None = None, is_whole: bool = False) -> str:
    """Return the README's rows, or all, as Markdown. Measured times stand beside the estimates."""
    estimated = by_place(json.loads(ESTIMATES.read_text())["rows"])
    timed = by_place(measured or [])
    whole = {
        (name, ranks): call.contenders(ranks)[1:]
        for name, call in CALLS.items()
        for ranks in (1, 8)
    }
    times = ["Estimated ms"] if measured is None else ["Measured ms", "Estimated ms"]
    lines = [["Call", "Contender", *times, "Peak MiB", "Gradient error"]]
    for (name, ranks), others in (whole if is_whole else HEADLINE).items():
        call = CALLS[name]
        for contender in (call.ours, *others):
            estimate = estimated.get(place := (name, ranks, contender), {})
            row = estimate if measured is None else timed.get(place, {})
            if row or estimate:
                title = f"{call.title}, {ranks} GPU{'s' * (ranks > 1)}"
                labels = [title, f"**{contender}**"] if contender == call.ours else ["", contender]
                beside = [] if measured is None else [_figure(estimate, "ms")]
                rest = _figure(row, "peak_bytes"), _figure(row, "gradient_error")
                lines.append([*labels, _figure(row, "ms"), *beside, *rest])
    return markdown_table(lines, text_columns=2)
