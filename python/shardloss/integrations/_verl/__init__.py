"""The parts of the verl adapter."""
