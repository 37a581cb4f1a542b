"""The error of a contender's gradients, against PyTorch in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss._bench.inputs import UPSTREAM, Inputs
from shardloss._self_check import formulas, machine

_CHUNK = 512  # tokens, whose float32 logits fit any GPU
_BETAS = {"KL": 0.0, "JSD": 0.5}


def _float32_gradients(inputs: Inputs, loss: str) -> list[Tensor]:
    """Return the mean loss's gradient for each of `inputs.leaves`.

    Of logits it takes one chunk, since all their float32 rows would be the run's largest tensor.
    """
    is_head = bool(inputs.case.hidden)
    shards = [inputs.original, inputs.teacher()[-1]] if loss in _BETAS else [inputs.original]
    kept = slice(None if is_head else _CHUNK)
    parts: list[Any] = [inputs.dtensor(shard, 0 if is_head else 1)[kept] for shard in shards]
    wholes = [part.full_tensor() for part in parts]
    hidden = inputs.hidden.detach().float()
    grad_hidden = torch.empty_like(hidden)
    grad_shard = torch.zeros_like(inputs.original[kept], dtype=torch.float32)
    for start in range(0, len(hidden[kept]), _CHUNK):
        rows = slice(start, start + _CHUNK)
        logits, *teacher = (
            hidden[rows] @ whole.float().T if is_head else whole[rows].float() for whole in wholes
        )
        logits.requires_grad_()
        target = inputs.target[rows]
        if teacher:
            beta = _BETAS[loss]
            total = formulas.distillation_loss(logits, teacher[0], target, beta, reduction="sum")[0]
        else:
            total = formulas.cross_entropy(logits, target, reduction="sum")
        (grad,) = torch.autograd.grad(total * UPSTREAM / inputs.counted, logits)
        if is_head:
            grad_hidden[rows] = grad @ wholes[0].float()
            grad_shard.addmm_(grad[:, inputs.span].T, hidden[rows])
        else:
            grad_shard[rows] = grad[:, inputs.span]
    return [grad_shard if leaf is inputs.shard else grad_hidden for leaf in inputs.leaves]


def gradient_error(grads: Sequence[Tensor], inputs: Inputs, loss: str) -> float:
    """Return the largest error in relative norm, over the gradients and the ranks."""
    if loss not in inputs.float32_gradients:
        inputs.float32_gradients[loss] = _float32_gradients(inputs, loss)
    errors = [
        (getattr(grad, "to_local", grad.detach)()[: len(exact)] - exact).norm() / exact.norm()
        for grad, exact in zip(grads, inputs.float32_gradients[loss], strict=True)
    ]
    worst = torch.stack(errors).nan_to_num(torch.inf).max().item()
    return machine.largest([worst], inputs.device)[0]
