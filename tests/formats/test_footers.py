"""Footers of other programs' Parquet that are wrong or damaged."""

import io
import subprocess
import sys
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dense

import daskload


def parquet_of(table, **keywords):
    pq.write_table(pa.table(table), stream := io.BytesIO(), store_schema=False, **keywords)
    return stream.getvalue()


def with_total(data, before, after):
    """The total is the i64 before the list of row groups. Thrift doubles it."""
    old, new = (bytes([0x16, 2 * total, 0x19]) for total in (before, after))
    changed = data.replace(old, new, 1)
    assert pq.read_metadata(io.BytesIO(changed)).num_rows == after
    return changed


@pytest.mark.parametrize("total", [0, 2, 9])
def test_the_row_groups_say_how_many_rows_there_are(tmp_path, total):
    (table := tmp_path / "t").mkdir()
    data = parquet_of({"a": [1, 2, 3, 4, 5]}, row_group_size=3)
    (table / "0.parquet").write_bytes(with_total(data, 5, total))
    (table / "1.parquet").write_bytes(parquet_of({"a": [6]}))
    for dataset in (daskload.convert(table, tmp_path / "out"), daskload.open_parquet(table)):
        assert dense(dataset) == [[1], [2], [3], [4], [5], [6]]


def test_a_column_name_that_is_not_utf8(tmp_path):
    (file := tmp_path / "x.parquet").write_bytes(
        parquet_of({"age": [1]}).replace(b"age", b"\xe1ge")
    )
    with pytest.raises(daskload.InputError, match=r"x\.parquet cannot be read as Parquet"):
        daskload.open_parquet(file)


FLIP_BITS = """
import sys
from pathlib import Path

import daskload

file, step = Path(sys.argv[1]), int(sys.argv[2])
data = file.read_bytes()
n_bytes = int.from_bytes(data[-8:-4], "little")
keywords = {"columns": {"indices": "i"}, "fields": ["s", "t", "d"]}
for bit in range(8 * (len(data) - 8 - n_bytes), 8 * (len(data) - 8), step):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    (copy := file.with_name(f"{bit}.parquet")).write_bytes(damaged)
    try:
        table = daskload.open_parquet(copy, scheduler="sync", progress=False, **keywords)
        assert len(table.table(table.fields)) == 2, bit
    except daskload.InputError as error:
        assert copy.name in str(error), error
    copy.unlink()
"""


@pytest.mark.slow
def test_a_flipped_bit_is_harmless_or_refused_by_name(tmp_path):
    """In a process of its own, which pyarrow would end."""
    rows = {"i": [[1, 2], [3]], "s": ["a", None], "t": [datetime(2026, 1, 1)] * 2}
    (file := tmp_path / "x").write_bytes(parquet_of(rows | {"d": [Decimal("1.5")] * 2}))
    command = [sys.executable, "-c", FLIP_BITS, file, "5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
