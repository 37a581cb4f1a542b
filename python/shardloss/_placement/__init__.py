"""From plain shards and DTensors to local tensors, and back."""
