"""The kernels compiled for GPUs that need not be there, and their sm_90 code inspected."""

import json
import os
import re
import subprocess
import sys

import pytest

from manual import ROOT

pytest.importorskip("triton")

import inspection

import execution
import machine_code


def run_compiled(*arguments):
    """In a process of its own, for this one may be interpreting its kernels."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    paths = [f"{ROOT}/bench", f"{ROOT}/tests/kernels", *filter(None, [os.getenv("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def compile_kernels(*arguments, target="sm_90"):
    lines = run_compiled(inspection.__file__, "--target", target, *arguments).splitlines()
    return [json.loads(line) for line in lines]


def ratios(widths, *variants):
    """For each (variant, kernel), the instructions' time over the bytes' time at each width."""
    script = f"""
import json
from machine_code import SETUPS, count
for name, kernel in {variants}:
    print(json.dumps([ratio for ratio, _ in count(SETUPS[name], {widths}, [kernel])[kernel]]))
"""
    lines = run_compiled("-c", script).splitlines()
    return dict(zip(variants, map(json.loads, lines), strict=True))


def check_sm_90(kernels):
    for kernel in {each["hash"]: each for each in kernels}.values():
        assert kernel["shuffled_products"] == 0, kernel
        assert kernel["asserts"] == (
            kernel["kernel"] in ("merge", "merge_ids", "compare_inputs", "check_support")
        ), kernel
        tile = kernel.get("tile")
        if tile is not None and tile["rows"] == 1:
            assert kernel["resident_warps"] >= inspection.MOST_WARPS // 2, kernel
            assert kernel["spills_in_loop"] == 0, kernel
        else:
            assert kernel["spill_bytes"] == 0, kernel
        if tile is None or "stride=2" in kernel["variant"] or "strided" in kernel["variant"]:
            continue
        vectors = tile["rows"] * tile["columns"] // (32 * tile["warps"] * tile["vector"])
        assert tile["vector"] > 1 and kernel["wide_loads"] >= vectors, kernel
        assert "gradient" not in kernel["kernel"] or kernel["wide_stores"] >= vectors, kernel
        if tile["rows"] == 1:  # the others have no loop, so their counts include the edges
            has_maxima = re.search(
                r"top-k|\bk=[1-9]", kernel["variant"]
            )  # threads find them together
            assert has_maxima or kernel["narrow_stores"] == kernel["exchanges"] == 0, kernel
            # Class weights are read singly where they are not aligned like the logits.
            assert kernel["narrow_loads"] == 0 or "weighted=True" in kernel["variant"], kernel


_EVERY_KERNEL = [
    "all, with class weights",
    "several ids",
    "ids over a support",
    "top-k",
    "JSD",
    "head",
]


def test_the_plain_loss_for_sm_90():
    kernels = compile_kernels("--only", "plain")
    assert len(kernels) == 3
    check_sm_90(kernels)


@pytest.mark.slow
def test_every_kernel_for_sm_90():
    kernels = compile_kernels("--only", "plain", *_EVERY_KERNEL)
    check_sm_90(kernels)
    assert len({each["kernel"] for each in kernels}) == 29
    products = [each for each in kernels if each["kernel"] in ("project_values", "multiply_sparse")]
    assert len(products) == 2 and all(each["wide_loads"] >= 4 for each in products), products


@pytest.mark.slow
def test_main_variants_for_sm_90():
    check_sm_90(compile_kernels())


@pytest.mark.slow
def test_the_fp8_kernels_for_sm_90():
    kernels = compile_kernels("--only", "FP8")
    check_sm_90(kernels)
    pick_exact, write_tail, cast = kernels
    assert all(kernel["wide_loads"] >= 4 for kernel in kernels), kernels
    assert write_tail["wide_stores"] >= 4 and cast["wide_stores"] >= 2, kernels
    assert min(pick_exact["resident_warps"], write_tail["resident_warps"]) >= 16, kernels


_PLAIN = [("plain", "statistics"), ("plain", "gradient"), ("JSD", "pair_sums")]


def test_bytes_bound_the_plain_kernels():
    # The worst widths are the shortest that need one more step, or one more warp.
    found = ratios([2000, 2056, 2153, 128256], *_PLAIN)
    assert max(map(max, found.values())) < 1, found


@pytest.mark.slow
def test_bytes_bound_the_plain_kernels_at_every_width():
    steps = [*range(2048, 13000, 256), *range(32768, 37000, 2048)]
    widths = [step + past for step in steps for past in (0, 8, 33, 105, 201, 393, 777)]
    one_rank = [("plain, one rank", kernel) for kernel in ("statistics", "gradient")]
    found = ratios([2000, 2001, *widths, 50257, 262144], *_PLAIN, *one_rank)
    assert max(map(max, found.values())) < 1, {key: max(found[key]) for key in found}


@pytest.mark.slow
def test_bytes_bound_wide_rows_with_options():
    options = ["smoothing", "soft cap", "entropy", "entropy and argmax", "invariant"]
    alone = [(name, kernel) for name in options for kernel in ("statistics", "gradient")]
    pairs = ["forward KL", "reverse KL", "TV", "acceptance", "JSD"]
    paired = [(name, kernel) for name in pairs for kernel in ("pair_statistics", "pair_gradient")]
    found = ratios([128256], *alone, *paired, ("TV", "pair_sums"), ("acceptance", "pair_sums"))
    assert max(map(max, found.values())) < 1, found


# It takes a trip for every 4 columns, skips a rare path, and stores if the row holds the target.
_LISTING = """
    ULDC UR4, c[0x0][0x210]
    LDG.E.64 R2, desc[UR8][R6.64]
    USHF.R.U32.HI UR5, URZ, 0x2, UR4
    MOV R0, RZ
    MUFU.EX2 R4, R4
    IADD3 R0, R0, 0x1, RZ
    ISETP.LT.AND P0, PT, R0, UR5, PT
    @P0 BRA 0x40
    FCHK P1, R4, R5
    @!P1 BRA 0xb0
    CALL.REL.NOINC 0xf0
    ISETP.GE.AND P0, PT, R2, UR4, PT
    @P0 EXIT
    STG.E desc[UR8][R6.64], R4
    EXIT
"""


@pytest.mark.parametrize("columns, target, trips, total", [(4, 9, 1, 12), (43, 9, 10, 50)])
def test_a_program_that_can_be_counted_by_eye(columns, target, trips, total):
    code = [execution.decode(line.strip()) for line in _LISTING.strip().splitlines()]
    counts = execution.executed(code, {"c[0x0][0x210]": columns}, target)
    assert (counts["MUFU"], counts["CALL"], counts.total()) == (trips, 0, total)


@pytest.mark.parametrize(
    "counts, clocks, unit",
    [
        ({"FADD": 31, "MUFU": 1}, 32 / 128, "issue"),
        ({"FADD": 4, "FSEL": 8}, 8 / 64, "logic"),
        ({"FADD": 9, "MUFU": 3}, 3 / 16, "special"),
    ],
)
def test_the_estimate_names_the_busiest_unit(counts, clocks, unit):
    seconds = clocks / (132 * 1.98e9)
    assert machine_code.bound(counts, 2) == (pytest.approx(seconds / (2 / 3.015e12)), unit)


@pytest.mark.parametrize(
    "registers, warps, resident", [(32, 8, 64), (48, 8, 40), (64, 8, 32), (65, 8, 24), (101, 8, 16)]
)
def test_resident_warps(registers, warps, resident):
    assert inspection.resident_warps(registers, warps) == resident


def test_bytes_in_flight_end_at_the_first_use():
    loads = ["LDG.E.128 R4, desc[UR4][R2.64]", "LDG.E.128 R8, desc[UR4][R2.64+0x10]"]
    uses = ["FMUL R20, R5, R21", "FMUL R20, R11, R21"]
    assert inspection.bytes_awaited([*loads, *uses]) == 32
    assert inspection.bytes_awaited([loads[0], uses[0], loads[1], uses[1]]) == 16


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_variant_for_sm_90(dtype):
    kernels = compile_kernels("--all", dtype)
    assert len({json.dumps(each["tile"]) for each in kernels if "tile" in each}) >= 10
    check_sm_90(kernels)


@pytest.mark.parametrize(
    "variants",
    [["plain"], pytest.param([*_EVERY_KERNEL, "entropy and argmax"], marks=pytest.mark.slow)],
    ids=["plain", "every kernel"],
)
@pytest.mark.parametrize(
    "target", ["gfx942", *(pytest.param(n, marks=pytest.mark.slow) for n in ("sm_80", "sm_100"))]
)
def test_other_gpus(target, variants):
    kernels = compile_kernels("--only", *variants, target=target)
    assert {each["variant"] for each in kernels} == set(variants)
    assert not any(each.get("shuffled_products") for each in kernels)


@pytest.mark.slow
def test_no_recompile_for_other_sizes():
    script = """
from inspection import SM_90, Options, Setup, compiling_for, run_launchers
with compiling_for(SM_90) as launches:
    for rows, width in zip([1, 2, 16, 17, 1000, 2048], [32768, 40001, 50257] * 2):
        run_launchers(Setup(Options(), width=width, rows=rows))
    # The merge has two shapes, for few rows and for many.
    assert len(launches) == 18 and len({id(call.compiled()) for call in launches}) == 4
    launches.clear()
    for rows in (1, 17, 1000, 8192):
        run_launchers(Setup(Options(), width=2004, rows=rows))
    assert len({id(call.compiled()) for call in launches}) == 4
"""
    run_compiled("-c", script)
