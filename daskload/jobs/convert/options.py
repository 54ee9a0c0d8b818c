"""Checks the keywords of `convert`, and fills in those that `like=` implies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskload.core.arguments import field_or_false, flag, optional_whole_number, whole_number
from daskload.core.bijection import RowOrder
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import InputError
from daskload.formats.recipe import Recipe, is_table
from daskload.formats.source import Inherited, ReadOptions
from daskload.formats.tables.column_choice import Columns, names_in, plain
from daskload.formats.tables.field_specs import Fields, FieldSpec
from daskload.jobs.inputs import Input
from daskload.storage.location import Location, Url
from daskload.storage.writer import MAX_ROW_GROUP_BYTES, ROW_GROUP_BYTES

_DTYPES = ("float32", "float64", "int64")
_DELIMITERS = "\t ,;|:~^!@$%&*/=\x01"  # the last is Hive's
# A recipe's values of these hold only for sources in the recipe's own format.
_OF_ONE_FORMAT = ("transpose", "feature_base", "header", "delimiter", "decimal")


@dataclass(kw_only=True)
class ConvertOptions:
    """The keywords of `convert`, which explains them. `open_parquet` has some of them.

    Values are checked and made plain here. Those that name files are looked up by `Sources`.
    None means "not given", so that a recipe or the format can decide.
    """

    like: Any = None
    labels: Any = None
    format: str | None = None
    label_format: str | None = None
    transpose: bool | None = None
    transpose_labels: bool | None = None
    n_features: int | None = None
    n_labels: int | None = None
    dtype: DTypeLike | None = None
    feature_base: int | None = None
    label_base: int | None = None
    columns: Columns | None = None
    label_columns: Columns | None = None
    feature_names: Any = None
    feature_ids: Any = None
    label_names: Any = None
    align: Any = None
    fields: Fields | bool | None = None
    file_field: str | None = None
    rows: str | None = None
    order_by: Any = None  # the keyword `order`
    header: Any = None
    delimiter: str | None = None
    decimal: str | None = None
    compression: str | None = "infer"
    check_counts: bool = True
    groups: str | bool | None = None
    shuffle: bool = True
    seed: int = 0
    overwrite: bool = False
    scheduler: Any = None
    scratch: Url | None = None
    progress: bool | None = None
    range_bytes: int | None = None
    part_bytes: int | None = None
    row_group_bytes: int | None = None
    storage_options: Mapping[str, Any] | None = None
    source_options: Mapping[str, Any] | None = None
    # Only a recipe gives these.
    aliases: Mapping[str, str] | None = None
    label_aliases: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        self._check_flags()
        self.groups = field_or_false("groups", self.groups)
        if self.feature_ids is True:
            raise TypeError("feature_ids is a column of var, a list, or False for none; not True.")
        self._check_numbers()
        self._check_table_keywords()
        self._check_log_keywords()
        if self.dtype is not None:
            self.dtype = _dtype_name(self.dtype)

    @property
    def order(self) -> RowOrder:
        return RowOrder("feistel", self.seed) if self.shuffle else RowOrder("identity")

    @property
    def scratch_folder(self) -> Location | None:
        return None if self.scratch is None else Location.parse(self.scratch, self.storage_options)

    @property
    def stored_group_bytes(self) -> int:
        return min(self.row_group_bytes or ROW_GROUP_BYTES, MAX_ROW_GROUP_BYTES)

    def read_options(self) -> ReadOptions:
        """Pick out what a format needs to read the features."""
        return ReadOptions(
            dtype=str(self.dtype or "float32"),
            n_features=self.n_features,
            n_labels=self.n_labels,
            feature_base=self.feature_base,
            label_base=self.label_base,
            transpose=bool(self.transpose),
            check_counts=self.check_counts,
            columns=self.columns,
            label_columns=self.label_columns,
            feature_ids=self.feature_ids if isinstance(self.feature_ids, str | bool) else None,
            aliases=self.aliases,
            label_aliases=self.label_aliases,
            align=self.align is not None,
            header=self.header,
            delimiter=self.delimiter,
            decimal=self.decimal,
        )

    def _check_flags(self) -> None:
        self.overwrite = flag("overwrite", self.overwrite)
        self.shuffle = flag("shuffle", self.shuffle)
        self.check_counts = flag("check_counts", self.check_counts)
        if self.transpose is not None:
            self.transpose = flag("transpose", self.transpose)
        if self.header is not None:
            self.header = _header(self.header)
        if self.labels is None:
            for name in ("label_format", "transpose_labels"):
                if getattr(self, name):
                    raise ValueError(f"{name} describes labels=, which was not given.")
        elif self.transpose_labels is not None:
            self.transpose_labels = flag("transpose_labels", self.transpose_labels)

    def _check_numbers(self) -> None:
        self.seed = whole_number("seed", self.seed, minimum=0)
        for name in ("range_bytes", "part_bytes", "row_group_bytes"):
            setattr(self, name, optional_whole_number(name, getattr(self, name), minimum=1))
        for name in ("n_features", "n_labels", "feature_base", "label_base"):
            setattr(self, name, optional_whole_number(name, getattr(self, name), minimum=0))
        for name in ("feature_base", "label_base"):
            if getattr(self, name) not in (None, 0, 1):
                raise ValueError(f"{name} must be 0 or 1, not {getattr(self, name)}.")

    def _check_log_keywords(self) -> None:
        if not isinstance(self.rows, str | None):
            raise TypeError(
                f"rows is the name of the column with each line's key; not {self.rows!r:.200}."
            )
        if not isinstance(self.order_by, str | Mapping | None):
            raise TypeError(
                f"order is the name of one column, such as a time; not {self.order_by!r:.200}."
            )
        if self.like is not None:  # which may fill in the rest
            return
        if self.order_by is not None and self.rows is None:
            raise ValueError(
                "order= sorts the lines of each row of a log. Give their key as rows=."
            )
        if self.rows is not None and self.columns is None:
            self.columns = []
        if self.rows is not None and not (self.columns or self.fields or self.label_columns):
            raise ValueError(
                "Say what a row of the log is to hold, as in columns={'indices': 'item'} or "
                "fields={'history': {'sequence': 'item'}}."
            )

    def _check_table_keywords(self) -> None:
        self.columns = plain(self.columns)
        self.label_columns = plain(self.label_columns)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ","; not {self.decimal!r}.')
        if self.delimiter not in (None, *_DELIMITERS):
            raise ValueError(
                'delimiter must be one mark, such as ";" or "\\t", or " " for any run of blanks; '
                f"not {self.delimiter!r}."
            )


def _header(given: Any) -> bool | list[str]:
    if isinstance(given, str | set | Mapping) or not hasattr(given, "__len__"):
        if isinstance(given, bool | np.bool_):
            return bool(given)
        raise TypeError(
            f"header is True, False, or a list of the columns' names; not {given!r:.200}."
        )
    names = [str(name) for name in given]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"header takes a name for each column, each once; not {names!r:.300}.")
    return names


def _dtype_name(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = ""
    if name not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}; not {dtype!r}.")
    return name


def with_recipe(
    recipe: Recipe,
    asked: ConvertOptions,
    given: list[FieldSpec],
    features: Input,
    labels: Input | None,
) -> tuple[ConvertOptions, list[FieldSpec], Inherited]:
    """Fill in the keywords that the user has left out, where they apply to these sources.

    Returns the options, the fields with those `given`, and what was inherited from the recipe.
    """
    found = _recipe_keywords(recipe, given, features, labels)
    filled = replace(
        asked, **{name: value for name, value in found.items() if getattr(asked, name) is None}
    )

    inherited: set[str] = set()
    own_columns = recipe.get("columns")
    if is_table({"format": features.format_name, "transpose": filled.transpose}):
        if not recipe.meaning.recipe and asked.columns is None:
            raise InputError(
                f"{recipe.meaning.name} is a copy from an earlier release, and does not record "
                "which columns of a table it was made from. Pass the dataset that it was copied "
                "from as like=, or give columns= and label_columns= too."
            )
        columns, aliases = recipe.columns(asked.columns)
        filled = replace(filled, columns=columns, aliases=aliases or None)
        if asked.columns is None and recipe.has_fixed_columns:
            inherited.add(FEATURES)
    elif asked.columns is None and _shares_matrix_names(recipe, features):
        filled = replace(filled, columns=own_columns)

    if labels is None:
        has_label_columns = "label_columns" in features.keywords and not filled.transpose
    else:
        has_label_columns = "columns" in labels.keywords
    if has_label_columns:
        columns, aliases = recipe.label_columns(asked.label_columns)
        filled = replace(filled, label_columns=columns, label_aliases=aliases or None)
    if asked.label_columns is None and labels is None and LABELS in recipe.meaning.schema:
        inherited.add(LABELS)

    fields = recipe.fields(given)
    named = {spec.name for spec in given}
    if "fields" not in features.keywords or filled.transpose:
        fields = [spec for spec in fields if spec.name in named]
    fields = [spec for spec in fields if spec.name in named or spec.name != filled.file_field]
    inherited |= {spec.name for spec in fields} - named

    has_other_columns = set(names_in(own_columns or ())) != set(names_in(filled.columns or ()))
    is_renumbered = bool(own_columns) and bool(asked.columns) and has_other_columns
    names_rows = bool(recipe.get("names_rows")) or (own_columns is None and asked.columns is None)
    expects_counts = recipe.get("counts") is True and asked.columns is None
    return (
        filled,
        fields,
        Inherited(recipe, frozenset(inherited), is_renumbered, names_rows, expects_counts),
    )


def _recipe_keywords(
    recipe: Recipe, given: list[FieldSpec], features: Input, labels: Input | None
) -> dict[str, Any]:
    """Collect the recipe's keywords that apply to these sources, except the choice of columns."""
    target = recipe.meaning
    format = features.format_name
    found: dict[str, Any] = {"dtype": target.schema.matrix(FEATURES).dtype}
    if not recipe.get("rows"):  # a log's rows can be grouped only once they are made
        found["groups"] = recipe.get("groups")
    if format == recipe.get("format"):
        found |= {name: recipe.get(name) for name in _OF_ONE_FORMAT}
    if format == "svmlight":  # whose files may state their own
        found.pop("feature_base", None)
    if labels is not None and labels.format_name == recipe.get("label_format"):
        found["transpose_labels"] = recipe.get("transpose_labels")
    if features.files and recipe.get("file_field") not in [spec.name for spec in given]:
        found["file_field"] = recipe.get("file_field")
    if is_table({"format": format}):
        found |= {"rows": recipe.get("rows"), "order_by": recipe.get("order")}
    holder = labels or features
    if ("feature_base" if labels else "label_base") in holder.keywords:
        found["label_base"] = recipe.get("label_base")
    # Other widths are left open, since an id past them is only unseen.
    is_yes_or_no = target.labels.n_columns == 1 and not recipe.has_text_labels
    is_yes_or_no &= "indices" not in (recipe.get("label_columns") or ())
    if is_yes_or_no or recipe.get("n_labels") == 0:
        found["n_labels"] = target.labels.n_columns
    return found


def _shares_matrix_names(recipe: Recipe, features: Input) -> bool:
    """Whether the recipe's `columns` can choose a matrix in this source, as in its own."""
    format = features.format_name
    if format == "10x" and not features.files[0].location.name.endswith(".h5"):
        return False
    return format == recipe.get("format") and format in ("anndata", "10x")
