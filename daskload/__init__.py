"""Turn sparse matrices too large for memory into training batches.

`convert` writes a dataset, `open_dataset` opens one, and `daskload.torch` or `batches` streams it.
"""

from daskload import steps
from daskload.api import add_fields, convert, export, open_parquet, save, stats, to_dask, transform
from daskload.dataset.dataset import Dataset
from daskload.dataset.encoder import Encoder
from daskload.dataset.mixture import mix
from daskload.dataset.opening import concat, open_dataset
from daskload.dataset.weights import balanced_weights
from daskload.results.writer import ResultWriter
from daskload.scipy_batches import batches
from daskload.step_kinds.statistics import Stats
from daskload.support.errors import CorruptDatasetError, DaskloadError, DatasetError, InputError

__version__ = "0.3.0"

__all__ = [
    "CorruptDatasetError",
    "DaskloadError",
    "Dataset",
    "DatasetError",
    "Encoder",
    "InputError",
    "ResultWriter",
    "Stats",
    "add_fields",
    "balanced_weights",
    "batches",
    "concat",
    "convert",
    "export",
    "mix",
    "open_dataset",
    "open_parquet",
    "save",
    "stats",
    "steps",
    "to_dask",
    "transform",
]
