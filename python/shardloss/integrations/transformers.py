"""Hugging Face transformers: a loss function, and the fused head for a loaded causal LM."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import shardloss
from shardloss._contract.options import make_options
from shardloss._placement.plain import Group, process_group
from shardloss.integrations._deferred import DeferredLogits
from shardloss.integrations._sharded_modules import FusedHead, plain, shard_lookups, sharded

__all__ = ["causal_lm_loss", "use_fused_head"]


class _CausalLMLoss:
    def __init__(self, group: Group = None, head: nn.Module | None = None) -> None:
        self.group, self.head = process_group(group), head

    def __call__(
        self,
        logits: Any,
        labels: Tensor | None,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **model_arguments: Any,
    ) -> Tensor:
        if shift_labels is None:
            if labels is None:
                raise ValueError("the loss needs labels or shift_labels, got neither")
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        tokens = logits.hidden if isinstance(logits, DeferredLogits) else logits
        target = shift_labels.to(tokens.device)
        if target.numel() == tokens.shape[:-1].numel():
            target = target.reshape(tokens.shape[:-1])
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "reduction": "mean" if num_items_in_batch is None else "sum",
        }
        if isinstance(logits, DeferredLogits) and self.head is not None:
            loss = self.head(tokens, target, **logits.options(), **options)
        elif isinstance(logits, DTensor):
            loss = shardloss.cross_entropy(logits, target, **options)
        else:
            loss = shardloss.cross_entropy(
                logits, target, group=self.group, vocab_size=vocab_size, **options
            )
        # Models add plain auxiliary losses to it, and trainers gather it.
        loss = plain(loss)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CausalLMLoss":
        return _CausalLMLoss(self.group, copy.deepcopy(self.head, memo))  # groups cannot be copied


def causal_lm_loss(group: Group = None) -> Callable[..., Tensor]:
    """A `model.loss_function` for logits that are sharded over `group`, or are a DTensor.

    Plain shards are `torch.chunk`'s, as `ColwiseParallel` gives them. The loss is a plain tensor.
    """
    return _CausalLMLoss(group)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, DeferredLogits) else item for item in output)
    return type(output)(**{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)})


def _deferring(forward: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def deferring_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        labels = dict(zip(names, args, strict=False), **kwargs).get("labels")
        if labels is None or not model.training:
            return forward(model, *args, **kwargs)
        head = model.get_output_embeddings()
        head.defers = True
        try:
            return _without_logits(forward(model, *args, **kwargs))
        finally:
            head.defers = False

    return deferring_forward


def _refusal(model: nn.Module, reason: str) -> ValueError:
    return ValueError(f"use_fused_head cannot handle {type(model).__name__}: {reason}")


def _holders(model: nn.Module, wanted: nn.Module | Tensor) -> list[tuple[nn.Module, str]]:
    """The modules that hold `wanted` directly, each with its name there."""
    return [
        (module, name)
        for module in model.modules()
        for name, held in (*module.named_children(), *module.named_parameters(recurse=False))
        if held is wanted
    ]


def _checked_head(model: Any) -> nn.Linear:
    from transformers.loss.loss_utils import ForCausalLMLoss

    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if isinstance(head, FusedHead):
        raise _refusal(model, "it has the fused head already")
    if type(head) is not nn.Linear or model.config.is_encoder_decoder:
        raise _refusal(model, "it is no causal LM whose output head is a plain nn.Linear")
    if not (
        model.loss_function is ForCausalLMLoss or isinstance(model.loss_function, _CausalLMLoss)
    ):
        raise _refusal(model, "its loss_function is not the standard causal one")
    hooked = "forward" in vars(head) or head._forward_hooks or head._forward_pre_hooks
    if "forward" in vars(model) or (hooked and not isinstance(head.weight, DTensor)):
        raise _refusal(model, "hooks or wrappers would be lost; switch it before adding them")
    return head


@contextmanager
def _in_evaluation(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _probe(model: Any, head: nn.Linear) -> None:
    """Runs two tokens through the model, to see that it only scales and caps its logits."""
    seen: list[Any] = []

    def record(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        seen.append(logits)
        return torch.zeros((), device=head.weight.device)

    ids = torch.zeros((1, 2), dtype=torch.long, device=model.device)
    hook = head.register_forward_hook(lambda module, args, output: DeferredLogits(args[0]))
    loss_function, model.loss_function = model.loss_function, record
    try:
        with _in_evaluation(model):
            model(input_ids=ids, labels=ids)
    except Exception as error:
        raise _refusal(model, f"a trial pass without real logits failed ({error})") from error
    finally:
        model.loss_function = loss_function
        hook.remove()
    if len(seen) != 1 or not isinstance(seen[0], DeferredLogits):
        raise _refusal(model, "it does not pass its head's logits to loss_function once")


def _shard(model: nn.Module, head: nn.Linear, group: Group) -> None:
    mesh = group
    if not isinstance(mesh, DeviceMesh):
        mesh = DeviceMesh.from_group(process_group(group), head.weight.device.type)  # type: ignore[arg-type]
    tied = [module for module, _ in _holders(model, head.weight) if module is not head]
    for module in tied:
        if (
            not isinstance(module, nn.Embedding)
            or module.max_norm
            or module.scale_grad_by_freq
            or module.sparse
        ):
            raise _refusal(
                model, f"its head is tied to a {type(module).__name__} that cannot be sharded"
            )
    if -(-head.out_features // mesh.size()) * (mesh.size() - 1) >= head.out_features:
        raise _refusal(model, f"{head.out_features} classes would leave a rank with none")
    for parameter in list(head.parameters()):
        shard = sharded(parameter, mesh)
        for module, name in _holders(model, parameter):
            setattr(module, name, shard)
    for module in tied:
        shard_lookups(module)  # type: ignore[arg-type]


def use_fused_head(model: nn.Module, group: Group = None, *, chunk_size: int | None = None) -> None:
    """Switches a loaded causal LM to `linear_cross_entropy`, in place.

    In training mode with `labels`, the model then returns the loss and no logits. Otherwise it
    returns whole logits on every rank, so `generate()` gives the unsharded model's tokens. With
    a `group`, the head's weight, and an embedding tied to it, become one row-sharded DTensor.
    Call this before making the optimizer and before FSDP.

    Raises:
        ValueError: naming the model, if it does more to its logits than scale and cap them.
    """
    process_group(group)
    make_options(chunk_size=chunk_size)
    head = _checked_head(model)
    if not head.weight.is_meta:
        _probe(model, head)
    if group is not None and not isinstance(head.weight, DTensor):
        _shard(model, head, group)
    fused = FusedHead(head, chunk_size)
    for parent, name in _holders(model, head):
        setattr(parent, name, fused)
    # A bound method, unlike a closure, follows the model through `copy.deepcopy`.
    changes = {"forward": MethodType(_deferring(type(model).forward), model)}
    for name, value in {**changes, "loss_function": _CausalLMLoss(head=fused)}.items():
        setattr(model, name, value)
