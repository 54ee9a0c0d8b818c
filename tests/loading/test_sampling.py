"""Stratified splits, weighted epochs and mixtures."""

import sys
import threading
from itertools import islice

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import flat, row_ids, write_mtx
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import daskload
from daskload.dataset import common_schema as joining
from daskload.torch import Loader, SparseIterableDataset


def test_stratified_splits_of_bibtex(real_data, tmp_path):
    dataset = daskload.convert(real_data / "bibtex/train.xc.txt.gz", tmp_path)
    labels = dataset.to_scipy()[1]
    for seed in range(20):
        stratified, random = (
            labels[dataset.split([0.9, 0.1], seed=seed, stratify=flag)[1].row_ids].sum(0)
            / labels.sum(0)
            for flag in (True, False)
        )
        assert stratified.std() <= random.std() / 2
        assert 0 < stratified.min() <= stratified.max() < 1


def test_stratified_splits_are_exact_and_keep_the_rarest_labels(tmp_path):
    classes = np.repeat(np.arange(21), [3] * 20 + [940])
    first, second = (
        daskload.convert(np.ones((1000, 1)), tmp_path / str(seed), labels=classes, seed=seed).split(
            [0.8, 0.1, 0.1], stratify=True
        )
        for seed in range(2)
    )
    assert [len(piece) for piece in first] == [800, 100, 100]
    assert all(len(set(classes[piece.row_ids])) == 21 for piece in first)
    assert [piece.row_ids.tolist() for piece in first] == [
        piece.row_ids.tolist() for piece in second
    ]
    assert sorted(flat(piece.row_ids for piece in first)) == list(range(1000))


@settings(max_examples=15)
@given(st.integers(1, 4), st.sampled_from([None, 77, 9000]), st.integers(0, 99))
def test_rows_are_drawn_by_weight_in_equal_steps(any_dataset, source, world_size, epoch_rows, seed):
    view = any_dataset.split([0.7, 0.3])[0]
    weights = np.random.default_rng(seed).choice([0, 0.1, 1, 30], 700)
    keywords = {"weights": weights, "epoch_rows": epoch_rows, "seed": seed, "buffer_bytes": 9000}
    ranks = [
        list(Loader(view, 64, rank=r, world_size=world_size, **keywords)) for r in range(world_size)
    ]
    assert len(set(map(len, ranks))) == 1
    counts = np.bincount(flat(row_ids(flat(ranks))), minlength=1000)
    assert counts.sum() == counts[view.row_ids[weights > 0]].sum() == (epoch_rows or 700)
    assert np.abs(counts[view.row_ids] - weights / weights.sum() * counts.sum()).max() < 2
    for batch in ranks[0][:3]:
        source.assert_holds(batch)
        own = weights[np.searchsorted(view.row_ids, batch.row_ids.numpy())]
        np.testing.assert_allclose(batch.weights, weights.mean() / own, rtol=1e-5)


def test_correction_weights_undo_the_sampling(dataset):
    loader, totals = (
        daskload.batches(dataset, 1000, weights=np.arange(1000) % 5 + 0.5),
        np.zeros(1000),
    )
    for _ in range(100):
        for batch in loader:
            np.add.at(totals, batch.row_ids, batch.weights / 100)
    assert abs(totals.mean() - 1) < 0.01
    assert np.abs(totals - 1).max() < 0.9


def test_balanced_weights(tmp_path):
    classes = np.repeat([0, 1, 2], [900, 90, 10])
    dataset = daskload.convert(np.ones((1000, 1)), tmp_path, labels=classes)
    (batch,) = daskload.batches(dataset, 1000, weights=daskload.balanced_weights(dataset, power=1))
    np.testing.assert_allclose(np.bincount(classes[batch.row_ids]), 333, atol=40)


@pytest.fixture
def extra(tmp_path):
    """Stored as a pattern, unlike `dataset`."""
    file = write_mtx(tmp_path / "extra.mtx", sp.eye_array(30, 60), field="pattern")
    return daskload.convert(file, tmp_path / "extra", labels=np.arange(30) % 12)


def test_a_mixture_gives_each_row_once_or_by_share(dataset, source, extra):
    def origins(batches):
        return np.hstack([[batch.dataset_ids.numpy(), batch.row_ids.numpy()] for batch in batches])

    batches = list(
        DataLoader(SparseIterableDataset(daskload.mix([dataset, extra]), 100), None, num_workers=2)
    )
    assert sorted(map(tuple, origins(batches).T)) == [(0, r) for r in range(1000)] + [
        (1, r) for r in range(30)
    ]
    stacked = np.vstack([source.features.toarray(), np.eye(30, 60)])
    for batch in batches:
        np.testing.assert_array_equal(
            batch.dense_features(), stacked[1000 * batch.dataset_ids + batch.row_ids]
        )
    datasets, _ = origins(Loader(daskload.mix([dataset, extra], [3, 1]), 100, epoch_rows=4000))
    assert np.bincount(datasets).tolist() == [3000, 1000]


def test_sampled_mixtures_are_reproducible_and_resume(any_dataset, extra):
    def make(batch_size=50, shares=(1, 1), **keywords):
        return Loader(
            daskload.mix([any_dataset, extra], shares), batch_size, buffer_bytes=9000, **keywords
        )

    loader, whole = make(), row_ids(make(threads=1, cache="memory"))
    assert row_ids(islice(loader, 7)) == whole[:7]
    same, others = make(), [make(33, rank=rank, world_size=2) for rank in range(2)]
    for resumed in (same, *others):
        resumed.load_state_dict(loader.state_dict())
    assert row_ids(same) == whole[7:]
    assert sorted(flat(flat(map(row_ids, others)))) == sorted(flat(whole[7:]))
    assert row_ids(same) != whole
    with pytest.raises(ValueError, match="saved with sampling"):
        make(shares=(2, 1)).load_state_dict(loader.state_dict())


def test_bad_weights_and_mixtures(dataset, tmp_path):
    for weights in ([1, 2], np.zeros(1000), -np.ones(1000), np.full(1000, np.nan)):
        with pytest.raises(ValueError, match="weights"):
            Loader(dataset, 1, weights=weights)
    with pytest.raises(ValueError, match="it has 2 features, not 60"):
        daskload.mix([dataset, daskload.convert(np.eye(2), tmp_path, feature_names=["a", "b"])])


def test_a_long_tail_does_not_crowd_out_the_common_label(tmp_path):
    classes = np.repeat(np.arange(101), [2] * 100 + [800])
    train, valid = daskload.convert(np.ones((1000, 1)), tmp_path, labels=classes).split(
        [0.9, 0.1], stratify=True
    )
    assert (classes[valid.row_ids] == 100).sum() > 50
    assert len(set(classes[train.row_ids])) == 101


def test_columns_that_mean_different_things_are_not_mixed_or_scaled_alike(tmp_path):
    for name in ("a,b", "b,a"):
        (tmp_path / f"{name}.csv").write_text(f"{name}\n1,2\n")
    first, second = (
        daskload.convert(tmp_path / f"{name}.csv", tmp_path / name) for name in ("a,b", "b,a")
    )
    with pytest.raises(ValueError, match="in its feature_names, feature 0 is 'b', not 'a'"):
        daskload.mix([first, second])
    daskload.transform(first, tmp_path / "scaled", [daskload.steps.MaxAbsScale()])
    with pytest.raises(daskload.InputError, match="feature 0 is 'b', not 'a'"):
        daskload.transform(
            second, tmp_path / "out", daskload.open_dataset(tmp_path / "scaled").steps
        )


def count_calls(work):
    """Counts the calls of daskload's own functions, on all threads."""
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("daskload."):
            calls.append(None)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        work()
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("has_row_weights", [False, True])
def test_an_epoch_of_a_weighted_mixture_grows_with_its_members(tmp_path, has_row_weights):
    small = daskload.convert(np.ones((12, 2)), tmp_path).select(range(1, 12, 2))

    def epoch(n_members):
        shares = np.arange(1, n_members + 1)
        weights = np.tile(np.arange(1, 7), n_members) if has_row_weights else None
        loader = daskload.batches(daskload.mix([small] * n_members, shares), 16, weights=weights)
        for batch in loader:
            expected = shares[batch.dataset_ids] / shares.mean()
            if has_row_weights:
                expected *= (batch.row_ids // 2 + 1) / 3.5
            np.testing.assert_allclose(1 / batch.weights, expected, rtol=1e-5)

    epoch(2)
    assert count_calls(lambda: epoch(200)) < 11 * count_calls(lambda: epoch(20))


def test_mixing_compares_each_dataset_with_few_others(tmp_path, monkeypatch):
    members = [daskload.convert(np.ones((1, n)), tmp_path / str(n)) for n in range(1, 13)]
    calls, differences = [], joining.differences
    monkeypatch.setattr(joining, "differences", lambda *a: calls.append(a) or differences(*a))
    daskload.mix(members)
    assert 0 < len(calls) <= len(members)
