"""PEFT's changes to a head's logits, each as a term `inputs @ columns.T` of low rank."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from shardloss._dtensor.guard import guard
from shardloss.integrations._patch import Patch
from shardloss.integrations.transformers._head import forward_name, linears
from shardloss.integrations.transformers._modules import plain

Term = tuple[Tensor, Tensor]  # [..., rank] and [classes, rank]


def _shared(parameter: Tensor, base: Any) -> Tensor:
    """Under `data_parallel` its gradient is the ranks' mean, even if FSDP ignores it."""
    weight = base._parameters.get("weight")
    if not (isinstance(weight, DTensor) and getattr(base, "data_parallel", None)):
        return parameter
    mesh, alias = weight.device_mesh, parameter.view_as(parameter)

    def mean(grad: Tensor) -> Tensor:
        return plain(DTensor.from_local(grad / mesh.size(), mesh, [Partial()] * mesh.ndim))

    if alias.requires_grad:
        alias.register_hook(mean)
    return alias


def _operands(module: nn.Module, input: Tensor) -> tuple[Tensor, ...]:
    """The input, the weight and any bias, from inside a call: FSDP may free them after it."""
    linear: Any = linears(module)[0]

    def forward(input: Tensor) -> tuple[Tensor, ...]:
        return input, *(x.clone() for x in (linear.weight, linear.bias) if x is not None)

    with Patch().set(linear, forward_name(linear), forward):
        return tuple(module(input))


def _active(layer: Any, adapters: Any) -> list[str]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in adapters]


def _lora_terms(layer: Any, base: Any, input: Tensor) -> list[Term]:
    terms = []
    for name in _active(layer, layer.lora_A):
        down, scaling = layer.lora_A[name], layer.scaling[name]
        dropped, weight = _operands(down, layer.lora_dropout[name](input.to(down.weight.dtype)))
        inner, up, *bias = _operands(layer.lora_B[name], F.linear(dropped, _shared(weight, base)))
        terms.append((inner * scaling, up))
        terms += [(torch.full_like(inner[..., :1], scaling), each[:, None]) for each in bias]
    return terms


def _trained_tokens(layer: Any, base: Any) -> tuple[Tensor, Tensor] | None:
    """Their ids, and the rows that replace the weight's."""
    if not (names := _active(layer, layer.trainable_tokens_delta)):
        return None
    layer._check_overlapping_tokens(names)
    rows = torch.cat([layer.trainable_tokens_delta[name] for name in names])
    ids = torch.tensor([id for name in names for id in layer.token_indices[name]])
    return ids.to(rows.device), _shared(rows, base)


def _token_terms(layer: Any, base: Any, input: Tensor) -> list[Term]:
    if (trained := _trained_tokens(layer, base)) is None:
        return []
    (ids, rows), weight = trained, base.weight
    ones = ids.new_zeros((len(weight), len(ids)), dtype=weight.dtype).scatter_(0, ids[None], 1)
    if isinstance(weight, DTensor):  # indexing would gather it
        with torch.autocast(ids.device.type, enabled=False):
            replaced = plain(DTensor.from_local(ones.t(), weight.device_mesh) @ weight)
    else:
        replaced = weight[ids]
    return [(F.linear(input, (rows - replaced).to(input.dtype)), ones)]


def with_adapters(layers: list[Any], base: Any, input: Tensor) -> tuple[Tensor, Any]:
    """The input and the weight for a `linear_` function. `layers` are PEFT's around `base`."""
    terms: list[Term] = []
    for layer in layers:
        terms += (_lora_terms if hasattr(layer, "lora_A") else _token_terms)(layer, base, input)
    if not terms:
        return input, base.weight
    inputs = torch.cat([input, *(each.to(input.dtype) for each, _ in terms)], -1)
    return inputs, (base.weight, torch.cat([each.to(base.weight.dtype) for _, each in terms], 1))


class ShardedTokens:
    """The `forward` of PEFT's layer for trainable tokens, whose own needs the whole weight."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        layer.forward, layer.get_merged_weights = self, self.merged_weight

    def merged_weight(self, names: list[str]) -> Any:
        """PEFT gives it to whoever asks for the head's or the embedding's `weight`."""
        layer, weight = self.layer, self.layer.base_layer.weight
        if not hasattr(weight, "device_mesh"):  # as while the model generates
            return type(layer).get_merged_weights(layer, names)
        mesh, shard = weight.device_mesh, weight.to_local()
        start = mesh.get_coordinate()[-1] * -(-len(weight) // mesh.size(-1))
        for name in filter(layer.token_indices.__contains__, names):
            # Every rank has all rows, and the gradient of those in its shard.
            delta = DTensor.from_local(layer.trainable_tokens_delta[name].to(shard), mesh)
            rows = delta.to_local(grad_placements=[*delta.placements[:-1], Partial()])
            ids = torch.tensor(layer.token_indices[name]) - start
            own = ((ids >= 0) & (ids < len(shard))).nonzero()[:, 0]
            shard = shard.index_copy(0, ids[own].to(shard.device), rows[own])
        merged = DTensor.from_local(
            shard, mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )
        if layer.base_layer.data_parallel and merged.requires_grad:
            guard(merged)
        return merged

    def __call__(self, input: Tensor) -> Tensor:
        layer, base = self.layer, self.layer.base_layer
        trained = _trained_tokens(layer, base)
        output: Tensor = base(input)
        if trained is None:
            return output
        ids, rows = trained[0], trained[1].to(output.dtype)
        if isinstance(base, nn.Linear):
            bias = None if base.bias is None else plain(base.bias)[ids].to(output.dtype)
            return output.index_copy(-1, ids, F.linear(input.to(output.dtype), rows, bias))
        if base.padding_idx is not None:
            rows = rows.where(ids[:, None] != base.padding_idx, rows.detach())
        if (scale := layer._get_embed_scale()) is not None:
            rows = rows * scale.to(output.dtype)
        found, place = (input[..., None] == ids).max(-1)
        return F.embedding(place, rows).where(found[..., None], output)
