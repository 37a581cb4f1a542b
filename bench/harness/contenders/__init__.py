"""Every implementation that is timed, estimated or checked. Each module here registers its own."""

from shardloss._bench.contenders import ours, peers, pytorch  # noqa: F401
from shardloss._bench.contenders.registry import CONTENDERS, is_ours, named

__all__ = ["CONTENDERS", "is_ours", "named"]
