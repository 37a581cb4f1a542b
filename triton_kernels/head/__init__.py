"""The small kernels around a fused head's matrix products."""
