"""Makes a `Dataset` from addresses, or from several others."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from daskload.core.alignment import AlignBy, Listed, alignment_of
from daskload.core.arguments import flag
from daskload.core.builtin_fields import FEATURES
from daskload.core.categories import given_categories
from daskload.core.errors import InputError
from daskload.core.meaning import padded
from daskload.core.row_set import RowSet
from daskload.core.threads import in_parallel
from daskload.dataset.common_schema import concatenated, with_every_field
from daskload.dataset.concatenation import PARALLEL_MEMBERS
from daskload.dataset.dataset import Dataset
from daskload.dataset.lookup import Options, open_view
from daskload.dataset.recoding import Aligned
from daskload.dataset.view import View
from daskload.formats.given_names import align_by
from daskload.storage.location import Url
from daskload.storage.segment import Segment

logger = logging.getLogger("daskload")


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
        return Dataset(open_view(url, storage_options))
    return _joined(_opened(url, storage_options, "open_dataset"), {})


def concat(
    datasets: Sequence[Dataset | Url],
    *,
    align: Literal["union", "intersection"] | Sequence[str] | os.PathLike[str] | None = None,
    keep_fields: bool = False,
    categories: Mapping[str, Sequence[Any]] | None = None,
) -> Dataset:
    """Several datasets or views as one `Dataset`. Nothing is copied.

    Each member's row ids continue from where the last member's ended. The result has the fields
    that every member has. A category field has the first member's categories, then each new one.
    So has a vocabulary that was found in the data: of words, of text labels or of a field.

    Columns without names take the greatest width, and numbers take a type that holds them all.

    Args:
        datasets: Datasets, views or URLs, on any storage. A dataset that several URLs name is
            taken once.
        align: Joins datasets whose features differ, as in `convert`: "union", "intersection", or
            the names or ids to keep. A feature that a member lacks is 0 in its rows.
        keep_fields: Also keep the fields that only some members have. They are null in the others'
            rows, so such integers and booleans become float64.
        categories: For some category fields, the categories in the order of their codes, as a
            trained model knows them. Any other value gets -1.

    Raises:
        DatasetError: The members' columns, steps or fields do not mean the same.
        InputError: Their features cannot be aligned, or some hold counts and others do not.

    Example:
        >>> daskload.concat([dataset, dataset.select([0])]).row_ids.tolist()
        [0, 1, 2, 3, 4]
    """
    if not isinstance(categories, Mapping | None):
        raise TypeError("categories is a dict from a field's name to a list of its categories.")
    fixed = {name: given_categories(name, each) for name, each in (categories or {}).items()}
    how = align_by(align, None)
    opened = _opened(datasets, None, "concat")
    joined = _joined(opened if how is None else _aligned(opened, how), fixed)
    if not flag("keep_fields", keep_fields):
        return joined
    segment = with_every_field(joined._segment, needs_labels=False)
    return Dataset(View(segment, joined._view.row_set), joined._steps)


def view_of(dataset: Dataset | Url) -> View:
    """Takes the view from a dataset, or opens an address. Loaders and jobs work on views."""
    if not isinstance(dataset, Dataset | str | os.PathLike):
        raise TypeError(
            f"This takes one dataset or its address, not a {type(dataset).__name__}. "
            "daskload.concat makes one of several."
        )
    return (dataset if isinstance(dataset, Dataset) else open_dataset(dataset))._view


def _opened(items: Any, options: Options, caller: str) -> list[Dataset]:
    """Opens any addresses among the items. A folder that several of those name is taken once."""

    def opened(item: Any) -> Dataset:
        if isinstance(item, str | os.PathLike):
            return Dataset(open_view(item, options))
        return Dataset(view_of(item), item._steps)

    is_list = isinstance(items, Iterable) and not isinstance(items, str | Mapping | set | frozenset)
    items = list(items) if is_list else []
    if not items:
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


def _aligned(datasets: list[Dataset], how: AlignBy) -> list[Dataset]:
    """Gives the datasets one list of features. The members of a concatenation are moved as one."""
    segments = [dataset._segment for dataset in datasets]
    listed = list(in_parallel(_listed_features, segments, PARALLEL_MEMBERS))
    features, places = alignment_of(listed, how, may_be_disjoint=False)
    logger.info("The datasets are aligned to %s features.", f"{features.n_columns:,}")
    return [
        Dataset(View(Aligned(each._segment, features, its), each._view.row_set), each._steps)
        for each, its in zip(datasets, places, strict=True)
    ]


def _listed_features(segment: Segment) -> Listed:
    axis = segment.axis(FEATURES)
    if not axis.names:
        raise InputError(
            f"{segment.name} does not name its features, so they cannot be aligned. Convert it "
            "with feature_names=."
        )
    return Listed(segment.name, replace(axis, names=padded(axis.names, axis.n_columns)))


def _joined(datasets: list[Dataset], categories: Mapping[str, Any]) -> Dataset:
    views = [dataset._view for dataset in datasets]
    segment = concatenated([view.segment for view in views], categories)
    is_whole = all(view.is_whole for view in views)
    rows = None if is_whole else RowSet.joined([view.row_set for view in views])
    return Dataset(View(segment, rows), datasets[0]._steps)
