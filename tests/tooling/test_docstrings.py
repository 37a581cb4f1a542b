"""Each public name's docstring has an example, which gives what it shows."""

import doctest
import inspect
import re
import subprocess
import sys

import pytest
import torch

import shardloss
from manual import ROOT, block
from ranks import LOOPBACK, TORCHRUN


@pytest.mark.parametrize("name", shardloss.__all__)
def test_the_example(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    example = doctest.DocTestParser().get_doctest(
        getattr(shardloss, name).__doc__, {}, name, None, 0
    )
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted >= 3 and not outcome.failed


@pytest.mark.parametrize(
    "name", [name for name in shardloss.__all__ if "Loss" in name or name.islower()]
)
def test_the_reference_has_the_whole_signature(name):
    signature = inspect.signature(getattr(shardloss, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    entry = f"shardloss.{name}{inspect.Signature(bare)}".replace("'", '"')
    assert " ".join((ROOT / "docs/api.md").read_text().split()).count(entry) == 1


@pytest.mark.parametrize(
    "name", [name for name in shardloss.__all__ if re.search("(?i)entropy|_stats|_loss|top_", name)]
)
def test_a_keyword_that_the_signature_lacks_is_refused(name):
    """Another function's keyword, or an option that is the package's own, must not pass."""
    function = getattr(shardloss, name)
    parameters = inspect.signature(function).parameters
    operands = [None for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for keyword in {"z_loss", "entropy", "beta", "has_support", "typo"} - set(parameters):
        with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
            function(*operands, **{keyword: 1})


@pytest.mark.parametrize("name", ["cross_entropy", "token_stats", "distillation_loss"])
def test_the_signatures_defaults_are_those_of_a_call(name):
    function = getattr(shardloss, name)
    logits, target = torch.randn(3, 5), torch.tensor([1, -100, 4])
    operands = (logits, logits.flip(0), target) if "distil" in name else (logits, target)
    call = inspect.signature(function).bind(*operands)
    call.apply_defaults()
    assert len(call.kwargs) > 10
    torch.testing.assert_close(
        function(*call.args, **call.kwargs), function(*operands), rtol=0, atol=0
    )


def test_the_manuals_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if (path or anchor) and (
                not target.exists() or (anchor and anchor not in anchors(target))
            ):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


# A variable that still holds the group keeps its threads alive, and they may abort Python's exit.
LIST_THREADS = """
import pathlib
print(*(each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def test_the_readmes_example_runs_as_pasted(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    (tmp_path / "example.py").write_text(block("sharded") + LIST_THREADS)
    run = subprocess.run(
        [sys.executable, *TORCHRUN, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("True") == 2 and "False" not in run.stdout
    assert "gloo" not in run.stdout
