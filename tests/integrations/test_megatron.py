"""The Megatron-Core drop-in, beside the real function."""

import importlib.util
import inspect

import pytest
import torch

import oracle
from manual import recipe
from oracle import Expected, batch
from ranks import on_ranks
from shardloss.integrations.megatron import vocab_parallel_cross_entropy

pytestmark = [
    pytest.mark.trainers,
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
]

if not hasattr(torch.jit, "script"):  # Megatron-Core 0.16 names it on import, but does not use it
    torch.jit.script = lambda function: function


def smoothed(logits, target, share):
    """Megatron's definition: the other classes split `share`."""
    shares = torch.full_like(logits, share / (logits.shape[-1] - 1))
    return -(shares.scatter(-1, target[..., None], 1 - share) * logits.log_softmax(-1)).sum(-1)


def run(function, logits, *arguments, **options):
    leaf = logits.clone().requires_grad_()
    loss = function(leaf * 1, *arguments, **options)
    oracle.backward(loss)
    return loss, leaf.grad


@on_ranks(4)
def test_against_megatron(ranks):
    from megatron.core import parallel_state, tensor_parallel

    theirs = tensor_parallel.vocab_parallel_cross_entropy
    logits, target = batch(5, 2, 16, ignored=0)
    for size in (1, 2):
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=size)
        try:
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
        finally:
            parallel_state.destroy_model_parallel()

    loss, _ = run(
        vocab_parallel_cross_entropy, logits[..., ranks.span(16)], target, tp_group=ranks.group
    )
    Expected(lambda x: smoothed(x, target, 0), logits).check_result(loss)


@on_ranks(4)
def test_inside_megatrons_language_model(ranks):
    from types import SimpleNamespace
    from unittest import mock

    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.common.language_module.language_module import LanguageModule

    logits, target = batch(5, 2, 16, dtype=torch.bfloat16, ignored=0)
    module = SimpleNamespace(config=SimpleNamespace(cross_entropy_loss_fusion=False))
    arguments = module, target.t(), logits[..., ranks.span(16)].requires_grad_()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=4)
    try:
        stock = LanguageModule.compute_language_model_loss(*arguments)
        with mock.patch.dict(vars(tensor_parallel)):  # undoes the recipe
            recipe("megatron")
            ours = LanguageModule.compute_language_model_loss(*arguments)
    finally:
        parallel_state.destroy_model_parallel()
    assert "LogitsLoss" in str(ours.grad_fn.next_functions[0][0].next_functions)
    torch.testing.assert_close(ours, stock)


def test_it_takes_only_the_keywords_that_it_honours():
    parameters = inspect.signature(vocab_parallel_cross_entropy).parameters
    assert list(parameters) == ["vocab_parallel_logits", "target", "label_smoothing", "tp_group"]
