"""The kernels that walk whole rows, launched without a call around them.

`machine_code.py` counts their instructions, and `tune.py` times them.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from shardloss._buffer.options import Options, make_options
from shardloss._buffer.plan import make_plan, parts_for
from shardloss._buffer.tensors import Targets, Upstream
from shardloss._loss import passes
from shardloss._loss.call import Call
from shardloss.triton_kernels import Kernels


class Setup(NamedTuple):
    """What decides how the kernels are compiled and launched."""

    options: Options
    dtype: torch.dtype = torch.bfloat16
    width: int = 131072
    stride: int = 1
    weighted: bool = False
    rows: int = 2
    narrowed: bool = False  # float32 logits get a bfloat16 gradient, as in a head
    world: int = 8
    parts: int | None = None  # of a row. By default they follow from the rows


def _loss(**options: Any) -> Setup:
    return Setup(make_options(**options))


_stats = partial(_loss, kind="token_stats")
_pair = partial(_loss, kind="distillation")
SETUPS = {
    "plain": _loss(),
    "plain, one rank": Setup(Options(), world=1),
    "plain, float16": Setup(Options(), torch.float16),
    "plain, float32": Setup(Options(), torch.float32),
    "smoothing": _loss(label_smoothing=0.1),
    "soft cap": _loss(softcap=30.0),
    "all loss options": _loss(label_smoothing=0.1, z_loss=1e-4, logit_scale=0.5, softcap=30.0),
    "entropy": _stats(entropy=True),
    "entropy and argmax": _stats(entropy=True, argmax=True),
    "invariant": _stats(invariant=True),
    "invariant, entropy": _stats(invariant=True, entropy=True),
    "invariant, soft cap": _stats(invariant=True, softcap=30.0),
    "top-k": _loss(kind="top_k", k=64),
    "forward KL": _pair(beta=0.0),
    "reverse KL": _pair(beta=1.0),
    "TV": _pair(divergence="tv"),
    "acceptance": _pair(divergence="acceptance"),
    "JSD": _pair(beta=0.5),
    "forward KL with both soft caps": _pair(beta=0.0, softcap=30.0, teacher_softcap=30.0),
    "JSD with both soft caps": _pair(beta=0.5, softcap=30.0, teacher_softcap=30.0),
}


class KernelRun:
    """A variant's random tensors, on the default device."""

    def __init__(self, setup: Setup) -> None:
        options, dtype, width, stride, weighted, rows, narrowed, world, parts = setup
        self.plan = make_plan(options, width, parts or parts_for(rows), rank=0, world=world)
        self.logits, teacher, self.out = (
            torch.randn(rows, width * stride, dtype=of_tensor)[:, ::stride]
            for of_tensor in (dtype, dtype, torch.bfloat16 if narrowed else dtype)
        )
        targets = Targets(torch.randint(width, (rows,)), torch.ones(width) if weighted else None)
        is_pair = options.kind == "distillation"
        self.call = Call(options, targets, teacher=teacher if is_pair else None)
        ones = torch.ones(rows)
        self.upstream = Upstream(ones, entropy=ones if options.entropy else None)

    def make_kernels(self) -> Kernels:
        """Each kernel takes its tuning when it is first launched."""
        return Kernels(self.plan, self.logits.dtype, self.logits.device)

    def launch(self, kernels: Kernels) -> None:
        """Take the loss's forward and backward pass, without their collectives."""
        saved = passes.forward(self.call, kernels, self.logits, None).saved
        if not self.plan.options.k:
            passes.backward(self.call, kernels, self.logits, self.out, saved, self.upstream)
