"""Tells the user that an adapter is on, or why it is not."""

import logging
import warnings

import torch

_LOGGER = logging.getLogger("shardloss")


@torch.compiler.assume_constant_result  # so that it speaks while a graph is traced
def report(message: str, level: int = logging.WARNING) -> None:
    """Log the message. Raise a warning too, which trainers may filter, unless it is only news."""
    _LOGGER.log(level, "shardloss: %s", message)
    if level > logging.INFO:
        warnings.warn(f"shardloss: {message}", stacklevel=2)


class Status:
    """Whether one head or loss has run in training. It reports each thing once."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self.is_announced = self.has_trained = False
        self.warnings: list[str] = []

    def ran(self) -> None:
        # A graph that read the flag would be compiled again for its second step.
        if torch.compiler.is_compiling() or not self.is_announced:
            report(f"{self.name} is on", logging.INFO)
        self.is_announced = True
        if torch.is_grad_enabled():
            self.has_trained = True

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            report(message)

    def missed(self, cause: str, lost: str = "") -> None:
        """Report a step that went without it. That is an error if it loses the options `lost`."""
        message = f"{self.name} did not run, because {cause}"
        if lost:
            raise RuntimeError(f"shardloss: {lost} would be lost: {message}")
        self.warn(message)

    def end_step(self, cause: str) -> None:
        """Report `cause` if the step that ends here has trained without this head or loss."""
        if torch.is_grad_enabled() and not self.has_trained:
            self.missed(cause)
        self.has_trained = False
