"""Where two meanings meet and differ, and the view that makes them one."""

import pickle
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import assert_same, random_matrix, snapshot
from hypothesis import given
from hypothesis import strategies as st

import daskload
from daskload import DatasetError, InputError, steps
from daskload.core.column_moves import moved
from daskload.core.rows import Csr
from daskload.core.schema import MatrixType

TABLE = pd.DataFrame(
    {
        "a": [1.0, 2000.0],
        "b": [1.0, 0.5],
        "kind": ["cat", "dog"],
        "user": ["ann@x.org", "bob@x.org"],
    }
)


@pytest.fixture
def convert(tmp_path):
    def run(name, table=TABLE, **keywords):
        table.to_parquet(tmp_path / f"{name}.parquet")
        usual = {"columns": ["a", "b"], "label_columns": "kind", "fields": ["user"]}
        return daskload.convert(tmp_path / f"{name}.parquet", tmp_path / name, **usual | keywords)

    return run


def through(dataset, fitted, **keywords):
    [batch] = daskload.batches(dataset, 100, steps=fitted, **keywords)
    return batch.features.toarray()[np.argsort(batch.row_ids)]


@pytest.mark.parametrize(
    "recipe", [[steps.Log1p()], [steps.MaxAbsScale()], [steps.HashFeatures(8)]]
)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"columns": ["b", "a"]}, "feature 0 is 'b', not 'a'"),
        ({"columns": ["a"]}, "1 features, not 2"),
        ({"table": TABLE.assign(kind=["dog", "eel"])}, "label 0 is 'dog', not 'cat'"),
        ({"table": TABLE.assign(user="bob@x.org")}, "'bob@x.org' has the code 0, not 1"),
        ({"table": TABLE.assign(user="al")}, "'al' has the code 0, which is another value's"),
    ],
)
def test_fitted_steps_name_what_differs_and_the_cure(convert, tmp_path, recipe, changes, message):
    train, test = convert("train"), convert("test", **changes)
    fitted = steps.loads(steps.dumps(steps.fit(train, recipe)))
    with pytest.raises(InputError, match=rf"{message}.*dataset\.like\(other\)"):
        daskload.batches(test, 1, steps=fitted)
    if "code" not in message:  # which a copy can put right
        with pytest.raises(InputError, match=message):
            daskload.transform(test, tmp_path / "out", fitted)
    assert through(test.like(train), fitted).shape == through(train, fitted).shape


def test_a_transform_gives_categories_the_fitted_codes_and_loses_none(convert, tmp_path):
    train, day = convert("train"), convert("day", TABLE.assign(user=["al", "bob@x.org"]))
    fitted = steps.fit(train, [steps.Log1p()])
    first, second = (
        daskload.transform(each, tmp_path / name, fitted)
        for name, each in (("1", train), ("2", day))
    )
    assert second.fields["user"].categories == ["(left out) 0", "bob@x.org", "al"]
    users = daskload.concat([first, second]).table()["user"].to_pylist()
    assert users == ["ann@x.org", "bob@x.org", "al", "bob@x.org"]
    ranked = {"user": {"category": "user", "categories": ["bob@x.org", "al"], "ordered": True}}
    with pytest.raises(InputError, match="has the code 0, not 1"):
        daskload.transform(convert("ranked", fields=ranked), tmp_path / "3", fitted)


def test_steps_on_labels_and_on_features_may_be_taken_apart_and_joined(convert, tmp_path):
    train = convert("train", pd.concat([TABLE, TABLE[1:]]))
    drop, scale = steps.fit(train, [steps.DropRareLabels(2), steps.MaxAbsScale()])
    [own_drop], [own_scale] = (
        steps.fit(train, [each]) for each in (steps.DropRareLabels(2), steps.MaxAbsScale())
    )
    expected = through(train, [drop, scale])
    for fitted in [scale], [own_scale, own_drop], [own_drop, own_scale]:
        np.testing.assert_array_equal(through(train, fitted), expected)
    np.testing.assert_array_equal(
        through(daskload.transform(train, tmp_path / "t", [drop]), [own_scale]), expected
    )
    with pytest.raises(InputError, match="is 'eel', not 'dog'"):
        through(convert("test", TABLE.assign(kind=["cat", "eel"])), [scale])


def test_lists_side_by_side_must_be_in_one_order(convert, tmp_path):
    table = TABLE.assign(v=[[1.0, 2.0], [3.0, 4.0]])
    one, other = (
        convert("one", table, columns=["v", "a"]),
        convert("other", table, columns=["a", "v"]),
    )
    fitted = steps.fit(one, [steps.MaxAbsScale()])
    for meet in (
        lambda: through(other, fitted),
        lambda: daskload.concat([one, other]),
        lambda: other.like(one),
    ):
        with pytest.raises(
            InputError, match=r"other columns, or in another order\. Read its source"
        ):
            meet()
    again = daskload.convert(
        tmp_path / "other.parquet", tmp_path / "again", like=one, columns=["a", "v"]
    )
    np.testing.assert_array_equal(through(again, fitted), through(one, fitted))


def test_a_view_cannot_give_text_labels_the_ids_of_labels_without_names(convert):
    with pytest.raises(InputError, match="text, such as 'cat'"):
        convert("text").like(convert("ids", TABLE.assign(kind=[0, 1])))


def test_views_that_are_like_one_dataset_share_its_names(tmp_path):
    names = [f"gene-{number}" for number in range(5000)]
    train = daskload.convert(np.ones((1, 5000)), tmp_path, feature_names=names)
    few, many = (
        len(pickle.dumps(daskload.concat([train.like(train) for _ in range(n)]))) for n in (1, 20)
    )
    assert many < 2 * few


def test_a_category_that_is_not_delivered_may_differ(convert):
    train, test = convert("train"), convert("test", TABLE.assign(user="al"))
    fitted = steps.fit(train, [steps.MaxAbsScale()])
    np.testing.assert_array_equal(through(test, fitted, fields=[]), through(train, fitted))


def test_labels_and_categories_may_go_on_after_the_fitted_ones(convert):
    train = convert("train", pd.concat([TABLE, TABLE[1:]]))
    more = pd.concat([TABLE, TABLE[:1].assign(kind="eel", user="cy")])
    fitted = steps.fit(train, [steps.DropRareLabels(2), steps.Log1p()])
    loader = daskload.batches(convert("test", more), 3, steps=fitted)
    [batch] = loader
    order = np.argsort(batch.row_ids)
    assert (loader.label_names, batch.labels.toarray()[order].tolist()) == (
        ["dog"],
        [[0], [1], [0]],
    )
    assert np.diff(batch._missed_labels.indptr)[order].tolist() == [1, 0, 1]
    assert len(set(batch._missed_labels.indices)) == 2


def test_a_dataframe_in_another_order_is_refused_by_apply(convert):
    fitted = steps.fit(convert("train"), [steps.MaxAbsScale()])
    assert steps.apply(fitted, TABLE[["a", "b"]]).toarray()[1].tolist() == [1, 0.5]
    with pytest.raises(InputError, match=r"feature 0 is 'b', not 'a'.*Encoder"):
        steps.apply(fitted, TABLE[["b", "a"]])


def test_steps_are_refused_after_other_steps_than_they_were_fitted_after(convert, tmp_path):
    raw = convert("train")
    first = daskload.transform(raw, tmp_path / "first", [steps.Log1p()])
    second = daskload.transform(first, tmp_path / "second", [steps.MaxAbsScale()])
    first, second = (daskload.open_dataset(each.url) for each in (first, second))
    with pytest.raises(InputError, match=r"its steps are \['Log1p'\], not \[\].*like="):
        through(first, first.steps)
    with pytest.raises(InputError, match=r"its steps are \[\], not \['Log1p'\]"):
        through(raw, second.steps)
    for twice in (
        through,
        lambda dataset, recipe: daskload.transform(dataset, tmp_path / "x", recipe),
    ):
        with pytest.raises(InputError, match=r"by these steps already.*steps\.fit"):
            twice(first, [steps.Log1p()])
    with pytest.raises(DatasetError, match=r"its steps are \['Log1p'\], not \[\]"):
        daskload.mix([raw, first])
    expected = second.to_scipy()[0].toarray()
    np.testing.assert_allclose(through(raw, [*first.steps, *second.steps]), expected)
    meant = through(first, steps.fit(first, [steps.Log1p()]))
    np.testing.assert_allclose(meant, np.log1p(np.log1p(TABLE[["a", "b"]])), 1e-6)


def test_selecting_by_name_first_still_puts_columns_in_order(convert):
    train, test = convert("train"), convert("test", columns=["b", "a"])
    fitted = steps.fit(train, [steps.Normalize(), steps.SelectFeatures(top_k=1), steps.Tfidf()])
    found = through(test, [steps.SelectFeatures(["a", "b"]), *fitted])
    np.testing.assert_array_equal(found, through(train, fitted))


@pytest.mark.parametrize("join", [daskload.concat, daskload.mix])
def test_a_vectors_components_must_be_in_one_order(convert, join):
    one, other = (
        convert("one", fields={"v": ["a", "b"]}),
        convert("other", fields={"v": ["b", "a"]}),
    )
    with pytest.raises(DatasetError, match=r"'v', component 0 is 'b', not 'a'.*dataset\.like"):
        join([one, other])
    [batch] = daskload.batches(join([one, other.like(one)]), 4)
    assert sorted(batch.fields["v"].tolist()) == [[1, 1], [1, 1], [2000, 0.5], [2000, 0.5]]
    with pytest.raises(DatasetError, match="Read its source again"):
        convert("third", TABLE.assign(c=1.0), fields={"v": ["a", "c"]}).like(one)


def test_a_mixture_has_the_types_and_widths_of_a_concatenation(tmp_path):
    narrow = daskload.convert(np.eye(2), tmp_path / "narrow", labels=[2, 0])
    wide = daskload.convert(np.eye(3), tmp_path / "wide", labels=[0, 1, 3], dtype="float64")
    [batch] = daskload.batches(daskload.mix([narrow, wide]), 5)
    order = np.argsort(2 * batch.dataset_ids + batch.row_ids)
    for found, expected in zip(batch, daskload.concat([narrow, wide]).to_scipy(), strict=True):
        assert_same(found[order], expected)


def test_stored_steps_hold_no_category_and_a_copy_no_hash_of_one_that_it_lacks(convert, tmp_path):
    train = convert("train")
    assert "x.org" not in steps.dumps(steps.fit(train, [steps.Log1p()]))
    daskload.transform(train.select([0]), tmp_path / "ann", [steps.Log1p()])
    [step] = daskload.open_dataset(tmp_path / "ann").steps
    assert [bool(hash) for hash in step._input.categories["user"].to_pylist()] == [True, False]
    assert through(train, [step]).shape == (2, 2)
    with pytest.raises(InputError, match=r"'bob@x.org' has the code 0, which is another"):
        through(daskload.concat([train], categories={"user": ["bob@x.org", "ann@x.org"]}), [step])


def test_a_loader_tells_its_names_and_fields_after_its_steps(convert):
    train = convert("train")
    fitted = steps.fit(
        train, [steps.RowSums("total"), steps.SelectFeatures(["b"]), lambda X: 2 * X]
    )
    loader = daskload.batches(train, 1, steps=fitted)
    assert (loader.feature_names, list(loader.fields)) == (["b"], ["user", "total"])
    assert loader.fields["user"] == train.fields["user"]
    assert (
        daskload.batches(train, 1, steps=[steps.HashFeatures(4)], fields=[]).feature_names is None
    )


@pytest.fixture
def swapped(tmp_path):
    """A dataset of several row groups, another with its columns reversed, and the first's rows."""
    X, names = random_matrix(300, 40, per_row=6, seed=0), [f"f{n}" for n in range(40)]
    small = {"labels": np.arange(300) % 3, "row_group_bytes": 2000}
    test = daskload.convert(X, tmp_path / "test", feature_names=names, **small)
    test = daskload.add_fields(test, {"user": [f"u{row % 9}" for row in range(300)]})
    train = daskload.convert(
        X[:2], tmp_path / "train", feature_names=names[::-1], **small | {"labels": [0, 2]}
    )
    return test, daskload.add_fields(train, {"user": ["u5", "u1"]}), X


def test_a_view_is_split_and_resumed_as_its_source_is(swapped):
    test, train, X = swapped
    view = pickle.loads(pickle.dumps(test.like(train)))
    for way in {}, {"groups": "user"}, {"stratify": True}:
        ours, theirs = (each.split([200, 100], **way)[1].row_ids for each in (view, test))
        assert ours.tolist() == theirs.tolist()
    first, later = daskload.batches(test, 50), daskload.batches(view, 50)
    done = [batch.row_ids for batch in islice(first, 2)]
    later.load_state_dict(first.state_dict())
    for batch in later:
        assert_same(batch.features, X[batch.row_ids][:, ::-1])
        done.append(batch.row_ids)
    assert sorted(np.concatenate(done)) == list(range(300))


def test_a_cache_tells_a_view_from_its_source_and_from_another_view(swapped, tmp_path):
    test, train, X = swapped
    for dataset, step in (test, 1), (test.like(train), -1), (test.like(train).like(test), 1):
        for batch in daskload.batches(dataset, 100, cache=tmp_path / "cache"):
            assert_same(batch.features, X[batch.row_ids][:, ::step])


def test_a_view_writes_nothing_and_takes_new_fields_for_its_source(swapped, tmp_path):
    test, train, X = swapped
    before = snapshot(tmp_path)
    view = test.select(range(0, 300, 2)).like(train)
    assert len(view.where([("user", "==", "u5")])) == sum(row % 9 == 5 for row in range(0, 300, 2))
    assert len(view.where([("user", "==", "u2")])) == 0
    assert snapshot(tmp_path) == before
    view = daskload.add_fields(view, {"score": np.arange(150.0)})
    assert_same(view.to_scipy()[0], X[::2, ::-1])
    assert view.table(["score"])["score"].to_pylist() == list(range(150))
    assert "score" in daskload.open_dataset(test.url).fields


@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 20, 300, 70_000]),
    st.sampled_from(["float32", "int64", None]),
)
def test_moving_columns_is_what_scipy_does(seed, width, dtype):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 15, 16, 17, 256, 257, 900], 6).clip(max=width)
    rows = [np.sort(rng.choice(width, length, replace=False)) for length in lengths]
    values = rng.integers(1, 9, lengths.sum()) if dtype else np.ones(lengths.sum())
    X = sp.csr_array(
        (values.astype(dtype or "f4"), np.concatenate(rows), np.cumsum([0, *lengths])), (6, width)
    )
    origins = rng.permutation(width)[: rng.integers(width // 2, width) + 1]
    places = np.full(width, -1, np.int32)
    places[origins] = np.arange(len(origins))
    type = MatrixType(len(origins), X.dtype.name, dtype is not None)
    found = moved(Csr.from_scipy(X, has_values=dtype is not None), places, type).to_scipy()
    assert found.has_canonical_format
    assert (found != X[:, origins]).nnz == 0
