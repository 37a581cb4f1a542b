"""The patch to `Trainer` and accelerate, which offer a model no hooks.

It leaves other models alone. Each wrapper names the lines that it relies on, which for `Trainer`
are in transformers 5.27's `trainer.py`.
"""

import functools
import importlib.util
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from shardloss.integrations._patch import Function, Misfit, Patch
from shardloss.integrations._status import report
from shardloss.integrations.transformers._head import is_fsdp_unit, linears
from shardloss.integrations.transformers._loss import CausalLMLoss, calls_loss_function
from shardloss.integrations.transformers._modules import ShardedHead
from shardloss.integrations.transformers._requests import switched
from shardloss.integrations.transformers._sharding import MODE, gather, given_mesh, shard

_TRAINER = "transformers.trainer:Trainer"


def _check_sharding(call: Function, self: Any) -> None:
    """Refuse a head whose sharding the trainer would not keep.

    `__init__` has `self.model = model`, then `self.create_accelerator_and_postprocess()`.
    """
    call()
    for model in () if self.model is None else self.model.modules():
        if (mesh := given_mesh(model)) is None:
            continue
        if MODE not in vars(model) and mesh.size() > 1:
            raise ValueError(
                "Trainer cannot run a model whose head use_fused_head sharded over a group: it "
                "would give the group's ranks different batches. Load the model with "
                "distributed_config=DistributedConfig(tp_size=...), and call use_fused_head(model) "
                "without a group. Or keep the group, and write the loop yourself"
            )
        if MODE in vars(model) and not self.accelerator.is_fsdp2:
            raise ValueError(
                "Trainer can keep a data_parallel head sharded only with FSDP2. Pass it fsdp=True "
                "and fsdp_config={'version': 2}, or write the loop yourself"
            )


def _can_smooth(model: Any) -> bool:
    """Return whether a switched model's loss can do the work of the trainer's smoother."""
    # The smoother drops a mixture of experts' auxiliary loss, which the model would add.
    adds_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
    is_ours = isinstance(model.loss_function, CausalLMLoss)
    # A cross-entropy in the model's own code may shift and divide otherwise than the smoother.
    return is_ours and calls_loss_function(model) and not adds_loss


def _compute_loss(call: Function, self: Any, model: nn.Module) -> Any:
    """With a `label_smoother`, `compute_loss` has `labels = inputs.pop("labels")`."""
    forward = self.label_smoother and not self.compute_loss_func and switched(model)
    if not forward or not _can_smooth(forward.model):
        return call()
    patch = Patch().set(forward.model.loss_function, "label_smoothing", self.label_smoother.epsilon)
    with patch.set(self, "label_smoother", None):
        return call()


def _predict(call: Function, self: Any, model: nn.Module, prediction_loss_only: bool) -> Any:
    """`prediction_step` has `if prediction_loss_only: return (loss, None, None)`."""
    forward = prediction_loss_only and switched(model)
    # A subclass's `compute_loss` may read the logits.
    if not forward or self.compute_loss.__qualname__ != "Trainer.compute_loss":
        return call()
    with Patch().set(forward, "eval_logits", False):
        return call()


def _load(call: Function, fsdp_plugin: Any, accelerator: Any, model: nn.Module) -> Any:
    """`_load_from_checkpoint` and `_load_best_model` call `load_fsdp_model(...)`.

    PyTorch loads a full state dict onto one device, and `cpu_offload` does not move the head.
    """
    if type(fsdp_plugin.cpu_offload).__name__ != "CPUOffloadPolicy":
        return call()
    heads = nn.ModuleList(
        head for head in model.modules() if isinstance(head, ShardedHead) and head.data_parallel
    ).cpu()
    try:
        return call()
    finally:
        heads.to(accelerator.device)


def _fsdp_mesh(state: Any) -> Any:
    if state.device_mesh is None:
        return init_device_mesh(state.device.type, (dist.get_world_size(),))
    return state.device_mesh[tuple(state.parallelism_config.fsdp_dim_names)]


def _prepare(call: Function, accelerator: Any, model: nn.Module) -> Any:
    """Shard a `data_parallel` head as FSDP2 wraps the model.

    accelerate 1.16's `_prepare_fsdp2` has `model = fsdp2_prepare_model(self, model)`. By its first
    call of `fully_shard`, that has made the float32 master weights and saved any that rank 0 alone
    has. So has the function that axolotl puts in its place.
    """
    owners: list[Any] = [module for module in model.modules() if MODE in vars(module)]
    if not owners or is_fsdp_unit(getattr(model, "_orig_mod", model)):
        return call()
    for owner in filter(given_mesh, owners):  # accelerate's mesh replaces the caller's group
        if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
            raise ValueError(
                "with cpu_ram_efficient_loading, only rank 0 has the head's weight. Call "
                "use_fused_head without a group, and accelerate's mesh will be used"
            )
        gather(owner)
        del owner.resize_token_embeddings, owner.save_pretrained
    heads = nn.ModuleList()

    def without_heads(call: Function, ignored_params: Any) -> Any:
        for owner in () if heads else owners:
            shard(owner, _fsdp_mesh(accelerator.state))
            heads.extend(linears(owner.get_output_embeddings()))
        return call(ignored_params={*heads.parameters(), *(ignored_params or ())})

    with Patch().replace("torch.distributed.fsdp", "fully_shard", without_heads):
        prepared = call()
    heads.to(accelerator.device)  # with `cpu_offload`, loading leaves them on the host
    return prepared


def trainer_patch() -> Patch:
    patch = Patch()
    if importlib.util.find_spec("accelerate"):  # or there is no `Trainer` either
        patch.replace(_TRAINER, "create_accelerator_and_postprocess", _check_sharding)
        patch.replace(_TRAINER, "compute_loss", _compute_loss)
        patch.replace(_TRAINER, "prediction_step", _predict)
        patch.replace("transformers.trainer", "load_fsdp_model", _load)
        patch.replace("accelerate.accelerator", "fsdp2_prepare_model", _prepare)
    return patch


@functools.cache
def patch_trainer() -> None:
    try:
        trainer_patch().apply()
    except Misfit as error:  # the head itself does not need the patch
        report(f"Trainer's smoothing, evaluation and FSDP2 ignore the fused head. {error}")
