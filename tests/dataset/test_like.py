"""A second source, read as the first was, against an answer worked out in pandas."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import random_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import MaxAbsScaler

import daskload
from daskload import DaskloadError, Encoder, steps
from daskload.storage.mapping import can_map

GENES = [f"g{number}" for number in range(8)]
LABELS = ["cat", "dog", "eel", "fox", "gnu"]
SITES = ["a", "b", "c", "é", "7"]
PARTS = ["x", "y", "z"]


def table_of(rng, genes, labels, sites, n_rows):
    """Its categoricals declare their values in the order given, and so get those codes."""
    table = pd.DataFrame(rng.poisson(0.8, (n_rows, len(genes))).astype(float), columns=genes)
    table["indices"] = [np.flatnonzero(row) for row in table[genes].to_numpy()]
    table["values"] = [row[row != 0] for row in table[genes].to_numpy()]
    table["tags"] = [list(rng.permutation(labels)[: rng.integers(3)]) for _ in range(n_rows)]
    table["site"] = pd.Categorical(rng.choice(np.array([*sites, None], object), n_rows), sites)
    table[PARTS] = rng.integers(9, size=(n_rows, len(PARTS))) / 4
    return table


@st.composite
def pairs(draw):
    """Two tables. The second has at least half of the first's genes."""

    def some(items, least=1):
        return draw(st.permutations(items))[: draw(st.integers(least, len(items)))]

    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    genes = some(GENES[:6], 2)
    is_listed = draw(st.booleans())
    kept = some(genes, -(-len(genes) // 2)) if is_listed else genes
    new = [gene for gene in GENES if gene not in genes][: draw(st.integers(0, 2))]
    sides = []
    for names in genes, draw(st.permutations(kept + new)):
        labels, sites, parts = some(LABELS, 3), some(SITES), draw(st.permutations(PARTS))
        table = table_of(rng, names, labels, sites, draw(st.integers(1, 12)))
        keywords = {"label_columns": "tags", "label_names": labels}
        keywords["fields"] = {"site": "site", "vector": parts}
        if is_listed:
            keywords |= {"columns": {"indices": "indices", "values": "values"}}
            keywords |= {"feature_names": names}
        else:
            keywords |= {"columns": names}
        facts = {"genes": names, "labels": labels, "sites": sites, "parts": parts}
        sides.append(SimpleNamespace(table=table, keywords=keywords, is_listed=is_listed, **facts))
    return sides


def answer(table, train):
    """What the table's rows are in the training data's columns and codes."""
    tags = table.tags.explode().dropna()
    marks = pd.crosstab(tags.index, tags).reindex(table.index, fill_value=0)
    return {
        "X": table.reindex(columns=train.genes, fill_value=0).to_numpy(float),
        "Y": marks.reindex(columns=train.labels, fill_value=0).to_numpy(float),
        "n_missed": marks.drop(columns=train.labels, errors="ignore").sum(axis=1).to_numpy(),
        "site": pd.Index(train.sites).get_indexer(table.site.astype(object)),
        "vector": table[train.parts].to_numpy(),
    }


def arrays_of(batch):
    order, missed = np.argsort(batch.row_ids), batch._missed_labels
    return {
        "X": batch.features.toarray()[order],
        "Y": batch.labels.toarray()[order],
        "n_missed": np.zeros(len(order)) if missed is None else np.diff(missed.indptr)[order],
        **{name: values[order] for name, values in batch.fields.items()},
    }


def loaded(dataset, **keywords):
    [batch] = daskload.batches(dataset, 100, **keywords)
    assert batch.features.has_canonical_format
    return arrays_of(batch)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, err_msg=name)


def converted(pair, folder):
    for name, side in zip(("train", "test"), pair, strict=True):
        side.file = folder / f"{name}.parquet"
        side.table.to_parquet(side.file)
        side.dataset = daskload.convert(side.file, folder / name, **side.keywords)
    return pair


@settings(max_examples=25)
@given(pairs())
def test_every_way_to_read_like_another_gives_the_answer_of_pandas(tmp_path_factory, pair):
    folder = tmp_path_factory.mktemp("like")
    train, test = converted(pair, folder)
    expected = answer(test.table, train)
    own = {"feature_names": test.genes} if test.is_listed else {}
    scaler = MaxAbsScaler().fit(train.table[train.genes].to_numpy())
    fitted = steps.fit(train.dataset, [steps.MaxAbsScale()])
    scaled = expected | {"X": scaler.transform(expected["X"])}
    for dataset in (
        daskload.convert(test.file, folder / "like", like=train.dataset, **own),
        daskload.open_parquet(test.file, like=train.dataset, **own),
        test.dataset.like(train.dataset),
    ):
        assert (dataset.feature_names, dataset.label_names) == (train.genes, train.labels)
        assert dataset.fields["site"].categories == train.sites
        assert_same(loaded(dataset), expected)
        assert_same(loaded(dataset, steps=fitted), scaled)

    Encoder(train.dataset, fitted).save(folder / "encoder.bin")
    encoder, table = Encoder.load(folder / "encoder.bin"), test.table.copy()
    if test.is_listed:  # indices in a request are the training data's
        table["indices"] = [np.flatnonzero(row) for row in expected["X"]]
        table["values"] = [row[row != 0] for row in expected["X"]]
    assert_same(arrays_of(encoder(table)), scaled)
    assert_same(arrays_of(encoder(table.to_dict("records"))), scaled)


@settings(max_examples=25)
@given(pairs(), st.data())
def test_every_other_way_to_bring_two_together_is_right_or_refused(tmp_path_factory, pair, data):
    folder = tmp_path_factory.mktemp("apart")
    train, test = pair
    # Nearly every pair differs in its features, which would hide whether the rest is checked.
    for keyword, fact in ("label_names", "labels"), ("feature_names", "genes"):
        if data.draw(st.integers(0, 3)):
            setattr(test, fact, getattr(train, fact))
            test.keywords |= {keyword: getattr(train, fact)}
    if not test.is_listed:
        test.keywords |= {"columns": test.genes, "feature_names": None}
    if data.draw(st.integers(0, 3)):
        test.keywords["fields"] = train.keywords["fields"]
    test.table = table_of(np.random.default_rng(0), test.genes, test.labels, test.sites, 9)
    converted(pair, folder)
    fitted = steps.fit(train.dataset, [steps.Log1p()])
    expected = answer(test.table, train)
    logged = expected | {"X": np.log1p(expected["X"])}

    def second_of(both):
        [batch] = daskload.batches(both, 100)
        is_second = batch.dataset_ids == 1
        is_second |= batch.row_ids >= len(train.dataset)
        order = np.argsort(batch.row_ids)
        return {name: values[is_second[order]] for name, values in arrays_of(batch).items()}

    ways = [
        (lambda: loaded(test.dataset, steps=fitted), logged),
        (lambda: loaded(daskload.transform(test.dataset, folder / "logged", fitted)), logged),
        (lambda: second_of(daskload.concat([train.dataset, test.dataset])), expected),
        (lambda: second_of(daskload.mix([train.dataset, test.dataset])), expected),
        (lambda: {"X": steps.apply(fitted, test.table[test.genes]).toarray()}, logged),
    ]
    for way, right in ways:
        try:
            found = way()
        except DaskloadError as error:
            found = str(error)
        if isinstance(found, str):
            assert "like" in found
            continue
        if "site" in found:  # new categories and labels may go on after the known ones
            found["site"] = np.where(found["site"] < len(train.sites), found["site"], -1)
            found["n_missed"] = found["n_missed"] + found["Y"][:, len(train.labels) :].sum(axis=1)
            found["Y"] = found["Y"][:, : len(train.labels)]
        assert_same(found, {name: right[name] for name in found})


def test_hashed_features_may_have_ids_that_the_training_data_lacked(tmp_path):
    import anndata
    import pandas as pd

    names, counts = ["a", "b", "c"], np.arange(1.0, 7).reshape(2, 3)
    train = daskload.convert(counts, tmp_path / "train", feature_names=names)
    cells = anndata.AnnData(counts, var=pd.DataFrame({"gene_ids": ["1", "2", "3"]}, names))
    cells.write_h5ad(tmp_path / "cells.h5ad")
    test = daskload.convert(tmp_path / "cells.h5ad", tmp_path / "test")
    fitted = steps.fit(train, [steps.HashFeatures(2), steps.MaxAbsScale()])
    [found], [expected] = (
        daskload.batches(d, 2, steps=fitted, shuffle=False) for d in (test, train)
    )
    assert test.feature_ids
    assert (found.features != expected.features).nnz == 0


@pytest.mark.parametrize("change", ["none", "wider", "narrower", "reversed", "fewer labels"])
def test_a_view_of_mapped_rows_gives_the_same_by_every_way_of_reading(tmp_path, change):
    X, Y = random_matrix(3000, 500, per_row=40, seed=1), random_matrix(3000, 9, per_row=2, seed=2)
    Y = sp.csr_array(Y != 0, dtype="float32")
    names = [f"f{number}" for number in range(500)]
    n_features = {"wider": 600, "narrower": 400}.get(change, 500)
    columns = np.arange(500)[::-1] if change == "reversed" else np.arange(min(n_features, 500))
    n_labels = 6 if change == "fewer labels" else 9
    train = daskload.convert(
        np.eye(2, n_features),
        tmp_path / "train",
        labels=np.eye(2, n_labels),
        feature_names=[names[c] for c in columns] if change == "reversed" else None,
    )
    own_names = names if change == "reversed" else None
    view = daskload.convert(X, tmp_path / "new", labels=Y, feature_names=own_names).like(train)
    expected = np.zeros((3000, n_features), "float32")
    expected[:, : len(columns)] = X.toarray()[:, columns]

    is_mapped = view._segment.mapped(0, ["features", "labels"]) is not None
    assert is_mapped == (change in ("none", "wider") and can_map(str(tmp_path)))
    taken = [(ids, *view.take(ids)) for ids in ([7, 2999, 7], np.arange(2000))]
    loaded = [(batch.row_ids, *batch) for batch in daskload.batches(view, 1000)]
    for ids, features, labels in taken + loaded:
        np.testing.assert_array_equal(features.toarray(), expected[ids])
        np.testing.assert_array_equal(labels.toarray(), Y.toarray()[ids, :n_labels])
