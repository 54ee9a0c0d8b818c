"""Parquet that another program wrote."""

from daskload.formats.parquet.reader import FORMAT

__all__ = ["FORMAT"]
