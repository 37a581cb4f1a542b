"""The kernels for several ids per token. `shardloss._backends.reference_ids` has the formulas."""
