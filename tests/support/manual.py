"""Runs the code blocks of the README and the docs, so that they cannot go stale."""

import re
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]


def block(name):
    """The code that follows `<!-- tested: name -->`."""
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    (code,) = re.findall(rf"<!-- tested: {name} -->\n```\w+\n(.*?)```", text, re.DOTALL)
    return code


def recipe(name, /, **names):
    """Runs that block, and returns its variables."""
    exec(block(name), names)
    return names


@contextmanager
def stand_in_for_vllm():
    """Its sampler's module, which needs a GPU to import."""
    path, package = ["vllm", "v1", "worker", "gpu", "sample", "logprob"], mock.Mock()
    modules = {"vllm": package}
    for end in range(1, len(path)):
        modules[".".join(path[: end + 1])] = package = getattr(package, path[end])
    sys.modules.update(modules)
    try:
        yield package
    finally:
        for name in modules:
            del sys.modules[name]
