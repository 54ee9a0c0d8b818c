"""Reads Arrow's IPC files and streams: `layout` finds their batches, and `table` reads them."""

from daskload.formats.arrow.table import FORMAT

__all__ = ["FORMAT"]
