"""Arrays given directly, and `.npz` files."""

import io

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import sparse
from helpers import assert_same, label_lists, random_matrix
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload

KINDS = {
    **{name: lambda m, name=name: m.asformat(name) for name in ("csr", "csc", "coo", "lil", "bsr")},
    "csr_matrix": sp.csr_matrix,
    "numpy": lambda m: m.toarray(),
    "sparse.COO": sparse.COO.from_scipy_sparse,
    "sparse.GCXS": sparse.GCXS.from_scipy_sparse,
    "dask": lambda m: da.from_array(m.toarray(), chunks=(7, 4)) * 1,
    "dask of sparse": lambda m: da.from_array(m.toarray(), chunks=(7, 4)).map_blocks(sparse.COO),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(seed=st.integers(0, 999), transpose=st.booleans(), range_bytes=st.integers(1, 999))
def test_every_kind_of_array(tmp_path, kind, seed, transpose, range_bytes):
    matrix = random_matrix(20, 9, per_row=2, seed=seed)
    keywords = {"transpose": transpose, "range_bytes": range_bytes, "overwrite": True}
    dataset = daskload.convert(KINDS[kind](matrix), tmp_path, **keywords)
    assert_same(dataset.to_scipy()[0], matrix.T if transpose else matrix)


@pytest.mark.integration
def test_a_persisted_dask_array_on_a_cluster(client, tmp_path):
    matrix = random_matrix(20, 9, per_row=2, seed=0)
    array = client.persist(KINDS["dask"](matrix))
    dataset = daskload.convert(array, tmp_path, labels=da.arange(20, chunks=6), scheduler=client)
    assert_same(dataset.to_scipy()[0], matrix)
    assert label_lists(dataset) == [[row] for row in range(20)]


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia"])
def test_npz(convert_text, format):
    matrix, file = random_matrix(20, 9, per_row=2, seed=0), io.BytesIO()
    sp.save_npz(file, matrix.asformat(format))
    assert_same(convert_text(file.getvalue(), "x.npz").to_scipy()[0], matrix)
    with pytest.raises(daskload.InputError, match="save_npz"):
        convert_text(file.getvalue()[:-99], "x.npz")


def test_arrays_stack_and_a_rerun_compares_their_content(tmp_path):
    dataset = daskload.convert([np.eye(2), sp.eye_array(2)], tmp_path, labels=[3, 0, 1, 1])
    assert (dataset.n_labels, label_lists(dataset)) == (4, [[3], [0], [1], [1]])
    daskload.convert([np.eye(2), sp.eye_array(2)], tmp_path, labels=[3, 0, 1, 1])
    with pytest.raises(daskload.DatasetError, match="has changed"):
        daskload.convert([np.eye(2), sp.eye_array(2)], tmp_path, labels=[3, 0, 1, 2])


def out_of_bounds():
    matrix = sp.csr_array(np.eye(2))
    matrix.indices[1] = 7
    return matrix


@pytest.mark.parametrize(
    ("array", "keywords", "message"),
    [
        (np.eye(2) * 1j, {}, "Complex"),
        (np.zeros((2, 2, 2)), {}, "two dimensions"),
        (np.array([[0, 1e39]]), {}, "row 0, column 1.*dtype"),
        (np.array([[2**63 - 1]]), {"dtype": "float64"}, "exact in dtype"),
        (np.array([[2**63]], np.uint64), {"dtype": "int64"}, "too large"),
        (np.array([[0.5]]), {"dtype": "int64"}, "not a whole number"),
        (out_of_bounds(), {}, "malformed"),
        (sparse.full((2, 2), 3), {}, "fill_value"),
        (np.eye(2), {"labels": np.array([0, -1])}, "row 1.*found -1"),
        (np.eye(2), {"labels": np.array([0, 5]), "n_labels": 3}, "from 0 to 2"),
        (np.eye(2), {"labels": np.array([["a"], ["b"]])}, "not numbers"),
        (np.eye(2), {"labels": [[0], [0, 1]]}, "list of lists"),
    ],
)
def test_refusals(tmp_path, array, keywords, message):
    with pytest.raises(daskload.InputError, match=message):
        daskload.convert(array, tmp_path / "out", **keywords)
