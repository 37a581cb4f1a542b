"""Mistakes in a support. Each rank adds what it finds to the buffer, so all of them raise."""

from typing import NoReturn

from torch import Tensor

from shardloss._contract import faults
from shardloss._contract.fields import SUPPORT_TAIL
from shardloss._contract.plan import Plan

BAD_OFFSETS = "shardloss: support_offsets must start at 0, never fall, and end at len(support)"
BAD_ID = "shardloss: an id in support is out of range and is not ignore_index"
EMPTY = "shardloss: a token has a target but an empty support"
SETS_DIFFER = "shardloss: the ranks of the group hold different ids in support"


def findings(buffer: Tensor, plan: Plan) -> faults.Findings:
    tails = faults.records(buffer, plan)[:, plan.support_tail :]
    yield BAD_OFFSETS, tails[:, SUPPORT_TAIL.bad_offsets] != 0
    yield BAD_ID, tails[:, SUPPORT_TAIL.bad_id] != 0
    yield EMPTY, tails[:, SUPPORT_TAIL.empty] != 0
    yield SETS_DIFFER, faults.fingerprints_differ(tails, 0, plan.world)


def raise_fault(buffer: Tensor, plan: Plan, first_token: int, positions: Tensor | None) -> NoReturn:
    text, flags = next(each for each in findings(buffer, plan) if each[1].any())
    token = faults.token_name(int(flags.nonzero()[0]), first_token, positions)
    advice = {
        BAD_OFFSETS: "Token t has support[support_offsets[t] : support_offsets[t + 1]]",
        BAD_ID: f"Ids go from 0 to {plan.classes - 1}, and {plan.options.ignore_index} is padding",
        EMPTY: "If the sampler means every class by that, score such tokens without support",
        SETS_DIFFER: "Give every rank the same global class indices",
    }
    error = IndexError if text == BAD_ID else ValueError
    raise error(f"{text}, first at token {token}. {advice[text]}")
