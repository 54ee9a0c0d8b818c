"""Which daskload this is."""

from functools import cache
from pathlib import Path

from daskload.core.digests import digest

__version__ = "0.3.0"


@cache
def build() -> str:
    """Names the version with a digest of the source, which tells two checkouts apart."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    return f"daskload {__version__} (build {digest(source)[:8]})"
