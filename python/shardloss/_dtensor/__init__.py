"""The door: from the caller's tensors to this rank's plain ones and a group, and results back."""
