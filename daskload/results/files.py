"""One rank's sorted rows, as Parquet files."""

from collections.abc import Iterator, Mapping
from contextlib import closing

import pyarrow as pa

from daskload.dataset.view import View
from daskload.results.sorting import Sorter, ids_of
from daskload.segments.builtin import ROW_ID, ROW_NAME
from daskload.storage.location import Location
from daskload.table.arrow import flat_array, strings_of
from daskload.table.row_set import RowSet
from daskload.table.rows import Rows

_ROW_GROUP_BYTES = 2**24


def with_row_names(
    blocks: Iterator[pa.RecordBatch], view: View, rows: RowSet, scratch: str | None
) -> Iterator[pa.RecordBatch]:
    """The names are stored shuffled, so they are sorted too. Both then have the same ids."""

    def as_batch(found: Rows) -> pa.RecordBatch:
        columns = [flat_array(found.ids), strings_of(found.columns[ROW_NAME])]
        return pa.record_batch(columns, [ROW_ID, ROW_NAME])

    with closing(Sorter(scratch)) as sorter:
        for batch in View(view.segment, rows).scan([ROW_NAME], as_batch):
            sorter.add(batch)
        block = None
        for names in sorter.in_order():
            while len(names):
                block = block or next(blocks)
                n_rows = min(len(block), len(names))
                assert ids_of(block)[0] == ids_of(names)[0]
                named = block[:n_rows].add_column(1, ROW_NAME, names[ROW_NAME][:n_rows])
                yield named.replace_schema_metadata(block.schema.metadata)
                block, names = block[n_rows:], names[n_rows:]


def write_file(file: Location, rows: pa.RecordBatch, whose: Mapping[bytes, str]) -> None:
    """`whose` is the metadata that says which dataset the row ids belong to."""
    import pyarrow.parquet as pq

    metadata = {**(rows.schema.metadata or {}), **whose}
    pq.write_table(
        pa.Table.from_batches([rows]).replace_schema_metadata(metadata),
        sink := pa.BufferOutputStream(),
        row_group_size=len(rows) * _ROW_GROUP_BYTES // max(rows.nbytes, 1) + 1,
        use_dictionary=[field.name for field in rows.schema if field.type == pa.large_string()],
        write_page_checksum=True,
    )
    file.write(sink.getvalue())
