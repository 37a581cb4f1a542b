"""What a call asks for. Each option is declared once, here, with any check beyond its type."""

import numbers
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, cast, get_origin, get_type_hints

import torch

# Class indices travel as float32, which holds integers up to 2**24.
MAX_VOCAB_SIZE = 2**24 - 2

Check = Callable[[str, object], object]  # it takes an option's name and value


def _one_of(*values: str | None, hint: str = "") -> Check:
    listed = f"{', '.join(map(repr, values[:-1]))} or {values[-1]!r}"

    def check(name: str, value: object) -> object:
        if value not in values:
            raise ValueError(f"{name} must be {listed}, got {value!r}{hint}")
        return value

    return check


def _logits_dtype(name: str, value: object) -> object:
    if not isinstance(value, torch.dtype):
        raise ValueError(f"{name} must be a torch.dtype or None, got {value!r}")
    return value


def _integer(name: str, value: object) -> int:
    if isinstance(value, torch.SymInt):
        return cast(int, value)  # `int` would tie a compiled graph to this value
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in int64, got {value}")
    return int(value)


def _real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    return value if type(value) is float else float(value)


def _within(convert: Check, least: float, most: float | None, limits: str) -> Check:
    """Return the check of a number. `limits` says in words what it may be."""

    def check(name: str, value: object) -> object:
        number: Any = convert(name, value)
        if not least <= number or (most is not None and number > most):
            # torch 2.11's Dynamo cannot format a scheduled number, and would lose the whole text.
            got = "" if torch.compiler.is_dynamo_compiling() else f", got {number}"
            raise ValueError(f"{name} must be {limits}{got}")
        return number

    return check


_count = _within(_integer, 1, None, "at least 1")
_classes = _within(_integer, 1, MAX_VOCAB_SIZE, f"from 1 to {MAX_VOCAB_SIZE}")
_amount = _within(_real, 0.0, sys.float_info.max, "finite and not negative")
_share = _within(_real, 0.0, 1.0, "from 0 to 1")
# Scales reach the kernels as float32, multiplied by one another.
_scale = _within(_real, 1e-12, 1e12, "positive, from 1e-12 to 1e12")


def _ignore_index(name: str, value: object) -> object:
    return -100 if value is None else _integer(name, value)  # as in `F.linear_cross_entropy`


class Options(NamedTuple):
    """The keywords that are no tensor or group, and what follows from the tensors' shapes."""

    kind: str = "cross_entropy"  # or "token_stats", "top_k" or "distillation"
    reduction: Annotated[str, _one_of("mean", "sum", "none")] = "none"
    ignore_index: Annotated[int, _ignore_index] = -100
    vocab_size: Annotated[int | None, _classes] = None
    vocab_start: Annotated[int | None, _integer] = None
    valid_vocab_size: Annotated[int | None, _count] = None
    logit_scale: Annotated[float, _scale] = 1.0
    softcap: Annotated[float | None, _scale] = None
    temperature: Annotated[float, _scale] = 1.0
    inplace_backward: bool = False
    invariant: bool = False
    label_smoothing: Annotated[float, _share] = 0.0
    z_loss: Annotated[float, _amount] = 0.0
    scheduled: str = ""  # in a compiled graph, the names of those that may change from step to step
    # Of results per token.
    entropy: bool = False
    argmax: bool = False
    ids: int = 0  # per token, in a target that has a dimension for them
    has_support: bool = False
    k: Annotated[int, _count] = 0
    # Of a distillation.
    divergence: Annotated[
        str | None, _one_of("tv", "acceptance", None, hint=". beta picks a KL or the JSD")
    ] = None
    beta: Annotated[float | None, _share] = None
    cross_entropy: bool = False  # beside the divergence
    soft_weight: Annotated[float, _amount] = 1.0
    hard_weight: Annotated[float, _amount] = 0.0
    teacher_logit_scale: Annotated[float, _scale] = 1.0
    teacher_softcap: Annotated[float | None, _scale] = None
    teacher_vocab_size: Annotated[int | None, _classes] = None
    # Of a head.
    chunk_size: Annotated[int | None, _count] = None
    skip_ignored: bool = False
    reduce_input_grad: bool = True
    data_parallel: Annotated[str | None, _one_of("mean", "sum", None)] = None
    logits_dtype: Annotated[torch.dtype | None, _logits_dtype] = None
    fp8_backward: bool = False
    dtensor_reduces: bool = False  # the partial gradient that is left otherwise


OPTION_TYPES = get_type_hints(Options)
_HINTS = get_type_hints(Options, include_extras=True)
_CHECKS = {name: hint.__metadata__[0] for name, hint in _HINTS.items() if get_origin(hint)}
_OPTIONAL = tuple(name for name, kind in OPTION_TYPES.items() if isinstance(None, kind))


def _checked(**given: Any) -> Options:
    for name, value in list(given.items()):
        if name not in _CHECKS:
            given[name] = OPTION_TYPES[name](value)
        elif value is not None or name not in _OPTIONAL:
            given[name] = _CHECKS[name](name, value)
    options = Options(**given, cross_entropy=bool(given.get("hard_weight", 0) != 0))
    if options.vocab_start is not None and options.vocab_size is None:
        raise ValueError("vocab_start needs vocab_size, the size of the whole vocabulary")
    if options.vocab_start is not None and options.teacher_vocab_size is not None:
        raise ValueError(
            "teacher_vocab_size needs the student's shards to follow torch.chunk too, so it "
            "cannot be combined with vocab_start"
        )
    if options.divergence and options.beta is not None:
        raise ValueError(
            f"beta picks a KL or the JSD, so leave it out with divergence={options.divergence!r}"
        )
    if options.invariant and options.label_smoothing:
        raise ValueError(
            "invariant=True cannot be combined with label_smoothing, whose sum over the logits "
            "depends on their order"
        )
    if options.data_parallel and not options.reduce_input_grad:
        raise ValueError(
            "data_parallel gives each rank its input's whole gradient, so it cannot be combined "
            "with reduce_input_grad=False"
        )
    return options


_remembered = lru_cache(maxsize=512, typed=True)(_checked)


def make_options(**given: Any) -> Options:
    if not torch.compiler.is_dynamo_compiling():
        try:
            return _remembered(**given)
        except TypeError:
            pass  # a value that cannot be hashed: the checks know whether it is wrong
    return _checked(**given)
