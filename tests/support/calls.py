"""One table of the kinds of call, with random tensors for any of them and their right values.

A new kind of call needs a row here, and then meets every test that is parametrised by `each_call`.
"""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import oracle
import shardloss
from oracle import ALL_LOSS_OPTIONS, Expected
from teachers import ALL_OPTIONS, cancelling, random_ids

HIDDEN, TEACHER_HIDDEN, LOW_RANK = 16, 24, 8
TRAINED = ("logits", "x", "w", "b")
# Each tensor's dimension of classes, where ranks cut it.
CLASS_DIMS = {"logits": -1, "teacher": -1, "w": 0, "b": 0, "teacher_w": 0, "teacher_b": 0}
_PER_TOKEN = ("logits", "teacher", "x", "teacher_x", "temperature", "advantage")


def policy(stats, advantage):
    """A `loss_fn` that reads every statistic, of one id or of several."""
    gain = stats.logprob.exp().view(*advantage.shape, -1 if advantage.numel() else 1).sum(-1)
    return -gain * advantage - 0.01 * stats.entropy + 1e-3 * stats.logsumexp.square()


class Call(NamedTuple):
    function: str  # on a head, its name also has "linear_"
    reads: str  # the tensors beside the logits or the head, by their names in `tensors_for`
    options: dict
    collectives: int = 1  # of a forward pass over logits, or over one chunk
    head: bool = False
    low_rank: bool = False  # the weight comes in two parts
    dtype: torch.dtype = torch.float32

    @property
    def is_reduced(self):
        per_token = self.function in ("token_stats", "top_logprobs")
        return not per_token and self.options.get("reduction") != "none"

    @property
    def has_gradient(self):
        return self.function != "top_logprobs"

    def in_dtype(self, dtype):
        return self._replace(dtype=dtype)

    @property
    def rounds_logits(self):
        return self.function == "cross_entropy" and "logits_dtype" not in self.options

    def names(self):
        names = self.reads.split()
        if self.head and "teacher" in names:
            names = ["teacher_x", "teacher_w", "teacher_b", *names[1:]]
        return [*(("x", "w", "b") if self.head else ("logits",)), *names]

    def _keywords(self, given):
        names = ("weight", "temperature", "support", "valid_vocab_size")
        return self.options | {name: given[name] for name in names if name in given}

    def __call__(self, given, **where):
        """shardloss's results."""
        keywords = self._keywords(given) | where
        arguments = [given[name] for name in ("target", "ids") if name in given]
        if not self.head:
            logits = [given[name] for name in ("logits", "teacher") if name in given]
            return getattr(shardloss, self.function)(*logits, *arguments, **keywords)
        w = given["w"]
        head = [given["x"], (w[:, :-LOW_RANK], w[:, -LOW_RANK:]) if self.low_rank else w]
        keywords["linear_bias"] = given.get("b")
        if "teacher_w" in given:
            head += [given["teacher_x"], given["teacher_w"]]
            keywords["teacher_bias"] = given.get("teacher_b")
        if self.function != "token_loss":
            return getattr(shardloss, f"linear_{self.function}")(*head, *arguments, **keywords)
        total, stats = shardloss.linear_token_loss(
            *head, *arguments, policy, given["advantage"], **keywords
        )
        return total, *stats

    def _project(self, given, prefix):
        x, w = (given[prefix + name].to(given["x"].dtype) for name in "xw")
        b = given.get(prefix + "b", torch.zeros(len(w))).to(x.dtype)
        wide = torch.promote_types(x.dtype, torch.float32)
        if self.low_rank and self.rounds_logits:  # each part's logits are rounded, as in PEFT
            base = F.linear(x[..., :-LOW_RANK], w[:, :-LOW_RANK], b)
            return (base + F.linear(x[..., -LOW_RANK:], w[:, -LOW_RANK:])).to(wide)
        logits = F.linear(x, w, b).to(wide)
        if self.rounds_logits:
            return logits
        # Float32 values, whose gradient still enters 16-bit products.
        return F.linear(*(each.detach().to(wide) for each in (x, w, b))) + (
            logits - logits.detach()
        )

    def formula(self, given):
        """The same results in plain PyTorch, from whole tensors."""
        keywords = self._keywords(given)
        for name in ("invariant", "logits_dtype"):
            keywords.pop(name, None)
        arguments = [given[name] for name in ("teacher", "target", "ids") if name in given]
        logits = self._project(given, "") if self.head else given["logits"]
        if "teacher_w" in given:
            arguments.insert(0, self._project(given, "teacher_"))
        if self.function != "token_loss":
            return getattr(oracle, self.function)(logits, *arguments, **keywords)
        stats = oracle.token_stats(logits, *arguments, **keywords)
        total = policy(stats, given["advantage"].to(logits)).where(counted(given), 0).sum()
        return total, *(None if each is None else each.detach() for each in stats)

    def expected(self, whole, scale=1.0):
        trained = [name for name in TRAINED if name in whole]
        return Expected(
            lambda *leaves: self.formula(whole | dict(zip(trained, leaves, strict=True))),
            *(whole[name] for name in trained),
            scale=scale,
            stock_dtype=whole["x"].dtype if self.head else torch.float32,
        )

    def check(self, whole, result, grads, scale=1.0):
        """`grads` are the whole gradients of the trained tensors, after `oracle.backward`."""
        expected = self.expected(whole, scale)
        expected.check_result(result)
        terms = None
        if "teacher" in whole:
            terms = cancelling(whole["logits"], whole["target"], **self._keywords(whole))
        assert len(grads) == len(leaves(whole)) * self.has_gradient
        for index, grad in enumerate(grads):
            expected.check_gradient(grad, index, terms)


_STATS = {"entropy": True, "argmax": True, "softcap": 9.0}
_ON_LOGITS = {
    "mean": Call("cross_entropy", "target", {}),
    "sum": Call("cross_entropy", "target weight", {"reduction": "sum", **ALL_LOSS_OPTIONS}),
    "none": Call("cross_entropy", "target", {"reduction": "none", "label_smoothing": 0.2}),
    "stats": Call("token_stats", "target temperature", _STATS),
    "several ids": Call("token_stats", "ids", {"entropy": True}),
    "support": Call("token_stats", "target temperature support", _STATS),
    "ids, support": Call("token_stats", "ids temperature support", _STATS),
    "top": Call("top_logprobs", "", {"k": 5}, collectives=2),
    "KL": Call("distillation_loss", "teacher target", {"hard_weight": 0.5}),
    "reverse KL": Call("distillation_loss", "teacher target", {"beta": 1.0, "reduction": "sum"}),
    "TV": Call("distillation_loss", "teacher target", {"divergence": "tv", **ALL_OPTIONS}, 2),
    "acceptance": Call(
        "distillation_loss", "teacher target", {"divergence": "acceptance", **ALL_OPTIONS}, 2
    ),
    "JSD": Call(
        "distillation_loss", "teacher target", {"beta": 0.3, "reduction": "none", **ALL_OPTIONS}, 2
    ),
}
_ON_HEADS = {
    **_ON_LOGITS,
    "token loss": Call("token_loss", "target temperature advantage", _STATS),
    "token loss of ids": Call("token_loss", "ids advantage", {"entropy": True}),
    "token loss of ids, support": Call("token_loss", "ids advantage support", {"entropy": True}),
    "low rank": _ON_LOGITS["mean"]._replace(low_rank=True),
    "float32 logits": Call(
        "cross_entropy", "target", {"logits_dtype": torch.float32}, dtype=torch.bfloat16
    ),
}
LOGITS = _ON_LOGITS | {"invariant": Call("token_stats", "target", {"invariant": True})}
HEADS = {f"head, {name}": call._replace(head=True) for name, call in _ON_HEADS.items()}
CALLS = LOGITS | HEADS
# For tests that are costly, and that reach the kinds through code which they all share.
FEW = ("several ids", "top", "head, mean", "head, support", "head, JSD", "head, token loss")


def each_call(names=CALLS, when=lambda call: True, quick=None):
    """Gives a test the name of each call, as `call`. Those outside `quick` count as slow."""
    chosen = [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in (quick or names)))
        for name in names
        if when(CALLS[name])
    ]
    return pytest.mark.parametrize("call", chosen)


def sets_for(target, classes, most=6):
    """Supports of 1 to `most` ids, with repeats, holes, and the target in only some."""
    ids = torch.randint(classes, (*target.shape, most))
    ids[..., most // 2] = ids[..., 0]
    ids[..., -1] = torch.where(torch.rand(target.shape) < 0.5, target, ids[..., -1])
    padding = torch.rand(ids.shape) < torch.rand(*target.shape, 1)
    padding[..., 0] = False
    return ids.masked_fill(padding, -100)


def tensors_for(call, *tokens, classes=21, padding=0, ignored=0.25):
    """The call's whole tensors, by name. The last `padding` classes are not valid."""
    valid = classes - padding
    logits, target = oracle.batch(*tokens, classes, classes=valid, ignored=ignored)
    if ignored == 1:
        target.fill_(-100)
    ids = random_ids(*tokens, 4, classes=valid) if tokens and all(tokens) else None
    ids = target[..., None].repeat(*[1] * len(tokens), 4) if ids is None else ids
    ids[..., 0] = target
    floats = {"logits": logits, "teacher": logits + 1.5 * torch.randn_like(logits)}
    for prefix, hidden in (("", HIDDEN), ("teacher_", TEACHER_HIDDEN)):
        floats[f"{prefix}x"] = torch.randn(*tokens, hidden)
        floats[f"{prefix}w"] = torch.randn(classes, hidden) / hidden**0.5
        floats[f"{prefix}b"] = torch.randn(classes)
    everything = {name: tensor.to(call.dtype) for name, tensor in floats.items()} | {
        "target": target,
        "ids": ids.masked_fill(target[..., None] == -100, -100),
        "support": sets_for(target, valid),
        "weight": torch.rand(classes) + 0.5,
        "temperature": torch.rand(tokens) + 0.5,
        "advantage": torch.randn(tokens),
    }
    whole = {name: everything[name] for name in call.names()}
    return whole | {"valid_vocab_size": valid} if padding else whole


def counted(given):
    """Which tokens count."""
    if "ids" in given:
        return (given["ids"] != -100).any(-1)
    if "target" in given:
        return given["target"] != -100
    return torch.ones(given.get("logits", given.get("x")).shape[:-1], dtype=torch.bool)


def unbiased(whole):
    return {name: value for name, value in whole.items() if name not in ("b", "teacher_b")}


def poisoned(whole):
    """With NaN wherever a call must not look: at ignored tokens, and in the padding."""
    given, ignored = placed(whole, "cpu", trains=False), ~counted(whole)
    for name in given.keys() & _PER_TOKEN:
        given[name][ignored] = torch.nan
    if "valid_vocab_size" in whole:
        for name, dim in (CLASS_DIMS | {"weight": 0}).items():
            if name in given:
                given[name].movedim(dim, 0)[whole["valid_vocab_size"] :] = torch.nan
    return given


def placed(whole, device, span=slice(None), trains=True):
    """Copies on the device, of the classes in `span`. The trained ones are leaves."""
    given = {}
    for name, value in whole.items():
        if name in CLASS_DIMS:
            value = value[span] if CLASS_DIMS[name] == 0 else value[..., span]
        if torch.is_tensor(value):
            value = value.to(device, memory_format=torch.contiguous_format, copy=True)
            value.requires_grad_(trains and name in TRAINED)
        given[name] = value
    return given


def leaves(given):
    return [given[name] for name in TRAINED if name in given]


def gradients(given, ranks=None, span=None, whole=None):
    """Of the trained tensors, with all ranks' classes."""
    grads = []
    for name in (name for name in TRAINED if name in given and given[name].grad is not None):
        grad = given[name].grad
        assert grad.dtype == given[name].dtype
        if ranks and name in CLASS_DIMS:
            grad = oracle.joined(ranks, grad, span, whole[name].shape, CLASS_DIMS[name])
        elif ranks:
            ranks.assert_same_bits(grad)
        grads.append(oracle.whole(grad))
    return grads


def backward(call, result, scale=1.0):
    if call.has_gradient:
        oracle.backward(result, scale)


def check_alone(call, whole, device, run=None, **options):
    """`run(call, given, **options)` may wrap the call. Returns its results."""
    given = placed(poisoned(whole), device)
    result = (run or Call.__call__)(call, given, **options)
    backward(call, result)
    call.check(whole, result, gradients(given))
    return result


def check_sharded(ranks, call, whole, device, run=None, **options):
    """The same on `torch.chunk`'s shards. All ranks must get the same bits."""
    classes = len(whole["w"]) if call.head else whole["logits"].shape[-1]
    given = placed(poisoned(whole), device, span := ranks.span(classes))
    options |= {"group": ranks.group, "vocab_size": classes}
    result = (run or Call.__call__)(call, given, **options)
    backward(call, result)
    grads = gradients(given, ranks, span, whole)
    for output in oracle.listed(result):
        ranks.assert_same_bits(output)
    if ranks.rank == 0:
        call.check(whole, result, grads)
