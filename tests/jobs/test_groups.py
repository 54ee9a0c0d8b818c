"""Datasets that are stored by groups, against pandas."""

import gzip
import json
import logging

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import scipy.io
from click.testing import CliRunner
from helpers import dense

import daskload
from daskload import DatasetError, InputError, steps
from daskload.cli.main import main
from daskload.jobs.groups import keys, slots

SMALL = {"part_bytes": 6000, "row_group_bytes": 600}
KEY_FORMS = {"integer": "query", "category": {"category": "query"}, "text": {"text": "query"}}


def queries(seed, n_rows=400, *, is_scattered=True):
    """A table whose groups have very uneven sizes."""
    rng = np.random.default_rng(seed)
    query = rng.zipf(1.4, n_rows) % 90 * 7 - 20
    a, b = rng.integers(0, 3, (2, n_rows)).astype(np.float32)
    return pd.DataFrame({"a": a, "b": b, "query": query if is_scattered else np.sort(query)})


def stored_groups(dataset):
    """Each group's row ids, in stored order. Those outside a view are left out."""
    view = dataset._view
    found = []
    for row_group, n_groups in enumerate(view.segment.n_groups):
        sizes = view.segment.group_sizes(row_group)
        ids = view.segment.read(row_group, []).ids
        assert (len(sizes), sizes.sum()) == (n_groups, len(ids))
        found += [each[view.contains(each)].tolist() for each in np.split(ids, sizes.cumsum()[:-1])]
    return [group for group in found if group]


def expected_groups(table):
    return [list(rows) for rows in table.groupby("query", sort=False).groups.values()]


def assert_grouped(dataset, table):
    dataset.verify()
    assert sorted(stored_groups(dataset)) == sorted(expected_groups(table))
    assert dataset.row_ids.tolist() == table.index.tolist()
    assert dense(dataset) == table[["a", "b"]].values.tolist()


@pytest.fixture(scope="module")
def table():
    return queries(0)


@pytest.fixture(scope="module")
def grouped(table, tmp_path_factory):
    return daskload.convert(table, tmp_path_factory.mktemp("groups"), groups="query", **SMALL)


@pytest.mark.parametrize("seed", range(6))
def test_groups_are_those_of_pandas(tmp_path, seed):
    table = queries(seed, is_scattered=seed < 4)
    form, suffix = list(KEY_FORMS)[seed % 3], ["csv", "parquet"][seed % 2]
    rng = np.random.default_rng(seed)
    parts = [table[span] for span in rng.permutation([slice(90), slice(90, 91), slice(91, None)])]
    files = [tmp_path / f"{number}.{suffix}" for number in range(3)]
    for part, file in zip(parts, files, strict=True):
        getattr(part, f"to_{suffix}")(file, index=False)
    table = pd.concat(parts, ignore_index=True)
    keywords = {"fields": {"query": KEY_FORMS[form]}, "groups": "query", "row_group_bytes": 300}

    one = daskload.convert(files, tmp_path / "one", scheduler="synchronous", **keywords)
    many = daskload.convert(files, tmp_path / "many", part_bytes=2400, range_bytes=400, **keywords)
    assert_grouped(many, table)
    assert len(many._segment.manifest.parts) > 5
    assert one._segment.fingerprint == many._segment.fingerprint
    assert len({each._segment.side_digests["order"] for each in (one, many)}) == 1
    assert stored_groups(one) != expected_groups(table)
    assert list(map(int, many.table("query")["query"].to_pylist())) == table["query"].tolist()


@pytest.mark.integration
@pytest.mark.parametrize("scheduler", ["processes", "cluster"])
def test_other_processes_store_the_same(tmp_path, table, grouped, scheduler):
    from distributed import Client

    def check(scheduler):
        keywords = {"scheduler": scheduler, **SMALL}
        other = daskload.convert(table, tmp_path / "other", groups="query", **keywords)
        assert other._segment.fingerprint == grouped._segment.fingerprint
        other = daskload.add_fields(other, {"n": np.arange(400)}, scheduler=scheduler)
        assert other.table("n")["n"].to_pylist() == list(range(400))
        assert_grouped(daskload.save(other, tmp_path / "saved", **keywords), table)
        assert_grouped(daskload.transform(other, tmp_path / "same", [], scheduler=scheduler), table)

    if scheduler == "processes":
        check(scheduler)
    else:
        with Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
            check(client)


def test_unshuffled_groups_go_by_their_first_rows(tmp_path, table, grouped):
    dataset = daskload.convert(table, tmp_path / "a", groups="query", shuffle=False, **SMALL)
    assert stored_groups(dataset) == expected_groups(table)
    assert not dataset._segment.is_in_source_order
    ordered = queries(0, is_scattered=False)
    unmoved = daskload.convert(ordered, tmp_path / "c", groups="query", shuffle=False, **SMALL)
    some = daskload.save(unmoved.select(np.arange(9, 400, 2)), tmp_path / "d", shuffle=False)
    assert some._segment.is_in_source_order
    assert_grouped(some, ordered[9::2])
    other = daskload.convert(table, tmp_path / "b", groups="query", seed=1)
    assert stored_groups(other) != stored_groups(grouped)
    with pytest.raises(DatasetError, match="its groups was 'query'"):
        daskload.convert(table, tmp_path / "b", fields="query", seed=1)


@pytest.mark.parametrize("shuffle", [True, False])
def test_rows_are_found_by_their_ids(tmp_path, table, shuffle):
    daskload.convert(table, tmp_path / "data", groups="query", shuffle=shuffle, **SMALL)
    dataset = daskload.open_dataset(tmp_path / "data")
    stored_groups(dataset)
    assert "order" not in vars(dataset._segment)  # so the table has not been read
    values = table[["a", "b"]].values
    rows = [399, 0, 17, 17, 250]
    assert dataset.take(rows)[0].toarray().tolist() == values[rows].tolist()
    assert dense(dataset.select([3, 77, 200])) == values[[3, 77, 200]].tolist()
    one = dataset.where(pc.field("query") == -13)
    assert one.row_ids.tolist() == table.index[table["query"] == -13].tolist()
    ids = [batch.row_ids for batch in daskload.batches(dataset, 64, shuffle=False)]
    assert np.concatenate(ids).tolist() == list(range(400))
    daskload.export(dataset, tmp_path / "out", "mtx")
    assert scipy.io.mmread(tmp_path / "out" / "features.mtx").toarray().tolist() == values.tolist()
    added = daskload.add_fields(dataset, {"n": np.arange(400) * 2})
    assert added.table("n")["n"].to_pylist() == list(range(0, 800, 2))
    assert_grouped(added, table)
    with pytest.raises(DatasetError, match=r"cannot be replaced.*groups=name"):
        daskload.add_fields(dataset, {"query": np.arange(400)}, overwrite=True)


def test_results_match_the_source_rows(tmp_path, table, grouped):
    with daskload.ResultWriter(tmp_path / "sums", grouped) as writer:
        for batch in daskload.batches(grouped, 64):
            writer.add(batch, total=batch.features.sum(axis=1))
    copy = daskload.add_fields(daskload.save(grouped, tmp_path / "copy"), tmp_path / "sums")
    assert copy.table("total")["total"].to_pylist() == (table.a + table.b).tolist()


def test_every_kind_of_field_follows_its_row(tmp_path):
    query = [5, 9, 5, 5, 2, 9]
    items = [list(range(n)) for n in range(6)]
    table = pd.DataFrame({"query": query, "items": items, "title": [2 * c for c in "uvwxyz"]})
    fields = {"items": {"sequence": "items"}, "title": {"text": "title"}}
    dataset = daskload.convert(
        table, tmp_path / "data", columns={"words": "title"}, fields=fields, groups="query"
    )
    for each in dataset, daskload.save(dataset, tmp_path / "copy", seed=1):
        each.verify()
        assert sorted(stored_groups(each)) == expected_groups(table)
        assert each.table(list(table)).drop_columns("row_id").to_pydict() == table.to_dict("list")
        assert dense(each) == np.eye(6).tolist()


def test_cells_by_donor(tmp_path):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"donor": pd.Categorical(list("qpqp")), "age": [7, 7, 8, 7]}, list("abcd"))
    anndata.AnnData(np.eye(4, dtype=np.float32), obs).write_h5ad(tmp_path / "x.h5ad")
    for field, expected in ("donor", [[0, 2], [1, 3]]), ("age", [[0, 1, 3], [2]]):
        cells = daskload.convert(tmp_path / "x.h5ad", tmp_path / field, groups=field)
        assert sorted(stored_groups(cells)) == expected
        assert cells.row_names == list("abcd")


def test_copies_keep_the_groups(tmp_path, table, grouped):
    some = table[table.index % 3 > 0]
    view = grouped.select(some.index.to_numpy())
    saved = daskload.save(view, tmp_path / "saved", seed=3, **SMALL)
    assert_grouped(saved, some)
    same = daskload.transform(view, tmp_path / "same", [])
    assert_grouped(same, some)
    assert stored_groups(same) == stored_groups(view)
    for number, copy in enumerate([saved, same]):
        copy = daskload.add_fields(copy, {"n": some.index.to_numpy()})
        assert copy.table("n")["n"].to_pylist() == some.index.tolist()
        fewer = daskload.transform(copy, tmp_path / f"{number}", [steps.DropRows(min_features=2)])
        assert_grouped(fewer, some[(some.a > 0) & (some.b > 0)])
    plain = daskload.save(grouped, tmp_path / "plain", groups=False)
    assert plain._segment.group_field is None
    assert daskload.convert(table, tmp_path / "like", like=plain)._segment.group_field is None


@pytest.mark.parametrize("form", KEY_FORMS)
def test_save_groups_other_rows(tmp_path, table, form):
    plain = daskload.convert(table, tmp_path / "plain", fields={"query": KEY_FORMS[form]})
    saved = daskload.save(plain.select(np.arange(50, 400)), tmp_path / "saved", groups="query")
    assert_grouped(saved, table[50:])


def test_a_key_in_two_members_is_two_groups(tmp_path, table, grouped):
    other = queries(1, 60)
    both = daskload.concat([grouped, daskload.convert(other, tmp_path / "other", groups="query")])
    other.index += 400
    apart = sorted(expected_groups(table) + expected_groups(other))
    saved = daskload.save(both, tmp_path / "saved")
    for each in both, saved, daskload.transform(both, tmp_path / "transformed", []):
        assert sorted(stored_groups(each)) == apart
    assert sorted(stored_groups(daskload.save(saved, tmp_path / "again"))) == apart
    united = daskload.save(both, tmp_path / "united", groups="query")
    assert_grouped(united, pd.concat([table, other]))
    plain = daskload.convert(other, tmp_path / "plain", fields="query")
    assert daskload.concat([grouped, plain])._segment.group_field is None


def test_like_keeps_unseen_keys_apart(tmp_path, caplog):
    def table_of(keys):
        return pd.DataFrame({"a": 1.0, "b": np.arange(len(keys)), "query": list(keys)})

    train = daskload.convert(table_of("mnm"), tmp_path / "train", groups="query")
    new = table_of("znazn")
    test = daskload.convert(new, tmp_path / "test", like=train)
    assert_grouped(test, new)
    assert test.table("query")["query"].to_pylist() == list("znazn")
    assert list(test.fields["query"].categories) == list("mnaz")
    assert not caplog.records
    fitted = daskload.transform(train, tmp_path / "fitted", [steps.MaxAbsScale()]).steps
    scaled = daskload.transform(test, tmp_path / "scaled", fitted)
    assert stored_groups(scaled) == stored_groups(test)

    recoded = daskload.convert(new, tmp_path / "own", groups="query").like(train)
    for each in recoded, daskload.save(recoded, tmp_path / "copy"):
        assert sorted(stored_groups(each)) == expected_groups(new)
    plain = daskload.convert(new, tmp_path / "plain", like=train, groups=False)
    assert plain._segment.group_field is None


@pytest.mark.parametrize("form", ["category", "text"])
def test_a_null_key_is_refused_by_its_row(tmp_path, form):
    (tmp_path / "x.csv").write_text("a,query\n1,p\n2,q\n3,\n")
    fields = {"query": {form: "query"}}
    message = r"row 2 \(counting from 0\) has no value of 'query'.*Give every row one"
    with pytest.raises(InputError, match=rf"x\.csv: {message}"):
        daskload.convert(tmp_path / "x.csv", tmp_path / "out", fields=fields, groups="query")
    plain = daskload.convert(tmp_path / "x.csv", tmp_path / "plain", fields=fields)
    with pytest.raises(InputError, match=message):
        daskload.save(plain, tmp_path / "out", groups="query")


def test_unfit_keys_are_refused(tmp_path, table):
    with pytest.raises(InputError, match=r"'a' is a number of float32.*'category'"):
        daskload.convert(table, tmp_path, groups="a")
    with pytest.raises(InputError, match="no column 'qid'"):
        daskload.convert(table, tmp_path, columns=["a"], groups="qid")
    with pytest.raises(TypeError, match="name of one field"):
        daskload.convert(table, tmp_path, groups=True)
    listed = {"query": {"category": "query", "categories": [-13]}}
    with pytest.raises(InputError, match="not among the 'categories' given"):
        daskload.convert(table, tmp_path, fields=listed, groups="query")


def test_a_large_group_makes_only_its_own_part_large(tmp_path):
    query = np.concatenate([np.arange(1500) // 3, np.full(600, -1)])
    table = pd.DataFrame({"a": 1.0, "b": 2.0, "query": query})
    dataset = daskload.convert(table, tmp_path, groups="query", part_bytes=20_000)
    assert_grouped(dataset, table)
    parts = dataset._segment.manifest.parts
    *_, second, largest = sorted(sum(g.n_rows for g in part.row_groups) for part in parts)
    assert largest == 600
    assert second < 250


def test_a_group_past_a_limit_is_refused_by_its_key(tmp_path, table, monkeypatch):
    monkeypatch.setattr(slots, "MAX_ROW_GROUP_BYTES", 7000)
    with pytest.raises(InputError, match=r"value '-13' of 'query' take [\d,]+ bytes"):
        daskload.convert(table, tmp_path, groups="query", **SMALL)
    monkeypatch.setattr(keys, "MAX_GROUP_ROWS", 100)
    with pytest.raises(InputError, match="Over 100 rows have the value '-13' of 'query'"):
        daskload.convert(table, tmp_path, groups="query")


def test_other_keys(tmp_path):
    (tmp_path / "a.svm").write_text("1 qid:7 1:1\n0 qid:3 2:1\n2 qid:7 1:2\n")
    (tmp_path / "b.svm").write_text("1 qid:3 1:1\n")
    files = tmp_path / "*.svm"
    by_qid = daskload.convert(files, tmp_path / "qid", groups="qid", shuffle=False)
    assert stored_groups(by_qid) == [[0, 2], [1, 3]]
    by_file = daskload.convert(files, tmp_path / "file", file_field="day", groups="day")
    assert sorted(stored_groups(by_file)) == [[0, 1, 2], [3]]
    empty = daskload.convert(queries(0)[:0], tmp_path / "empty", groups="query")
    empty.verify()
    assert len(empty) == 0


@pytest.fixture
def ranking(tmp_path):
    for name, n_rows in ("a", 5), ("b", 2):
        (tmp_path / f"{name}.svm").write_text("1 1:1 2:3\n" * n_rows)

    def convert(source, sizes, dest="out", **keywords):
        keywords = {"groups": "query", "shuffle": False} | keywords
        fields = {"query": {"sizes": sizes}}
        return daskload.convert(tmp_path / source, tmp_path / dest, fields=fields, **keywords)

    return convert


@pytest.mark.parametrize(
    "text",
    [b"2\n3\n", b"\xef\xbb\xbf2\r\n\r\n 3", b"2\r3\r", b"2.000000000000000000e+00\n3.0\n0\n\n"],
)
def test_sizes_as_people_save_them(tmp_path, ranking, text):
    (tmp_path / "a.query.gz").write_bytes(gzip.compress(text))
    dataset = ranking("a.svm", tmp_path / "a.query.gz")
    assert stored_groups(dataset) == [[0, 1], [2, 3, 4]]
    assert dataset.table("query")["query"].to_pylist() == [0, 0, 1, 1, 1]


def test_sizes_for_several_files_and_under_like(tmp_path, ranking, caplog):
    (tmp_path / "a.query").write_text("2\n3\n")
    (tmp_path / "b.query").write_text("1\n1\n")
    train = ranking("*.svm", tmp_path / "*.query")
    assert stored_groups(train) == [[0, 1], [2, 3, 4], [5], [6]]
    assert stored_groups(ranking("*.svm", [4, 3], "listed")) == [[0, 1, 2, 3], [4, 5, 6]]
    with pytest.raises(DatasetError, match="its fields was"):
        ranking("*.svm", [3, 4], "listed")
    with pytest.raises(InputError, match=r"b\.query add up to 2, and .*a\.svm has 5 rows"):
        ranking("*.svm", [tmp_path / "b.query", tmp_path / "a.query"], "swapped")
    test = ranking("b.svm", tmp_path / "b.query", "test", like=train, groups=None)
    assert stored_groups(test) == [[0], [1]]
    with caplog.at_level(logging.WARNING):
        unlabelled = daskload.convert(tmp_path / "b.svm", tmp_path / "new", like=train)
    assert unlabelled._segment.group_field is None
    assert "{'query': {'sizes': file}}" in caplog.text
    fields = {"query": {"sizes": [1, 2]}}
    array = daskload.convert(np.eye(3), tmp_path / "array", fields=fields, groups="query")
    assert sorted(stored_groups(array)) == [[0], [1, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\n2\n", r"add up to 4, and .*a\.svm has 5 rows"),
        ("", "add up to 0"),
        ("2\n2.5\n", "line 2: '2.5' is not a number of rows"),
        ("size\n5\n", "line 1: 'size'"),
        ("7\n-2\n", "line 2: '-2'"),
        ("1e400\n", "line 1: '1e400'"),
    ],
)
def test_wrong_sizes_are_refused(tmp_path, ranking, text, message):
    (tmp_path / "a.query").write_text(text)
    with pytest.raises(InputError, match=message):
        ranking("a.svm", tmp_path / "a.query")


def test_a_split_keeps_groups_whole(table, grouped):
    pieces = grouped.split([0.7, 0.3], seed=2)
    assert sorted(stored_groups(pieces[0]) + stored_groups(pieces[1])) == sorted(
        expected_groups(table)
    )
    named = grouped.split([0.7, 0.3], seed=2, groups="query")
    assert pieces[1].row_ids.tolist() == named[1].row_ids.tolist()
    valid = [group for _, piece in grouped.folds(3) for group in stored_groups(piece)]
    assert sorted(valid) == sorted(expected_groups(table))
    assert list(map(len, grouped.split([0.5, 0.5], groups=False))) == [200, 200]
    with pytest.raises(ValueError, match=r"would cut.*groups=False"):
        grouped.split([0.5, 0.5], contiguous=True)
    pieces = grouped.split([0.5, 0.5], stratify="query")
    assert sorted(stored_groups(pieces[0]) + stored_groups(pieces[1])) == sorted(
        expected_groups(table)
    )
    for keywords in {"stratify": "query"}, {"contiguous": True}:
        assert sum(map(len, grouped.split([0.5, 0.5], groups=False, **keywords))) == 400


def test_the_pieces_of_a_split_load_by_groups(table, grouped):
    found = []
    for piece in grouped.split([0.7, 0.3]):
        for batch in daskload.batches(piece, 5, groups="query"):
            found += [ids.tolist() for ids in np.split(batch.row_ids, batch.group_offsets[1:-1])]
    assert sorted(found) == sorted(expected_groups(table))


def test_a_step_that_merges_keys_leaves_their_groups_apart(tmp_path, table):
    fields = {"query": KEY_FORMS["category"]}
    dataset = daskload.convert(table, tmp_path / "data", fields=fields, groups="query")
    step = steps.DropRareCategories("query", min_count=5)
    merged = daskload.transform(dataset, tmp_path / "merged", [step])
    assert merged.table("query")["query"].null_count > 10
    assert_grouped(merged, table)
    with pytest.raises(ValueError, match="Split the dataset that it was made from"):
        merged.split([0.5, 0.5])


def test_an_encoder_needs_no_sizes(tmp_path):
    table = pd.DataFrame({"a": [1.0, 2.0, 3.0]})
    fields = {"query": {"sizes": [1, 2]}}
    dataset = daskload.convert(table, tmp_path, fields=fields, groups="query")
    assert daskload.Encoder(dataset)([{"a": 4.0}]).features.toarray().tolist() == [[4]]


def test_a_damaged_order_is_named(tmp_path, table):
    daskload.convert(table, tmp_path, groups="query")
    [file] = tmp_path.glob("_order-*")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(daskload.CorruptDatasetError, match=file.name):
        daskload.open_dataset(tmp_path).verify()


def test_commands(tmp_path, ranking, monkeypatch):
    def run(line):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == 0, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.query").write_text("2\n3\n")
    line = "convert a.svm data --field query=sizes=a.query --groups query"
    assert json.loads(run(f"{line} --dry-run --json"))["n_rows"] == 5
    run(line)
    assert "5, in 2 group(s) of 'query', shuffled with seed 0" in run("info data")
    assert json.loads(run("save data kept --json"))["n_groups"] == 2
    assert json.loads(run("save data plain --no-groups --json"))["group_field"] is None
