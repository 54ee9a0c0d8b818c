"""Stored vocabularies: united, matched and copied, against pandas on the raw lists."""

import json
import logging
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.io
from torch.utils.data import DataLoader

import daskload
from daskload import steps
from daskload.storage.parts import Files
from daskload.torch import SparseIterableDataset

LISTS = "words", "topics", "tags"


def raw_day(seed, n_rows=60):
    """Rows with lists of words, labels and tags, of which each day has some of its own."""
    rng = np.random.default_rng(seed)

    def lists(prefix, n_values):
        values = [f"{prefix}{n}" for n in rng.choice(2 * n_values, n_values, replace=False)]
        return [
            rng.choice(values, rng.integers(1, 4), replace=False).tolist() for _ in range(n_rows)
        ]

    columns = {"words": lists("w", 20), "topics": lists("é", 8), "tags": lists("t", 15)}
    return pd.DataFrame(columns).assign(user=rng.choice(list("abcdef")[seed % 3 :], n_rows))


def converted(frame, folder, **keywords):
    """Converts the words as text, and the labels and tags as lists."""
    file = folder.with_name(f"raw-{folder.name}.parquet")
    frame.assign(words=frame.words.str.join(" ")).to_parquet(file)
    if "like" not in keywords:
        fields = {"tags": {"indices": "tags"}, "user": "user"}
        keywords = {"columns": {"words": "words"}, "fields": fields, **keywords}
        keywords["label_columns"] = "topics"
    return daskload.convert(file, folder, **keywords)


@pytest.fixture(scope="module")
def frames():
    return [raw_day(seed) for seed in range(3)]


@pytest.fixture(scope="module")
def days(frames, tmp_path_factory):
    root = tmp_path_factory.mktemp("days")
    return [
        converted(frame, root / f"day-{n}", row_group_bytes=1000) for n, frame in enumerate(frames)
    ]


@pytest.fixture
def files_read(monkeypatch):
    names, read = [], Files.read_side_file

    def noted(files, side):
        names.append(side.name)
        return read(files, side)

    monkeypatch.setattr(Files, "read_side_file", noted)
    return names


def names_of(owner):
    return [owner.feature_names, owner.label_names, owner.fields["tags"].categories]


def united(frames):
    return [
        list(
            dict.fromkeys(name for frame in frames for name in sorted(set(frame[column].explode())))
        )
        for column in LISTS
    ]


def indicators(frame, names):
    return [
        np.array([[name in row for name in each] for row in frame[column]], float)
        for column, each in zip(LISTS, names, strict=True)
    ]


def assert_batch_holds(batch, rows, expected):
    matrices = batch.features, batch.labels, batch.fields["tags"]
    for matrix, whole in zip(matrices, expected, strict=True):
        assert matrix.has_canonical_format
        np.testing.assert_array_equal(matrix.toarray(), whole[rows])


def assert_holds(dataset, frames, names):
    expected = indicators(pd.concat(frames), names)
    batches = list(daskload.batches(dataset, 32))
    for batch in batches:
        assert_batch_holds(batch, batch.row_ids, expected)
    assert sorted(np.concatenate([b.row_ids for b in batches])) == dataset.row_ids.tolist()
    for rows in dataset.row_ids[[-1, 0]], dataset.row_ids:
        for matrix, whole in zip(dataset.take(rows), expected, strict=False):
            np.testing.assert_array_equal(matrix.toarray(), whole[rows])


@pytest.mark.parametrize("way", ["list", "glob", "nested", "fixed", "pickled", "view"])
def test_a_concatenation_unites_vocabularies(days, frames, way):
    first_two = daskload.concat(days[:2], categories={"user": ["b"]} if way == "fixed" else None)
    whole = {
        "glob": lambda: daskload.open_dataset(days[0].url.replace("day-0", "day-*")),
        "nested": lambda: daskload.concat([first_two, days[2]]),
        "fixed": lambda: daskload.concat([first_two, days[2]]),
        "pickled": lambda: pickle.loads(pickle.dumps(daskload.concat(days))),
        "view": lambda: daskload.concat(days).where([("user", "!=", "c")]),
        "list": lambda: daskload.concat(days),
    }[way]()
    assert names_of(whole) == united(frames)
    assert_holds(whole, frames, united(frames))
    for before, after in zip(names_of(first_two), names_of(whole), strict=True):
        assert after[: len(before)] == before


@pytest.mark.parametrize("weights", [None, [1, 2]])
def test_a_mixture_unites_them(days, frames, weights):
    loader = daskload.batches(daskload.mix([days[0], daskload.concat(days[1:])], weights), 50)
    assert names_of(loader) == united(frames)
    expected = indicators(pd.concat(frames), united(frames))
    for batch in loader:
        assert_batch_holds(batch, batch.row_ids + 60 * batch.dataset_ids, expected)


@pytest.mark.integration
def test_workers_give_the_united_columns(days, frames):
    expected, _, _ = indicators(pd.concat(frames), united(frames))
    rows = SparseIterableDataset(daskload.concat(days), 32)
    batches = list(DataLoader(rows, batch_size=None, num_workers=2))
    assert sum(len(batch.row_ids) for batch in batches) == len(expected)
    for batch in batches:
        np.testing.assert_array_equal(batch.features.to_dense(), expected[batch.row_ids])


@pytest.mark.parametrize("how", [{}, {"stratify": True}, {"groups": "user", "stable": True}])
def test_splits_outlast_a_new_day_and_a_copy(days, tmp_path, how):
    whole = daskload.concat(days)
    copy = daskload.save(daskload.concat([daskload.save(whole, tmp_path / "a")]), tmp_path / "b")
    before, after, copied = (
        each.split([0.5, 0.5], **how)[0].row_ids
        for each in (daskload.concat(days[:2]), whole, copy)
    )
    assert after[after < 120].tolist() == before.tolist()
    assert copied.tolist() == after.tolist()


def test_jobs_see_the_united_columns(days, frames, tmp_path):
    whole, names = daskload.concat(days), united(frames)
    expected, _, _ = indicators(pd.concat(frames), names)
    assert daskload.stats(whole).feature_counts.tolist() == expected.sum(axis=0).tolist()
    files = daskload.export(whole, tmp_path / "out", format="mtx")
    [file] = [file for file in files if file.endswith("features.mtx")]
    np.testing.assert_array_equal(scipy.io.mmread(file).toarray(), expected)
    copies = [daskload.save(day, tmp_path / f"copy-{n}") for n, day in enumerate(days[:2])]
    added = daskload.add_fields(daskload.concat(copies), {"number": np.arange(120.0)})
    assert_holds(added, frames[:2], united(frames[:2]))
    saved = daskload.save(
        daskload.concat([added, days[2]]).select(np.arange(180)), tmp_path / "all"
    )
    saved.verify()
    assert names_of(saved) == names
    assert_holds(saved, frames, names)


def test_a_copy_blanks_only_a_fields_unused_values(days, frames, tmp_path):
    names = united(frames)
    copy = daskload.save(daskload.concat(days).select([3, 70]), tmp_path)
    used = set(pd.concat(frames).tags.iloc[[3, 70]].explode())
    tags = [tag if tag in used else f"(left out) {n}" for n, tag in enumerate(names[2])]
    assert names_of(copy) == [*names[:2], tags]
    assert_holds(copy, frames, names)
    joined = daskload.concat([days[2], copy])
    assert set(joined.fields["tags"].categories) == used | set(frames[2].tags.explode())


def test_like_takes_a_file_with_few_of_the_words(days, frames, tmp_path, caplog):
    whole, frame = daskload.concat(days[:2]), frames[2][:3]
    with caplog.at_level(logging.WARNING, "daskload"):
        view = converted(frame, tmp_path / "few").like(whole)
    assert "of the features" not in caplog.text
    assert names_of(view) == names_of(whole)
    assert_holds(view, [frame], united(frames[:2]))
    assert_holds(daskload.concat([whole, view]), [*frames[:2], frame], united(frames[:2]))
    assert_holds(daskload.save(view, tmp_path / "copy"), [frame], united(frames[:2]))


def test_fitted_steps_refuse_a_new_day_until_it_is_like_the_rest(days, frames):
    before, after = daskload.concat(days[:2]), daskload.concat(days)
    fitted = steps.loads(steps.dumps(steps.fit(before, [steps.MaxAbsScale()])))
    with pytest.raises(daskload.DatasetError, match=r"features, not.*dataset.like\(other\)"):
        daskload.batches(after, 8, steps=fitted)
    [batch] = daskload.batches(after.like(before), 180, steps=fitted)
    assert_batch_holds(batch, batch.row_ids, indicators(pd.concat(frames), united(frames[:2])))
    assert names_of(daskload.Encoder(before, fitted)) == united(frames[:2])


def test_given_names_and_transformed_members_are_not_united(days, frames, tmp_path):
    labels = united(frames)[1][::-1]
    given = converted(frames[0], tmp_path / "given", label_names=labels)
    with pytest.raises(daskload.DatasetError, match="in its label_names"):
        daskload.concat([days[0], given])
    logged = [daskload.transform(days[n], tmp_path / str(n), [steps.Log1p()]) for n in (0, 1)]
    with pytest.raises(daskload.DatasetError, match="in its feature_names"):
        daskload.concat(logged)


def test_lists_are_read_only_when_asked_for(days, files_read):
    dataset = daskload.open_dataset(days[0].url)
    for each in dataset, daskload.concat([dataset, daskload.open_dataset(days[0].url)]):
        list(daskload.batches(each, 32))
        each.take([0, 1])
        assert repr(each)
        assert list(each.fields) == ["tags", "user"]
    assert files_read == []
    assert dataset.fields["user"].categories == list("abcdef")
    assert len(files_read) == 1


def test_long_lists_are_stored_once(tmp_path):
    words = [f"word{number}" for number in range(3000)]
    frame = pd.DataFrame({"words": [[word] for word in words], "topics": "x", "user": words})
    dataset = converted(frame.assign(tags=[["t"]] * len(frame)), tmp_path / "data")
    fitted = steps.fit(dataset, [steps.Log1p(), steps.MaxAbsScale(), steps.Normalize()])
    text = steps.dumps(fitted)
    assert text.count('"arrow"') == 1
    assert json.loads(steps.dumps(steps.loads(text))) == json.loads(text)
    daskload.Encoder(dataset, fitted).save(tmp_path / "encoder")
    encoder = daskload.Encoder.load(tmp_path / "encoder")
    assert encoder.feature_names == encoder.fields["user"].categories == sorted(words)


def test_steps_on_a_united_field_keep_its_vocabulary(days, frames, tmp_path):
    names = united(frames)
    recipe = [steps.Log1p(field="tags"), steps.SelectFeatures([names[0][-1], names[0][0]])]
    copy = daskload.transform(daskload.concat(days), tmp_path, recipe)
    assert names_of(copy) == [[names[0][-1], names[0][0]], *names[1:]]
    assert names_of(daskload.Encoder(copy)) == names_of(copy)
    words, _, tags = indicators(pd.concat(frames), names)
    [batch] = daskload.batches(copy, len(copy), shuffle=False)
    np.testing.assert_array_equal(batch.features.toarray(), words[:, [-1, 0]])
    np.testing.assert_allclose(batch.fields["tags"].toarray(), np.log1p(tags), rtol=1e-6)


def test_raw_rows_are_read_like_a_concatenation(days, frames, tmp_path):
    whole, names = daskload.concat(days[:2]), united(frames[:2])
    new = converted(frames[2], tmp_path / "new", like=whole)
    in_place = daskload.open_parquet(tmp_path / "raw-new.parquet", like=whole)
    for each in new, in_place:
        assert names_of(each) == names
        assert_holds(daskload.concat([whole, each]), frames, names)
    daskload.Encoder(whole).save(tmp_path / "encoder")
    batch = daskload.Encoder.load(tmp_path / "encoder")(
        pd.read_parquet(tmp_path / "raw-new.parquet")
    )
    assert_batch_holds(batch, batch.row_ids, indicators(frames[2], names))


def test_a_table_in_place_is_united_too(days, frames, tmp_path):
    converted(frames[1], tmp_path / "next")
    table = daskload.open_parquet(
        tmp_path / "raw-next.parquet",
        columns={"words": "words"},
        label_columns="topics",
        fields={"tags": {"indices": "tags"}},
    )
    whole = daskload.concat([days[0], table])
    assert_holds(whole, frames[:2], united(frames[:2]))
    assert_holds(daskload.save(whole, tmp_path / "copy"), frames[:2], united(frames[:2]))


def test_a_copy_unites_a_field_that_some_members_lack(days, frames, tmp_path):
    bare = converted(frames[1], tmp_path / "bare", fields=["user"])
    copy = daskload.save(daskload.concat([days[0], bare, days[2]]), tmp_path / "copy")
    words, labels, _ = united(frames)
    _, _, tags = united(frames[::2])
    assert names_of(copy) == [words, labels, tags]
    assert_holds(copy, [frames[0], frames[1].assign(tags=[[]] * 60), frames[2]], names_of(copy))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"columns": {"words": "words", "ngrams": 2}}, "n-grams of up to 2 word"),
        ({"fields": {"tags": {"words": "words", "ngrams": 2}}}, "n-grams of up to 2 word"),
        ({"fields": {"tags": {"hash": "tags", "n_columns": 15}}}, "its field 'tags' is a matrix"),
    ],
)
def test_members_that_count_other_things_are_refused(days, frames, tmp_path, keywords, message):
    other = converted(frames[1], tmp_path / "other", **keywords)
    with pytest.raises(daskload.DatasetError, match=message):
        daskload.concat([days[0], other])
