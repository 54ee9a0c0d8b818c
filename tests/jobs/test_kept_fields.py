"""`ResultWriter(keep=)`, against the table that the dataset was made from."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import daskload
from daskload import InputError, ResultWriter
from daskload.jobs.results import files as sorting

N_ROWS = 300
TABLE = pa.table(
    {
        "x": np.ones(N_ROWS),
        "id": 2**60 + np.arange(N_ROWS),
        "site": [None if n % 5 == 0 else f"site {n % 11}" for n in range(N_ROWS)],
        "title": ["é" * (n % 4) for n in range(N_ROWS)],
        "at": pa.array(np.arange(N_ROWS) * 10**6, pa.timestamp("us", "UTC")),
        "day": pa.array(np.arange(N_ROWS, dtype="int32"), pa.date32()),
        "is_new": np.arange(N_ROWS) % 3 == 0,
        "v": [[n, 0.5] for n in range(N_ROWS)],
    }
)
KEPT = ["site", "id", "title", "at", "day", "is_new", "v"]
FIELDS = {name: name for name in KEPT} | {"title": {"text": "title"}, "m": {"indices": "x"}}


@pytest.fixture(scope="module", params=["stored", "in place"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    pq.write_table(TABLE, folder / "a.parquet", row_group_size=70)
    keywords = {"columns": ["x"], "fields": FIELDS}
    if request.param == "in place":
        return daskload.open_parquet(folder / "a.parquet", **keywords)
    return daskload.convert(folder / "a.parquet", folder / "data", row_group_bytes=2000, **keywords)


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(sorting, "_BUFFER_BYTES", 12_000)
    monkeypatch.setattr(sorting, "_CHUNK_BYTES", 500)


def write(dest, dataset, keep, rank=0, world_size=1):
    ranks = {"rank": rank, "world_size": world_size}
    with ResultWriter(dest, dataset, keep=keep, timeout=60, **ranks) as out:
        for batch in daskload.batches(dataset, 32, fields=[], **ranks):
            out.add(batch, score=2 * batch.row_ids)


@pytest.mark.parametrize("world_size", [1, 2])
def test_fields_come_back_as_the_source_had_them(dataset, tmp_path, world_size):
    view = dataset.split([0.7, 0.3])[0]
    with ThreadPoolExecutor(world_size) as pool:
        list(pool.map(lambda r: write(tmp_path, view, KEPT, r, world_size), range(world_size)))
    found = pq.read_table(tmp_path).sort_by("row_id")
    assert found.column_names == ["row_id", *KEPT, "score"]
    assert found.select(KEPT).to_pylist() == TABLE.select(KEPT).take(view.row_ids).to_pylist()
    assert found["score"].to_pylist() == (2 * view.row_ids).tolist()


def test_a_result_without_rows_has_the_columns(dataset, tmp_path):
    with ResultWriter(tmp_path, dataset, keep=KEPT, partial=True):
        pass
    assert pq.read_table(tmp_path).column_names == ["row_id", *KEPT]


def test_what_cannot_be_kept_is_refused(dataset, tmp_path):
    with pytest.raises(ValueError, match="no field 'sight'"):
        ResultWriter(tmp_path, dataset, keep="sight")
    with pytest.raises(ValueError, match="'m' is a matrix"):
        ResultWriter(tmp_path, dataset, keep=["m"])
    writer = ResultWriter(tmp_path, dataset, keep="id")
    with pytest.raises(InputError, match="'id' is kept"), writer as out:
        out.add([0], id=[1])


def test_ranks_must_keep_the_same(dataset, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(write, tmp_path, dataset, KEPT[:rank], rank, 2) for rank in (0, 1)]
    assert "keeps other fields" in str(runs[0].exception())
