"""The same input gives the same bits, in whatever order threads and programs run."""

import pytest
import torch

import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS
from teachers import pair


def _ids(target):
    return (target[:, None] + torch.arange(70, device=target.device) ** 2) % 23


CALLS = {
    "loss": lambda x, _, target: [shardloss.cross_entropy(x, target)],
    "all options": lambda x, _, target: [
        shardloss.cross_entropy(x, target, reduction="none", **ALL_LOSS_OPTIONS)
    ],
    "entropy": lambda x, _, target: shardloss.token_stats(x, target, entropy=True)[:3],
    "ids that repeat": lambda x, _, target: shardloss.token_stats(x, _ids(target))[:2],
    "top-k": lambda x, _, target: shardloss.top_logprobs(x.detach().round(), 40),
    "KL": lambda *tensors: shardloss.distillation_loss(*tensors, reduction="none")[:1],
    "JSD": lambda *tensors: shardloss.distillation_loss(*tensors, beta=0.3, reduction="none")[:1],
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    "rows, width",
    [
        (130, 1001),  # rows share a program, and the merge has several
        (24, 9001),  # a row is summed over warps, and then over programs
    ],
)
def test_the_same_bits_on_every_run(compiled_device, name, rows, width):
    logits, teacher, target = (each.to(compiled_device) for each in pair(rows, width))

    def run():
        logits.requires_grad_().grad = None
        results = CALLS[name](logits, teacher, target)
        if results[0].requires_grad:
            oracle.backward(results)
        return *results, logits.grad

    first = run()
    for _ in range(3):
        torch.testing.assert_close(run(), first, rtol=0, atol=0)
