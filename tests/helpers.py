import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import scipy.sparse as sp

import daskload

ROOT = Path(__file__).parents[1]
SMALL = {"range_bytes": 20_000, "part_bytes": 40_000, "row_group_bytes": 2_000}


class Matrices(NamedTuple):
    features: sp.csr_array
    labels: sp.csr_array
    features_path: Path
    labels_path: Path

    def convert(self, dest, **keywords):
        return daskload.convert(
            self.features_path, dest, labels=self.labels_path, **SMALL | keywords
        )

    def write_table(self, path):
        X, Y = self.features, self.labels
        arrays = {"i": (X, X.indices), "v": (X, X.data), "y": (Y, Y.indices)}
        lists = {name: pa.ListArray.from_arrays(m.indptr, a) for name, (m, a) in arrays.items()}
        pq.write_table(pa.table(lists), path, row_group_size=150)
        return path

    def open_in_place(self, url):
        columns = {"columns": {"indices": "i", "values": "v"}, "label_columns": {"indices": "y"}}
        return daskload.open_parquet(url, row_group_bytes=3000, **columns)

    def assert_stored_in(self, dataset):
        features, labels = dataset.to_scipy()
        assert_same(features, self.features)
        assert_same(labels, self.labels)

    def assert_holds(self, batch):
        """The batch equals the source's rows at its row ids."""
        rows = np.asarray(batch.row_ids)
        assert_same(as_scipy(batch.features), self.features[rows])
        assert_same(as_scipy(batch.labels), self.labels[rows])


def random_matrix(n_rows, n_columns, *, per_row, seed, dtype="float32"):
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(n_rows), rng.integers(0, 2 * per_row + 1, n_rows))
    columns = rng.integers(n_columns, size=len(rows))
    matrix = sp.csr_array((np.ones(len(rows)), (rows, columns)), shape=(n_rows, n_columns))
    matrix.data = rng.random(matrix.nnz) + 0.01
    return matrix.astype(dtype)


def write_mtx(path, matrix, **keywords):
    scipy.io.mmwrite(path, sp.coo_array(matrix), **{"symmetry": "general"} | keywords)
    return path


def read_mtx(path):
    return sp.csr_array(scipy.io.mmread(path))


def as_scipy(matrix):
    if sp.issparse(matrix):
        return matrix
    import torch

    parts = matrix.crow_indices().cpu(), matrix.col_indices().cpu(), matrix.values().cpu()
    torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True)
    return sp.csr_array(tuple(part.numpy() for part in parts[::-1]), shape=matrix.shape)


def assert_same(actual, expected):
    """Equal in shape, structure and every value; `actual` must be canonical already."""
    expected = sp.csr_array(expected, copy=True)
    expected.sum_duplicates()
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(actual.indptr, expected.indptr)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_array_equal(actual.data, expected.data.astype(actual.dtype))


def from_rows(indices, values, n_columns):
    indices, values = list(indices), list(values)
    offsets = np.cumsum([0, *map(len, indices)])
    parts = np.concatenate(values), np.concatenate(indices).astype(int), offsets
    return sp.csr_array(parts, shape=(len(indices), n_columns))


def assert_exported(dataset, ids, *matrices):
    """Another reader found each of the dataset's rows, to the last bit."""
    assert sorted(ids) == dataset.row_ids.tolist()
    for theirs, ours in zip(matrices, dataset.take(np.asarray(ids)), strict=True):
        assert_same(sp.csr_array(theirs, dtype=float), ours)


def dense(dataset):
    return dataset.to_scipy()[0].toarray().tolist()


def label_lists(dataset):
    return [list(row) for row in dataset.to_scipy()[1].tolil().rows]


def row_ids(batches):
    return [batch.row_ids.tolist() for batch in batches]


def flat(lists):
    return [item for each in lists for item in each]


def stored_order(dataset):
    """As an independent reader finds it."""
    import pyarrow.parquet as pq

    return flat(pq.read_table(part)["row_id"].to_pylist() for part in parts_of(dataset))


def parts_of(dataset):
    return sorted(Path(dataset.url).glob("part-*.parquet"))


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.is_dir() or path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def python(*arguments, check=True, **keywords):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **keywords
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def script(source, dest, preamble="", **keywords):
    paths = str(source.features_path), str(dest)
    keywords = SMALL | keywords | {"labels": str(source.labels_path)}
    return f"import daskload\n{preamble}\ndaskload.convert(*{paths}, **{keywords})"


def signalled(word, nth, name="SIGKILL", method="write"):
    """Code that sends its process a signal after the nth file with this word in its name."""
    return f"""
import itertools, os, signal
from daskload.storage.location import Location
write, count = Location.{method}, itertools.count(1)
def write_then_die(file, *pieces, **keywords):
    write(file, *pieces, **keywords)
    if {word!r} in file.name and next(count) == {nth}:
        os.kill(os.getpid(), signal.{name})
Location.{method} = write_then_die
"""


def assert_clean(dataset, source):
    dataset.verify()
    source.assert_stored_in(dataset)
    assert set(os.listdir(dataset.url)) == {
        "_manifest.json",
        *(part.name for part in parts_of(dataset)),
    }


def variable_cells(seed, n_cells=900, n_genes=400):
    """Counts with skewed means, in three samples that each lack some genes."""
    rng = np.random.RandomState(seed)  # whose numbers never change
    samples, means = rng.randint(3, size=n_cells), rng.lognormal(-2.5, 2, (3, n_genes))
    means *= rng.rand(3, n_genes) > 0.1
    spread = rng.uniform(0.2, 4, n_genes)
    counts = rng.poisson(means[samples] * rng.gamma(spread, 1 / spread, (n_cells, n_genes)))
    return sp.csr_array(counts.astype("f4")), np.array(["b", "a", "c"])[samples]


def outputs_of_ranks(script, n_ranks):
    """Runs a script once for each rank, whose number is its argument. Each prints some JSON."""
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, str(rank)],
            cwd=ROOT / "tests/torch",
            stdout=subprocess.PIPE,
        )
        for rank in range(n_ranks)
    ]
    return [json.loads(rank.communicate()[0]) for rank in ranks]
