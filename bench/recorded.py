"""Times of forward plus backward in bfloat16 that others measured on GPUs, to test the estimate."""

from typing import NamedTuple

import checkout  # noqa: F401

from shardloss._bench.cases import LINEAR, TORCH_FLOAT, Case

CREDIT = (
    "The records are the Liger-Kernel project's (github.com/linkedin/Liger-Kernel), from "
    "benchmark/data/ at the commit given. They were made with older releases than the estimates, "
    "which are for an H100 in every row."
)
LIGER_FLOAT32_SUM = "liger fused linear, accum_dtype=torch.float32"


class Record(NamedTuple):
    contender: str
    case: Case
    gpu: str
    commit: str
    ms: float


def _on_logits(contender: str, commit: str, times: dict[int, float]) -> list[Record]:
    return [
        Record(contender, Case(f"{contender}, 8192 x {vocab}", 8192, vocab, ()), "H100", commit, ms)
        for vocab, ms in times.items()
    ]


def _on_head(contender: str, gpu: str, commit: str, times: dict[int, float]) -> list[Record]:
    cases = [Case(f"{contender}, {n} x 4096 x 128256", n, 128256, (), hidden=4096) for n in times]
    return [Record(contender, case, gpu, commit, times[case.tokens]) for case in cases]


RECORDS = [
    *_on_logits(TORCH_FLOAT, "7097ab9c", {16384: 2.14, 131072: 19.93}),
    # They timed LigerMegatronCrossEntropy, which is this loss with other defaults for smoothing.
    *_on_logits("liger vocab-parallel", "ead96b61", {16384: 1.05, 131072: 7.96}),
    *_on_head(LINEAR, "H100", "99f0bcea", {4096: 20.35, 8192: 40.53, 32768: 168.98}),
    *_on_head(LIGER_FLOAT32_SUM, "H200", "8ca11b28", {4096: 73.26, 8192: 80.64}),
]
