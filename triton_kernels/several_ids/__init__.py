"""The kernels for several ids per token. `shardloss._backends.reference.ids` has the formulas."""
