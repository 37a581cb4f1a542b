"""What the benchmark measures: each suite's shapes and contenders."""

import torch

from shardloss._bench.contenders import named
from shardloss._bench.inputs import Case

_OURS = named("shardloss", "shardloss, in place")
_LOSSES = _OURS + named(
    "shardloss.loss_parallel",
    "device copy",
    "F.cross_entropy",
    "F.cross_entropy, .float()",
    "torch loss_parallel",
    "liger",
    "liger vocab-parallel",
    "flash-attn*",
    "quack",
    "transformer-engine",
)
# The others may wait for the device.
_IN_GRAPHS = _OURS + named("device copy", "flash-attn", "quack")
_ON_CPU = _OURS + named(
    "shardloss.loss_parallel", "device copy", "one read and one clone", "torch loss_parallel*"
)
_OPTIONS = named(
    "shardloss, all options", "shardloss token_stats, entropy", "shardloss, soft cap", "device copy"
)
_COMPILED = named(
    "shardloss", "device copy", "F.cross_entropy*compiled", "torch loss_parallel, compiled"
)
FUSED_PEERS = named(
    "F.linear_cross_entropy*",
    "liger fused linear",
    "liger fused linear, chunk*",
    "cut cross-entropy*",
    "trl chunked head",
)
_ALL_FUSED_PEERS = FUSED_PEERS + named("liger tensor-parallel head*")
_MEANS = named(
    "shardloss fused head",
    "shardloss fused head, float32 logits",
    "shardloss fused head, fp8_backward=True",
    "three bare products",
    "linear + shardloss",
    "F.linear + F.cross_entropy*",
    "F.linear + torch loss_parallel*",
    *_ALL_FUSED_PEERS,
)
_HEADS = _MEANS + named("*, policy")
_UNCOMPILED_HEADS = tuple(name for name in _HEADS if not name.endswith("compiled"))
_DISTILLATION = named(
    "shardloss",
    "shardloss, * KL",
    "shardloss, JSD",
    "shardloss, TV",
    "shardloss, 64 ids",
    "shardloss, top 64",
    "device copy",
    "KL from DTensor log_softmax",
    "liger KL",
    "liger JSD",
)
_TWO_HEADS = named(
    "shardloss two heads*",
    "F.linear + log_softmax, KL",
    "trl chunked KL",
    "trl chunked JSD",
    "liger fused linear JSD",
)
_SAMPLER = named("shardloss, *in place", "shardloss, 8 kept ids")
_SAMPLER_HEADS = named(
    "shardloss linear_token_stats, 8 kept ids",
    "shardloss linear_token_stats",
    "shardloss fused head",
    "shardloss fused head, float32 logits",
    "trl chunked head",
    "trl chunked head, 8 support_ids",
)
_LARGE = [(8192, 0, 131072), (8192, 0, 128256), (8192, 0, 50257)]
_SMALL = [(4096, 0, 16032), (128, 0, 262144)]
_TINY = Case(8, 0, 128, named("shardloss", "shardloss.loss_parallel", "torch loss_parallel"))


def _with_half_ignored(case: Case) -> list[Case]:
    ours = named("shardloss fused head")
    return [case, case._replace(contenders=ours, ignored=True, beside_previous=True)]


def _sweep(hidden: int, vocab: int, dtype: torch.dtype, timed: bool = True) -> list[Case]:
    ours = "shardloss fused head", "shardloss fused head, none", "linear + shardloss"
    counts = [hidden // 2 << doublings for doublings in range(6)]
    return [Case(n, hidden, vocab, ours + _ALL_FUSED_PEERS, dtype, timed=timed) for n in counts]


def _fsdp(counts: list[int], hidden: int, vocab: int, dtype: torch.dtype) -> list[Case]:
    heads = named("shardloss data_parallel", "FSDP2*")
    return [Case(tokens, hidden, vocab, heads, dtype, own_tokens=True) for tokens in counts]


def _sampler(tokens: int) -> list[Case]:
    return [Case(tokens, 0, 128256, _SAMPLER, dtype) for dtype in (torch.bfloat16, torch.float32)]


SUITES = {
    "loss": [
        *(Case(*shape, _LOSSES) for shape in _LARGE),
        Case(8192, 0, 50304, named("shardloss", "device copy"), beside_previous=True),
        *(Case(*shape, _LOSSES) for shape in _SMALL),
        Case(8192, 0, 128256, _LOSSES, ignored=True),
        *(Case(*shape, _IN_GRAPHS, graph=True) for shape in _SMALL),
    ],
    "options": [Case(8192, 0, 128256, named("shardloss", *_OPTIONS, "liger, soft cap"))],
    "head": _with_half_ignored(Case(8192, 4096, 128256, _HEADS)),
    "sweep": _sweep(2048, 128256, torch.bfloat16),
    "fsdp": _fsdp([512, 2048, 8192, 32768], 4096, 128256, torch.bfloat16),
    "distil": [Case(4096, 0, 128256, _DISTILLATION), Case(4096, 4096, 128256, _TWO_HEADS)],
    "sampler": [*_sampler(8192), Case(8192, 4096, 128256, _SAMPLER_HEADS)],
    # Apart, because each shape first costs a compilation.
    "compiled": [Case(*shape, _COMPILED) for shape in _LARGE + _SMALL],
    "cpu": [
        Case(1024, 0, 128256, _ON_CPU),
        Case(10240, 0, 128256, (*_OURS, "one read and one clone"), beside_previous=True),
        Case(1024, 0, 128256, _ON_CPU, torch.float32),
        _TINY,
    ],
    # For one rank, where a tiny call shows the host's cost without any waiting for other ranks.
    "cpu-alone": [
        Case(1024, 0, 128256, _OURS + _OPTIONS),
        Case(1024, 0, 128256, _OURS, threads=2, beside_previous=True),
        _TINY,
    ],
    # Many processors have no fast bfloat16 matmuls.
    "cpu-head": _with_half_ignored(Case(4096, 1024, 8192, _UNCOMPILED_HEADS, torch.float32)),
    "cpu-sweep": _sweep(256, 8192, torch.float32) + _sweep(256, 8192, torch.bfloat16, timed=False),
    "cpu-fsdp": _fsdp([32, 128, 512, 2048], 1024, 32768, torch.float32),
    "cpu-distil": [
        Case(512, 0, 128256, _DISTILLATION),
        Case(2048, 512, 8192, _TWO_HEADS, torch.float32),
    ],
    "cpu-sampler": [*_sampler(1024), Case(2048, 512, 32768, _SAMPLER_HEADS, torch.float32)],
}

_ALL_LOSSES = _LOSSES + named("F.cross_entropy*compiled")
# What runs on each device when no suite is named. A CPU finishes its size within minutes.
DEFAULTS = {
    "cuda": [Case(8192, 0, 128256, _ALL_LOSSES), Case(8192, 4096, 128256, _MEANS)],
    "cpu": [Case(256, 0, 32768, _ALL_LOSSES), Case(256, 256, 32768, _MEANS, torch.float32)],
}
