"""From a caller's arguments to a `Call`: checks them, and takes this rank's part of each tensor.

`on_logits` and `on_head` serve every public loss.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss._api import checks
from shardloss._backends import Kernels
from shardloss._buffer.options import Options, make_options
from shardloss._buffer.tensors import Results, Support, Targets
from shardloss._checks.agreement import Agreement
from shardloss._dtensor.data_parallel import agreeing, data_layout
from shardloss._dtensor.plain import Group, Layout, is_dtensor, process_group
from shardloss._head.function import head_loss
from shardloss._head.objectives import TokenLoss
from shardloss._head.products import ALIGNMENT, STUDENT, TEACHER, Head
from shardloss._loss.call import Call, backend_for
from shardloss._loss.function import eager_loss, logits_loss
from shardloss._loss.ops import is_traced
from shardloss._loss.teacher import aligned

Weight: TypeAlias = Tensor | tuple[Tensor, Tensor]
Linear: TypeAlias = tuple[Tensor, Weight, Tensor | None]  # the input, the weight and the bias


def given_call(
    target: Any,
    group: Group = None,
    weight: Tensor | None = None,
    support: Any = None,
    support_offsets: Any = None,
    **keywords: Any,
) -> Call:
    """Return the call as it was made. Its options and its group are checked, its tensors not."""
    temperature = None
    if isinstance(keywords.get("temperature"), Tensor) and keywords["kind"] != "distillation":
        temperature = keywords.pop("temperature")
    options = make_options(**keywords)
    if options.cross_entropy and target is None:
        raise ValueError("hard_weight needs a target")
    if support is None and support_offsets is not None:
        raise ValueError("support_offsets needs support, the ids that it divides among the tokens")
    if target is None:  # every token counts, with 0 in place of its target
        options = options._replace(ignore_index=-100)
    kept = None if support is None else Support(support, support_offsets)
    return Call(options, Targets(target, weight, temperature), process_group(group), support=kept)


def _local_support(layout: Layout, like: Tensor, ids: Tensor, offsets: Tensor | None) -> Support:
    """Padded and ragged sets both become ragged ones."""
    shape = tuple(like.shape[:-1])
    checks.check_integers("support", ids, like)
    if offsets is None:
        if ids.dim() != like.dim() or tuple(ids.shape[:-1]) != shape:
            raise ValueError(
                f"support must have the tokens' shape {shape} and one more dimension for the ids, "
                f"got {tuple(ids.shape)}. Flat ids need support_offsets"
            )
        ids = layout.per_token("support", ids)
        offsets = torch.arange(math.prod(ids.shape[:-1]) + 1, device=ids.device) * ids.shape[-1]
        return Support(ids.long().contiguous().view(-1), offsets)
    checks.check_integers("support_offsets", offsets, like, "places in support")
    if ids.dim() != 1 or offsets.shape != (math.prod(shape) + 1,):
        raise ValueError(
            f"with support_offsets, support must be flat and the offsets one more than the "
            f"{math.prod(shape)} tokens, got shapes {tuple(ids.shape)} and {tuple(offsets.shape)}"
        )
    ids = layout.ragged("support", ids)
    offsets = layout.ragged("support_offsets", offsets)
    return Support(ids.long().contiguous(), offsets.long().contiguous())


def _local_call(layout: Layout, like: Tensor, given: Call) -> Call:
    """Return the call on this rank's tokens of `like`, which holds logits or hidden states."""
    shape = like.shape[:-1]
    targets = given.targets
    checks.check_token_count(math.prod(shape))
    if targets.target is None and given.options.kind in ("top_k", "distillation"):
        targets = targets._replace(target=torch.zeros(shape, dtype=torch.int64, device=like.device))
    call = layout.call(checks.local_targets(layout, like, shape, targets))
    if (ids := call.targets.target).dim() > len(shape):
        backend = Kernels if is_traced(ids) else backend_for(like)
        targets = call.targets._replace(target=backend.first_ids(ids, call.options.ignore_index))
        call = call._replace(
            options=call.options._replace(ids=ids.shape[-1]), targets=targets, ids=ids
        )
    if given.support is None:
        return call
    support = _local_support(layout, like, *given.support)
    return call._replace(options=call.options._replace(has_support=True), support=support)


def _teacher_dtype(dtype: torch.dtype, student: torch.dtype) -> torch.dtype:
    """Only the reference back end reads float64, and the student's dtype chooses the back end."""
    return torch.float32 if dtype == torch.float64 and student != dtype else dtype


def on_logits(
    logits: Tensor, target: Tensor | None, teacher: Any = None, **keywords: Any
) -> Results:
    given = given_call(target, **keywords)
    options, (_, weight, temperature), group = given[:3]
    has_tensors = weight is not None or temperature is not None or given.support is not None
    if not has_tensors and options.kind != "distillation" and checks.are_usual(logits, target):
        return eager_loss(given, logits)

    checks.check_rows("logits", logits)
    if options.invariant and logits.dtype == torch.float64:
        raise TypeError("invariant=True takes float32, bfloat16 or float16 logits, got float64")
    layout: Layout
    if is_dtensor(logits):
        from shardloss._dtensor.placement import LogitsOnMesh  # importing DTensor takes a second

        layout = LogitsOnMesh(logits, -1, options, group)  # type: ignore[arg-type]
    else:
        layout = Layout(options, group)
    call = _local_call(layout, logits, given)
    local = layout.activation("logits", logits)
    if options.kind == "distillation":
        checks.check_teacher("teacher_logits", teacher, logits)
        call = layout.with_teacher(call, teacher.shape[-1])
        with torch.no_grad():
            teacher = layout.activation("teacher_logits", teacher).detach()
            teacher = teacher.to(_teacher_dtype(teacher.dtype, logits.dtype))
            if call.options.teacher_vocab_size is not None:
                teacher = aligned(call, -1, local.shape[-1], logits.dtype, teacher, None, None)[0]
        call = call._replace(teacher=teacher)
    return layout.wrap(logits_loss(call, local))


def _as_head(input: Tensor, weight: Any, bias: Tensor | None) -> Head:
    """A pair of weights is the dense one and a low-rank term's. Nothing is checked yet."""
    if isinstance(weight, tuple) and len(weight) == 2:
        return Head(input, weight[0], bias, weight[1])
    return Head(input, weight, bias)


def _local_head(layout: Layout, head: Head, input: Tensor, names: Sequence[str]) -> Head:
    """Return this rank's rows of the head, beside its local `input`."""
    _, of_weight, of_bias = names
    weight = layout.per_class(of_weight, head.weight)
    bias = None if head.bias is None else layout.per_class(of_bias, head.bias)
    if head.low_rank is None or not head.low_rank.shape[1]:
        return Head(input, weight, bias)
    if padding := -head.low_rank.shape[1] % ALIGNMENT:  # so that the input's rows stay aligned
        input = F.pad(input, (0, padding))
    return Head(input, weight, bias, layout.per_class(of_weight, head.low_rank))


def _local_teacher(layout: Layout, teacher: Head, student: Tensor, dtype: torch.dtype) -> Head:
    dtype = _teacher_dtype(checks.check_head(teacher, TEACHER), dtype)
    checks.check_teacher("teacher_input", teacher.input, student)
    with torch.no_grad():
        input = layout.per_token("teacher_input", teacher.input)
        local = _local_head(layout, teacher, input, TEACHER)
        local = local._replace(weight=local.weight.to(dtype))
        return Head._make(None if tensor is None else tensor.detach() for tensor in local)


def _with_logits_dtype(options: Options, operands: torch.dtype) -> Options:
    """Return the options with `logits_dtype` as the head takes it: float32, or None to round."""
    asked = options.logits_dtype
    if asked not in (None, torch.float32, operands):
        raise ValueError(
            f"logits_dtype must be None, torch.float32 or the dtype of the head's products, "
            f"{operands}, got {asked}"
        )
    # A loss averages the rounding away. A token's own result and a divergence do not.
    widens = options.kind != "cross_entropy" if asked is None else asked == torch.float32
    return options._replace(logits_dtype=torch.float32 if widens else None)


def _head_layout(head: Head, options: Options, group: Group, agreement: Agreement | None) -> Layout:
    if agreement is not None:
        layout = data_layout("linear_weight", head.weight, options, group, agreement)
        if head.input.is_meta:  # only the shapes count, which are the same
            layout.ranks = None
        if layout.ranks is None:
            layout.options = layout.options._replace(data_parallel=None)
        if layout.group is not None:
            return layout
        options = layout.options
    if not (is_dtensor(head.input) or is_dtensor(head.weight)):
        return Layout(options, group)
    from shardloss._dtensor import fsdp, placement

    fsdp.refuse_averaged_body(head.input)
    return placement.HeadOnMesh(head.input, head.weight, options, group)


def _on_head(
    linear: Linear,
    target: Tensor | None,
    agreement: Agreement | None = None,
    *,
    teacher: Linear | None = None,
    loss: TokenLoss | None = None,
    result_dtype: torch.dtype | None = None,
    **keywords: Any,
) -> Results:
    given = given_call(target, **keywords)
    head = _as_head(*linear)
    checks.refuse_swapped(head.input, head.weight, target)
    dtype = checks.check_head(head, STUDENT)
    layout = _head_layout(head, _with_logits_dtype(given.options, dtype), given.group, agreement)
    layout.result_dtype = result_dtype
    local = _local_head(layout, head, layout.activation("input", head.input), STUDENT)
    call = _local_call(layout, head.input, given)
    local_teacher = None
    if teacher is not None:
        teacher_head = _as_head(*teacher)
        local_teacher = _local_teacher(layout, teacher_head, head.input, dtype)
        call = layout.with_teacher(call, teacher_head.weight.shape[0])
    if loss is not None:
        if not callable(loss.function):
            raise TypeError(f"loss_fn must be callable, got {type(loss.function).__name__}")
        loss = loss._replace(per_token=checks.local_per_token(layout, head.input, loss.per_token))
    return layout.wrap(head_loss(call, dtype, local, local_teacher, loss, layout.ranks))


def on_head(linear: Linear, target: Tensor | None, **keywords: Any) -> Results:
    if keywords.get("data_parallel") is not None:
        if torch.compiler.is_exporting():
            raise NotImplementedError("shardloss cannot export a head with data_parallel")
        input, *parameters = linear
        function = partial(_on_head, linear, target, **keywords)
        return agreeing(function, parameters, [input, target], keywords.get("group"))
    compiling = torch.compiler.is_dynamo_compiling()
    if "loss" in keywords and compiling and not torch.compiler.is_exporting():
        # In a graph it would have to recompute the logits.
        return torch.compiler.disable(_on_head)(linear, target, **keywords)
    return _on_head(linear, target, **keywords)
