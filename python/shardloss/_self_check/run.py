"""`python -m shardloss check`."""

import importlib.metadata
import math
import pkgutil
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shardloss._self_check import machine
from shardloss._self_check.cases import Comparison, cases

SUMMARY = "compare every loss and its gradients with float64, and fail on a mismatch"
_FLOOR = 32 * torch.finfo(torch.float32).eps  # PyTorch's own result may be exact by luck
_TRAINERS = ("transformers", "trl", "megatron-core", "verl", "torchtitan")


def _shard(case: Comparison, whole: Tensor) -> Tensor:
    return whole[case.sample.span] if case.head else whole[:, case.sample.span]


def _results(case: Comparison, dtype: torch.dtype, ours: bool = False) -> list[Tensor]:
    """Return the results, and the gradients for upstream ones that differ from token to token."""
    sample = case.sample
    wholes = [sample.hidden, sample.weight] if case.head else [sample.logits]
    leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in wholes]
    *hidden, whole = leaves
    if ours:
        shard = _shard(case, whole).clone(memory_format=torch.contiguous_format)
        result = case.ours(*hidden, shard)
    else:  # with the loss in float32 at least
        logits = F.linear(*leaves) if case.head else whole
        result = case.formula(logits.to(torch.promote_types(dtype, torch.float32)))
    results = [result] if isinstance(result, Tensor) else [r for r in result if r is not None]
    if not (outputs := [tensor for tensor in results if tensor.requires_grad]):
        return results
    random = torch.Generator().manual_seed(1)
    upstream = [(torch.randint(4, 17, y.shape, generator=random) * 8).to(y) for y in outputs]
    *grad_hidden, grad_whole = torch.autograd.grad(outputs, leaves, upstream)
    return [*results, *grad_hidden, _shard(case, grad_whole)]


def _error(found: Tensor, exact: Tensor) -> float:
    """Return the error in relative norm. NaN, or one wrong class index, counts as infinite."""
    if found.shape != exact.shape or not exact.is_floating_point():
        return 0.0 if torch.equal(found, exact) else math.inf
    error = ((found.double() - exact).norm() / exact.norm()).detach()
    return math.inf if error.isnan() else error.item()


def compare(case: Comparison) -> tuple[float, float]:
    """Return the error and the bound of the tensor that comes closest to its bound, on any rank."""
    mesh = case.sample.mesh
    dtype = case.sample.dtype
    exact = _results(case, torch.float64)
    ours, stock = (
        machine.largest(
            [_error(*pair) for pair in zip(found, exact, strict=True)], mesh.device_type
        )
        for found in (_results(case, dtype, ours=True), _results(case, dtype))
    )
    # A head's gradients are rounded again as they are scaled, and as each rank's part is added.
    factor = 2 + case.head * math.sqrt(mesh.size())
    bounds = [factor * max(error, case.least_error) + _FLOOR for error in stock]
    return max(zip(ours, bounds, strict=True), key=lambda pair: pair[0] / pair[1])


def adapters() -> Iterator[str]:
    """Yield a line for each installed trainer, on whether its adapter fits that release."""
    for name in _TRAINERS:
        if installed := next(iter(importlib.metadata.distributions(name=name)), None):
            adapter = f"shardloss.integrations.{name.removesuffix('-core')}"
            try:
                pkgutil.resolve_name(f"{adapter}:_check_release")()
                verdict = "the adapter fits"
            except Exception as error:  # a trainer may fail to import in any way
                verdict = f"the adapter DOES NOT FIT ({type(error).__name__}: {error})"
            yield f"{name} {installed.version}: {verdict}"


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with machine.ranks_on(device) as mesh:
        machine.say("\n".join(machine.describe(device).lines()))
        if device == "cuda":
            machine.say("The first run compiles the kernels, which takes most of its time.")
        everything = list(cases(mesh))
        failed = []
        for number, case in enumerate(everything, start=1):
            dtype = str(case.sample.dtype).removeprefix("torch.")
            machine.say(f"{number:2}/{len(everything)} {case.name:38}{dtype:9}", end="")
            begun = time.perf_counter()
            error, bound = compare(case)
            verdict = "ok" if error <= bound else "MISMATCH"
            seconds = time.perf_counter() - begun
            machine.say(f"{verdict:9}error {error:7.1e}, bound {bound:7.1e} {seconds:5.1f} s")
            if verdict != "ok":
                failed.append(case.name)
        for line in adapters() if dist.get_rank() == 0 else ():
            machine.say(line)
        machine.say(f"FAILED: {'; '.join(failed)}" if failed else "Every loss matches float64.")
    return int(bool(failed))
