"""An encoder gives raw records the batch that a loader gives for those rows."""

import datetime
import gzip
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from helpers import python

import daskload
from daskload import Encoder, InputError, steps

NOON = datetime.datetime(2026, 3, 1, 12)
RECORDS = [
    {"site": "a", "ad": 7, "words": ["x", "y"], "price": 1.5, "clicks": 2, "tags": ["cat"]},
    {"site": None, "ad": 8, "words": [], "price": 0.0, "clicks": 0, "tags": []},
    {"site": "é", "ad": None, "words": ["y"], "price": 4.0, "clicks": 1, "tags": ["dog", "cat"]},
]
RECORDS = [
    record | {"at": NOON, "day": "01/03/2026", "vector": [number, 1.0], "note": "text"}
    for number, record in enumerate(RECORDS)
]
FIELDS = {
    **{name: name for name in ("site", "clicks", "at", "vector")},
    "ad": {"category": "ad"},
    "pair": ["price", "clicks"],
    "bag": {"hash": "words", "n_columns": 8},
    "day": {"time": "day", "format": "%d/%m/%Y"},
    "note": {"text": "note"},
}
COLUMNS = {
    "hash": {"hash": ["site", "ad"], "n_columns": 64},
    "hash of lists": {"hash": ["site", "words"], "n_columns": 64},
    "beside numbers": ["price", {"hash": ["ad"], "n_columns": 16}, "clicks"],
    "numbers": ["clicks", "price"],
    "vector": {"dense": "vector"},
}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secret-source")
    pq.write_table(pa.Table.from_pylist(RECORDS), folder / "log.parquet")
    keywords = {"label_columns": "tags", "fields": FIELDS, "shuffle": False}
    return {
        name: daskload.convert(folder / "log.parquet", folder / name, columns=columns, **keywords)
        for name, columns in COLUMNS.items()
    }


def assert_equal(batch, expected, rows=slice(None)):
    pairs = [(batch.features, expected.features), (batch.labels, expected.labels)]
    assert list(batch.fields) == list(expected.fields)
    for found, wanted in [
        *pairs,
        *zip(batch.fields.values(), expected.fields.values(), strict=True),
    ]:
        wanted = wanted[rows]
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if sp.issparse(found):
            assert found.indices.dtype == wanted.indices.dtype
            assert found.indices.tolist() == wanted.indices.tolist()
            found, wanted = found.data, wanted.data
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", COLUMNS)
def test_records_give_the_batch_of_a_loader(datasets, name, tmp_path):
    recipe = [steps.RowSums("total"), steps.Tfidf(), steps.DropRareLabels(2)]
    fitted = steps.fit(datasets[name], recipe)
    loader = daskload.batches(datasets[name], 3, steps=fitted, shuffle=False)
    [expected] = loader
    Encoder(datasets[name], fitted).save(tmp_path / "new/encoder.bin")
    encoder = Encoder.load(tmp_path / "new/encoder.bin")
    for fact in "n_features", "n_labels", "feature_names", "label_names", "fields":
        assert getattr(encoder, fact) == getattr(loader, fact)
    for records in RECORDS, pd.DataFrame(RECORDS), pa.Table.from_pylist(RECORDS):
        assert_equal(encoder(records), expected)
    assert (encoder(RECORDS)._missed_labels != expected._missed_labels).nnz == 0
    for number, record in enumerate(RECORDS):
        assert_equal(encoder([record]), expected, [number])
    assert_equal(pickle.loads(pickle.dumps(encoder))([]), expected, [])


def test_what_json_makes_of_records_gives_the_same(datasets):
    encoder = Encoder(datasets["hash of lists"])
    sent = json.loads(json.dumps(RECORDS, default=str))
    sent[0] |= {"ad": "7", "clicks": 2.0, "words": ("x", "y")}
    sent[1] |= {"price": False}
    sent[2] |= {"words": ["y"], "ad": float("nan")}
    assert_equal(encoder(sent), encoder(RECORDS))


def test_a_request_needs_only_the_features_and_may_hold_anything_unseen(datasets):
    encoder = Encoder(datasets["numbers"])
    batch = encoder([{"price": 2, "clicks": 3, "site": "new", "other": object()}])
    assert (batch.features.toarray().tolist(), batch.labels) == ([[3, 2]], None)
    assert batch.fields["site"].tolist() == [-1]
    with pytest.raises(KeyError, match="whose columns the records lack"):
        batch.fields["ad"]
    batch = encoder([{"price": 2, "clicks": 3, "tags": ["eel", "dog", "fox"]}])
    assert (batch.labels.toarray().tolist(), batch._missed_labels.nnz) == ([[0, 1]], 2)


def without(record, column):
    return {name: value for name, value in record.items() if name != column}


@pytest.mark.parametrize("name", ["hash", "beside numbers", "numbers"])
@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (without(RECORDS[0], "ad"), "Record 1 .*lacks the column 'ad'. Give it a value, or None"),
        (without(RECORDS[0], "price"), "Record 1 .*lacks the column 'price'"),
        (["a", 7], r"Record 1 .*\['a', 7\], which is not a mapping. Give each record as a dict"),
        (RECORDS[0] | {"price": "3"}, "Record 1 .*column 'price': found '3'.*Give a number"),
        (RECORDS[0] | {"clicks": [1]}, r"Record 1 .*column 'clicks': found \[1\].*Give an integer"),
        (RECORDS[0] | {"clicks": 1.5}, "Record 1 .*column 'clicks': found 1.5.*Give an integer"),
        (RECORDS[0] | {"clicks": None}, "(Record|row) 1 .*column 'clicks'.*null"),
        (RECORDS[0] | {"site": object()}, "Record 1 .*column 'site'.*Give a string"),
        (RECORDS[0] | {"site": "\ud800"}, "Record 1 .*column 'site'.*Give a string"),
        (RECORDS[0] | {"at": "noon"}, "Record 1 .*column 'at': found 'noon'.*Give a time"),
        (RECORDS[0] | {"day": "31/02/2026"}, "row 1 .*column 'day'.*no time in the format"),
        (RECORDS[0] | {"vector": [1.0]}, "(Record|row) 1 .*column 'vector'"),
    ],
)
def test_a_faulty_record_is_named_with_its_column_and_the_cure(datasets, name, faulty, message):
    encoder = Encoder(datasets[name])
    with pytest.raises(InputError, match=message):
        encoder([RECORDS[2], faulty, RECORDS[0]])
    assert encoder(RECORDS).features.shape[0] == 3


@pytest.mark.parametrize(
    ("name", "records", "message"),
    [
        ("hash", RECORDS[0], "not a dict. Put a single record in a list"),
        ("hash", "text", "takes a list of dicts"),
        ("hash", pd.DataFrame({"site": ["a"]}), "The table lacks the column 'ad'"),
        ("hash", [{"site": "a", "ad": 1.5}], "row 0 .*column 'ad': found 1.5"),
        ("numbers", np.ones((1, 2)), "a matrix does not show which is which"),
        ("vector", [{"vector": [1.0]}], "Record 0 .*column .vector.*Give a list of 2 numbers"),
        ("vector", sp.csr_array((1, 3)), "has 3 columns, and this encoder takes 2"),
        (
            "hash",
            [{"site": "a", "ad": 1, "vector": [1.0]}],
            "Record 0 .*column 'vector'.*2 numbers",
        ),
    ],
)
def test_a_faulty_request_is_refused(datasets, name, records, message):
    with pytest.raises(InputError, match=message):
        Encoder(datasets[name])(records)


def test_a_matrix_is_taken_where_the_source_was_one(tmp_path):
    X = sp.csr_array([[0, 2.0, 4.0], [1.0, 0, 0]])
    dataset = daskload.convert(X, tmp_path / "X")
    encoder = Encoder(dataset, steps.fit(dataset, [steps.MaxAbsScale(), steps.DropRows(2)]))
    for matrix in X, X.tocoo(), X.toarray(), X.astype(int):
        assert encoder(matrix).features.toarray().tolist() == [[0, 1, 1], [1, 0, 0]]
    assert encoder(sp.csr_array((2, 3))).features.shape == (2, 3)
    with pytest.raises(InputError, match="Give it a matrix of 3 columns"):
        encoder([{"a": 1}])


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "float64"])
@pytest.mark.parametrize("indices", [[0, 2, 1], [2, 0, 1], [2, 2, 1]])
def test_a_csr_matrix_is_tidied_and_copied(tmp_path, dtype, indices):
    encoder = Encoder(daskload.convert(np.eye(3), tmp_path / "X"))
    X = sp.csr_array((np.array([1, 2, 3], dtype), indices, [0, 2, 2, 3]), shape=(3, 3))
    expected = sp.csr_array((X.data.astype(float), indices, X.indptr), shape=(3, 3)).toarray()
    found = encoder(X).features
    X.data[:], X.indices[:] = 0, 0
    assert found.dtype == np.float32
    assert found.has_canonical_format
    assert found.toarray().tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("column", "keywords", "given", "expected"),
    [
        ([0, 1, 2], {}, [2, 9], [[0, 0, 1], [0, 0, 0]]),
        ([1, 2, 3], {"label_base": 1}, [1, 3], [[1, 0, 0], [0, 0, 1]]),
        ([0, 1, 1], {"n_labels": 1}, [1, 0], [[1], [0]]),
        ([-1, 1, 1], {}, [-1, 1], [[0], [1]]),
        ([True, False, True], {}, [False, True], [[0], [1]]),
        (["3", "20", "x"], {}, [3, "x"], [[0, 1, 0], [0, 0, 1]]),
        (
            [[0], [1, 2], []],
            {"label_columns": {"indices": "y"}},
            [[2, 5], []],
            [[0, 0, 1], [0] * 3],
        ),
    ],
)
def test_labels_of_every_kind_are_read_as_in_training(tmp_path, column, keywords, given, expected):
    pq.write_table(pa.table({"a": [1, 2, 3], "y": column}), tmp_path / "t.parquet")
    dataset = daskload.convert(
        tmp_path / "t.parquet", tmp_path / "t", **{"label_columns": "y"} | keywords
    )
    batch = Encoder(dataset)([{"a": 1, "y": label} for label in given])
    assert batch.labels.toarray().tolist() == expected


def test_cells_in_memory_and_a_table_of_genes_are_matched_by_name(tmp_path):
    obs = pd.DataFrame({"type": pd.Categorical(["T", "B"]), "age": [3, 4]}, index=["c1", "c2"])
    data = anndata.AnnData(np.zeros((2, 3)), obs, pd.DataFrame(index=["A", "B", "C"]))
    data.layers["counts"], data.obsm["umap"] = sp.csr_matrix([[1, 2, 3], [4, 0, 6]]), np.eye(2)
    data.write_h5ad(tmp_path / "cells.h5ad")
    keywords = {
        "label_columns": "type",
        "fields": {"age": "age", "umap": "obsm/umap"},
        "shuffle": False,
    }
    dataset = daskload.convert(
        tmp_path / "cells.h5ad", tmp_path / "out", columns="layers/counts", **keywords
    )
    [expected], encoder = daskload.batches(dataset, 2, shuffle=False), Encoder(dataset)
    assert_equal(encoder(data[:, ["C", "A", "B"]]), expected)
    assert encoder(pd.DataFrame({"C": [1], "A": [2], "Z": [3]})).features.toarray().tolist() == [
        [2, 0, 1]
    ]
    del data.layers["counts"]
    with pytest.raises(InputError, match="has no 'layers/counts'"):
        encoder(data)


def test_a_transformed_dataset_brings_its_own_steps(datasets, tmp_path):
    raw = datasets["numbers"]
    first = daskload.transform(raw, tmp_path / "1", [steps.RowSums("total"), steps.Log1p()])
    second = daskload.transform(
        first, tmp_path / "2", [steps.SelectFeatures(["price"]), steps.DropRareLabels(2)]
    )
    second = daskload.open_dataset(second.url)
    more = steps.fit(second, [steps.MaxAbsScale()])
    [expected] = daskload.batches(second, 3, steps=more, shuffle=False)
    assert_equal(Encoder(second, more)(RECORDS), expected)
    with pytest.raises(InputError, match="its steps are"):
        Encoder(second, second.steps)
    with pytest.raises(InputError, match="is not fitted"):
        Encoder(raw, [steps.Tfidf()])


def test_a_function_is_applied_but_not_saved(datasets, tmp_path):
    encoder = Encoder(datasets["numbers"], [lambda X: X[:, [1]]])
    assert (encoder.n_features, encoder.feature_names) == (1, None)
    assert encoder(RECORDS).features.toarray().tolist() == [[1.5], [0], [4]]
    with pytest.raises(InputError, match="code is never stored"):
        encoder.save(tmp_path / "encoder.bin")


def test_the_file_is_json_without_an_address_on_any_storage(datasets, tmp_path):
    Encoder(datasets["hash"]).save("memory://models/encoder.bin")
    Encoder.load("memory://models/encoder.bin").save(tmp_path / "encoder.bin")
    text = gzip.decompress((tmp_path / "encoder.bin").read_bytes()).decode()
    assert json.loads(text)["format"] == "daskload encoder"
    assert "secret-source" not in text
    assert "log.parquet" not in text


def test_a_damaged_or_newer_file_is_refused(datasets, tmp_path):
    file = tmp_path / "encoder.bin"
    with pytest.raises(InputError, match=r"Name a file that Encoder.save wrote"):
        Encoder.load(file)
    Encoder(datasets["hash"]).save(file)
    data = file.read_bytes()
    body = json.loads(gzip.decompress(data))
    flipped = [data[:n] + bytes([data[n] ^ 4]) + data[n + 1 :] for n in range(12, len(data), 37)]
    others = [b"", b"{}", data[:-9], gzip.compress(b"[]"), pickle.dumps(body)]
    for damaged in [*flipped, *others]:
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=r"encoder.bin is damaged.*Encoder.save"):
            Encoder.load(file)
    step = {"kind": "Future", "settings": {}, "state": None, "names": None}
    for newer in {"version": 2}, {"steps": [step]}:
        file.write_bytes(gzip.compress(json.dumps(body | newer).encode()))
        with pytest.raises(InputError, match=r"A newer daskload wrote.*Upgrade"):
            Encoder.load(file)


def test_many_threads_may_call_one_encoder(datasets):
    dataset = datasets["beside numbers"]
    fitted = steps.fit(dataset, [steps.Tfidf()])
    [expected], encoder = (
        daskload.batches(dataset, 3, steps=fitted, shuffle=False),
        Encoder(dataset, fitted),
    )
    with ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(lambda n: encoder([RECORDS[n % 3]]), range(240)))
    for number, batch in enumerate(batches):
        assert_equal(batch, expected, [number % 3])


SERVER = """
import json, sys
import daskload, numba.core.event
with numba.core.event.install_recorder("numba:compile") as compiled:
    encoder = daskload.Encoder.load(sys.argv[1])
    for records in json.loads(sys.argv[2]):
        encoder(records)
print(json.dumps([len(compiled.buffer), {"dask", "distributed", "torch"}.isdisjoint(sys.modules)]))
"""


@pytest.mark.integration
def test_a_server_imports_neither_dask_nor_torch_and_compiles_only_once(datasets, tmp_path):
    dataset = datasets["hash"]
    Encoder(dataset, steps.fit(dataset, [steps.Tfidf()])).save(tmp_path / "encoder.bin")
    requests = json.dumps([RECORDS, RECORDS[:1], [{"site": "a", "ad": 1}]], default=str)
    for _ in range(2):
        output = python("-c", SERVER, tmp_path / "encoder.bin", requests).stdout
    assert json.loads(output) == [0, True]


def test_its_steps_serve_a_loader_on_data_that_is_like_it(datasets, tmp_path):
    dataset = datasets["numbers"]
    Encoder(dataset, steps.fit(dataset, [steps.Tfidf()])).save(tmp_path / "encoder.bin")
    encoder = Encoder.load(tmp_path / "encoder.bin")
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "new.parquet")
    new = daskload.open_parquet(tmp_path / "new.parquet", like=encoder)
    [batch] = daskload.batches(new, 3, steps=encoder.steps, shuffle=False)
    assert_equal(encoder(RECORDS), batch)
    with pytest.raises(InputError, match="does not mean the same"):
        daskload.batches(new, 3, steps=Encoder(datasets["hash"], [steps.Log1p()]).steps)


def of_csv(tmp_path, text, **keywords):
    (tmp_path / "log.csv").write_text(text)
    keywords = {"columns": {"hash": ["app"], "n_columns": 2**16}, "shuffle": False} | keywords
    return daskload.convert(tmp_path / "log.csv", tmp_path / "out", **keywords)


@pytest.mark.parametrize("words", [("true", "false"), ("TRUE", "FALSE"), ("True", "False")])
def test_a_boolean_is_hashed_as_the_training_file_spelled_it(tmp_path, words):
    dataset = of_csv(tmp_path, "app,y\n{},1\n{},0\n".format(*words))
    for records in [{"app": True}, {"app": False}], pd.read_csv(tmp_path / "log.csv"):
        assert (Encoder(dataset)(records).features != dataset.to_scipy()[0]).nnz == 0


@pytest.mark.parametrize("column", ["app", "zip"])
def test_an_id_that_may_have_lost_its_leading_zeros_is_refused(tmp_path, column):
    dataset = of_csv(tmp_path, "app,zip\n007,00501\n123,90210\n", fields=["zip"])
    table, encoder = pd.read_csv(tmp_path / "log.csv", dtype=str), Encoder(dataset)
    [expected], found = daskload.batches(dataset, 2, shuffle=False), encoder(table)
    assert (found.features != expected.features).nnz == 0
    assert found.fields["zip"].tolist() == expected.fields["zip"].tolist()
    table[column] = table[column].astype(int)
    for records in table, table.to_dict("records"):
        with pytest.raises(InputError, match=f"Record 0.*'{column}'.*leading zeros"):
            encoder(records)


@pytest.mark.parametrize("beside", [[], ["price"]])
def test_text_is_refused_where_training_had_lists(tmp_path, beside):
    table = pd.DataFrame({"words": [["a", "b"], ["c"]], "price": [1.0, 2.0]})
    table.to_parquet(tmp_path / "train.parquet")
    columns = [*beside, {"hash": ["words"], "n_columns": 64}]
    train = daskload.convert(tmp_path / "train.parquet", tmp_path / "train", columns=columns)
    with pytest.raises(InputError, match=r"Record 0.*'words'.*Give a list of tokens"):
        Encoder(train)([{"words": "a b", "price": 1}])
    table.to_csv(tmp_path / "test.csv", index=False)
    table.assign(words=["a b", "c"]).to_parquet(tmp_path / "test.parquet")
    for name in "test.csv", "test.parquet":
        with pytest.raises(InputError, match="'words' holds one value in a cell, not a list"):
            daskload.convert(tmp_path / name, tmp_path / "test", like=train)
    table.rename(columns={"words": "w"}).to_parquet(tmp_path / "test.parquet")
    columns[-1]["hash"] = ["w"]
    test = daskload.convert(
        tmp_path / "test.parquet", tmp_path / "test", like=train, columns=columns
    )
    assert (
        Encoder(test)([{"w": ["c"], "price": 2}]).features != Encoder(train)(table[1:]).features
    ).nnz == 0
    with pytest.raises(InputError, match="Give a list of tokens"):
        Encoder(test)([{"w": "a b", "price": 1}])


def test_a_null_beside_a_hash_and_a_time_zone_are_named(datasets):
    encoder = Encoder(datasets["beside numbers"])
    with pytest.raises(InputError, match=r"'price'.*null"):
        encoder([RECORDS[0] | {"price": None}])
    with pytest.raises(InputError, match=r"'at'.*Give a time without a time zone"):
        encoder([RECORDS[0] | {"at": "2026-01-02T03:04:05Z"}])
    with pytest.raises(TypeError, match=r"steps=encoder\.steps"):
        daskload.batches(datasets["beside numbers"], 2, steps=encoder)


def cells_named(names):
    values = sp.csr_matrix(np.arange(1.0, len(names) + 1)[None])
    return anndata.AnnData(values, var=pd.DataFrame(index=names))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_genes_match_the_names_that_anndata_gives_them(tmp_path):
    repeated = cells_named(["A", "B", "A", "A-1", "A"])
    unique = repeated.copy()
    unique.var_names_make_unique()
    for name, cells in ("repeated", repeated), ("unique", unique):
        dataset = daskload.convert(cells.X, tmp_path / name, feature_names=list(cells.var_names))
        for given in repeated, unique, unique[:, ::-1]:
            assert Encoder(dataset)(given).features.toarray().tolist() == [[1, 2, 3, 4, 5]]
        with pytest.raises(InputError, match="several features named 'A'"):
            Encoder(dataset)(repeated[:, ::-1])


def test_cells_need_the_genes_that_the_steps_keep(tmp_path, caplog):
    cells = cells_named(list("ABCDEF"))
    dataset = daskload.convert(cells.X, tmp_path / "out", feature_names=list("ABCDEF"))
    encoder = Encoder(dataset, steps.fit(dataset, [steps.SelectFeatures([0, 1])]))
    assert encoder(cells[:, 1:]).features.toarray().tolist() == [[0, 2]]
    assert "The AnnData lacks 1 of the features" in caplog.text
    with pytest.raises(InputError, match="only 0 of the 2 features of the encoder's steps"):
        encoder(cells[:, 2:])
    assert encoder(cells[:0]).features.shape == (0, 2)
