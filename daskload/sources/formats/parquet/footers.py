"""Opens Parquet files, and reads what their footers say of each column in each row group."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from daskload.segments.interface import Bounds
from daskload.sources.text.files import SourceFile
from daskload.support.arrays import MIB
from daskload.support.errors import DaskloadError, InputError

BUFFER_BYTES = MIB  # for each column that is being read
_KEPT_BYTES = 16 * MIB  # of footers as they are stored; parsed, they take several times that
_TIME_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


class _Kept:
    """A file is opened for each of its row groups, and its footer lists them all."""

    def __init__(self) -> None:
        self.footers: dict[Any, Any] = {}
        self._n_bytes = 0

    def add(self, key: Any, footer: Any) -> None:
        self._n_bytes += footer.serialized_size
        if self._n_bytes > _KEPT_BYTES:
            self.footers, self._n_bytes = {}, footer.serialized_size
        self.footers[key] = footer


_kept = _Kept()


@contextmanager
def opened(file: SourceFile) -> Iterator[Any]:
    import pyarrow.parquet as pq

    footer = _kept.footers.get(key := (str(file), file.stamp))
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
                _kept.add(key, parquet.metadata)
            yield parquet
        except DaskloadError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{file} cannot be read as Parquet: {error} If it was cut short, fetch it again."
            ) from None


def leaves_in(type: pa.DataType) -> list[pa.DataType]:
    """Parquet stores each by itself."""
    type = getattr(type, "storage_type", type)
    inner = [
        leaf for number in range(type.num_fields) for leaf in leaves_in(type.field(number).type)
    ]
    return inner or [type.value_type if pa.types.is_dictionary(type) else type]


def bounds_of(chunk: Any, type: pa.DataType) -> Bounds | None:
    """Of one leaf in one row group, if its writer recorded them. A time counts in its unit."""
    if (found := chunk.statistics) is None:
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
