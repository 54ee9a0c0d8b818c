"""Parquet that another program wrote."""

from daskload.sources.formats.parquet.reader import FORMAT

__all__ = ["FORMAT"]
