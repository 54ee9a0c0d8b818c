"""Splits, statistics and weights by several fields."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daskload


def dataset_of(table, folder, **keywords):
    return daskload.convert(table.assign(x=1.0), folder, columns=["x"], fields=True, **keywords)


def studies_of(n_donors, seed=0):
    """Donors have uneven sizes, and every study calls its first one D0."""
    rng = np.random.default_rng(seed)
    rows = [
        (f"S{study}", f"D{donor}", int(rng.integers(3)))
        for study, count in enumerate(n_donors)
        for donor in range(count)
        for _ in range(rng.integers(5, 30))
    ]
    return pd.DataFrame(rows, columns=["study", "donor", "kind"]).sample(frac=1, random_state=0)


def pairs(piece, names=("study", "donor")):
    table = piece.table(names).to_pydict()
    return set(zip(*(table[name] for name in names), strict=True))


@pytest.fixture(scope="module")
def table():
    return studies_of([2, 3, 10, 40]).reset_index(drop=True)


@pytest.fixture(scope="module")
def atlas(table, tmp_path_factory):
    return dataset_of(table, tmp_path_factory.mktemp("atlas"), row_group_bytes=2000)


def test_a_group_is_the_rows_that_agree_in_all_fields(atlas):
    train, valid = atlas.split([0.7, 0.3], groups=["study", "donor"])
    assert not pairs(train) & pairs(valid)
    assert pairs(train, ["donor"]) & pairs(valid, ["donor"])
    assert len(train) + len(valid) == len(atlas)
    assert len(valid) / len(atlas) == pytest.approx(0.3, abs=0.02)
    assert pairs(atlas.split([0.7, 0.3], groups=["donor", "study"])[1]) == pairs(valid)
    assert pairs(atlas.split([0.7, 0.3], groups=["donor"])[1]) == pairs(
        atlas.split([0.7, 0.3], groups="donor")[1]
    )
    stable = {"groups": ["study", "donor"], "stable": True}
    part = atlas.where([("study", "!=", "S2")])
    assert pairs(part.split([0.7, 0.3], **stable)[1]) < pairs(atlas.split([0.7, 0.3], **stable)[1])


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_donors_are_held_out_within_each_study(atlas, seed):
    way = {"groups": ["study", "donor"], "stratify": "study", "seed": seed}
    train, valid = atlas.split([0.8, 0.2], **way)
    assert not pairs(train) & pairs(valid)
    assert len(train) + len(valid) == len(atlas)
    assert pairs(train, ["study"]) == pairs(valid, ["study"]) == pairs(atlas, ["study"])
    large = [("study", "==", "S3")]
    assert len(valid.where(large)) / len(atlas.where(large)) == pytest.approx(0.2, abs=0.03)
    assert pairs(atlas.where(large).split([0.8, 0.2], **way)[1]) == pairs(valid.where(large))


def test_the_seed_chooses_the_donors_and_the_storage_does_not(table, atlas, tmp_path):
    def held_out(dataset, seed):
        way = {"groups": ["study", "donor"], "stratify": "study", "seed": seed}
        return pairs(dataset.split([0.8, 0.2], **way)[1])

    members = [dataset_of(rows, tmp_path / name, seed=5) for name, rows in table.groupby("study")]
    assert held_out(daskload.concat(members[::-1]), 1) == held_out(atlas, 1) != held_out(atlas, 2)


def test_folds_hold_out_each_donor_once(atlas, caplog):
    folds = atlas.folds(3, groups=["study", "donor"], stratify="study")
    assert sorted(pair for _, valid in folds for pair in pairs(valid)) == sorted(pairs(atlas))
    assert all({("S1",), ("S2",), ("S3",)} <= pairs(valid, ["study"]) for _, valid in folds)
    assert "1 of the 4 values of 'study' have fewer groups of 'study' with 'donor'" in caplog.text


def test_a_study_of_one_donor_is_trained_on(tmp_path):
    cells = dataset_of(studies_of([1, 4]), tmp_path)
    way = {"groups": ["study", "donor"], "stratify": "study"}
    assert pairs(cells.split([0.2, 0.8], **way)[0], ["study"]) == {("S1",)}
    with pytest.raises(ValueError, match=r"too few groups to spare one\. Leave out stratify"):
        cells.where([("study", "==", "S0")]).split([0.8, 0.2], **way)


def test_groups_that_span_labels_stay_whole_and_share_out_the_rare_ones(tmp_path):
    rng = np.random.default_rng(0)
    users = rng.integers(300, size=3000)
    labels = rng.random((3000, 6)) < 0.3
    labels[:, 5] = users < 10
    dataset = daskload.convert(np.ones((3000, 1)), tmp_path, labels=labels)
    dataset = daskload.add_fields(dataset, {"user": users})
    for seed in range(5):
        train, valid = dataset.split([0.8, 0.2], groups="user", stratify=True, seed=seed)
        assert not set(users[train.row_ids]) & set(users[valid.row_ids])
        shares = labels[valid.row_ids].sum(0) / labels.sum(0)
        np.testing.assert_allclose(shares[:5], 0.2, atol=0.03)
        assert 0.1 < shares[5] < 0.3


def test_each_combination_gets_its_share(table, atlas, tmp_path):
    _, valid = atlas.split([0.75, 0.25], stratify=["study", "kind"])
    whole, held = (
        rows.groupby(["study", "kind"]).size() for rows in (table, table.loc[valid.row_ids])
    )
    assert (held.reindex(whole.index, fill_value=0) - whole / 4).abs().max() <= 1
    members = [dataset_of(rows, tmp_path / name) for name, rows in table.groupby("study")]
    joined = daskload.concat(members[::-1])
    pieces = (
        each.split([0.75, 0.25], stratify=["donor", "kind"])
        for each in (joined, daskload.save(joined, tmp_path / "copy"))
    )
    np.testing.assert_array_equal(*(valid.row_ids for _, valid in pieces))


def test_statistics_and_weights_by_several_fields(table, atlas):
    sizes = table.groupby(["study", "kind"]).size()
    found = daskload.stats(atlas, by=["study", "kind"])
    assert {key: stats.n_rows for key, stats in found.items()} == sizes.to_dict()
    weights = daskload.balanced_weights(atlas, by=["study", "kind"], power=1)
    sums = table.assign(weight=weights).groupby(["study", "kind"]).weight.sum()
    np.testing.assert_allclose(sums, len(table) / len(sizes), rtol=1e-5)
