"""Conditions give pandas' answers, on a stored dataset and on a table in place."""

import operator
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import python

import daskload

LEVELS = ["low", "medium", "high"]
INEQUALITIES = [operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(scope="module")
def frame():
    rows = np.arange(24)
    return pd.DataFrame(
        {
            "x": 1.0,
            "single": (rows % 8 / 10).astype("float32"),
            "half": (rows % 8 / 10).astype("float16"),
            "level": pd.Categorical.from_codes(rows % 4 - 1, LEVELS, ordered=True),
            "unranked": pd.Categorical.from_codes(rows % 3, LEVELS),
            "zip": np.array([2, 9, 10, 100])[rows // 6],
            "dose": np.array([0.5, 2, 10.25])[rows % 3],
            "day": pd.date_range("2026-03-01", periods=24).date,
            "time": pd.date_range("2026-03-01", periods=24, freq="7h", tz="Europe/Oslo"),
            "iso": [f"2026-03-{row + 1:02}" for row in rows],
            "written": [f"{row + 1:02}/{row % 12 + 1:02}/2026" for row in rows],
            "spelled": [f"{row + 1} Mar 2026" for row in rows],
        }
    )


@pytest.fixture(scope="module", params=["stored", "in place", "saved concatenation"])
def rows(request, frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("where")
    frame.to_parquet(folder / "t.parquet", row_group_size=6)
    fields = {name: name for name in frame if name != "x"}
    fields |= {"zip": {"category": "zip"}, "dose": {"category": "dose"}}
    if request.param == "in place":
        return daskload.open_parquet(folder / "t.parquet", columns="x", fields=fields)
    if request.param == "stored":
        return daskload.convert(folder / "t.parquet", folder / "out", columns="x", fields=fields)
    halves = []
    for start in (0, 12):
        frame[start : start + 12].to_parquet(path := folder / f"{start}.parquet")
        halves.append(daskload.open_parquet(path, columns="x", fields=fields))
    return daskload.save(daskload.concat(halves), folder / "out")


def assert_chooses(rows, condition, mask):
    assert rows.where(condition).row_ids.tolist() == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("single", 0.1),
        ("single", 0.7),
        ("single", np.float32(0.3)),
        ("half", 0.3),
        ("level", "medium"),
        ("level", "high"),
        ("zip", 9),
        ("dose", 2),
        ("time", "2026-03-02 04:00"),
        ("time", "2026-03-02T03:00:00+00:00"),
        ("iso", "2026-03-09"),
    ],
)
def test_comparisons(rows, frame, field, value):
    for compare in [*INEQUALITIES, operator.eq]:
        assert_chooses(rows, compare(pc.field(field), value), compare(frame[field], value))
    assert_chooses(rows, pc.scalar(value) < pc.field(field), frame[field] > value)
    assert_chooses(rows, [(field, "in", [value])], frame[field] == value)


def test_constants_as_text(rows, frame):
    assert_chooses(rows, [("zip", "<", "10")], frame.zip < 10)
    assert_chooses(rows, [("dose", ">=", "2")], frame.dose >= 2)
    assert_chooses(rows, [("day", ">=", "2026-03-09")], frame.iso >= "2026-03-09")
    assert_chooses(rows, [("day", "<", "2026-03-09 12:00")], frame.iso <= "2026-03-09")


def test_compound_conditions(rows, frame):
    level, single = pc.field("level"), pc.field("single")
    assert_chooses(rows, single * 3 + 0.1 <= 0.4, frame.single * 3 + 0.1 <= 0.4)
    assert_chooses(rows, ~(level < "high"), frame.level == "high")
    assert_chooses(
        rows,
        (level > "low") & pc.starts_with(level, "h") | (single == 0.1),
        (frame.level == "high") | (frame.single == 0.1),
    )
    assert_chooses(rows, level == pc.field("unranked"), frame.level.astype(str) == frame.unranked)
    many = reduce(operator.or_, (pc.field("row_id") == row for row in range(1, 2400, 2)))
    assert_chooses(rows, many, frame.index % 2)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (pc.field("level") < "middling", r"no place among .* \['low', 'medium', 'high'\]"),
        (pc.field("level") < pc.field("unranked"), "only with a constant"),
        (pc.field("unranked") < "medium", "not known to be ordered"),
        (pc.field("zip") < "x", "are numbers"),
        (pc.field("written") < "15/03/2026", "does not sort as text does.*'format'"),
        (pc.field("written") < "2026-03-15", "does not sort as text does"),
        (pc.field("spelled") >= "9 Mar 2026", "does not sort as text does"),
        (pc.field(0) < 1, "by its name"),
    ],
)
def test_what_is_unclear_is_refused(rows, condition, message):
    with pytest.raises(ValueError, match=message):
        rows.where(condition)


def test_the_order_is_kept_for_pandas(rows, frame):
    assert rows.table("level").to_pandas().level.dtype == frame.level.dtype


def test_members_that_rank_otherwise_need_one_order(tmp_path):
    def ranked(name, levels):
        bare = daskload.convert(np.ones((len(levels), 1)), tmp_path / name)
        return daskload.add_fields(bare, {"level": pd.Categorical(levels, levels, ordered=True)})

    members = [ranked("a", ["low", "high"]), ranked("b", LEVELS)]
    with pytest.raises(ValueError, match=r"give daskload\.concat the order in categories="):
        daskload.concat(members).where([("level", "<", "high")])
    assert not daskload.concat(members).table().to_pandas().level.cat.ordered
    given = daskload.concat(members, categories={"level": LEVELS})
    assert given.where([("level", "<", "high")]).row_ids.tolist() == [0, 2, 3]
    assert daskload.concat(members[::-1]).where([("level", "<", "high")]).row_ids.tolist() == [
        0,
        1,
        3,
    ]


def test_a_saved_view_keeps_its_whole_scale(rows, frame, tmp_path):
    copy = daskload.save(rows.where([("level", "!=", "medium")]), tmp_path)
    assert_chooses(copy, [("level", ">=", "medium")], frame.level == "high")


def test_a_cast_may_fail_on_categories_outside_the_view(tmp_path):
    rows = daskload.add_fields(daskload.convert(np.eye(3), tmp_path), {"id": ["3", "x", "12"]})
    with pytest.raises(ValueError, match=r"numbers and also text, such as 'x'.*cast"):
        rows.where([("id", ">", "5")])
    large = pc.field("id").cast(pa.int64()) > 5
    assert rows.select([0, 2]).where(large).row_ids.tolist() == [2]
    with pytest.raises(ValueError, match="fails on some rows"):
        rows.where(large)


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["field == 'a'", "pc.utf8_upper(field) == 'A'"])
def test_a_long_category_is_not_copied_for_each_row(tmp_path, condition):
    site = pd.Categorical.from_codes(np.arange(20_000) % 2, ["a", "b" * 4000])
    daskload.add_fields(daskload.convert(np.zeros((20_000, 1)), tmp_path), {"site": site})
    code = (
        "import daskload, pyarrow as pa, pyarrow.compute as pc; field = pc.field('site');"
        f"print(len(daskload.open_dataset({str(tmp_path)!r}).where({condition})));"
        "print(pa.default_memory_pool().max_memory())"
    )
    n_rows, n_bytes = map(int, python("-c", code).stdout.split())
    assert n_rows == 10_000
    assert n_bytes < 4_000_000


def test_a_csv_column_is_given_its_order(convert_text, tmp_path):
    text, better = "x,level\n1,high\n2,low\n3,medium\n", [("level", ">=", "medium")]
    plain = convert_text(text, "a.csv", fields=["level"])
    listed = daskload.concat([plain], categories={"level": LEVELS})
    copy = daskload.save(listed, tmp_path / "copy")
    for rows in (listed, copy, daskload.concat([copy])):
        with pytest.raises(ValueError, match="'ordered': True"):
            rows.where(better)
    level = {"category": "level", "categories": LEVELS, "ordered": True}
    ranked = convert_text(text, "a.csv", fields={"level": level})
    assert ranked.where(better).row_ids.tolist() == [0, 2]
    with pytest.raises(ValueError, match="List its 'categories'"):
        convert_text(text, "a.csv", fields={"level": {"category": "level", "ordered": True}})
