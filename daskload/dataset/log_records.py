"""Groups a request's lines into rows, for an encoder whose dataset was made from a log."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from daskload.core.arrays import offsets_of
from daskload.core.errors import InputError
from daskload.formats.tables.matrices import decoded, is_list, list_lengths
from daskload.formats.tables.records import Holds, Records

_ANY = Holds("a value like the others", lambda type: True, pa.null())


def as_rows(table: Records, key: str, order: str | None, listed: Collection[str]) -> Records:
    """Makes a record for each key, with lists in the `listed` columns, unless they have lists.

    Lines without the key's column are all one row's, and without the order's they are in order.
    """
    import pyarrow.compute as pc  # slow to import

    present = sorted(table.present(list(listed)))
    lists = {column: table.array(column, _ANY) for column in present}
    if not lists or any(pa.types.is_nested(cells.type) for cells in lists.values()):
        _require_equal_lengths(lists)
        return table
    by = {c: table.array(c, _ANY) for c in (key, order) if c and table.present([c])}
    for column, cells in by.items():
        if cells.null_count:
            raise InputError(
                f"Record {cells.is_null().index(True)} (counting from 0), column {column!r}: "
                "found a null. Every line of a log needs a key and a time."
            )
    by = {c: decoded(cells) for c, cells in by.items()}
    places = pa.array(np.arange(table.n_rows))
    if by:
        places = pc.sort_indices(pa.table(by), [(column, "ascending") for column in by])
    lengths = [table.n_rows]
    if key in by:
        lengths = pc.value_counts(by[key].take(places)).field("counts").to_numpy()
    offsets = offsets_of(lengths)
    columns = {c: pa.LargeListArray.from_arrays(offsets, lists[c].take(places)) for c in lists}
    firsts = places.take(offsets[:-1])
    others = [column for column in table.columns if column not in columns]
    return Records(columns | {column: table.array(column, _ANY).take(firsts) for column in others})


def _require_equal_lengths(lists: dict[str, pa.Array]) -> None:
    lengths = {c: list_lengths(cells) for c, cells in lists.items() if is_list(cells.type)}
    first = next(iter(lengths), "")
    for column, own in lengths.items():
        if not np.array_equal(own, lengths[first]):
            raise InputError(
                f"Record {(own != lengths[first]).argmax()} (counting from 0): the lists in "
                f"{first!r} and {column!r} differ in length. Give each an item for each line."
            )
