"""JSON Lines as a source, against Python's own parser and the same table in Parquet."""

import gzip
import json
import math
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, dense, label_lists
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction import FeatureHasher

import daskload
from daskload import InputError
from daskload.formats.jsonl.arrays import column_of
from daskload.formats.jsonl.scanner import Scanner
from daskload.formats.text.files import SourceFile, TextChunk
from daskload.storage.location import Location


def lines(*records, **keywords):
    return "".join(json.dumps(record, **keywords) + "\n" for record in records)


def values_of(dataset, field):
    return dataset.table(field)[field].to_pylist()


@pytest.fixture
def read_column(convert_text):
    """Convert these values of the key x into a field, with a range for each line or so."""

    def read(values, spec="x"):
        text = lines(*({"one": 1} if x is ... else {"one": 1, "x": x} for x in values))
        return convert_text(text, "a.jsonl", columns=["one"], fields={"x": spec}, range_bytes=20)

    return read


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    """Scan some text for the columns of these names."""
    path = tmp_path_factory.mktemp("scan") / "a.jsonl"
    path.write_text("\n")
    location = Location.parse(path)

    def scan(text, names):
        chunk = TextChunk(np.frombuffer(bytearray(text.encode()), np.uint8), 0, 1)
        return Scanner(SourceFile(location, location.stamp()), names).scan(chunk)

    return scan


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5
)


@settings(max_examples=60)
@given(
    st.text().filter(lambda key: key.partition(".")[0] not in ("n", "junk")),
    st.lists(st.tuples(st.text(), st.floats(allow_nan=False), ANYTHING), min_size=1, max_size=4),
    st.booleans(),
)
def test_values_are_those_that_python_wrote(scan, key, rows, ensure_ascii):
    records = [{"junk": junk, key: text, "n": {"x": [x]}} for text, x, junk in rows]
    scanned = scan(lines(*records, ensure_ascii=ensure_ascii), [key, "n.x"])
    assert column_of(scanned, 0, pa.large_string()).to_pylist() == [row[0] for row in rows]
    assert column_of(scanned, 1, pa.list_(pa.float64())).to_pylist() == [[row[1]] for row in rows]


def test_a_line_is_accepted_only_if_python_accepts_it(scan):
    line = r'{"a": [1, -0.5e+3, {"b": null}], "c": "x\n\u00e9", "d": true, "e": {}, "f": -Infinity}'
    edits = ["", *'{}[],:"\\0.e- \tu']
    for place in range(len(line)):
        for edited in (line[:place] + new + line[place + n :] for new in edits for n in (0, 1)):
            try:
                json.loads(edited)
            except ValueError:
                with pytest.raises(InputError):
                    scan(edited, [])
            else:
                assert scan(edited, []).n_rows == 1


RECORDS = [
    {"user": f"u{n % 7}", "tags": [f"t{t}" for t in range(n % 3)], "y": "abc"[n % 3], "v": [n, 0.5]}
    | {"price": n / 4 if n > 50 else n, "at": f"2024-01-{n % 28 + 1:02}"}
    for n in range(60)
]
KEYWORDS = {
    "columns": [{"hash": ["user", "tags", "at"], "n_columns": 64}, "price", "v"],
    "label_columns": "y",
    "fields": ["user", "price", "v"],
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    pq.write_table(pa.Table.from_pylist(RECORDS), folder / "a.parquet")
    return daskload.convert(folder / "a.parquet", folder / "out", **KEYWORDS)


def assert_alike(found, expected):
    for ours, theirs in zip(found.to_scipy(), expected.to_scipy(), strict=True):
        assert_same(ours, theirs)
    assert found.label_names == expected.label_names
    assert found.table().equals(expected.table())


TEXT = lines(*RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", TEXT),
        ("a.ndjson", "\ufeff" + TEXT.replace("\n", "\r\n \r\n").rstrip()),
        ("a.json", lines(*RECORDS, separators=(",", ":"), sort_keys=True)),
        ("mac", TEXT.replace("\n", "\r")),
        ("a.json.gz", gzip.compress(("\ufeff" + TEXT).encode())),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_it_gives_what_parquet_does(convert_text, expected, name, content):
    assert_alike(convert_text(content, name, range_bytes=999, **KEYWORDS), expected)


@pytest.mark.integration
def test_on_processes(convert_text, expected):
    found = convert_text(TEXT, "a.jsonl", range_bytes=999, scheduler="processes", **KEYWORDS)
    assert_alike(found, expected)


def test_a_folder_of_parts_is_one_table(tmp_path, expected):
    folder = tmp_path / "parts"
    folder.mkdir()
    (folder / "part-0.json").write_text(lines(*RECORDS[:1]))
    (folder / "part-1.json").write_text("")
    (folder / "part-2.json").write_text(lines(*RECORDS[1:]))
    assert_alike(daskload.convert(folder, tmp_path / "out", **KEYWORDS), expected)


def test_notes_in_json_do_not_hide_a_csv_table(tmp_path):
    folder = tmp_path / "table"
    folder.mkdir()
    files = {"_SUCCESS": "", "a.json": '{"a": 1}', "b.json": '{"a": 2}', "rows.csv": "a,b\n3,4\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
    assert dense(daskload.convert(folder, tmp_path / "out")) == [[3, 4]]


def test_like_and_an_encoder_read_the_same(convert_text, tmp_path):
    train = convert_text(TEXT, "a.jsonl", **KEYWORDS)
    unlabelled = [{k: v for k, v in record.items() if k != "y"} for record in RECORDS[:1]]
    (tmp_path / "test.jsonl").write_text(lines(*unlabelled))
    test = daskload.convert(tmp_path / "test.jsonl", tmp_path / "test", like=train)
    assert dense(test) == dense(train)[:1]
    encoded = daskload.Encoder(train)(RECORDS)
    assert_same(encoded.features, train.to_scipy()[0])


@pytest.mark.parametrize(
    ("values", "spec", "expected"),
    [
        ([..., None, ..., "late"], "x", [None, None, None, "late"]),
        ([1, 2, 2.5, math.inf], "x", [1.0, 2.0, 2.5, math.inf]),
        ([2**63 - 1, -(2**63)], "x", [2**63 - 1, -(2**63)]),
        ([1, 2**64 - 1], "x", [1, 2**64 - 1]),
        ([2**60 + 1, math.nan], {"number": "x", "fill": 0}, [2**60 + 1, 0]),
        ([2**70, -1], {"text": "x"}, [str(2**70), "-1"]),
        ([7, "7", "007", math.nan], {"category": "x"}, ["7", "7", "007", None]),
        ([True, False], "x", [True, False]),
        ([None, None], "x", [None, None]),
        ([None, None], {"number": "x", "fill": 3}, [3.0, 3.0]),
        ([None, [1, 2], [0.5, None]], {"dense": "x", "fill": 0}, [[0, 0], [1, 2], [0.5, 0]]),
        (["2024-02-29"], "x", [date(2024, 2, 29)]),
        (["2024-02-29T10:00:00+02:00"], "x", [datetime(2024, 2, 29, 8, tzinfo=UTC)]),
        (["2024-02-29", "2024-02-30"], "x", ["2024-02-29", "2024-02-30"]),
        (["2024-02-29T10:00"], {"category": "x"}, ["2024-02-29T10:00"]),
        (["1/2/2024"], {"time": "x", "format": "%d/%m/%Y"}, [date(2024, 2, 1)]),
        (["12", "NA", ""], {"text": "x"}, ["12", "NA", ""]),
        (["cut \ud83d", "\ude00\U0001f600"], {"text": "x"}, ["cut \ufffd", "\ufffd\U0001f600"]),
    ],
)
def test_a_column_has_one_type_for_all_ranges(read_column, values, spec, expected):
    found = values_of(read_column(values, spec), "x")
    assert (found, type(found[-1])) == (expected, type(expected[-1]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, None, "2"], r"line 3 .*'x' holds text here, and a number on an earlier.*'category'"),
        (["a", ["a"]], r"line 2 .*'x' holds a list here, and text"),
        ([[1], [True]], r"line 2 .*'x' holds a boolean here, and a number"),
        ([[[1]]], r"line 1 .*'x' holds a list within a list"),
        ([{"id": "a"}], r"line 1 .*holds text within an object.*'x.id'"),
        ([0.5, 2**53 + 1], r"line 2 .*9007199254740993.*exact"),
        ([-1, 2**63], r"line 2 .*exact"),
        ([...], r"no column 'x'.*one"),
    ],
)
def test_a_column_that_has_no_one_type_is_refused(read_column, values, message):
    with pytest.raises(InputError, match=f"a.jsonl.*{message}"):
        read_column(values)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{'a': 'x'}", "not valid JSON"),
        (b'{"a": "x"} {"a": "y"}', "not valid JSON"),
        (b'["x"]', "not a JSON object.*jq -c"),
        (b'{"a": "x', "ends within its object"),
        (b"{", "pretty-printed"),
        (b'{"a": "x", "a": "y"}', "column 'a' twice"),
        (b'{"a": "caf\xe9"}', "Column 'a' holds text that is not UTF-8"),
        (b'{"b": ' + b"[" * 2000, "nested"),
    ],
    ids=range(8),
)
def test_a_faulty_line_is_named(convert_text, line, message):
    text = b'{"a": "x"}\n\n' + line + b'\n{"a": "x"}\n'
    with pytest.raises(InputError, match=f"a.jsonl, line 3 .*{message}"):
        convert_text(text, "a.jsonl", columns={"hash": "a", "n_columns": 8}, range_bytes=9)


def test_an_unknown_column_and_an_empty_file_are_refused(convert_text):
    with pytest.raises(InputError, match=r"no column 'txt'.*text"):
        convert_text('{"text": "a"}', "a.jsonl", columns={"hash": "txt", "n_columns": 8})
    with pytest.raises(InputError, match="is empty"):
        convert_text("\n", "a.jsonl")


def test_an_unused_column_may_hold_anything(convert_text):
    text = (
        b'{"a": 1, "b": "\xff\\ud800", "b": 1e999}\n{"b": [{"a": "x"}, NaN], "a": 2, "\xff": 1}\n'
    )
    assert dense(convert_text(text, "a.jsonl", columns=["a"])) == [[1], [2]]


def test_without_columns_the_other_keys_are_the_features(convert_text):
    text = lines({"a": 1, "y": 1, "b": 2}, {"b": math.inf, "a": 3, "y": 0})
    dataset = convert_text(text, "a.jsonl", label_columns="y", range_bytes=9)
    assert (dense(dataset), label_lists(dataset)) == ([[1, 2], [3, math.inf]], [[1], [0]])
    assert dataset.feature_names == ["a", "b"]
    with pytest.raises(InputError, match=r"row 0 .*'c'.*null"):
        convert_text(text + lines({"a": 1, "b": 1, "c": 1, "y": 0}), "a.jsonl", label_columns="y")


def test_nested_keys_and_maps_are_hashed(convert_text):
    records = [{"user": {"id": 7}, "w": {"é": 2, "b": 0.5}}, {"user.id": "x", "w": {}}, {"user": 1}]
    columns = {"hash": ["user.id", "w"], "n_columns": 99}
    dataset = convert_text(lines(*records), "a.jsonl", columns=columns)
    tokens = [{"user.id=7": 1, "w=é": 2, "w=b": 0.5}, {"user.id=x": 1}, {}]
    expected = FeatureHasher(99, alternate_sign=False).transform(tokens)
    assert dense(dataset) == expected.toarray().tolist()


def test_lists_of_indices_may_be_empty_or_missing(convert_text):
    text = lines({"i": [], "v": []}, {}, {"i": [2, 0], "v": [1, 0.5]})
    columns = {"indices": "i", "values": "v"}
    dataset = convert_text(text, "a.jsonl", columns=columns, range_bytes=9)
    assert dense(dataset) == [[0, 0, 0], [0, 0, 0], [0.5, 0, 1]]


@pytest.mark.parametrize("fields", [None, ["late", "day"]])
def test_add_fields_takes_it(tmp_path, fields):
    dataset = daskload.convert(np.eye(2), tmp_path / "data")
    records = [{"row_id": 1, "day": "2024-01-02"}, {"row_id": 0, "day": "2024-01-01", "late": "x"}]
    if fields:
        records[0]["junk"], records[1]["junk"] = [[1]], "a"
    (tmp_path / "a.jsonl").write_text(lines(*records))
    dataset = daskload.add_fields(dataset, tmp_path / "a.jsonl", fields=fields)
    assert values_of(dataset, "late") == ["x", None]
    assert values_of(dataset, "day") == [date(2024, 1, 1), date(2024, 1, 2)]


def test_add_fields_sees_row_names_in_another_order(convert_text, tmp_path):
    dataset = convert_text("cell,a\np,1\nq,2\n", "a.csv")
    (tmp_path / "a.jsonl").write_text(lines({"cell": "q", "x": 1}, {"cell": "p", "x": 2}))
    with pytest.raises(InputError, match="row names in another order"):
        daskload.add_fields(dataset, tmp_path / "a.jsonl", fields=["x"])
