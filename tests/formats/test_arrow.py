"""Arrow's files and streams as sources, against the same table in Parquet."""

import gzip
import json

import fsspec
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, dense

import daskload
from daskload import InputError
from daskload.formats.arrow.layout import IpcLayout
from daskload.formats.text.files import SourceFile
from daskload.storage.location import Location

TABLE = pa.Table.from_pylist(
    [
        {"unused": {"a": [n]}, "user": f"a long name of user {n % 7}", "y": "abc"[n % 3]}
        | {"tags": [f"t{t}" for t in range(n % 3)], "v": [n, 0.5], "price": n / 4}
        for n in range(60)
    ]
)
KEYWORDS = {
    "columns": [{"hash": ["user", "tags"], "n_columns": 64}, "price", "v"],
    "label_columns": "y",
    "fields": ["user", "price", "v"],
    "range_bytes": 2000,
}


def as_bytes(table, new=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue().to_pybytes()


def with_changing_dictionaries():
    users = [TABLE["user"][n : n + 3].combine_chunks().dictionary_encode() for n in range(0, 60, 3)]
    return as_bytes(TABLE.set_column(1, "user", pa.chunked_array(users)))


def with_growing_dictionaries():
    users = TABLE["user"].combine_chunks().dictionary_encode()
    chunks = [
        pa.DictionaryArray.from_arrays(users.indices[n : n + 2], users.dictionary[: n + 2])
        for n in range(0, 60, 2)
    ]
    table = TABLE.set_column(1, "user", pa.chunked_array(chunks))
    return as_bytes(table, emit_dictionary_deltas=True)


def from_polars(method):
    frame = polars.from_arrow(TABLE).with_columns(polars.col("y").cast(polars.Enum(list("abc"))))
    return getattr(frame, method)(None, compression="lz4").getvalue()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    pq.write_table(TABLE, folder / "a.parquet")
    return daskload.convert(folder / "a.parquet", folder / "out", **KEYWORDS)


def assert_alike(found, expected):
    for ours, theirs in zip(found.to_scipy(), expected.to_scipy(), strict=True):
        assert_same(ours, theirs)
    assert found.label_names == expected.label_names
    assert found.table().to_pylist() == expected.table().to_pylist()


FILES = {
    "a.arrow": lambda: as_bytes(TABLE, pa.ipc.new_file),
    "file": lambda: as_bytes(TABLE, pa.ipc.new_file, compression="zstd"),
    "stream": lambda: as_bytes(TABLE, compression="lz4"),
    "a.arrows.gz": lambda: gzip.compress(as_bytes(TABLE)),
    "dictionaries.arrows": with_changing_dictionaries,
    "deltas.arrows": with_growing_dictionaries,
    "polars.ipc": lambda: from_polars("write_ipc"),
    "polars.arrows": lambda: from_polars("write_ipc_stream"),
}


@pytest.mark.parametrize("name", FILES)
def test_it_gives_what_parquet_does(convert_text, expected, name):
    assert_alike(convert_text(FILES[name](), name, **KEYWORDS), expected)


@pytest.mark.integration
def test_on_processes(convert_text, expected):
    found = convert_text(as_bytes(TABLE), "a.arrow", scheduler="processes", **KEYWORDS)
    assert_alike(found, expected)


def test_on_other_storage(tmp_path, expected):
    url = f"memory://{tmp_path.name}/a.arrow"
    with fsspec.open(url, "wb") as file:
        file.write(FILES["a.arrow"]())
    assert_alike(daskload.convert(url, tmp_path / "out", **KEYWORDS), expected)


def test_a_folder_that_hugging_face_saved(tmp_path, expected):
    folder = tmp_path / "saved/train"
    folder.mkdir(parents=True)
    parts = {"data-00000-of-00002.arrow": TABLE[:20], "data-00001-of-00002.arrow": TABLE[20:]}
    for name, table in {**parts, "cache-1a2b.arrow": TABLE}.items():
        (folder / name).write_bytes(as_bytes(table))
    state = {"_data_files": [{"filename": name} for name in parts]}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text("{}")
    (folder.parent / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert_alike(daskload.convert(folder, tmp_path / "out", **KEYWORDS), expected)
    with pytest.raises(InputError, match=r"splits \['train'\].*saved/train"):
        daskload.convert(folder.parent, tmp_path / "all", **KEYWORDS)


def test_pandas_index_names_the_rows(tmp_path):
    pd.DataFrame({"a": [1, 2]}, index=["p", "q"]).to_feather(tmp_path / "a.feather")
    dataset = daskload.convert(tmp_path / "a.feather", tmp_path / "out")
    assert (dense(dataset), dataset.row_names) == ([[1], [2]], ["p", "q"])


def test_a_part_with_only_nulls_takes_the_type_of_the_others(tmp_path):
    (tmp_path / "parts").mkdir()
    for number, values in enumerate([[None], [], [[1.5, 2]]]):
        table = pa.table({"a": [1] * len(values), "v": values})
        (tmp_path / f"parts/part-{number}.arrow").write_bytes(as_bytes(table))
    fields = {"v": {"dense": "v", "fill": 0}}
    dataset = daskload.convert(tmp_path / "parts", tmp_path / "out", fields=fields)
    assert dataset.table()["v"].to_pylist() == [[0, 0], [1.5, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_bytes(TABLE)[:-8], "ends too soon"),
        (as_bytes(TABLE)[:3000], "ends too soon"),
        (as_bytes(TABLE) * 2, "more follows"),
        (as_bytes(TABLE, pa.ipc.new_file)[:-1], "no footer"),
        (as_bytes(TABLE).replace(b"user 3", b"user \xff"), "UTF8"),
        (b"a,b\n1,2\n", "does not start"),
        (b"FEA1....", "first version of Feather"),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_refused(convert_text, content, message):
    with pytest.raises(InputError, match=f"a.arrow .*{message}"):
        convert_text(content, "a.arrow", **KEYWORDS)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_any_changed_byte_is_refused_or_keeps_the_rows(tmp_path, new):
    content = as_bytes(pa.table({"a": list("abcdefgh")}), new)
    location = Location.parse(tmp_path / "a.arrow")
    for place in range(len(content)):
        (tmp_path / "a.arrow").write_bytes(content[:place] + b"\x7f" + content[place + 1 :])
        try:
            layout = IpcLayout.of(SourceFile(location, location.stamp()))
            n_rows = sum(map(len, layout.read([0])))
        except InputError:
            continue
        assert n_rows == 8, place


def test_a_datasets_own_list_is_no_source(tmp_path):
    daskload.convert(np.eye(2), tmp_path / "data")
    (tmp_path / "data/_names.arrows").write_bytes(as_bytes(pa.table({"a": [1]})))
    with pytest.raises(InputError, match="part of a daskload dataset"):
        daskload.convert(tmp_path / "data/_names.arrows", tmp_path / "out")


def test_add_fields_takes_it(tmp_path):
    dataset = daskload.convert(np.eye(2), tmp_path / "data")
    polars.DataFrame({"row_id": [1, 0], "kind": ["b", "a"]}).write_ipc(tmp_path / "a.arrow")
    dataset = daskload.add_fields(dataset, tmp_path / "a.arrow")
    assert dataset.table()["kind"].to_pylist() == ["a", "b"]
