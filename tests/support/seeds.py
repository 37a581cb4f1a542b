"""The run's seed, which `pytest --seed` sets. Every test must pass with any."""

import os
import random

import torch


def choose(seed):
    os.environ["SHARDLOSS_TEST_SEED"] = str(seed)  # for the ranks and other child processes


def start(offset=0):
    """Seeds the generators, and returns the seed. A test of many cases gives each an offset."""
    seed = 100_000 * int(os.environ.get("SHARDLOSS_TEST_SEED", 0)) + offset
    torch.manual_seed(seed)
    random.seed(seed)
    return seed


def run_each(offsets, check):
    """Returns `check(seed)` for each, and names the seed that fails."""
    results = []
    for offset in offsets:
        seed = start(offset)
        try:
            results.append(check(seed))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return results
