"""The kernels compiled for GPUs that need not be there, and their sm_90 code inspected."""

import json
import os
import re
import subprocess
import sys

import pytest

from manual import ROOT

listings = pytest.importorskip("listings", reason="Triton is not installed")


def compile_kernels(folder, *arguments, target="sm_90"):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "bench/machine_code.py", "--json", folder / "facts.json"]
    command += ["--target", target]
    subprocess.run([*command, *arguments], env=environment, check=True)
    return json.loads((folder / "facts.json").read_text())


def check_sm_90(kernels):
    for kernel in {each["hash"]: each for each in kernels}.values():
        assert kernel["shuffled_products"] == 0, kernel
        assert kernel["asserts"] == (
            kernel["kernel"] in ("merge", "merge_ids", "compare_inputs", "check_support")
        ), kernel
        tile = kernel.get("tile")
        if tile is not None and tile["rows"] == 1:
            assert kernel["resident_warps"] >= listings.MOST_WARPS // 2, kernel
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


def test_the_plain_loss_for_sm_90(tmp_path):
    kernels = compile_kernels(tmp_path, "--only", "plain")
    assert len(kernels) == 3
    check_sm_90(kernels)


@pytest.mark.slow
def test_every_kernel_for_sm_90(tmp_path):
    kernels = compile_kernels(tmp_path, "--only", "plain", *_EVERY_KERNEL)
    check_sm_90(kernels)
    assert len({each["kernel"] for each in kernels}) == 29
    products = [each for each in kernels if each["kernel"] in ("project_values", "multiply_sparse")]
    assert len(products) == 2 and all(each["wide_loads"] >= 4 for each in products), products


@pytest.mark.slow
def test_main_variants_for_sm_90(tmp_path):
    kernels = compile_kernels(tmp_path)
    check_sm_90(kernels)
    loops = [each for each in kernels if "instructions" in each]
    alone = [each for each in loops if each["kernel"] in ("statistics", "gradient")]
    assert (len(alone), len(loops)) == (33, 47) and max(each["special"] for each in alone) <= 2.5
    either_kl = [each for each in loops if each["variant"].endswith(" KL")]
    bounds = [(x["variant"], *listings.bound(x, listings.CARDS[0])) for x in alone + either_kl]
    # The invariant sum must cost less than the second read that it saves.
    assert all(ratio == 1 or (name == "invariant" and ratio < 1.5) for name, _, ratio in bounds)

    def counts(variant):
        return [
            each["instructions"]
            for each in kernels
            if each["variant"] == variant and "tile" in each
        ]

    assert len(counts("plain")) == 2 and max(counts("plain")) < 8  # no trace of the options
    assert counts("plain, odd width") == counts("plain")


@pytest.mark.parametrize(
    "instructions, special, unit", [(7, 1, "memory"), (30, 1, "issue"), (12, 3, "special")]
)
def test_the_estimate_names_the_slowest_unit(instructions, special, unit):
    row = {"bytes": 2, "instructions": instructions, "special": special}
    assert listings.bound(row, listings.CARDS[1])[0] == unit


@pytest.mark.parametrize(
    "registers, warps, resident", [(32, 8, 64), (48, 8, 40), (64, 8, 32), (65, 8, 24), (101, 8, 16)]
)
def test_resident_warps(registers, warps, resident):
    assert listings.resident_warps(registers, warps) == resident


def test_bytes_in_flight_end_at_the_first_use():
    loads = ["LDG.E.128 R4, desc[UR4][R2.64]", "LDG.E.128 R8, desc[UR4][R2.64+0x10]"]
    uses = ["FMUL R20, R5, R21", "FMUL R20, R11, R21"]
    assert listings.bytes_awaited([*loads, *uses]) == 32
    assert listings.bytes_awaited([loads[0], uses[0], loads[1], uses[1]]) == 16


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_variant_for_sm_90(tmp_path, dtype):
    kernels = compile_kernels(tmp_path, "--all", dtype)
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
def test_other_gpus(tmp_path, target, variants):
    kernels = compile_kernels(tmp_path, "--only", *variants, target=target)
    assert {each["variant"] for each in kernels} == set(variants)
    assert not any(each.get("shuffled_products") for each in kernels)


@pytest.mark.slow
def test_no_recompile_for_other_sizes():
    script = """
from machine_code import *
with compiling_for(TARGETS["sm_90"]) as launches:
    for rows, width in zip([1, 2, 16, 17, 1000, 2048], [32768, 40001, 50257] * 2):
        run_launchers(Variant(Options(), width=width, rows=rows))
# The merge has two shapes, for few rows and for many.
assert len(launches) == 18 and len({id(each.compiled) for each in launches}) == 4
"""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "bench", env=environment, check=True)
