"""Steps on fields, against pandas and scikit-learn."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from helpers import random_matrix
from sklearn import preprocessing as sk
from sklearn.feature_extraction.text import TfidfTransformer

import daskload
from daskload import InputError, steps
from daskload.cli.main import main
from daskload.jobs import stats as stats_job
from daskload.jobs.transform import job as transform_job
from daskload.steps.values import _log1p

DENSE = ["i1", "i2", "i3"]
FIELDS = {
    "dense": {"dense": DENSE, "fill": 0},
    "user": {"category": "user"},
    "ad": {"category": "ad"},
    "price": "price",
}


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(stats_job, "_TASK_BYTES", 9000)
    monkeypatch.setattr(transform_job, "_PART_BYTES", 9000)


def clicks(seed, n_rows=400):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.integers(-2, 90, (n_rows, 3)), columns=DENSE).astype("Int64")
    table = table.mask(rng.random(table.shape) < 0.1)
    for name in "user", "ad":
        values = pd.Series([f"{name}-{n}" for n in rng.zipf(1.4, n_rows)], dtype=object)
        table[name] = values.where(rng.random(n_rows) > 0.05, None)
    return table.assign(x=rng.integers(2, size=n_rows), price=rng.random(n_rows))


def stored(table, folder, **keywords):
    table.to_parquet(folder.with_suffix(".parquet"))
    if "like" not in keywords:
        keywords = {"columns": ["x"], "fields": FIELDS} | keywords
    return daskload.convert(
        folder.with_suffix(".parquet"), folder, row_group_bytes=3000, **keywords
    )


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    return stored(clicks(0), tmp_path_factory.mktemp("clicks") / "day")


def recipe():
    return [
        steps.DropRareCategories(["user", "ad"], 2),
        steps.Clip(low=0, field="dense"),
        steps.Log1p(field="dense"),
        steps.Standardize(field="dense"),
    ]


def vocabulary(values):
    counts = Counter(values.dropna())
    return sorted((each for each in counts if counts[each] >= 2), key=lambda v: (-counts[v], v))


def assert_as_modelled(fields, train, table):
    def logarithms(rows):
        return np.log1p(rows[DENSE].fillna(0).to_numpy(float).clip(0))

    expected = sk.StandardScaler().fit(logarithms(train)).transform(logarithms(table))
    np.testing.assert_allclose(fields["dense"], expected.astype("float32"), 1e-5, 1e-6, strict=True)
    for name in "user", "ad":
        codes = pd.Index(vocabulary(train[name])).get_indexer(table[name])
        np.testing.assert_array_equal(fields[name], codes.astype("int64"), strict=True)


def loaded(dataset, fitted=None, **keywords):
    [batch] = daskload.batches(dataset, 10**4, shuffle=False, steps=fitted, **keywords)
    return batch.fields


def with_field(values, folder):
    dataset = daskload.convert(np.ones((values.shape[0], 1)), folder, row_group_bytes=3000)
    return daskload.add_fields(dataset, {"f": values})


def test_a_click_log_is_the_same_in_a_loader_a_copy_and_an_encoder(day, tmp_path):
    table = clicks(0)
    train, test = day.split([0.7, 0.3])
    seen, unseen = table.iloc[train.row_ids], table.iloc[test.row_ids]
    fitted = steps.loads(steps.dumps(steps.fit(train, recipe())))
    assert "user-" not in steps.dumps(fitted)
    assert_as_modelled(loaded(test, fitted), seen, unseen)
    copy = daskload.transform(train, tmp_path / "train", recipe())
    copy = daskload.open_dataset(copy.url)
    test_copy = daskload.transform(test, tmp_path / "test", copy.steps)
    assert_as_modelled(loaded(test_copy), seen, unseen)
    assert len(daskload.concat([copy, test_copy])) == len(day)
    described = [copy, daskload.batches(test, 5, steps=fitted)]
    for encoder in daskload.Encoder(train, fitted), daskload.Encoder(copy):
        encoder.save(tmp_path / "encoder")
        described.append(daskload.Encoder.load(tmp_path / "encoder"))
        assert_as_modelled(described[-1](clicks(1)).fields, seen, clicks(1))
        assert list(encoder([{"x": 1, "ad": "ad-1"}]).fields) == ["ad"]
    for each in described:
        assert list(each.fields["user"].categories) == vocabulary(seen.user)
        assert each.fields["dense"].dtype == np.float32
    later = stored(clicks(1), tmp_path / "later", like=daskload.Encoder(copy))
    assert_as_modelled(loaded(later, copy.steps), seen, clicks(1))


def test_a_later_day_gets_no_code_for_its_new_categories(day, tmp_path):
    fitted = steps.fit(day, recipe())
    later = stored(clicks(1), tmp_path / "later")
    both = daskload.concat([day, later])
    assert len(both.fields["user"].categories) > len(day.fields["user"].categories)
    assert_as_modelled(loaded(both, fitted), clicks(0), pd.concat([clicks(0), clicks(1)]))
    with pytest.raises(InputError, match="has the code"):
        loaded(later, fitted)
    copy = daskload.transform(later, tmp_path / "copy", fitted)
    assert_as_modelled(loaded(copy), clicks(0), clicks(1))


def test_a_field_may_be_left_out(day, tmp_path):
    fitted = steps.fit(day, recipe())
    some = loaded(day, fitted, fields=["ad"])
    assert list(some) == ["ad"]
    np.testing.assert_array_equal(some["ad"], loaded(day, fitted)["ad"])
    assert not loaded(stored(clicks(1), tmp_path / "bare", fields={}), fitted)
    assert steps.apply(fitted, [[2.0]]).toarray().tolist() == [[2.0]]
    with pytest.raises(InputError, match="Encoder"):
        steps.apply(fitted, np.ones((1, 3)))


def test_steps_on_different_fields_share_a_pass(day, monkeypatch):
    plans = []
    measure = stats_job._measure_fields

    def noting(view, runner, plan, sizes):
        plans.append(plan)
        return measure(view, runner, plan, sizes)

    monkeypatch.setattr(stats_job, "_measure_fields", noting)
    steps.fit(day, [*recipe(), steps.MaxAbsScale(field="price")])
    assert len(plans) == 1
    twice = [*recipe(), steps.MaxAbsScale(field="dense"), steps.DropRareCategories("ad", 9)]
    fields = loaded(day, steps.fit(day, twice))
    assert len(plans) == 3
    np.testing.assert_allclose(np.abs(fields["dense"]).max(axis=0), 1)
    assert fields["ad"].max() + 1 == (clicks(0).ad.value_counts() >= 9).sum()


@pytest.mark.integration
def test_processes_fit_the_same(day):
    here, there = (steps.fit(day, recipe(), scheduler=each) for each in ("sync", "processes"))
    assert steps.dumps(here) == steps.dumps(there)


def test_they_are_fitted_on_what_earlier_steps_give(day, tmp_path):
    table = clicks(0).query("x > 0")
    assert_as_modelled(
        loaded(daskload.transform(day, tmp_path / "a", [steps.DropRows(), *recipe()])), table, table
    )
    totals = [steps.Log1p(), steps.RowSums("sum"), steps.Standardize(field="sum")]
    copy = daskload.transform(day, tmp_path / "b", totals)
    served = daskload.Encoder(copy)(clicks(0)).fields
    for fields in loaded(copy), loaded(day, copy.steps), served:
        np.testing.assert_allclose(fields["sum"], sk.scale(clicks(0).x.to_numpy(float)), 1e-5)


PAIRS = [
    (steps.Tfidf, {}, TfidfTransformer()),
    (steps.Normalize, {}, sk.Normalizer()),
    (steps.Log1p, {}, sk.FunctionTransformer(np.log1p)),
    (steps.Binarize, {"threshold": 2}, sk.Binarizer(threshold=2)),
    (steps.Clip, {"low": 0, "high": 3}, sk.FunctionTransformer(lambda X: X.clip(0, 3))),
    (steps.MaxAbsScale, {}, sk.MaxAbsScaler()),
    (steps.VarianceScale, {}, sk.StandardScaler(with_mean=False)),
]


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_each_step_equals_scikit_learn_on_a_field(form, dtype, tmp_path):
    X = np.random.default_rng(0).poisson([0, 0.2, 1, 5], (300, 4)).astype(dtype)
    dataset = with_field(form(X), tmp_path / "data")
    for kind, settings, peer in PAIRS:
        found = loaded(dataset, steps.fit(dataset, [kind(**settings, field="f")]))["f"]
        assert found.dtype == np.float32
        expected = peer.fit_transform(X.astype(float))
        np.testing.assert_allclose(*(sp.csr_array(m).toarray() for m in (found, expected)), 1e-6)


def test_standardize_bears_nan_constants_and_large_offsets(tmp_path):
    noise = np.random.default_rng(0).normal(size=900)
    X = np.column_stack([noise + 1e13, np.full(900, 0.1), noise, np.full(900, np.nan)])
    X[::7, 2] = np.nan
    dataset = with_field(X, tmp_path / "data")
    fitted = steps.fit(dataset, [steps.Clip(low=-9, field="f"), steps.Standardize(field="f")])
    found = loaded(dataset, fitted)["f"]
    np.testing.assert_allclose(found[:, 0], sk.scale(X[:, 0] - 1e13), atol=5e-3)  # 1e13's rounding
    assert (found[:, 1] == 0).all()
    np.testing.assert_allclose(found[:, 2:3], sk.StandardScaler().fit_transform(X[:, 2:3]), 1e-5)
    assert np.isnan(found[:, 3]).all()


def test_clipped_features_store_no_zeros():
    found = steps.apply([steps.Clip(low=0)], np.array([[-1.0, 2.0]]))
    assert (found.indices.tolist(), found.data.tolist()) == ([1], [2.0])


def test_a_long_state_is_stored_as_bytes(tmp_path):
    X = random_matrix(50, 10_000, per_row=8, seed=1, dtype="float64")
    dataset = daskload.convert(X, tmp_path / "data", dtype="float64")
    text = steps.dumps(steps.fit(dataset, [steps.Tfidf()]))
    assert json.loads(text)["steps"][0]["state"]["dtype"] == "float64"
    found = steps.apply(steps.loads(text), X)
    np.testing.assert_allclose(found.toarray(), TfidfTransformer().fit_transform(X).toarray())


def test_meanings_are_checked_field_by_field(day, tmp_path):
    fitted = steps.fit(day, recipe())
    copy = daskload.transform(day, tmp_path / "copy", fitted)
    for again in fitted, fitted[:1], fitted[3:]:
        with pytest.raises(InputError, match=r"in its field .* its steps are"):
            loaded(copy, again)
    logged = daskload.transform(day, tmp_path / "logged", [steps.Log1p(field="price"), *fitted])
    with pytest.raises(InputError, match="already"):
        loaded(logged, [steps.Log1p(field="price")])
    refitted = daskload.transform(day.select(range(200)), tmp_path / "refitted", recipe())
    for other in day, logged, refitted:
        with pytest.raises(InputError, match="in its field"):
            daskload.concat([copy, other])
    swapped = stored(
        clicks(0), tmp_path / "swapped", fields={"dense": {"dense": DENSE[::-1], "fill": 0}}
    )
    with pytest.raises(InputError, match="component 0"):
        loaded(swapped, fitted)
    apart = steps.fit(day, [steps.MaxAbsScale(), steps.Standardize(field="price")])
    for fields in loaded(day, [*apart, *fitted]), loaded(copy, apart):
        assert_as_modelled(fields, clicks(0), clicks(0))


def test_conditions_and_splits_on_a_copy_go_by_values_or_are_refused(tmp_path):
    sizes = {"category": "size", "categories": ["S", "M", "L"], "ordered": True}
    table = pd.DataFrame({"x": 1, "size": list("SSMLLLLL")})
    dataset = stored(table, tmp_path / "data", fields={"size": sizes})
    copy = daskload.transform(dataset, tmp_path / "copy", [steps.DropRareCategories("size", 2)])
    assert list(copy.fields["size"].categories) == ["L", "S"]
    assert copy.where(pc.field("size") == "S").row_ids.tolist() == [0, 1]
    with pytest.raises(ValueError, match="not known to be ordered"):
        copy.where(pc.field("size") > "M")
    with pytest.raises(ValueError, match="lacks values"):
        copy.split([0.5, 0.5], stratify="size")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (steps.Standardize, "VarianceScale"),
        (steps.Clip, "needs a bound"),
        (lambda: steps.Clip(low=1), "include 0"),
        (lambda: steps.Clip(2, 1, field="price"), "at most high"),
        (lambda: steps.Log1p(field="labels"), "leave it out"),
        (lambda: steps.Log1p(field=["a", "b"]), "its own step"),
        (lambda: steps.Log1p(field="prise"), "lacks. Choose from"),
        (lambda: steps.Log1p(field="user"), "is a category"),
        (lambda: steps.Log1p(field="dense"), r"Row \d+ holds -\d.*Clip"),
        (lambda: steps.Normalize(field="price"), "one number"),
        (lambda: steps.DropRareCategories("price", 2), "takes category fields"),
        (lambda: steps.DropRareCategories([], 2), "no fields"),
    ],
)
def test_what_makes_no_sense_is_refused(day, make, message):
    with pytest.raises((InputError, ValueError, TypeError), match=message):
        loaded(day, steps.fit(day, [make()]))


def test_a_matrix_field_stays_sparse(tmp_path):
    dataset = with_field(sp.eye_array(5, format="csr"), tmp_path / "data")
    for step in steps.Standardize(field="f"), steps.Clip(high=-1, field="f"):
        with pytest.raises(InputError, match="could not stay sparse"):
            steps.fit(dataset, [step])


def test_the_command_line_takes_them(day, tmp_path):
    texts = [
        "drop-rare-categories fields=user,ad min_count=2",
        "clip low=0 field=dense",
        "log1p field=dense",
        "standardize field=dense",
    ]
    flags = [f"--step={text}" for text in texts]
    result = CliRunner().invoke(main, ["transform", str(day.url), str(tmp_path / "copy"), *flags])
    assert result.exit_code == 0, result.output
    assert_as_modelled(loaded(daskload.open_dataset(tmp_path / "copy")), clicks(0), clicks(0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_log1p_of_many_counts_has_the_bits_of_numpy(dtype):
    values = np.random.default_rng(0).integers(0, 5000, 10_000).astype(dtype)
    values[1:9] = -0.0, 0.5, -0.5, 4095, 4096, 1e30, np.inf, np.nan
    assert _log1p(values).tobytes() == np.log1p(values).tobytes()
