"""A drop-in for Megatron-Core's `vocab_parallel_cross_entropy`."""

from torch import Tensor
from torch.distributed import ProcessGroup

from shardloss import _calls
from shardloss._checks import make_tokens
from shardloss._options import make_options

__all__ = ["vocab_parallel_cross_entropy"]


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: ProcessGroup | None = None,
) -> Tensor:
    """From `[sequence, batch, vocabulary / tp]` logits to `[sequence, batch]` float32 losses.

    `label_smoothing` is Megatron's: the target keeps `1 - label_smoothing`, and the other classes
    of the whole vocabulary share the rest. `tp_group` defaults to Megatron's tensor-parallel
    group. A target of -100 has loss 0.
    """
    options = make_options("none", -100, label_smoothing=label_smoothing)
    if label_smoothing == 1:
        raise ValueError("label_smoothing must be below 1, as in Megatron-Core")
    if tp_group is None:
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        tp_group = get_tensor_model_parallel_group()
    logits = vocab_parallel_logits
    frame = _calls.logits_frame(logits, options, (tp_group, None, None))
    if label_smoothing:
        # PyTorch's smoothing also goes to the target. Its equivalent may pass 1, which the
        # formula allows and `cross_entropy` does not.
        classes = logits.shape[-1] * tp_group.size()
        options = options._replace(label_smoothing=label_smoothing * classes / max(classes - 1, 1))
    tokens = make_tokens(frame, logits, logits.shape[:-1], target, None, None)
    loss: Tensor = _calls.on_logits(logits, frame, tokens, options)[0]
    return loss
