"""The keywords of `convert`, as they were given. Its docstring explains them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from daskload.sources.fields.spec import Fields
from daskload.sources.interface import Columns
from daskload.storage.location import Url


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvertOptions:
    labels: Any
    format: str | None
    label_format: str | None
    transpose: bool
    transpose_labels: bool
    n_features: int | None
    n_labels: int | None
    dtype: DTypeLike
    feature_base: int | None
    label_base: int | None
    columns: Columns | None
    label_columns: Columns | None
    feature_names: Any
    label_names: Any
    align: Any
    fields: Fields | None
    file_field: str | None
    header: bool | None
    compression: str | None
    check_counts: bool
    shuffle: bool
    seed: int
    scratch: Url | None
    range_bytes: int | None
    part_bytes: int | None
    row_group_bytes: int | None
    storage_options: Mapping[str, Any] | None
    source_options: Mapping[str, Any] | None
