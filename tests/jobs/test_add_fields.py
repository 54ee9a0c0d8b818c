"""Fields added to a stored dataset: matched, versioned, and committed like any other write."""

import json
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import torch
from click.testing import CliRunner
from field_tables import MAKERS, FieldTable, annotated_cells
from helpers import ROOT, assert_same, parts_of, python, row_ids, signalled, snapshot
from released import behaviour

import daskload
from daskload import steps
from daskload.cli.main import main
from daskload.core.digests import checksum
from daskload.jobs.runner.progress import Job
from daskload.jobs.sort.plan import Sizes
from daskload.torch import Loader

RELEASE = ROOT / "tests/fixtures/release-1"
IDS = np.arange(1000)


@pytest.fixture
def copy(dataset, tmp_path):
    return daskload.open_dataset(shutil.copytree(dataset.url, tmp_path / "data"))


@pytest.mark.parametrize("kind", ["pandas", "indexed", "Arrow", "Polars", "dict", "Parquet"])
@pytest.mark.parametrize("has_ids", [False, True])
def test_rows_match_by_id_or_by_position(copy, tmp_path, kind, has_ids):
    ids = np.random.default_rng(0).permutation(IDS) if has_ids else IDS
    frame = pd.DataFrame({"row_id": ids} if has_ids else {}).assign(
        w=ids + 2**60, c=(ids % 3).astype(str)
    )
    frame.to_parquet(tmp_path / "table.parquet", row_group_size=300)
    table = {
        "pandas": frame,
        "indexed": frame.set_index("row_id") if has_ids else frame.set_axis(2 * ids),
        "Arrow": pa.Table.from_pandas(frame),
        "Polars": pl.from_pandas(frame),
        "dict": {
            name: torch.tensor(c.to_numpy()) if name == "w" else list(c)
            for name, c in frame.items()
        },
        "Parquet": tmp_path / "table.parquet",
    }[kind]
    before = {part: part.read_bytes() for part in parts_of(copy)}
    result = daskload.add_fields(copy, table)
    assert result.table().to_pydict() == {
        "row_id": list(IDS),
        "w": list(IDS + 2**60),
        "c": list((IDS % 3).astype(str)),
    }
    assert daskload.open_dataset(copy.url).fields == result.fields
    assert {part: part.read_bytes() for part in parts_of(copy)} == before
    assert pd.read_parquet(copy.url).shape == (1000, 4)


def test_all_kinds_go_through_several_passes_into_a_dataset_with_dropped_rows(
    copy, tmp_path, monkeypatch, written
):
    monkeypatch.setattr("daskload.jobs.transform.job.ROW_GROUP_BYTES", 3000)
    monkeypatch.setattr(Sizes, "choose", lambda *_: Sizes(50_000, 100_000, 3))
    dataset, table = (
        daskload.transform(copy, tmp_path / "fewer", [steps.DropRows(4)]),
        FieldTable(1000),
    )
    rows = table.arrow.append_column("row_id", pa.array(IDS)).take(dataset.row_ids[::-1].copy())
    result = daskload.add_fields(dataset, rows, fields=table.specs)
    result.verify()
    table.assert_table(result.table(list(MAKERS)), dataset.row_ids)
    assert any(name.startswith("partition") for name in written)


def test_a_view_leaves_the_other_rows_null(copy, source, caplog):
    view, rest = copy.split([0.3, 0.7])
    ids = view.row_ids
    table = {
        "x": ids / 2,
        "v": np.c_[ids, ids] / 4,
        "c": ["a"] * 300,
        "n": ids,
        "m": source.features[ids],
    }
    with pytest.raises(daskload.InputError, match=r"'n' no value for the row_id \d+.*fill.: 0"):
        daskload.add_fields(view, table)
    specs = {name: name for name in table} | {"n": {"number": "n", "fill": -1}, "t": {"text": "c"}}
    result = daskload.add_fields(view, table, fields=specs)
    assert (list(result.row_ids), caplog.text) == (list(ids), "")
    (batch,) = daskload.batches(result, 300)
    assert_same(batch.fields["m"], batch.features)
    assert list(batch.fields["n"]) == list(2 * batch.fields["x"]) == list(batch.row_ids)
    (batch,) = daskload.batches(
        daskload.open_dataset(copy.url).select(rest.row_ids), 700, fields=specs
    )
    assert np.isnan(batch.fields["x"]).all()
    assert np.isnan(batch.fields["v"]).all()
    assert [set(batch.fields[name]) for name in "cnt"] == [{-1}, {-1}, {""}]
    assert batch.fields["m"].nnz == 0
    daskload.add_fields(view, {"row_id": ids[:100], "y": np.ones(100)})
    assert "no row for 200 of the row_ids" in caplog.text


@pytest.mark.parametrize("kind", ["series", "Arrow", "Parquet"])
def test_a_pandas_index_counts_wherever_it_is_kept(copy, tmp_path, kind):
    frame = pd.DataFrame({"w": IDS / 2}).rename_axis("row_id").iloc[::-1]
    frame.to_parquet(tmp_path / "table.parquet", row_group_size=300)
    table = {"series": dict(frame), "Arrow": pa.table(frame), "Parquet": tmp_path / "table.parquet"}
    assert daskload.add_fields(copy, table[kind]).table()["w"].to_pylist() == list(IDS / 2)
    with pytest.raises(daskload.InputError, match="different indexes"):
        daskload.add_fields(copy, {"a": frame.w, "b": frame.w.sort_index()})


def test_another_key_is_not_ignored_without_a_word(tmp_path, caplog):
    (cells := annotated_cells(9)).write_h5ad(tmp_path / "cells.h5ad")
    dataset, obs = daskload.convert(tmp_path / "cells.h5ad", tmp_path / "out"), cells.obs
    for table in (obs[::-1], obs[::-1].reset_index(names="row_name")):
        with pytest.raises(daskload.InputError, match="row names in another order"):
            daskload.add_fields(dataset, table)
    with pytest.raises(daskload.InputError, match="Rename it to row_id"):
        daskload.add_fields(dataset, {"row_ids": range(9), "w": range(9)})
    assert list(daskload.add_fields(dataset, obs).fields) == list(obs)
    assert not caplog.text


def saved_as(kind, frame, folder):
    """The frame with its index, in one of the forms that add_fields takes."""
    folder.mkdir(exist_ok=True)
    if kind == "Parquet":
        frame.to_parquet(folder / "table.parquet", row_group_size=300)
    elif kind == "parts":
        frame[:400].to_parquet(folder / "0.parquet")
        frame[400:].to_parquet(folder / "1.parquet")
    elif kind == "CSV":
        frame.to_csv(folder / "table.csv")
    else:
        return {"pandas": frame, "series": dict(frame), "Arrow": pa.table(frame)}[kind]
    return folder / "*"


FORMS = ["pandas", "series", "Arrow", "Parquet", "parts", "CSV"]


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("how", ["sorted", "reversed", "last two swapped"])
def test_a_sorted_frame_is_not_matched_by_position(copy, tmp_path, kind, how):
    frame = pd.DataFrame({"w": np.random.default_rng(0).permutation(IDS)})
    moved = {
        "sorted": frame.sort_values("w"),
        "reversed": frame[::-1],
        "last two swapped": frame.iloc[[*range(998), 999, 998]],
    }[how]
    with pytest.raises(daskload.InputError, match=r"out of order.*rename_axis.*reset_index"):
        daskload.add_fields(copy, saved_as(kind, moved, tmp_path / "moved"))
    cured = daskload.add_fields(copy, saved_as(kind, moved.rename_axis("row_id"), tmp_path / "ids"))
    assert cured.table()["w"].to_pylist() == list(frame.w)
    as_it_stands = daskload.add_fields(copy, moved.reset_index(drop=True), overwrite=True)
    assert as_it_stands.table()["w"].to_pylist() == list(moved.w)


@pytest.mark.parametrize("kind", ["pandas", "Parquet", "CSV"])
def test_frames_that_were_stacked_or_filtered_match_by_position(copy, tmp_path, kind):
    stacked = pd.concat([pd.DataFrame({"w": IDS[:700]}), pd.DataFrame({"w": IDS[700:]})])
    filtered = pd.DataFrame({"x": np.arange(3000) // 3})[::3]
    for frame in (stacked, filtered):
        [name] = frame
        result = daskload.add_fields(copy, saved_as(kind, frame, tmp_path / name))
        assert result.table()[name].to_pylist() == list(IDS)


def named_rows(folder, names):
    frame = pd.DataFrame({"gene": np.ones(len(names))}, pd.Index(names, dtype=object))
    anndata.AnnData(frame).write_h5ad(folder / "cells.h5ad")
    return daskload.convert(folder / "cells.h5ad", folder / "cells")


@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("names_in", ["index", "column", "categories", "two levels"])
def test_row_names_in_another_order_are_refused_in_any_form(tmp_path, kind, names_in):
    names = [f"cell-{n}" for n in range(3000)]
    cells = named_rows(tmp_path, names)
    frame = pd.DataFrame({"barcode": names, "w": range(3000)})
    frame = frame.iloc[[*range(2998), 2999, 2998]].reset_index(drop=True)
    table = {
        "index": frame.set_index("barcode"),
        "column": frame,
        "categories": frame.astype({"barcode": "category"}),
        "two levels": frame.assign(plate=1).set_index(["plate", "barcode"]),
    }[names_in]
    with pytest.raises(daskload.InputError, match=r"another order: row 2998 has 'cell-2999'"):
        daskload.add_fields(cells, saved_as(kind, table, tmp_path / "in"), fields=["w"])
    joined = frame.merge(
        cells.table("row_name").to_pandas(), left_on="barcode", right_on="row_name"
    )
    result = daskload.add_fields(cells, joined, fields=["w"])
    assert result.table()["w"].to_pylist() == list(range(3000))


def test_a_matrix_whose_file_names_its_rows_in_another_order_is_refused(tmp_path):
    cells = named_rows(tmp_path, list("abc"))
    protein = anndata.AnnData(pd.DataFrame({"CD4": [3.0, 1.0, 2.0]}, list("cab")))
    protein.write_h5ad(tmp_path / "protein.h5ad")
    fields = {"protein": {"file": tmp_path / "protein.h5ad"}}
    with pytest.raises(daskload.InputError, match=r"another order.*dataset\.row_names"):
        daskload.add_fields(cells, {}, fields=fields)
    protein[cells.row_names].copy().write_h5ad(tmp_path / "protein.h5ad")
    table = daskload.add_fields(cells, {}, fields=fields).table("protein")
    assert table["protein_values"].to_pylist() == [[1], [2], [3]]


def test_what_only_looks_like_another_order_is_added(tmp_path):
    numbers = np.random.default_rng(0).permutation(50)
    cells = named_rows(tmp_path, list(map(str, numbers)))
    tables = [
        {"cluster": list(map(str, numbers % 4)), "rank": np.arange(50)},
        pd.DataFrame({"neighbour": cells.row_names[::-1]}, cells.row_names),
        pd.DataFrame({"w": np.arange(50)}, numbers),
    ]
    for table in tables:
        cells = daskload.add_fields(cells, table)
    assert list(cells.fields) == ["cluster", "rank", "neighbour", "w"]


def test_progress_counts_the_rows_that_there_are(copy, tmp_path, monkeypatch):
    jobs, end = [], Job.end
    monkeypatch.setattr(Job, "end", lambda job, error: (end(job, error), jobs.append(job)))

    def rows_by_stage():
        counts = Counter()
        for stage in jobs[-1].snapshot()["stages"]:
            counts[stage["name"]] += stage["rows"]
        return counts["parse"], counts["assemble"]

    daskload.add_fields(copy, saved_as("parts", pd.DataFrame({"w": IDS}), tmp_path / "in"))
    assert rows_by_stage() == (1000, 1000)
    whole = daskload.concat([copy, daskload.convert(np.ones((37, 60)), tmp_path / "more")])
    daskload.add_fields(whole, {"row_id": [3, 5, 1001], "x": [1.0, 2, 3]})
    assert rows_by_stage() == (3, 1037)


def test_added_fields_are_not_lost_by_accident(copy):
    train, valid = copy.split([0.5, 0.5])
    daskload.add_fields(train, {"w": np.ones(500)})
    with pytest.raises(daskload.DatasetError, match="rows outside this view null"):
        daskload.add_fields(valid, {"w": np.ones(500)})
    with pytest.raises(daskload.DatasetError, match="would lose them"):
        daskload.transform(copy, copy.url, [], overwrite=True)
    assert list(daskload.transform(copy.url, copy.url, [], overwrite=True).fields) == ["w"]


@pytest.mark.parametrize("key", ["note", "requires"])
def test_a_later_releases_manifest_is_not_rewritten(copy, tmp_path, key):
    body = json.loads((path := tmp_path / "data/_manifest.json").read_text()) | {key: ["more"]}
    del body["crc32"]
    path.write_text(json.dumps(body | {"crc32": checksum(body)}))
    with pytest.raises(daskload.DatasetError, match="Upgrade"):
        daskload.add_fields(copy, {"w": IDS})
    assert key in json.loads(path.read_text())


def test_added_fields_that_dwarf_the_buffer_are_warned_of(copy, caplog, monkeypatch):
    monkeypatch.setattr("daskload.loading.stream.BUFFER_BYTES", 1)
    wide = daskload.add_fields(copy, {"v": np.ones((1000, 99)), "w": IDS})
    Loader(wide, 10, fields=["w"], buffer_bytes=9999)
    assert not caplog.text
    Loader(wide, 10, buffer_bytes=9999)
    assert "beyond buffer_bytes" in caplog.text


def test_a_matrix_from_a_file(copy, source):
    result = daskload.add_fields(copy, {}, fields={"again": {"file": source.features_path}})
    (batch,) = daskload.batches(result, 1000)
    assert_same(batch.fields["again"], batch.features)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            {"row_id": [5, 6, 5], "w": [1.0, 2, 3]},
            r"in\.parquet has the row_id 5 more than once\. Keep",
        ),
        ({"row_id": [5, 5], "w": ["a", "b"]}, r"in\.parquet has the row_id 5 more than once"),
        ({"row_id": [5, 1000], "w": [1.0, 2]}, r"in\.parquet, row 1 .*row_id 1000.*Drop"),
        ({"row_id": [-1], "w": [1.0]}, r"row_id -1"),
        ({"row_id": [1, None], "w": [1.0, 2]}, r"row_id column holds nulls"),
        ({"row_id": [1.5], "w": [1.0]}, r"row_id column holds double"),
        ({"w": [1.0, 2]}, r"in\.parquet has 2 rows, and the dataset has 1,000.*add that column"),
        ({"row_id": [1]}, "no field to add"),
    ],
)
def test_a_table_that_does_not_match_changes_nothing(copy, tmp_path, table, message):
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    before = snapshot(tmp_path)
    with pytest.raises(daskload.InputError, match=message):
        daskload.add_fields(copy, tmp_path / "in.parquet")
    assert snapshot(tmp_path) == before


def test_format_1_keeps_its_checkpoints_its_order_and_its_readers(tmp_path):
    old = daskload.open_dataset(shutil.copytree(RELEASE / "datasets/float32", tmp_path / "data"))
    list(islice(running := Loader(old, 16, restart=False), 3))
    new = daskload.add_fields(old, {"v": np.arange(300)[:, None] + np.zeros(500)})
    new.verify()
    saved = json.loads((RELEASE / "checkpoints.json").read_text())["plain"]["within"]
    assert behaviour.after(saved["state"], Loader, new, {"buffer_bytes": 5000}) == saved["after"]
    (resumed := Loader(new, 16)).load_state_dict(running.state_dict())
    assert row_ids(batches := list(resumed)) == row_ids(running)
    assert all(torch.equal(b.fields["v"][:, 499].long(), b.row_ids) for b in batches)
    assert behaviour.contents(new) == behaviour.contents(old)


def test_a_replaced_field_is_never_served_stale(copy, tmp_path):
    def delivered(dataset):
        return {
            *np.concatenate([b.fields["w"] for b in Loader(dataset, 500, cache=tmp_path / "cache")])
        }

    first = daskload.add_fields(copy, {"w": np.ones(1000)})
    before = snapshot(copy.url)
    assert delivered(daskload.add_fields(copy, {"w": np.ones(1000)})) == {1}
    assert snapshot(copy.url) == before
    daskload.transform(first, tmp_path / "derived", [])
    with pytest.raises(daskload.DatasetError, match=r"already has a field 'w'.*overwrite=True"):
        daskload.add_fields(copy, {"w": np.zeros(1000)})
    second = daskload.add_fields(copy, {"w": np.zeros(1000), "x": IDS}, overwrite=True)
    assert (delivered(first), delivered(second)) == ({1}, {0})
    with pytest.raises(daskload.DatasetError, match="fields were replaced"):
        first.table()
    with pytest.raises(daskload.DatasetError, match="has changed since"):
        daskload.transform(second, tmp_path / "derived", [])
    third = daskload.add_fields(copy, {"w": ["a"] * 1000}, overwrite=True)
    assert third.table()[:1].to_pylist() == [{"row_id": 0, "w": "a", "x": 0}]
    assert daskload.to_dask(second).fields["w"].name != daskload.to_dask(third).fields["w"].name


def test_a_converted_field_can_be_replaced(tmp_path, caplog):
    first = daskload.convert(np.eye(3), tmp_path, fields={"m": {"file": sp.eye_array(3)}})
    second = daskload.add_fields(first, {"m": [4, 5, 6]}, overwrite=True)
    assert second.table()["m"].to_pylist() == [4, 5, 6]
    assert "still see the old values" in caplog.text
    second.verify()


def test_reruns_keep_added_fields_and_an_overwrite_removes_them(source, tmp_path):
    old = daskload.add_fields(source.convert(tmp_path), {"w": IDS})
    assert list(source.convert(tmp_path).fields) == ["w"]
    assert not source.convert(tmp_path, overwrite=True).fields
    assert not list(tmp_path.glob("_fields*"))
    with pytest.raises(daskload.DatasetError, match="was replaced"):
        daskload.add_fields(old, {"w": IDS})


def test_writers_of_different_fields_lose_neither(copy):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: daskload.add_fields(copy, {name: IDS}), "abc"))
    assert sorted(daskload.open_dataset(copy.url).fields) == list("abc")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("word", "method", "expected"),
    [("_fields-", "write", 1), ("_fields-", "move_to", 1), ("_manifest", "write", 2)],
)
def test_a_kill_leaves_the_old_dataset_or_the_new(copy, word, method, expected):
    daskload.add_fields(copy, {"w": [1] * 1000})
    code = (
        f"import daskload; daskload.add_fields({copy.url!r}, {{'w': [2] * 1000}}, overwrite=True)"
    )
    assert (
        python("-c", signalled(word, 1, method=method) + code, check=False).returncode
        == -signal.SIGKILL
    )
    (found := daskload.open_dataset(copy.url)).verify()
    assert found.table()["w"].to_pylist() == [expected] * 1000
    result = daskload.add_fields(copy, {"w": [2] * 1000}, overwrite=expected == 1)
    assert result.table()["w"].to_pylist() == [2] * 1000
    assert len(snapshot(copy.url)) == len(parts_of(copy)) + 2


def test_damage_to_an_added_field_is_found(copy, source, tmp_path):
    result = daskload.add_fields(copy, {"w": IDS / 7})
    (path,) = tmp_path.glob("data/_fields*")
    path.write_bytes(path.read_bytes().replace(b"I", b"H"))
    for read in (result.verify, result.table):
        with pytest.raises(daskload.DatasetError, match=f"{path.name} is damaged"):
            read()
    source.assert_stored_in(result)


def test_the_command_line(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    table, out = tmp_path / "in.parquet", tmp_path / "out"
    pq.write_table(pa.table({"x": [1.0, 2], "n": [1, None], "<b>": ["<i>", "b"]}), table)
    flags = ["--field", "<b>", "--field", 'n={"number": "n", "fill": 0}', "--file-field", "day"]
    assert "rows" in run("convert", table, out, "--columns", "x", *flags, "--dry-run")
    run("convert", table, out, "--columns", "x", *flags)
    run("add-fields", out, table, "--field", "t=text=<b>", "--field", "v=x,n")
    facts = json.loads(run("info", out, "--json"))
    kinds = {name: field["kind"] for name, field in facts["fields"].items()}
    assert kinds == {
        "<b>": "category",
        "n": "number",
        "day": "category",
        "t": "text",
        "v": "vector",
    }
    assert "vector of 2 float64" in run("info", out)
    run("report", out, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<h3>&lt;b&gt;</h3>" in page
    assert "<i>" not in page


@pytest.mark.parametrize("is_in_a_file", [False, True])
def test_a_default_index_is_not_taken_for_the_names_of_numbered_rows(tmp_path, is_in_a_file):
    anndata.AnnData(np.ones((20, 1))).write_h5ad(tmp_path / "cells.h5ad")
    view = daskload.convert(tmp_path / "cells.h5ad", tmp_path / "data").split([0.8, 0.2])[0]
    table = pd.DataFrame({"score": view.row_ids / 2})
    if is_in_a_file:
        table.to_parquet(table := tmp_path / "scores.parquet")
    assert daskload.add_fields(view, table).table()["score"].to_pylist() == list(view.row_ids / 2)
