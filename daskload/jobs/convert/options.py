"""The keywords of `convert`, as they were given. Its docstring explains them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from daskload.formats.tables.column_choice import Columns
from daskload.formats.tables.field_specs import Fields
from daskload.storage.location import Url


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Those that say what to read. `open_parquet` has some of them."""

    labels: Any = None
    format: str | None = None
    label_format: str | None = None
    transpose: bool | None = None
    transpose_labels: bool | None = None
    n_features: int | None
    n_labels: int | None
    dtype: DTypeLike | None
    feature_base: int | None
    label_base: int | None
    columns: Columns | None
    label_columns: Columns | None
    feature_names: Any
    label_names: Any
    align: Any = None
    fields: Fields | None
    file_field: str | None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    compression: str | None = "infer"
    check_counts: bool = True
    source_options: Mapping[str, Any] | None
    like: Any
    # Only a recipe gives these.
    aliases: Mapping[str, str] | None = None
    label_aliases: Mapping[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(SourceOptions):
    shuffle: bool
    seed: int
    scratch: Url | None
    range_bytes: int | None
    part_bytes: int | None
    row_group_bytes: int | None
    storage_options: Mapping[str, Any] | None
