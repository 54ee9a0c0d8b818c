"""CSV as spreadsheets and instruments export it: totals, decimal commas, breaks within cells."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from helpers import dense, label_lists

import daskload
from daskload.cli.convert import convert
from daskload.formats.csv.cells import Cells

ROWS = [[1, 0.5], [2, 0.25], [4, 8]]


@pytest.mark.parametrize("range_bytes", [7, None])
@pytest.mark.parametrize(
    "last",
    [
        "Total,7,8.75",
        ",,\nGrand total:,7,8.8\n,,",
        "Summe,,8.75",
        "TOTAL,7,2.92",
        "Mean,2.3,2.9\nSum,7,8.75\nMax,4,8",
    ],
)
def test_a_line_of_totals_is_no_row(convert_text, last, range_bytes):
    text = f"shop,a,b\np,1,0.5\nq,2,0.25\nr,4,8\n{last}\n"
    dataset = convert_text(text, "x.csv", range_bytes=range_bytes)
    assert (dense(dataset), dataset.row_names) == (ROWS, ["p", "q", "r"])


def test_totals_change_no_type_and_no_label(convert_text):
    text = "user;y;a\n" + "7;1;0,5\n9;0;1\n" * 600 + "Total;600;900\n"
    keywords = {"fields": ["user"], "label_columns": "y"}
    dataset = convert_text(gzip.compress(text.encode()), "x.csv.gz", **keywords)
    assert (len(dataset), dataset.n_labels, dataset.fields["user"].dtype) == (1200, 2, "int64")


def test_pandas_margins_are_neither_rows_nor_features_when_transposed(convert_text):
    table = pd.crosstab(pd.Series(list("ggh"), name="gene"), pd.Series(list("pqq")), margins=True)
    dataset = convert_text(table.to_csv(), "x.csv", transpose=True)
    assert (dense(dataset), dataset.row_names) == ([[1, 0], [1, 1]], ["p", "q"])


@pytest.mark.parametrize(
    ("text", "n_rows"),
    [("word,a,b\nthe,5,3\nof,2,2\ntotal,1,1\n", 3), ("a,b\n1,0\n0,1\n0,0\n1,1\n", 4)],
)
def test_a_last_row_that_is_no_total(convert_text, text, n_rows):
    assert len(convert_text(text, "x.csv")) == n_rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k,a\nTotal,7\np,1\nq,2\nr,4\n", "first row .*Remove it"),
        ("k,a\np,1\nq,2\nOslo Total,3\nr,4\nLima Total,4\nGrand Total,7\n", "subtotals. Remove"),
    ],
)
def test_totals_among_the_rows(convert_text, text, message):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, "x.csv")
    lines = [line for line in text.splitlines() if "Total" not in line]
    assert dense(convert_text("\n".join(lines), "x.csv")) == [[1], [2], [4]]


def test_sums_without_a_title(convert_text):
    text = "k,a,b\np,1,0.5\nq,2,0.25\nr,4,8\nWorld,7,8.75\n"
    with pytest.raises(daskload.InputError, match=r"line 5 .*sums.*'Total'"):
        convert_text(text, "x.csv")
    assert dense(convert_text(text.replace("World", "Total"), "x.csv")) == ROWS


@pytest.mark.parametrize(
    ("first", "body"),
    [
        ("400,410,420", "0.1,0.5,0.25\n0.3,0.2,0.1\n"),
        ("4000.5;3998.6", "0.1;0.5\n0.3;0.2\n"),
        ("2019,2020,2021", "1500,30,9000\n5,7,1\n"),
        ("400.5,410.2,420.7", "25.5,50.1,31\n40,28.5,33\n"),
        ("1,2,4", "0.5,1.5,9\n"),
        ("# Measured on Monday, by Ann", "1,2\n3,4\n"),
        ("# gain=2,offset=5", "1,2\n3,4\n"),
        ("# raw counts,not normalised", "1,2\n3,4\n"),
        ("# made by Ann", "1 2 3\n4 5 6\n"),
    ],
)
def test_a_first_line_that_could_be_names(convert_text, first, body):
    text, n_rows = f"{first}\n{body}", body.count("\n")
    with pytest.raises(daskload.InputError, match=r"line 1 .*header=True or header=False"):
        convert_text(text, "x.csv")
    named = convert_text(text, "x.csv", header=True)
    assert len(named) == n_rows
    assert first.endswith(named.feature_names[-1])
    bare = convert_text(text, "x.csv", header=False)
    assert (len(bare), bare.feature_names) == (n_rows + (not first.startswith("#")), None)


@pytest.mark.parametrize("names", ["time (s), mass (kg)", "sepal length,sepal width", "x, y"])
def test_numpys_header_is_still_names(convert_text, names):
    dataset = convert_text(f"# {names}\n1,2\n3,4\n", "x.csv")
    assert dataset.feature_names == [name.strip() for name in names.split(",")]


def test_a_comment_above_a_header(convert_text):
    dataset = convert_text("# plate, 7\nwell,a\np,1\nq,2\n", "x.csv")
    assert (dense(dataset), dataset.row_names) == ([[1], [2]], ["p", "q"])


def test_one_line_is_not_taken_for_a_header(convert_text):
    assert dense(convert_text("True,False\n", "x.csv")) == [[1, 0]]
    keywords = {"columns": "2", "label_columns": "0"}
    with pytest.raises(daskload.InputError, match="header=False"):
        convert_text("cat,Oslo,2.5\n", "x.csv", **keywords)
    assert dense(convert_text("cat,Oslo,2.5\n", "x.csv", header=False, **keywords)) == [[2.5]]


FRAME = pd.DataFrame({"a": [1234.5, 0, -2.5e-9], "b": [1, 2, 3], "w": [0.125, None, 1e22]})


@pytest.mark.parametrize(
    ("delimiter", "keywords"), [(";", {}), ("\t", {"decimal": ","}), (",", {"decimal": ","})]
)
def test_decimal_commas_as_pandas_writes_them(convert_text, delimiter, keywords):
    text = FRAME.assign(k="v1.5, new").to_csv(sep=delimiter, decimal=",", index=False)
    dataset = convert_text(text, "x.csv", fields=["w", "k"], dtype="float64", **keywords)
    assert dense(dataset) == FRAME[["a", "b"]].to_numpy().tolist()
    np.testing.assert_array_equal(dataset.table("w")["w"], FRAME.w)
    assert list(dataset.fields["k"].categories) == ["v1.5, new"]


@pytest.mark.parametrize(
    "text",
    ["a;b\n1.234,5;2.000\n", "a;b\n1\u00a0234,5;2\u202f000\n", 'a,b\n"1,234.5","2,000"\n'],
)
def test_thousands_beside_a_decimal_mark(convert_text, text):
    assert dense(convert_text(text, "x.csv")) == [[1234.5, 2000]]


@pytest.mark.parametrize(
    ("text", "decimal", "rows"),
    [
        ("a;b\n1,250;2\n", ",", [[1.25, 2]]),
        ("a;b\n1,250;2\n", ".", [[1250, 2]]),
        ("a;b\n1.250;2,5\n", ",", [[1250, 2.5]]),
        ("a\tb\n3,25\t2\n", ",", [[3.25, 2]]),
        ("x\n1,5\n2\n", ",", [[1.5], [2]]),
    ],
)
def test_marks_that_are_in_doubt(convert_text, text, decimal, rows):
    with pytest.raises(daskload.InputError, match=f'line 2 .*decimal="{decimal}"'):
        convert_text(text, "x.csv")
    assert dense(convert_text(text, "x.csv", decimal=decimal)) == rows


def test_a_point_that_is_no_thousands_separator(convert_text):
    with pytest.raises(daskload.InputError, match=r"holds '1\.5'"):
        convert_text("a;b\n1.5;2,5\n", "x.csv", decimal=",")


def test_a_file_takes_its_marks_from_the_others(tmp_path):
    (tmp_path / "1.csv").write_text("a;b\n0,5;1\n")
    (tmp_path / "2.csv").write_text("A;B\n1,250;1\n")
    assert dense(daskload.convert(tmp_path / "*.csv", tmp_path / "out")) == [[0.5, 1], [1.25, 1]]


@pytest.mark.parametrize("delimiter", [":", "\x01", "~"])
def test_a_delimiter_that_is_given(convert_text, delimiter):
    text = f"a,1{delimiter}b\n1{delimiter}2\n"
    dataset = convert_text(text, "x.csv", delimiter=delimiter)
    assert (dense(dataset), dataset.feature_names) == ([[1, 2]], ["a,1", "b"])


def test_the_marks_on_the_command_line(tmp_path):
    (path := tmp_path / "x.csv").write_text("a\tday\n1,5\t01/02/2026\n")
    flags = ["--delimiter", r"\t", "--decimal", ",", "--field", "day=time=day,format=%d/%m/%Y"]
    result = CliRunner().invoke(convert, [str(path), str(tmp_path / "out"), *flags])
    assert result.exit_code == 0, result.output
    dataset = daskload.open_dataset(tmp_path / "out")
    assert (dense(dataset), str(dataset.table("day")["day"][0])) == ([[1.5]], "2026-02-01")


@pytest.mark.parametrize("keywords", [{"delimiter": "::"}, {"delimiter": "1"}, {"decimal": ";"}])
def test_marks_that_cannot_be(convert_text, keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} must be"):
        convert_text("a\n1\n", "x.csv", **keywords)


NOTES = ["one\ntwo", 'a "b"\n\n# c,7\n9,"d"', "plain", "x\r\ny", '5" disk', "1,2\n3,4\n5,6"] * 3


@pytest.mark.parametrize(
    ("name", "range_bytes", "keywords"),
    [
        ("x.csv", None, {}),
        ("x.csv", 5, {"lineterminator": "\r\n"}),
        ("x.csv", 64, {"sep": ";", "quoting": 1}),
        ("x.tsv.gz", None, {"sep": "\t"}),
    ],
)
def test_line_breaks_within_cells(tmp_path, monkeypatch, name, range_bytes, keywords):
    monkeypatch.setattr("daskload.formats.text.files._LOCAL_CHUNK_BYTES", 16)
    frame = pd.DataFrame({"note": NOTES, "net\nprice": range(len(NOTES))})
    frame.to_csv(tmp_path / name, index=False, **keywords)
    fields = {"note": {"text": "note"}}
    dataset = daskload.convert(
        tmp_path / name, tmp_path / "o", fields=fields, range_bytes=range_bytes
    )
    assert dataset.table("note")["note"].to_pylist() == NOTES
    assert (dense(dataset), dataset.feature_names) == (
        frame.iloc[:, 1:].values.tolist(),
        ["net\nprice"],
    )


@pytest.mark.parametrize("range_bytes", [6, None])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,k\n1,"x\ny"\nz,w\n', "line 4 .*holds 'z'"),
        ('a,k\n1,p\n2,"x\n3,"y\n4,q\n', "line 3 .*none closes"),
        ('a\tk\n1\tp\n2\t"x\n3\ty"\n4\tq\n', "line 3 .*none closes"),
    ],
)
def test_stray_quotes_swallow_no_rows(convert_text, text, message, range_bytes):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, "x.csv", fields=["k"], range_bytes=range_bytes)


def test_quotes_after_a_space_and_in_a_comment(convert_text):
    text = 'a, k\n1, "p, q"\n# see,"this\n2, "open\n3, r\n'
    dataset = convert_text(text, "x.csv", fields=["k"])
    assert dataset.table("k")["k"].to_pylist() == ["p, q", '"open', "r"]


@pytest.mark.parametrize(("name", "pack"), [("x.csv", bytes), ("x.csv.gz", gzip.compress)])
def test_lines_that_end_in_a_carriage_return(convert_text, name, pack):
    text = b"# a note\rk,a,b\rp,1,0.5\rq,2,0.25\rr,4,8\r"
    assert dense(convert_text(pack(text), name, range_bytes=7)) == ROWS
    with pytest.raises(daskload.InputError, match=r"line 4 .*holds 'x'"):
        convert_text(pack(text.replace(b"0.25", b"x")), name)


def test_a_column_matches_in_any_case_if_only_one_does(convert_text):
    text = "PRICE,Class,SHOP,n,N,Ab,AB\n1.5,cat,p,1,2,3,4\n"
    dataset = convert_text(
        text, "x.csv", columns=["price", "N"], label_columns="class", fields=["shop"]
    )
    assert (dense(dataset), dataset.feature_names) == ([[1.5, 2]], ["price", "N"])
    assert (label_lists(dataset), list(dataset.fields["shop"].categories)) == ([[0]], ["p"])
    with pytest.raises(daskload.InputError, match="no column 'ab'"):
        convert_text(text, "x.csv", columns="ab")


@pytest.mark.parametrize("range_bytes", [5, None])
def test_a_gap_between_named_rows(convert_text, range_bytes):
    text = "k,a,b\np,1,0.5\n,,\nq,2,0.25\nr,4,8\n"
    assert dense(convert_text(text, "x.csv", range_bytes=range_bytes)) == ROWS


@pytest.mark.parametrize("template", ["{},1,2\n", "1\t2\t{}\n"])
def test_a_named_column_that_is_empty_at_first(convert_text, template):
    column = "0" if template.startswith("{") else "2"
    text = template.format("") * 1200 + template.format("late")
    dataset = convert_text(text, "x.csv", fields={"k": column})
    assert dataset.table("k")["k"].to_pylist() == [None] * 1200 + ["late"]


CRITEO = "0\t1\t\t68fd1e64\t80e26c9b\n1\t2\t0\t05db9164\t\n0\t\t-1\t68fd1e64\tf0cf0024\n"


@pytest.mark.parametrize(
    ("name", "text", "look"),
    [
        ("train.txt", CRITEO, 'table with tabs.*format="csv"'),
        ("iris.data", "5.1,3.5,setosa\n", 'table with commas.*format="csv"'),
        ("clicks.json", '[{"a": 1, "b": 2}]\n', "one JSON array.*jq -c"),
        ("train.vw", "1 |words red shoe |n price:0.5\n", "Vowpal Wabbit.*format="),
        ("train", "-1 2.0 'id7| price:.23 sqft:.25\n", "Vowpal Wabbit.*format="),
        ("train.txt", "2 3 4\n0,1 0:1\n2 1:1\n", 'Extreme.*format="xc"'),
    ],
)
@pytest.mark.parametrize("keywords", [{}, {"columns": ["1"]}])
def test_a_file_whose_name_does_not_tell_its_format(convert_text, name, text, look, keywords):
    with pytest.raises(daskload.InputError, match=f"{name}.*looks like .*{look}"):
        convert_text(text, name, **keywords)


def test_the_cure_for_criteo(convert_text):
    columns = {"hash": ["3", "4"], "n_columns": 99}
    dataset = convert_text(CRITEO, "train.txt", format="csv", columns=columns, label_columns="0")
    assert label_lists(dataset) == [[0], [1], [0]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"hash": {}, "n_columns": 8}, "some columns, each once"),
        (["a", {"text": "b"}], "Columns are a list of names, or"),
        ([["a", "b"]], "is neither"),
        ({"indices": ["a", "b"]}, "one column's name"),
        ({"a", "b"}, "need an order"),
    ],
)
def test_columns_that_have_no_meaning(convert_text, columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert_text("a,b\n1,2\n", "x.csv", columns=columns)


@pytest.mark.parametrize("gap", [0.5, np.nan])
def test_a_wide_vector_costs_no_more_calls_than_a_narrow_one(convert_text, monkeypatch, gap):
    calls, columns = [], Cells.columns
    monkeypatch.setattr(Cells, "columns", lambda *a, **k: calls.append(1) or columns(*a, **k))
    counts = []
    for width in (4, 400):
        values = np.arange(3.0 * width).reshape(3, width)
        values[1, 2] = gap
        frame = pd.DataFrame(values).add_prefix("c").astype({"c1": int}).assign(x=1)
        frame.to_csv(text := io.StringIO(), index=False)
        calls.clear()
        dataset = convert_text(text.getvalue(), "x.csv", fields={"v": list(frame)[-2::-1]})
        counts.append(len(calls))
        np.testing.assert_array_equal(dataset.table("v")["v"].to_pylist(), values[:, ::-1])
    assert 0 < counts[1] <= counts[0]


@pytest.mark.parametrize("cells", [["15.03.2026", "16.03.2026"], ["1.3.26", "10.0.0.1"]])
@pytest.mark.parametrize("decimal", [None, ","])
def test_points_in_dates_beside_decimal_commas(convert_text, cells, decimal):
    text = f"day;x\n{cells[0]};1,5\n{cells[1]};2,5\n"
    dataset = convert_text(text, "a.csv", fields=["day"], decimal=decimal)
    assert (dense(dataset), dataset.table()["day"].to_pylist()) == ([[1.5], [2.5]], cells)
    with pytest.raises(ValueError, match=r"'format': '%d\.%m\.%Y'"):
        dataset.where([("day", "<", cells[0])])


@pytest.mark.parametrize("seed", range(12))
def test_a_class_that_is_called_like_a_total_keeps_its_rows(convert_text, seed):
    rng = np.random.default_rng(seed)
    shape, density = [((40, 300), 0.02), ((5, 3), 0.5)][seed % 2]
    table = pd.DataFrame((rng.random(shape) < density).astype(int)).add_prefix("g")
    classes = np.where(np.arange(len(table)) < len(table) // 2, "AML", "ALL")
    table.insert(0, "dx", classes[:: 1 if seed % 4 < 2 else -1])
    dataset = convert_text(table.to_csv(index=False), "x.csv", label_columns="dx")
    assert dense(dataset) == table.drop(columns="dx").to_numpy().tolist()


def test_a_word_that_is_called_like_a_total_stays(convert_text):
    text = "term,d1,d2,d3,d4\napple,1,0,0,2\nbank,0,3,1,0\nsale,0,1,0,0\ntotal,1,0,4,0\n"
    assert convert_text(text, "x.csv", transpose=True).feature_names[-1] == "total"


@pytest.mark.parametrize(
    "text",
    [
        "n,a,b\np,1,2\nq,4,3\nTotal,5,99\n",
        "n,a,b\nACTB,10,20\nGAPDH,40,30\nMAX,7,9\nTotal,57,59\n",
        "n,a,b,All\np,1,3,2.5\nq,4,8,5\nAll,3,4.2,3.9\n",
    ],
)
def test_totals_that_do_not_add_up_are_refused(convert_text, text):
    with pytest.raises(daskload.InputError, match="seems to hold totals"):
        convert_text(text, "x.csv")
    rows = text.splitlines()[:-1]
    assert len(convert_text("\n".join(rows), "x.csv")) == len(rows) - 1


@pytest.mark.parametrize(
    ("text", "keywords", "cells"),
    [
        ('x,price,c\n1,"1,200.50",101 205\n2,3.5,310 400\n', {}, ["101 205", "310 400"]),
        ("x;c\n1,5;192.168.100.200\n2;1.100\n", {"decimal": ","}, ["192.168.100.200", "1.100"]),
    ],
)
@pytest.mark.parametrize("kind", ["text", "category"])
def test_thousands_marks_leave_text_alone(convert_text, text, keywords, cells, kind):
    dataset = convert_text(text, "x.csv", columns="x", fields={"c": {kind: "c"}}, **keywords)
    assert dataset.table()["c"].to_pylist() == cells


def test_times_with_fractions(convert_text):
    times = convert_text("x;t\n1,5;2024-01-01 10:00:00.125\n", "x.csv", fields=["t"]).table()["t"]
    assert times.to_pylist() == [pd.Timestamp("2024-01-01 10:00:00.125")]
    cells = ["2024-01-01 10:00:00.0000000", "9999-12-31 23:59:59.9999999"]  # which no unit holds
    far = convert_text(f"x,t\n1,{cells[0]}\n2,{cells[1]}\n", "x.csv", fields=["t"])
    assert far.table()["t"].to_pylist() == cells
    days = convert_text("x,t\n1,2024-01-01\n2,9999-12-31\n", "x.csv", fields=["t"])
    assert days.fields["t"].dtype == "datetime64[D]"
