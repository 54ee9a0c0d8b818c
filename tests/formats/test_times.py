"""Dates and times that a source writes as text."""

from datetime import UTC, date, datetime

import pandas as pd
import pyarrow.compute as pc
import pytest

import daskload


def table_with(cells):
    return "x,t\n" + "".join(f"1,{cell}\n" for cell in cells)


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        (["2026-03-15", "1969-12-31"], "datetime64[D]"),
        (["2026-03-15 09:30:00.25", "2026-03-15T10:00", "2026-03-16"], "datetime64[us]"),
        (["2026-03-15 09:30:00.123456789", "2026-03-15 09:30:01"], "datetime64[ns]"),
        (["2026-03-15T09:30:00Z", "2026-03-15 09:30:00+02:00"], "datetime64[us]"),
    ],
)
def test_iso_times_equal_pandas(convert_text, cells, dtype):
    dataset = convert_text(table_with(cells), "x.csv", fields=["t"], range_bytes=20)
    assert dataset.fields["t"].dtype == dtype
    found = [pd.Timestamp(time) for time in dataset.table("t")["t"].to_pylist()]
    assert found == [pd.Timestamp(cell) for cell in cells]


@pytest.mark.parametrize(
    ("cells", "spec"),
    [
        (["2026-03-15", "2026-03-16"], {"category": "t"}),
        (["2026-03-15", "2026-02-30"], "t"),
        (["2026-03-15 10:00Z", "2026-03-15 10:00"], "t"),
        (["01/02/2026", "15/03/2026"], "t"),
    ],
)
def test_other_text_stays_a_category(convert_text, cells, spec):
    dataset = convert_text(table_with(cells), "x.csv", fields={"t": spec})
    assert dataset.table("t")["t"].to_pylist() == cells


@pytest.mark.parametrize(
    ("format", "times"),
    [
        ("%d/%m/%Y", [date(2026, 2, 1), date(2025, 12, 15)]),
        ("%Y%m%d", [date(2026, 2, 1), date(2025, 12, 15)]),
        ("%d %b %y %I:%M %p", [datetime(2026, 2, 1, 15, 5), datetime(2025, 12, 15, 0, 30)]),
        ("%d.%m.%Y %H:%M:%S.%f", [datetime(2026, 2, 9, 1, 2, 3, 450), datetime(2025, 12, 15)]),
        ("%m/%d/%Y %H%z", [datetime(2026, 2, 1, tzinfo=UTC), datetime(2025, 12, 15, tzinfo=UTC)]),
    ],
)
def test_times_in_a_format(convert_text, tmp_path, format, times):
    cells = [time.strftime(format) for time in times]
    fields = {"t": {"time": "t", "format": format}}
    pd.DataFrame({"x": 1, "t": cells}).to_parquet(tmp_path / "x.parquet")
    in_place = daskload.open_parquet(tmp_path / "x.parquet", fields=fields)
    for dataset in (convert_text(table_with(cells), "x.csv", fields=fields), in_place):
        assert dataset.table("t")["t"].to_pylist() == times
        assert dataset.where(pc.field("t") < times[0]).row_ids.tolist() == [1]


@pytest.mark.parametrize("cell", ["31/02/2026", "03/15/2026", "15/03/26"])
def test_a_time_that_breaks_its_format(convert_text, cell):
    fields = {"t": {"time": "t", "format": "%d/%m/%Y"}}
    with pytest.raises(daskload.InputError, match=f"row 1 .*found '{cell}'.*Correct the format"):
        convert_text(table_with(["01/02/2026", cell]), "x.csv", fields=fields)


def test_days_that_could_be_months_need_a_format(convert_text):
    with pytest.raises(daskload.InputError, match="'format'"):
        convert_text(table_with(["01/02/2026"]), "x.csv", fields={"t": {"time": "t"}})


def test_a_missing_time_needs_a_fill(convert_text):
    text = table_with(["2026-03-15", ""])
    with pytest.raises(daskload.InputError, match='"time": "t", "fill": 0'):
        convert_text(text, "x.csv", fields=["t"])
    dataset = convert_text(text, "x.csv", fields={"t": {"time": "t", "fill": 0}})
    assert dataset.table("t")["t"].to_pylist() == [date(2026, 3, 15), date(1970, 1, 1)]
