"""Opening an `.h5ad` file or a Zarr store. They have one layout, and are indexed alike."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from daskload.sources.text.files import SourceFile, reading_source
from daskload.support.errors import DaskloadError, InputError

ROOT_FILES = ("zarr.json", ".zgroup")  # of Zarr 3 and 2


@contextmanager
def opened(file: SourceFile) -> Iterator[Any]:
    location = file.location
    library = _library("zarr" if location.name in ROOT_FILES else "h5py")
    try:
        if library.__name__ == "zarr":
            from daskload.sources.formats.anndata.zarr_store import open_group

            with reading_source(), open_group(location.parent) as root:
                yield root
        else:
            with file.open() as stream, library.File(stream) as root:
                yield root
    except DaskloadError:
        raise
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{file} cannot be read as AnnData: {location.scrubbed(error)}. Check the names given, "
            "and that the file is whole and from anndata 0.8 or later."
        ) from None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DaskloadError(
            f"Reading this needs {name}. Run `pip install {name}`, on workers too."
        ) from None
