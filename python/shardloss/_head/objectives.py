"""What a head differentiates: one of the built-in results, or the caller's own per-token loss."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from shardloss import _torch_private
from shardloss._buffer.fields import TOTALS
from shardloss._buffer.results import TokenStats
from shardloss._buffer.tensors import Results, Upstream
from shardloss._checks.facts import is_exact
from shardloss._checks.ties import TieWatcher
from shardloss._head.tokens import Tokens
from shardloss._loss import ops
from shardloss._loss.autograd import nodes_behind
from shardloss._loss.call import Call


def total_weight(call: Call, tokens: Tokens, dtype: torch.dtype) -> Tensor:
    """Return what divides a mean over this rank's tokens, for matmuls in this `dtype`."""
    target, weight, _ = call.targets
    if weight is None or not len(weight):
        return (~tokens.ignored).sum(dtype=torch.promote_types(dtype, torch.float32))
    return weight[target.flatten().clamp(0, len(weight) - 1)].masked_fill_(tokens.ignored, 0).sum()


class Objective:
    """The call's own results. In a mean or a sum, all tokens have one upstream gradient."""

    def __init__(self, call: Call, dtype: torch.dtype) -> None:
        self.is_sum = call.options.reduction != "none"
        self.name = "token_stats" if call.options.kind == "token_stats" else call.options.reduction
        self.divisor: Tensor | None = None  # of the gradients that the forward pass forms
        self.provisional: Upstream | None = None
        is_plain = not call.batch_groups and call.targets.weight is None
        # Whether that is the result's own divisor, so that only the upstream gradient is to come.
        self.divides_exactly = dtype != torch.float16 and (is_plain or self.name != "mean")

    def of_chunk(self, tokens: Tokens, results: Results, rows: slice, trains: bool) -> None:
        """Take note of a chunk's results in the forward pass."""

    def unscaled_upstream(
        self, tokens: Tokens, rows: slice, make_divisor: Callable[[], Tensor]
    ) -> Upstream:
        """Return the gradients of the results of `rows`, which `factor` will multiply."""
        if self.provisional is None:
            self.divisor = make_divisor() if self.divisor is None else self.divisor
            self.provisional = tokens.gather_upstream(Upstream(self.divisor.reciprocal()))
        return self.provisional.of(rows)

    def finish(self, results: Results) -> Results:
        """Return what the caller gets, from all chunks' results."""
        return results

    def factor(self, upstream: Upstream) -> Tensor:
        """Return what multiplies the gradients that the forward pass has formed."""
        value, *_, totals = upstream
        assert value is not None
        if self.divides_exactly:
            return value
        assert self.divisor is not None
        return value * (self.divisor if totals is None else self.divisor / totals[TOTALS.weight])

    def of_results(self, upstream: Upstream) -> Upstream:
        """Return the gradients of the call's results, from those of what `finish` returned."""
        return upstream


class OwnReduction(Objective):
    """A mean or a sum over this rank's tokens, where the kernels also see other ranks'."""

    divisor: Tensor

    def __init__(self, call: Call, tokens: Tokens, dtype: torch.dtype) -> None:
        super().__init__(call, dtype)
        self.divides_exactly = True
        total = total_weight(call, tokens, dtype)
        self.divisor = total if self.name == "mean" else torch.ones_like(total)

    def finish(self, results: Results) -> Results:
        return results.map(lambda result: result.sum() / self.divisor)

    def of_results(self, upstream: Upstream) -> Upstream:
        return Upstream(self.factor(upstream) / self.divisor)


def _has_other_leaf(losses: Tensor, stats: TokenStats) -> bool:
    ours = [get_gradient_edge(x).node for x in stats if x is not None and x.requires_grad]
    return not all(
        node.next_functions for node in nodes_behind(get_gradient_edge(losses).node, ours)
    )


class TokenLoss(NamedTuple):
    function: Callable[..., object]
    per_token: Sequence[Tensor]  # each with its tokens flattened

    def total(self, stats: TokenStats, per_token: Sequence[Tensor], ignored: Tensor) -> Tensor:
        if not len(ignored):  # the function need not cope with that
            return stats.logsumexp.sum()
        watcher = None
        if not (ops.is_traced(stats.logprob) or is_exact()):  # a tracer gets all tokens at once
            watcher = TieWatcher([tensor for tensor in (*stats, *per_token) if tensor is not None])
        try:
            with watcher or nullcontext():
                losses = self.function(stats, *per_token)
        except Exception as error:
            note = (
                f"Raised by the loss_fn of linear_token_loss, on a chunk of {len(ignored)} tokens."
            )
            vars(error).setdefault("__notes__", []).append(note)
            raise
        if not (isinstance(losses, Tensor) and losses.is_floating_point()):
            got = losses.dtype if isinstance(losses, Tensor) else type(losses).__name__
            raise TypeError(f"loss_fn must return a tensor of floats, got {got}")
        if losses.shape != ignored.shape:
            raise ValueError(
                f"loss_fn must return one loss per token, shape {tuple(ignored.shape)}, got "
                f"{tuple(losses.shape)}. Do not reduce them: divide the returned sum instead"
            )
        inspectable = losses.requires_grad and not torch.compiler.is_dynamo_compiling()
        if inspectable and _has_other_leaf(losses, stats):
            raise ValueError(
                "loss_fn uses a tensor that requires grad, but gradients flow through its stats "
                "alone. Detach that tensor, or use linear_token_stats"
            )
        if watcher is not None:
            watcher.check(losses)
        return torch.where(ignored, 0, losses).sum(dtype=stats.logprob.dtype)


class TokenLossObjective(Objective):
    """It differentiates the caller's function on each chunk, and keeps a few numbers per token."""

    def __init__(self, call: Call, dtype: torch.dtype, loss: TokenLoss) -> None:
        super().__init__(call, dtype)
        self.divides_exactly = True
        self.loss = loss
        self.name = "loss_fn"
        self.is_sum = True
        self.grad_mode = torch.is_grad_enabled()
        self.is_alone = call.world() == 1
        self.totals: list[Tensor] = []
        self.chunks: list[tuple[int, Upstream]] = []  # their sizes and gradients
        self.error: Exception | None = None

    def _differentiate(self, results: Results, rows: slice, trains: bool) -> Upstream:
        tokens = self.tokens
        *floats, argmax = results[:4]
        leaves: list[Any] = [x if x is None else x.detach().requires_grad_(trains) for x in floats]
        per_token = [tokens.take(tensor, rows) for tensor in self.loss.per_token]
        per_token = [part.clone() if part.is_inference() else part for part in per_token]
        versions = [0 if part.is_inference() else part._version for part in per_token]
        # This graph ends here, so it has no business with the caller's offloading hooks.
        with torch.set_grad_enabled(self.grad_mode), _torch_private.without_saved_tensor_hooks():
            # The function may change these in place.
            copies = TokenStats._make(x if x is None else x.clone() for x in (*leaves, argmax))
            total = self.loss.total(copies, per_token, tokens.take(tokens.ignored, rows))
        for tensor, part, version in zip(self.loss.per_token, per_token, versions, strict=True):
            if not tensor.is_inference() and not part.is_inference() and part._version != version:
                tokens.put_back(tensor, rows, part.detach())
        self.totals.append(total.detach())
        if not total.requires_grad:
            return Upstream(None)
        return Upstream(
            *torch.autograd.grad(total, [x for x in leaves if x is not None], allow_unused=True)
        )

    def of_chunk(self, tokens: Tokens, results: Results, rows: slice, trains: bool) -> None:
        self.tokens = tokens
        upstream = None
        if self.error is None:
            try:
                upstream = self._differentiate(results, rows, trains)
            except Exception as error:
                if self.is_alone:
                    raise
                vars(error)["from_loss_fn"] = True
                self.error = error
        # The other ranks may not have failed. They get their collectives, and NaN from them.
        upstream = upstream or Upstream(torch.full_like(results.value, torch.nan))
        self.chunks.append((len(results.value), upstream))

    def unscaled_upstream(
        self, tokens: Tokens, rows: slice, make_divisor: Callable[[], Tensor]
    ) -> Upstream:
        return tokens.gather_upstream(self.chunks[-1][1], rows)

    def finish(self, results: Results) -> Results:
        if self.error is not None:
            raise self.error
        del self.loss  # which must not live as long as the graph
        return results._replace(total=torch.stack(self.totals).sum())

    def of_results(self, upstream: Upstream) -> Upstream:
        sizes, chunks = zip(*self.chunks, strict=True)

        def joined(grads: Sequence[Any]) -> Tensor | None:
            if (like := next((grad for grad in grads if grad is not None), None)) is None:
                return None
            pairs = zip(grads, sizes, strict=True)
            parts = [like.new_zeros((n, *like.shape[1:])) if g is None else g for g, n in pairs]
            whole = self.tokens.spread(torch.cat(parts) * self.factor(upstream))
            return whole.view(len(self.tokens.ignored), *like.shape[1:])

        return Upstream._make(map(joined, zip(*chunks, strict=True)))
