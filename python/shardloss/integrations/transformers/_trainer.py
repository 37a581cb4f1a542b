"""The patches to `Trainer`, which offers a model no hooks. They leave other models alone.

Each names the line of transformers 5.27's `trainer.py` that it relies on.
"""

import functools
import importlib.util
from typing import Any

from shardloss.integrations._overriding import overridden
from shardloss.integrations.transformers import _accelerate
from shardloss.integrations.transformers._data_parallel import setting
from shardloss.integrations.transformers._head import switched
from shardloss.integrations.transformers._loss import CausalLMLoss, calls_loss_function
from shardloss.integrations.transformers._modules import ShardedHead
from shardloss.integrations.transformers._sharding import own_mesh


def _check_sharding(stock: Any, trainer: Any) -> None:
    """`__init__` has `self.model = model`, then `self.create_accelerator_and_postprocess()`."""
    stock(trainer)
    for model in () if trainer.model is None else trainer.model.modules():
        if (mesh := own_mesh(model)) is None:
            continue
        if setting(model) is None and mesh.size() > 1:
            raise ValueError(
                "Trainer cannot run a model whose head use_fused_head sharded over a group: it "
                "would give the group's ranks different batches. Load the model with "
                "distributed_config=DistributedConfig(tp_size=...), and call use_fused_head(model) "
                "without a group. Or keep the group, and write the loop yourself"
            )
        if setting(model) is not None and not trainer.accelerator.is_fsdp2:
            raise ValueError(
                "Trainer can keep a data_parallel head sharded only with FSDP2. Pass it fsdp=True "
                "and fsdp_config={'version': 2}, or write the loop yourself"
            )


def _smoothing_loss(trainer: Any, model: Any) -> Any:
    """Return the switched model's loss, if it can do the work of the trainer's smoother."""
    if trainer.label_smoother is None or trainer.compute_loss_func is not None:
        return None
    if (forward := switched(model)) is None:
        return None
    model = forward.model
    # The smoother drops a mixture of experts' auxiliary loss, which the model would add.
    adds_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
    # A cross-entropy in the model's own code may shift and divide otherwise than the smoother.
    if adds_loss or not calls_loss_function(model):
        return None
    return model.loss_function if isinstance(model.loss_function, CausalLMLoss) else None


def _compute_loss(stock: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """With a `label_smoother`, `compute_loss` has `labels = inputs.pop("labels")`."""
    if (loss := _smoothing_loss(trainer, model)) is None:
        return stock(trainer, model, *args, **kwargs)
    smoothing = loss, "label_smoothing", trainer.label_smoother.epsilon
    with overridden([smoothing, (trainer, "label_smoother", None)]):
        return stock(trainer, model, *args, **kwargs)


def _load(stock: Any, plugin: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`_load_from_checkpoint` and `_load_best_model` call `load_fsdp_model(...)`.

    PyTorch loads a full state dict onto one device, and `cpu_offload` does not move the head.
    """
    offloads = type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
    heads = [each for each in model.modules() if isinstance(each, ShardedHead)] if offloads else []
    heads = [each.cpu() for each in heads if each.data_parallel]
    try:
        return stock(plugin, accelerator, model, *args, **kwargs)
    finally:
        for head in heads:
            head.to(accelerator.device)


def _wrap(owner: Any, name: str, wrapper: Any) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *a, **k: wrapper(stock, *a, **k)))


@functools.cache
def patch() -> None:
    if importlib.util.find_spec("accelerate") is None:  # then there is no `Trainer` either
        return
    trainer = importlib.import_module("transformers.trainer")
    _wrap(trainer.Trainer, "create_accelerator_and_postprocess", _check_sharding)
    _wrap(trainer.Trainer, "compute_loss", _compute_loss)
    _wrap(trainer, "load_fsdp_model", _load)
    _accelerate.patch()
