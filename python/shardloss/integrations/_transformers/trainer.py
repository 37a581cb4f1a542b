"""Keeps the head fused under `Trainer(label_smoothing_factor=...)`, which takes the labels away."""

import functools
from typing import Any

from shardloss.integrations._overriding import overridden
from shardloss.integrations._transformers.loss import CausalLMLoss
from shardloss.integrations._transformers.switch import switched


def _own_loss(trainer: Any, model: Any) -> Any:
    """The switched model's, if it can do the work of the trainer's smoother."""
    if trainer.label_smoother is None or trainer.compute_loss_func is not None:
        return None
    if (forward := switched(model)) is None:
        return None
    model = forward.model
    # The smoother drops a mixture of experts' auxiliary loss, which the model would add.
    adds_loss = getattr(model.config.get_text_config(), "output_router_logits", False)
    is_ours = isinstance(model.loss_function, CausalLMLoss)
    return model.loss_function if is_ours and not adds_loss else None


@functools.cache
def serve_label_smoothing() -> None:
    """A model never meets its trainer, so this wraps the class's method. Other models pass."""
    from transformers import Trainer

    stock = Trainer.compute_loss

    @functools.wraps(stock)
    def compute_loss(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if (loss := _own_loss(self, model)) is None:
            return stock(self, model, *args, **kwargs)
        smoothing = loss, "label_smoothing", self.label_smoother.epsilon
        with overridden([smoothing, (self, "label_smoother", None)]):
            return stock(self, model, *args, **kwargs)

    Trainer.compute_loss = compute_loss  # type: ignore[method-assign]
