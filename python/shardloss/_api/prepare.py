"""From a caller's arguments to the engine: checks them, and takes this rank's part of each tensor.

`on_logits` and `on_head` serve every public function. They return the fields of its results.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from shardloss import _torch_private
from shardloss._api import checks
from shardloss._backends.reference.ids import first_ids as traceable_first_ids
from shardloss._checks.agreement import Agreement
from shardloss._contract.options import Options, make_options
from shardloss._contract.tensors import Support, Targets, make
from shardloss._engine.call import Call, backend_for
from shardloss._engine.head.function import data_parallel_head_loss, head_loss
from shardloss._engine.head.objectives import TokenLoss
from shardloss._engine.head.products import ALIGNMENT, STUDENT, TEACHER, Head
from shardloss._engine.logits import apply_directly, logits_loss
from shardloss._engine.ops import is_traced
from shardloss._engine.teacher import aligned
from shardloss._placement.data_parallel import agreement_for, data_ranks
from shardloss._placement.plain import PLAIN, Group, Placed, is_dtensor, process_group

if TYPE_CHECKING:
    from shardloss._placement.dtensor import ContextOptions

Weight: TypeAlias = Tensor | tuple[Tensor, Tensor]
Linear: TypeAlias = tuple[Tensor, Weight, Tensor | None]  # the input, the weight and the bias


def _options(target: Tensor | None, keywords: dict[str, Any]) -> tuple[Targets, Options]:
    """Takes the tensors out of `keywords`, and makes options of the rest."""
    weight, temperature = keywords.pop("weight", None), None
    is_distillation = keywords.get("kind") == "distillation"
    if is_distillation:
        hard_weight = keywords["hard_weight"]
        keywords["cross_entropy"] = not isinstance(hard_weight, Tensor) and bool(hard_weight != 0)
    elif isinstance(keywords.get("temperature"), Tensor):
        temperature = keywords.pop("temperature")
    options = make_options(**keywords)
    if options.distillation.cross_entropy and target is None:
        raise ValueError("hard_weight needs a target")
    return make(Targets, (target, weight, temperature)), options


def _local_support(sharding: Placed, like: Tensor, ids: Tensor, offsets: Tensor | None) -> Support:
    """Padded and ragged sets both become ragged ones."""
    shape = tuple(like.shape[:-1])
    checks.check_integers("support", ids, like)
    if offsets is None:
        if ids.dim() != like.dim() or tuple(ids.shape[:-1]) != shape:
            raise ValueError(
                f"support must have the tokens' shape {shape} and one more dimension for the ids, "
                f"got {tuple(ids.shape)}. Flat ids need support_offsets"
            )
        ids = sharding.per_token("support", ids)
        offsets = torch.arange(math.prod(ids.shape[:-1]) + 1, device=ids.device) * ids.shape[-1]
        return Support(ids.long().contiguous().view(-1), offsets)
    checks.check_integers("support_offsets", offsets, like, "places in support")
    if ids.dim() != 1 or offsets.shape != (math.prod(shape) + 1,):
        raise ValueError(
            f"with support_offsets, support must be flat and the offsets one more than the "
            f"{math.prod(shape)} tokens, got shapes {tuple(ids.shape)} and {tuple(offsets.shape)}"
        )
    local = sharding.ragged("support", ids), sharding.ragged("support_offsets", offsets)
    return Support._make(each.long().contiguous() for each in local)


def _make_call(
    sharding: Placed,
    like: Tensor,
    given: Targets,
    options: Options,
    group: Group,
    support: Tensor | None,
    offsets: Tensor | None,
) -> Call:
    """Return the call on the tokens of `like`, which holds logits or hidden states."""
    shape, kind = like.shape[:-1], options.kind
    if support is None and offsets is not None:
        raise ValueError("support_offsets needs support, the ids that it divides among the tokens")
    if given.target is None and kind in ("top_k", "distillation"):  # every token counts
        checks.check_token_count(math.prod(shape))
        target = torch.zeros(shape, dtype=torch.int64, device=like.device)
        given, options = given._replace(target=target), options._replace(ignore_index=-100)
    elif kind == "token_stats" and checks.has_several_ids(given.target, like):
        checks.check_token_count(math.prod(shape))
        ids = sharding.per_token("target", given.target).long().contiguous()
        first_ids = traceable_first_ids if is_traced(ids) else backend_for(like).first_ids
        given = given._replace(target=first_ids(ids, options.ignore_index))
        targets = checks.beside_target(sharding, like, shape, given)
        stats = options.stats._replace(ids=ids.shape[-1])
        kind = "several_ids" if support is None else "ids_over_support"
        call = sharding.call(options._replace(kind=kind, stats=stats), targets, group)
        sets = None if support is None else _local_support(sharding, like, support, offsets)
        return call._replace(ids=ids, support=sets)
    targets = checks.local_targets(sharding, like, shape, given)
    if support is None:
        return sharding.call(options, targets, group)
    call = sharding.call(options._replace(kind="support"), targets, group)
    return call._replace(support=_local_support(sharding, like, support, offsets))


def _teacher_dtype(dtype: torch.dtype, student: torch.dtype) -> torch.dtype:
    """Only the reference back end reads float64, and the student's dtype chooses the back end."""
    return torch.float32 if dtype == torch.float64 and student != dtype else dtype


def on_logits(
    logits: Tensor,
    target: Tensor | None,
    *,
    group: Group,
    teacher: Any = None,
    support: Tensor | None = None,
    support_offsets: Tensor | None = None,
    **keywords: Any,
) -> Sequence[Any]:
    given, options = _options(target, keywords)
    only_target = given.weight is given.temperature is support is support_offsets is None
    if only_target and options.kind != "distillation" and checks.are_usual(logits, target):
        return apply_directly(logits, Call(options, given, process_group(group)), PLAIN, False)
    checks.check_rows("logits", logits)
    if options.invariant and logits.dtype == torch.float64:
        raise TypeError("invariant=True takes float32, bfloat16 or float16 logits, got float64")
    sharding: Placed = PLAIN
    if is_dtensor(logits):
        from shardloss._placement import dtensor  # importing DTensor takes a second

        sharding = dtensor.LogitsSharding(logits, -1, options.reduction, dtensor.ContextOptions())  # type: ignore[arg-type]
    call = _make_call(sharding, logits, given, options, group, support, support_offsets)
    if options.kind == "distillation":
        checks.check_teacher("teacher_logits", teacher, logits)
        with torch.no_grad():
            local = sharding.local_teacher(teacher).detach()
            local = local.to(_teacher_dtype(teacher.dtype, logits.dtype))
            if (size := sharding.teacher_vocab_size(options, teacher.shape[-1])) is not None:
                width = sharding.local(logits).shape[-1]
                (local,) = aligned(call, size, [local], -1, width, logits.dtype)
        call = call._replace(teacher=local)
    return logits_loss(call, logits, sharding)


def _as_head(input: Tensor, weight: Any, bias: Tensor | None) -> Head:
    """Unchecked. A pair of weights is the dense one and a low-rank term's."""
    if isinstance(weight, tuple) and len(weight) == 2:
        return Head(input, weight[0], bias, weight[1])
    return Head(input, weight, bias)


def _local_head(head: Head, input: Tensor, sharding: Placed, names: Sequence[str]) -> Head:
    """Return this rank's rows of the head, beside its local `input`."""
    _, of_weight, of_bias = names
    weight = sharding.local_parameter(of_weight, head.weight)
    bias = None if head.bias is None else sharding.local_parameter(of_bias, head.bias)
    if head.low_rank is None or not head.low_rank.shape[1]:
        return Head(input, weight, bias)
    if padding := -head.low_rank.shape[1] % ALIGNMENT:  # so that the input's rows stay aligned
        input = F.pad(input, (0, padding))
    return Head(input, weight, bias, sharding.local_parameter(of_weight, head.low_rank))


def _local_teacher(teacher: Head, student: Tensor, dtype: torch.dtype, sharding: Placed) -> Head:
    own_dtype = checks.check_head(teacher, TEACHER)
    checks.check_teacher("teacher_input", teacher.input, student)
    with torch.no_grad():
        input = sharding.per_token("teacher_input", teacher.input)
        local = _local_head(teacher, input, sharding, TEACHER)
        local = local._replace(weight=local.weight.to(_teacher_dtype(own_dtype, dtype)))
        return Head._make(None if each is None else each.detach() for each in local)


def _with_logits_dtype(options: Options, products: torch.dtype) -> Options:
    """Return the options with `logits_dtype` as the engine takes it: float32, or None to round."""
    asked = options.head.logits_dtype
    if asked not in (None, torch.float32, products):
        raise ValueError(
            f"logits_dtype must be None, torch.float32 or the dtype of the head's products, "
            f"{products}, got {asked}"
        )
    # A loss averages the rounding away. A token's own result and a divergence do not.
    widens = options.kind != "cross_entropy" if asked is None else asked == torch.float32
    dtype = torch.float32 if widens else None
    return (
        options
        if dtype == asked
        else options._replace(head=options.head._replace(logits_dtype=dtype))
    )


def _on_head(
    linear: Linear,
    target: Tensor | None,
    *,
    group: Group,
    teacher: Linear | None = None,
    loss: TokenLoss | None = None,
    support: Tensor | None = None,
    support_offsets: Tensor | None = None,
    context_for: "Callable[[torch.dtype], ContextOptions] | None" = None,
    agreement: Agreement | None = None,
    **keywords: Any,
) -> Sequence[Any]:
    given, options = _options(target, keywords)
    head, sharding, ranks = _as_head(*linear), PLAIN, None
    input, dtype = head.input, checks.check_head(head, STUDENT)
    options = _with_logits_dtype(options, dtype)
    if (mode := options.head.data_parallel) is not None:
        sharding, ranks = data_ranks("linear_weight", head.weight, group, mode)
    if ranks is not None:
        sharding.whole("input", input)
    elif is_dtensor(input) or is_dtensor(head.weight):
        from shardloss._placement import dtensor, fsdp

        context = dtensor.ContextOptions() if context_for is None else context_for(dtype)
        sharding = dtensor.HeadSharding(input, head.weight, options, context)
        fsdp.refuse_averaged_body(input)
    if mode and (ranks is None or input.is_meta):  # no tokens travel, and the shapes are the same
        ranks, options = None, options._replace(head=options.head._replace(data_parallel=None))
    call = _make_call(sharding, input, given, options, group, support, support_offsets)
    head = _local_head(head, sharding.local_input(input), sharding, STUDENT)
    of_teacher, teacher_size = None, None
    if teacher is not None:
        whole = _as_head(*teacher)
        of_teacher = _local_teacher(whole, input, dtype, sharding)
        teacher_size = sharding.teacher_vocab_size(options, whole.weight.shape[0])
    if loss is not None:
        if not callable(loss.function):
            raise TypeError(f"loss_fn must be callable, got {type(loss.function).__name__}")
        loss = loss._replace(per_token=checks.local_per_token(sharding, input, loss.per_token))
    arguments = call, dtype, head, of_teacher, teacher_size, loss, sharding
    if ranks is None or agreement is None:
        results = head_loss(*arguments)
    else:
        results = data_parallel_head_loss(*arguments, ranks, agreement)
    if loss is None:
        return sharding.results(results)
    return sharding.total(results[0]), *sharding.results(results[1:])


def _on_own_tokens(linear: Linear, target: Tensor | None, **keywords: Any) -> Sequence[Any]:
    """Whatever raises in here, the other ranks get an error too."""
    input, *parameters = linear
    agreement = agreement_for(parameters, [input, target], keywords["group"])
    with _torch_private.outside_selective_checkpoint(), agreement:
        return _on_head(linear, target, agreement=agreement, **keywords)


def on_head(linear: Linear, target: Tensor | None, **keywords: Any) -> Sequence[Any]:
    """With a `loss`, its sum comes before the other results."""
    if keywords.get("data_parallel") is not None:  # the host waits for the ranks' counts
        if torch.compiler.is_exporting():
            raise NotImplementedError("shardloss cannot export a head with data_parallel")
        # Even if this frame runs eagerly, Dynamo may be waiting to compile the next.
        return torch.compiler.disable(_on_own_tokens)(linear, target, **keywords)
    compiling = torch.compiler.is_dynamo_compiling()
    if "loss" in keywords and compiling and not torch.compiler.is_exporting():
        # In a graph it would have to recompute the logits.
        return torch.compiler.disable(_on_head)(linear, target, **keywords)
    return _on_head(linear, target, **keywords)
