"""The kernels in plain PyTorch: the readable specification, for any device and for float64.

The other back ends are subclasses. Read `rows` first: the other modules build on it.
"""

from shardloss._backends.reference import head, ids, pairs, support, top


class Kernels(
    ids.IdKernels, support.SupportKernels, top.TopKernels, pairs.PairKernels, head.HeadKernels
):
    """The three kernels of every loss, and those that some kinds of call add to them."""

    name = "reference"  # as SHARDLOSS_BACKEND has it
    first_ids = staticmethod(ids.first_ids)

    @staticmethod
    def describe() -> str:
        return "plain PyTorch"

    @staticmethod
    def obstacle(device: str) -> str | None:
        """Return why these kernels cannot take tensors on such a device, or None if they can."""
        return None
