"""PEFT's changes to a head's logits, each as a term `inputs @ columns.T` of low rank."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from shardloss._dtensor.guard import guard
from shardloss.integrations._operands import map_tensors, plain
from shardloss.integrations.transformers._head import call_with
from shardloss.integrations.transformers._modules import local_rows

Terms = Iterator[tuple[Tensor, Tensor]]  # [..., rank] and [classes, rank]


def _shared(parameter: Tensor, base: Any) -> Tensor:
    """Return the parameter, whose gradient becomes the ranks' mean under `data_parallel`.

    FSDP would not average it if it was told to ignore the head.
    """
    weight = base._parameters.get("weight")
    is_data_parallel = isinstance(weight, DTensor) and getattr(base, "data_parallel", None)
    if not (is_data_parallel and parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    mesh = weight.device_mesh
    alias = parameter.view_as(parameter)
    alias.register_hook(
        lambda grad: plain(DTensor.from_local(grad / mesh.size(), mesh, [Partial()] * mesh.ndim))
    )
    return alias


def _operands(linear: nn.Linear, input: Tensor) -> tuple[Tensor | None, ...]:
    """Return the input, and copies of the parameters, which FSDP may free after the call."""
    return input, *map_tensors(torch.clone, (linear.weight, linear.bias))


def _active(layer: Any, adapters: Any) -> list[str]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in adapters]


def _lora_terms(layer: Any, base: nn.Linear, input: Tensor) -> Terms:
    for name in _active(layer, layer.lora_A):
        dropped = layer.lora_dropout[name](input.to(layer.lora_A[name].weight.dtype))
        dropped, down, _ = call_with(layer.lora_A[name], _operands, dropped)
        inner = F.linear(dropped, _shared(down, base))
        inner, up, bias = call_with(layer.lora_B[name], _operands, inner)
        yield inner * layer.scaling[name], up
        if bias is not None:
            yield torch.full_like(inner[..., :1], layer.scaling[name]), bias[:, None]


def _trained_tokens(layer: Any, names: list[str]) -> tuple[Tensor, Tensor]:
    """Return the ids that these adapters train, and the rows that replace the weight's."""
    layer._check_overlapping_tokens(names)
    rows = torch.cat([layer.trainable_tokens_delta[name] for name in names])
    ids = torch.tensor([id for name in names for id in layer.token_indices[name]])
    return ids.to(rows.device), rows


def _token_terms(layer: Any, base: nn.Linear, input: Tensor) -> Terms:
    if not (names := _active(layer, layer.trainable_tokens_delta)):
        return
    ids, rows = _trained_tokens(layer, names)
    weight = base.weight
    ones = ids.new_zeros((len(weight), len(ids)), dtype=weight.dtype).scatter_(0, ids[None], 1)
    if isinstance(weight, DTensor):  # indexing would gather it
        with torch.autocast(ids.device.type, enabled=False):
            replaced = plain(DTensor.from_local(ones.t(), weight.device_mesh) @ weight)
    else:
        replaced = weight[ids]
    yield F.linear(input, (_shared(rows, base) - replaced).to(input.dtype)), ones


def with_adapters(layers: list[Any], base: nn.Linear, input: Tensor) -> tuple[Tensor, Any]:
    """Return the input and the weight for a `linear_` function. `layers` are around `base`."""
    terms: list[tuple[Tensor, Tensor]] = []
    for layer in layers:
        terms += (_lora_terms if hasattr(layer, "lora_A") else _token_terms)(layer, base, input)
    if not terms:
        return input, base.weight
    inputs = [inner.to(input.dtype) for inner, _ in terms]
    columns = torch.cat([columns for _, columns in terms], 1)
    return torch.cat([input, *inputs], -1), (base.weight, columns)


def _with_rows(embedded: Tensor, input: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Return the embeddings of `input`, in which `rows` replace those of `ids`."""
    found, place = (input[..., None] == ids).max(-1)
    return F.embedding(place, rows.to(embedded.dtype)).where(found[..., None], embedded)


class ShardedTokens:
    """The `forward` of PEFT's layer for trainable tokens, whose own needs the whole weight."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        layer.forward = self
        layer.get_merged_weights = self.merged_weight

    def merged_weight(self, names: list[str]) -> Any:
        """Return what PEFT gives to whoever asks for the head's or the embedding's `weight`."""
        layer = self.layer
        weight = layer.base_layer.weight
        names = [name for name in names if name in layer.token_indices]
        if not (names and isinstance(weight, DTensor)):  # it is whole while the model generates
            return type(layer).get_merged_weights(layer, names)
        mesh = weight.device_mesh
        ids, rows = _trained_tokens(layer, names)
        # Every rank has all rows, and the gradient of those in its shard.
        shared = DTensor.from_local(rows, mesh)
        rows = shared.to_local(grad_placements=[*shared.placements[:-1], Partial()])
        classes = local_rows(torch.arange(len(weight)), mesh).to_local()
        shard = _with_rows(weight.to_local(), classes, ids, rows)
        merged = DTensor.from_local(
            shard, mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
        if layer.base_layer.data_parallel and merged.requires_grad:
            guard(merged)
        return merged

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        base = layer.base_layer
        names = _active(layer, layer.trainable_tokens_delta)
        output: Tensor = base(input)
        if not names:
            return output
        ids, rows = _trained_tokens(layer, names)
        rows = _shared(rows, base).to(output.dtype)
        if isinstance(base, nn.Linear):
            bias = None if base.bias is None else plain(base.bias)[ids].to(output.dtype)
            return output.index_copy(-1, ids, F.linear(input.to(output.dtype), rows, bias))
        if base.padding_idx is not None:
            rows = rows.where(ids[:, None] != base.padding_idx, rows.detach())
        if (scale := layer._get_embed_scale()) is not None:
            rows = rows * scale.to(output.dtype)
        return _with_rows(output, input, ids, rows)
