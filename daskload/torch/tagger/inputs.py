"""Opens what a tagger is given: a dataset, or a source that it converts for the time being."""

from __future__ import annotations

import glob
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import daskload
from daskload.storage.location import Location
from daskload.storage.manifest import NoDatasetError

Options = Mapping[str, Any] | None

_URL = re.compile(r"[\w+:.-]+://")


def training_data(given: Any, options: Options) -> daskload.Dataset:
    dataset = _dataset_at(given, options)
    if dataset is None:
        what = Location.parse(given) if isinstance(given, str | os.PathLike) else "What was given"
        raise daskload.InputError(
            f"{what} is not a dataset, and a model is trained on one. Convert your data first, as "
            "in: daskload convert train.tsv data/train --columns words=title --label-columns tag"
        )
    return dataset


def is_stored(given: Any) -> bool:
    """Tells a dataset or files from records in memory."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    return isinstance(first, daskload.Dataset | str | os.PathLike)


def is_text(given: Any) -> bool:
    """Tells whether it is a document, or a list of them, and not the name of a file."""
    if isinstance(given, str):
        path = os.path.expanduser(given)
        is_glob = glob.has_magic(path) and next(glob.iglob(path, recursive=True), None)
        return not (_URL.match(given) or is_glob or os.path.exists(path))
    # Taken as addresses, a request's list would choose what a server opens.
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], str)


@contextmanager
def as_dataset(
    given: Any,
    like: daskload.Encoder,
    progress: bool | None,
    keywords: dict[str, Any],
    keep: Sequence[str] = (),
) -> Iterator[daskload.Dataset]:
    """Gives a dataset as it is, and converts anything else into a temporary folder."""
    dataset = _dataset_at(given, keywords.get("storage_options"))
    if dataset is None:
        keywords |= {"like": like, "shuffle": False, "groups": False, "progress": progress}
        if keep:
            keywords["fields"] = {name: {"text": name} for name in keep}
        with tempfile.TemporaryDirectory(prefix="daskload-") as folder:
            yield daskload.convert(given, f"{folder}/rows", **keywords)
    elif unused := keywords.keys() - {"storage_options"}:
        raise ValueError(f"{min(unused)}= is for a source, and {dataset.url} is a dataset.")
    else:
        yield dataset


def _dataset_at(given: Any, options: Options) -> daskload.Dataset | None:
    if not is_stored(given):
        return None
    if isinstance(given, daskload.Dataset):
        return given
    try:
        return daskload.open_dataset(given, storage_options=options)
    except NoDatasetError:
        return None
