"""Compiles the Triton kernels for a GPU that need not be there, and reads the machine code.

    python bench/machine_code.py                   # occupancy, instructions, and what bounds a loop
    python bench/machine_code.py --all bfloat16    # every variant that the launchers can ask for

Triton is given a stand-in driver, so the real launchers run on CPU tensors, and each launch
compiles where it would have run.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import checkout  # noqa: F401

import torch
import triton
from triton.backends.compiler import GPUTarget

import listings
from shardloss import triton_kernels
from shardloss._commands.bench import peers
from shardloss._contract.fields import NOTES, HeadAgreed
from shardloss._contract.ledger import Ledger
from shardloss._contract.options import SUPPORT_KINDS, Options, make_options
from shardloss._contract.plan import make_plan, parts_for
from shardloss._contract.tensors import AT_ONCE, SparseRows, Support, Targets, Upstream
from shardloss._engine.head.products import Sum
from shardloss.triton_kernels import launch
from shardloss.triton_kernels.tuning import Tile

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
COUNTED = {card.target for card in listings.CARDS}
DTYPES = ("bfloat16", "float16", "float32")
WIDTHS = (24, 200, 1000, 16032, 131072)  # between them, every tile, contiguous or not


class Variant(NamedTuple):
    options: Options
    dtype: torch.dtype = torch.bfloat16
    width: int = 131072
    stride: int = 1
    weighted: bool = False
    head: bool = False
    rows: int = 2
    narrowed: bool = False  # float32 logits get a bfloat16 gradient, as in a head


_EVERYTHING = make_options(label_smoothing=0.1, z_loss=1e-4, logit_scale=0.5, softcap=30.0)
_HARD: dict[str, Any] = {"temperature": 2.0, "hard_weight": 0.5, "cross_entropy": True}
MAIN = {
    "plain": Variant(Options()),
    "plain, odd width": Variant(Options(), width=50257),
    "plain, 16032 classes": Variant(Options(), width=16032),
    "plain, float16": Variant(Options(), torch.float16),
    "plain, float32": Variant(Options(), torch.float32),
    "smoothing": Variant(make_options(label_smoothing=0.1)),
    "soft cap": Variant(make_options(softcap=30.0)),
    "all loss options": Variant(_EVERYTHING),
    "all, with class weights": Variant(_EVERYTHING, weighted=True),
    "soft cap, float32": Variant(make_options(softcap=30.0), torch.float32),
    "float32, narrowed": Variant(Options(), torch.float32, narrowed=True),
    "narrow rows": Variant(Options(), width=100),
    "narrow rows, entropy": Variant(make_options(kind="token_stats", entropy=True), width=100),
    "strided classes": Variant(Options(), stride=2),
    "entropy": Variant(make_options(kind="token_stats", entropy=True)),
    "entropy and argmax": Variant(make_options(kind="token_stats", entropy=True, argmax=True)),
    "invariant": Variant(make_options(kind="token_stats", invariant=True)),
    "support": Variant(make_options(kind="support", entropy=True, argmax=True, softcap=30.0)),
    "ids over a support": Variant(make_options(kind="ids_over_support", ids=20)),
    "several ids": Variant(make_options(kind="several_ids", ids=128)),
    "top-k": Variant(make_options(kind="top_k", k=64)),
    "head": Variant(Options(), head=True),
    "forward KL": Variant(make_options(kind="distillation", beta=0.0)),
    "reverse KL": Variant(make_options(kind="distillation", beta=1.0)),
    "TV": Variant(make_options(kind="distillation", divergence="tv")),
    "JSD": Variant(make_options(kind="distillation", beta=0.5)),
    "KL and cross-entropy": Variant(make_options(kind="distillation", beta=0.0, **_HARD)),
    "KL with both soft caps": Variant(
        make_options(kind="distillation", beta=0.0, softcap=30.0, teacher_softcap=30.0)
    ),
}


def all_variants(dtype: torch.dtype) -> Iterator[Variant]:
    """Each combination of compile-time switches and tile."""
    caps, flags = (None, 30.0, 1000.0), (False, True)
    for width, stride, cap in itertools.product(WIDTHS, (1, 2), caps):
        for smoothing, weighted, odd in itertools.product((0.0, 0.1), flags, flags):
            options = make_options(label_smoothing=smoothing, softcap=cap)
            yield Variant(options, dtype, width - odd, stride, weighted)
        for entropy, argmax, invariant in itertools.product(flags, flags, flags):
            extras = {"entropy": entropy, "argmax": argmax, "invariant": invariant}
            options = make_options(kind="token_stats", softcap=cap, **extras)
            yield Variant(options, dtype, width, stride)
    for width, k in itertools.product(WIDTHS, (8, 200)):
        yield Variant(make_options(kind="top_k", k=min(k, width), softcap=30.0), dtype, width)
    for invariant in flags:
        options = make_options(kind="support", entropy=True, softcap=30.0, invariant=invariant)
        yield Variant(options, dtype)
    for ids in (8, 64, 128):
        yield Variant(make_options(kind="several_ids", ids=ids, entropy=True, softcap=30.0), dtype)
    for width, cap in itertools.product(WIDTHS, caps if dtype == torch.float32 else ()):
        for kind in (
            {"label_smoothing": 0.1},
            {"kind": "token_stats", "entropy": True},
            {"kind": "distillation", **_HARD},
        ):
            yield Variant(make_options(softcap=cap, **kind), dtype, width, narrowed=True)
    # With a teacher: each divergence on each tile, at its heaviest.
    for width, beta in itertools.product(WIDTHS, (0.0, 0.5, 1.0)):
        yield Variant(
            make_options(
                kind="distillation", beta=beta, softcap=30.0, teacher_softcap=30.0, **_HARD
            ),
            dtype,
            width,
        )


class Launch(NamedTuple):
    compiled: Any
    tile: Tile | None


@contextmanager
def compiling_for(target: GPUTarget) -> Iterator[list[Launch]]:
    launches: list[Launch] = []

    def compile_only(launcher: Any, grid: Any, *arguments: Any) -> None:
        tile = getattr(launcher.variant, "tile", None)
        launches.append(Launch(launcher.compiled_for(arguments), tile))

    driver = mock.Mock()
    driver.get_current_target.return_value = target
    driver.get_current_device.return_value = str(target)  # Triton keeps a cache per device
    triton.runtime.driver.set_active(driver)
    launch.launcher.cache_clear()
    with mock.patch.object(launch.Launcher, "_compile", compile_only):
        yield launches


def _run_over_a_support(kernels: Any, logits: torch.Tensor, tokens: Targets) -> None:
    support = Support(torch.empty(8, dtype=torch.int64), torch.empty(3, dtype=torch.int64))
    count = kernels.plan.options.stats.ids
    ids = torch.empty(2, count, dtype=torch.int64) if count else None
    pattern, head = kernels.pattern_of(support, tokens, ids), logits.new_empty(2, 4096)
    values = kernels.gather_values(pattern, logits)
    buffer = kernels.support_statistics(pattern, values, support, tokens)
    outputs = kernels.merge(buffer, tokens, AT_ONCE)
    kernels.check_support(buffer, tokens, AT_ONCE)
    kernels.support_gradient(pattern, values, tokens, outputs.saved, Upstream(*outputs[:3]))
    if ids is not None:
        kernels.gather_sparse_ids(pattern, values, ids, tokens, buffer)
        grad, rest = torch.empty(ids.shape), Upstream(*outputs[:3])
        kernels.scatter_sparse_ids(pattern, values, ids, tokens, outputs.saved, grad, rest)
    kernels.scatter_values(pattern, values, logits)
    kernels.project_values(pattern, head, head, None)
    matrix = SparseRows(pattern.starts, pattern.columns, values.new_empty(1024))
    kernels.multiply_sparse(head, matrix, head, head.dtype, True)


def run_launchers(variant: Variant) -> None:
    options, dtype, width, stride, weighted, head, rows, narrowed = variant
    logits = torch.empty(rows, width * stride, dtype=dtype)[:, ::stride]
    out = logits.bfloat16() if narrowed else logits
    tokens = Targets(torch.empty(rows, dtype=torch.int64), torch.empty(width) if weighted else None)
    plan = make_plan(options, width, parts_for(rows), rank=0, world=8)
    kernels = triton_kernels.Kernels(plan, dtype, logits.device)
    kernels.ledger = Ledger(torch.empty(NOTES.size))
    kernels.prints = kernels.is_nvidia  # as for tensors on a GPU
    if head:
        message, sums = torch.empty(1), torch.empty(rows, 64, dtype=dtype)
        kernels.write_head_checks(
            message, HeadAgreed._make(0 for _ in HeadAgreed._fields), [logits], tokens.target
        )
        kernels.compare_inputs(message)
        kernels.note_upstream(tokens, torch.empty(rows, 6), Upstream(message))
        Sum(sums, wide=True).finish(kernels, message)
        return
    if options.kind in SUPPORT_KINDS:
        return _run_over_a_support(kernels, logits, tokens)
    if options.kind == "distillation":
        buffer = kernels.pair_statistics(logits, logits, tokens)
        hard = kernels.merge(buffer, tokens, AT_ONCE)
        pair = kernels.pair_merge(buffer, tokens, hard, None, "none")
        if plan.reads_twice:
            kernels.pair_sums(logits, logits, tokens, pair.saved)
        upstream = Upstream(pair.results.loss)
        kernels.pair_gradient(logits, logits, out, tokens, pair.saved, upstream)
        return
    buffer = kernels.statistics(logits, tokens)
    outputs = kernels.merge(buffer, tokens, AT_ONCE)
    if options.top_k.k:
        kernels.merge_top(kernels.select(logits, tokens, buffer), tokens, outputs.saved)
        return
    upstream = Upstream(*outputs[:3])
    kernels.gradient(logits, out, tokens, outputs.saved, upstream, notes=not narrowed)
    if options.stats.ids:
        triton_kernels.first_ids(
            ids := torch.empty(rows, options.stats.ids, dtype=torch.int64), -100
        )
        kernels.gather_ids(logits, ids, tokens, buffer)
        logprobs, saved = kernels.merge_ids(buffer, ids, tokens, outputs, AT_ONCE)
        kernels.split_upstream(ids, tokens, saved, Upstream(logprobs))
        kernels.scatter_ids(out, ids, tokens, saved, logprobs, upstream)


def _exps(kernel: str, options: Options) -> int:
    """A kernel's exponentials per element, which tell how far its loop was unrolled."""
    count = 1 + bool(options.softcap) + bool(options.distillation.teacher_softcap)
    if options.kind != "distillation":
        return count + (options.invariant and kernel == "statistics")
    if kernel == "pair_sums":
        return count + 1 + (options.distillation.divergence is None)
    without_teacher = kernel == "pair_gradient" and options.distillation.beta == 1
    return count + (not without_teacher) + options.distillation.cross_entropy


def report(variants: dict[str, Variant], target: str, count: bool = True) -> list[dict[str, Any]]:
    """With `count`, a row per variant and kernel. Without, a row per distinct kernel."""
    rows, seen = [], set()
    with compiling_for(TARGETS[target]) as launches:
        for name, variant in variants.items():
            launches.clear()
            run_launchers(variant)
            for compiled, tile in launches:
                if count or compiled.hash not in seen:
                    seen.add(compiled.hash)
                    rows.append({"variant": name, **listings.inspect(compiled, tile)})
                if count and target in COUNTED and tile is not None and tile.rows == 1:
                    kernel = rows[-1]["kernel"]
                    tensors = 1 + (variant.options.kind == "distillation") + ("gradient" in kernel)
                    per_step, exps = tile.columns // tile.lanes, _exps(kernel, variant.options)
                    rows[-1] |= listings.main_loop_facts(compiled, per_step, exps, has_loop=True)
                    rows[-1]["bytes"] = tensors * variant.dtype.itemsize
                    rows[-1]["bytes"] -= 2 * (variant.narrowed and "gradient" in kernel)
    return rows


def flash_attn_rows(target: str) -> list[dict[str, Any]]:
    """Its kernels as its own wrapper launches them, for the plain variant's logits."""
    module, rows = peers.flash_attn_loss(), []
    run = triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        forward = "fwd" in compiled.name
        per_thread = options["BLOCK_SIZE"] // (32 * options["num_warps"])
        rows.append(
            {"variant": "flash-attn, plain", **listings.inspect(compiled, None)}
            | listings.main_loop_facts(compiled, per_thread, 1, has_loop=forward)
            | {"kernel": "statistics" if forward else "gradient", "bytes": 2 if forward else 4}
        )

    logits = torch.empty(2, 131072, dtype=torch.bfloat16, requires_grad=True)
    with (
        compiling_for(TARGETS[target]),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "device", nullcontext),
    ):
        module.cross_entropy_loss(logits, torch.zeros(2, dtype=torch.int64))[0].sum().backward()
    return rows


def table(rows: list[dict[str, Any]], cards: list[listings.Card]) -> Iterator[str]:
    yield (
        f"Warps: resident, of a multiprocessor's {listings.MOST_WARPS}. In flight: the KiB that "
        "they have asked for when each waits.\nAll and special: instructions per element or pair, "
        "and special-function ones.\nFor each card, an ESTIMATE from its data sheet: what bounds "
        "the main loop, and that time over the time for its bytes."
    )
    names = "".join(f"{card.name:>18}" for card in cards)
    yield f"{'':42}{'registers':>10}{'warps':>6}{'in flight':>10}{'all':>6}{'special':>8}{names}"
    for row in rows:
        if "instructions" in row:
            bounds = (listings.bound(row, card) for card in cards)
            in_flight = row["resident_warps"] * 32 * row["bytes_per_thread"] / 1024
            yield (
                f"{row['variant']:26}{row['kernel']:16}{row['registers']:10}"
                f"{row['resident_warps']:6}{in_flight:10.0f}"
                f"{row['instructions']:6.1f}{row['special']:8.2f}"
                + "".join(f"{name:>13} {ratio:.2f}" for name, ratio in bounds)
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", choices=TARGETS, nargs="+", default=["sm_90", "sm_100"])
    parser.add_argument("--all", choices=DTYPES, help="every variant for this dtype")
    parser.add_argument("--only", nargs="+", choices=MAIN, help="some of the main variants")
    parser.add_argument("--json", type=Path, help="also write the facts to this file")
    args = parser.parse_args()
    if launch.INTERPRETED:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    variants = {name: MAIN[name] for name in args.only or MAIN}
    if args.all:
        variants = {str(each): each for each in all_variants(getattr(torch, args.all))}
    facts = []
    for target in args.target:
        facts += (rows := report(variants, target, count=not args.all))
        print(f"Triton {triton.__version__}, {target}: {len({r['hash'] for r in rows})} kernels")
        if not args.all and target in COUNTED:
            try:
                rows += flash_attn_rows(target)
            except ModuleNotFoundError:
                print("flash-attn is not installed")
            print(
                "\n".join(table(rows, [card for card in listings.CARDS if card.target == target]))
            )
    if args.json:
        args.json.write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
