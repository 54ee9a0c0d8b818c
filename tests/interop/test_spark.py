import os
import sys
from datetime import datetime, timedelta

import awkward_matrices as awkward
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from field_tables import MAKERS, FieldTable
from helpers import assert_exported, assert_same, from_rows
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import SparkSession
from pyspark.sql.types import ArrayType, IntegerType, StringType, StructField, StructType

import daskload
from daskload.torch import Loader, sparse_bce_with_logits


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1"}
    settings["spark.sql.warehouse.dir"] = str(tmp_path_factory.mktemp("warehouse"))
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
        yield session


@pytest.mark.parametrize("rows_per_group", ["few", "many"])
def test_spark_reads_our_parquet(spark, source, dataset, tmp_path, rows_per_group):
    dataset = (
        dataset
        if rows_per_group == "few"
        else daskload.convert(source.features, tmp_path, labels=source.labels)
    )
    ids, indices, values, labels = zip(*spark.read.parquet(dataset.url).collect(), strict=True)
    assert_exported(
        dataset,
        ids,
        from_rows(indices, values, 60),
        from_rows(labels, map(np.ones_like, labels), 12),
    )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_spark_reads_counts(spark, tmp_path, dtype):
    counts = np.random.default_rng(0).poisson(2, (300, 200)).astype(dtype)
    dataset = daskload.convert(counts, tmp_path, dtype=dtype)
    [part] = tmp_path.glob("*.parquet")
    assert pq.read_metadata(part).row_group(0).column(2).has_dictionary_page
    _, indices, values = zip(*spark.read.parquet(dataset.url).sort("row_id").collect(), strict=True)
    np.testing.assert_array_equal(from_rows(indices, values, 200).toarray(), counts)


@pytest.mark.parametrize("dtype", awkward.DTYPES)
@pytest.mark.parametrize("n_columns", awkward.WIDTHS)
@pytest.mark.parametrize("values", awkward.VALUES)
def test_spark_reads_awkward_matrices(spark, tmp_path, dtype, n_columns, values):
    dataset, matrix = awkward.convert_awkward(tmp_path, dtype, n_columns, values)
    awkward.assert_table_holds(spark.read.parquet(dataset.url).toArrow(), matrix)


def test_spark_reads_fields(spark, tmp_path):
    table = FieldTable(400, [name for name in MAKERS if name != "time 0"])  # in nanoseconds
    source = table.write(tmp_path / "in")
    dataset = daskload.convert(
        source, tmp_path / "out", fields=table.specs, row_group_bytes=30_000, **table.keywords
    )
    daskload.add_fields(dataset, {"skipped": range(400)})
    table.assert_table(spark.read.parquet(dataset.url).toArrow())


def test_a_spark_jobs_vectors_convert_and_train(spark, source, tmp_path):
    dense = source.features.toarray().astype(float)
    classes = dense[:, :3].argmax(axis=1)
    vectors = [
        Vectors.dense(row) if n % 3 else Vectors.sparse(60, np.flatnonzero(row), row[row != 0])
        for n, row in enumerate(dense)
    ]
    frame = spark.createDataFrame(
        list(zip(vectors, classes.astype(float).tolist(), strict=True)), ["features", "label"]
    )
    frame.write.parquet(str(tmp_path / "job"))
    dataset = daskload.convert(
        tmp_path / "job", tmp_path / "out", columns="features", label_columns="label"
    )
    assert_same(dataset.to_scipy()[0], source.features)

    model, loader = torch.nn.Linear(60, 3), Loader(dataset, 50)
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    for batch in (batch for _ in range(10) for batch in loader):
        optimizer.zero_grad()
        sparse_bce_with_logits(model(batch.features), batch).backward()
        optimizer.step()
    assert (model(torch.tensor(dense).float()).argmax(1).numpy() == classes).mean() > 0.95


def test_a_spark_table_gives_the_same_rows_in_place(spark, source, tmp_path):
    rows = [
        (
            Vectors.sparse(60, row.indices, row.data.astype(float)),
            row.indices.tolist()[::-1],
            [f"w{k}" for k in row.indices],
            float(n % 2),
            f"2026-01-{n % 3 + 1:02}",
            datetime(2026, 1, 1) + timedelta(hours=n),
        )
        for n, row in enumerate(source.features[[n]] for n in range(1000))
    ]
    schema = StructType([StructField("x", VectorUDT())]).add("ids", ArrayType(IntegerType()))
    schema = schema.add("words", ArrayType(StringType())).add("y", "double").add("day", "string")
    frame = spark.createDataFrame(rows, schema.add("time", "timestamp"))
    frame.write.partitionBy("day").parquet(str(tmp_path / "job"))
    fields = {"day": "day", "time": "time", "ids": {"indices": "ids"}}
    fields["words"] = {"hash": "words", "n_columns": 99}
    keywords = {"columns": "x", "label_columns": "y", "n_labels": 1, "fields": fields}
    there = daskload.open_parquet(tmp_path / "job", row_group_bytes=9000, **keywords)
    stored = daskload.convert(tmp_path / "job", tmp_path / "out", **keywords)
    for ours, theirs in zip(there.to_scipy(), stored.to_scipy(), strict=True):
        assert_same(ours, theirs)
    table = there.table(fields)
    assert table.equals(stored.table(fields))
    assert_same(there.take(np.argsort(table["time"].to_numpy()))[0], source.features)
    assert len(there.where([("day", ">", "2026-01-01")])) == 666
