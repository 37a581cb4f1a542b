"""The GPU back end. Each kernel sits beside its launcher; `shardloss._plan` is their contract."""

from .gradient_kernel import gradient
from .launch import INTERPRETED
from .merge_kernel import merge
from .statistics_kernel import statistics

DEVICES = ("cuda", "cpu") if INTERPRETED else ("cuda",)

__all__ = ["DEVICES", "gradient", "merge", "statistics"]
