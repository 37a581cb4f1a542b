"""What the benchmark measures: each suite's shapes and contenders."""

from dataclasses import dataclass, replace

import torch

OURS, INPLACE, CONTEXT = "shardloss", "shardloss, in place", "shardloss.loss_parallel"
EAGER, COMPILED = "torch loss_parallel", "torch loss_parallel, compiled"
COPY, FLOOR = "device copy", "one read and one clone"
PEERS = ("liger", "liger vocab-parallel", "flash-attn", "quack", "transformer-engine")
ALL_OPTIONS, ENTROPY = "shardloss, all options", "shardloss token_stats, entropy"
SOFTCAP, LIGER_SOFTCAP = "shardloss, soft cap", "liger, soft cap"
FUSED, PRODUCTS = "shardloss fused head", "three bare products"
HEADS = (
    FUSED,
    PRODUCTS,
    "linear + shardloss",
    "linear + torch loss_parallel",
    "F.linear_cross_entropy",
    "liger fused linear",
)


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    classes: int  # of the whole vocabulary
    contenders: tuple[str, ...]
    dtype: torch.dtype = torch.bfloat16
    ignored: bool = False  # every other token
    hidden: int = 0
    threads: int = 1
    beside_previous: bool = False  # takes turns with the case before, to which it is compared

    def shrunk(self) -> "Case":
        """The same case at a size that only tests the benchmark itself."""
        return replace(self, tokens=8, classes=64 + self.classes % 2, hidden=min(self.hidden, 16))


_GPU = (OURS, INPLACE, CONTEXT, COPY, EAGER, *PEERS, COMPILED)
_CPU = (OURS, INPLACE, CONTEXT, FLOOR, EAGER, COMPILED)
_OPTIONS = (OURS, ALL_OPTIONS, ENTROPY, SOFTCAP, LIGER_SOFTCAP)

SUITES = {
    "loss": [
        Case("8192 x 131072", 8192, 131072, _GPU),
        Case("8192 x 128256", 8192, 128256, _GPU),
        Case("8192 x 50257", 8192, 50257, _GPU),
        Case("8192 x 50304", 8192, 50304, (OURS, COPY), beside_previous=True),
        Case("4096 x 16032", 4096, 16032, _GPU),
        Case("128 x 262144", 128, 262144, _GPU),
        Case("8192 x 128256, half ignored", 8192, 128256, _GPU, ignored=True),
    ],
    "options": [Case("8192 x 128256", 8192, 128256, _OPTIONS)],
    "head": [
        Case("8192 x 4096 x 128256", 8192, 128256, HEADS, hidden=4096),
        Case("8192 x 4096 x 16032", 8192, 16032, HEADS, hidden=4096),
        Case("ten times the tokens", 81920, 16032, (FUSED,), hidden=4096),
    ],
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
    "cpu-head": [
        Case("4096 x 1024 x 8192", 4096, 8192, HEADS, torch.float32, hidden=1024),
        Case("ten times the tokens", 40960, 8192, (FUSED,), torch.float32, hidden=1024),
    ],
}


def batches(suite: str) -> list[list[Case]]:
    """The cases that are in memory together."""
    groups: list[list[Case]] = []
    for case in SUITES[suite]:
        groups.append([*groups.pop(), case] if case.beside_previous else [case])
    return groups
