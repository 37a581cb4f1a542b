"""Runs the code blocks of the README and the docs, so that they cannot go stale."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def block(name):
    """The code that follows `<!-- tested: name -->`."""
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    (code,) = re.findall(rf"<!-- tested: {name} -->\n```python\n(.*?)```", text, re.DOTALL)
    return code


def recipe(name, /, **names):
    """Runs that block, and returns its variables."""
    exec(block(name), names)
    return names
