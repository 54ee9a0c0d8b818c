"""How rows are split into cells and typed, and files with tabs whose writer quotes nothing."""

import csv
import io
import re

import numpy as np
import pyarrow as pa
import pytest
from helpers import label_lists
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload
from daskload.formats.text import cells
from daskload.formats.text.cells import CellKind

PIECES = ["0", "7", "10", "9" * 17, "-", "+", ".", ".0", ",", "e", "D", "f", "x", " ", "NA", "inf"]
PIECES += ["null", "TRUE", "?", "\\N", "é", "2024-01-31", "T10:00", "Z"]
CELLS = st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=30)
PADDING = ["1" * 70]  # cells that have so many bytes after them are read in another way


def kind_by_patterns(cell):
    if cell.strip().lower() in cells.MISSING:
        return 0
    flags = re.IGNORECASE | re.ASCII
    kinds = (k for k, p in cells._PATTERNS.items() if re.fullmatch(p, cell.strip(), flags))
    return next(kinds, CellKind.TEXT)


@settings(max_examples=150)
@given(CELLS)
def test_kernels_agree_with_the_patterns_and_with_python(texts):
    texts = texts + PADDING + texts
    kinds = cells.plain_kinds(pa.array(texts, pa.large_string())).tolist()
    for text, kind in zip(texts, kinds, strict=True):
        expected = kind_by_patterns(text)
        assert kind == expected or (kind == CellKind.UNSURE and expected != CellKind.WHOLE_FLOAT)
    for type, parse, allowed in (
        (pa.int64(), int, (0, CellKind.INTEGER)),
        (pa.float64(), float, (0, CellKind.INTEGER, CellKind.WHOLE_FLOAT, CellKind.FLOAT)),
    ):
        some = [text for text in texts if kind_by_patterns(text) in allowed] * 20
        numbers = [parse(t.replace("D", "e")) if kind_by_patterns(t) else None for t in some]
        assert cells.typed(pa.array(some, pa.large_string()), type).to_pylist() == numbers


def texts_of(convert_text, text, **keywords):
    fields = {"text": {"text": "text"}}
    dataset = convert_text(text, "x.tsv", columns="n", fields=fields, **keywords)
    return dataset.table("text")["text"].to_pylist()


@settings(max_examples=20)
@given(
    st.lists(st.text('ab ,;"\né#', max_size=40) | st.just("word " * 30), min_size=1, max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_cells_as_python_writes_them(convert_text, texts, delimiter, line_end):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator=line_end)
    writer.writerows([("n", "text", "m"), *((n, text, n) for n, text in enumerate(texts))])
    found = texts_of(convert_text, file.getvalue(), delimiter=delimiter, header=True)
    assert found == [text.strip() for text in texts]


RAW = ['"Hello" she said', '"never closed', "plain", '5" disk', '"a"b', 'ends in "', '"', "#tag"]
RAW += ['"in quotes"', "# one", 'say \\"hi\\" now', "Total"]


@pytest.mark.parametrize("range_bytes", [9, None])
@pytest.mark.parametrize("line", ["{n}\t{text}\n", "{text}\t{n}\n"])
@pytest.mark.parametrize(
    "texts", [RAW, RAW[1:] + RAW[:1], RAW[:1], ['"never closed', "b", "c"], ["a", RAW[-2]]]
)
def test_raw_text_between_tabs(convert_text, texts, line, range_bytes):
    rows = "".join(line.format(n=n * n % 7, text=text) for n, text in enumerate(texts))
    names = line.format(n="n", text="text")
    assert texts_of(convert_text, names + rows, range_bytes=range_bytes) == texts
    assert texts_of(convert_text, rows, header=names.split()) == texts


def test_one_stray_quote_does_not_make_a_quoted_file_raw(convert_text):
    text = 'n\ttext\n1\t"""a"" b"\n2\t"c ""d"""\n3\t"e" f\n'
    with pytest.raises(daskload.InputError, match=r"line 4 .*double it"):
        texts_of(convert_text, text)
    mended = text.replace('"e" f', '"""e"" f"')
    assert texts_of(convert_text, mended) == ['"a" b', 'c "d"', '"e" f']


def test_quotes_before_more_text_stay_between_commas(convert_text):
    assert texts_of(convert_text, 'n,text\n1,"a"b\n2,"c, d" e\n') == ['"a"b', '"c, d" e']


@pytest.mark.parametrize("first", ["#blessed day", "# one of them"])
def test_a_first_text_with_a_hash_is_no_comment(convert_text, first):
    text = f"{first}\tgood\nso dull\tbad\n#fail\tbad\n"
    keywords = {"columns": {"words": "text"}, "label_columns": "y", "header": ["text", "y"]}
    assert label_lists(convert_text(text, "x.tsv", **keywords)) == [[1], [0], [0]]


def test_a_last_text_is_no_line_of_totals(convert_text):
    text = "y\ttext\n1\tgood day\n0\tbad day\n1\tall\n"
    dataset = convert_text(text, "x.tsv", columns={"words": "text"}, label_columns="y")
    assert label_lists(dataset) == [[1], [0], [1]]


def test_whole_floats_are_still_seen_in_a_column_that_has_shown_text(tmp_path, monkeypatch):
    monkeypatch.setattr("daskload.formats.text.files._LOCAL_CHUNK_BYTES", 16)
    (tmp_path / "1.csv").write_text("x,version\n1,7.0\n")
    (tmp_path / "2.csv").write_text("x,version\n1,beta\n" + "1,3\n" * 20 + "1,8.0\n")
    fields = {"version": {"category": "version"}}
    dataset = daskload.convert(tmp_path / "*.csv", tmp_path / "out", fields=fields)
    assert list(dataset.fields["version"].categories) == ["3", "7.0", "8.0", "beta"]


@pytest.mark.parametrize("suffix", ["", ".0"])
def test_integer_categories_sort_as_numbers(convert_text, suffix):
    ids = np.random.default_rng(0).integers(-50, 500, 200).tolist()
    text = "x,id\n1,NA\n1,\n" + "".join(f"1,{id}{suffix}\n" for id in ids)
    dataset = convert_text(text, "x.csv", fields={"id": {"category": "id"}}, range_bytes=500)
    assert list(dataset.fields["id"].categories) == list(map(str, sorted(set(ids))))
    assert dataset.table("id")["id"].to_pylist() == [None, None, *map(str, ids)]
