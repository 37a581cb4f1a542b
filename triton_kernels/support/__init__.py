"""A softmax over the classes that a sampler kept: sparse logits, their sums and their products."""
