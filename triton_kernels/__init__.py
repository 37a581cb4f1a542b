"""The GPU back end. Each kernel sits beside its launcher; `shardloss._contract` binds them."""

from . import (
    gradient_kernel,
    merge_kernel,
    mixture_kernel,
    pair_gradient_kernel,
    pair_merge_kernel,
    pair_statistics_kernel,
    statistics_kernel,
)
from .arguments import Prepared
from .launch import serves

__all__ = ["Kernels", "serves"]


class Kernels(Prepared):
    statistics = statistics_kernel.statistics
    merge = merge_kernel.merge
    gradient = gradient_kernel.gradient
    pair_statistics = pair_statistics_kernel.pair_statistics
    pair_merge = pair_merge_kernel.pair_merge
    mixture = mixture_kernel.mixture
    pair_gradient = pair_gradient_kernel.pair_gradient
