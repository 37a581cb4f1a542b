"""The caller's own per-token loss as the head's objective."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from shardloss._contract.plan import Merged, Upstream
from shardloss._engine.autograd import OnceDifferentiable, keep, restore
from shardloss._engine.call import Call
from shardloss._engine.frame import LOCAL
from shardloss._engine.head.forward import Early, Request, forward
from shardloss._engine.head.loss import finish_early, finish_late, head_loss, request_for
from shardloss._engine.head.operands import Head
from shardloss._engine.head.selection import Selection
from shardloss._engine.ops import is_traced


class TokenLoss(NamedTuple):
    function: Callable[..., object]  # of the results that were asked for, and rows of `per_token`
    per_token: Sequence[Tensor]  # each with its tokens flattened


def _has_other_leaf(losses: Tensor, results: Sequence[Tensor]) -> bool:
    seen = {None, *(get_gradient_edge(each).node for each in results if each.requires_grad)}
    pending: list[Any] = [get_gradient_edge(losses).node]
    while pending:
        if (node := pending.pop()) not in seen:
            if not node.next_functions:
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False


def _total(loss: TokenLoss, results: Sequence[Tensor], ignored: Tensor) -> Tensor:
    try:
        losses = loss.function(results, *loss.per_token)
    except Exception as error:
        note = f"Raised by the loss_fn of linear_token_loss, on a chunk of {len(ignored)} tokens."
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
    if inspectable and _has_other_leaf(losses, results):
        raise ValueError(
            "loss_fn uses a tensor that requires grad, but gradients flow through its stats "
            "alone. Detach that tensor, or use linear_token_stats"
        )
    return torch.where(ignored, 0, losses).sum(dtype=results[0].dtype)


class _Objective:
    def __init__(self, loss: TokenLoss, call: Call) -> None:
        self.loss, self.alone = loss, call.group is None or call.group.size() == 1
        self.totals: list[Tensor] = []
        self.chunks: list[Upstream] = []
        self.sizes: list[int] = []
        self.error: Exception | None = None

    def _differentiate(self, merged: Merged, selection: Selection, rows: slice) -> Upstream:
        leaves = [each.detach().requires_grad_() for each in merged[:3] if each is not None]
        results = leaves if merged.argmax is None else [*leaves, merged.argmax.clone()]
        per_token = [selection.take(tensor, rows) for tensor in self.loss.per_token]
        # This graph ends here, so it has no business with the caller's offloading hooks.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            ignored = selection.take(selection.ignored, rows)
            total = _total(self.loss._replace(per_token=per_token), results, ignored)
        self.totals.append(total.detach())
        if not total.requires_grad:
            return Upstream(None)
        return Upstream(*torch.autograd.grad(total, leaves, allow_unused=True))

    def upstream(self, merged: Merged, selection: Selection, rows: slice) -> Upstream:
        if self.error is None:
            try:
                self.chunks.append(self._differentiate(merged, selection, rows))
            except Exception as error:
                if self.alone:
                    raise
                self.error = error
        if self.error is not None:
            # The other ranks may not have failed. They get their collectives, and NaN from them.
            self.chunks.append(Upstream(torch.full_like(merged.value, torch.nan)))
        self.sizes.append(rows.stop - rows.start)
        return self.chunks[-1]

    def whole_upstream(self, selection: Selection) -> Upstream:
        def joined(grads: Sequence[Tensor | None]) -> Tensor | None:
            if (like := next((grad for grad in grads if grad is not None), None)) is None:
                return None
            pairs = zip(grads, self.sizes, strict=True)
            return selection.spread(
                torch.cat(
                    [
                        like.new_zeros((size, *like.shape[1:])) if grad is None else grad
                        for grad, size in pairs
                    ]
                )
            )

        return Upstream._make(map(joined, zip(*self.chunks, strict=True)))


class _HeadTokenLoss(OnceDifferentiable):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: Call,
        request: Request,
        loss: TokenLoss,
    ) -> tuple[Tensor, ...]:
        head, objective = Head(input, weight, bias), _Objective(loss, call)
        merged, ctx.held = forward(call, head, request, objective)
        if objective.error is not None:
            raise objective.error
        ctx.request, ctx.upstream = request, objective.whole_upstream(ctx.held.selection)
        results = keep(ctx, call, LOCAL, merged, *head)
        ctx.mark_non_differentiable(*results)
        return torch.stack(objective.totals).sum(), *results

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
        call, saved, _, tensors = restore(ctx, unused)
        head, held, ctx.held = Head(*tensors), ctx.held, None
        if factor is None:
            return (None,) * 6
        if isinstance(held, Early) and not is_traced(factor):
            return *finish_early(call, head, held, factor), None, None, None
        upstream = Upstream._make(None if grad is None else grad * factor for grad in ctx.upstream)
        return *finish_late(call, head, ctx.request, saved, upstream, held), None, None, None


def head_token_loss(
    call: Call, head: Head, dtype: torch.dtype, loss: TokenLoss
) -> Sequence[Tensor]:
    """The sum, and then the detached results, all local."""
    # float16 has too little range for gradients of unknown size, and no op can hold a function.
    if dtype != torch.float16 and not is_traced(*head, *call.tokens, *loss.per_token):
        request = request_for(head, dtype, summed=True, traced=False)
        if request.early:
            outputs: Sequence[Tensor] = _HeadTokenLoss.apply(*head, call, request, loss)
            return outputs
    results = head_loss(call, head, dtype, LOCAL)
    ignored = call.tokens.target.flatten() == call.options.ignore_index
    total = _total(
        loss, [each[None].flatten(0, call.tokens.target.dim()) for each in results], ignored
    )
    return total, *(each.detach() for each in results)
