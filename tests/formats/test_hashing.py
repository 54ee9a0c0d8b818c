"""Hashed strings, against scikit-learn's FeatureHasher and the manual's own table."""

import datetime
import json
import re
from collections import Counter
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from helpers import ROOT, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction import FeatureHasher
from sklearn.utils import murmurhash3_32

import daskload
from daskload.cli.main import main


def hashed(rows, n_columns):
    """`rows` are dicts from a column to its value."""

    def weights(row):
        found = Counter()
        for name, value in row.items():
            for item in value if isinstance(value, list) else [value]:
                token, weight = item if isinstance(item, tuple) else (item, 1)
                if token not in (None, "") and weight:
                    found[f"{name}={token}"] += weight
        return found

    return sp.csr_array(
        FeatureHasher(n_columns, alternate_sign=False, dtype="f").transform(map(weights, rows))
    )


@pytest.fixture(params=["convert", "in place"])
def read(request, tmp_path):
    def read(table, **keywords):
        pq.write_table(pa.table(table), path := tmp_path / "in.parquet", row_group_size=9)
        if request.param == "in place":
            return daskload.open_parquet(path, **keywords)
        return daskload.convert(path, tmp_path / "out", overwrite=True, **keywords)

    return read


def test_the_manuals_vectors(read):
    table = (ROOT / "docs/hashing.md").read_text()
    vectors = re.findall(r"^\| `(.+)` \| `(.+)` \| (-?\d+) \| (\d+) \|$", table, re.MULTILINE)
    assert len(vectors) >= 5
    for name, value, hash, column in vectors:
        assert murmurhash3_32(f"{name}={value}") == int(hash)
        rows = read({name: [value]}, columns={"hash": name, "n_columns": 2**20})
        assert rows.to_scipy()[0].indices.tolist() == [int(column)]


WORDS = st.none() | st.text(max_size=13)
CELLS = {
    "s": (WORDS, pa.string()),
    "é long": (WORDS, pa.large_string()),
    "cat": (WORDS, pa.dictionary(pa.int32(), pa.string())),
    "id": (st.none() | st.integers(-(2**63), 2**63 - 1), pa.int64()),
    "u64": (st.integers(0, 2**64 - 1), pa.uint64()),
    "tokens": (st.none() | st.lists(WORDS, max_size=4), pa.list_(pa.string())),
    "ids": (st.lists(st.integers(0, 3), max_size=4), pa.large_list(pa.int8())),
    "counts": (
        st.none() | st.lists(st.tuples(st.text("ab", max_size=2), st.none() | st.integers(0, 9))),
        pa.map_(pa.string(), pa.float64()),
    ),
}


@settings(max_examples=25)
@given(st.data(), st.lists(st.sampled_from(list(CELLS)), min_size=1, unique=True))
def test_any_columns(tmp_path_factory, data, names):
    cells = st.fixed_dictionaries({name: CELLS[name][0] for name in names})
    rows, n_columns = (
        data.draw(st.lists(cells, min_size=1)),
        data.draw(st.sampled_from([1, 7, 2**31 - 1])),
    )
    folder, spec = tmp_path_factory.mktemp("hash"), {"hash": names, "n_columns": n_columns}
    table = pa.Table.from_pylist(rows, pa.schema({name: CELLS[name][1] for name in names}))
    pq.write_table(table, path := folder / "in.parquet")
    for dataset in (
        daskload.open_parquet(path, columns=spec, fields={"h": spec}, row_group_bytes=200),
        daskload.convert(path, folder / "out", columns=spec, fields={"h": spec}),
    ):
        assert_same(dataset.to_scipy()[0], expected := hashed(rows, n_columns))
        assert (
            dataset.table("h")["h_values"].combine_chunks().flatten().to_pylist()
            == expected.data.tolist()
        )


def test_other_types_that_hold_ids(read):
    table = {
        "pandas": [7.0, float("nan")],
        "oracle": pa.array([Decimal(12), None], pa.decimal128(20, 0)),
        "day": [datetime.date(2026, 1, 2), None],
        "bytes": [b"ab", b""],
        "nothing": [None, None],
    }
    found = read(table, columns={"hash": list(table), "n_columns": 999}).to_scipy()[0]
    assert_same(
        found, hashed([{"pandas": 7, "oracle": 12, "day": "2026-01-02", "bytes": "ab"}, {}], 999)
    )


FRAME = pd.DataFrame(
    {
        "y": [0, 1, 1, 0],
        "price": [0.5, 0, 2, 3],
        "site": ["007", None, "a,b", "7"],
        "user": pd.array([5, -1, None, 2**60], "Int64"),
        "hour": [1, 2, 0, 4],
    }
)
SPEC = {"hash": ["site", "user"], "n_columns": 50}
ROWS = pa.table(FRAME[["site", "user"]]).to_pylist()


@pytest.mark.parametrize("name", ["x.parquet", "x.csv", "x.tsv", "in place"])
def test_items_lie_side_by_side_in_every_format(tmp_path, name):
    keywords = {"columns": ["price", SPEC, "hour"], "label_columns": "y"}
    keywords["fields"] = {"h": SPEC, "user": {"number": "user", "fill": 0}}
    if name.endswith("sv"):
        FRAME.to_csv(tmp_path / name, sep="," if name == "x.csv" else "\t", index=False)
    else:
        FRAME.to_parquet(tmp_path / "x.parquet")
    if name == "in place":
        dataset = daskload.open_parquet(tmp_path / "x.parquet", **keywords)
    else:
        dataset = daskload.convert(tmp_path / name, tmp_path / "out", **keywords)
    blocks = [FRAME[["price"]], hashed(ROWS, 50).toarray(), FRAME[["hour"]]]
    assert_same(dataset.to_scipy()[0], sp.csr_array(np.hstack(blocks).astype("f")))
    assert_same(
        sp.csr_array(daskload.to_dask(dataset).fields["h"].compute().todense()),
        hashed(ROWS, 50)[daskload.to_dask(dataset).row_ids.compute()],
    )
    assert (dataset.source_features, dataset.feature_names) == (None, None)


def test_criteos_layout_and_the_command_line(tmp_path):
    lines = ["0\t1\t\t68fd1e64\t80e26c9b", "1\t\t3\t05db9164\t", "0\t2\t0\t12345678\t1e500000"]
    (tmp_path / "day_0").write_text("\n".join(lines) + "\n")
    arguments = [
        "convert",
        f"{tmp_path}/day_0",
        f"{tmp_path}/out",
        "--format",
        "csv",
        "--no-header",
    ]
    arguments += [
        "--columns",
        json.dumps({"hash": [3, 4], "n_columns": 99}),
        "--label-columns",
        "0",
    ]
    result = CliRunner().invoke(main, [*arguments, "--field", 'n={"dense": ["1", "2"], "fill": 0}'])
    assert result.exit_code == 0, result.output
    rows = [dict(zip("34", line.split("\t")[3:], strict=True)) for line in lines]
    dataset = daskload.open_dataset(tmp_path / "out")
    assert_same(dataset.to_scipy()[0], hashed(rows, 99))
    assert dataset.table()["n"].to_pylist() == [[1, 0], [0, 3], [2, 0]]


def test_partition_keys_and_added_fields(tmp_path):
    pq.write_to_dataset(pa.table({"shop": ["007", "12"], "x": [1, 2]}), tmp_path / "t", ["shop"])
    rows = daskload.open_parquet(tmp_path / "t", columns={"hash": "shop", "n_columns": 99})
    assert_same(rows.to_scipy()[0], hashed([{"shop": "007"}, {"shop": 12}], 99))
    bare = daskload.convert(np.eye(4), tmp_path / "out")
    FRAME.to_csv(tmp_path / "x.csv", index=False)
    for table in (FRAME, tmp_path / "x.csv"):
        added = daskload.add_fields(bare, table, fields={"h": SPEC}, overwrite=True)
        assert added.table("h")["h_indices"].to_pylist() == list(hashed(ROWS, 50).tolil().rows)


def test_another_hash_is_another_meaning(tmp_path):
    FRAME.to_parquet(path := tmp_path / "x.parquet")
    stored = daskload.convert(path, tmp_path / "out", columns=SPEC, fields={"h": SPEC})
    same = SPEC | {"hash": ["user", "site"]}
    assert (
        len(
            daskload.concat([stored, daskload.open_parquet(path, columns=same, fields={"h": same})])
        )
        == 8
    )
    for other in (SPEC | {"n_columns": 51}, SPEC | {"hash": "site"}):
        with pytest.raises(daskload.DatasetError, match=r"it has hash 5\d of .*like=other"):
            daskload.concat([stored, daskload.open_parquet(path, columns=other)])
        with pytest.raises(daskload.DatasetError, match=r"its field 'h'.*another hash"):
            daskload.concat(
                [stored, daskload.open_parquet(path, columns=SPEC, fields={"h": other})]
            )
    with pytest.raises(ValueError, match="in its hashing"):
        daskload.mix([stored, daskload.open_parquet(path, columns=SPEC | {"hash": "site"})])
    with pytest.raises(daskload.DatasetError, match="columns"):
        daskload.convert(
            path, tmp_path / "out", columns=SPEC | {"n_columns": 9}, fields={"h": SPEC}
        )
    assert (
        daskload.convert(path, tmp_path / "out", columns=SPEC, fields={"h": SPEC}).url == stored.url
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"columns": {"hash": "site"}}, "'n_columns': its width"),
        ({"columns": SPEC | {"n_columns": 2**31}}, "up to 2,147,483,647 columns"),
        ({"columns": SPEC | {"hash": ["site", "site"]}}, "each once"),
        ({"columns": SPEC | {"hash": "sight"}}, "no column 'sight'"),
        ({"columns": SPEC | {"hash": "price"}}, r"row 0 .*'price': found 0.5"),
        ({"columns": SPEC | {"hash": "flag"}}, "'flag' holds bool. A hash takes"),
        ({"columns": "site"}, "Strings can be features as .*{'hash'"),
        ({"columns": "y", "label_columns": SPEC}, "makes features or a field"),
    ],
)
def test_what_is_refused(read, keywords, message):
    with pytest.raises(ValueError, match=message):
        read(FRAME.assign(flag=True), **keywords).to_scipy()
