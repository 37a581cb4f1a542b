"""The error of a contender's gradients, against PyTorch in float32."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._bench.inputs import UPSTREAM, Inputs
from shardloss._self_check import formulas, machine

_CHUNK = 512  # tokens, whose float32 logits fit any GPU


def _summed_loss(
    loss: str, logits: Tensor, teacher: Callable[[], Tensor], target: Tensor
) -> Tensor:
    if loss == "cross-entropy":
        return formulas.cross_entropy(logits, target, reduction="sum")
    beta = {"KL": 0.0, "JSD": 0.5}[loss]
    return formulas.distillation_loss(logits, teacher(), target, beta, reduction="sum").loss


def _float32_gradients(inputs: Inputs, loss: str) -> list[Tensor]:
    """Return the mean loss's gradient for each of `inputs.leaves`."""
    is_head, factor = bool(inputs.case.hidden), UPSTREAM / (inputs.target != -100).sum()
    hidden, whole = inputs.hidden.detach().float(), inputs.whole(inputs.original)
    teacher = whole if loss == "cross-entropy" else inputs.whole(inputs.teacher())
    of_shard = torch.zeros_like(inputs.original, dtype=torch.float32)
    of_hidden = torch.empty_like(hidden)

    def logits_of(tensor: Tensor) -> Tensor:
        return F.linear(hidden[rows], tensor.float()) if is_head else tensor[rows].float()

    for start in range(0, inputs.case.tokens, _CHUNK):
        rows = slice(start, start + _CHUNK)
        logits = logits_of(whole).detach().requires_grad_()
        total = _summed_loss(loss, logits, lambda: logits_of(teacher), inputs.target[rows])
        (grad,) = torch.autograd.grad(total, logits, factor)
        if is_head:
            of_hidden[rows] = grad @ whole.float()
            of_shard.addmm_(grad[:, inputs.span].T, hidden[rows])
        else:
            of_shard[rows] = grad[:, inputs.span]
    return [of_shard if leaf is inputs.shard else of_hidden for leaf in inputs.leaves]


def gradient_error(grads: Sequence[Tensor], inputs: Inputs, loss: str) -> float:
    """Return the largest error in relative norm, over the gradients and the ranks."""
    if loss not in inputs.float32_gradients:
        inputs.float32_gradients[loss] = _float32_gradients(inputs, loss)
    errors = [
        (getattr(grad, "to_local", grad.detach)() - exact).norm() / exact.norm()
        for grad, exact in zip(grads, inputs.float32_gradients[loss], strict=True)
    ]
    worst = torch.stack(errors).nan_to_num(torch.inf).max().item()
    return machine.largest([worst], inputs.mesh.device_type)[0]
