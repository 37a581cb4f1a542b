"""Loading the peers."""

import importlib.util
from functools import cache
from pathlib import Path
from typing import Any


@cache
def flash_attn_loss() -> Any:
    """By its path: the package's own import needs its CUDA extension, but this file does not."""
    package = importlib.util.find_spec("flash_attn")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(name="flash_attn")
    path = Path(package.origin).parent / "ops/triton/cross_entropy.py"
    spec: Any = importlib.util.spec_from_file_location("flash_attn_cross_entropy", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
