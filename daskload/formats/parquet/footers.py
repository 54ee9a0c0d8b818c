"""Opens Parquet files, and reads what their footers say of each column in each row group."""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any

import pyarrow as pa

from daskload.core.arrays import MIB, offsets_of
from daskload.core.errors import DaskloadError, InputError
from daskload.formats.text.files import SourceFile
from daskload.storage.segment import Bounds

BUFFER_BYTES = MIB  # for each column that is being read
_CACHED_BYTES = 16 * MIB  # of footers as they are stored; parsed, they take several times that
_TIME_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@contextmanager
def opened(file: SourceFile) -> Iterator[OpenFile]:
    import pyarrow.parquet as pq

    key = (str(file), file.stamp)
    footer = _cache.footers.get(key)
    with file.open(4096) as stream:  # Arrow does the buffering, column by column
        try:
            parquet = pq.ParquetFile(
                stream,
                metadata=footer,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Spark's; nanoseconds end in the year 2262
            )
            if footer is None and file.stamp.change_mark:  # else a rewrite could go unseen
                _cache.add(key, parquet.metadata)
            yield OpenFile(file, parquet)
        except DaskloadError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged(file, str(error).rstrip(".\n")) from None


class OpenFile:
    """A Parquet file, whose columns are named as its table's log spells them, if it has one."""

    def __init__(self, file: SourceFile, parquet: Any) -> None:
        self._file, self._parquet = file, parquet
        self._logged: Any = file.membership.schema if file.membership else None
        self.metadata = parquet.metadata

    @cached_property
    def schema(self) -> pa.Schema:
        stored = self._parquet.schema_arrow
        if not self._logged:
            return stored
        # Delta's names match in any case, and Hive's and Trino's files have them in lower case.
        spellings = {name.lower(): name for name in self._logged.names}
        fields = [f.with_name(spellings.get(f.name.lower(), f.name)) for f in stored]
        return pa.schema(fields, stored.metadata)

    @cached_property
    def leaves(self) -> dict[str, range]:
        """The numbers of each column's leaves."""
        firsts = offsets_of([len(leaves_in(type)) for type in self.schema.types]).tolist()
        return dict(zip(self.schema.names, starmap(range, pairwise(firsts)), strict=True))

    def row_groups(self) -> list[Any]:
        return [self.metadata.row_group(n) for n in range(self.metadata.num_row_groups)]

    def group_rows(self) -> list[int]:
        """Counts each row group's rows. Some writers leave the footer's total at 0."""
        counts = [group.num_rows for group in self.row_groups()]
        is_agreed = sum(counts) == self.metadata.num_rows
        if min(counts, default=0) < 0 or not (is_agreed or self._count_rows() == sum(counts)):
            raise damaged(self._file, "its row groups do not have the rows that its footer states")
        return counts

    def batches(
        self, n_rows: int, columns: Sequence[str], groups: Sequence[int] | None = None
    ) -> Iterator[pa.RecordBatch]:
        groups = range(self.metadata.num_row_groups) if groups is None else groups
        leaves = [leaf for column in columns for leaf in self.leaves[column]]
        for batch in self._parquet.reader.iter_batches(n_rows, groups, leaves, use_threads=False):
            yield batch.rename_columns(list(columns)) if self._logged else batch

    def chunks(
        self, columns: Sequence[str], groups: Sequence[int] | None = None
    ) -> list[dict[str, list[Any]]]:
        """Returns the metadata of the columns' leaves (Parquet's column chunks) in each row group.

        Where that is damaged, pyarrow ends the process as soon as it is asked for it. So no other
        code may call `row_group.column`.
        """
        groups = range(self.metadata.num_row_groups) if groups is None else groups
        leaves = [leaf for column in columns for leaf in self.leaves[column]]
        self._plan_reading(groups, leaves)
        schema = self.metadata.schema
        types = {leaf: schema.column(leaf).physical_type for leaf in leaves}
        described = []
        for number in groups:
            group = self.metadata.row_group(number)
            chunks = {leaf: group.column(leaf) for leaf in leaves}
            if any(chunk.physical_type != types[leaf] for leaf, chunk in chunks.items()):
                raise damaged(self._file, f"row group {number} and the schema differ in a type")
            described.append({c: [chunks[leaf] for leaf in self.leaves[c]] for c in columns})
        return described

    def check_widths(self, columns: Sequence[str]) -> None:
        """Reads any leaf of fixed-size bytes whose width is in doubt, which raises if it is wrong.

        Its statistics would then be too short, and pyarrow would end the process on them too.
        """
        schema = self.metadata.schema
        leaves = [leaf for column in columns for leaf in self.leaves[column]]
        doubtful = [leaf for leaf in leaves if _has_unusual_width(schema.column(leaf))]
        if doubtful:
            self._parquet.reader.scan_contents(doubtful)

    def _plan_reading(self, groups: Sequence[int], leaves: list[int]) -> None:
        """Has Arrow's reader check the leaves' descriptions. Unlike pyarrow, that raises."""
        import pyarrow.parquet as pq

        reader = pq.ParquetReader()
        reader.open(_Unread(self._file.stamp.n_bytes), metadata=self.metadata, pre_buffer=True)
        with suppress(_ReadingBegan):
            next(reader.iter_batches(1, groups, leaves, use_threads=False), None)

    def _count_rows(self) -> int:
        return int(self._parquet.reader.scan_contents([0]))


def damaged(file: SourceFile, problem: str) -> InputError:
    return InputError(
        f"{file} cannot be read as Parquet: {problem}. If it was cut short or damaged, fetch it "
        "again."
    )


def leaves_in(type: pa.DataType) -> list[pa.DataType]:
    """Lists the primitive types within a type. Parquet stores each as a column of its own."""
    type = getattr(type, "storage_type", type)
    inner = [
        leaf for number in range(type.num_fields) for leaf in leaves_in(type.field(number).type)
    ]
    return inner or [type.value_type if pa.types.is_dictionary(type) else type]


def bounds_of(chunk: Any, type: pa.DataType) -> Bounds | None:
    """Returns a column chunk's minimum and maximum, if recorded. A time counts in its unit."""
    found = chunk.statistics
    if found is None:
        return None
    nulls = (None,) if not found.has_null_count or found.null_count else ()
    if found.has_null_count and found.null_count == chunk.num_values:
        return Bounds(None, None, nulls)
    if not found.has_min_max:
        return None
    if pa.types.is_integer(type) or type in (pa.bool_(), pa.float32(), pa.float64()):
        return Bounds(found.min, found.max, nulls) if found.min <= found.max else None
    if type == pa.date32() or (pa.types.is_timestamp(type) and _is_in_unit(found, type.unit)):
        return Bounds(found.min_raw, found.max_raw, nulls)
    if type in (pa.string(), pa.large_string(), pa.string_view()):
        ends = [end.decode(errors="replace") for end in (found.min_raw, found.max_raw)]
        return None if "\ufffd" in "".join(ends) else Bounds(ends[0], ends[1], nulls)  # cut short
    return None


def bounds_of_constant(value: pa.Scalar) -> Bounds | None:
    if not value.is_valid:
        return Bounds(None, None, (None,))
    if pa.types.is_temporal(value.type):
        return Bounds(value.value, value.value, ())
    item = value.as_py()
    return Bounds(item, item, ()) if isinstance(item, int | str) else None


def _is_in_unit(statistics: Any, unit: str) -> bool:
    stored = json.loads(statistics.logical_type.to_json()).get("timeUnit")
    return stored is not None and stored == _TIME_UNITS.get(unit)


def _has_unusual_width(leaf: Any) -> bool:
    if leaf.physical_type != "FIXED_LEN_BYTE_ARRAY" or leaf.logical_type.type == "FLOAT16":
        return False
    # Writers give a decimal the fewest bytes that hold it and its sign, or else 16.
    fewest = math.ceil((leaf.precision * math.log2(10) + 1) / 8)
    return leaf.length not in (fewest, 16)


class _ReadingBegan(Exception):
    pass


class _Unread(io.RawIOBase):
    """Stands for a file of some size, and stops whoever starts to read it."""

    def __init__(self, n_bytes: int) -> None:
        self._n_bytes = n_bytes

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._n_bytes  # Arrow finds the size at the end, and needs no other position

    def read(self, n_bytes: int = -1) -> bytes:
        raise _ReadingBegan


class _FooterCache:
    """Keeps parsed footers, since a file is opened again for each of its row groups."""

    def __init__(self) -> None:
        self.footers: dict[Any, Any] = {}
        self._n_bytes = 0

    def add(self, key: Any, footer: Any) -> None:
        self._n_bytes += footer.serialized_size
        if self._n_bytes > _CACHED_BYTES:
            self.footers = {}
            self._n_bytes = footer.serialized_size
        self.footers[key] = footer


_cache = _FooterCache()
