"""Two switched models' heads in one loss. The teacher runs first, and leaves its operands."""

from typing import Any, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import shardloss
from shardloss.integrations._fsdp import matmul_dtype
from shardloss.integrations.transformers._head import is_fsdp_unit
from shardloss.integrations.transformers._loss import Batch
from shardloss.integrations.transformers._modules import plain

_MOST_PADDING = 1024  # classes; a larger difference is more likely another tokenizer's


def _refuse_logits(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "distillation_loss needs both heads fused, and one model has built whole logits; its "
        "warning says why. Remove the cause, or pass both logits to shardloss.distillation_loss"
    )


class Teacher:
    def __init__(self, model: nn.Module, **options: Any) -> None:
        self.is_freed = any(map(is_fsdp_unit, model.modules()))
        self.options = options
        self.operands: list[Any] = []

    def record(self, batch: Batch) -> list[Tensor]:
        return batch.score(_refuse_logits, self._keep)

    def _keep(self, input: Tensor, weight: Any, target: Tensor, **given: Any) -> Tensor:
        copy = self.is_freed and not given["data_parallel"]
        parts = weight if isinstance(weight, tuple) else (weight,)
        self.operands = [
            None if each is None else each.detach().to(matmul_dtype(input), copy=copy)
            for each in (input, given["linear_bias"], *parts)
        ]
        self.options["teacher_logit_scale"] = given["logit_scale"]
        self.options["teacher_softcap"] = given.get("softcap")
        return input.new_zeros(())

    def distil(self, batch: Batch) -> list[Tensor]:
        reduction = self.options.pop("reduction")
        if reduction != "mean":
            return batch.score(_refuse_logits, self._loss, reduction=reduction)
        sums = batch.score(_refuse_logits, self._loss, reduction=batch.reduction())
        return [batch.divided(each) for each in sums]

    def _loss(self, input: Tensor, weight: Any, target: Tensor, **given: Any) -> Any:
        dense = weight[0] if isinstance(weight, tuple) else weight
        # The teacher's shards need a student that has shards too.
        place: Any = plain if not isinstance(dense, DTensor) else lambda each: each
        operands: list[Any] = [x if x is None else place(x).to(input.device) for x in self.operands]
        hidden, bias, *parts = operands
        options, sizes = self.options | given, sorted([len(dense), len(parts[0])])
        if sizes[0] != sizes[1] and not isinstance(dense, DTensor):
            options["teacher_vocab_size"] = len(parts[0])
        if 0 < sizes[1] - sizes[0] <= _MOST_PADDING and options["valid_vocab_size"] is None:
            options["valid_vocab_size"] = sizes[0]
        theirs: Any = tuple(parts) if len(parts) > 1 else parts[0]
        return shardloss.linear_distillation_loss(
            input, weight, hidden, theirs, target, teacher_bias=bias, **options
        )
