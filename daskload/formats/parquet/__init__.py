"""Reads Parquet that another program wrote: `reader` for a conversion, `in_place` for a loader."""

from daskload.formats.parquet.reader import FORMAT

__all__ = ["FORMAT"]
