"""Statistics and transforms, against NumPy and scikit-learn."""

import json
from copy import copy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from click.testing import CliRunner
from formats.test_tenx import write_folder
from helpers import assert_same, flat, python, random_matrix, row_ids, stored_order
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import preprocessing as sk
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import TfidfTransformer

import daskload
from daskload import steps
from daskload.cli.main import main
from daskload.jobs import stats as stats_job
from daskload.jobs.transform import job as transform_job


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(stats_job, "_TASK_BYTES", 9000)
    monkeypatch.setattr(transform_job, "_PART_BYTES", 9000)


def hashed(matrix):
    rows = matrix.tolil()
    named = [zip(map(str, i), v, strict=True) for i, v in zip(rows.rows, rows.data, strict=True)]
    return FeatureHasher(37, input_type="pair").transform(named)


PAIRS = [
    (steps.Tfidf(), TfidfTransformer()),
    (steps.Tfidf(None, sublinear_tf=True), TfidfTransformer(norm=None, sublinear_tf=True)),
    (steps.Normalize(), sk.Normalizer()),
    (steps.Normalize("l1"), sk.Normalizer("l1")),
    (steps.Normalize(total=1e4), sk.FunctionTransformer(lambda m: 1e4 * sk.normalize(m, "l1"))),
    (steps.Log1p(), sk.FunctionTransformer(np.log1p)),
    (steps.Binarize(0.5), sk.Binarizer(threshold=0.5)),
    (steps.MaxAbsScale(), sk.MaxAbsScaler()),
    (steps.VarianceScale(), sk.StandardScaler(with_mean=False)),
    (steps.HashFeatures(37), sk.FunctionTransformer(hashed)),
    (lambda block: block.sqrt(), sk.FunctionTransformer(np.sqrt)),
]


def assert_close(dataset, expected):
    np.testing.assert_allclose(
        dataset.to_scipy()[0].toarray(), expected.toarray(), rtol=2e-5, atol=2e-6
    )
    dataset.verify()


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(PAIRS[:9:2] + PAIRS[7:8]), max_size=3),
    st.sampled_from(PAIRS),
    st.integers(0, 99),
)
def test_any_chain_equals_scikit_learn_on_train_and_test(tmp_path, chain, last, seed):
    chain = [pair for pair in chain if pair not in (PAIRS[4], PAIRS[6])] + [last]
    matrix = random_matrix(150, 12, per_row=4, seed=seed, dtype="float64")
    whole = daskload.convert(
        matrix, tmp_path / "in", dtype="float64", row_group_bytes=2000, overwrite=True
    )
    train, test = whole.split([0.8, 0.2])
    expected = [matrix[train.row_ids], matrix[test.row_ids]]
    for _, theirs in chain:
        expected = list(map(theirs.fit(expected[0]).transform, expected))
    recipe = [copy(ours) for ours, _ in chain]  # as other examples fit these on other rows
    result = daskload.transform(train, tmp_path / "train", recipe, overwrite=True)
    assert_close(result, expected[0])
    assert_close(
        daskload.transform(test, tmp_path / "test", result.steps, overwrite=True), expected[1]
    )


@pytest.mark.parametrize("name", ["bibtex/test_X.mtx", "tenx/scanpy_v3_chr21"])
def test_each_step_equals_scikit_learn_on_real_data(real_data, tmp_path, name):
    dataset = daskload.convert(real_data / name, tmp_path / "in")
    matrix = dataset.to_scipy()[0].astype(float)
    for ours, theirs in PAIRS:
        assert_close(
            daskload.transform(dataset, tmp_path / "out", [copy(ours)], overwrite=True),
            theirs.fit_transform(matrix),
        )


@settings(max_examples=15)
@given(st.integers(0, 99), st.floats(0.1, 0.99) | st.just(1.0))
def test_stats_equal_numpy(tmp_path, seed, share):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 0, 0, -2.5, 1, 7, np.nan, np.inf], (300, 6))
    values[rng.random(300) > 0.8] = 0
    values[:, 4], values[:, 5] = 0, 1e9 + rng.random(300)
    labels = rng.choice([0, 0, 0, 1, -1], (300, 3))
    whole = daskload.convert(
        values, tmp_path, labels=labels, dtype="float64", row_group_bytes=900, overwrite=True
    )
    view = whole.split([share, 1 - share])[0]
    stats, values, labels = daskload.stats(view), values[view.row_ids], labels[view.row_ids] > 0
    finite, lengths = (
        np.where(np.isfinite(values), values, np.nan),
        np.count_nonzero(values, axis=1),
    )
    expected = {
        "feature_counts": np.count_nonzero(values, axis=0),
        "feature_non_finite": np.isnan(finite).sum(0),
        "feature_sums": np.nansum(finite, 0),
        "feature_squares": np.nansum(finite**2, 0),
        "feature_min": np.nanmin(finite, 0),
        "feature_max": np.nanmax(finite, 0),
        "feature_variances": np.nanvar(finite, 0),
        "label_counts": labels.sum(0),
        "n_unlabelled_rows": (~labels.any(1)).sum(),
        "n_empty_rows": (lengths == 0).sum(),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(stats, name), value, rtol=1e-5, err_msg=name)
    quantiles = [0, 0.1, 0.5, 1]
    assert (
        stats.row_length_quantiles(quantiles).tolist()
        == np.quantile(lengths, quantiles, method="inverted_cdf").tolist()
    )


@pytest.mark.parametrize(
    ("chain", "n_passes"),
    [
        ([steps.Normalize(), steps.Log1p(), steps.SelectFeatures([1, 2])], 0),
        ([steps.DropRareLabels(170), steps.Log1p(), steps.MaxAbsScale(), steps.VarianceScale()], 1),
        (
            [
                steps.SelectFeatures(top_k=20),
                steps.Normalize(),
                steps.Tfidf(),
                steps.DropRareLabels(170),
            ],
            1,
        ),
        ([steps.Tfidf(None), steps.SelectFeatures(min_count=90), steps.VarianceScale()], 1),
        ([steps.Tfidf(), steps.MaxAbsScale()], 2),
        ([steps.DropRareLabels(150), steps.DropRows(min_labels=1), steps.Tfidf()], 2),
    ],
)
def test_steps_share_passes_and_give_what_they_would_one_by_one(
    dataset, tmp_path, monkeypatch, chain, n_passes
):
    expected, passes = dataset, []
    for number, step in enumerate(chain):
        expected = daskload.transform(expected, tmp_path / str(number), [copy(step)])
    measure = stats_job.measure
    monkeypatch.setattr(stats_job, "measure", lambda *given: passes.append(1) or measure(*given))
    result = daskload.transform(dataset, tmp_path / "all", chain)
    assert_close(result, expected.to_scipy()[0])
    assert_same(result.to_scipy()[1], expected.to_scipy()[1])
    assert (result.source_features == expected.source_features).all()
    daskload.transform(dataset, tmp_path / "again", result.steps)
    assert len(passes) == n_passes


@pytest.mark.integration
def test_selection_maps_back_and_dropped_rows_keep_their_ids(dataset, source, client, tmp_path):
    chain = [
        steps.SelectFeatures(top_k=9),
        steps.DropRareLabels(150),
        steps.DropRows(min_features=2, min_labels=1),
    ]
    result = daskload.transform(dataset, tmp_path, chain, scheduler=client)
    columns = np.sort(np.argsort(-(source.features != 0).sum(0), kind="stable")[:9])
    labels = np.flatnonzero(source.labels.sum(0) >= 150)
    assert (result.source_features.tolist(), result.source_labels.tolist()) == (
        list(columns),
        list(labels),
    )
    expected = source._replace(
        features=source.features[:, columns], labels=source.labels[:, labels]
    )
    rows = np.flatnonzero((np.diff(expected.features.indptr) >= 2) & (expected.labels.sum(1) >= 1))
    reopened = daskload.open_dataset(tmp_path)
    reopened.verify()
    assert reopened.row_ids.tolist() == list(rows)
    assert stored_order(reopened) == [row for row in stored_order(dataset) if row in rows]
    assert_same(reopened.take(rows[::-7])[0], expected.features[rows[::-7]])
    batches = [
        batch for piece in reopened.split([0.5, 0.5]) for batch in daskload.batches(piece, 20)
    ]
    for batch in batches:
        expected.assert_holds(batch)
    assert sorted(flat(row_ids(batches))) == list(rows)
    with pytest.raises(IndexError):
        reopened.take(np.setdiff1d(range(1000), rows)[:1])


def test_names_survive(tmp_path):
    counts, barcodes = write_folder(tmp_path / "run", 300, is_new=True)
    cells = daskload.convert(tmp_path / "run", tmp_path / "in", row_group_bytes=999)
    result = daskload.transform(
        cells, tmp_path / "out", [steps.SelectFeatures(["B", "MT-1"]), steps.DropRows()]
    )
    assert (result.feature_names, result.feature_ids) == (["B", "MT-1"], ["id3", "id1"])
    assert result.row_names == [
        name for name, n in zip(barcodes, counts[:, [2, 0]].sum(1), strict=True) if n
    ]
    for step in (steps.HashFeatures(3), lambda block: block[:, :2]):
        mixed = daskload.transform(cells, tmp_path / "mixed", [step], overwrite=True)
        assert (mixed.feature_names, mixed.source_features) == (None, None)


@pytest.mark.integration
def test_fitted_steps_apply_in_another_process(dataset, source, tmp_path):
    train = daskload.transform(
        dataset.select(range(500)), tmp_path / "train", [steps.Tfidf(), steps.Binarize(0.3)]
    )
    python("-m", "daskload", "transform", dataset.url, tmp_path / "all", "--steps-from", train.url)
    expected = TfidfTransformer().fit(source.features[:500]).transform(source.features) > 0.3
    assert_same(daskload.open_dataset(tmp_path / "all").to_scipy()[0], expected)
    assert json.loads(next((tmp_path / "train").glob("_steps-*")).read_text())[0]["kind"] == "Tfidf"


def test_reruns_and_refusals(dataset, tmp_path):
    result = daskload.transform(dataset, tmp_path / "a", [steps.Tfidf()])
    assert daskload.transform(dataset, tmp_path / "a", [steps.Tfidf()]).steps[0].is_fitted
    with pytest.raises(daskload.DatasetError, match="its steps was"):
        daskload.transform(dataset, tmp_path / "a", [steps.Tfidf("l1")])
    daskload.transform(dataset, tmp_path / "f", [abs])
    refusals = {
        r"its steps are \[.HashFeatures.\], not \[\]": [steps.HashFeatures(9), *result.steps],
        "function abs, and code is never stored": daskload.open_dataset(tmp_path / "f").steps,
        "as many rows": [lambda block: block[:1]],
        "different widths": [lambda block: block[:, : block.nnz % 7 + 1]],
        "No rows are left": [steps.DropRows(999)],
        "keep no columns": [steps.DropRareLabels(10**9)],
        "needs values above -1": [lambda block: -9 * block, steps.Log1p()],
        "wants column 60": [steps.SelectFeatures([60])],
        "0 features are named": [steps.SelectFeatures(["x"])],
    }
    for message, chain in refusals.items():
        with pytest.raises(daskload.DaskloadError, match=message):
            daskload.transform(dataset, tmp_path / "b", chain)
        assert not (tmp_path / "b/_manifest.json").exists()


def test_to_dask(dataset, source):
    arrays = daskload.to_dask(dataset.select(range(0, 1000, 3)))
    features, labels = arrays
    rows = arrays.row_ids.compute()
    assert sorted(rows) == list(range(0, 1000, 3))
    assert_same(features.compute().tocsr(), source.features[rows])
    assert_same(labels.compute().tocsr(), source.labels[rows])
    assert daskload.to_dask(dataset.select([])).features.compute().shape == (0, 60)


def test_the_report_warns_and_shows_names_as_text(convert_text, tmp_path):
    labels = sp.coo_array(([1, 1], ([0, 1], [0, 0])), shape=(3, 4))
    dataset = convert_text("<script>,b\n1,nan\n2,0\n0,0\n", "x.csv", labels=labels)
    assert (
        CliRunner().invoke(main, ["report", dataset.url, str(tmp_path / "r.html")]).exit_code == 0
    )
    page = (tmp_path / "r.html").read_text()
    for text in (
        "loss NaN: 1",
        "cannot be learned: 3",
        "without labels: 1",
        "without features: 1",
        "&lt;script&gt; (2)",
    ):
        assert text in page
    assert (page.count("<svg"), "<script" in page, "http" in page) == (3, False, False)
    assert (
        "Rows without labels: 1"
        in CliRunner().invoke(main, ["info", dataset.url, "--stats"]).output
    )


def test_mistakes_that_would_lose_or_confuse_data(source, tmp_path):
    dataset = source.convert(tmp_path / "in")
    with pytest.raises(daskload.DatasetError, match="lose its other rows"):
        daskload.transform(dataset.select([1]), dataset.url, [steps.Log1p()], overwrite=True)
    with pytest.raises(daskload.DatasetError, match="Export elsewhere"):
        daskload.export(dataset, dataset.url, "mtx")
    first, second = (
        daskload.transform(dataset, tmp_path / str(n), [steps.SelectFeatures([n])]) for n in (1, 2)
    )
    fitted = daskload.transform(first, tmp_path / "fitted", [steps.Tfidf()]).steps
    with pytest.raises(daskload.InputError, match="differs in its source_features"):
        daskload.transform(second, tmp_path / "out", fitted)


@pytest.mark.parametrize("step", [steps.Tfidf, lambda: steps.SelectFeatures(top_k=5)])
@pytest.mark.parametrize("first_use", ["transform", "a rerun", "fit"])
def test_a_recipe_is_not_fitted_again_on_the_test_rows(dataset, tmp_path, step, first_use):
    train, test = dataset.split([0.8, 0.2])
    recipe = [steps.Log1p(), step()]
    if first_use == "a rerun":
        daskload.transform(train, tmp_path / "train", [steps.Log1p(), step()])
    if first_use == "fit":
        fitted = steps.fit(train, recipe)
    else:
        fitted = daskload.transform(train, tmp_path / "train", recipe).steps
    with pytest.raises(daskload.InputError, match=r"fitted on 800 rows.*\.steps.*steps\.fit"):
        daskload.transform(test, tmp_path / "test", recipe)
    assert not (tmp_path / "test").exists()

    alike = daskload.transform(test, tmp_path / "test", fitted)
    assert_same(alike.to_scipy()[0], steps.apply(fitted, test.to_scipy()[0]))
    again = daskload.transform(train, tmp_path / "again", recipe)
    assert steps.dumps(again.steps) == steps.dumps(fitted)
    apart = daskload.transform(test, tmp_path / "apart", steps.fit(test, recipe))
    assert len(apart) == 200


def test_a_transform_that_fails_does_not_use_up_its_recipe(dataset, tmp_path):
    recipe = [steps.Tfidf()]
    with pytest.raises(daskload.InputError, match="No rows"):
        daskload.transform(dataset.select([]), tmp_path, recipe)
    assert len(daskload.transform(dataset, tmp_path, recipe)) == 1000


@pytest.mark.parametrize(
    ("step", "theirs", "column"),
    [
        (steps.VarianceScale, sk.StandardScaler(with_mean=False), [0.3, 0.1 + 0.2]),
        (steps.VarianceScale, sk.StandardScaler(with_mean=False), [-1e9, -1e9 - 1e-7]),
        (steps.MaxAbsScale, sk.MaxAbsScaler(), [0, 0.1 + 0.2 - 0.3]),
    ],
)
def test_rounding_is_not_scaled_up(tmp_path, step, theirs, column):
    X = np.c_[np.resize(column, 40), np.resize([1e-9, 3e-9], 40), np.resize([7, 7 + 1e-6], 40)]
    fitted = steps.fit(daskload.convert(X, tmp_path, dtype="float64"), [step()])
    scaled = steps.apply(fitted, X).toarray()
    np.testing.assert_array_equal(scaled[:, 0], X[:, 0])
    np.testing.assert_allclose(scaled, theirs.fit_transform(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: steps.Normalize(total="median"), "total must be a number.*RowSums"),
        (lambda: steps.Normalize(total=[1e4]), "total must be a number"),
        (lambda: steps.Normalize(total=np.inf), "total must be above 0 and finite"),
        (lambda: steps.Normalize(1e4), r"Write Normalize\(total=10000.0\)"),
        (lambda: steps.Tfidf(np.array([1, 2])), "norm must be"),
        (lambda: steps.Binarize("0.5"), "threshold must be a number"),
        (lambda: steps.Binarize(None), "threshold must be a number"),
        (lambda: steps.DropRows(None), "min_features must be a whole number"),
        (lambda: steps.HashFeatures(2**64), "n_features must be under"),
        (lambda: steps.SelectFeatures([1, None]), "columns must be.*holds None"),
        (lambda: steps.SelectFeatures([2**70]), "columns must be"),
        (lambda: steps.SelectFeatures([1, "a"]), "both numbers and names"),
        (lambda: steps.SelectFeatures([True, False]), "flatnonzero"),
        (lambda: steps.RowSums("sum", [[1], [2, 3]]), "columns must be"),
        (lambda: steps.RowSums("mito", [], share=True), "empty list.*feature_names"),
        (lambda: steps.RowSums("mito", np.flatnonzero([0])), "empty list"),
        (lambda: steps.SelectFeatures(np.flatnonzero([0])), "empty list"),
    ],
)
def test_a_wrong_argument_is_named_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_quantiles_are_numbers(dataset):
    with pytest.raises(ValueError, match="Quantiles lie from 0 to 1"):
        daskload.stats(dataset).row_length_quantiles("median")


def test_the_median_total_is_had_as_the_refusal_says(dataset, source, tmp_path):
    totals = daskload.transform(dataset, tmp_path, [steps.RowSums("total")]).table()["total"]
    median = np.median(totals)
    found = steps.apply([steps.Normalize(total=median)], source.features).sum(axis=1)
    np.testing.assert_allclose(found[found > 0], np.median(source.features.sum(axis=1)), 1e-5)


def test_a_numpy_threshold_acts_as_it_does_once_stored():
    step, X = steps.Binarize(np.float64(0.1)), np.array([[0.1, 0.2]], np.float32)
    for fitted in ([step], steps.loads(steps.dumps([step]))):
        assert steps.apply(fitted, X).toarray().tolist() == [[0, 1]]


def test_a_function_may_return_a_data_frame():
    def as_frame(block):
        return pd.DataFrame(2 * block.toarray())

    assert steps.apply([as_frame], [[1.0, 0.0]]).toarray().tolist() == [[2, 0]]
