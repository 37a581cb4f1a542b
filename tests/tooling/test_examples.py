"""The examples, and the benchmark of a step in TRL, at small sizes."""

import json
import re
import sys
from unittest import mock

import pytest
import torch
from commands import run, torchrun
from torch.distributed.tensor import parallel

import breadth
import shardloss
from manual import ROOT
from models import tiny
from ranks import on_ranks


def largest_difference(output):
    return float(re.search(r"largest difference in loss over \d+ steps: (\S+)", output)[1])


@on_ranks(2)
def test_the_demos_model_trains_as_with_pytorchs_loss(ranks):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        import demo
    batches = torch.randint(50, (2, 9)).expand(3, -1, -1)
    ours, stock = (
        demo.run("", context, ranks.mesh(), 50, batches)
        for context in (shardloss.loss_parallel, parallel.loss_parallel)
    )
    assert ours.losses == pytest.approx(stock.losses, abs=1e-5) and ours.losses[2] < ours.losses[0]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_demo_on_nccl():
    output = run(*torchrun(2), "examples/demo.py", "--steps", "3")
    assert "2 nccl ranks on cuda" in output and largest_difference(output) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--interpret"]], ids=["default", "interpreted"])
def test_the_demo_on_gloo(flags):
    if flags:
        pytest.importorskip("triton")
    output = run(*torchrun(2), "examples/demo.py", *flags, "--steps", "3")
    assert "2 gloo ranks on cpu" in output and largest_difference(output) < 1e-5


@pytest.mark.slow
def test_three_kinds_of_parallelism():
    assert largest_difference(run(*torchrun(4), "examples/parallel.py", "--steps", "4")) < 1e-5


@pytest.mark.trainers
def test_the_benchmark_of_a_step_in_trl(tmp_path):
    pytest.importorskip("trl")
    run("bench/trl_step.py", "--small", "--out", tmp_path)
    stock, ours = json.loads((tmp_path / "trl-1rank-small.json").read_text())["rows"]
    assert ours["loss"] == pytest.approx(stock["loss"], abs=2e-4)


def save_a_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    tiny("llama", vocab_size=385, tie_word_embeddings=True).save_pretrained(tmp_path)
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(ROOT / "README.md")], vocab_size=385, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json")
    ).save_pretrained(tmp_path)


@pytest.mark.trainers
@pytest.mark.slow
def test_grpo_closes_the_gap(tmp_path):
    save_a_model(tmp_path)
    options = ["--model", tmp_path, "--plot", tmp_path / "gap.png", "--steps", "3", "--length", "6"]
    output = run(*torchrun(2), "examples/grpo.py", *options)
    gaps = [float(each) for each in re.findall(r"mean gap with .*: (\S+)", output)]
    whole, kept, unrounded, same_logits, invariant = gaps
    assert whole > 10 * kept > 100 * unrounded and 1e-6 > same_logits > invariant == 0
    assert (tmp_path / "gap.png").exists()


@pytest.mark.trainers
@breadth.cases(
    "example", ["finetune"], ["finetune --tensor-parallel", "distil", "distil --divergence tv"]
)
def test_an_example_on_a_model_in_a_folder(tmp_path, example):
    save_a_model(tmp_path)
    options = ["--model", tmp_path, "--text", ROOT / "README.md", "--plot", tmp_path / "loss.png"]
    example, *flags = example.split()
    if example == "distil":
        tiny("llama", vocab_size=385).save_pretrained(tmp_path / "teacher")
        options += ["--teacher", tmp_path / "teacher"]
    options += [*flags, "--steps", "4", "--length", "16"]
    output = run(*torchrun(2), f"examples/{example}.py", *options)
    assert largest_difference(output) < 1e-5 and (tmp_path / "loss.png").exists()


@pytest.mark.trainers
@pytest.mark.slow
def test_training_in_fp8(tmp_path):
    save_a_model(tmp_path)
    options = ["--model", tmp_path, "--plot", tmp_path / "fp8.png", "--steps", "2", "--seeds", "1"]
    gaps = re.findall(r"fp8_backward +\S+ \((\S+)\)", run("examples/fp8.py", *options))
    assert len(gaps) == 4 and abs(float(gaps[0])) < 0.02 and (tmp_path / "fp8.png").exists()
