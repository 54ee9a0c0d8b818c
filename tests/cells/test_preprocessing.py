"""Quality figures, the choice of genes, and PCA. tests/interop compares them with scanpy's."""

import numpy as np
import pytest
import scipy.sparse as sp
import studies
from helpers import variable_cells
from sklearn.decomposition import PCA
from skmisc.loess import loess

import daskload
from daskload import InputError, steps
from daskload.torch import Loader

V3 = {"flavor": "seurat_v3"}


def standardised_variances(X):
    """The method's definition, on a dense matrix."""
    means, variances = X.mean(0), X.var(0, ddof=1)
    varies = variances > 0
    curve = loess(np.log10(means[varies]), np.log10(variances[varies]), span=0.3, degree=2)
    curve.fit()
    z = (X - means)[:, varies] / np.sqrt(10**curve.outputs.fitted_values)
    scores = np.zeros(X.shape[1])
    scores[varies] = (np.minimum(z, np.sqrt(len(X))) ** 2).sum(0) / (len(X) - 1)
    return scores


def most_variable(X, samples, n):
    scores = [standardised_variances(X[samples == each]) for each in np.unique(samples)]
    ranks = np.ma.masked_greater_equal(np.argsort(np.argsort(-np.array(scores))), n)
    order = np.lexsort((-ranks.count(0), np.ma.median(ranks, 0).filled(np.inf)))
    return sorted(order[:n])


def chosen(dataset, *recipe, **keywords):
    return np.flatnonzero(steps.fit(dataset, recipe, **keywords)[-1].state).tolist()


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    counts, samples = variable_cells(0)
    dataset = daskload.convert(counts, tmp_path_factory.mktemp("cells"), row_group_bytes=30_000)
    fields = {"sample": samples, "half": np.arange(len(samples)) % 2}
    return counts.toarray().astype(float), samples, daskload.add_fields(dataset, fields)


def test_genes_are_ranked_on_clipped_counts_in_any_number_of_tasks(sampled, monkeypatch):
    X, samples, dataset = sampled
    monkeypatch.setattr("daskload.jobs.stats._TASK_BYTES", 60_000)
    monkeypatch.setattr("daskload.jobs.stats._MOST_TOTALS", 800)
    both = np.char.add(samples, (np.arange(len(X)) % 2).astype(str))
    for by, groups in (None, np.zeros(len(X))), ("sample", samples), (["sample", "half"], both):
        assert chosen(dataset, steps.HighlyVariable(30, by, **V3)) == most_variable(X, groups, 30)


def test_cells_are_normalised_over_all_genes_and_ranked_on_counts(sampled):
    X, samples, dataset = sampled
    recipe = [steps.Normalize(total=100), steps.Log1p(), steps.HighlyVariable(30, "sample", **V3)]
    fitted = steps.loads(steps.dumps(steps.fit(dataset, recipe)))
    expected = np.log1p(100 * X / X.sum(1, keepdims=True))[:, most_variable(X, samples, 30)]
    np.testing.assert_allclose(steps.apply(fitted, X).toarray(), expected)


def test_a_study_without_donors_is_one_sample(sampled, tmp_path):
    X, samples, _ = sampled
    donors = np.where(samples == "a", None, np.resize(["x", "y"], len(X)))
    dataset = daskload.add_fields(
        daskload.convert(X, tmp_path), {"study": samples, "donor": donors}
    )
    step = steps.HighlyVariable(30, ["study", "donor"], **V3)
    groups = np.char.add(samples, donors.astype(str))
    assert chosen(dataset, steps.Clip(high=2), step) == most_variable(X, groups, 30)


def test_a_sample_too_small_for_a_curve_has_no_say(sampled, tmp_path, caplog):
    X, samples, _ = sampled
    dataset = daskload.convert(np.r_[X, X[:3]], tmp_path)
    dataset = daskload.add_fields(dataset, {"sample": [*samples, "one", "two", "two"]})
    step = steps.HighlyVariable(30, "sample", **V3)
    few = dataset.where([("sample", "!=", "two")])
    assert chosen(few, step) == most_variable(X, samples, 30)
    assert "1 sample(s) have too few cells" in caplog.text
    assert len(chosen(dataset, steps.HighlyVariable(30, "sample", **V3))) == 30
    with pytest.raises(InputError, match="whose 'sample' is 'one' have too few"):
        chosen(dataset.where([("sample", "==", "one")]), steps.HighlyVariable(30, "sample", **V3))


def test_a_study_without_counts_is_named(tmp_path):
    paths = [
        studies.written(studies.cells(0), tmp_path / "good.h5ad"),
        studies.written(studies.as_scanpy(studies.cells(1)), tmp_path / "logged.h5ad"),
    ]
    members = [
        daskload.convert(p, tmp_path / p.stem, columns="X", file_field="study") for p in paths
    ]
    atlas = daskload.concat(members, align="union")
    with pytest.raises(InputError, match=r'takes counts.*from .*logged\.h5ad.*"layers/counts"'):
        chosen(atlas, steps.HighlyVariable(5, **V3))
    with pytest.raises(InputError, match=r"whose 'study' is 'logged\.h5ad' hold other values"):
        chosen(daskload.save(atlas, tmp_path / "copy"), steps.HighlyVariable(5, "study", **V3))


def test_detected_genes_leave_out_stored_zeros(tmp_path):
    X = sp.csr_array(([2.0, 0, -1, 5], [0, 1, 2, 1], [0, 3, 3, 4]))
    recipe = [
        steps.RowSums("n", nonzero=True),
        steps.RowSums("share", [0], share=True, nonzero=True),
    ]
    table = daskload.transform(daskload.convert(X, tmp_path / "a"), tmp_path / "b", recipe).table()
    assert table.to_pydict() == {"row_id": [0, 1, 2], "n": [2, 0, 1], "share": [0.5, 0, 0]}
    assert table["n"].type == "int64"


@pytest.mark.parametrize("density", [0.05, 0.9])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_components_are_scikit_learns(tmp_path, monkeypatch, density, dtype):
    monkeypatch.setattr("daskload.jobs.stats._TASK_BYTES", 5000)
    rng = np.random.default_rng(0)
    X = rng.poisson(np.linspace(1, 40, 50), (400, 50)) * (rng.random((400, 50)) < density)
    dataset = daskload.convert(X, tmp_path / "a", dtype=dtype, row_group_bytes=2000)
    train, _ = dataset.split([0.75, 0.25])
    theirs = PCA(7, svd_solver="full").fit(X[train.row_ids])
    [ours] = steps.loads(steps.dumps(steps.fit(train, [steps.PCA(7)])))
    np.testing.assert_allclose(ours.components, theirs.components_, atol=1e-9)
    np.testing.assert_allclose(ours.explained_variance_ratio, theirs.explained_variance_ratio_)
    [batch] = Loader(dataset, 400, steps=[ours], shuffle=False)
    stored = daskload.transform(dataset, tmp_path / "b", [ours])
    assert str(stored.fields["pca"]) == "vector of 7 float32"
    for found in (
        batch.fields["pca"],
        daskload.Encoder(dataset, [ours])(X).fields["pca"],
        daskload.Encoder(stored)(X).fields["pca"],
        stored.table()["pca"].to_pylist(),
    ):
        np.testing.assert_allclose(found, theirs.transform(X), atol=1e-4)


@pytest.mark.integration
def test_the_whole_recipe_on_a_cluster(sampled, client):
    _, _, dataset = sampled
    recipe = [steps.Log1p(), steps.HighlyVariable(30, "sample", **V3), steps.PCA(3)]
    here, there = (steps.fit(dataset, recipe, scheduler=each) for each in ("threads", client))
    np.testing.assert_allclose(there[-1].components, here[-1].components, atol=1e-12)


def test_components_can_be_whitened_and_left_out(sampled):
    _, _, dataset = sampled
    fitted = steps.fit(dataset, [steps.Log1p(), steps.PCA(3), steps.Standardize(field="pca")])
    [batch] = Loader(dataset, len(dataset), steps=fitted)
    np.testing.assert_allclose(np.cov(batch.fields["pca"].T, ddof=0), np.eye(3), atol=1e-4)
    [batch] = Loader(dataset, len(dataset), steps=fitted, fields=["half"])
    assert list(batch.fields) == ["half"]


def test_components_of_two_fits_are_not_joined(sampled, tmp_path):
    halves = sampled[2].split([0.5, 0.5])
    first, second = (
        daskload.transform(h, tmp_path / str(n), [steps.PCA(2)]) for n, h in enumerate(halves)
    )
    with pytest.raises(
        daskload.DatasetError, match="field 'pca', its step PCA was fitted on other"
    ):
        daskload.concat([first, second])
    alike = daskload.transform(halves[1], tmp_path / "alike", first.steps)
    assert len(daskload.concat([first, alike])) == len(sampled[2])


@pytest.mark.parametrize(
    ("X", "n", "message"),
    [
        (sp.eye_array(5, 10_001), 2, r"up to 10,000 features.*10,001.*HighlyVariable\(2000\)"),
        (np.eye(5, 3), 4, "4 components, and this data has 3 features"),
        (np.eye(3, 5), 4, "at least 4 rows, and has 3"),
        (np.array([[1, 0], [0, 2], [np.nan, 1]]), 1, "Row 2 holds nan"),
    ],
)
def test_what_has_no_components(tmp_path, X, n, message):
    with pytest.raises(InputError, match=message):
        steps.fit(daskload.convert(X, tmp_path), [steps.PCA(n)])
