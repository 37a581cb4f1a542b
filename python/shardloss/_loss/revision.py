"""Tells this source of shardloss from any other, in the keys of PyTorch's compile caches.

They know an op by its name and arguments alone, whatever code stands behind it.
"""

import zlib
from pathlib import Path

_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
REVISION = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)))
