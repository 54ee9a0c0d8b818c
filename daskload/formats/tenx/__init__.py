"""Reads counts as Cell Ranger and pipelines like it save them: a matrix with two lists, or HDF5."""

from daskload.formats.tenx.reader import FORMAT

__all__ = ["FORMAT"]
