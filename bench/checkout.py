"""Lets the scripts here run from a checkout in which shardloss is not installed."""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if importlib.util.find_spec("shardloss") is None:
    sys.path.insert(0, str(ROOT / "python"))
