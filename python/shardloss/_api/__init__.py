"""The public functions and their checks."""
