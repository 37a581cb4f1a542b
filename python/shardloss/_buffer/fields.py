"""Where each number lies in the buffers that the kernels share. Triton and C++ are told from here.

A row's logits are `z = scale * v`, where `v` is `x`, or `tanh(tanh_scale * x)` under a soft cap.
The statistics kernel fills one flat buffer, which is summed over the group:

    ticket | count of faults | an `Entry` per rank | a `Record` per row

A record goes on with `world * parts` `Slot`s, and then a tail: the teacher's `v` at the target, or
a fingerprint of several ids and then each one's `v`. With a support, it ends in a `SupportTail`.
A head's first message goes on with padding, and ends with samples of its hidden states.
A rank writes zeros in the other ranks' entries and slots, so the sum carries those unchanged.
The tuples below hold offsets; -1 marks a field that is off.
"""

from typing import NamedTuple

from shardloss._checks.facts import FIRST_ROUNDED, Facts

NO_CLASS = 2**24 - 1  # in a fingerprint, marks a bad target or temperature
FARTHEST = -1e20  # below a maximum: its exponential is 0, and its differences are finite
# Differences between a student and a teacher are scaled by it. Even where every class is masked
# with the lowest float32, their sum then stays finite.
CROSS_SCALE = 2.0**-26
# As powers of two: a smaller overlap of two distributions is saved with a scale, or counts as none.
UNSCALED_OVERLAP_EXPONENT, LOWEST_OVERLAP_EXPONENT = -32, -960
SAMPLES = 128  # elements of a head's hidden states that the ranks compare
SAMPLE_STEP = 40503  # between their channels, in 65536ths of the hidden size: the golden ratio
PROJECTIONS = 4
# Of a ledger. In one sum, the largest of these gradients would hide a difference in the others.
OF_LOSSES, OF_EMBEDDING, OF_LINEAR, SECTIONS = range(4)
FINGERPRINT_SIZE = 4  # three centred bytes, and the sum of their squares
# An invariant sum is exact integer arithmetic in bins; see `_backends.reference.bins`.
BINS, BIN_BITS = 3, 23


class Entry(NamedTuple):
    start: int  # the shard's first class
    width: int
    vocab_size: int  # negative if the rank refuses its arguments
    facts: int  # a float for each of the `Facts`
    rounded: int  # the first fact that may differ by rounding
    notes: int  # the rank's `Notes`, for each of the `SECTIONS`
    size: int


class Notes(NamedTuple):
    """What a rank's backward passes leave for the group's next call; see `_checks.ledger`."""

    passes: int  # their number. In an entry, the ledger's scope is added to any but 0.
    calls: int  # two digests of which calls they belong to: int32 in a ledger, 23 bits in an entry
    squares: int  # the sum of their upstream gradients' squares; in an entry, -1 if not finite
    projections: int  # `PROJECTIONS` sums of those gradients, each with its own random signs
    size: int


class Record(NamedTuple):
    """From a sum and a sum of squares, every rank can tell whether all wrote the same."""

    picked: int  # the target's v
    digits: int  # the fingerprint: three centred bytes of the target
    digits_squared: int
    factor: int  # log2 of the row's scale times its target's class weight
    factor_squared: int
    slots: int


class Slot(NamedTuple):
    """Sums over a part of a rank's columns. A slot of zeros is empty.

    All but the argmax leave the target out. So `1 - p` is a sum of small terms, not a difference.
    """

    max_logit: int  # max v
    sum_exp: int  # sum exp(z - max z). With `invariant` and no entropy, only 0 and NaN matter.
    sum_logits: int  # sum w * (v - max v), with label smoothing
    sum_weights: int  # sum w, with label smoothing
    moment: int  # sum exp(z - max z) * (v - max v), with entropy
    best: int  # max x, with argmax
    winner: int  # 1 + the first class that holds it, with argmax
    # With a teacher, whose `v` is called `u`, and at the divergence's temperature:
    soft_sum_exp: int
    teacher_max: int
    teacher_sum_exp: int
    # CROSS_SCALE * sum e * ((v - max v) - (u - max u) * teacher_scale / scale), where `e` are the
    # terms of the teacher's sum in the forward KL, and of the student's in the reverse KL
    cross: int
    bins: int  # with `invariant`: each of `BINS` integers as its high part and its low `BIN_BITS`
    size: int


class SupportTail(NamedTuple):
    """It starts with a fingerprint of the token's set. Then each rank that finds a fault adds 1."""

    bad_offsets: int
    bad_id: int
    empty: int
    size: int


class Saved(NamedTuple):
    """What the merge keeps of each row for the gradient."""

    max_logit: int
    sum_exp: int
    on_softmax: int  # the value's derivative in z, over the class's probability
    at_target: int  # its derivative in the target's z, but for the smoothing's even share
    excess: int  # the entropy less log(sum_exp)
    size: int


class Totals(NamedTuple):
    loss: int
    weight: int
    faults: int
    size: int


class PairSaved(NamedTuple):
    """The same for a student Q and a teacher P. A share is 1 over a sum of exponentials."""

    max_logit: int
    teacher_max: int
    share: int
    teacher_share: int
    hard_share: int  # at temperature 1
    shift: int  # log(teacher's sum / student's)
    # KL(Q, P) in the reverse KL, and KL(Q, mixture) in the JSD. In the total variation it is Q's
    # mass where Q is below P, and in the acceptance that over the overlap.
    mean: int
    above: int  # the same where Q is above P, times 2 ** exponent
    exponent: int  # 0, or for a tiny overlap a whole number that keeps `above` within float32
    at_target: int  # the loss's derivative in the target's v
    size: int


class PairTotals(NamedTuple):
    """It starts like `Totals`."""

    loss: int
    weight: int
    faults: int
    divergence: int
    cross_entropy: int
    size: int


TICKET, FAULTS, HEADER = range(3)
NOTES = Notes(0, 1, 3, 4, 4 + PROJECTIONS)
_NOTES_START = 3 + len(Facts._fields)
ENTRY = Entry(0, 1, 2, 3, 3 + FIRST_ROUNDED, _NOTES_START, _NOTES_START + SECTIONS * NOTES.size)
RECORD = Record(0, 1, 4, 5, 6, 7)
SUPPORT_TAIL = SupportTail(*range(FINGERPRINT_SIZE, FINGERPRINT_SIZE + 4))
SAVED = Saved(*range(6))
TOTALS = Totals(*range(4))
PAIR_SAVED = PairSaved(*range(11))
PAIR_TOTALS = PairTotals(*range(6))


class Fields(NamedTuple):
    slot: Slot
    ticket: int = TICKET  # counts a merge kernel's programs as they finish
    faults: int = FAULTS  # 0 until a merge finds one
    header: int = HEADER
    entry: Entry = ENTRY
    notes: Notes = NOTES
    record: Record = RECORD
    saved: Saved = SAVED
    totals: Totals = TOTALS
    pair_saved: PairSaved = PAIR_SAVED
    pair_totals: PairTotals = PAIR_TOTALS
    support_tail: SupportTail = SUPPORT_TAIL
    farthest: float = FARTHEST
    cross_scale: float = CROSS_SCALE


def make_fields(
    smoothing: bool, entropy: bool, argmax: bool, teacher: bool, invariant: bool
) -> Fields:
    sizes = (
        1,
        1,
        smoothing,
        smoothing,
        entropy,
        argmax,
        argmax,
        *[teacher] * 4,
        2 * BINS * invariant,
    )
    slot = Slot._make([*(sum(sizes[:i]) if n else -1 for i, n in enumerate(sizes)), sum(sizes)])
    return Fields(slot)
