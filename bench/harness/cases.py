"""What the benchmark measures: each suite's shapes and contenders."""

from dataclasses import dataclass, replace
from typing import Any

import torch

Settings = dict[str, dict[str, Any]]


def _with_settings(peer: str, *settings: dict[str, Any]) -> Settings:
    """Name the peer as it comes, and with each of these sets of keywords."""
    return {
        ", ".join([peer, *(f"{key}={value}" for key, value in keywords.items())]): keywords
        for keywords in ({}, *settings)
    }


OURS, INPLACE, CONTEXT = "shardloss", "shardloss, in place", "shardloss.loss_parallel"
EAGER, COMPILED = "torch loss_parallel", "torch loss_parallel, compiled"
TORCH = "F.cross_entropy"
TORCH_FLOAT, TORCH_COMPILED = f"{TORCH}, .float()", f"{TORCH}, .float(), compiled"
COPY, FLOOR = "device copy", "one read and one clone"
PEERS = ("liger", "liger vocab-parallel", "flash-attn", "quack", "transformer-engine")
ALL_OPTIONS, ENTROPY = "shardloss, all options", "shardloss token_stats, entropy"
SOFTCAP, LIGER_SOFTCAP = "shardloss, soft cap", "liger, soft cap"
FUSED, FUSED_NONE = "shardloss fused head", "shardloss fused head, none"
FUSED_FLOAT32 = "shardloss fused head, float32 logits"
PRODUCTS, UNFUSED = "three bare products", "linear + shardloss"
LINEAR, LINEAR_PARALLEL = f"F.linear + {TORCH}", f"F.linear + {EAGER}"
LINEAR_FLOAT, LINEAR_COMPILED = f"F.linear + {TORCH_FLOAT}", f"F.linear + {TORCH_COMPILED}"
LINEAR_PARALLEL_COMPILED = f"F.linear + {COMPILED}"
TORCH_HEAD, TRL = "F.linear_cross_entropy", "trl chunked head"
TORCH_HEADS = _with_settings(TORCH_HEAD, {"chunking_method": "auto"}, {"batch_chunk_size": 2048})
_FLOAT32_SUM = {"accum_dtype": torch.float32}
LIGER_HEADS = _with_settings(
    "liger fused linear", {"chunk_mem_const": 4}, {"chunk_mem_const": 8, **_FLOAT32_SUM}
)
LIGER_PER_TOKEN = {
    f"{name}, reduction=none": {**keywords, "reduction": "none"}
    for name, keywords in LIGER_HEADS.items()
}
LIGER_SHARDED_HEADS = _with_settings("liger tensor-parallel head", _FLOAT32_SUM)
CUT_HEADS = _with_settings("cut cross-entropy", {"filter_eps": None})
_FUSED_PEERS = (*TORCH_HEADS, *LIGER_HEADS, *LIGER_SHARDED_HEADS, *CUT_HEADS, TRL)
_LINEAR_PEERS = (LINEAR, LINEAR_FLOAT, LINEAR_COMPILED, LINEAR_PARALLEL, LINEAR_PARALLEL_COMPILED)
HEAD_PEERS = (UNFUSED, *_LINEAR_PEERS, *_FUSED_PEERS)
POLICY, STATS_POLICY = "shardloss linear_token_loss, policy", "shardloss linear_token_stats, policy"
TRL_POLICY = "trl chunked head, policy"
KL, REVERSE_KL, JSD = "shardloss, forward KL", "shardloss, reverse KL", "shardloss, JSD"
TV, TV_HEAD = "shardloss, TV", "shardloss two heads, TV"
KL_BY_HAND, IDS, TOP = "KL from DTensor log_softmax", "shardloss, 64 ids", "shardloss, top 64"
KL_HEAD, JSD_HEAD = "shardloss two heads, KL", "shardloss two heads, JSD"
TRL_KL, TRL_JSD = "trl chunked KL", "trl chunked JSD"
OWN_TOKENS, GATHERED = "shardloss data_parallel", "FSDP2, shardloss head"
FSDP_STOCK = "FSDP2, stock loss"
INVARIANT, SUPPORT = "shardloss, invariant, in place", "shardloss, 8 kept ids"
DENSE_HEAD, SUPPORT_HEAD = (
    "shardloss linear_token_stats",
    "shardloss linear_token_stats, 8 kept ids",
)
TRL_SUPPORT = "trl chunked head, 8 support_ids"
LINEAR_KL, LIGER_KL = "F.linear + log_softmax, KL", "liger fused linear JSD, jsd_beta=0"
LINEAR_KL_COMPILED = f"{LINEAR_KL}, compiled"

# Stock PyTorch. The first that runs in a case is the baseline, so one rank's is no loss_parallel.
BASELINES = (TORCH, EAGER, LINEAR, LINEAR_PARALLEL, FSDP_STOCK, KL_BY_HAND, LINEAR_KL)
# Those that compute the same mean loss, so that their times and gradients can be compared.
LOSSES = {
    "cross-entropy": {
        *(TORCH, TORCH_FLOAT, TORCH_COMPILED, EAGER, COMPILED, *PEERS, *HEAD_PEERS, FSDP_STOCK),
        *(OURS, INPLACE, CONTEXT, INVARIANT, OWN_TOKENS, GATHERED),
        *(FUSED, FUSED_NONE, FUSED_FLOAT32, DENSE_HEAD, *LIGER_PER_TOKEN),
    },
    "KL": {KL, KL_BY_HAND, "liger KL", KL_HEAD, LINEAR_KL, LINEAR_KL_COMPILED, LIGER_KL, TRL_KL},
    "JSD": {JSD, "liger JSD", JSD_HEAD, "liger fused linear JSD", TRL_JSD},
}


def loss_of(contender: str) -> str | None:
    return next((loss for loss, contenders in LOSSES.items() if contender in contenders), None)


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    classes: int  # of the whole vocabulary
    contenders: tuple[str, ...]
    dtype: torch.dtype = torch.bfloat16
    ignored: bool = False  # every other token
    hidden: int = 0
    own_tokens: bool = False  # each rank has other tokens, and `tokens` counts one rank's
    frozen: bool = False  # the head's weight takes no gradient
    chunk_size: int | None = None  # of shardloss's heads
    threads: int = 1
    graph: bool = False  # replayed as a CUDA graph, which leaves the host's time out
    timed: bool = True
    beside_previous: bool = False  # takes turns with the case before, to which it is compared

    def shape(self) -> dict[str, Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {"tokens": self.tokens, "vocab": self.classes, "hidden": self.hidden, "dtype": dtype}

    def describe(self) -> str:
        hidden = f"{self.hidden} hidden x " * bool(self.hidden)
        shape = f"{self.tokens} tokens x {hidden}{self.classes} classes, {self.shape()['dtype']}"
        threads = f", {self.threads} threads" * (self.threads > 1)
        return shape + ", half ignored" * self.ignored + ", graph" * self.graph + threads

    def shrunk(self) -> "Case":
        """Return the same case at a size that only tests the benchmark itself.

        Its rows are as wide as most of `check`'s, so the two commands share compiled kernels.
        """
        tokens, classes = self.tokens.bit_length(), 4096 + self.classes % 2
        return replace(self, tokens=tokens, classes=classes, hidden=min(self.hidden, 16))


_GPU = (OURS, INPLACE, CONTEXT, COPY, TORCH, TORCH_FLOAT, EAGER, *PEERS)
_GRAPH = (OURS, INPLACE, COPY, "flash-attn", "quack")  # the others may wait for the device
_CPU = (OURS, INPLACE, CONTEXT, COPY, FLOOR, EAGER, COMPILED)
_OPTIONS = (OURS, ALL_OPTIONS, ENTROPY, SOFTCAP, COPY, LIGER_SOFTCAP)
_MEANS = (FUSED, FUSED_FLOAT32, PRODUCTS, *HEAD_PEERS)
_HEADS = (*_MEANS, POLICY, STATS_POLICY, TRL_POLICY)
_CPU_HEADS = tuple(name for name in _HEADS if not name.endswith("compiled"))
_DISTIL = (OURS, KL, REVERSE_KL, JSD, TV, IDS, TOP, COPY, KL_BY_HAND, "liger KL", "liger JSD")
_TWO_HEADS = (KL_HEAD, LINEAR_KL, TRL_KL, JSD_HEAD, TRL_JSD, "liger fused linear JSD", TV_HEAD)
_LARGE = [(8192, 131072), (8192, 128256), (8192, 50257)]
_SMALL = [(4096, 16032), (128, 262144)]


def _shapes(shapes: list[tuple[int, int]], contenders: tuple[str, ...]) -> list[Case]:
    return [
        Case(f"{tokens} x {classes}", tokens, classes, contenders) for tokens, classes in shapes
    ]


def _head(
    tokens: int, hidden: int, classes: int, dtype: torch.dtype, heads: tuple[str, ...]
) -> list[Case]:
    whole = Case(f"{tokens} x {hidden} x {classes}", tokens, classes, heads, dtype, hidden=hidden)
    half = replace(whole, name="half ignored", contenders=(FUSED,), ignored=True)
    return [whole, replace(half, beside_previous=True)]


def _sweep(hidden: int, classes: int, dtype: torch.dtype, timed: bool = True) -> list[Case]:
    name, contenders = (
        str(dtype).removeprefix("torch."),
        (FUSED, FUSED_NONE, UNFUSED, *_FUSED_PEERS),
    )
    return [
        Case(
            f"{tokens} tokens, {name}",
            tokens,
            classes,
            contenders,
            dtype,
            hidden=hidden,
            timed=timed,
        )
        for tokens in (hidden * halves // 2 for halves in (1, 2, 4, 8, 16, 32))
    ]


def _fsdp(counts: list[int], hidden: int, classes: int, dtype: torch.dtype) -> list[Case]:
    heads = Case("", 0, classes, (OWN_TOKENS, GATHERED, FSDP_STOCK), dtype, hidden=hidden)
    return [replace(heads, name=f"{n} tokens a rank", tokens=n, own_tokens=True) for n in counts]


def _sampler(tokens: int, hidden: int, classes: int, dtype: torch.dtype, rows: int) -> list[Case]:
    logits = Case("bfloat16", rows, 128256, (INPLACE, INVARIANT, SUPPORT))
    heads = (SUPPORT_HEAD, DENSE_HEAD, FUSED, FUSED_FLOAT32, TRL, TRL_SUPPORT)
    return [
        logits,
        replace(logits, name="float32", dtype=torch.float32),
        Case("heads", tokens, classes, heads, dtype, hidden=hidden),
    ]


SUITES = {
    "loss": [
        *_shapes(_LARGE, _GPU),
        Case("8192 x 50304", 8192, 50304, (OURS, COPY), beside_previous=True),
        *_shapes(_SMALL, _GPU),
        Case("8192 x 128256, half ignored", 8192, 128256, _GPU, ignored=True),
        *(replace(c, name=f"{c.name}, graph", graph=True) for c in _shapes(_SMALL, _GRAPH)),
    ],
    "options": [Case("8192 x 128256", 8192, 128256, _OPTIONS)],
    "head": _head(8192, 4096, 128256, torch.bfloat16, _HEADS),
    "sweep": _sweep(2048, 128256, torch.bfloat16),
    "fsdp": _fsdp([512, 2048, 8192, 32768], 4096, 128256, torch.bfloat16),
    "distil": [
        Case("logits", 4096, 128256, _DISTIL),
        Case("heads", 4096, 128256, _TWO_HEADS, hidden=4096),
    ],
    "sampler": _sampler(8192, 4096, 128256, torch.bfloat16, rows=8192),
    # Apart, because each shape first costs a compilation.
    "compiled": _shapes(_LARGE + _SMALL, (OURS, COPY, TORCH_COMPILED, COMPILED)),
    "cpu": [
        Case("bfloat16", 1024, 128256, _CPU),
        Case("ten times the tokens", 10240, 128256, (OURS, INPLACE, FLOOR), beside_previous=True),
        Case("float32", 1024, 128256, _CPU, torch.float32),
        Case("tiny", 8, 128, (OURS, CONTEXT, EAGER)),
    ],
    # For one rank, where a tiny call shows the host's cost without any waiting for other ranks.
    "cpu-alone": [
        Case("one thread", 1024, 128256, (OURS, INPLACE, *_OPTIONS[1:-1])),
        Case("two threads", 1024, 128256, (OURS, INPLACE), threads=2, beside_previous=True),
        Case("tiny", 8, 128, (OURS, CONTEXT, EAGER)),
    ],
    "cpu-head": _head(4096, 1024, 8192, torch.float32, _CPU_HEADS),
    "cpu-fsdp": _fsdp([32, 128, 512, 2048], 1024, 32768, torch.float32),
    "cpu-distil": [
        Case("logits", 512, 128256, _DISTIL),
        Case("heads", 2048, 8192, _TWO_HEADS, torch.float32, hidden=512),
    ],
    "cpu-sampler": _sampler(2048, 512, 32768, torch.float32, rows=1024),
    # Many processors have no fast bfloat16 products.
    "cpu-sweep": _sweep(256, 8192, torch.float32) + _sweep(256, 8192, torch.bfloat16, timed=False),
}


def one_shape(device: str) -> list[Case]:
    """What runs when no suite is named. A CPU gets a size that it finishes within minutes."""
    loss = Case("", 8192, 128256, (*_GPU, TORCH_COMPILED))
    head = replace(loss, contenders=_MEANS, hidden=4096)
    if device == "cpu":  # many processors have no fast bfloat16 products
        loss = replace(loss, tokens=256, classes=32768)
        head = replace(loss, contenders=_MEANS, hidden=256, dtype=torch.float32)
    return [replace(case, name=case.describe()) for case in (loss, head)]


def reshaped(suite: list[Case], sizes: dict[str, Any], small: bool) -> list[Case]:
    """Apply the user's sizes, and name each case by its shape. Of equal ones, the first stays."""
    found: dict[str, Case] = {}
    for case in suite:
        resized = replace(case, **sizes)
        case = resized if case.hidden else replace(resized, hidden=0)
        case = case.shrunk() if small else case
        found.setdefault(case.describe(), replace(case, name=case.describe()))
    return list(found.values())


def least_traffic(case: Case, contender: str) -> float | None:
    """What a step must read and write, in shards. Heads are bound by their products instead."""
    if case.hidden:
        return None
    reads = 4 if "KL" in contender else 6 if "JSD" in contender or contender == TV else 2
    of_loss = 1 + reads * (0.5 if case.ignored else 1)
    return {COPY: 2, FLOOR: 3, TOP: 1, SUPPORT: 1}.get(contender, of_loss)


def batches(suite: list[Case]) -> list[list[Case]]:
    """The cases that are in memory together."""
    groups: list[list[Case]] = []
    for case in suite:
        groups.append([*groups.pop(), case] if case.beside_previous else [case])
    return groups
