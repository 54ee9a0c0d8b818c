"""`Tagger`: what it learns, what it gives, and what it refuses."""

import gzip
import io
import json
import logging
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from helpers import random_matrix
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from tagged import converted, documents, written

import daskload
from daskload import InputError, steps
from daskload.torch import SparseBatch, Tagger
from daskload.torch.tagger import held_out
from daskload.torch.tagger.network import Network, weights_of
from daskload.torch.tagger.plan import Plan
from daskload.torch.tagger.shortlist import RowLists, Shortlist

N_TAGS = 300  # more than are sampled, and than a shortlist holds
QUICK = {"epochs": 2, "hidden": 16, "device": "cpu"}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return converted(documents(4000, N_TAGS, 0), tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def tagger(train):
    return Tagger.fit(train, **QUICK)


@pytest.fixture(scope="module")
def test():
    """One document has an unknown tag, and one has no known word."""
    table = documents(300, N_TAGS, 1)
    table.loc[0, "tags"] += "|unheard of"
    table.loc[1, "title"] = "nothing known"
    return table


@pytest.fixture(scope="module")
def records(test):
    return test[["title"]].to_dict("records")


def test_its_scores_are_those_of_its_predictions(tagger, test, records, tmp_path):
    scores = tagger.evaluate(written(test, tmp_path / "test.tsv"))
    truth = [tags.split("|") for tags in test["tags"]]
    best, chosen = (tagger.predict(records, k)[0] for k in (5, None))
    for k in 1, 3, 5:
        hits = [len({*found[:k]} & {*true}) / k for found, true in zip(best, truth, strict=True)]
        assert scores[f"precision@{k}"] == pytest.approx(np.mean(hits))
    marks = MultiLabelBinarizer(classes=[*tagger.encoder.label_names, "unheard of"]).fit([])
    expected = f1_score(marks.transform(truth), marks.transform(chosen), average="micro")
    assert scores["micro_f1"] == pytest.approx(expected)
    assert min(scores["precision@1"], scores["micro_f1"], scores["psp@3"]) > 0.9


def test_every_way_in_and_out_gives_the_same_tags(tagger, test, records, tmp_path):
    names, scores = tagger.predict(records)
    assert (np.diff(scores) <= 0).all()
    file = written(test[["title"]], tmp_path / "new.tsv")
    # It has a vocabulary of its own, and another order.
    own = converted(test, tmp_path, "own")
    tagger.save("memory://models/model.bin")
    with ThreadPoolExecutor(4) as pool:
        alone = [[*each] for each in pool.map(lambda one: tagger.predict([one]), records)]
    others = [
        [[each[side][0] for each in alone] for side in (0, 1)],
        *map(tagger.predict, [test, file, own, own.url]),
        Tagger.load("memory://models/model.bin").predict(records),
    ]
    for number, source in enumerate([file, own]):
        assert tagger.write_predictions(source, tmp_path / f"{number}") == len(test)
        found = pd.read_parquet(tmp_path / f"{number}")
        assert found["row_id"].tolist() == list(range(len(test)))
        assert list(map(list, found["chosen"])) == tagger.predict(records, None)[0]
        others.append([list(map(list, found[name])) for name in ("labels", "scores")])
    for other_names, other_scores in others:
        assert [each[:2] for each in other_names] == [each[:2] for each in names]
        np.testing.assert_allclose(other_scores, scores, rtol=1e-3, atol=1e-6)
    assert tagger.predict([]) == ([], [])


@pytest.mark.parametrize("form", ["tsv", "parquet", "dataset"])
def test_an_id_is_kept_beside_the_tags(tagger, test, form, tmp_path):
    table = test.assign(id=np.arange(len(test))[::-1] + 1000)
    source = tmp_path / f"new.{form}"
    if form == "dataset":
        source = converted(table, tmp_path, fields="id")
    elif form == "tsv":
        written(table, source)
    else:
        table.to_parquet(source)
    tagger.write_predictions(source, tmp_path / "out", keep=["id"])
    assert pd.read_parquet(tmp_path / "out")["id"].astype(int).tolist() == table["id"].tolist()
    with pytest.raises(ValueError, match="a folder of Parquet"):
        tagger.write_predictions(source, tmp_path / "out.csv")


def test_an_id_that_was_a_category_in_training_keeps_its_new_values(tmp_path):
    old, new = (documents(40, 3, 0).assign(id=[f"{n}{c}" for n in range(40)]) for c in "ab")
    tagger = Tagger.fit(converted(old, tmp_path, fields="id"), **QUICK)
    tagger.write_predictions(written(new, tmp_path / "new.tsv"), tmp_path / "out", keep="id")
    assert pd.read_parquet(tmp_path / "out")["id"].tolist() == new["id"].tolist()
    tagger.save(tmp_path / "model.bin")
    with np.load(tmp_path / "model.bin") as members:
        assert b"39a" not in gzip.decompress(members["encoder"].tobytes())


def test_a_table_whose_other_columns_are_its_features_may_have_fields(tmp_path):
    kinds = np.arange(40) % 2
    table = pd.DataFrame({"user": np.arange(40) // 4, "a": kinds, "b": 1 - kinds, "kind": kinds})
    table.to_csv(file := tmp_path / "t.csv", index=False)
    roles = {"label_columns": "kind", "fields": "user", "groups": "user", "file_field": "day"}
    rows = daskload.convert(file, tmp_path / "rows", **roles)
    tagger = Tagger.fit(rows, epochs=30, hidden=16, device="cpu")
    for given in file, rows, table, table[["b", "a"]]:
        assert np.ravel(tagger.predict(given, 1)[0]).tolist() == kinds.tolist()


@pytest.mark.parametrize(
    ("kinds", "label_columns"),
    [(["a", "b"], "t"), ([0, 2], "t"), ([0, 1], {"dense": "t"}), ([0, 1], ["t", "u"])],
)
def test_predicting_reads_no_labels(kinds, label_columns, tmp_path, caplog):
    table = pd.DataFrame({"title": ["one", "two"], "t": kinds, "u": [1, 0]})
    old = converted(pd.concat([table] * 20), tmp_path, label_columns=label_columns)
    tagger = Tagger.fit(old, **QUICK)
    expected = tagger.predict(table[["title"]])
    for cells in [None, None], ["?", "?"], [kinds[0], None], [7, 8]:
        new = table.assign(t=pd.Series(cells, dtype=object))
        file = written(new, tmp_path / "new.tsv")
        assert tagger.predict(new.to_dict("records")) == expected
        assert tagger.predict(str(tmp_path / "ne?.tsv")) == expected
        tagger.write_predictions(file, tmp_path / "out", overwrite=True)
        assert list(map(list, pd.read_parquet(tmp_path / "out")["labels"])) == expected[0]
    assert not caplog.records
    if label_columns != "t":  # an encoder leaves out the numbers that no record has
        assert tagger.encoder([{"title": "one", "t": None, "u": None}]).labels is None


def test_a_missing_number_is_filled_as_the_error_says(tmp_path):
    table = documents(40, 3, 0).assign(price=np.arange(40.0))
    columns = [{"words": "title"}, "price"]
    tagger = Tagger.fit(converted(table, tmp_path, columns=columns), **QUICK)
    table.loc[0, "price"] = None
    file = written(table, tmp_path / "gap.tsv")
    filled = {"dense": ["price"], "fill": 0}
    with pytest.raises(InputError, match=re.escape(f"all its columns, with this one as {filled}")):
        tagger.predict(file)
    assert tagger.predict(file, columns=[columns[0], filled]) == tagger.predict(table.fillna(0))


def test_a_source_is_converted_like_a_models_file(tagger, test, tmp_path):
    tagger.save(tmp_path / "model.bin")
    file = written(test, tmp_path / "test.tsv")
    rows = daskload.convert(file, tmp_path / "rows", like=tmp_path / "model.bin")
    assert rows.label_names == tagger.encoder.label_names
    assert tagger.evaluate(rows) == pytest.approx(tagger.evaluate(file))
    for raw in file, test:
        with pytest.raises(InputError, match=r"not a dataset.*daskload convert"):
            Tagger.fit(raw)


def test_a_seed_decides_the_model_and_leaves_torchs_own_alone(train, tagger, records):
    state = torch.get_rng_state()
    assert Tagger.fit(train.url, **QUICK).predict(records) == tagger.predict(records)
    assert Tagger.fit(train, seed=1, **QUICK).predict(records) != tagger.predict(records)
    assert torch.equal(torch.get_rng_state(), state)


def test_it_says_what_it_chose_and_warns_of_nothing(tmp_path, caplog):
    rows = converted(documents(600, 8, 0, letter="ж"), tmp_path)
    with caplog.at_level(logging.INFO, "daskload.tagger"):
        tagger = Tagger.fit(rows, device="cpu")
    assert {record.levelname for record in caplog.records} == {"INFO"}
    for said in "Tfidf", "all 8 labels", "epoch(s)", "Held out", "thresholds":
        assert said in caplog.text
    assert tagger.predict([{"title": "Ж3x0 ж3x1"}], None)[0] == [["tag 3"]]


def views(rows, folder):
    early, late = rows.select(np.arange(2000)), rows.select(np.arange(2000, 4000))
    fitted = steps.fit(
        rows,
        [steps.SelectFeatures(min_count=2), steps.Tfidf(), steps.DropRareLabels(16)],
    )
    return {
        "a piece": lambda: (rows.split([0.9, 0.1])[0], None),
        "with rows to hold out": lambda: (
            rows,
            written(documents(200, N_TAGS, 2), folder / "valid.tsv"),
        ),
        "a concatenation": lambda: (daskload.concat([late, early]), None),
        "transformed": lambda: (daskload.transform(rows, folder / "ready", fitted), None),
    }


@pytest.mark.parametrize(
    "view", ["a piece", "with rows to hold out", "a concatenation", "transformed"]
)
def test_it_learns_from_any_view(train, test, view, tmp_path):
    rows, valid = views(train, tmp_path)[view]()
    tagger = Tagger.fit(rows, valid, **QUICK)
    assert tagger.evaluate(written(test, tmp_path / "test.tsv"))["precision@1"] > 0.9
    assert tagger.evaluate(rows)["precision@1"] > 0.9
    for given in test, tmp_path / "test.tsv":
        best = np.ravel(tagger.predict(given, 1)[0])
        assert np.mean(list(map(list.__contains__, test["tags"].str.split("|"), best))) > 0.9


def test_it_learns_from_a_table_in_place(source, tmp_path):
    told = source._replace(labels=source.features[:, :12].sign().maximum(0))
    rows = told.open_in_place(told.write_table(tmp_path / "t.parquet"))
    tagger = Tagger.fit(rows, hidden=16, epochs=4, device="cpu")
    has_any = np.diff(told.labels.indptr) > 0
    best = np.ravel(tagger.predict(told.features, 1)[0])
    assert told.labels.toarray()[np.arange(1000), best][has_any].mean() > 0.8


@pytest.mark.parametrize("n_classes", [2, 200])
def test_measurements_in_any_unit_are_learnt(n_classes, tmp_path):
    """No count tells these classes apart, so with many of them the network must score all."""
    rng = np.random.default_rng(0)
    centres, classes = rng.normal(size=(n_classes, 20)), rng.integers(n_classes, size=5000)
    values = (centres[classes] + 0.3 * rng.normal(size=(5000, 20))) * np.logspace(-3, 4, 20)
    rows = daskload.convert(values[:4500], tmp_path / "rows", labels=classes[:4500])
    tagger = Tagger.fit(rows, epochs=6, hidden=32, device="cpu")
    best = np.ravel(tagger.predict(values[4500:], 1)[0])
    assert (best == classes[4500:]).mean() > 0.95
    chosen, _ = tagger.predict(values[4500:], None)
    assert chosen == best[:, None].tolist()
    totals = np.sum(tagger.predict(rng.normal(size=(200, 20)), 64)[1], axis=1)
    assert totals.max() < 1.001
    assert n_classes > 64 or totals.min() > 0.999
    values[4507, 3] = np.nan
    with pytest.raises(InputError, match=r"Row 7 .* NaN or infinite"):
        tagger.predict(values[4500:])


def test_one_label_is_a_yes_or_a_no(tmp_path):
    features = random_matrix(2000, 40, per_row=5, seed=0).sign().maximum(0)
    labels = (features[:, :5].sum(axis=1) > 0)[:, None]
    rows = daskload.convert(features, tmp_path / "rows", labels=sp.csr_array(labels))
    tagger = Tagger.fit(rows, epochs=8, hidden=16, device="cpu")
    is_chosen = [bool(each) for each in tagger.predict(features, None)[0]]
    assert (is_chosen == labels[:, 0]).mean() > 0.97
    assert tagger.evaluate(rows)["micro_f1"] > 0.95


@pytest.mark.cuda
def test_a_gpu_is_used_and_its_model_serves_without_one(train, test, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "daskload.tagger"):
        Tagger.fit(train, epochs=2, hidden=16).save(tmp_path / "model.bin")
    assert "on the GPU" in caplog.text
    scores = Tagger.load(tmp_path / "model.bin").evaluate(written(test, tmp_path / "test.tsv"))
    assert scores["precision@1"] > 0.9


@pytest.mark.parametrize("n_networks", [1, 2])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_served_weights_give_the_mean_of_the_networks_logits(n_networks, is_sparse):
    plan = Plan(8, n_networks, is_sparse, 0.7, 0, 16, True, 64, 1)
    networks = [Network(plan, 30, 20) for _ in range(n_networks)]
    features = random_matrix(10, 30, per_row=4, seed=0)
    batch = SparseBatch.from_scipy(features)
    expected = torch.stack([each.output(each._embed(batch)) for each in networks]).mean(0)
    weights = weights_of(networks)
    found = weights.embed(features) @ weights.output.T + weights.output_bias.T
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-4)


def test_a_shortlist_has_the_labels_of_greatest_affinity():
    features = abs(random_matrix(500, 40, per_row=5, seed=0))
    labels = abs(random_matrix(500, 30, per_row=2, seed=1)).sign()
    chunks = [
        (features[first : first + 100], labels[first : first + 100]) for first in range(0, 500, 100)
    ]
    shortlist = Shortlist.count(chunks, (40, 30), 30)
    X, Y = features.toarray(), labels.toarray()
    affinities = X @ np.sqrt(X.T @ Y / np.sqrt(np.outer(X.sum(0) + 1, Y.sum(0) + 30)))
    for given, hidden in (None, 0), (RowLists.of(labels), Y):
        found = shortlist.propose(RowLists.of(features), 6, given)
        expected = np.sort(affinities * (1 - hidden))[:, -6:]
        np.testing.assert_allclose(np.sort(found.affinities), expected, rtol=1e-4, atol=1e-6)
        own = np.take_along_axis(affinities, found.labels, 1)
        np.testing.assert_allclose(found.affinities, own, rtol=1e-4, atol=1e-6)


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr(Network, "__init__", lambda *_: pytest.fail("it began to train"))


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        (np.eye(3), None, "has no labels.*--label-columns"),
        (np.eye(3), sp.csr_array((3, 2)), "No row .* has a label"),
        (sp.csr_array((3, 2)), np.arange(3), "No row .* has a feature"),
        (np.diag([1, np.inf, 1]), np.arange(3), "infinite, most of them in the feature 1"),
    ],
)
def test_data_that_teaches_nothing_is_refused(features, labels, message, tmp_path, untrained):
    rows = daskload.convert(features, tmp_path / "rows", labels=labels)
    with pytest.raises(InputError, match=message):
        Tagger.fit(rows)


def test_what_would_fail_later_is_refused_first(train, tmp_path, untrained):
    with pytest.raises(InputError, match=r"takes about .* Pass a smaller hidden="):
        Tagger.fit(train, hidden=10**9, device="cpu")
    with pytest.raises(InputError, match="is a folder"):
        Tagger.fit(train, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="epochs"):
        Tagger.fit(train, epochs=0)
    for device, message in ("gpu", 'Pass "cpu"'), ("cuda:99", "GPU number 99"):
        with pytest.raises(ValueError, match=message):
            Tagger.fit(train, device=device)
    shouted = documents(100, N_TAGS, 2).assign(tags=lambda table: table["tags"].str.upper())
    with pytest.raises(InputError, match="None of the 100 held-out rows"):
        Tagger.fit(train, converted(shouted, tmp_path))


def test_a_held_out_nan_is_refused_first(tmp_path, untrained):
    train, valid = (
        daskload.convert(np.diag([1, value, 1]), tmp_path / f"{value}", labels=np.arange(3))
        for value in (1, np.nan)
    )
    with pytest.raises(InputError, match=r"Row 1 .*nan has a feature that is NaN"):
        Tagger.fit(train, valid)


def test_nothing_is_learnt_from_the_held_out_rows(train, records, monkeypatch):
    """So a dataset too large for a second run gives the model that its two pieces do."""
    monkeypatch.setattr("daskload.torch.tagger.learner._CHEAP_WORK", 0)
    options = QUICK | {"epochs": 1}
    whole, apart = Tagger.fit(train, **options), Tagger.fit(*train.split([0.9, 0.1]), **options)
    assert whole.predict(records) == apart.predict(records)


@pytest.mark.parametrize(("n_groups", "are_whole"), [(1, False), (2, False), (100, True)])
def test_groups_are_held_out_whole_unless_they_are_few(n_groups, are_whole, tmp_path):
    table = documents(1000, 5, 0).assign(author=np.arange(1000) % n_groups)
    train, valid = held_out.pieces(converted(table, tmp_path, fields="author", groups="author"), 0)
    assert (len(train), len(valid)) == (900, 100)
    authors = [{*table["author"][piece.row_ids]} for piece in (train, valid)]
    assert authors[0].isdisjoint(authors[1]) == are_whole


def test_a_source_without_a_needed_column_is_refused(tagger, test, tmp_path):
    file = written(test.rename(columns={"title": "name"}), tmp_path / "renamed.tsv")
    with pytest.raises(InputError, match="'title'"):
        tagger.write_predictions(file, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert tagger.predict(file, columns={"words": "name"})[0][5] == tagger.predict(test)[0][5]
    with pytest.raises(InputError, match="lacks the column 'title'"):
        tagger.predict([{"name": "w1"}])
    for text in [str(file)], "w1x0 w1x1", "Is it w1x0?", "[w1x0] at file:///w1x1":
        with pytest.raises(InputError, match="A record is a dict"):
            tagger.predict(text)
    with pytest.raises(InputError, match="no labels to compare with"):
        tagger.evaluate(written(test[["title"]], tmp_path / "bare.tsv"))


def with_header(data, **changes):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out, "w") as new:
        new.writestr("header.json", json.dumps(json.loads(old.read("header.json")) | changes))
        for name in {*old.namelist()} - {"header.json"}:
            new.writestr(name, old.read(name))
    return out.getvalue()


def test_a_damaged_or_newer_file_is_refused(tagger, records, tmp_path):
    tagger.save(file := tmp_path / "new/model.bin")
    assert [each.name for each in file.parent.iterdir()] == ["model.bin"]
    data, expected = file.read_bytes(), tagger.predict(records[:20])
    for spoilt, message in [
        (b"", "damaged.*restore it"),
        (data[: len(data) // 2], "damaged"),
        (with_header(data, version=2), "newer daskload. Upgrade"),
        (with_header(data, format="daskload checkpoint"), "holds a daskload checkpoint"),
    ]:
        file.write_bytes(spoilt)
        with pytest.raises(InputError, match=message):
            Tagger.load(file)
    with pytest.raises(InputError, match="missing"):
        Tagger.load(tmp_path / "missing.bin")

    # The index lies at the end. Some of its bytes, such as dates, mean nothing.
    for place in [*range(0, len(data), len(data) // 20), *range(len(data) - 300, len(data))]:
        file.write_bytes(data[:place] + bytes([data[place] ^ 0x21]) + data[place + 1 :])
        try:
            loaded = Tagger.load(file)
        except InputError:
            continue
        assert loaded.predict(records[:20]) == expected


def test_the_file_opens_with_numpy_and_holds_no_pickle(tagger, tmp_path):
    tagger.save(tmp_path / "model.bin")
    with np.load(tmp_path / "model.bin", allow_pickle=False) as members:
        kinds = {members[name].dtype.kind for name in members if name != "header.json"}
        assert members["thresholds"].shape == (N_TAGS,)
    assert kinds <= {*"uif"}
