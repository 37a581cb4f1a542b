"""The one table of faults, and the tolerances below which a difference is none."""

from typing import NamedTuple

from shardloss._checks.facts import OWN_TOKENS, TABLE

ROUNDING = 2.0**-21  # between numbers that ranks worked out in different ways
FACTOR_SPREAD = 0.01  # in log2: passes a temperature or class weight that was rounded to bfloat16
SMALLEST_FACTOR = 2.0**-100
LARGEST_SCALE = 2.0**123  # over a token's temperature; the kernels' factors must not overflow
# The mean over a sample of hidden states of each element's variance between the ranks, relative to
# its square plus the typical one. Two ranks pass until they differ by about a tenth.
SAMPLE_VARIANCE = 2.0**-8
UPSTREAM_SPREAD = 0.02  # of a gradient's norm: it passes one that was rounded to bfloat16
SMALLEST_NORM = 1e-15  # below it, squares underflow
DIGEST_FACTORS = (0x2545F491, 0x61C88647, 0x5BD1E995)  # odd, and with no pattern in their bits

WAY_OUT = ". If your program is correct, SHARDLOSS_CHECKS=exact turns this check off"
_AT_TOKEN = "{text}, first at token {token}. "
_SAME_VALUES = _AT_TOKEN + "Give every rank the same values"
_OUT_OF_RANGE = (
    "target {target} (token {token}) is out of range: it must be from 0 to {last_class}, or "
    "ignore_index={ignore_index}{if_alone}"
)


class Fault(NamedTuple):
    text: str  # a device-side assert carries only fixed text
    on_host: str = "{text}"  # `judge` fills in the values
    error: type[Exception] = ValueError


# In the header.
MISFIT = Fault(
    "shardloss: a rank's weight or bias, such as linear_weight or linear_bias, does not fit its "
    "call, or its teacher's shard does not line up with the student's. That rank names the cause"
)
BAD_SHARDS = Fault(
    "shardloss: the shards do not tile the vocabulary; check vocab_size and vocab_start",
    "the shards do not tile the vocabulary ({shards}). Pass vocab_size for uneven shards, and "
    "vocab_start too if the split is not torch.chunk's",
)
DISAGREEMENTS = tuple(
    Fault(f"shardloss: the ranks differ in {fact.subject}", "{disagreement}") for fact in TABLE
)
OTHER_CALLS = Fault(
    "shardloss: since their last call, the ranks of the group have run the backward passes of "
    "different calls, or in different orders. Those gradients are wrong" + WAY_OUT
)
OTHER_UPSTREAM = Fault(
    "shardloss: in the last backward pass, the ranks of the group sent different gradients into "
    "the results, so its gradients are wrong. Every rank must compute the same loss from all "
    "tokens' results, with the same weights and divisor" + WAY_OUT
)

# In a head's samples.
INPUTS_DIFFER = Fault(
    "shardloss: the ranks of the group hold different hidden states in input or teacher_input, or "
    "ignore different tokens. Tensor-parallel ranks need the same batch, and the same seed for "
    "dropout" + OWN_TOKENS + WAY_OUT
)

# In a token's record.
BAD_TARGET = Fault(
    "shardloss: a target is out of range and is not ignore_index", _OUT_OF_RANGE, IndexError
)
BAD_TEMPERATURE = Fault(
    "shardloss: a temperature is not positive and finite, or too small for float32",
    "temperature must be positive and finite, and above {coldest:.1e}, got {temperature} for "
    "token {token}",
)
TARGETS_DIFFER = Fault(
    "shardloss: the ranks of the group hold different targets" + OWN_TOKENS,
    "the ranks of the group hold different targets{if_tempered}: token {token} has target {target} "
    "on rank {rank}, but not on all. Give every rank the same global class indices" + OWN_TOKENS,
)
FACTORS_DIFFER = Fault(
    "shardloss: the ranks differ in a token's temperature or class weight", _SAME_VALUES
)
BAD_ID = Fault(
    "shardloss: one of a token's targets is out of range and is not ignore_index",
    _OUT_OF_RANGE,
    IndexError,
)
IDS_DIFFER = Fault(
    "shardloss: the ranks of the group hold different targets, past a token's first id",
    _SAME_VALUES,
)
BAD_OFFSETS = Fault(
    "shardloss: support_offsets must start at 0, never fall, and end at len(support)",
    _AT_TOKEN + "Token t has support[support_offsets[t] : support_offsets[t + 1]]",
)
BAD_SUPPORT = Fault(
    "shardloss: an id in support is out of range and is not ignore_index",
    _AT_TOKEN + "Ids go from 0 to {last_class}, and {ignore_index} is padding",
    IndexError,
)
EMPTY_SUPPORT = Fault(
    "shardloss: a token has a target but an empty support",
    _AT_TOKEN + "If the sampler means every class by that, score such tokens without support",
)
SUPPORTS_DIFFER = Fault(
    "shardloss: the ranks of the group hold different ids in support",
    _AT_TOKEN + "Give every rank the same global class indices",
)
