"""Short digests and checksums. Stored data and checkpoints hold them, so they must not change."""

from __future__ import annotations

import hashlib
import json
import zlib
from typing import Any


class LongList:
    """A list that may be too long to spell out as JSON, and works out its own `checksum`."""

    @property
    def checksum(self) -> int:
        raise NotImplementedError


def digest(data: str | bytes | memoryview) -> str:
    """The first 16 hexadecimal digits of its SHA-256."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]


def checksum(body: Any) -> int:
    """Independent of spacing and key order, so a reformatted manifest still opens."""
    if isinstance(body, LongList):
        return body.checksum
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
