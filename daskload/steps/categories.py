"""Defines the step that keeps the common categories of some fields, and gives them new codes."""

import logging
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa

from daskload.core.arguments import whole_number
from daskload.core.arrays import Array, pooled
from daskload.core.categories import blanked, hashes_of, is_placeholder
from daskload.core.errors import InputError
from daskload.core.jit import kernel, u64
from daskload.core.rows import Column, Rows, flat_array
from daskload.core.schema import CategoryType, FieldType, SequenceType, has_codes
from daskload.steps.base import OWN_PASS, Step
from daskload.steps.serialization import storable

logger = logging.getLogger("daskload")


@storable
@dataclass(frozen=True, eq=False)
class DropRareCategories(Step):
    """Keep only the common categories of some fields. All others get the code -1, as nulls have.

    Those that stay get the codes from 0, commonest first. Equally common ones keep their order. An
    ordered field is then no longer ordered.

    Args:
        fields: The name of a category field or of a sequence of categories, or a list of them.
        min_count: The number of rows that must have a category for it to be kept. In a
            sequence, it is the number of items, and a rare one keeps its place as -1.

    Example:
        >>> fitted = steps.fit(dataset, [steps.DropRareCategories("site", 1)])
        >>> Loader(dataset, 2, steps=fitted).fields["site"].categories
        ['x', 'y']
    """

    fields: str | Sequence[str]
    min_count: int
    # For each field: -1, the new code of each fitted category, and -1 for any that come after.
    # `state` has only a checksum for each, which tells one fit from another.
    _tables: Mapping[str, Array] | None = field(default=None, kw_only=True, repr=False)

    _needs = OWN_PASS

    def __post_init__(self) -> None:
        is_list = isinstance(self.fields, Iterable) and not isinstance(self.fields, str)
        names = list(self.fields) if is_list else [self.fields]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"fields is a field's name or a list of them, not {self.fields!r:.80}.")
        if not names:
            raise ValueError("DropRareCategories was given no fields. Name some, or leave it out.")
        whole_number("min_count", self.min_count, minimum=1)
        object.__setattr__(self, "fields", list(dict.fromkeys(map(str, names))))

    @property
    def _changed_fields(self) -> Sequence[str]:
        return self.fields

    def _check_field(self, name: str, type: FieldType) -> None:
        if isinstance(type, SequenceType) and type.feature_role == "indices":
            raise InputError(
                f"The codes of {name!r} are also the features' columns, and DropRareCategories "
                "would part them. Leave it out, and remove the rare items from the log."
            )
        if isinstance(type, SequenceType) and not type.has_categories:
            raise InputError(
                f"DropRareCategories takes sequences of categories, and {name!r} is a {type}. "
                "Leave it out, or list the field's 'categories' when you convert it."
            )
        if not has_codes(type):
            raise InputError(
                f"DropRareCategories takes category fields, and {name!r} is a {type}. Leave it "
                f"out, or convert it as one: fields={{{name!r}: {{'category': column}}}}."
            )

    def _fitted_on(self, counts: Mapping[str, Array], categories: Mapping[str, pa.Array]) -> Self:
        """Fits on the number of rows that have each of these categories."""
        tables, checksums = {}, []
        for name in self.fields:
            common = np.flatnonzero(counts[name] >= self.min_count)
            kept = common[np.argsort(-counts[name][common], kind="stable")]
            if len(kept) == 0:
                logger.warning(
                    "No category of the field %r is in %s rows or more, so all its codes are -1.",
                    *(name, f"{self.min_count:,}"),
                )
            tables[name] = np.full(len(counts[name]) + 2, -1, np.int32)
            tables[name][1 + kept] = np.arange(len(kept))
            hashes = hashes_of(categories[name].take(flat_array(kept)))
            checksums.append(zlib.crc32(hashes.astype("<u8").tobytes()))
        return replace(self, state=np.array(checksums, np.int64), _tables=tables)

    def _apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        for name in columns.keys() & self.fields:  # a loader or an encoder may go without some
            type, codes = columns[name].type, np.asarray(columns[name].values)
            type = replace(type, is_ordered=False) if isinstance(type, CategoryType) else type
            new_codes = pooled(len(codes), np.int64)
            _recode(codes, self._table(name), new_codes)
            columns[name] = Column(type, columns[name].offsets, None, new_codes)
        return Rows(rows.ids, columns)

    def _categories_after(self, name: str, categories: pa.Array) -> pa.Array:
        new_codes = self._table(name)[1:-1]
        kept = np.flatnonzero(new_codes >= 0)
        old_codes = np.empty(len(kept), np.int64)
        old_codes[new_codes[kept]] = kept
        return _at(categories, old_codes)

    def _categories_before(self, name: str, categories: pa.Array) -> pa.Array:
        return _at(categories, self._table(name)[1:-1])

    def _table(self, name: str) -> Array:
        assert self._tables is not None
        return self._tables[name]


def _at(categories: pa.Array, codes: Array) -> pa.Array:
    """Lists the categories that have these codes, with a placeholder where there is none."""
    is_listed = (codes >= 0) & (codes < len(categories))
    is_known = np.zeros(len(codes), bool)
    is_known[is_listed] = ~is_placeholder(categories)[codes[is_listed]]
    if is_known.all():
        return categories.take(flat_array(codes))
    return blanked(categories.take(pa.array(codes, mask=~is_known)), is_known)


@kernel
def _recode(codes: Array, table: Array, new_codes: Array) -> None:
    for row in range(len(codes)):
        new_codes[row] = table[u64(min(max(codes[row] + 1, 0), len(table) - 1))]
