"""The operands of a head's FP8 matmuls. `shardloss._head.fp8` has the method."""
