"""The GPU back end. Each kernel sits beside its launcher; `Kernels` binds them.

It is installed as `shardloss.triton_kernels`, because Triton has a top-level package of this name.
The symlink in `python/shardloss/` serves mypy and uninstalled checkouts.
"""

from .arguments import Prepared
from .cross_entropy import gradient, merge, statistics
from .distillation import gradient as pair_gradient
from .distillation import merge as pair_merge
from .distillation import statistics as pair_statistics
from .distillation.sums import pair_sums
from .fp8.cast import cast_transposed, multiply_fp8
from .fp8.split import split_gradient
from .head import checks as head_checks
from .head import round_sum
from .launch import describe, obstacle
from .ledger import note_upstream
from .several_ids import backward as ids_backward
from .several_ids import forward as ids_forward
from .several_ids.first import first_ids
from .support import ids as sparse_ids
from .support import pattern, products, values
from .support import statistics as over_support
from .top_k import merge as top_merge
from .top_k import select


class Kernels(Prepared):
    name = "triton"
    describe = staticmethod(describe)
    obstacle = staticmethod(obstacle)
    first_ids = staticmethod(first_ids)
    statistics = statistics.statistics
    merge = merge.merge
    gradient = gradient.gradient
    note_upstream = note_upstream
    gather_ids = ids_forward.gather_ids
    merge_ids = ids_forward.merge_ids
    split_upstream = ids_backward.split_upstream
    scatter_ids = ids_backward.scatter_ids
    pattern_of = pattern.pattern_of
    gather_values = values.gather_values
    project_values = products.project_values
    support_statistics = over_support.support_statistics
    check_support = over_support.check_support
    support_gradient = values.support_gradient
    scatter_values = values.scatter_values
    gather_sparse_ids = sparse_ids.gather_sparse_ids
    scatter_sparse_ids = sparse_ids.scatter_sparse_ids
    multiply_sparse = products.multiply_sparse
    select = select.select
    merge_top = top_merge.merge_top
    write_head_checks = head_checks.write_head_checks
    compare_inputs = head_checks.compare_inputs
    round_sum = round_sum.round_sum
    split_gradient = split_gradient
    cast_transposed = cast_transposed
    multiply_fp8 = multiply_fp8
    pair_statistics = pair_statistics.pair_statistics
    pair_merge = pair_merge.pair_merge
    pair_sums = pair_sums
    pair_gradient = pair_gradient.pair_gradient
