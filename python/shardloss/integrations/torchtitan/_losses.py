"""The losses that derive from torchtitan's, and the patch to its training engine."""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule, fully_shard
from torchtitan.components import loss as titan
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.linear import Linear
from torchtitan.training_engine import TrainingEngine

import shardloss
from shardloss.integrations._operands import map_tensors, matched, matmul_dtype
from shardloss.integrations._patch import Function, Patch
from shardloss.integrations._status import Status

LossTerms = tuple[Tensor, ...]  # the loss, and with a z-loss its two terms
STATUS = Status("the torchtitan adapter")


def _placing(group: ProcessGroup | None, vocab_size: int | None) -> dict[str, Any]:
    if group is not None and vocab_size is None:
        raise ValueError("global_vocab_size is required when the vocabulary is sharded")
    STATUS.ran()
    options = {} if group is None else {"group": group, "vocab_size": vocab_size}
    return options | {"ignore_index": titan.IGNORE_INDEX}


def token_stats(
    logits: Tensor, labels: Tensor, group: Any, vocab_size: int | None, **options: Any
) -> shardloss.TokenStats:
    """Return the statistics. torchtitan's type checker learns that the group's ranks share them."""
    options |= _placing(group, vocab_size)
    with spmd.no_typecheck():
        is_invariant = is_in_batch_invariant_mode()
        stats = shardloss.token_stats(logits, labels, invariant=is_invariant, **options)
    if spmd.is_type_checking():
        shared = {} if group is None else {group: spmd.I}
        map_tensors(lambda result: spmd.assert_local_type_like(result, logits, shared), stats)
    return stats


class CrossEntropyLoss(titan.CrossEntropyLoss):
    """torchtitan's `CrossEntropyLoss` on the fused kernels, with no float32 copy of the logits.

    Only the two functions that read the logits are replaced, so its other options apply as usual.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(titan.CrossEntropyLoss.Config):
        inplace_backward: bool = False
        """The gradient overwrites the logits."""

        def __setstate__(self, state: Any) -> None:
            """Give the default to a field that torchtitan has added since the pickle was made."""
            type(self).__init__(self, **state[1])

    z_loss_weight = None  # pickles of formats 3 and 4 lack it

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.inplace_backward = config.inplace_backward

    def patch(self) -> Patch:
        patch = Patch().replace(titan, "cross_entropy_loss", self._summed_loss)
        return patch.replace(titan, "cross_entropy_and_logsumexp", self._with_logsumexp)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.patch():
            return super().__call__(*args, **kwargs)

    def _with_logsumexp(
        self, pred: Tensor, labels: Tensor, global_vocab_size: int | None
    ) -> LossTerms:
        group = spmd_mesh_group("tp")
        stats = token_stats(
            pred, labels, group, global_vocab_size, inplace_backward=self.inplace_backward
        )
        return -stats.logprob.sum(), stats.logsumexp

    def _summed_loss(self, pred: Tensor, labels: Tensor, global_vocab_size: int | None) -> Tensor:
        return self._with_logsumexp(pred, labels, global_vocab_size)[0]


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
    class Config(titan.Loss.Config):
        global_vocab_size: int | None = None
        """The whole vocabulary's size. Tensor parallelism needs it."""

        data_parallel: bool = False
        """The head stays sharded under FSDP, and the tokens come to it."""

        z_loss_weight: float | None = None
        """As in torchtitan's `CrossEntropyLoss`, with the same two metrics."""

        fp8_backward: bool = False
        """As in `shardloss.linear_cross_entropy`."""

        __setstate__ = CrossEntropyLoss.Config.__setstate__

    # Pickles of format 4 lack these.
    z_loss_weight: float | None = None
    fp8_backward = False

    def __init__(self, config: Config) -> None:
        if not isinstance(config.data_parallel, bool):
            raise TypeError(f"data_parallel must be True or False, got {config.data_parallel!r}")
        if config.fp8_backward and config.z_loss_weight is not None:
            raise ValueError("fp8_backward cannot give z_loss_weight's metrics. Leave one out")
        self.fp8_backward = config.fp8_backward
        self.vocab_size = config.global_vocab_size
        self.data_parallel = config.data_parallel
        self.z_loss_weight = config.z_loss_weight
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
            raise _refusal("it is batch-invariant, and a matmul's bits depend on the token count")
        with spmd.no_typecheck():
            summed = self._on_own_shard if self.data_parallel else self._inside_the_head
            results = summed(pred, labels, spmd_mesh_group("tp"))
            if global_loss_token_counts is not None:
                results = tuple(total / global_loss_token_counts for total in results)
        if spmd.is_type_checking():
            for total in results:  # each batch has its part of the job's sum
                spmd.assert_type(total, {"dp": spmd.P, "cp": spmd.P, "tp": spmd.I})
        return results[0], dict(zip(("ce_loss/mean", "z_loss/mean"), results[1:], strict=False))

    def _sums(self, hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> LossTerms:
        z_loss = self.z_loss_weight
        if z_loss is None:
            loss = shardloss.linear_cross_entropy(
                hidden, weight, labels, reduction="sum", fp8_backward=self.fp8_backward, **options
            )
            return (loss.clone(),)  # FSDP's hook would be lost on a view
        loss, stats = shardloss.linear_token_loss(
            hidden,
            weight,
            labels,
            lambda stats: z_loss * stats.logsumexp.square() - stats.logprob,
            logits_dtype=matmul_dtype(hidden),
            **options,
        )
        return loss.clone(), -stats.logprob.sum(), stats.logsumexp.square().sum()

    def _inside_the_head(self, hidden: Tensor, labels: Tensor, group: Any) -> LossTerms:
        """Call the head, so that FSDP gathers its weight and reduces its gradient."""
        # The final norm adds up the ranks' parts of the input's gradient.
        options = _placing(group, self.vocab_size) | {"reduce_input_grad": False}

        def sums(input: Tensor, weight: Tensor, bias: Tensor | None) -> LossTerms:
            return self._sums(input, weight, labels, linear_bias=bias, **options)

        if isinstance(self.lm_head, FSDPModule):
            self.lm_head.unshard()  # the head's own would leave an event that a graph cannot await
        with Patch().replace(self.lm_head, "_linear", sums):
            return tuple(self.lm_head(hidden))

    def _on_own_shard(self, hidden: Tensor, labels: Tensor, group: Any) -> LossTerms:
        head = self.lm_head
        if isinstance(head, FSDPModule):
            head.reshard()  # some pipeline schedules gather every unit
        if group is not None and hidden.requires_grad:
            # Every rank of the group gets the whole gradient, and the final norm adds those up.
            hidden = hidden.view_as(hidden)
            hidden.register_hook(lambda grad: grad / group.size())
        # torchtitan divides by all ranks' count of tokens.
        options = _placing(None, None) | {"data_parallel": "sum"}
        weight, bias = matched((head.weight, head.bias), hidden)
        return self._sums(hidden, weight, labels, linear_bias=bias, **options)


def _check_data_parallel(engine: Any) -> None:
    from torchtitan.distributed.accelerator_graph import accelerator_graphs_supported

    config = engine.config
    sizes = engine.parallelism_context
    has_graphs = accelerator_graphs_supported() and not config.training.disable_accelerator_graphs
    causes = {
        "CUDA graphs, which training.disable_accelerator_graphs turns off": has_graphs,
        "tied weights": getattr(engine.model_config, "enable_weight_tying", False),
        "parallelism.fsdp_enable_cpu_offloading": config.parallelism.fsdp_enable_cpu_offloading,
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


def _initialize_model(call: Function, self: Any) -> Any:
    """A loss meets neither its job nor the model before FSDP does, so this wraps their builder.

    torchtitan 0.5's `distributed/fsdp.py` has `fully_shard([model.norm, model.lm_head], ...)`, by
    which the norm's call would gather the head. Other jobs pass.
    """
    STATUS.reset()
    if not (isinstance(self.config.loss, FusedHeadLoss.Config) and self.config.loss.data_parallel):
        return call()
    _check_data_parallel(self)
    with Patch().set("torchtitan.distributed.fsdp", "fully_shard", _in_own_units):
        return call()


def _optim_step(call: Function, self: Any) -> Any:
    """A CUDA graph replays the loss without calling it, so one call in a job must do."""
    loss = getattr(self.loss_fn, "loss_fn", self.loss_fn)  # inside a `ChunkedLossWrapper`
    is_due = isinstance(loss, (CrossEntropyLoss, FusedHeadLoss)) and self.pp_has_last_stage
    if is_due and not STATUS.has_trained:
        STATUS.missed("this release of torchtitan, or a patch, computes the loss in another way")
    return call()


_patch = Patch().replace(TrainingEngine, "_initialize_model", _initialize_model)
_patch.replace(TrainingEngine, "optim_step", _optim_step).apply()
