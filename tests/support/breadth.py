"""Marks that say which runs take a test."""

import pytest

from backends import GPU

also_on_gpus = pytest.mark.usefixtures("any_device")


def cases(names, usual, further):
    """`parametrize`, where the `further` values are slow: they repeat a kind of case."""
    several = "," in names
    slow = [pytest.param(*each if several else [each], marks=pytest.mark.slow) for each in further]
    return pytest.mark.parametrize(names, [*usual, *slow])


def fewer_on_gpus(names, usual, further):
    """Like `cases`, for values that are slow only where each must compile its kernels."""
    return cases(names, usual, further) if GPU else cases(names, [*usual, *further], [])
