"""The GPU back end. Each kernel sits beside its launcher; `shardloss._contract` binds them."""

from . import gradient_kernel, merge_kernel, statistics_kernel
from .arguments import Prepared
from .launch import serves

__all__ = ["Kernels", "serves"]


class Kernels(Prepared):
    statistics = statistics_kernel.statistics
    merge = merge_kernel.merge
    gradient = gradient_kernel.gradient
