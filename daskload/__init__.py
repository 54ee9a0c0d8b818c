"""Turn sparse matrices too large for memory into training batches.

`convert` writes a dataset, `open_dataset` opens one, and `daskload.torch` or `batches` streams it.
"""

from daskload.core.errors import DaskloadError, DatasetError, InputError
from daskload.dataset.dataset import Dataset, open_dataset
from daskload.jobs import convert
from daskload.stream.scipy_batches import batches

__version__ = "0.1.0"

__all__ = [
    "DaskloadError",
    "Dataset",
    "DatasetError",
    "InputError",
    "batches",
    "convert",
    "open_dataset",
]
