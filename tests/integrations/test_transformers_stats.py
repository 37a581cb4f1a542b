"""`token_stats` of a switched model, and the recipes on it."""

from types import SimpleNamespace as Output

import pytest
import torch
import torch.nn.functional as F

import oracle
from backends import DEVICE
from breadth import also_on_gpus
from manual import recipe
from models import CLASSES, alike, check_gradients, fused, inputs, lora, switch, tiny, twins
from ranks import on_ranks
from shardloss.integrations.transformers import token_stats
from watching import falls_back, quiet, watched

pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.trainers


def from_logits(stock, batch, **options):
    target = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    logits = stock(batch["input_ids"]).logits[:, -target.shape[1] :]
    return oracle.token_stats(logits.double(), target, **options)


def check_stats(model, stock, watch):
    batch = inputs()
    options = {"temperature": 0.5 + torch.rand(2, 7).to(DEVICE), "entropy": True, "argmax": True}
    with watch:
        stats = token_stats(model, **batch, **options)
        oracle.backward(stats[:3])
    expected = from_logits(stock, batch, **options)
    oracle.backward(expected[:3])
    torch.testing.assert_close(
        tuple(stats), tuple(expected), check_dtype=False, rtol=1e-5, atol=1e-5
    )
    check_gradients(model, stock, scale=30)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["gemma2", "cohere", "phi", "mixtral"])
def test_with_the_models_own_scale_and_cap(kind, training):
    model, stock = twins(kind)
    switch(model.train(training), label_smoothing=0.1, z_loss=0.1)  # these are the loss's alone
    check_stats(model, stock, fused())
    assert model.loss_function.z_loss == 0.1


@pytest.mark.parametrize("count", [1, 3])
def test_several_ids_are_shifted_along_the_sequence(count):
    model, stock = twins("gemma2")
    ids, labels = inputs()["input_ids"], torch.randint(CLASSES, (2, 7, count))
    labels[0, 2] = labels[1, 4, -1] = -100
    with fused():
        logprob = token_stats(switch(model), input_ids=ids, labels=labels).logprob
    following = labels[:, 1:]
    expected = stock(ids).logits[:, :-1].log_softmax(-1).gather(-1, following.clamp(min=0))
    torch.testing.assert_close(logprob, F.pad(expected * (following >= 0), (0, 0, 0, 1)))


def kept_sets():
    padded = torch.randint(CLASSES, (2, 7, 4)).masked_fill(torch.rand(2, 7, 4) < 0.4, -100)
    padded[..., 0] = torch.randint(CLASSES, (2, 7))
    offsets = F.pad((padded >= 0).sum(-1).flatten().cumsum(0), (1, 0))
    return padded, {"support": padded[padded >= 0], "support_offsets": offsets}


@pytest.mark.parametrize("variant", ["plain", "learned prompt", "shifted already"])
@pytest.mark.parametrize("form", ["padded", "ragged"])
def test_a_support_is_shifted_like_the_labels(form, variant):
    (model, stock), batch, (padded, ragged) = twins("gemma2"), inputs(), kept_sets()
    if variant == "learned prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model, stock = alike(lambda each: peft.get_peft_model(each, config), model, stock)
    given, following = ragged if form == "ragged" else {"support": padded}, padded.roll(-1, 1)
    if variant == "shifted already":
        given["shift_labels"], following = F.pad(batch["labels"], (-1, 1), value=-100), padded
    with quiet(), watched(CLASSES) as seen:
        stats = token_stats(switch(model), **batch, **given, entropy=True)
        oracle.backward(stats[:3])
    assert seen.most_rows == 0
    expected = from_logits(stock, batch, support=following, entropy=True)
    oracle.backward(expected[:3])
    torch.testing.assert_close(stats[:3], expected[:3], check_dtype=False, rtol=1e-5, atol=1e-5)
    check_gradients(model, stock, scale=30)


def test_a_batch_from_vllms_outputs():
    def sample(*kept):
        return Output(token_ids=[x[-1] for x in kept], sampling_mask=Output(token_ids=list(kept)))

    outputs = [
        Output(prompt_token_ids=[1, 2, 3], outputs=[sample([4, 5], [6]), sample([7, 8, 9])]),
        Output(prompt_token_ids=[4], outputs=[sample([1, 2], [3, 9, 5], [0, 6])]),
    ]
    (model, stock), batch = twins(), recipe("vllm batch", outputs=outputs)["batch"]
    expected = torch.zeros(3, 5)
    for row, (prompt, own) in enumerate(
        (x.prompt_token_ids, y) for x in outputs for y in x.outputs
    ):
        logits = stock(torch.tensor([prompt + own.token_ids])).logits[0]
        for place, kept in enumerate(own.sampling_mask.token_ids, len(prompt) - 1):
            expected[row, place] = logits[place, kept].log_softmax(-1)[-1]
    torch.testing.assert_close(token_stats(switch(model), **batch).logprob, expected)


def test_several_ids_over_a_support():
    (model, stock), batch = twins(), inputs()
    padded, ragged = kept_sets()
    labels = batch["labels"][..., None]
    batch["labels"] = torch.cat(
        [labels, (labels + 3).remainder(CLASSES).where(labels >= 0, -100)], -1
    )
    following = F.pad(batch["labels"], (0, 0, -1, 1), value=-100)
    logits = stock(batch["input_ids"]).logits
    expected = oracle.token_stats(logits, following, support=padded.roll(-1, 1))
    for given in (ragged, {"support": padded}):
        torch.testing.assert_close(token_stats(switch(model), **batch, **given), expected)


def test_a_bad_support_is_not_shifted_out_of_sight():
    model, (padded, ragged) = switch(tiny("llama")), kept_sets()
    ragged["support_offsets"][1] = 1000
    for given, text in [
        (ragged, "support_offsets must start at 0"),
        ({"support": padded[:, 1:]}, "the labels' shape"),
        ({"support": padded, "support_offsets": padded[0, 0]}, "must be flat"),
        ({"support_offsets": padded[0, 0]}, "needs support"),
    ]:
        with pytest.raises(ValueError, match=text):
            token_stats(model, **inputs(), **given)


@also_on_gpus
def test_float32_logits_of_a_bfloat16_model():
    model, batch = tiny("llama").bfloat16(), inputs()
    model.lm_head.weight.data *= 30
    hidden = model.model(batch["input_ids"]).last_hidden_state
    target = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    logits = F.linear(hidden.double(), model.lm_head.weight.double())
    switch(model, logits_dtype=torch.float32)
    assert (
        oracle.error(token_stats(model, **batch)[0], oracle.token_stats(logits, target)[0]) < 2e-6
    )
    assert oracle.error(model(**batch).loss, oracle.cross_entropy(logits, target)) < 2e-6


@also_on_gpus
@on_ranks(2)
def test_sharded(ranks):
    model, stock = twins("gemma2")
    check_stats(switch(model, ranks.group), stock, fused(2))


def test_dora_on_the_head_gets_its_results_from_whole_logits():
    model, stock = twins()
    models = alike(
        lambda each: lora(each, target_modules=["lm_head"], use_dora=True), switch(model), stock
    )
    check_stats(*models, falls_back(CLASSES, "PEFT"))


def test_a_learned_prompt_is_left_out():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, stock = alike(lambda each: peft.get_peft_model(each, config), *twins())
    batch = inputs()
    with fused(), torch.no_grad():
        stats = token_stats(switch(model), **batch)
    assert stats.entropy is None and stats.argmax is None and not stats.logprob.requires_grad
    torch.testing.assert_close(stats.logprob, from_logits(stock, batch)[0].float())


def test_compiled():
    torch.compiler.reset()
    model, stock = twins("gemma2")
    switch(model).compile(backend="aot_eager", fullgraph=True)
    check_stats(model, stock, torch.enable_grad())


def test_a_model_that_is_not_switched_is_refused():
    model = tiny("llama")
    with pytest.raises(ValueError, match="Call use_fused_head"):
        token_stats(model, **inputs())
    with pytest.raises(TypeError, match="labels"):
        token_stats(switch(model), labels=None)
    model.forward = type(model).forward.__get__(model)
    with pytest.raises(RuntimeError, match="did not reach"), pytest.warns(match="did not run"):
        token_stats(model, **inputs())


def sequence_logprobs(stock, batch, temperature=1.0):
    return from_logits(stock, batch, temperature=temperature)[0]


@also_on_gpus
def test_dpo():
    (policy, stock), (reference, stock_reference) = twins(), twins()
    batch = inputs()
    with fused():
        names = {"policy": switch(policy), "reference": switch(reference).eval(), "beta": 0.1}
        loss = recipe("dpo", batch=batch, **names)["loss"]
        loss.backward()
    ratios = sequence_logprobs(stock, batch) - sequence_logprobs(stock_reference, batch).detach()
    expected = F.softplus(0.1 * (ratios[1].sum() - ratios[0].sum()))
    expected.backward()
    torch.testing.assert_close(loss, expected.float())
    check_gradients(policy, stock)


def test_grpo():
    (policy, stock), (reference, stock_reference) = twins(), twins()
    batch, rewards = inputs(), torch.tensor([[0.0, 1.0]])
    logprob = sequence_logprobs(stock, batch, 0.7)
    old = (logprob + 0.3 * torch.randn(2, 7)).detach().float()
    names = {"policy": switch(policy), "reference": switch(reference).eval(), "beta": 0.04}
    with fused():
        given = {"batch": batch, "rewards": rewards, "temperature": 0.7}
        given["old_logprob"] = old.masked_fill(logprob == 0, torch.nan)
        loss = recipe("grpo", **given, **names)["loss"]
        loss.backward()
    given["batch"] = batch | {"labels": torch.full((2, 7), -100)}
    assert recipe("grpo", **given, **names)["loss"] == 0
    ratio, away = (
        (logprob - old).exp(),
        sequence_logprobs(stock_reference, batch, 0.7).detach() - logprob,
    )
    advantage = 0.5 / (0.5**0.5 + 1e-4)
    gain = advantage * torch.stack([-ratio[0].clamp(min=0.8), ratio[1].clamp(max=1.2)])
    expected = (0.04 * (away.exp() - away - 1) - gain)[logprob != 0].mean()
    expected.backward()
    torch.testing.assert_close(loss, expected.float())
    check_gradients(policy, stock)
