"""torchtitan's fused head, and the patch to its trainer that `data_parallel` needs."""

import functools
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torchtitan.components import loss as titan
from torchtitan.distributed import fsdp
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.cuda_graph import cuda_graphs_supported
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.linear import Linear
from torchtitan.training_engine import TrainingEngine

import shardloss
from shardloss.integrations._fsdp import in_dtype_of
from shardloss.integrations._overriding import overridden
from shardloss.integrations.torchtitan._loss import placing


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"FusedHeadLoss cannot run this job: {cause}. shardloss's CrossEntropyLoss can, alone or "
        "in a ChunkedLossWrapper"
    )


class FusedHeadLoss(titan.ChunkedLossWrapper):
    """The head and its cross-entropy in one, which builds no logits.

    torchtitan hands a `ChunkedLossWrapper` the head and the hidden states.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan.BaseLoss.Config):
        global_vocab_size: int | None = None
        """The whole vocabulary's size. Tensor parallelism needs it."""

        data_parallel: bool = False
        """The head stays sharded under FSDP, and the tokens come to it."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config.data_parallel, bool):
            raise TypeError(f"data_parallel must be True or False, got {config.data_parallel!r}")
        self.vocab_size, self.data_parallel = config.global_vocab_size, config.data_parallel
        self.lm_head: Any = None

    def set_lm_head(self, lm_head: nn.Module) -> None:
        kind: Any = type(lm_head)
        if kind.forward is not Linear.forward or kind._linear is not Linear._linear:
            raise _refusal(f"its head, a {kind.__name__}, computes its logits in its own way")
        self.lm_head = lm_head

    def __call__(
        self, pred: Any, labels: Tensor, global_loss_token_counts: Tensor | None = None, **_: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not isinstance(pred, Tensor):
            raise _refusal("its model makes several predictions per token")
        if is_in_batch_invariant_mode():
            raise _refusal("it is batch-invariant, and a product's bits depend on the token count")
        group = spmd_mesh_group("tp")
        with spmd.no_typecheck():
            summed = self._on_own_shard if self.data_parallel else self._inside_the_head
            loss = summed(pred, labels, group)
            if global_loss_token_counts is not None:
                loss = loss / global_loss_token_counts
        if spmd.is_type_checking():  # each batch has its part of the job's loss
            spmd.assert_type(loss, {"dp": spmd.P, "cp": spmd.P, "tp": spmd.I})
        return loss, {}

    def _inside_the_head(self, hidden: Tensor, labels: Tensor, group: Any) -> Tensor:
        """Call the head, so that FSDP gathers its weight and reduces its gradient."""

        def loss(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return shardloss.linear_cross_entropy(
                input,
                weight,
                labels,
                linear_bias=bias,
                reduction="sum",
                reduce_input_grad=False,  # the final norm adds up the ranks' parts
                **placing(group, self.vocab_size),
            ).clone()  # FSDP's hook would be lost on a view

        if isinstance(self.lm_head, FSDPModule):
            self.lm_head.unshard()  # the head's own would leave an event that a graph cannot await
        with overridden([(self.lm_head, "_linear", loss)]):
            return self.lm_head(hidden)  # type: ignore[no-any-return]

    def _on_own_shard(self, hidden: Tensor, labels: Tensor, group: Any) -> Tensor:
        head = self.lm_head
        if isinstance(head, FSDPModule):
            head.reshard()  # some pipeline schedules gather every unit
        if group is not None and hidden.requires_grad:
            # Every rank of the group gets the whole gradient, and the final norm adds those up.
            hidden = hidden.view_as(hidden)
            hidden.register_hook(lambda grad: grad / group.size())
        with in_dtype_of(hidden):
            return shardloss.linear_cross_entropy(
                hidden,
                head.weight,
                labels,
                linear_bias=head.bias,
                reduction="sum",
                ignore_index=titan.IGNORE_INDEX,
                data_parallel="sum",  # torchtitan divides by all ranks' count of tokens
            )


def _check_data_parallel(engine: Any) -> None:
    training, sizes = engine.config.training, engine.parallelism_context
    has_graphs = cuda_graphs_supported() and not training.disable_cuda_graphs
    causes = {
        "CUDA graphs, which training.disable_cuda_graphs turns off": has_graphs,
        "tied weights": getattr(engine.model_config, "enable_weight_tying", False),
        "training.enable_cpu_offload": training.enable_cpu_offload,
        "expert parallelism, which prefetches the head's weight": sizes.ep_enabled,
        "tensor and pipeline parallelism together": sizes.tp_enabled and sizes.pp_enabled,
    }
    if found := [cause for cause, holds in causes.items() if holds]:
        raise ValueError(
            f"FusedHeadLoss's data_parallel does not work with {', or with '.join(found)}. "
            "Change that, or leave data_parallel out"
        )


def _in_own_units(modules: Any, **options: Any) -> None:
    for module in modules if isinstance(modules, list) else [modules]:
        fully_shard(module, **options)


_stock = TrainingEngine._initialize_model


@functools.wraps(_stock)
def _initialize_model(engine: Any, **options: Any) -> None:
    """A loss meets neither its job nor the model before FSDP does, so this wraps their builder.

    torchtitan 0.4's `distributed/fsdp.py` has `fully_shard([model.norm, model.lm_head], ...)`, by
    which the norm's call would gather the head. Other jobs pass.
    """
    changes: list[tuple[Any, str, Any]] = []
    if isinstance(engine.config.loss, FusedHeadLoss.Config) and engine.config.loss.data_parallel:
        _check_data_parallel(engine)
        changes.append((fsdp, "fully_shard", _in_own_units))
    with overridden(changes):
        _stock(engine, **options)


TrainingEngine._initialize_model = _initialize_model
