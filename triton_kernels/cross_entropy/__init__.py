"""The three kernels that every call runs: statistics, merge and gradient."""
