"""Delta tables are read at their current version, and Hudi and Iceberg are refused."""

import json
import shutil
from datetime import UTC, date, datetime
from functools import partial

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


def test_files_that_are_named_must_be_current(lake, tmp_path):
    """A shell names every file that its glob matches."""
    file = next(lake.glob("k=007/*/*.parquet"))
    assert dense(daskload.convert(file, tmp_path / "one", columns="a")) == [[9]]
    files = sorted(lake.glob("k=*/*/*.parquet"))
    with pytest.raises(daskload.InputError, match=r"does not list it.*copy them out"):
        daskload.convert(files, tmp_path / "out", columns="a")
    copies = [shutil.copy(file, tmp_path) for file in files]
    assert [2] in dense(daskload.convert(copies, tmp_path / "out", columns="a"))


def edit_log(lake, edit):
    for log in sorted(lake.glob("_delta_log/*.json")):
        actions = list(map(json.loads, log.read_text().splitlines()))
        for action in actions:
            edit(action)
        log.write_text("\n".join(map(json.dumps, filter(None, actions))))


def rename_files(lake, new_name):
    def rename(action):
        if file := action.get("add") or action.get("remove"):
            old, file["path"] = lake / file["path"], new_name(file["path"])
            if old.exists():
                (lake / file["path"]).parent.mkdir(parents=True, exist_ok=True)
                old.rename(lake / file["path"])

    edit_log(lake, rename)


@pytest.mark.parametrize("address", ["", "..", "*", "**"])
@pytest.mark.parametrize(
    "new_name",
    [lambda name: name.partition(".")[0], "x7Q/{}".format, "0101/deep/{}".format],
    ids=["no suffix", "a prefix", "two prefixes"],
)
def test_the_log_decides_whatever_the_files_are_called(tmp_path, new_name, address):
    deltalake.write_deltalake(lake := tmp_path / "warehouse/t", pa.table({"a": [1, 2]}))
    deltalake.DeltaTable(lake).delete("a = 2")
    more = pa.table({"a": [3], "note": ["new"]})
    deltalake.write_deltalake(lake, more, mode="append", schema_mode="merge")
    rename_files(lake, new_name)
    table = daskload.open_parquet((lake / address).resolve(), fields=["note"])
    rows = zip(dense(table), table.table("note")["note"].to_pylist(), strict=True)
    assert sorted(rows) == [([1], None), ([3], "new")]


def test_a_link_into_a_table(lake, tmp_path):
    (tmp_path / "latest").symlink_to(lake / "k=x%20y/n=1")
    assert sorted(dense(daskload.open_parquet(tmp_path / "latest", columns="a"))) == [
        [1],
        [4],
        [5],
        [8],
    ]


def test_other_files_in_the_folder_of_a_table(lake, tmp_path):
    for name in ("_exports", "exports"):
        (lake / name).mkdir()
        pq.write_table(pa.table({"a": [7]}), lake / name / "0.parquet")
    (lake / "exports/x.csv").write_text("a,b\n1,2\n")
    assert dense(daskload.convert(lake / "exports/*.csv", tmp_path / "out")) == [[1, 2]]
    assert dense(daskload.open_parquet(lake / "_exports")) == [[7]]
    with pytest.raises(daskload.InputError, match="lists no rows there"):
        daskload.open_parquet(lake / "exports")


def write_two_files(lake, first, second, rewrite):
    """The first is then written again, as another engine would have."""
    deltalake.write_deltalake(lake, pa.table(first))
    [file] = lake.glob("*.parquet")
    rewrite(pq.read_table(file), file)
    deltalake.write_deltalake(lake, pa.table(second), mode="append")


def rows_by_a(dataset, field):
    return sorted(zip(dense(dataset), dataset.table(field)[field].to_pylist(), strict=True))


@pytest.mark.parametrize("spell", [str.lower, str.upper])
def test_files_may_spell_a_column_in_another_case(tmp_path, spell):
    def respell(table, file):
        pq.write_table(table.rename_columns(list(map(spell, table.column_names))), file)

    first, second = {"Age": [1], "userId": ["x"]}, {"Age": [2], "userId": ["y"]}
    write_two_files(lake := tmp_path / "t", first, second, respell)
    for read in (daskload.open_parquet, partial(daskload.convert, dest=tmp_path / "out")):
        assert rows_by_a(read(lake, fields=["userId"]), "userId") == [([1], "x"), ([2], "y")]


@pytest.mark.parametrize("zone", [UTC, None])
def test_times_have_the_type_in_the_log(tmp_path, zone):
    times = [datetime(2026, 3, day, tzinfo=zone) for day in (1, 2)]

    def as_another_engine(table, file):
        instants = table.set_column(1, "t", table["t"].cast(pa.timestamp("ms", "UTC")))
        is_int96 = zone is not None
        pq.write_table(instants, file, use_deprecated_int96_timestamps=is_int96, store_schema=False)

    first, second = {"a": [1], "t": times[:1]}, {"a": [2], "t": times[1:]}
    write_two_files(lake := tmp_path / "t", first, second, as_another_engine)
    for read in (daskload.open_parquet, partial(daskload.convert, dest=tmp_path / "out")):
        assert rows_by_a(read(lake, fields=["t"]), "t") == [([1], times[0]), ([2], times[1])]


def as_spark_vector(metadata):
    schema = json.loads(metadata["schemaString"])
    [field] = schema["fields"]
    vector = {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT"}
    field["type"] = vector | {"pyClass": "pyspark.ml.linalg.VectorUDT", "sqlType": field["type"]}
    metadata["schemaString"] = json.dumps(schema)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_column_of_spark_vectors(tmp_path, has_checkpoint):
    vectors = [{"type": 0, "size": 3, "indices": [1], "values": [2.5]}]
    deltalake.write_deltalake(lake := tmp_path / "t", pa.table({"v": vectors}))
    if has_checkpoint:
        deltalake.DeltaTable(lake).create_checkpoint()
        [file] = lake.glob("_delta_log/*.checkpoint.parquet")
        actions = pq.read_table(file).to_pylist()
        as_spark_vector(next(filter(None, (action["metaData"] for action in actions))))
        pq.write_table(pa.Table.from_pylist(actions, pq.read_schema(file)), file)
    edit_log(lake, lambda action: "metaData" in action and as_spark_vector(action["metaData"]))
    assert dense(daskload.convert(lake, tmp_path / "out")) == [[0, 2.5, 0]]


@pytest.mark.parametrize(
    ("end", "statistic"),
    [
        (datetime(9999, 12, 31, tzinfo=UTC), "9999-12-31T23:59:59.999-08:00"),
        (date(9999, 12, 31), "+10000-01-01"),
    ],
)
def test_a_statistic_beyond_the_year_9999(tmp_path, end, statistic):
    def overstate(action):
        if add := action.get("add"):
            add["stats"] = json.dumps(json.loads(add["stats"]) | {"maxValues": {"end": statistic}})

    deltalake.write_deltalake(lake := tmp_path / "t", pa.table({"a": [1], "end": [end]}))
    edit_log(lake, overstate)
    assert rows_by_a(daskload.open_parquet(lake, fields=["end"]), "end") == [([1], end)]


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
    edit_log(lake, edit)
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(lake, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "record"),
    [("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
@pytest.mark.parametrize("address", ["", "data", "data/*/*.parquet", "data/day=1/0.parquet", ".."])
def test_other_lakes_are_refused_by_name(tmp_path, kind, record, address):
    lake = tmp_path / "warehouse/table"
    for path in (lake / record, part := lake / "data/day=1/0.parquet"):
        path.parent.mkdir(parents=True)
        path.touch()
    pq.write_table(pa.table({"a": [1]}), part)
    with pytest.raises(daskload.InputError, match=f"Apache {kind} table.*plain Parquet"):
        daskload.convert((lake / address).resolve(), tmp_path / "out")


def test_a_projects_own_metadata_makes_no_iceberg_table(tmp_path):
    for folder in ("metadata", "processed"):
        (tmp_path / folder).mkdir()
    (tmp_path / "metadata/10x_run1.metadata.json").write_text("{}")
    pq.write_table(pa.table({"x": [1.0]}), tmp_path / "processed/t.parquet")
    assert len(daskload.open_parquet(tmp_path / "processed/t.parquet", columns="x")) == 1
