"""Reads and writes svmlight files, also known as LIBSVM."""

from daskload.formats.svmlight.reader import FORMAT
from daskload.formats.svmlight.writer import EXPORTS

__all__ = ["EXPORTS", "FORMAT"]
