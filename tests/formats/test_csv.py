"""CSV as its writers save it. `fuzz_layouts.py` combines such layouts at random."""

import io

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_same, dense, label_lists, random_matrix
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from(",;\t"), st.booleans(), st.integers(20, 300))
def test_csv_against_pandas_writer(convert_text, seed, delimiter, index, range_bytes):
    matrix = random_matrix(8, 3, per_row=2, seed=seed, dtype="float64")
    table = pd.DataFrame(matrix.toarray(), columns=["a", "b, c", "d"]).assign(y=np.arange(8) % 3)
    text = table.to_csv(sep=delimiter, index=index)
    dataset = convert_text(
        text, "x.csv", label_columns="y", dtype="float64", range_bytes=range_bytes
    )
    assert_same(dataset.to_scipy()[0], matrix)
    assert label_lists(dataset) == [[row % 3] for row in range(8)]
    assert dataset.feature_names == ["a", "b, c", "d"]


@pytest.mark.parametrize(
    "text",
    [
        "1,0\n0,2.5",
        '\ufeff"1", 0\r\n\r\n0 ,25D-1\r\n',
        "1 0\n0 2.5\n",
        "1,0\n  \n0,2.5\n ",
        "\na;b\n1;0\n0;2.5\n",
    ],
)
def test_untidy_csv(convert_text, text):
    for range_bytes in (1, None):
        assert dense(convert_text(text, "x.csv", range_bytes=range_bytes)) == [[1, 0], [0, 2.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,\n", r"line 4 .*Column 'b' holds ''"),
        ("a,b\n1,2\n \n3\n", "line 4 .*has 1 fields"),
        ("a\tb\n1,5\t2\n", "decimal comma"),
        ("1,NA\n1,2\n", "header=True or header=False"),
        ("0,1,2\n5,6,7\n", "header=True or header=False"),
        ("NA,NA\n1,2\n", "header=True or header=False"),
        ("0\n1.5\n", "header=True or header=False"),
        ("a\n1\n\n3\n", "line 3 .*empty field"),
        ("1,0x10\n", "not a number"),
        ("1,1e999\n", "too large"),
        ("1,2\n3,4\r5,6\n", "carriage return"),
    ],
)
def test_csv_refusals(convert_text, text, message):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, "x.csv")


def test_csv_columns_by_number_and_labels_as_indicators(convert_text):
    dataset = convert_text("0,1,2\n0,1,7\n1,1,8\n", "x.csv", header=True, label_columns=[0, 1])
    assert (dense(dataset), label_lists(dataset)) == ([[7], [8]], [[1], [0, 1]])


def test_mistakes_that_would_give_other_data(convert_text, tmp_path):
    with pytest.raises(TypeError, match="header is True, False, or a list"):
        convert_text("0,1\n2,3\n", "x.csv", header=0)
    with pytest.raises(daskload.InputError, match="several columns named 'a'"):
        convert_text("a,a\n2,3\n", "x.csv", columns="a")
    (tmp_path / "y.csv").write_text("y\n2\n0\n")
    stored = convert_text(
        "Unnamed: 0,a\n0,5\n1,6\n", "x.csv", labels=tmp_path / "y.csv", label_format="csv"
    )
    assert (dense(stored), label_lists(stored)) == ([[5], [6]], [[2], [0]])


VALUES, NAMES, CELLS = [[1, 0, 2.5], [0, 3, 0]], ["7SK", "b, c", 'say "d"'], ["AA-1", "#x y"]
FRAME = pd.DataFrame(VALUES, CELLS, NAMES)


def saved_by_numpy(**keywords):
    np.savetxt(file := io.StringIO(), VALUES, **keywords)
    return file.getvalue()


@pytest.mark.parametrize(
    ("text", "names", "cells"),
    [
        (FRAME.to_csv(), NAMES, CELLS),
        (FRAME.to_csv(sep=" "), NAMES, CELLS),
        (FRAME.to_csv(sep="|", index_label="cell"), NAMES, CELLS),
        (FRAME.to_csv(sep="\t", index_label=False), NAMES, CELLS),
        (FRAME.to_csv(quoting=1, lineterminator="\r\n"), NAMES, CELLS),
        (FRAME.set_axis([17, 4]).to_csv(), NAMES, ["17", "4"]),
        (FRAME.reset_index(drop=True).to_csv(), NAMES, None),
        (pd.DataFrame(VALUES).to_csv(), ["0", "1", "2"], None),
        (pd.DataFrame(VALUES, ["p", "q"], list("abc")).to_string(), list("abc"), ["p", "q"]),
        (pl.from_pandas(FRAME).write_csv(include_bom=True), NAMES, None),
        (saved_by_numpy(), None, None),
        (saved_by_numpy(fmt="%8.2f", header="a b c", footer="the end"), list("abc"), None),
        (saved_by_numpy(delimiter=",", header="Run 7, again\na,b,c"), list("abc"), None),
        (saved_by_numpy(delimiter=",", header="made today"), None, None),
        ('"7SK" "b, c" "say \\"d\\""\n"AA-1" 1 0 2.5\n"#x y" 0 3 0\n', NAMES, CELLS),  # R
        ('"a" "b" "c"\n"1" 1 0 2.5\n"2" 0 3 0\n', list("abc"), None),
        ('"7","8","9"\n1,0,2.5\n0,3,0\n', list("789"), None),
        ("sep=;\na,1;b;c\n1;0;2.5\n0;3;0\n", ["a,1", "b", "c"], None),
        ("Plate 1,,,,\n,,,,\n,a,b,c,\n,1,0,2.5,\n,0,3,0,\n,,,,\n,,,,\n", list("abc"), None),
        ("Date:\t2024\n\na\tb\tc\n1\t0\t2.5\t\n0\t3\t0\t\n", list("abc"), None),
        ("a , b , c\nTRUE , false , 2.5\nFalse , 3 , -0.0\n", list("abc"), None),
        ("cell1,1,0,2.5\ncell2,0,3,0\n", None, ["cell1", "cell2"]),
        ("a x\tb\tc\np\t1\t0\t2.5\nq\t0\t3\t0\n", ["a x", "b", "c"], ["p", "q"]),
        ("# of rooms,b,c\n1,0,2.5\n# 9,9,9\n0,3,0\n", ["# of rooms", "b", "c"], None),
        ("#id,a,b,c\np,1,0,2.5\n# a note, with a comma\nq,0,3,0\n", list("abc"), ["p", "q"]),
        ("word,a,b,c\n##ing,1,0,2.5\n# x,0,3,0\n", list("abc"), ["##ing", "# x"]),
        ("# made today\n##s1,1,0,2.5\n##s2,0,3,0\n", None, ["##s1", "##s2"]),
        ("#a1,1,0,2.5\n#a2,0,3,0\n", None, ["#a1", "#a2"]),
        ("word a b c\nthe 1 0 2.5\n# 0 3 0\n", list("abc"), ["the", "#"]),
        ("#OTU ID\ta\tb\tc\np\t1\t0\t2.5\nq\t0\t3\t0\n", list("abc"), ["p", "q"]),
    ],
)
def test_layouts(convert_text, text, names, cells):
    header = True if text == pd.DataFrame(VALUES).to_csv() else None
    dataset = convert_text(text, "x.csv", range_bytes=16, header=header)
    assert (dense(dataset), dataset.feature_names, dataset.row_names) == (VALUES, names, cells)


@pytest.mark.parametrize(
    ("text", "message", "cure", "rows"),
    [
        ("0,1\n5,6\n", "header=True", {"header": True}, [[5, 6]]),
        ("0,1\n5,6\n", "header=False", {"header": False}, [[0, 1], [5, 6]]),
        ("land,2020,2021\nMali,1,2\nPeru,3,4\n", "header=True", {"header": True}, [[1, 2], [3, 4]]),
        ("gene,0,0\nTP53,1,2\nCd4,3,4\n", "header=True", {"header": True}, [[1, 2], [3, 4]]),
        ('"0","1"\n"5","6"\n', "header=True", {"header": True}, [[5, 6]]),
        ("sample,400,401\ns1,1,0\n", "header=True", {"header": True}, [[1, 0]]),
        ("#OTU ID\t7\t8\np\t1\t2\nq\t3\t4\n", "header=True", {"header": True}, [[1, 2], [3, 4]]),
        (",,a\n0,7,1\n0,8,2\n", "several indexes.*columns=", {"columns": "a"}, [[1], [2]]),
        ("k,a\nx,1\nx,2\n", "label_columns=", {"label_columns": "k"}, [[1], [2]]),
        ("k,a\nx,1\nx,2\n", "fields=", {"fields": ["k"]}, [[1], [2]]),
        ("k,a\n5%,1\n6%,2\n", "columns=", {"columns": "a"}, [[1], [2]]),
        ("k,a\n1x,1\n", "columns=", {"columns": "a"}, [[1]]),
        ("a,\n" + "1,\n" * 1000 + "1,2\n", "line 1002 .*columns=", {"columns": "a"}, [[1]] * 1001),
    ],
    ids=range(13),
)
def test_a_keyword_cures(convert_text, text, message, cure, rows):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, "x.csv")
    assert dense(convert_text(text, "x.csv", **cure)) == rows


@pytest.mark.parametrize(
    ("text", "message", "mended"),
    [
        ("x\n1,5\n2,5\n", "line 2 .*decimal commas", "x\n1.5\n2.5\n"),
        ("Results\n7\t1.5\n3\t2.5\n", "start a note with '# '", "# Results\n7\t1.5\n3\t2.5\n"),
        ("x\n7\t1.5\n3\t2.5\n", "give row names a header", "\tx\n7\t1.5\n3\t2.5\n"),
        ("a,b\n1,2\n,\n3,4\n", "line 3 .*empty field", "a,b\n1,2\n0,nan\n3,4\n"),
        ("a,b\n1,2\n#N/A,4\n", "line 3 .*holds '#N/A'", "a,b\n1,2\n3,4\n"),
        ('k,b\n"x,2\nz,4\n', "line 2 .*none closes", 'k,b\n"x",2\nz,4\n'),
        ("a,b\n1,2\n# c\r3,4\n", "carriage return", "a,b\n1,2\n# c\n3,4\n"),
        ("t,u,\ns,C,V\n1,2,3\n", "line 2 .*Remove a line of units", "t,u,\n1,2,3\n"),
        ("a,b\n1,2\x1e\n3,4\n", "control character", "a,b\n1,2\n3,4\n"),
    ],
)
def test_an_edit_cures(convert_text, text, message, mended):
    with pytest.raises(daskload.InputError, match=message):
        convert_text(text, "x.csv")
    assert len(convert_text(mended, "x.csv")) == mended.count("\n") - 1 - mended.count("# c")


def test_genes_by_cells_stack_by_cell(tmp_path):
    counts = random_matrix(9, 50, per_row=9, seed=1).ceil().toarray()
    frame = pd.DataFrame(counts, [f"cell{n}" for n in range(9)], [f"g{n % 40}" for n in range(50)])
    frame[:4].T.to_csv(tmp_path / "1.csv")
    frame[4:].T.to_csv(tmp_path / "2.tsv.gz", sep="\t", index_label="gene")
    paths = [tmp_path / "1.csv", tmp_path / "2.tsv.gz"]
    dataset = daskload.convert(paths, tmp_path / "out", transpose=True, range_bytes=99)
    assert (dense(dataset), dataset.row_names) == (counts.tolist(), list(frame.index))
    assert dataset.feature_names == list(frame.columns)
    with pytest.raises(ValueError, match="Pass labels= apart"):
        daskload.convert(paths, tmp_path / "y", transpose=True, label_columns="g1")
    assert daskload.convert(paths, tmp_path / "y", transpose=True, labels=range(9)).n_labels == 9
    frame[4:].T[::-1].to_csv(paths[1])
    with pytest.raises(daskload.InputError, match="does not name the same features"):
        daskload.convert(paths, tmp_path / "other", transpose=True)


def test_a_folder_of_parts(tmp_path, caplog):
    (folder := tmp_path / "job").mkdir()
    parts = {"part-00000.csv": "a,b\n1,2\n", "part-00001.csv": "", "part-00002.csv": "a,b\n"}
    others = {"part-00010.csv": "a,b\n3,4\n", "_SUCCESS": "", ".part-00000.csv.crc": "x"}
    for name, text in (parts | others).items():
        (folder / name).write_text(text)
    for number, source in enumerate([folder, folder / "*"]):
        assert dense(daskload.convert(source, tmp_path / str(number))) == [[1, 2], [3, 4]]
    (folder / "merged.csv").write_text("a,b\n1,2\n3,4\n")
    assert len(daskload.convert(folder, tmp_path / "parts alone")) == 2
    assert "merged.csv is not named like the parts" in caplog.text
    assert len(daskload.convert(folder / "*.csv", tmp_path / "all")) == 4


def test_a_spark_stream_gives_its_committed_files(tmp_path):
    (log := tmp_path / "job/_spark_metadata").mkdir(parents=True)
    for name in "abc":
        (log.parent / f"part-0-{name}.csv").write_text(f"{ord(name)},1\n")
    for name, part in {"9.compact": "a", "10": "c", ".11.tmp": "b"}.items():
        (log / name).write_text(f'v1\n{{"path":"hdfs://x/part-0-{part}.csv","action":"add"}}')
    assert dense(daskload.convert(log.parent, tmp_path / "out")) == [[97, 1], [99, 1]]


def test_files_that_only_share_a_folder_need_their_format(tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in ("test.csv", "train.csv"):
        (folder / name).write_text("a\n1\n")
    with pytest.raises(daskload.InputError, match="format="):
        daskload.convert(folder, tmp_path / "out")
    assert len(daskload.convert(folder, tmp_path / "out", format="csv")) == 2


MIXED = pd.DataFrame(
    {"x": [1, 2, 3], "count": [2**60, -4, 0], "late": [1, 2, 2.5], "gap": [0.5, None, 1]}
    | {"flag": [True, False, True], "shop": ["b, é", None, "NA"], "zip": ["007", "12", "9"]}
)


@pytest.mark.parametrize("writer", ["pandas", "Polars", "DuckDB"])
def test_fields_take_the_type_that_suits_the_whole_column(tmp_path, writer):
    path = tmp_path / "x.csv"
    {
        "pandas": lambda: MIXED.to_csv(path, index=False, float_format="%g"),
        "Polars": lambda: pl.from_pandas(MIXED).write_csv(path),
        "DuckDB": lambda: duckdb.from_df(MIXED).write_csv(str(path)),
    }[writer]()
    fields = {name: name for name in MIXED.columns[1:]} | {"zip": {"category": "zip"}}
    converted = daskload.convert(path, tmp_path / "a", fields=fields, range_bytes=20)
    bare = daskload.convert(path, tmp_path / "b", columns="x")
    for dataset in (converted, daskload.add_fields(bare, path, fields=fields)):
        found = dataset.table(list(fields)).to_pandas()[list(fields)]
        expected = MIXED[list(fields)].astype({"shop": "category", "zip": "category"})
        pd.testing.assert_frame_equal(found, expected)
        assert dataset.feature_names == ["x"]


def test_the_missing_text_of_r_and_of_hive(convert_text):
    text = '"a","k"\n1,"NA"\n2,NA\n3,"US"\n4,\\N\n'
    dataset = convert_text(text, "x.csv", fields=["k"], label_columns="k")
    assert dataset.table("k")["k"].to_pylist() == ["NA", None, "US", None]
    assert label_lists(dataset) == [[0], [], [1], []]


@pytest.mark.parametrize(("cell", "cause"), [("1,500", "commas"), ("9" * 19, "too long")])
def test_numbers_that_a_field_could_spoil(convert_text, cell, cause):
    with pytest.raises(daskload.InputError, match=f"{cause}.*'text': 'k'"):
        convert_text(f"a;k\n1;{cell}\n", "x.csv", fields=["k"])
    dataset = convert_text(f"a;k\n1;{cell}\n", "x.csv", fields={"k": {"text": "k"}})
    assert dataset.table("k")["k"].to_pylist() == [cell]


@pytest.mark.parametrize("names", [["T cell", "B cell", "T cell"], ["c 1", "c 2", "c 1"]])
def test_one_column_of_phrases(convert_text, tmp_path, names):
    pd.DataFrame({"cell type": names}).to_csv(path := tmp_path / "y.csv", index=False)
    dataset = convert_text("5\n6\n7\n", "x.csv", labels=path, label_columns="cell type")
    assert [dataset.label_names[label] for [label] in label_lists(dataset)] == names
    assert daskload.add_fields(dataset, path).table()["cell type"].to_pylist() == names


def test_added_fields_match_by_id_and_never_against_row_names(convert_text, tmp_path, caplog):
    dataset, path = convert_text(FRAME.to_csv(), "x.csv"), tmp_path / "meta.csv"
    meta = pd.DataFrame({"age": [40, 30]}, CELLS[::-1])
    for table in (meta, meta.reset_index()[["age", "index"]]):
        table.to_csv(path)
        with pytest.raises(daskload.InputError, match="row names in another order"):
            daskload.add_fields(dataset, path)
    ids = dataset.table("row_name").to_pandas().set_index("row_name")
    meta.join(ids).to_csv(path)
    assert daskload.add_fields(dataset, path).table("age")["age"].to_pylist() == [30, 40]
    assert not caplog.text


@pytest.mark.parametrize("mark", ";\t")
def test_a_mark_in_every_line_of_names_is_not_the_delimiter(convert_text, mark):
    dataset = convert_text(f"cell,T,x{mark}y\na{mark}b,2,0\nc{mark}d,1,3\n", "input.csv")
    assert dataset.to_scipy()[0].toarray().tolist() == [[2, 0], [1, 3]]
    assert dataset.feature_names == ["T", f"x{mark}y"]


@pytest.mark.parametrize("odd", ["5", "-0", "007", "+7", " 8 ", '"9"', "NA", str(2**63 - 1)])
def test_integers_are_the_same_whether_or_not_their_chunk_is_plain(convert_text, odd):
    cells = ["0", "-12", "", "123456789012345678", "-987654321"] * 30 + [odd]
    text = "x,n\n" + "".join(f"1,{cell}\n" for cell in cells)
    fields = {"n": {"number": "n", "fill": -1}}
    dataset = convert_text(text, "x.csv", fields=fields, range_bytes=900)
    expected = [int(cell.strip('"')) if cell not in ("", "NA") else -1 for cell in cells]
    assert dataset.table()["n"].to_pylist() == expected
