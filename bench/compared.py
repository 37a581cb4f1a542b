"""The calls that `roofline.py` estimates: each one's floor, and who contends in it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import checkout  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from shardloss._commands.bench import cases, distil_contenders, head_contenders
from shardloss._commands.bench.contenders import CONTENDERS
from shardloss._commands.bench.inputs import Inputs, Step

OURS = "shardloss"
Contender = Callable[[Inputs], Step]


class Call(NamedTuple):
    """Its floor is its matrix products, plus the least passes over its logits."""

    title: str
    products: int  # of tokens x hidden x classes; a call without any takes logits
    bytes_per_logit: int  # or per pair of them, with a teacher
    ours: Contender
    peers: dict[str, Contender]
    frozen: bool = False


def _float32_logits(inputs: Inputs, hidden: Tensor, weight: Tensor) -> Tensor:
    """A sharded head's logits, rounded and then widened as in a stock model."""
    shape = torch.Size((inputs.case.tokens, inputs.case.classes))
    local = F.linear(hidden, weight).float()
    return DTensor.from_local(local, inputs.mesh, [Shard(1)], shape=shape, stride=(shape[1], 1))


def _torch_head(inputs: Inputs) -> Step:
    step = inputs.step(lambda w, t: F.cross_entropy(_float32_logits(inputs, inputs.hidden, w), t))

    def in_context() -> Tensor:
        with loss_parallel():
            loss: Tensor = step()
        return loss

    return in_context


def _torch_kl(inputs: Inputs) -> Step:
    """DTensor gathers the classes for `log_softmax`."""
    teacher = inputs.hidden.detach(), inputs.original

    def loss(weight: Tensor, _: Tensor) -> Tensor:
        heads = teacher, (inputs.hidden, weight)
        p, q = (_float32_logits(inputs, *head).log_softmax(-1) for head in heads)
        return (p.exp() * (p - q)).sum(-1).mean()

    return inputs.step(loss)


def _torchtitan(kind: str, inputs: Inputs) -> Step:
    """Its loss interface with its own head, as under tensor parallelism. Llama 3 compiles it."""
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.distributed.local_compile import apply_local_compile
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh
    from torchtitan.models.common.linear import Linear

    from shardloss.integrations.torchtitan import FusedHeadLoss

    size = {"global_vocab_size": inputs.case.classes}
    chunked = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(**size))
    loss_fn = (FusedHeadLoss.Config(**size) if kind == "fused" else chunked).build()
    apply_local_compile(["loss"] * (kind == "compiled"))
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


def _named(*names: str) -> dict[str, Contender]:
    return {name: CONTENDERS[name] for name in names}


_TORCH_HEAD = {"linear + torch loss_parallel": _torch_head}
_PER_TOKEN = _TORCH_HEAD | _named("liger tensor-parallel head", cases.TRL)
_TORCHTITAN: dict[str, Contender] = {
    "torchtitan, FusedHeadLoss": partial(_torchtitan, "fused"),
    "torchtitan, chunked": partial(_torchtitan, "eager"),
    "torchtitan, chunked and compiled": partial(_torchtitan, "compiled"),
}
_logprobs = head_contenders.logprobs

CALLS = {
    "loss": Call(
        "Plain loss",
        products=0,
        bytes_per_logit=6,
        ours=CONTENDERS[cases.OURS],
        peers=_named(cases.TORCH, cases.EAGER, "liger", "liger vocab-parallel"),
    ),
    "mean": Call(
        "Mean",
        products=3,
        bytes_per_logit=6,
        ours=CONTENDERS[cases.FUSED],
        peers=_TORCH_HEAD | _named(*cases.HEAD_PEERS) | _TORCHTITAN,
    ),
    "mean32": Call(
        "Mean, float32 logits",
        products=3,
        bytes_per_logit=10,
        ours=CONTENDERS[cases.FUSED_FLOAT32],
        peers={},
    ),
    "stats": Call(
        "Statistics, float32", products=4, bytes_per_logit=10, ours=_logprobs, peers=_PER_TOKEN
    ),
    "frozen": Call(
        "Frozen head's statistics, float32",
        products=2,
        bytes_per_logit=10,
        ours=_logprobs,
        peers=_PER_TOKEN,
        frozen=True,
    ),
    "kl": Call(
        "KL, float32",
        products=4,
        bytes_per_logit=18,
        ours=partial(distil_contenders.two_heads, 0.0),
        peers={
            "linear + DTensor log_softmax": _torch_kl,
            "liger fused linear JSD, beta 0": partial(distil_contenders.liger_heads, 0.0),
            **_named(cases.TRL_KL),
        },
    ),
}
