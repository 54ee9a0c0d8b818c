"""Sorts one rank's results by row id, and writes them as Parquet files."""

import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa

from daskload.core.arrays import KIB, MIB, Array, cut_by_size
from daskload.core.builtin_fields import ROW_ID
from daskload.core.rows import numpy_view
from daskload.storage.errors import StorageError
from daskload.storage.location import Location

_BUFFER_BYTES = 24 * MIB
_CHUNK_BYTES = 128 * KIB
_BYTES_OF_AN_ARRAY = KIB  # besides its items

_ROW_GROUP_BYTES = 2**24


class Sorter:
    """Puts any number of rows in the order of their ids, in bounded memory.

    Each bufferful is sorted, and spilled in small chunks. The chunks are then read back in the
    order of their first ids. All rows before the next chunk's first are in memory by then, and can
    leave. What must stay is at most one chunk of each bufferful.
    """

    def __init__(self, folder: str | None) -> None:
        """`folder` is local. By default it is the system's temporary one."""
        self._folder = folder
        self._buffer: list[pa.RecordBatch] = []
        self._n_bytes = 0
        self._file: IO[bytes] | None = None
        self._schema: Any = None
        self._chunks: list[tuple[int, int, int]] = []  # each one's first id, place and size

    def add(self, rows: pa.RecordBatch) -> None:
        self._buffer.append(rows)
        self._n_bytes += rows.nbytes + _BYTES_OF_AN_ARRAY * rows.num_columns
        if self._n_bytes >= _BUFFER_BYTES:
            self._spill()

    def in_order(self) -> Iterator[pa.RecordBatch]:
        """Yield the rows by ascending id, about a bufferful at a time."""
        if self._chunks and self._buffer:
            self._spill()
        chunks = sorted(self._chunks)
        for span in cut_by_size([size for *_, size in chunks], _BUFFER_BYTES):
            self._buffer += (self._read(*chunks[number][1:]) for number in span)
            if span.stop < len(chunks):
                rows = self._emptied()
                n_ready = int(np.searchsorted(ids_of(rows), chunks[span.stop][0]))
                self._buffer = [rows.take(np.arange(n_ready, len(rows)))]
                yield rows[:n_ready]
        if self._buffer:
            yield self._emptied()

    def close(self) -> None:
        self._buffer = []
        if self._file:
            self._file.close()

    def _emptied(self) -> pa.RecordBatch:
        """Take all rows out of the buffer, sorted."""
        table = pa.Table.from_batches(self._buffer)
        self._buffer = []
        self._n_bytes = 0
        [rows] = table.combine_chunks().to_batches()
        del table
        return rows.take(np.argsort(ids_of(rows)))

    def _spill(self) -> None:
        rows = self._emptied()
        self._schema = rows.schema
        try:
            # It has no name, so even a killed process leaves nothing behind.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            for span in cut_by_size(_row_bytes(rows), _CHUNK_BYTES):
                data = memoryview(rows[span.start : span.stop].serialize())
                self._chunks.append((int(ids_of(rows)[span.start]), self._file.tell(), len(data)))
                self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot sort the results in {self._folder or tempfile.gettempdir()}: "
                f"{error.strerror}. Pass scratch=, a local folder with room for them all."
            ) from None

    def _read(self, start: int, n_bytes: int) -> pa.RecordBatch:
        assert self._file is not None
        self._file.seek(start)
        data = pa.allocate_buffer(n_bytes)
        self._file.readinto(data)  # type: ignore[attr-defined]
        return pa.ipc.read_record_batch(data, self._schema)


def ids_of(rows: pa.RecordBatch) -> Array:
    return numpy_view(rows[ROW_ID], np.int64)


def _row_bytes(rows: pa.RecordBatch) -> Array:
    sizes = np.zeros(len(rows))
    for column in rows.columns:
        if pa.types.is_large_list(column.type) or pa.types.is_large_string(column.type):
            lengths = np.diff(np.frombuffer(column.buffers()[1], np.int64, len(rows) + 1)) + 1
            sizes += lengths * (column.nbytes / lengths.sum())
        else:
            sizes += column.nbytes / len(rows)
    return np.ceil(sizes).astype(np.int64)


def write_file(file: Location, rows: pa.RecordBatch, whose: Mapping[bytes, str]) -> None:
    """Write one file. `whose` is the metadata that says which dataset its row ids belong to."""
    import pyarrow.parquet as pq

    metadata = {**(rows.schema.metadata or {}), **whose}
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_batches([rows]).replace_schema_metadata(metadata),
        sink,
        row_group_size=len(rows) * _ROW_GROUP_BYTES // max(rows.nbytes, 1) + 1,
        use_dictionary=[field.name for field in rows.schema if field.type == pa.large_string()],
        write_page_checksum=True,
    )
    file.write(sink.getvalue())
