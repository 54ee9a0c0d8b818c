"""Steps in a loader and in memory, against `transform`; and their JSON."""

import json
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import as_scipy, assert_same, python, random_matrix, row_ids, variable_cells
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import daskload
from daskload import InputError, steps
from daskload.steps.serialization import KINDS
from daskload.torch import Loader, SparseDataset, SparseIterableDataset


def every_other_column(block):
    return block[:, ::2]


# Each takes what any other gives, and the last ones may come only last.
ANYWHERE = [
    steps.Tfidf(),
    steps.Tfidf(None, smooth_idf=False),
    steps.Normalize(total=50),
    steps.Log1p(),
    steps.Binarize(0.05),
    steps.Clip(high=3),
    steps.MaxAbsScale(),
    steps.VarianceScale(),
    steps.SelectFeatures(top_k=20),
    steps.SelectFeatures([4, 0, 2, 2, 1, 3, 0, 1, 4, 3]),
    steps.HashFeatures(31, alternate_sign=False),
    steps.DropRareLabels(20),
]
LAST = [
    steps.Tfidf(sublinear_tf=True),
    steps.HashFeatures(7),
    steps.HighlyVariable(5),
    steps.HighlyVariable(5, by="site"),
    steps.RowSums("sum"),
    steps.RowSums("sum", nonzero=True),
    steps.PCA(1, "sum"),
    steps.DropRareCategories("site", 1),
    steps.Standardize(field="age"),
    steps.RowSums("sum", [0, 3], share=True),
    every_other_column,
]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    def make(dtype):
        X = random_matrix(200, 40, per_row=8, seed=5, dtype="float64")
        X.data = np.ceil(X.data * 6)
        Y = np.random.default_rng(0).random((200, 6)) < [0.5, 0.01, 0.3, 0.02, 0.4, 0.3]
        dataset = daskload.convert(
            X,
            tmp_path_factory.mktemp(dtype),
            labels=Y,
            dtype=dtype,
            feature_names=[f"f{n}" for n in range(40)],
            label_names=list("abcdef"),
            row_group_bytes=3000,
        )
        return daskload.add_fields(
            dataset, {"site": np.resize(["x", "y", "z"], 200), "age": np.arange(200)}
        )

    return {dtype: make(dtype) for dtype in ("float32", "float64", "int64")}


@pytest.fixture
def named(datasets):
    return datasets["float32"]


def with_logarithms(recipe):
    """They are what HighlyVariable takes."""
    *first, last = recipe
    return [*first, steps.Log1p(), last] if isinstance(last, steps.HighlyVariable) else recipe


def assert_all_agree(dataset, recipe, folder):
    train, test = dataset.split([0.7, 0.3])
    recipe = with_logarithms(recipe)
    fitted = steps.fit(train, recipe)
    written = daskload.transform(train, folder / "train", recipe, overwrite=True)
    expected = daskload.transform(test, folder / "test", written.steps, overwrite=True)
    if not any(callable(step) for step in recipe):
        assert steps.dumps(fitted) == steps.dumps(daskload.open_dataset(written.url).steps)
        fitted = steps.loads(steps.dumps(fitted))
    applied = steps.apply(fitted, test.to_scipy()[0])
    assert applied.dtype == expected.dtype
    assert_same(applied, expected.to_scipy()[0])
    fields = expected.table().to_pandas().set_index("row_id")
    for loader in (daskload.batches(test, 25, steps=fitted), Loader(test, 25, steps=fitted)):
        for name in ("n_features", "n_labels", "label_names", "source_labels"):
            np.testing.assert_equal(getattr(loader, name), getattr(expected, name))
        for batch in loader:
            X, Y = expected.take(np.asarray(batch.row_ids))
            assert_same(as_scipy(batch.features), X)
            assert_same(as_scipy(batch.labels), Y)
            assert list(batch.fields) == list(expected.fields)
            if "sum" in fields:
                sums = np.stack(fields["sum"][np.asarray(batch.row_ids)].to_numpy())
                np.testing.assert_array_equal(np.asarray(batch.fields["sum"]), sums, strict=True)


@pytest.mark.parametrize("step", ANYWHERE + LAST, ids=lambda step: repr(step)[:14])
def test_each_step_is_the_same_in_a_job_a_loader_and_memory(named, tmp_path, step):
    assert_all_agree(named, [step], tmp_path)


def test_every_exported_step_can_be_stored():
    exported = {name for name in steps.__all__ if isinstance(getattr(steps, name), type)}
    assert set(KINDS) == exported - {"Step"}


def test_an_encoder_is_not_taken_for_a_function(named):
    with pytest.raises(TypeError, match=r"not a step.*encoder\.steps"):
        steps.fit(named, [daskload.Encoder(named)])


def test_that_covers_every_kind():
    # A matrix in memory skips these two. test_hold_out.py compares HoldOut's other ways.
    skipped = {"DropRows", "HoldOut"}
    assert {type(step).__name__ for step in ANYWHERE + LAST} >= set(KINDS) - skipped


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(ANYWHERE), max_size=3),
    st.sampled_from(ANYWHERE + LAST),
    st.sampled_from(["float32", "float64", "int64"]),
)
def test_any_chain_is_too(datasets, tmp_path, chain, last, dtype):
    assert_all_agree(datasets[dtype], [*chain, last], tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_apply_steps(named, context):
    fitted = steps.fit(named, [steps.SelectFeatures(top_k=9), steps.Tfidf()])
    expected, rows = steps.apply(fitted, named.to_scipy()[0]), SparseDataset(named, steps=fitted)
    stream = SparseIterableDataset(named, 64, steps=fitted)
    assert rows.n_features == stream.n_features == 9
    workers = {"num_workers": 1, "multiprocessing_context": context}
    batches = [
        *DataLoader(stream, None, **workers),
        *DataLoader(rows, 64, collate_fn=rows.collate, **workers),
    ]
    assert sum(map(len, batches)) == 400
    for batch in batches:
        assert_same(as_scipy(batch.features), expected[batch.row_ids.numpy()])


def test_steps_change_no_order_checkpoint_or_cache(source, any_dataset, tmp_path):
    fitted = steps.fit(any_dataset, [steps.SelectFeatures(top_k=9), steps.Tfidf()])
    keywords = {"buffer_bytes": 20_000, "bucket_by_length": True, "cache": tmp_path}
    changed, plain = (Loader(any_dataset, 16, steps=s, **keywords) for s in (fitted, None))
    order, batches = row_ids(changed), list(plain)
    assert order == row_ids(batches)
    assert (changed.state_dict(), plain.stats.cache_misses) == (plain.state_dict(), 0)
    for batch in batches:
        source.assert_holds(batch)


def test_a_mixture_of_a_pattern_and_values(convert_text, tmp_path):
    pattern = convert_text("%%MatrixMarket matrix coordinate pattern general\n1 2 2\n1 1\n1 2\n")
    both = daskload.mix([pattern, daskload.convert(np.array([[3.0, 1.0]]), tmp_path / "values")])
    [batch] = daskload.batches(both, 2, steps=[steps.RowSums("n"), every_other_column])
    order = batch.dataset_ids.argsort()
    assert batch.features.toarray()[order].tolist() == [[1], [3]]
    assert batch.fields["n"][order].tolist() == [2, 4]


def test_row_sums_equal_numpy(named, tmp_path):
    recipe = [
        steps.RowSums("total"),
        steps.RowSums("some", ["f3", "f1", "f3"]),
        steps.RowSums("share", ["f3", "f1"], share=True),
    ]
    X = named.to_scipy()[0].toarray()
    total, some = X.sum(1), X[:, [1, 3]].sum(1)
    assert (total == 0).any()
    for dataset in (named, daskload.concat([named])):
        found = daskload.transform(dataset, tmp_path / "out", recipe, overwrite=True)
        found.verify()
        table = found.table().to_pandas()
        expected = [total, some, some / np.maximum(total, 1)]
        np.testing.assert_allclose(table[["total", "some", "share"]].T, expected, 1e-6)
    assert len(found.where([("total", ">", 20)])) == (total > 20).sum()
    assert list(next(iter(Loader(named, 5, steps=recipe, fields="some"))).fields) == ["some"]
    for taken in ([steps.RowSums("site")], recipe[:1] * 2):
        with pytest.raises(InputError, match="another name"):
            steps.fit(named, taken)


def test_apply_takes_any_matrix_and_leaves_it_alone(named):
    fitted = steps.fit(named, [steps.SelectFeatures(["f7", "f2"]), steps.Normalize("l1")])
    fitted = [steps.DropRows(min_features=9), *steps.loads(steps.dumps(fitted))]
    untidy = sp.csr_matrix(([1.0, 1.0, 2.0], [7, 2, 7], [0, 0, 3]), shape=(2, 40))
    for X in (untidy, untidy.tocoo(), untidy.toarray(), untidy.toarray().astype("u1").tolist()):
        assert steps.apply(fitted, X).toarray().tolist() == [[0, 0], [0.75, 0.25]]
    assert (untidy.indices.tolist(), untidy.data.tolist()) == ([7, 2, 7], [1, 1, 2])
    assert steps.apply(fitted, sp.csr_array((0, 40))).shape == (0, 2)
    untidy.indices[0] = 40
    for X, message in [(untidy, "malformed"), (np.ones(40), r"shape \(1, columns\)")]:
        with pytest.raises(InputError, match=message):
            steps.apply(fitted, X)


def test_recorded_numbers_serve_a_dataset_without_names(named, tmp_path):
    fitted = steps.fit(named, [steps.SelectFeatures(["f7", "f2"])])
    nameless = daskload.convert(np.arange(40.0)[None], tmp_path)
    [(X, _)] = daskload.batches(nameless, 1, steps=fitted)
    assert X.toarray().tolist() == [[7, 2]]


@pytest.mark.parametrize(
    "step",
    [*ANYWHERE[:-1], steps.SelectFeatures(["f1"]), *LAST[:-1]],
    ids=lambda step: repr(step)[:14],
)
def test_another_width_is_refused(named, step):
    fitted = steps.loads(steps.dumps(steps.fit(named, with_logarithms([ANYWHERE[-1], step]))))
    for width in (39, 41):
        with pytest.raises(InputError, match=f"fitted on 40 columns, and this data has {width}"):
            steps.apply(fitted, np.ones((1, width)))


def test_what_cannot_be_applied_is_refused_at_once(named, dataset, tmp_path):
    for use in (
        lambda recipe: steps.apply(recipe, np.ones((1, 40))),
        lambda recipe: Loader(named, 5, steps=recipe),
        lambda recipe: SparseDataset(named, steps=recipe),
        steps.dumps,
    ):
        with pytest.raises(InputError, match=r"not fitted.*steps\.fit"):
            use([steps.Log1p(), steps.Tfidf()])
    with pytest.raises(InputError, match=r"steps\.fit"):
        steps.apply([steps.SelectFeatures(["f1"])], np.ones((1, 40)))
    with pytest.raises(InputError, match=r"dataset\.where"):
        Loader(named, 5, steps=[steps.DropRows()])
    fitted = steps.fit(named, [steps.Tfidf()])
    with pytest.raises(InputError, match="it has 60 features, not 40"):
        Loader(dataset, 5, steps=fitted)
    other = daskload.convert(np.ones((1, 40)), tmp_path, feature_names=named.feature_names[::-1])
    with pytest.raises(InputError, match="feature 0 is 'f39', not 'f0'"):
        Loader(other, 5, steps=fitted)
    with pytest.raises(InputError, match="function every_other_column"):
        steps.dumps([every_other_column])
    with pytest.raises(InputError, match="different widths"):
        list(Loader(named, 5, steps=[lambda block: block[:, : block.shape[0] // 10]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(version=2), "newer daskload"),
        (lambda stored: stored["steps"][0].update(kind="Whiten"), "Upgrade"),
        (lambda stored: stored["steps"][0]["settings"].update(base=2), "Upgrade"),
        (lambda stored: stored["steps"][0].update(state="1"), "steps.dumps"),
        (lambda stored: stored.pop("steps"), "steps.dumps"),
    ],
)
def test_newer_or_damaged_json_is_refused(named, change, message):
    change(stored := json.loads(steps.dumps(steps.fit(named, [steps.Tfidf()]))))
    with pytest.raises(InputError, match=message):
        steps.loads(json.dumps(stored))


def test_json_of_version_1_loads():
    text = """{"version": 1, "steps": [
      {"kind": "SelectFeatures", "settings": {"columns": ["c", "a"], "min_count": null,
       "top_k": null}, "state": null, "names": null, "numbers": [2, 0], "width": 3},
      {"kind": "HighlyVariable", "settings": {"n": 1, "by": null}, "state": [true, false],
       "names": 7},
      {"kind": "RowSums", "settings": {"name": "n", "columns": null, "share": false},
       "state": null, "names": null},
      {"kind": "MaxAbsScale", "settings": {}, "state": [0.5], "names": null}]}"""
    assert steps.apply(steps.loads(text), [[1, 2, 3]]).toarray().tolist() == [[1.5]]


@pytest.mark.parametrize("numbers", ["", ', "numbers": [], "width": 40'])
def test_a_stored_sum_of_no_columns_still_gives_zeros(named, numbers):
    step = '"kind": "RowSums", "settings": {"name": "none", "columns": [], "share": true}'
    text = f'{{"version": 1, "steps": [{{{step}, "state": null, "names": null{numbers}}}]}}'
    [batch] = daskload.batches(named, 200, steps=steps.loads(text))
    assert batch.fields["none"].tolist() == [0] * 200


def test_steps_that_release_2_fitted_on_a_transformed_table_apply(convert_text, tmp_path):
    """It knew the columns c and a as #2 and #0."""
    text = """{"version": 1, "steps": [{"kind": "MaxAbsScale", "settings": {},
      "state": [0.125, 0.5], "names": 2968374706, "width": 2}]}"""
    table = convert_text("a,b,c\n1,4,8\n", "table.csv")
    same, other = (
        daskload.transform(table, tmp_path / str(first), [steps.SelectFeatures([first, 0])])
        for first in (2, 1)
    )
    [(X, _)] = daskload.batches(same, 1, steps=steps.loads(text))
    assert X.toarray().tolist() == [[1, 0.5]]
    with pytest.raises(InputError, match="other names"):
        daskload.batches(other, 1, steps=steps.loads(text))


@pytest.mark.integration
def test_a_server_imports_neither_dask_nor_torch(named):
    text = steps.dumps(steps.fit(named, [*ANYWHERE[:4], steps.SelectFeatures(["f1"])]))
    python(
        "-c",
        f"""
import sys
from daskload import steps
assert steps.apply(steps.loads({text!r}), [[1.0] * 40]).nnz == 1
assert not {{"dask", "distributed", "torch"}} & set(sys.modules)""",
    )


@pytest.mark.integration
def test_fit_runs_on_a_cluster(named, client):
    recipe = [steps.DropRows(), steps.Log1p(), steps.HighlyVariable(5, by="site"), steps.Tfidf()]
    there, here = steps.fit(named, recipe, scheduler=client), steps.fit(named, recipe)
    assert steps.dumps(there) == steps.dumps(here)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_highly_variable_refuses_counts(tmp_path, dtype):
    counts = np.random.default_rng(0).poisson(2, (50, 30))
    few = daskload.convert(counts, tmp_path / "few", dtype=dtype)
    for before in ([], [steps.SelectFeatures(top_k=9)], [steps.Normalize(total=1000)]):
        with pytest.raises(InputError, match=r"takes logarithms.*Log1p"):
            steps.fit(few, [*before, steps.HighlyVariable(3)])
    cured = steps.fit(few, [steps.Normalize(total=1e4), steps.Log1p(), steps.HighlyVariable(3)])
    assert cured[-1].state.sum() == 3


def test_highly_variable_refuses_one_study_of_counts_among_logarithms(tmp_path):
    counts = np.random.default_rng(0).poisson(2, (50, 30))
    cells = daskload.convert(np.r_[np.log1p(counts), counts], tmp_path)
    cells = daskload.add_fields(cells, {"study": np.repeat(["logged", "raw"], 50)})
    with pytest.raises(InputError, match="whose 'study' is 'raw' is a whole number"):
        steps.fit(cells, [steps.HighlyVariable(3, by="study")])


@pytest.mark.parametrize(
    ("n_samples", "n_genes"), [(100, 8000), pytest.param(500, 34_000, marks=pytest.mark.slow)]
)
def test_highly_variable_takes_many_samples_in_bounded_memory(
    tmp_path, monkeypatch, n_samples, n_genes
):
    """Genes that no cell has change nothing, so a narrow copy shows which are right."""
    monkeypatch.setattr("daskload.jobs.stats._MOST_TOTALS", n_samples * n_genes // 10)
    counts, _ = variable_cells(0, n_cells=5 * n_samples, n_genes=60)
    samples = {"sample": np.arange(5 * n_samples) % n_samples}
    recipe = [steps.Log1p(), steps.HighlyVariable(9, by="sample")]
    narrow = daskload.add_fields(daskload.convert(counts, tmp_path / "narrow"), samples)
    wide = daskload.convert(counts, tmp_path / "wide", n_features=n_genes)
    wide = daskload.add_fields(wide, samples)
    expected = np.flatnonzero(steps.fit(narrow, recipe)[-1].state)
    tracemalloc.start()
    try:
        found = np.flatnonzero(steps.fit(wide, recipe)[-1].state)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.tolist() == expected.tolist()
    assert peak < n_samples * n_genes * 8


@pytest.mark.parametrize("most_totals", [400, 2**24])
@pytest.mark.parametrize(
    ("by", "genes"),
    [
        (None, [44, 73, 89, 130, 157, 218, 223, 253, 288, 312, 316, 378]),
        ("sample", [45, 49, 50, 92, 130, 211, 247, 269, 298, 310, 316, 376]),
    ],
)
def test_highly_variable_picks_what_scanpy_1_11_did(tmp_path, monkeypatch, most_totals, by, genes):
    """`make interop` compares far more cases with scanpy itself."""
    monkeypatch.setattr("daskload.jobs.stats._MOST_TOTALS", most_totals)
    monkeypatch.setattr("daskload.jobs.stats._TASK_BYTES", 100_000)
    counts, samples = variable_cells(0)
    cells = daskload.convert(counts, tmp_path / "in", row_group_bytes=50_000)
    cells = daskload.add_fields(cells, {"sample": samples})
    recipe = [steps.Normalize(total=1e4), steps.Log1p(), steps.HighlyVariable(12, by)]
    assert daskload.transform(cells, tmp_path / "out", recipe).source_features.tolist() == genes


def test_label_steps_pass_over_unlabelled_svmlight(named, convert_text):
    unlabelled = convert_text(" 1:2\n", "new.svm", n_features=40)
    [(X, _)] = daskload.batches(unlabelled, 1, steps=steps.fit(named, [steps.DropRareLabels(20)]))
    assert X.sum() == 2


def test_steps_that_a_dataset_has_had_already_are_refused(named, tmp_path):
    weighted = daskload.transform(named, tmp_path, [steps.Tfidf()])
    Loader(named, 5, steps=weighted.steps)
    with pytest.raises(InputError, match=r"its steps are \['Tfidf'\], not \[\]"):
        Loader(weighted, 5, steps=weighted.steps)
