"""Delta tables are read at their current version, and Hudi and Iceberg are refused."""

import json

import deltalake
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dense

import daskload


@pytest.fixture
def lake(tmp_path):
    """Appended to, cut, updated, compacted and widened, with a checkpoint on the way."""
    path = tmp_path / "lake"
    for first in (1, 5):
        rows = {"a": range(first, first + 4), "k": ["x y", "a/b%", None, "x y"], "n": [1, 2, 1, 1]}
        deltalake.write_deltalake(path, pa.table(rows), mode="append", partition_by=["k", "n"])
    table = deltalake.DeltaTable(path)
    table.delete("a = 2")
    table.create_checkpoint()
    table.update({"a": "a + 100"}, predicate="a = 3")
    table.optimize.compact()
    more = pa.table({"a": [9], "k": ["007"], "n": [3], "note": ["new"]})
    deltalake.write_deltalake(path, more, mode="append", schema_mode="merge")
    return path


def test_the_current_version_by_any_address(lake, tmp_path):
    current = deltalake.DeltaTable(lake).to_pyarrow_table()
    fsspec.filesystem("memory").put(str(lake), remote := f"memory://{tmp_path.name}", True)
    for number, source in enumerate([lake, lake / "*", lake / "**/*.parquet", remote]):
        dataset = daskload.convert(source, tmp_path / str(number), fields=["k", "note"])
        fields = dataset.table(["k", "note"]).drop_columns("row_id").to_pylist()
        found = [f | {"a": a, "n": n} for f, (a, n) in zip(fields, dense(dataset), strict=True)]
        assert sorted(found, key=lambda row: row["a"]) == current.sort_by("a").to_pylist()
    partition = daskload.convert(lake / "k=x%20y", tmp_path / "part", columns="a")
    assert sorted(dense(partition)) == [[1], [4], [5], [8]]


def test_a_rerun_sees_a_new_version(lake, tmp_path):
    daskload.convert(lake, tmp_path / "out", columns="a")
    deltalake.DeltaTable(lake).delete("a = 9")
    with pytest.raises(daskload.DatasetError, match="overwrite=True"):
        daskload.convert(lake, tmp_path / "out", columns="a")
    assert [9] not in dense(daskload.convert(lake, tmp_path / "out", columns="a", overwrite=True))


def test_one_file_that_is_named_is_read_with_a_warning(lake, tmp_path, caplog):
    file = next(lake.glob("k=007/*/*.parquet"))
    assert dense(daskload.convert(file, tmp_path / "out", columns="a")) == [[9]]
    assert "one file of the Delta table" in caplog.text


def hide_a_row(action):
    vector = {
        "storageType": "i",
        "pathOrInlineDv": "wi5b=000010000siXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L",
    }
    action.get("add", {})["deletionVector"] = vector | {"sizeInBytes": 40, "cardinality": 1}


def rename_a_column(action):
    if metadata := action.get("metaData"):
        schema = json.loads(metadata["schemaString"])
        mapping = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "col-1"}
        schema["fields"][0]["metadata"] = mapping
        metadata["schemaString"] = json.dumps(schema)
        metadata["configuration"] = {"delta.columnMapping.mode": "name"}
    if "protocol" in action:
        action["protocol"] = {"minReaderVersion": 2, "minWriterVersion": 5}


def point_elsewhere(action):
    action.get("add", {})["path"] = "file:///elsewhere/part.parquet"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (hide_a_row, "deletion vectors"),
        (rename_a_column, "column mapping"),
        (point_elsewhere, "another folder"),
        (lambda action: action.get("protocol", {}).get("readerFeatures", []).append("new"), "new"),
        (lambda action: action.pop("metaData", None), "log .* cannot be read"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, edit, message):
    settings = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake(lake := tmp_path / "t", pa.table({"a": [1]}), configuration=settings)
    assert dense(daskload.convert(lake, tmp_path / "allowed but unused")) == [[1]]
    [log] = lake.glob("_delta_log/*.json")
    actions = list(map(json.loads, log.read_text().splitlines()))
    for action in actions:
        edit(action)
    log.write_text("\n".join(map(json.dumps, filter(None, actions))))
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(lake, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "record"),
    [("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
@pytest.mark.parametrize("address", ["", "data", "data/*/*.parquet", ".."])
def test_other_lakes_are_refused_by_name(tmp_path, kind, record, address):
    lake = tmp_path / "warehouse/table"
    for path in (lake / record, part := lake / "data/day=1/0.parquet"):
        path.parent.mkdir(parents=True)
        path.touch()
    pq.write_table(pa.table({"a": [1]}), part)
    with pytest.raises(daskload.InputError, match=f"Apache {kind} table.*plain Parquet"):
        daskload.convert((lake / address).resolve(), tmp_path / "out")
