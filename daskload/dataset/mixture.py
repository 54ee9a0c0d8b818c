"""Several datasets of one shape, to be loaded as one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from daskload.dataset.dataset import Dataset
from daskload.dataset.fields import FieldInfo, described
from daskload.dataset.opening import view_of
from daskload.dataset.view import View
from daskload.segments.builtin import FEATURES, RESERVED_NAMES, label_type, matrix_names
from daskload.segments.interface import Segment
from daskload.segments.lineage import Lineage
from daskload.storage.location import Url
from daskload.support.arrays import Array
from daskload.table.categories import Union, united, warn_of_shared_files
from daskload.table.schema import CategoryType, FieldType, MatrixType, Schema


class Mixture:
    """What `mix` returns. Any loader takes it in place of a dataset."""

    def __init__(self, views: list[View], shares: Array | None) -> None:
        self._views, self._shares = views, shares
        schemas = [view.segment.schema for view in views]
        matrices = [list(map(schema.matrix, matrix_names(schema))) for schema in schemas]
        shapes = [[(type.n_columns, type.dtype) for type in types] for types in matrices]
        for view, shape in zip(views, shapes, strict=True):
            if shape != shapes[0]:
                raise ValueError(
                    f"Mixed datasets need the same widths and dtype, but {views[0].segment.name} "
                    f"has {shapes[0]} and {view.segment.name} has {shape}. Convert them with the "
                    "same n_features, n_labels and dtype."
                )
        names = matrix_names(schemas[0])
        for name in names if len(views) > 1 else ():
            _require_same_columns(views, name)
        shared = [name for name in schemas[0].names if all(name in schema for schema in schemas)]
        self._schema = Schema.of((name, _common_type(views, name)) for name in shared)

    def __len__(self) -> int:
        return sum(view.n_rows for view in self._views)

    @property
    def n_features(self) -> int:
        return self._schema.matrix(FEATURES).n_columns

    @property
    def n_labels(self) -> int | None:
        return labels.n_columns if (labels := label_type(self._schema)) else None

    @property
    def fields(self) -> Mapping[str, FieldInfo]:
        """Those that every dataset has. Categories are the first one's, and then each new one."""
        return described(self._schema, self._categories)

    def _categories(self, field: str) -> pa.Array:
        return united([view.segment.categories(field) for view in self._views])

    def _recodings(self, field: str) -> list[Array]:
        """For each dataset, the mixture's code for each of its codes, and last for -1."""
        segments = {view.segment.id: view.segment for view in self._views}.values()
        if any(segment.schema[field] == CategoryType(names_files=True) for segment in segments):
            warn_of_shared_files(field, [segment.categories(field) for segment in segments])
        return Union.of([view.segment.categories(field) for view in self._views]).codes


def mix(datasets: Sequence[Dataset | Url], weights: ArrayLike | None = None) -> Mixture:
    """Load several datasets of one shape together, each with its share. See also `concat`.

    `batch.dataset_ids` says which dataset each of `batch.row_ids` belongs to.

    Args:
        datasets: Datasets, views or URLs.
        weights: Each dataset's share of an epoch. Without them, every row comes exactly once.

    Example:
        >>> mixture = daskload.mix([dataset, dataset.select([1])], [0.5, 0.5])
        >>> [batch] = Loader(mixture, 8, epoch_rows=8)
        >>> batch.dataset_ids.bincount().tolist()
        [4, 4]
    """
    if isinstance(datasets, str | Dataset) or not datasets:
        raise ValueError("mix takes a list of one or more datasets.")
    shares = None if weights is None else checked_weights(weights, len(datasets), "dataset")
    shares = None if shares is None else near_one(shares, shares.max())
    return Mixture([view_of(dataset) for dataset in datasets], shares)


def checked_weights(numbers: ArrayLike, length: int, of_each: str) -> Array:
    """Not copied, if they are an array of numbers."""
    weights = np.asarray(numbers)
    weights = weights if weights.dtype.kind in "biuf" else weights.astype(np.float64)
    if weights.shape != (length,):
        raise ValueError(
            f"weights needs one number for each {of_each}: {length:,}, not shape {weights.shape}."
        )
    if not (length and weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise ValueError("weights must be finite and not negative, and some must be above 0.")
    return weights


def near_one(weights: Array, greatest: float) -> Array:
    """As float64 whose sums cannot overflow. Scaling by a power of two changes no ratio's bits."""
    return np.asarray(np.ldexp(weights.astype(np.float64), -math.frexp(greatest)[1]))


def _common_type(views: list[View], field: str) -> FieldType:
    types = [view.segment.schema[field] for view in views]
    matrices = [type for type in types if isinstance(type, MatrixType)]
    has_values = any(type.has_values for type in matrices)
    checksums = {type.names_checksum for type in matrices} - {None}
    for number, type in enumerate(types):
        if isinstance(type, MatrixType):  # names count only where two differ
            checksum = (
                type.names_checksum if len(checksums) > 1 and field not in RESERVED_NAMES else None
            )
            types[number] = replace(type, has_values=has_values, names_checksum=checksum)
        elif isinstance(type, CategoryType):
            types[number] = CategoryType()
    for view, type in zip(views, types, strict=True):
        if type != types[0]:
            raise ValueError(
                f"The field {field!r} is a {types[0]} in {views[0].segment.name} but a {type} in "
                f"{view.segment.name}. Convert both alike, or replace it in one "
                "with daskload.add_fields."
            )
    return types[0]


def _require_same_columns(views: list[View], field: str) -> None:
    """Compares each dataset with the first of every kind of lineage, which is as good as with all.

    The very first would not do, as one without names agrees with two whose names differ.
    """
    segments = {view.segment.id: view.segment for view in views}.values()
    lineages = [(segment, segment.lineage(field)) for segment in segments]
    firsts: dict[tuple[bool, ...], tuple[Segment, Lineage]] = {}
    for segment, each in lineages:
        kind = bool(each.names), each.numbers is None, each.is_mixed, each.hashing is None
        firsts.setdefault(kind, (segment, each))
    for other, theirs in lineages:
        for one, ours in firsts.values():
            if subject := ours.difference(theirs, field.removesuffix("s")):
                raise ValueError(
                    f"{one.name} and {other.name} differ in their {subject}, so their "
                    "columns mean different things. Give both the same columns, as by applying "
                    "one's fitted steps to the other."
                )
