"""`loss_parallel()`, and what it does with PyTorch's own functions.

DTensor's handler table sees a loss only after autograd has decomposed it, which is too late to
fuse, and a function mode alone is lost when a checkpoint recomputes. So the first entry registers
kernels for the composite ops, which hand a call on outside the context. They stay for good, because
removing one would free it under another thread's call. `F.linear_cross_entropy` has no op, so the
context swaps that function.
"""
