"""The manual gives the whole signature of each adapter's functions, once."""

import importlib
import inspect
import re

import pytest

from manual import ROOT

PAGES = {
    "transformers": "transformers",
    "trl": "trl",
    "megatron": "megatron",
    "verl": "rl_trainers",
    "torchtitan": "trainers",
}


@pytest.mark.parametrize("adapter", PAGES)
def test_signatures(adapter):
    module = importlib.import_module(f"shardloss.integrations.{adapter}")
    page = (ROOT / f"docs/{PAGES[adapter]}.md").read_text()
    page = re.sub(r"<!-- tested.*?\n```\n", "", page, flags=re.DOTALL)  # an example is no entry
    page = " ".join(page.split())
    functions = [vars(module)[name] for name in module.__all__ if name.islower()]
    assert functions
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "newer"]
        entry = function.__name__ + str(inspect.Signature(bare)).replace("'", '"')
        assert page.count(entry) == 1, entry
