"""Opens what a tagger is given: a dataset, or a source that it converts for the time being."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import daskload
from daskload.storage.location import Url
from daskload.storage.manifest import NoDatasetError

Options = Mapping[str, Any] | None


def opened(dataset: daskload.Dataset | Url, options: Options) -> daskload.Dataset:
    if isinstance(dataset, daskload.Dataset):
        return dataset
    return daskload.open_dataset(dataset, storage_options=options)


def is_stored(given: Any) -> bool:
    """Tells a dataset or files from records in memory."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    return isinstance(first, daskload.Dataset | str | os.PathLike)


@contextmanager
def as_dataset(
    given: Any, like: daskload.Encoder, progress: bool | None, keywords: dict[str, Any]
) -> Iterator[daskload.Dataset]:
    """Gives a dataset as it is, and converts anything else into a temporary folder."""
    dataset = _dataset_at(given, keywords.get("storage_options"))
    if dataset is None:
        keywords |= {"like": like, "shuffle": False, "groups": False, "progress": progress}
        with tempfile.TemporaryDirectory(prefix="daskload-") as folder:
            yield daskload.convert(given, f"{folder}/rows", **keywords)
    elif unused := keywords.keys() - {"storage_options"}:
        raise ValueError(f"{min(unused)}= is for a source, and {dataset.url} is a dataset.")
    else:
        yield dataset


def _dataset_at(given: Any, options: Options) -> daskload.Dataset | None:
    try:
        return opened(given, options) if is_stored(given) else None
    except NoDatasetError:
        return None
