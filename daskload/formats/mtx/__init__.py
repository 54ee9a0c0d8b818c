"""Reads and writes MatrixMarket files."""

from daskload.formats.mtx.reader import FORMAT
from daskload.formats.mtx.writer import EXPORTS

__all__ = ["EXPORTS", "FORMAT"]
