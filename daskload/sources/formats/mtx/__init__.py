"""MatrixMarket."""

from daskload.sources.formats.mtx.reader import FORMAT

__all__ = ["FORMAT"]
