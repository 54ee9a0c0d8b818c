"""A copy or an export has all of its rows, and nothing of the others. It splits as they did."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from days import make_days

import daskload
from daskload import steps

WAYS = [{}, {"stratify": True}, {"stratify": "site"}, {"stratify": "user"}, {"groups": "user"}]


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    return [day.dataset for day in make_days(tmp_path_factory.mktemp("days"))]


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Those who agreed have a feature. Their addresses are declared in an order of their own."""
    rows = np.arange(30)
    mails = [f"{'yes' if row % 3 else 'secret'}{row}@example.org" for row in rows]
    bare = daskload.convert(
        sp.csr_array((rows[:, None] % 3 > 0) * 1.0), tmp_path_factory.mktemp("all")
    )
    return daskload.add_fields(
        bare, {"mail": pd.Categorical(mails, mails[::-1]), "agreed": rows % 3 > 0}
    )


def ids_of(pieces):
    return [piece.row_ids.tolist() for piece in pieces]


def codes_of(dataset, field):
    [batch] = daskload.batches(dataset, len(dataset))
    return dict(zip(batch.row_ids.tolist(), batch.fields[field].tolist(), strict=True))


@pytest.mark.parametrize("way", ["save", "save a concatenation", "transform", "drop rows"])
def test_a_copy_has_no_category_of_the_rows_left_out(people, tmp_path, way):
    view = people.where([("agreed", "==", True)])
    if way == "drop rows":
        copy = daskload.transform(people, tmp_path, [steps.DropRows()])
    elif way == "transform":
        copy = daskload.transform(view, tmp_path, [steps.Log1p()])
    else:
        copy = daskload.save(view if way == "save" else daskload.concat([view]), tmp_path)
    assert not [file for file in tmp_path.glob("*.json") if b"secret" in file.read_bytes()]
    lists = [pa.ipc.open_stream(file).read_all() for file in tmp_path.glob("*.arrows")]
    assert lists
    assert "secret" not in str([each.to_pydict() for each in lists])
    dictionaries = pq.read_table(tmp_path, read_dictionary=["mail"])["mail"].chunks
    assert "secret" not in str([chunk.dictionary.to_pylist() for chunk in dictionaries])
    assert copy.table("mail")["mail"].to_pylist() == view.table("mail")["mail"].to_pylist()
    assert codes_of(copy, "mail") == codes_of(view, "mail")
    assert len(copy.fields["mail"].categories) == 30


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_export_has_none_either(people, tmp_path, is_saved):
    view = people.where([("agreed", "==", True)])
    expected = view.table("mail").to_pandas().set_index("row_id").mail
    daskload.export(
        daskload.save(view, tmp_path / "saved") if is_saved else view, tmp_path / "out", "zarr"
    )
    found = anndata.read_zarr(tmp_path / "out").obs.set_index("row_id").sort_index().mail
    assert list(found) == list(expected)
    assert list(found.cat.categories) == list(expected)[::-1]


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_a_copy_splits_as_its_members_did(days, tmp_path, way):
    whole = daskload.concat([days[1], days[0].where([("age", ">", 9)]), *days[2:4]])
    copy = daskload.save(whole, tmp_path / "copy", seed=5, row_group_bytes=2000)
    logged = daskload.transform(copy, tmp_path / "logged", [steps.Log1p()])
    for each in (copy, logged):
        assert ids_of(each.split([0.7, 0.3], **way)) == ids_of(whole.split([0.7, 0.3], **way))
    for change in (lambda d: d.where([("age", "<", 80)]), lambda d: daskload.concat([days[4], d])):
        ours, theirs = (change(each).folds(3, seed=2, **way) for each in (copy, whole))
        assert ids_of(valid for _, valid in ours) == ids_of(valid for _, valid in theirs)


@pytest.mark.parametrize("kind", [np.array, lambda ids: pd.Categorical(ids, np.unique(ids)[::-1])])
def test_so_it_does_by_categories_in_any_order(tmp_path, kind):
    members = []
    for number, first in enumerate([95, 5]):
        bare = daskload.convert(np.ones((50, 1)), tmp_path / str(number))
        table, fields = {"id": kind(first + np.arange(50) % 17 * 6)}, {"id": {"category": "id"}}
        members.append(daskload.add_fields(bare, pd.DataFrame(table), fields=fields))
    whole = daskload.concat(members)
    ours, theirs = daskload.save(whole, tmp_path / "copy"), whole
    assert ids_of(ours.split([0.6, 0.4], stratify="id")) == ids_of(
        theirs.split([0.6, 0.4], stratify="id")
    )


def test_a_copy_of_tiny_members_is_split_as_one(tmp_path):
    whole = daskload.concat([daskload.convert(np.eye(2), tmp_path / str(n)) for n in range(5)])
    with pytest.raises(ValueError, match=r"daskload\.save makes one of them"):
        whole.split([0.8, 0.2])
    copy = daskload.save(whole, tmp_path / "copy")
    assert list(map(len, copy.split([0.8, 0.2]))) == [8, 2]
    assert list(map(len, copy.split([7, 3]))) == [7, 3]


@pytest.mark.parametrize("way", [*WAYS, {"contiguous": True}], ids=str)
@pytest.mark.parametrize("again", ["a view", "a view first", "a copy"])
def test_a_row_that_is_there_twice_goes_to_one_piece(days, tmp_path, way, again):
    day = days[2]
    rare = day.where([("age", "<", 30)])
    if again == "a copy":
        rare = daskload.save(rare, tmp_path / "rare")
    whole = daskload.concat([rare, day] if again == "a view first" else [day, rare])
    wholes = [whole] if "contiguous" in way else [whole, daskload.save(whole, tmp_path / "copy")]
    for each in wholes:
        train, valid = each.split([0.6, 0.4], **way)
        assert sorted([*train.row_ids, *valid.row_ids]) == whole.row_ids.tolist()
        assert not set(train.row_ids % len(day)) & set(valid.row_ids % len(day))
        assert len(valid) == pytest.approx(0.4 * len(whole), rel=0.25)


def test_a_split_that_would_part_such_rows_is_refused(days, tmp_path):
    copy = daskload.save(daskload.concat([days[0], days[0].select([3, 4])]), tmp_path)
    for shares, keywords in ([100, 32], {}), ([0.5, 0.5], {"contiguous": True}):
        with pytest.raises(ValueError, match="has some rows twice"):
            copy.split(shares, **keywords)


@pytest.mark.parametrize("write", [daskload.save, lambda d, to: daskload.transform(d, to, [])])
def test_a_copy_keeps_what_only_some_members_have(tmp_path, write):
    cells = anndata.AnnData(np.eye(2), pd.DataFrame(index=["c1", "c2"]))
    cells.write_h5ad(tmp_path / "cells.h5ad")
    table = {"score": [0.5, 2], "site": ["a", "b"], "pair": np.eye(2), "more": sp.eye_array(2)}
    rich = daskload.add_fields(daskload.convert(tmp_path / "cells.h5ad", tmp_path / "rich"), table)
    bare = daskload.convert(np.ones((1, 2)), tmp_path / "bare")
    copy = write(daskload.concat([bare, rich]), tmp_path / "copy")
    copy.verify()
    expected = {
        "row_id": [0, 1, 2],
        "score": [np.nan, 0.5, 2],
        "site": [None, "a", "b"],
        "pair": [[np.nan, np.nan], [1, 0], [0, 1]],
        "more_indices": [[], [0], [1]],
        "more_values": [[], [1], [1]],
        "row_name": ["", "c1", "c2"],
    }
    np.testing.assert_equal(copy.table([*table, "row_name"]).to_pydict(), expected)


def test_what_has_no_null_must_be_in_every_member(tmp_path):
    bare = daskload.convert(np.eye(2), tmp_path / "bare")
    labelled = daskload.convert(np.eye(2), tmp_path / "labelled", labels=[0, 1])
    with pytest.raises(daskload.DatasetError, match=r"bare has no labels, so a copy would lose"):
        daskload.save(daskload.concat([labelled, bare]), tmp_path / "copy")
    born = {"age": [3, 4], "born": np.array([3, 4], "M8[s]")}
    aged = daskload.add_fields(daskload.convert(np.eye(2), tmp_path / "aged"), born)
    with pytest.raises(daskload.DatasetError, match=r"bare lacks the field 'born'.*add_fields"):
        daskload.save(daskload.concat([bare, aged]), tmp_path / "copy")
    assert not list(Path(tmp_path / "copy").glob("*"))
    cured = daskload.concat([daskload.add_fields(bare, {"born": born["born"]}), aged])
    ages = daskload.save(cured, tmp_path / "copy").table()["age"]
    np.testing.assert_array_equal(ages, [np.nan, np.nan, 3, 4])


@pytest.mark.parametrize("join", [daskload.concat, daskload.mix])
def test_pieces_that_were_saved_apart_have_their_codes_together(people, tmp_path, join):
    pieces = people.split([0.5, 0.3, 0.2], groups="mail")
    copies = [daskload.save(piece, tmp_path / str(n)) for n, piece in enumerate(pieces)]
    mails = people.fields["mail"].categories
    assert join(copies).fields["mail"].categories == mails
    assert join([copies[2], people]).fields["mail"].categories == mails
    other = daskload.add_fields(
        daskload.convert(np.ones((1, 1)), tmp_path / "other"), {"mail": ["x"]}
    )
    kept = [mail for mail in mails if mail in copies[2].fields["mail"].categories]
    assert join([other, copies[2]]).fields["mail"].categories == ["x", *kept]


def test_a_copy_of_small_members_has_pieces_near_their_shares(tmp_path, caplog):
    sizes = [4] * 10 + [10]
    members = [
        daskload.convert(np.ones((size, 1)), tmp_path / str(n)) for n, size in enumerate(sizes)
    ]
    whole = daskload.concat(members)
    assert list(map(len, whole.split([0.9, 0.1]))) == [49, 1]
    assert "rounded in each member" in caplog.text
    copy = daskload.save(whole, tmp_path / "copy")
    assert list(map(len, copy.split([0.9, 0.1]))) == [45, 5]
    assert [len(valid) for _, valid in copy.folds(10)] == [5] * 10


def test_a_copy_that_lacks_the_values_of_its_members_is_not_stratified_by_them(days, tmp_path):
    copy = daskload.save(daskload.concat(days[:2], categories={"site": ["a"]}), tmp_path)
    with pytest.raises(ValueError, match="copied with fixed categories of 'site'"):
        copy.split([0.5, 0.5], stratify="site")
    assert list(map(len, copy.split([100, 91], stratify="site"))) == [100, 91]


def test_an_export_needs_no_field_that_it_does_not_write(tmp_path):
    one, other = (daskload.convert(np.eye(2), tmp_path / name) for name in "ab")
    members = [
        daskload.add_fields(one, {"qid": [1, 1], "age": [3, 4]}),
        daskload.add_fields(other, {"qid": [2, 3]}),
    ]
    rows, _ = daskload.export(daskload.concat(members), tmp_path / "out", "svmlight")
    assert Path(rows).read_text().split()[::2] == ["qid:1", "qid:1", "qid:2", "qid:3"]
