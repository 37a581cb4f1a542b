"""The one table of what the ranks of a group must agree on.

A rank's entry holds its shard and a float for each fact. The same entry travels in the header of an
all-reduce, through the store in a group's first calls, and in `data_parallel`'s all-gather.
"""

import os
from itertools import product
from typing import Annotated, NamedTuple, get_type_hints

import torch

ANY = -1.0  # agrees with every value. A NaN would trip the process group's NaN check.
OWN_TOKENS = ". If each rank has its own batch, as under FSDP, pass data_parallel"
# `os.getenv` takes four Python calls to read this dictionary, and raises inside if a name is unset.
read_environment = vars(os.environ)["_data"].get

_FLAG = False, True
_CODE = ()  # a number that would mean nothing in a message
_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_DTYPE_PAIRS = None, *product(_DTYPES, _DTYPES)
_FUNCTIONS = "a loss", "support", "top_k", "distillation", "embedding", "linear", "backward()"
_OBJECTIVES = None, "none", "sum", "mean", "token_stats", "loss_fn"


class Facts(NamedTuple):
    """Each has the words for its error, or else its name, and its possible values unless a number.

    Causes come before their symptoms. A fact that is named like an option starts with that option's
    value. Numbers are not negative, and None counts as 0.
    """

    exact: Annotated[bool, "whether SHARDLOSS_CHECKS=exact is set", _FLAG] = False
    data_parallel: Annotated[str | None, "data_parallel", (None, "mean", "sum")] = None
    function: Annotated[
        str, "the kind of call, as they do if one has skipped a call or a backward()", _FUNCTIONS
    ] = "a loss"
    teacher: Annotated[int, "teacher_vocab_size, or the teacher's shapes and dtypes", _CODE] = 0
    hidden_size: Annotated[int, "the hidden size"] = 0
    dtypes: Annotated[object, "the head's dtype, or its input's", _DTYPE_PAIRS] = None
    logits_dtype: Annotated[object, "logits_dtype", (None, torch.float32)] = None
    tokens: Annotated[int, "the number of tokens" + OWN_TOKENS] = 0
    token_digest: Annotated[
        int,
        "their tokens: they hold different ids for an embedding, or different targets or "
        "skip_ignored for the tokens that they skip" + OWN_TOKENS,
        _CODE,
    ] = 0
    chunk: Annotated[int, "the head's chunks: check chunk_size and vocab_size", _CODE] = 0
    objective: Annotated[object, "the head's function or reduction", _OBJECTIVES] = None
    checkpoint: Annotated[bool, "whether the call runs under activation checkpointing", _FLAG] = (
        False
    )
    gradients: Annotated[
        int,
        "what requires grad, or in whether the input gets a summed gradient "
        "(requires_grad, no_grad, reduce_input_grad)",
        _CODE,
    ] = 0
    parts: Annotated[int, "the number of tokens", _CODE] = 0
    entropy: Annotated[bool, "entropy", _FLAG] = False
    argmax: Annotated[bool, "argmax", _FLAG] = False
    invariant: Annotated[bool, "invariant", _FLAG] = False
    classes: Annotated[int, "vocab_size or valid_vocab_size"] = 0
    ids: Annotated[int, "the number of ids per token"] = 0
    k: int = 0
    formula: Annotated[
        int, "divergence or beta, which must be 0 on all, 1 on all, or between on all", _CODE
    ] = 0
    # From here on they may differ by rounding, since ranks may work them out in different ways.
    logit_scale: float = 0.0
    softcap: float | None = None
    temperature: float = 0.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    teacher_logit_scale: float = 0.0
    teacher_softcap: float | None = None
    beta: float | None = None
    soft_weight: float = 0.0
    hard_weight: float = 0.0


class Fact(NamedTuple):
    subject: str
    values: tuple[object, ...] | None = None

    def encode(self, value: object) -> float:
        if self.values and value != ANY:
            return float(self.values.index(value))
        if isinstance(value, int):
            return float(value % 2**24)  # which float32 holds exactly
        return value if isinstance(value, float) else 0.0

    def decode(self, number: float) -> object:
        return self.values[int(number)] if self.values else f"{number:.8g}"


TABLE = tuple(
    Fact(*getattr(hint, "__metadata__", [name]))
    for name, hint in get_type_hints(Facts, include_extras=True).items()
)
FIRST_ROUNDED = Facts._fields.index("logit_scale")


def encode(facts: Facts) -> tuple[float, ...]:
    return tuple(map(Fact.encode, TABLE, facts))


def is_exact() -> bool:
    """Return whether the user has turned off the checks that infer a mistake."""
    setting = read_environment(b"SHARDLOSS_CHECKS")
    if setting and setting != b"exact":
        raise ValueError(f"SHARDLOSS_CHECKS must be exact or unset, got {setting.decode()!r}")
    return bool(setting)
