"""Reads AnnData from `.h5ad` or `.zarr`, and writes it as Zarr."""

from daskload.formats.anndata.reader import FORMAT
from daskload.formats.anndata.writer import EXPORTS

__all__ = ["EXPORTS", "FORMAT"]
