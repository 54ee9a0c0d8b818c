"""Defines `Dataset`, through which users inspect, read, filter and split their rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from daskload.core import feature_table
from daskload.core.arguments import refuse_sorted_series, whole_number
from daskload.core.arrays import Array, readable_bytes
from daskload.core.builtin_fields import (
    FEATURES,
    LABELS,
    ROW_ID,
    ROW_NAME,
    extra_names,
    features_of,
    label_type,
    labels_of,
    matrix_names,
)
from daskload.core.display import card, progress_bar
from daskload.core.gather import Block, Selection
from daskload.core.meaning import Meaning, for_every_column, padded
from daskload.core.row_set import RowSet
from daskload.core.rows import Rows
from daskload.dataset.fields import FieldInfo, HasWidths, as_table, chosen, described, narrowed
from daskload.dataset.filters import rows_where
from daskload.dataset.like import HasMeaning, meaning_of, meaning_of_segment
from daskload.dataset.random_access import RandomAccess, read_rows
from daskload.dataset.recoding import Recoded
from daskload.dataset.splits import Splitter
from daskload.dataset.view import View
from daskload.steps.base import Step
from daskload.steps.serialization import from_json
from daskload.storage.location import Url

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Dataset(HasWidths, HasMeaning):
    """A stored dataset, a Parquet table, a concatenation of those, or a view of some of its rows.

    You get one from `convert`, `open_dataset`, `open_parquet` or `concat`, and `len()` gives its
    number of rows. A row is always known by its row id, which is its place in the source, from 0.
    Rows that are sorted by id are in source order.
    """

    def __init__(self, view: View, steps: list[Step] | None = None) -> None:
        self._steps = steps  # as just applied, so with any functions among them
        self._view = view
        self._segment = view.segment
        self._n_source_rows = view.segment.n_source_rows
        self._schema = view.segment.schema

    def __len__(self) -> int:
        return self._view.n_rows

    def __repr__(self) -> str:
        of = "" if self._view.is_whole else f" of {self._segment.n_rows:,}"
        labels = "no" if self.n_labels is None else f"{self.n_labels:,}"
        names = extra_names(self._schema)
        fields = f", fields {names}" if names else ""
        return (
            f"<Dataset {self.url}: {len(self):,}{of} rows, {self.n_features:,} features, "
            f"{labels} labels{fields}>"
        )

    def _repr_html_(self) -> str:
        return _as_html(self._view, self.fields, self.steps)

    @property
    def url(self) -> str:
        """The folder, without credentials. A concatenation gives its glob, or a description."""
        return self._segment.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the features' values."""
        return np.dtype(self._schema.matrix(FEATURES).dtype)

    @property
    def row_ids(self) -> Array:
        """The ids of the rows, ascending. This is also the order of `to_scipy` and `row_names`."""
        return np.flatnonzero(self._view.row_set.mask())

    @property
    def feature_names(self) -> list[str] | None:
        """A name for each feature, or None if they have no names."""
        return self._column_texts("feature_names", self.n_features)

    @property
    def feature_ids(self) -> list[str] | None:
        """An id for each feature, or None. 10x data has gene ids here, and symbols as the names."""
        return self._column_texts("feature_ids", self.n_features)

    @property
    def feature_table(self) -> pa.Table | None:
        """Each feature's `name` and `id`, with AnnData's `var` or 10x's `feature_type`.

        None if nothing is known of them. Of several sources, only columns that agree are kept.
        """
        axis = self._segment.axis(FEATURES)
        texts = {"name": axis.names, "id": axis.ids}
        columns = {
            name: narrowed(padded(each, self.n_features).strings)
            for name, each in texts.items()
            if each
        }
        table = self._segment.feature_table()
        if table is not None:
            table = feature_table.at(table, np.arange(self.n_features))
            names = [f"source_{name}" if name in columns else name for name in table.column_names]
            columns |= zip(names, table.columns, strict=True)
        return pa.table(columns) if columns else None

    @property
    def label_names(self) -> list[str] | None:
        """A name for each label, or None if they have no names."""
        return self._column_texts("label_names", self.n_labels or 0)

    @property
    def steps(self) -> list[Step]:
        """The fitted steps of the `transform` that made this dataset, to apply to other data."""
        return list(self._steps or from_json(self._segment.side_file("steps") or ()))

    @property
    def source_features(self) -> Array | None:
        """Each feature's column in the original source.

        None once steps have mixed them, and for 2^31 columns or more, which are too many to list.
        """
        return self._source_columns(FEATURES)

    @property
    def source_labels(self) -> Array | None:
        """Each label's number in the original source; None without labels."""
        return None if self.n_labels is None else self._source_columns(LABELS)

    @property
    def row_names(self) -> list[str] | None:
        """The rows' names in source order, or None. Each use reads them anew."""
        if ROW_NAME not in self._schema:
            return None
        return list(self.table([ROW_NAME])[ROW_NAME].to_pylist())

    @cached_property
    def fields(self) -> Mapping[str, FieldInfo]:
        """The fields that each row has besides its features and labels, as a mapping by name.

        Each has a `kind`: "number", "category", "text", "vector" or "matrix". It also has a
        `dtype`, a `width` if it is a vector or a matrix, and `categories` if it is a category or
        has a vocabulary.
        """
        return described(self._schema, self._segment.categories)

    def table(self, names: str | Iterable[str] | None = None) -> pa.Table:
        """`row_id` and some fields, in memory and in source order. No other field is read.

        Args:
            names: Fields, and perhaps "row_name". By default, all fields but matrices. A matrix
                gives two list columns, `<name>_indices` and `<name>_values`.

        Example:
            >>> dataset.table().to_pydict()
            {'row_id': [0, 1, 2, 3], 'site': ['x', 'x', 'y', 'y']}
        """
        if names is not None:
            names = [n for n in ([names] if isinstance(names, str) else names) if n != ROW_ID]
        fields = chosen(self._schema, names, but="matrix", owner=self.url)
        blocks = list(self._view.scan(fields, lambda rows: rows))
        places = np.empty(len(self), np.int64)  # of each row among the blocks, in source order
        first = 0
        for block in blocks:
            places[self._view.row_set.ranks(block.ids)] = np.arange(first, first + len(block))
            first += len(block)
        blocks = blocks or [Rows.empty(self._schema.only(fields))]
        rows = Selection.numbering([Block(block) for block in blocks])(places)
        return as_table(rows.take(), self._segment.categories)

    def to_scipy(self) -> tuple[csr_array[Any], csr_array[Any] | None]:
        """Read all the features and labels into memory, as two CSR arrays in source order.

        The second is None if the dataset has no labels.

        Example:
            >>> X, Y = dataset.to_scipy()
            >>> X.toarray().tolist()
            [[1.0, 0.0], [0.0, 3.0], [2.0, 2.0], [0.0, 4.0]]
        """
        return self.take(self.row_ids)

    def take(self, row_ids: ArrayLike) -> tuple[csr_array[Any], csr_array[Any] | None]:
        """Read the features and labels of some rows, as `to_scipy` gives them.

        Args:
            row_ids: The ids of the rows, in the order wanted. They may repeat.

        Example:
            >>> dataset.take([3, 0])[0].toarray().tolist()
            [[0.0, 4.0], [1.0, 0.0]]
        """
        wanted = self._checked_ids(row_ids)
        if len(wanted) <= self._segment.n_rows // 16:
            rows = self._random_access.rows(wanted).take()
        else:  # which would leave most of the dataset mapped
            rows = read_rows(self._view, wanted, matrix_names(self._schema)).take()
        labels = labels_of(rows)
        return features_of(rows).to_scipy(), labels.to_scipy() if labels else None

    def select(self, rows: ArrayLike) -> Dataset:
        """A view of some rows. It copies nothing, and is a set: order and repeats do not count.

        Args:
            rows: Row ids, or a boolean mask over this dataset's rows in source order. On a view,
                a mask over all the source's rows will also do.

        Example:
            >>> dataset.select([3, 0, 3]).row_ids.tolist()
            [0, 3]
        """
        asked = np.asarray(rows)
        if asked.dtype == bool:
            refuse_sorted_series("the mask", rows, lambda: self.row_names)
            asked = self._masked_ids(asked)
        elif asked.shape == (len(self),) and len(self) > 2 and np.isin(asked, (0, 1)).all():
            raise ValueError("That looks like a mask of 0 and 1. Pass mask.astype(bool).")
        return self._with_rows(RowSet.of_rows(self._checked_ids(asked), self._n_source_rows))

    def where(self, condition: Any) -> Dataset:
        """A view of the rows whose fields meet a condition. Only those fields are read.

        Comparisons give what pandas gives: an ordered category goes by its order, and categories
        that are numbers by their size. A row for which the condition is null is left out.

        Args:
            condition: A `pyarrow.compute` expression, such as `pc.field("age") > 30`; or a list
                like pandas' `filters=`, such as `[("age", ">", 30), ("site", "in", ["a", "b"])]`.

        Example:
            >>> dataset.where([("site", "==", "y")]).row_ids.tolist()
            [2, 3]
        """
        return self._with_rows(rows_where(self._view, condition))

    def like(self, other: HasMeaning | Url) -> Dataset:
        """A view with another dataset's columns, label ids and category codes. It copies nothing.

        Columns are matched by id or name. A feature that the other lacks is dropped, and one that
        this lacks is 0. An unseen category is -1. An unseen label is left out, and the metrics
        count it as missed. Row ids stay, and so do the fields that the other lacks.

        Args:
            other: A `Dataset`, a view of one, an `Encoder`, or the address of either.

        Raises:
            DatasetError: The two differ in what no recoding changes, such as a hash or their steps.

        Example:
            >>> swapped = daskload.convert("pets.parquet", "ba", columns=["b", "a"])
            >>> swapped.like(dataset).to_scipy()[0].toarray().tolist()
            [[1.0, 0.0], [0.0, 3.0], [2.0, 2.0], [0.0, 4.0]]
        """
        segment = Recoded(self._segment, meaning_of(other))
        segment.log()
        return Dataset(View(segment, self._view.row_set), self._steps)

    def split(
        self,
        shares: Sequence[float],
        *,
        seed: int = 0,
        stratify: bool | str | Sequence[str] = False,
        groups: str | Sequence[str] | Literal[False] | None = None,
        stable: bool = False,
        contiguous: bool = False,
    ) -> list[Dataset]:
        """Divide the rows at random into views, one for each share. These are the split's pieces.

        Their sizes are exact, unless there are `groups`. Which piece a row falls in does not depend
        on how the dataset was shuffled, unless the split is `contiguous`. Without `groups`, each
        member of a concatenation is split by itself, so adding a member moves no other row.

        A row that a concatenation has twice falls in one piece.

        Args:
            shares: Fractions that sum to 1, or numbers of rows that sum to `len(self)`.
            seed: Chooses the split. The same seed always gives the same pieces.
            stratify: True or "labels" gives each piece its share of every label, and at least one
                row of each where that can be done. A field's name does so for its values, and
                a list of fields for their combinations. With `groups`, whole groups are dealt so:
                `groups="donor", stratify="study"` holds out donors within each study.
            groups: The name of a field, such as the user or the donor. All the rows with one value
                of it fall in the same piece. By default it is the field of any groups by which the
                dataset is stored, and False splits single rows even then. With a list of fields,
                such as `["study", "donor"]`, a group is the rows that agree in all of them.
            stable: With `groups`, choose a value's piece from that value, the seed and the
                fractions alone, so that new data moves no group. The sizes are then less exact.
            contiguous: Make each piece a run of stored rows, so that loading it reads only its own
                part of the dataset.

        Example:
            >>> train, valid = dataset.split([0.75, 0.25])
            >>> len(train), len(valid)
            (3, 1)
        """
        splitter = Splitter.of(
            self._view, seed, stratify, groups, stable=stable, contiguous=contiguous
        )
        return list(map(self._with_rows, splitter.pieces(shares)))

    def folds(
        self,
        k: int,
        *,
        seed: int = 0,
        groups: str | Sequence[str] | Literal[False] | None = None,
        stratify: bool | str | Sequence[str] = False,
    ) -> list[tuple[Dataset, Dataset]]:
        """Pairs of `(train, valid)` for cross-validation. Each row is in exactly one `valid`.

        The other keywords are as in `split`.

        Args:
            k: The number of pairs.

        Example:
            >>> sorted(valid.row_ids.tolist() for _, valid in dataset.folds(2, groups="site"))
            [[0, 1], [2, 3]]
        """
        k = whole_number("k", k, minimum=2)
        rows = self._view.row_set
        if k > len(self):
            raise ValueError(f"{k:,} folds of {len(self):,} rows would leave some empty. Lower k.")
        splitter = Splitter.of(self._view, seed, stratify, groups)
        pieces = splitter.pieces([1 / k] * k)
        return [(self._with_rows(rows.without(piece)), self._with_rows(piece)) for piece in pieces]

    def verify(self, *, progress: bool | None = None) -> None:
        """Read every stored byte, also when this is a view. Raises `DatasetError` on damage.

        Args:
            progress: Show a progress bar. By default it is shown on a terminal.
        """
        with progress_bar("verify", self._segment.n_rows, "row", progress=progress) as bar:
            for _, member in self._segment.members:
                member.verify(bar.update)

    def _meaning_to_match(self) -> Meaning:
        return meaning_of_segment(self._segment)

    def _with_rows(self, row_set: RowSet) -> Dataset:
        return Dataset(View(self._segment, row_set), self._steps)

    def _column_texts(self, subject: str, n_columns: int) -> list[str] | None:
        return for_every_column(self._segment.side_file(subject), n_columns)

    def _source_columns(self, field: str) -> Array | None:
        axis = self._segment.axis(field)
        if axis.is_mixed or axis.n_columns >= 2**31:
            return None
        return axis.source_numbers()

    @cached_property
    def _random_access(self) -> RandomAccess:
        return RandomAccess(self._view, matrix_names(self._schema))

    def _masked_ids(self, mask: Array) -> Array:
        if mask.shape == (len(self),):
            return np.asarray(self.row_ids[mask])
        if mask.shape == (self._n_source_rows,):
            return np.flatnonzero(mask & self._view.row_set.mask())
        raise ValueError(f"The mask has shape {mask.shape}, for {len(self):,} rows.")

    def _checked_ids(self, row_ids: ArrayLike) -> Array:
        asked = np.asarray(row_ids)
        if asked.ndim != 1 or (asked.size and asked.dtype.kind not in "iu"):
            raise TypeError(
                f"Rows are a list of integers, not {asked.dtype} of shape {asked.shape}."
            )
        rows = asked.astype(np.int64)
        is_held = self._view.contains(rows)
        if not is_held.all():
            holds = (
                f"0 to {len(self) - 1}"
                if len(self) == self._n_source_rows
                else "listed by its row_ids"
            )
            raise IndexError(
                f"Row {asked[is_held.argmin()]} is not in {self}, whose rows are {holds}."
            )
        return rows


def _as_html(view: View, fields: Mapping[str, FieldInfo], steps: Sequence[Step]) -> str:
    """Shows a dataset at a glance, for a notebook. No row is read."""
    segment = view.segment
    features = segment.schema.matrix(FEATURES)
    labels = label_type(segment.schema)
    facts = {
        "address": segment.name,
        "rows": f"{view.n_rows:,}" + ("" if view.is_whole else f" of {segment.n_rows:,}"),
        "features": f"{features.n_columns:,}, {features.dtype}",
        "labels": f"{labels.n_columns:,}" if labels else "none",
        "size": f"{readable_bytes(segment.n_file_bytes)} stored"
        + ("" if view.is_whole else ", for all its rows"),
    }
    sections = {
        "Fields": {name: str(field) for name, field in fields.items()},
        "Steps": {str(number): repr(step) for number, step in enumerate(steps, 1)},
        "Members": members_of(view),
    }
    return card("daskload.Dataset" + ("" if view.is_whole else " (a view)"), facts, sections)


def members_of(view: View) -> dict[str, str]:
    """Describes each member of a concatenation, by its number."""
    if not view.segment.children:
        return {}
    return {
        str(number): f"{member.segment.name}: {member.n_rows:,} rows"
        for number, (_, member) in enumerate(view.members)
    }
