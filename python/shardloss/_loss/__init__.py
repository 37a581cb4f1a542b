"""The passes over local tensors, with their collectives, custom ops and autograd."""
