"""A batch's shapes and transforms, on the CPU and on a GPU."""

import io
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from helpers import as_scipy, assert_same, python

import daskload
from daskload.torch import FeatureDropout, Loader, MixUp, SparseBatch


def equal(tensor, expected):
    np.testing.assert_array_equal(tensor.cpu().numpy(), expected, strict=True)


def test_dense_coo_and_padded_shapes(batch, source, device):
    assert (batch.device.type, batch.row_ids.device.type, batch.row_ids.dtype) == (
        device,
        "cpu",
        torch.int64,
    )
    for name in ("features", "labels"):
        expected = getattr(source, name)[batch.row_ids.numpy()].toarray()
        dense, coo, padded = (
            getattr(batch, f"{shape}_{name}") for shape in ("dense", "coo", "padded")
        )
        by_row = np.random.default_rng(0).integers(12, size=(50, 5))
        equal(dense(), expected)
        equal(dense([7, 0, 7]), expected[:, [7, 0, 7]])
        equal(dense(torch.tensor(by_row, device=device)), np.take_along_axis(expected, by_row, 1))
        equal(coo().to_dense(), expected)
        indices, values, mask = padded(20)
        equal(torch.zeros(expected.shape, device=device).scatter_add(1, indices, values), expected)
        equal(mask.sum(1), np.count_nonzero(expected, axis=1))
        assert padded().mask.shape == (50, mask.sum(1).max())


def test_linear_and_embedding_bag_take_a_batch(batch, device):
    bag = torch.nn.EmbeddingBag(60, 4, mode="sum", include_last_offset=True, device=device)
    expected = batch.dense_features() @ bag.weight
    torch.testing.assert_close(
        bag(batch.feature_indices, batch.feature_offsets, batch.feature_values), expected
    )
    torch.testing.assert_close(torch.nn.functional.linear(batch.features, bag.weight.T), expected)


def test_bad_shapes_are_refused(batch):
    for columns, error in [
        ([60], IndexError),
        ([-1], IndexError),
        ([0.5], TypeError),
        ([[1]], ValueError),
    ]:
        with pytest.raises(error, match="columns"):
            batch.dense_features(columns)
    with pytest.raises(ValueError, match="more than length=1"):
        batch.padded_features(1)


def test_moving_and_pickling(batch, source):
    source.assert_holds(pickle.loads(pickle.dumps(batch.to("cpu"))))
    source.assert_holds(batch.to("cpu", non_blocking=False))


def test_autograd_sees_an_attribute_as_one_tensor(batch, device):
    bag = torch.nn.EmbeddingBag(batch.features.shape[1], 2, mode="sum", include_last_offset=True)

    def loss():
        arrays = batch.feature_indices, batch.feature_offsets, batch.feature_values
        return bag.to(device)(*arrays).sum()

    stale = loss()
    batch.feature_values.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    batch.feature_values.requires_grad_()
    loss().backward()
    torch.testing.assert_close(batch.feature_values.grad, bag.weight.sum(1)[batch.feature_indices])


@pytest.mark.parametrize(
    "remake",
    [
        lambda batch: batch.to(batch.device),
        lambda batch: batch.to("cpu", copy=True),
        lambda batch: batch.to(torch.float64),
        lambda batch: batch.replace(labels=batch.labels),
    ],
    ids=["moved", "copied", "cast", "replaced"],
)
def test_editing_labels_does_not_disturb_the_gradient_of_features(batch, remake):
    batch = remake(batch)
    scales = torch.ones_like(batch.feature_values, requires_grad=True)
    loss = (scales * batch.feature_values).sum()
    batch.label_values.mul_(0.9)
    loss.backward()
    assert torch.equal(scales.grad, batch.feature_values)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to("cpu", torch.float64),
        lambda x: x.to("cpu", torch.float64, copy=True),
        lambda x: x.to("cpu", torch.bfloat16, non_blocking=False),
        lambda x: x.to(torch.float16),
        lambda x: x.to(torch.float16, non_blocking=False, copy=True),
        lambda x: x.to(dtype=torch.float64),
        lambda x: x.to(device="cpu", dtype=torch.bfloat16),
        lambda x: x.to(device="cpu", non_blocking=False),
    ],
)
@pytest.mark.parametrize("weights", [None, np.arange(1.0, 1001)], ids=["plain", "weighted"])
def test_to_takes_what_a_tensors_does_and_casts_the_floats(dataset, device, convert, weights):
    batch = next(iter(Loader(dataset, 50, weights=weights, device=device)))
    converted = convert(batch)
    for result in (converted, pickle.loads(pickle.dumps(converted)), converted.replace()):
        for get in (
            lambda b: b.feature_values,
            lambda b: b.label_values,
            lambda b: b.weights,
            lambda b: b.dense_features(),
            lambda b: b.dense_labels(),
        ):
            torch.testing.assert_close(get(result), convert(get(batch)), rtol=0, atol=0)
        for name in ("feature_indices", "feature_offsets", "label_indices", "row_ids"):
            equal(getattr(result, name), getattr(batch, name).cpu().numpy())


def test_to_takes_only_a_device_and_a_dtype_by_position(batch):
    for arguments in [("cpu", True), (torch.ones(1),), (torch.float16, torch.float16)]:
        with pytest.raises(TypeError, match="by name"):
            batch.to(*arguments)


@pytest.mark.parametrize(
    "remake",
    [
        lambda batch: batch.to(batch.device, copy=True),
        lambda batch: batch.to(torch.float64),
        lambda batch: MixUp()(batch),
        lambda batch: pickle.loads(pickle.dumps(batch.replace(labels=batch.labels))),
        lambda batch: pickle.loads(pickle.dumps(SparseBatch.from_scipy(np.ones((400, 400))))),
    ],
    ids=["moved", "cast", "transformed", "unpickled", "large"],
)
def test_the_tensors_of_any_batch_can_be_saved(batch, remake):
    batch, file = remake(batch), io.BytesIO()
    torch.save([batch.features, batch.feature_indices, batch.feature_values], file)
    file.seek(0)
    features, indices, values = torch.load(file, weights_only=True)
    assert torch.equal(features.to_dense(), batch.dense_features())
    assert torch.equal(indices, batch.feature_indices)
    assert torch.equal(values, batch.feature_values)


def test_a_cast_batch_shares_nothing_with_its_source(batch, source):
    cast = batch.to(torch.float64)
    cast.feature_indices.zero_()
    cast.feature_values.zero_()
    source.assert_holds(batch)


def test_the_repr_tells_features_from_entries():
    assert repr(SparseBatch.from_scipy(np.ones((2, 3)))) == (
        "<SparseBatch of 2 rows and 3 features, with 6 entries, on cpu>"
    )
    assert "5,000 features, with 2 entries" in repr(SparseBatch.from_scipy(sp.eye(2, 5000)))


def test_a_cast_covers_replaced_values_and_copies_only_if_it_must(batch):
    replaced = batch.to(torch.float64).replace(features=batch.features)
    assert replaced.to(torch.float64).feature_values.dtype == torch.float64
    assert batch.to(torch.float32).feature_values.data_ptr() == batch.feature_values.data_ptr()


def test_integers_are_never_cast(tmp_path):
    (batch,) = Loader(daskload.convert(np.array([[2**53 + 1]]), tmp_path, dtype="int64"), 1)
    assert batch.to("cpu", torch.float16).feature_values.tolist() == [2**53 + 1]
    with pytest.raises(TypeError, match="floating-point dtype"):
        batch.to("cpu", torch.int32)


def test_a_batch_keeps_its_device_whatever_the_default(dataset):
    def shapes():
        torch.manual_seed(0)
        batch = next(iter(Loader(dataset, 50)))
        return [
            *(batch.features, batch.labels, batch.coo_features(), *batch.padded_features()),
            *(batch.dense_features([3, 1]), batch.dense_labels(columns), batch.dense_labels()),
            *(batch.weights, batch.dataset_ids, MixUp()(batch).features),
            *(FeatureDropout()(batch).features, batch.replace(labels=batch.features).labels),
        ]

    columns = torch.tensor([2, 0])
    expected = shapes()
    with torch.device("meta"):
        found = shapes()
    torch.testing.assert_close(found, expected)


@pytest.mark.integration
def test_the_import_needs_neither_torchs_collating_table_nor_a_default_of_cpu(dataset):
    script = f"""
import torch.utils.data._utils.collate as collate, torch
del collate.default_collate_fn_map
torch.set_default_device("meta")
from daskload.torch import Loader
print(next(iter(Loader({dataset.url!r}, 5))).features.device)
"""
    assert python("-W", "error:Sparse", "-c", script).stdout.strip() == "cpu"


def test_a_function_of_a_batch_compiles_whole(batch):
    def total(batch):
        return batch.feature_values.sum() + batch.label_indices.sum()

    assert torch.compile(total, fullgraph=True, backend="eager")(batch) == total(batch)


def test_a_batch_seen_in_inference_mode_can_be_trained_on(dataset, device):
    batch = next(iter(Loader(dataset, 9, device=device)))
    model = torch.nn.Linear(dataset.n_features, 1, device=device)
    with torch.inference_mode():
        model(batch.features)
    model(batch.features).sum().backward()
    torch.testing.assert_close(model.weight.grad[0], batch.dense_features().sum(0))


def test_a_batchs_tensors_share_its_memory(batch):
    doubled = 2 * batch.dense_features()
    batch.feature_values.mul_(2)
    assert torch.equal(batch.features.to_dense(), doubled)
    assert torch.equal(batch.to("cpu").dense_features(), doubled.cpu())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_a_wide_pattern_without_labels(convert_text, dtype, device):
    text = f"%%MatrixMarket matrix coordinate pattern general\n2 {2**40} 2\n2 {2**40}\n2 1\n"
    (batch,) = Loader(
        convert_text(text, dtype=dtype, shuffle=False), 9, shuffle=False, device=device
    )
    assert_same(as_scipy(batch.features), sp.coo_array(([1, 1], ([1, 1], [0, 2**40 - 1]))))
    equal(batch.dense_features([2**40 - 1, 5]), np.array([[0, 0], [1, 0]], dtype))
    assert [batch.labels, batch.label_offsets, batch.label_indices, batch.label_values] == [
        None
    ] * 4
    with pytest.raises(ValueError, match="no labels"):
        batch.dense_labels()


def test_dense_labels_are_the_labels_values(tmp_path):
    dataset = daskload.convert(np.ones((1, 1)), tmp_path, labels=np.array([[0.5, -1, 0, 3]]))
    (batch,) = Loader(dataset, 1)
    assert batch.dense_labels().tolist() == [[0.5, -1, 0, 3]]
    assert batch.dense_labels([3, 1]).tolist() == [[3, -1]]
    assert batch.labels.to_dense().tolist() == [[0.5, -1, 0, 3]]


def test_a_transform_runs_on_the_device(dataset, device):
    def doubled(batch):
        return batch.replace(features=2 * batch.dense_features()[:, :9])

    for plain, changed in zip(
        Loader(dataset, 500), Loader(dataset, 500, device=device, transform=doubled), strict=True
    ):
        assert changed.device.type == device
        assert_same(as_scipy(changed.features), 2 * as_scipy(plain.features)[:, :9])
        assert_same(as_scipy(changed.labels), as_scipy(plain.labels))


def test_feature_dropout(batch, source):
    torch.manual_seed(0)
    dropped = FeatureDropout(0.25)(batch)
    kept = dropped.feature_values != 0
    assert 0.65 < kept.float().mean() < 0.85
    torch.testing.assert_close(dropped.feature_values[kept], batch.feature_values[kept] / 0.75)
    source.assert_holds(batch)


def test_mixup_blends_features_and_labels_alike(batch, device):
    torch.manual_seed(0)
    mixed = MixUp(2.0)(batch.replace(labels=torch.eye(50, device=device)))
    shares = as_scipy(mixed.labels).toarray()  # each row's own label shows what went into it
    np.testing.assert_allclose(shares.sum(axis=1), 1, rtol=1e-6)
    assert 0.5 <= shares.diagonal().min() < 0.6
    expected = shares @ as_scipy(batch.features)
    np.testing.assert_allclose(as_scipy(mixed.features).toarray(), expected, atol=1e-6)
    assert mixed.padded_labels().mask.shape == (50, 2)


@pytest.mark.parametrize("k", [1, 4, 30])
@pytest.mark.parametrize("scale", [None, np.linspace(0.5, 9, 60, dtype="f4")], ids=type)
def test_the_first_and_the_largest_entries(batch, source, k, scale):
    rows = source.features[batch.row_ids.numpy()].tolil()
    first, top = batch.padded_features(k, truncate=True), batch.top_features(k, scale=scale)
    for number, (columns, values) in enumerate(zip(rows.rows, rows.data, strict=True)):
        scaled = np.float32(values) / (1 if scale is None else scale[columns])
        order = np.argsort(-scaled, kind="stable")
        for found, expected in [
            (first, (columns, values, [True] * len(values))),
            (top, (np.array(columns)[order], scaled[order], [True] * len(values))),
        ]:
            for tensor, items in zip(found, expected, strict=True):
                assert tensor[number].tolist() == [*items, *[0] * k][:k]


def test_the_largest_of_equal_and_negative_integers():
    batch = SparseBatch.from_scipy([[0, -3, 2, 2], [0, 0, 0, -1]])
    indices, values, _ = batch.top_features(3)
    assert (indices.tolist(), values.tolist()) == ([[2, 3, 1], [3, 0, 0]], [[2, 2, -3], [-1, 0, 0]])
    for scale in ([1, 1, 0, 1], [1, 1]):
        with pytest.raises(ValueError, match="scale"):
            batch.top_features(1, scale=scale)


def test_from_scipy_equals_a_loaders_batch(source):
    X = source.features.copy()
    batch = SparseBatch.from_scipy(X, source.labels.tocoo())
    X.data[:] = 0
    source.assert_holds(batch)
    source.assert_holds(pickle.loads(pickle.dumps(batch)))
    assert SparseBatch.from_scipy(X[:0]).labels is None
    with pytest.raises(ValueError, match="1,000 rows and Y has 2"):
        SparseBatch.from_scipy(X, source.labels[:2])


@pytest.mark.parametrize("is_bucketed", [False, True])
def test_fixed_shapes_are_few(dataset, is_bucketed):
    shapes = set()
    for batch in daskload.batches(dataset, 180, fixed_shapes=True, bucket_by_length=is_bucketed):
        indices, values, offsets = batch.fixed
        shapes.add((len(indices), len(values), len(offsets)))
        padded, n_rows = sp.csr_array((values, indices, offsets), (180, 60)), len(batch.row_ids)
        assert_same(padded[:n_rows], batch.features)
        assert (padded[n_rows:].nnz, values[batch.features.nnz :].any()) == (0, False)
    assert shapes == {(1024, 1024, 181), (2048, 2048, 181)}
