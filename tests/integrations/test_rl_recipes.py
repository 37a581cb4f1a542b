"""The recipes for NeMo-RL's and slime's functions, beside float64."""

import pytest
import torch

import oracle
from manual import recipe
from oracle import Expected, batch
from ranks import on_ranks


@pytest.mark.parametrize("padding", [0, 2])
@on_ranks(2)
def test_nemo_rl(ranks, padding):
    function = recipe("nemo-rl")["from_parallel_logits_to_logprobs"]
    logits, ids = batch(2, 5 + padding, 16, dtype=torch.bfloat16, ignored=0)
    ids, span = ids[:, :5], ranks.span(16)
    ids[1, 3:] = -100
    own = logits[..., span].clone().requires_grad_()
    arguments = own, ids, span.start, span.stop, ranks.group
    result = function(*arguments, chunk_size=2, sampling_params=None)
    oracle.backward(result)
    expected = Expected(lambda x: oracle.token_stats(x[:, :4], ids[:, 1:])[0], logits)
    expected.check_result(result)
    expected.check_gradient(oracle.joined(ranks, own.grad, span, logits.shape))
    assert not function(*arguments, inference_only=True).requires_grad
    with pytest.raises(NotImplementedError, match="context parallelism"):
        function(*arguments, cp_group=ranks.group)
    filtered = type("Sampling", (), {"top_k": None, "top_p": 0.9})
    with pytest.raises(NotImplementedError, match="top-p"):
        function(*arguments, sampling_params=filtered)


@pytest.mark.parametrize("masked", [False, True], ids=["whole", "kept set"])
@on_ranks(2)
def test_slime(ranks, masked):
    function = recipe("slime")["calculate_log_probs_and_entropy"]
    (logits, tokens), span = batch(6, 16, ignored=0), ranks.span(16)
    keep = torch.rand(6, 16) < 0.3 if masked else torch.ones(6, 16, dtype=torch.bool)
    keep[0, 8:] &= not masked  # a rank that keeps nothing
    tokens[2], keep[2] = -100, not masked  # an ignored token, which keeps nothing at all

    def definition(x):
        kept = x.masked_fill(~keep.scatter(1, tokens[:, None].clamp(min=0), True), -torch.inf)
        entropy = oracle.token_stats(x, tokens, entropy=True)[2]
        return oracle.token_stats(kept, tokens)[0][:, None], entropy

    own = logits[:, span].clone().requires_grad_()
    mask = {"log_prob_keep_mask": keep[:, span] if masked else None}
    results = function(own, tokens, ranks.group, with_entropy=True, chunk_size=4, **mask)
    oracle.backward(results)
    expected = Expected(definition, logits)
    expected.check_result(results)
    expected.check_gradient(oracle.joined(ranks, own.grad, span, logits.shape))
    assert function(own, tokens, ranks.group, **mask)[1] is None
    assert not function(own, tokens, ranks.group, True, with_entropy_grad=False)[1].requires_grad
    assert [each.numel() for each in function(own[:0], tokens[:0], ranks.group, True)] == [0, 0]
