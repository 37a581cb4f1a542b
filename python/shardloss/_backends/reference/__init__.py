"""The kernels in plain PyTorch: the readable specification, for any device and for float64.

The other back ends are subclasses. Read `rows` first: the other modules build on it.
"""

from shardloss._backends.reference import fp8, head, ids, pairs, support, top
from shardloss._backends.reference.ids import first_ids
from shardloss._backends.reference.rows import RowKernels

__all__ = ["Kernels", "describe", "first_ids"]


def describe() -> str:
    return "plain PyTorch"


class Kernels(RowKernels):
    """The three kernels of every loss, and those that some kinds of call add to them."""

    name = "reference"  # as SHARDLOSS_BACKEND has it

    gather_ids = ids.gather_ids
    merge_ids = ids.merge_ids
    split_upstream = ids.split_upstream
    scatter_ids = ids.scatter_ids
    gather_sparse_ids = ids.gather_sparse_ids
    scatter_sparse_ids = ids.scatter_sparse_ids

    pattern_of = support.pattern_of
    gather_values = support.gather_values
    project_values = support.project_values
    support_statistics = support.support_statistics
    check_support = support.check_support
    support_gradient = support.support_gradient
    scatter_values = support.scatter_values
    multiply_sparse = support.multiply_sparse

    select = top.select
    merge_top = top.merge_top

    pair_statistics = pairs.pair_statistics
    pair_merge = pairs.pair_merge
    pair_sums = pairs.pair_sums
    pair_gradient = pairs.pair_gradient

    write_head_checks = head.write_head_checks
    compare_inputs = head.compare_inputs
    round_sum = head.round_sum

    split_gradient = fp8.split_gradient
    cast_transposed = fp8.cast_transposed
    multiply_fp8 = fp8.multiply_fp8
