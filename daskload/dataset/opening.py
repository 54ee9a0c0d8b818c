"""From addresses to datasets, and from several datasets to one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from daskload.core.categories import given_categories
from daskload.core.row_set import RowSet
from daskload.core.threads import in_parallel
from daskload.dataset.common_schema import concatenated
from daskload.dataset.concatenation import PARALLEL_MEMBERS
from daskload.dataset.dataset import Dataset
from daskload.dataset.view import View
from daskload.storage import patterns
from daskload.storage.errors import StorageError
from daskload.storage.location import Location, Url, is_hidden
from daskload.storage.manifest import NoDatasetError, as_dataset_error
from daskload.storage.stored_segment import StoredSegment

Options = Mapping[str, Any] | None


def open_dataset(url: Url | Sequence[Url], *, storage_options: Options = None) -> Dataset:
    """Open a stored dataset, or several as one. No row is read.

    Args:
        url: The folder, as a path or any fsspec URL. A list or a glob gives what `concat` would,
            with a glob's matches in natural order: `day-2` before `day-10`. A dataset that is
            named or matched twice is taken once.
        storage_options: Passed to fsspec: credentials, endpoints and the like.

    Example:
        >>> len(daskload.open_dataset("pets"))
        4
    """
    if isinstance(url, str | os.PathLike):
        return _open(url, storage_options)
    return _joined(_opened(url, storage_options, "open_dataset"), {})


def concat(
    datasets: Sequence[Dataset | Url], *, categories: Mapping[str, Sequence[Any]] | None = None
) -> Dataset:
    """Several datasets or views as one `Dataset`. Nothing is copied.

    Each member's row ids continue from where the last member's ended. The result has the fields
    that every member has. A category field has the first member's categories, then each new one.

    Args:
        datasets: Datasets, views or URLs, on any storage. A dataset that several URLs name is
            taken once.
        categories: For some category fields, the categories in the order of their codes, as a
            trained model knows them. Any other value gets -1.

    Raises:
        DatasetError: The members' columns, steps or fields do not mean the same.

    Example:
        >>> daskload.concat([dataset, dataset.select([0])]).row_ids.tolist()
        [0, 1, 2, 3, 4]
    """
    if not isinstance(categories, Mapping | None):
        raise TypeError("categories is a dict from a field's name to a list of its categories.")
    fixed = {name: given_categories(name, each) for name, each in (categories or {}).items()}
    return _joined(_opened(datasets, None, "concat"), fixed)


def view_of(dataset: Dataset | Url) -> View:
    """What the layers above work on."""
    if not isinstance(dataset, Dataset | str | os.PathLike):
        raise TypeError(
            f"This takes one dataset or its address, not a {type(dataset).__name__}. "
            "daskload.concat makes one of several."
        )
    return (dataset if isinstance(dataset, Dataset) else open_dataset(dataset))._view


def _opened(items: Any, options: Options, caller: str) -> list[Dataset]:
    """Open any addresses among the items. A folder that several of those name is taken once."""

    def opened(item: Any) -> Dataset:
        if isinstance(item, str | os.PathLike):
            return _open(item, options)
        return Dataset(view_of(item), item._steps)

    is_list = isinstance(items, Iterable) and not isinstance(items, str | Mapping | set | frozenset)
    if not is_list or not (items := list(items)):
        raise ValueError(f"{caller} takes a list of one or more datasets.")
    datasets: list[Dataset] = []
    places: set[str] = set()
    for item, dataset in zip(items, in_parallel(opened, items, PARALLEL_MEMBERS), strict=True):
        if isinstance(item, Dataset):
            datasets.append(dataset)
            continue
        segment = dataset._segment
        new = [member for _, member in segment.members if member.folders[0].place not in places]
        places.update(folder.place for folder in segment.folders)
        if len(new) == len(segment.members):
            datasets.append(dataset)
        elif new:
            datasets.append(Dataset(View(concatenated(new, {}, segment.name, segment.patterns))))
    return datasets


def _open(url: Url, options: Options) -> Dataset:
    try:
        folder = Location.parse(url, options)
        try:
            return _stored(folder)
        except NoDatasetError:
            if folder.is_web and "*" in folder.path:
                raise NoDatasetError(
                    f"{folder} is a glob, and a web server cannot be searched. Give a list."
                ) from None
            if not patterns.is_pattern(folder):
                raise
        # As in a shell, a glob does not match what is hidden unless it says so.
        found = [
            m for m in patterns.matches(folder) if is_hidden(folder.name) or not is_hidden(m.name)
        ]
    except StorageError as error:
        raise error if isinstance(error, NoDatasetError) else as_dataset_error(error) from None
    if not found:
        raise NoDatasetError(f"No dataset matches {folder}. Check the pattern.")
    members = in_parallel(_stored, _each_once(found), PARALLEL_MEMBERS)
    return _joined(list(members), {}, folder)


def _each_once(found: list[Location]) -> list[Location]:
    """In natural order. A link such as `latest` gives way to its target, whose place is steady."""
    by_place: dict[str, Location] = {}
    for folder in sorted(patterns.natural_order(found), key=_is_link):
        by_place.setdefault(folder.place, folder)
    return patterns.natural_order(by_place.values())


def _is_link(folder: Location) -> bool:
    return folder.is_local and os.path.islink(folder.path)


def _stored(folder: Location) -> Dataset:
    return Dataset(View(StoredSegment.open(folder)))


def _joined(
    datasets: list[Dataset], categories: Mapping[str, Any], pattern: Location | None = None
) -> Dataset:
    views = [dataset._view for dataset in datasets]
    name, globs = (None, []) if pattern is None else (str(pattern), [pattern])
    segment = concatenated([view.segment for view in views], categories, name, globs)
    is_whole = all(view.is_whole for view in views)
    rows = None if is_whole else RowSet.joined([view.row_set for view in views])
    return Dataset(View(segment, rows), datasets[0]._steps)
