"""HoldOut, against pandas' groupby and against conversions of the earlier lines alone."""

import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from click.testing import CliRunner
from sklearn.feature_extraction.text import TfidfTransformer

import daskload
from daskload import InputError, steps
from daskload.cli.main import main
from daskload.steps import HoldOut
from daskload.torch import Loader, RankingMetrics, SparseDataset, ThresholdMetrics

SEQUENCES = {"items": {"sequence": "item"}, "times": {"sequence": "time"}}
RATINGS = {"indices": "item", "values": "rating"}


def log_of(names):
    """Has short histories, repeated items, ratings of 0 and ties in time."""
    rng = np.random.default_rng(0)
    users = rng.permutation(np.repeat(np.arange(40), 1 + np.arange(40) % 9))
    items, ratings, times = (rng.integers(n, size=len(users)) for n in (12, 5, 6))
    items = [f"item {n}" for n in items] if names else items
    return pd.DataFrame({"user": users, "item": items, "rating": ratings / 2, "time": times})


def converted(log, folder, columns=RATINGS):
    return daskload.convert(
        log, folder, rows="user", order="time", columns=columns, fields=SEQUENCES
    )


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    return converted(log_of(names=True), tmp_path_factory.mktemp("log") / "users")


def from_lists(folder, columns=(), fields=(), **keywords):
    fields = {"items": {"sequence": "items"}, **dict(fields)}
    table = pa.table(keywords)
    return daskload.convert(table, folder, columns=columns or [], fields=fields)


def whole(dataset, recipe=None, **keywords):
    [batch] = daskload.batches(dataset, 1000, steps=recipe, shuffle=False, **keywords)
    return batch


def lists(sequences):
    return [each.tolist() for each in np.split(sequences.values, sequences.offsets[1:-1])]


def assert_same(one, other):
    for name in "features", "labels", "_missed_labels":
        assert np.array_equal(getattr(one, name).indptr, getattr(other, name).indptr)
        assert (getattr(one, name) != getattr(other, name)).nnz == 0
    assert lists(one.fields["items"]) == lists(other.fields["items"])


@pytest.mark.parametrize("names", [True, False], ids=["strings", "integers"])
@pytest.mark.parametrize("columns", [RATINGS, {"indices": "item"}, []], ids=str)
def test_inputs_have_only_the_lines_before_the_labels(tmp_path, names, columns):
    log = log_of(names)
    dataset = converted(log, tmp_path / "users", columns)
    column_of = dataset.fields["items"].categories.index if names else int
    histories = [lines for _, lines in log.sort_values("time", kind="stable").groupby("user")]
    for last, skip in (1, 0), (1, 2), (3, 1):
        recipe = steps.fit(dataset, [HoldOut("items", last, skip)])
        features, labels = np.zeros((2, 40, 12))
        items, times = [], []
        for row, lines in enumerate(histories):
            n_kept = max(len(lines) - last - skip, 0)
            codes = list(map(column_of, lines["item"]))
            np.add.at(features[row], codes[:n_kept], lines["rating"][:n_kept].to_numpy())
            if columns != RATINGS:
                features[row, codes[:n_kept]] = 1
            labels[row, codes[n_kept : n_kept + last] if n_kept else []] = 1
            items.append(codes[:n_kept])
            times.append(lines["time"][:n_kept].tolist())
        batch = whole(dataset, recipe)
        assert np.array_equal(batch.features.toarray(), features if columns else features[:, :0])
        assert np.array_equal(batch.labels.toarray(), labels)
        assert (lists(batch.fields["items"]), lists(batch.fields["times"])) == (items, times)


def test_the_features_are_those_of_a_log_that_ends_earlier(users, tmp_path):
    log = log_of(names=True).sort_values("time", kind="stable")
    earlier = log[log.groupby("user").cumcount(ascending=False) >= 2]
    expected = whole(daskload.convert(earlier, tmp_path / "earlier", like=users)).features
    found = whole(users, [HoldOut("items", skip=1)]).features[np.unique(earlier["user"])]
    assert found.dtype == expected.dtype
    for array in "indptr", "indices", "data":
        assert np.array_equal(getattr(found, array), getattr(expected, array))


def test_every_way_to_apply_it_agrees(users, tmp_path):
    recipe = [HoldOut("items", skip=1)]
    expected = whole(users, recipe)
    copy = daskload.transform(users, tmp_path / "copy", recipe)
    assert_same(whole(copy), expected)
    assert_same(whole(users, steps.loads(steps.dumps(copy.steps))), expected)
    arguments = [users.url, str(tmp_path / "cli"), "--step", "hold-out field=items skip=1"]
    assert CliRunner().invoke(main, ["transform", *arguments]).exit_code == 0
    assert_same(whole(daskload.open_dataset(tmp_path / "cli")), expected)
    joined = daskload.concat([users.select(range(20)), users.select(range(20, 40))])
    assert_same(whole(daskload.transform(joined, tmp_path / "joined", recipe)), expected)

    loader = Loader(users, 40, steps=recipe, fields=[], shuffle=False)
    assert loader.label_names == copy.label_names == users.feature_names
    assert loader.n_labels == copy.n_labels == 12
    for batch in next(iter(loader)), SparseDataset(users, steps=recipe, fields=[])[range(40)]:
        assert not batch.fields
        assert np.array_equal(batch.dense_features(), expected.features.toarray())
        assert np.array_equal(batch.dense_labels(), expected.labels.toarray())


def test_logs_with_other_items_are_joined(users, tmp_path):
    log = pd.DataFrame({"user": 99, "item": ["z", "a", "item 3"], "rating": 1.0, "time": [1, 2, 3]})
    other = converted(log, tmp_path / "other")
    for joined, row in (daskload.concat([users, other]), -1), (daskload.concat([other, users]), 0):
        batch, names = whole(joined, [HoldOut("items")]), joined.feature_names
        assert {names[column] for column in batch.features[[row]].indices} == {"z", "a"}
        assert [names[column] for column in batch.labels[[row]].indices] == ["item 3"]
    batch = whole(other.like(users), [HoldOut("items")])
    assert batch.features.nnz == 0
    assert batch.labels.indices.tolist() == [users.feature_names.index("item 3")]


def test_later_steps_are_fitted_on_what_it_leaves_and_serve_any_skip(users):
    recipe = [HoldOut("items", skip=2), steps.DropRareLabels(3), steps.Tfidf()]
    fitted = steps.loads(steps.dumps(steps.fit(users, [*recipe, steps.RowSums("sum")])))
    train = whole(users, recipe[:1])
    train.features.eliminate_zeros()
    tfidf, is_common = TfidfTransformer().fit(train.features), train.labels.sum(0) >= 3
    assert 0 < is_common.sum() < 12
    for skip in 2, 1, 0:
        plain = whole(users, [HoldOut("items", skip=skip)])
        batch = whole(users, [HoldOut("items", skip=skip), *fitted[1:]])
        assert np.allclose(batch.features.toarray(), tfidf.transform(plain.features).toarray())
        assert np.array_equal(batch.labels.toarray(), plain.labels.toarray()[:, is_common])
    assert np.allclose(steps.apply(fitted, plain.features).toarray(), batch.features.toarray())


def test_a_step_on_a_field_is_fitted_on_what_it_leaves(users):
    recipe = [HoldOut("items"), steps.RowSums("sum"), steps.Standardize(field="sum")]
    sums = whole(users, recipe[:1]).features.sum(1)
    found = whole(users, steps.fit(users, recipe)).fields["sum"]
    assert np.allclose(found, (sums - sums.mean()) / sums.std(), atol=1e-5)


def test_an_encoder_serves_whole_histories_and_knows_the_labels(users, tmp_path):
    fitted = steps.fit(users, [HoldOut("items"), steps.DropRareLabels(4), steps.Log1p()])
    names = Loader(users, 8, steps=fitted).label_names
    daskload.Encoder(users, fitted).save(tmp_path / "encoder")
    copy = daskload.transform(users, tmp_path / "copy", fitted)
    record = {"item": ["item 3", "item 5"], "rating": [1.0, 2.0], "time": [1, 2]}
    codes = [users.feature_names.index(name) for name in record["item"]]
    for encoder in daskload.Encoder.load(tmp_path / "encoder"), daskload.Encoder(copy):
        assert (encoder.label_names, encoder.n_labels) == (names, len(names))
        batch = encoder([record])
        assert batch.labels is None
        assert lists(batch.fields["items"]) == [codes]
        assert np.allclose(batch.features.toarray()[0, codes], np.log1p([1, 2]))
        assert_same(whole(users, encoder.steps), whole(copy))


def test_short_histories_are_logged_and_not_scored(tmp_path, caplog):
    dataset = from_lists(tmp_path / "lists", items=[["a", "b"], ["a"], [], ["b", "b", "a"]])
    with caplog.at_level(logging.INFO, "daskload"):
        copy = daskload.transform(dataset, tmp_path / "copy", [HoldOut("items")])
        assert "2 of the 4 rows" in caplog.text
        for loader in Loader(dataset, 4, steps=[HoldOut("items")]), Loader(copy, 4):
            ranking, chosen = RankingMetrics([1]), ThresholdMetrics(2, assume_logits=True)
            for batch in loader:
                always_a = torch.tensor([[9.0, -9.0]] * len(batch))
                ranking.update(always_a, batch)
                chosen.update(always_a, batch)
            assert ranking.compute()["recall@1"] == chosen.compute()["micro_precision"] == 0.5
    assert "2 of some 4 rows that a loader has read" in caplog.text
    assert "2 rows were too short" in caplog.text


def test_held_out_items_that_the_model_lacks_count_as_missed(tmp_path):
    for number, (a, b, c, d) in enumerate(["abcd", range(4)]):
        train = from_lists(tmp_path / f"train-{number}", items=[[a, b, a, b]])
        fitted = steps.fit(train, [HoldOut("items", last=3)])
        table = pa.table({"items": [[b, c, a, d]]})
        test = daskload.convert(table, tmp_path / f"test-{number}", like=train)
        metrics = RankingMetrics([2])
        metrics.update([[1.0, 0.0]], whole(test, fitted))
        assert metrics.compute()["recall@2"] == pytest.approx(1 / 3)


def test_lists_are_cut_alike_and_labels_are_replaced(tmp_path):
    table = pa.table({"items": [["a", "b", "c"]], "stars": [[1.0, 2, 3]], "age": [7], "y": ["old"]})
    fields = {"items": {"sequence": "items"}, "stars": {"sequence": "stars"}, "age": "age"}
    dataset = daskload.convert(
        table, tmp_path / "lists", columns=[], label_columns="y", fields=fields
    )
    copy = daskload.transform(dataset, tmp_path / "copy", [HoldOut("items")])
    for batch in whole(dataset, [HoldOut("items")]), whole(copy):
        assert (lists(batch.fields["stars"]), batch.fields["age"].tolist()) == ([[1, 2]], [7])
        assert batch.labels.toarray().tolist() == [[0, 0, 1]]
    for encoder in daskload.Encoder(copy), daskload.Encoder(dataset, [HoldOut("items")]):
        assert encoder.label_names == copy.label_names == ["a", "b", "c"]
        assert encoder(table).labels is None


@pytest.mark.parametrize("other", [{"indices": "items"}, {"sequence": "more"}], ids=str)
def test_a_field_that_cannot_be_cut_is_refused_where_it_is_delivered(tmp_path, other):
    dataset = from_lists(tmp_path / "lists", fields={"x": other}, items=[[0, 1]], more=[[0, 1, 2]])
    fitted = steps.fit(dataset, [HoldOut("items")])
    with pytest.raises(InputError, match="cannot cut the field 'x'"):
        whole(dataset, fitted)
    with pytest.raises(InputError, match="cannot cut the field 'x'"):
        daskload.transform(dataset, tmp_path / "copy", fitted)
    assert lists(whole(dataset, fitted, fields=["items"]).fields["items"]) == [[0]]


def test_features_that_no_sequence_explains_are_refused(tmp_path):
    dataset = from_lists(tmp_path / "lists", {"indices": "bag"}, items=[["a", "b"]], bag=[[0, 1]])
    with pytest.raises(InputError, match=r"cannot cut the features.*columns=\[\]"):
        Loader(dataset, 1, steps=[HoldOut("items")])


@pytest.mark.parametrize("earlier", [steps.Tfidf(), steps.RowSums("n"), HoldOut("items"), abs])
def test_a_step_that_has_seen_the_future_is_refused(users, tmp_path, earlier):
    with pytest.raises(InputError, match="HoldOut comes after"):
        steps.fit(users, [earlier, HoldOut("items")])
    fitted = steps.fit(users, [earlier])
    with pytest.raises(InputError, match="HoldOut comes after"):
        Loader(users, 8, steps=[*fitted, HoldOut("items")])
    copy = daskload.transform(users, tmp_path / "copy", fitted)
    with pytest.raises(InputError, match="HoldOut comes after"):
        Loader(copy, 8, steps=[HoldOut("items")])


def test_rows_may_be_dropped_before_it_and_after(users, tmp_path):
    recipe = [steps.DropRows(2), HoldOut("items"), steps.DropRows(0, min_labels=1)]
    copy = daskload.transform(users, tmp_path / "copy", recipe)
    assert len(copy) == ((whole(users).features != 0).sum(1) >= 2).sum()


def test_what_it_cannot_take_is_named(tmp_path):
    fields = {"stars": {"sequence": "stars"}}
    dataset = from_lists(tmp_path / "lists", fields=fields, items=[[0, 1]], stars=[[0.5, 1]])
    for name, complaint in ("items", "steps.fit"), ("stars", "of float"), ("item", "is not in"):
        with pytest.raises(InputError, match=complaint):
            Loader(dataset, 1, steps=[HoldOut(name)])
    for keywords in {"last": 0}, {"skip": -1}:
        with pytest.raises(ValueError, match="must be"):
            HoldOut("items", **keywords)
