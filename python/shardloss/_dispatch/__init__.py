"""`loss_parallel()`, and what it does with PyTorch's own functions."""
