"""What the scripts here share. Importing it lets them run where shardloss is not installed."""

import argparse
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if importlib.util.find_spec("shardloss") is None:
    sys.path.insert(0, str(ROOT / "python"))


def parser_for(docstring: str) -> argparse.ArgumentParser:
    """Return a parser whose help starts with the script's docstring."""
    as_written = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=docstring, formatter_class=as_written)
