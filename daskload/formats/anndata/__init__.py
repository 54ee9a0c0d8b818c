"""AnnData, as `.h5ad` or `.zarr`."""

from daskload.formats.anndata.reader import FORMAT
from daskload.formats.anndata.writer import EXPORTS

__all__ = ["EXPORTS", "FORMAT"]
