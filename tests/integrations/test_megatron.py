"""The Megatron-Core drop-in, beside the real function."""

import inspect
from unittest import mock

import pytest
import torch

import oracle
from megatron_models import MEGATRON, parallel
from oracle import Expected, batch
from ranks import on_ranks
from shardloss.integrations.megatron import vocab_parallel_cross_entropy

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.trainers,
    pytest.mark.skipif(not MEGATRON, reason="needs megatron-core"),
]


def smoothed(logits, target, share):
    """Megatron's definition: the other classes split `share`."""
    shares = torch.full_like(logits, share / (logits.shape[-1] - 1))
    return -(shares.scatter(-1, target[..., None], 1 - share) * logits.log_softmax(-1)).sum(-1)


def run(function, logits, target, *arguments, **options):
    leaf = logits.cuda().requires_grad_()
    loss = function(leaf * 1, target.cuda(), *arguments, **options)
    oracle.backward(loss)
    return loss, leaf.grad


@on_ranks(4)
def test_against_megatron(ranks):
    # Importing 0.21 would stop tensors from being unpickled, which the ranks' `gather` needs.
    with mock.patch.object(torch.storage, "_load_from_bytes", torch.storage._load_from_bytes):
        from megatron.core import parallel_state, tensor_parallel

    theirs = tensor_parallel.vocab_parallel_cross_entropy
    logits, target = batch(5, 2, 16, ignored=0)
    for size in (1, 2):
        with parallel(size):
            rank = parallel_state.get_tensor_model_parallel_rank()
            span = slice(rank * 16 // size, (rank + 1) * 16 // size)
            for share in (0.0, 0.1, 0.97):
                loss, grad = run(vocab_parallel_cross_entropy, logits[..., span], target, share)
                expected = Expected(lambda x, share=share: smoothed(x, target, share), logits)
                expected.check_result(loss)
                expected.check_gradient(oracle.joined(ranks, grad, span, logits.shape))
                # On shards, Megatron's own smoothing sees only the local classes.
                if size == 1 or not share:
                    torch.testing.assert_close(
                        (loss, grad), run(theirs, logits[..., span], target, share)
                    )

    loss, _ = run(
        vocab_parallel_cross_entropy, logits[..., ranks.span(16)], target, tp_group=ranks.group
    )
    Expected(lambda x: smoothed(x, target, 0), logits).check_result(loss)


def test_it_takes_only_the_keywords_that_it_honours():
    parameters = inspect.signature(vocab_parallel_cross_entropy).parameters
    assert list(parameters) == ["vocab_parallel_logits", "target", "label_smoothing", "tp_group"]
