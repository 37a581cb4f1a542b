"""The parts of the Megatron-Core adapter."""
