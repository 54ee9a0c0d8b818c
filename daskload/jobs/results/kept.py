"""Puts a dataset's row names and kept fields beside its results.

They are read from the dataset, and not from the batches, so no loader or step can change them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import pyarrow as pa

from daskload.core.builtin_fields import ROW_ID, ROW_NAME
from daskload.core.rows import Rows, flat_array, numpy_view, strings_of
from daskload.core.schema import has_codes
from daskload.dataset.fields import as_table, chosen
from daskload.dataset.view import View
from daskload.jobs.results.files import Sorter, ids_of
from daskload.storage.segment import Segment


def kept_names(segment: Segment, keep: str | Iterable[str] | None) -> list[str]:
    """Checks `keep=`, and lists the fields to write. Row names always are, and come first."""
    names = [keep] if isinstance(keep, str) else list(() if keep is None else keep)
    always = [ROW_NAME] if ROW_NAME in segment.schema else []
    names = [*always, *(name for name in names if name != ROW_ID)]
    names = chosen(segment.schema, names, but="", owner=segment.name)
    for name in names:
        if segment.schema[name].kind == "matrix":
            raise ValueError(
                f"keep takes numbers, times, categories, text, vectors and sequences, and "
                f"{name!r} is a matrix. Give it to add as a result."
            )
    return names


def with_fields(
    blocks: Iterator[pa.RecordBatch], view: View, names: Sequence[str], scratch: str | None
) -> Iterator[pa.RecordBatch]:
    """Adds fields to the results of all the view's rows, which come by ascending id.

    The fields are stored shuffled, so they are sorted by id too.
    """
    with closing(Sorter(scratch)) as sorter:
        for batch in view.scan(names, lambda rows: _as_batch(rows, view.segment)):
            sorter.add(batch)
        block = None
        for fields in sorter.in_order():
            while len(fields):
                block = block or next(blocks)
                n_rows = min(len(block), len(fields))
                assert ids_of(block)[0] == ids_of(fields)[0]
                yield _joined(block[:n_rows], fields[:n_rows], view.segment, names)
                block, fields = block[n_rows:], fields[n_rows:]


def with_no_rows(results: pa.Schema, segment: Segment, names: Sequence[str]) -> pa.RecordBatch:
    """Makes an empty result that has all the columns."""
    fields = _as_batch(Rows.empty(segment.schema.only(names)), segment)
    return _joined(pa.RecordBatch.from_pylist([], results), fields, segment, names)


def _as_batch(rows: Rows, segment: Segment) -> pa.RecordBatch:
    """Converts rows to Arrow. Categories stay codes, which are quicker to sort."""
    arrays = {ROW_ID: flat_array(rows.ids)}
    for name, column in rows.columns.items():
        if has_codes(column.type):
            codes = np.asarray(column.values)
            arrays[name] = pa.array(codes, mask=codes < 0)
            if column.offsets is not None:
                arrays[name] = pa.LargeListArray.from_arrays(column.offsets, arrays[name])
        elif column.type.kind == "text":
            arrays[name] = strings_of(column)
        else:
            table = as_table(Rows(rows.ids, {name: column}), segment.categories)
            arrays[name] = table[name].combine_chunks()
    return pa.record_batch(arrays)


def _joined(
    results: pa.RecordBatch, fields: pa.RecordBatch, segment: Segment, names: Sequence[str]
) -> pa.RecordBatch:
    joined = results
    for place, name in enumerate(names, 1):
        array = fields[name]
        if has_codes(segment.schema[name]):
            array = _strings_for(array, segment.categories(name))
        joined = joined.add_column(place, name, array)
    return joined.replace_schema_metadata(results.schema.metadata)


def _strings_for(codes: pa.Array, categories: pa.Array) -> pa.Array:
    """Looks up codes, or lists of them."""
    if not pa.types.is_large_list(codes.type):
        return categories.take(codes)
    offsets = numpy_view(codes.offsets, "int64")
    return pa.LargeListArray.from_arrays(offsets - offsets[0], categories.take(codes.flatten()))
