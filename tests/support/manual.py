"""Runs the code blocks of the README and the docs, so that they cannot go stale."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def recipe(name, **names):
    """Runs the block that follows `<!-- tested: name -->`, and returns its variables."""
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    (code,) = re.findall(rf"<!-- tested: {name} -->\n```python\n(.*?)```", text, re.DOTALL)
    exec(code, names)
    return names
