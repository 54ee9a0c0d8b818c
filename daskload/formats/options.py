"""Holds the keywords that say how to read a source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from daskload.formats.tables.column_choice import Columns
from daskload.formats.tables.spelling import Spelling

_LABEL_KEYWORDS = {
    "format": "label_format",
    "n_features": "n_labels",
    "feature_base": "label_base",
    "transpose": "transpose_labels",
    "columns": "label_columns",
}


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The keywords of `convert` that say how to read a source; None leaves it to the format."""

    dtype: str = "float32"
    n_features: int | None = None
    n_labels: int | None = None
    feature_base: int | None = None
    label_base: int | None = None
    transpose: bool = False
    check_counts: bool = True
    columns: Columns | None = None
    label_columns: Columns | None = None
    feature_ids: str | bool | None = None  # a column of AnnData's `var`, or False for no ids
    # For renamed columns: the name that each had in the dataset that this one is to be like.
    aliases: Mapping[str, str] | None = None
    label_aliases: Mapping[str, str] | None = None
    spellings: Mapping[str, Spelling] | None = None  # for a typed table that is to be like CSV
    header: bool | list[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    align: bool = False  # the job will align the features, so files may differ in them
    skips_labels: bool = False  # because they are given apart
    # Set when the source is the `labels` argument. Its one matrix is still called FEATURES.
    is_labels: bool = False
    field: str | None = None  # likewise, when the matrix is this extra field
    expected_rows: tuple[int, ...] | None = None  # of each labels file, where that is known

    def for_labels(self) -> ReadOptions:
        """Returns the options that read the labels as a matrix of their own."""
        return ReadOptions(
            n_features=self.n_labels,
            feature_base=self.label_base,
            check_counts=self.check_counts,
            columns=self.label_columns,
            header=self.header,
            delimiter=self.delimiter,
            decimal=self.decimal,
            is_labels=True,
        )

    def keyword(self, name: str) -> str:
        """Returns the keyword under which the user gave an option, for messages."""
        if self.field is not None:
            key = "n_columns" if name == "n_features" else name
            return f"fields[{self.field!r}][{key!r}]"
        return _LABEL_KEYWORDS.get(name, name) if self.is_labels else name
