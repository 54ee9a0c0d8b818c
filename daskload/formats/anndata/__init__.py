"""Reads and writes AnnData, as `.h5ad` or as Zarr."""

from daskload.formats.anndata import h5ad_writer, zarr_writer
from daskload.formats.anndata.reader import FORMAT

__all__ = ["EXPORTS", "FORMAT"]

EXPORTS = [*zarr_writer.EXPORTS, *h5ad_writer.EXPORTS]
