"""Other libraries' losses and heads. One that is not installed is skipped."""

import importlib.util
import pkgutil
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardloss._bench.contenders.registry import contender, variant
from shardloss._bench.inputs import Inputs, TimedStep, policy_loss

_LIGER = "liger_kernel.transformers.functional"
_TRL_CHUNK = 32768  # classes, as its trainers ask for


def _load(path: str, inputs: Inputs, *needs: str) -> Any:
    """Import `module:name`, and skip the contender unless the case has what it needs."""
    function = pkgutil.resolve_name(path)
    inputs.need(*needs)
    return function


def _on_one_gpu(path: str, inputs: Inputs, *teacher: Tensor, **settings: Any) -> TimedStep:
    """Return the step of a function that takes its arguments as shardloss does."""
    loss = _load(path, inputs, "a GPU", "one rank")
    return inputs.step(loss, *inputs.operands, *teacher, inputs.target, **settings)


@contender("liger")
@contender("liger, soft cap", loss=None, softcap=30.0)
def _liger(inputs: Inputs, **settings: Any) -> TimedStep:
    return _on_one_gpu(f"{_LIGER}:liger_cross_entropy", inputs, **settings)


@variant("liger fused linear")
@variant("liger fused linear", accum_dtype=torch.float32)
@variant("liger fused linear", chunk_mem_const=4)
@variant("liger fused linear", chunk_mem_const=8, accum_dtype=torch.float32)
@variant("liger fused linear", reduction="none")
@variant("liger fused linear", reduction="none", chunk_mem_const=4)
def _liger_head(inputs: Inputs, **settings: Any) -> TimedStep:
    return _on_one_gpu(f"{_LIGER}:liger_fused_linear_cross_entropy", inputs, **settings)


@contender("liger vocab-parallel")
def _liger_sharded(inputs: Inputs) -> TimedStep:
    path = "liger_kernel.transformers.vocab_parallel_cross_entropy:LigerVocabParallelCrossEntropy"
    loss = _load(path, inputs, "a GPU", "equal shards")()
    return inputs.step(loss, inputs.shard.unsqueeze(1), inputs.target[:, None], inputs.group)


@variant("liger tensor-parallel head")
@variant("liger tensor-parallel head", accum_dtype=torch.float32)
def _liger_sharded_head(inputs: Inputs, **settings: Any) -> TimedStep:
    """It takes no chunk size."""
    module = "liger_kernel.ops.fused_linear_scaled_cross_entropy"
    path = f"{module}:LigerFusedLinearScaledCrossEntropyTPFunction.apply"
    head = _load(path, inputs, "a GPU", "equal shards")
    return inputs.step(head, *inputs.operands, inputs.target, inputs.mesh.get_group(), **settings)


@contender("liger KL", "KL", passes=5, function="kl_div", reduction="batchmean", log_target=True)
@contender("liger JSD", "JSD", passes=7, function="jsd")
def _liger_divergence(inputs: Inputs, function: str, **settings: Any) -> TimedStep:
    """Its kernels take log-probabilities."""
    loss = _load(f"{_LIGER}:liger_{function}", inputs, "a GPU", "one rank")
    pair = inputs.operands + inputs.teacher()
    return inputs.step(
        lambda: loss(*(logits.log_softmax(-1, torch.float32) for logits in pair), **settings)
    )


@contender("liger fused linear JSD, jsd_beta=0", "KL", jsd_beta=0.0)
@contender("liger fused linear JSD", "JSD")
def _liger_two_heads(inputs: Inputs, **settings: Any) -> TimedStep:
    return _on_one_gpu(f"{_LIGER}:liger_fused_linear_jsd", inputs, *inputs.teacher(), **settings)


@variant("cut cross-entropy")
@variant("cut cross-entropy", filter_eps=None)
def _cut(inputs: Inputs, **settings: Any) -> TimedStep:
    """As it comes, it drops the blocks of the logits' gradient whose entries are all small."""
    inputs.need("a 16-bit dtype")
    return _on_one_gpu("cut_cross_entropy:linear_cross_entropy", inputs, **settings)


@contender("quack")
def _quack(inputs: Inputs) -> TimedStep:
    return _on_one_gpu("quack.cross_entropy:cross_entropy", inputs)


@cache
def _flash_attn_loss() -> Any:
    """Load the file by its path, since importing the package would need its CUDA extension."""
    package = importlib.util.find_spec("flash_attn")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(name="flash_attn")
    path = package.origin.replace("__init__.py", "ops/triton/cross_entropy.py")
    spec: Any = importlib.util.spec_from_file_location("flash_attn_cross_entropy", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.cross_entropy_loss


@variant("flash-attn")
@variant("flash-attn", inplace_backward=True)
def _flash_attn(inputs: Inputs, **settings: Any) -> TimedStep:
    loss = partial(_flash_attn_loss(), process_group=inputs.group, **settings)
    inputs.need("a GPU", "equal shards")
    return inputs.step(lambda: loss(inputs.shard, inputs.target)[0])


@contender("transformer-engine")
def _transformer_engine(inputs: Inputs) -> TimedStep:
    path = "transformer_engine.pytorch.cross_entropy:parallel_cross_entropy"
    loss = _load(path, inputs, "a GPU", "equal shards")
    arguments = inputs.shard.unsqueeze(0), inputs.target[None]
    return inputs.step(loss, *arguments, reduce_loss=True, dist_process_group=inputs.group)


@contender("trl chunked head")
@contender("trl chunked head, policy", loss=None, outputs=("entropy",))
@contender("trl chunked head, 8 support_ids", loss=None, kept=True)
def _trl_head(inputs: Inputs, outputs: tuple[str, ...] = (), kept: bool = False) -> TimedStep:
    head = _load("trl.kernels:ChunkedLogProbFunction.apply", inputs, "one rank")
    chunk = min(_TRL_CHUNK, inputs.case.vocab)
    support = inputs.support() if kept else None
    rollout = inputs.rollout()

    def losses() -> Tensor:
        logprob, entropy, *_ = head(
            *inputs.operands, None, inputs.target, 1.0, chunk, None, 1.0, outputs, support
        )
        return policy_loss(logprob, entropy, *rollout) if outputs else -logprob

    return inputs.step(losses)


@contender("trl chunked KL", "KL", beta=0.0)
@contender("trl chunked JSD", "JSD", beta=0.5)
def _trl_two_heads(inputs: Inputs, beta: float) -> TimedStep:
    path = "trl.kernels.chunked_divergence:ChunkedDivergenceFunction.apply"
    loss = _load(path, inputs, "one rank")
    teacher = inputs.teacher()
    return inputs.step(lambda: loss(*inputs.operands, None, *teacher, None, beta)[0])


@contender("shardloss FusedHeadLoss, in torchtitan", loss=None, fused=True)
@contender("torchtitan, chunked", loss=None)
@contender("torchtitan, chunked and compiled", loss=None, compile=True)
def _torchtitan(inputs: Inputs, fused: bool = False, compile: bool = False) -> TimedStep:
    """Call its loss with its own head, as under tensor parallelism. Llama 3 compiles the loss."""
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
    from torchtitan.distributed.local_compile import LocalCompileConfig
    from torchtitan.distributed.spmd_types import set_current_spmd_mesh
    from torchtitan.models.common.linear import Linear

    from shardloss.integrations.torchtitan import FusedHeadLoss

    size = {"global_vocab_size": inputs.case.vocab}
    chunked = ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(**size))
    loss_fn = (FusedHeadLoss.Config(**size) if fused else chunked).build()
    LocalCompileConfig(regions=["loss"] if compile else []).apply()
    with torch.device("meta"):
        head = Linear.Config(in_features=inputs.case.hidden, out_features=len(inputs.shard)).build()
    head.weight = torch.nn.Parameter(inputs.shard)
    head.weight.grad_dtype = torch.float32  # as FSDP sets it for torchtitan's float32 reduction
    loss_fn.set_lm_head(head)
    mesh = DeviceMesh("cuda", inputs.mesh.mesh.view(1, 1, -1), mesh_dim_names=("dp", "cp", "tp"))

    def step() -> None:
        with set_current_spmd_mesh(mesh):
            loss_fn(inputs.hidden, inputs.target)[0].backward()
        head.weight.grad = inputs.hidden.grad = None

    return step
