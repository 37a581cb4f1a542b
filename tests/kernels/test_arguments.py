"""Bad arguments, size limits and the choice of back end."""

import math
import os

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import backends
import faults
import oracle
import shardloss
from shardloss import _backends
from shardloss._bench.memory import peak_bytes
from shardloss._buffer.options import MAX_VOCAB_SIZE, Options
from shardloss._buffer.plan import make_plan

LOGITS, TARGET = torch.randn(4, 6), torch.tensor([0, 1, 2, 5])


@pytest.mark.parametrize(
    "error, name, value",
    [
        (TypeError, "logits", LOGITS.tolist()),
        (TypeError, "logits", LOGITS.long()),
        (TypeError, "logits", LOGITS.to_sparse()),
        (ValueError, "logits", LOGITS[0, 0]),
        (TypeError, "target", TARGET.float()),
        (TypeError, "target", TARGET.bool()),
        (TypeError, "target", 3),
        (ValueError, "target", TARGET[:3]),
        (ValueError, "target", TARGET[:, None]),
        (ValueError, "target", TARGET.to("meta")),
        (ValueError, "weight", torch.ones(5)),
        (ValueError, "weight", torch.ones(1, 6)),
        (ValueError, "weight", torch.ones(6, device="meta")),
        (ValueError, "weight", torch.ones(6, requires_grad=True)),
        (ValueError, "reduction", "average"),
        (ValueError, "reduction", "token_stats"),
        (TypeError, "ignore_index", 1.0),
        (ValueError, "ignore_index", 2**63),
        (ValueError, "label_smoothing", 1.1),
        (ValueError, "label_smoothing", math.nan),
        (ValueError, "z_loss", -1e-4),
        (ValueError, "z_loss", math.inf),
        (ValueError, "logit_scale", 0),
        (TypeError, "logit_scale", torch.tensor(2.0)),
        (ValueError, "softcap", 0.0),
        (ValueError, "softcap", math.inf),
        (ValueError, "valid_vocab_size", 0),
        (ValueError, "valid_vocab_size", 7),
        (TypeError, "group", "tp"),
        (ValueError, "vocab_size", 12),
        (ValueError, "vocab_size", MAX_VOCAB_SIZE + 1),
        (TypeError, "vocab_size", 6.0),
        (ValueError, "vocab_start", 0),
        (ValueError, "temperature", -1.0),
        (ValueError, "temperature", torch.ones(3)),
        (ValueError, "temperature", torch.ones(4, requires_grad=True)),
        (ValueError, "temperature", torch.tensor([1, 1, 0, 1.0])),
        (ValueError, "temperature", torch.tensor([1, 1, math.nan, 1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_argument(host_device, error, name, value):
    function = shardloss.token_stats if name == "temperature" else shardloss.cross_entropy
    given = {"logits": LOGITS, "target": TARGET, name: value}
    for key, each in given.items():
        if torch.is_tensor(each) and each.is_cpu and not each.is_sparse:
            given[key] = each.to(host_device)
    with faults.raises(error, name):
        function(**given)


def test_the_module_checks_its_options_at_once():
    with pytest.raises(ValueError, match="label_smoothing"):
        shardloss.CrossEntropyLoss(label_smoothing=2)


def test_a_checked_value_excuses_no_equal_one_of_another_type():
    shardloss.cross_entropy(LOGITS, TARGET, vocab_size=6, ignore_index=1)
    for bad in ({"vocab_size": 6.0, "ignore_index": 1}, {"vocab_size": 6, "ignore_index": True}):
        with pytest.raises(TypeError, match="must be an int"):
            shardloss.cross_entropy(LOGITS, TARGET, **bad)


@pytest.mark.parametrize(
    "error, name, offset",
    [
        (TypeError, "z_loss", 0),
        (ValueError, "valid_vocab_size", -9),
        (ValueError, "vocab_size", 2**24),
    ],
)
def test_a_symbolic_size_as_an_option_is_checked_too(error, name, offset):
    def loss(logits, target):
        return shardloss.cross_entropy(logits, target, **{name: logits.shape[1] + offset})

    with pytest.raises(error, match=f"{name} must be"):
        make_fx(loss, tracing_mode="symbolic")(LOGITS, TARGET)


def test_probabilities_as_a_target_name_the_way():
    with pytest.raises(TypeError, match=r"distillation_loss.*loss_parallel"):
        shardloss.cross_entropy(LOGITS, LOGITS.softmax(-1))


def test_logits_that_are_a_negated_view(host_device):
    """The kernels read memory, which holds the other sign."""
    negated = torch._neg_view(-LOGITS.to(host_device))
    loss = shardloss.cross_entropy(negated, TARGET.to(host_device))
    torch.testing.assert_close(loss.cpu(), torch.nn.functional.cross_entropy(LOGITS, TARGET))


def test_narrow_and_strided_targets_and_a_scalar_tensor_temperature(device):
    oracle.check("cross_entropy", LOGITS, TARGET.int(), device)
    oracle.check("cross_entropy", LOGITS, TARGET.repeat_interleave(2)[::2], device)
    oracle.check("token_stats", LOGITS, TARGET, device, temperature=torch.tensor(0.5))


@pytest.mark.parametrize("backend", [backends.case("cpu"), "reference"])
def test_the_largest_vocabulary(backend):
    os.environ["SHARDLOSS_BACKEND"] = backend
    logits = torch.zeros(1, MAX_VOCAB_SIZE + 1, dtype=torch.bfloat16)
    logits[0, MAX_VOCAB_SIZE - 1] = 40
    target = torch.tensor([MAX_VOCAB_SIZE - 1])
    stats = shardloss.token_stats(logits[:, :-1], target, argmax=True)
    assert stats.argmax == target and abs(stats.logprob) < 1e-6
    with pytest.raises(ValueError, match=f"vocab_size.*{MAX_VOCAB_SIZE}"):
        shardloss.token_stats(logits, target)


def test_a_head_with_too_many_classes_is_refused_before_it_allocates():
    x, w = torch.ones(4096, 8, requires_grad=True), torch.ones(1, 8).expand(2**24, 8)
    with peak_bytes() as peak, pytest.raises(ValueError, match=f"vocab_size.*{MAX_VOCAB_SIZE}"):
        shardloss.linear_cross_entropy(x, w.requires_grad_(), torch.zeros(4096, dtype=torch.long))
    assert peak.bytes < 2**22


@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (1, 1)], ids=str)
def test_per_token_tensors_broadcast(shape):
    x, w, target = torch.randn(2, 3, 4), torch.randn(6, 4), torch.randint(6, (2, 3))
    given = torch.rand(shape) + 0.5
    expected = oracle.token_stats(x @ w.T, target, temperature=given.expand(2, 3)).logprob
    stats = shardloss.token_stats(x @ w.T, target, temperature=given)
    total, _ = shardloss.linear_token_loss(
        x, w, target, lambda stats, share: stats.logprob * share, given, temperature=given
    )
    torch.testing.assert_close([stats.logprob, total], [expected, (expected * given).sum()])
    with pytest.raises(ValueError, match="temperature"):
        shardloss.token_stats(x @ w.T, target, temperature=torch.ones(3))


def test_too_many_ranks_or_tokens():
    with pytest.raises(ValueError, match="at most 256 ranks"):
        make_plan(Options(), width=6, parts=1, world=257)
    # So many that no machine could allocate anything per token before it refuses.
    logits, target = LOGITS[:1].expand(2**50, 6), TARGET[:1].expand(2**50)
    for call in [
        lambda: shardloss.cross_entropy(logits, target),
        lambda: shardloss.token_stats(logits, target[:, None].expand(-1, 2)),
        lambda: shardloss.top_logprobs(logits, 2),
        lambda: shardloss.distillation_loss(logits, logits),
        lambda: shardloss.linear_cross_entropy(logits, LOGITS, target),
    ]:
        with pytest.raises(ValueError, match=r"at most \d+ tokens"):
            call()


@pytest.mark.parametrize(
    "backend, logits, error, match",
    [
        ("fast", LOGITS, ValueError, "SHARDLOSS_BACKEND must be"),
        ("cpu", LOGITS.double(), RuntimeError, "float64"),
    ],
)
def test_a_named_back_end_that_cannot_run_is_an_error(backend, logits, error, match):
    os.environ["SHARDLOSS_BACKEND"] = backend
    with pytest.raises(error, match=match):
        shardloss.cross_entropy(logits, TARGET)


def test_a_named_back_end_refuses_another_device():
    with pytest.raises(RuntimeError, match="SHARDLOSS_BACKEND=cpu cannot run"):
        _backends.resolve("cpu", "cuda", torch.float32)
