"""`SparseBatch.from_scipy`, given a whole batch of `daskload.batches`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from field_tables import MAKERS, FieldTable
from torch.testing import assert_close

import daskload
from daskload.torch import Loader, SparseBatch

PARTS = (
    *("feature_offsets", "feature_indices", "feature_values", "label_offsets", "label_indices"),
    *("label_values", "row_ids", "dataset_ids", "weights"),
)


def assert_equal_batches(ours, theirs):
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    for name in PARTS:
        assert_close(getattr(ours, name), getattr(theirs, name), **exactly)
    assert list(ours.fields) == list(theirs.fields)
    for name, expected in theirs.fields.items():
        if isinstance(expected, torch.Tensor | tuple):
            assert_close(ours.fields[name], expected, **exactly)
        else:
            np.testing.assert_array_equal(ours.fields[name], expected, strict=True)


def test_it_equals_a_loaders_batch_with_every_kind_of_field(tmp_path):
    table = FieldTable(90)
    source = table.write(tmp_path / "in")
    rows = daskload.convert(source, tmp_path / "out", fields=table.specs, **table.keywords)
    mixture = daskload.mix(rows.split([0.5, 0.5]), [0.8, 0.2])
    loaders = (load(mixture, 40, fields=list(MAKERS)) for load in (daskload.batches, Loader))
    for given, expected in zip(*loaders, strict=True):
        batch = SparseBatch.from_scipy(given)
        assert_equal_batches(batch, expected)
        assert_equal_batches(pickle.loads(pickle.dumps(batch.to(copy=True))), expected)
    assert batch.weights.ne(1).all()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_it_copies_a_batch_without_labels(tmp_path, dtype):
    dataset = daskload.convert(np.eye(4), tmp_path, dtype=dtype)
    [given], [expected] = daskload.batches(dataset, 4), Loader(dataset, 4)
    batch = SparseBatch.from_scipy(given)
    for array in given.features.data, given.row_ids, given.dataset_ids, given.weights:
        array[:] = 7
    assert_equal_batches(batch, expected)


def test_what_does_not_fit_the_batch_is_refused(dataset):
    batch = next(iter(daskload.batches(dataset, 10)))
    with pytest.raises(TypeError, match="Leave Y out"):
        SparseBatch.from_scipy(batch, batch.labels)
    with pytest.raises(ValueError, match="10 row ids, but 3 rows of labels"):
        SparseBatch.from_scipy(replace(batch, labels=batch.labels[:3]))
