"""AnnData, as `.h5ad` or `.zarr`."""

from daskload.sources.formats.anndata.reader import FORMAT

__all__ = ["FORMAT"]
