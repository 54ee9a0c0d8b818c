"""Turn sparse matrices too large for memory into training batches.

`convert` writes a dataset, `open_dataset` opens one, and `daskload.torch` or `batches` streams it.
"""

from daskload import steps
from daskload.core.errors import CorruptDatasetError, DaskloadError, DatasetError, InputError
from daskload.core.version import __version__ as __version__
from daskload.dataset.dataset import Dataset
from daskload.dataset.encoder import Encoder
from daskload.dataset.fields import FieldInfo
from daskload.dataset.mixture import Mixture, mix
from daskload.dataset.opening import concat, open_dataset
from daskload.dataset.scipy_batch import ScipyBatch
from daskload.dataset.weights import balanced_weights
from daskload.jobs.api import (
    add_fields,
    convert,
    export,
    open_parquet,
    save,
    stats,
    to_dask,
    transform,
)
from daskload.jobs.results.writer import ResultWriter
from daskload.loading.scipy_loader import batches
from daskload.loading.stats import LoaderStats
from daskload.steps.statistics import Stats
from daskload.storage.errors import StorageError

__all__ = [
    "CorruptDatasetError",
    "DaskloadError",
    "Dataset",
    "DatasetError",
    "Encoder",
    "FieldInfo",
    "InputError",
    "LoaderStats",
    "Mixture",
    "ResultWriter",
    "ScipyBatch",
    "Stats",
    "StorageError",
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
