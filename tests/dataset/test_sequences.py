"""Sequences keep their order and their repeats, from every source to every kind of batch."""

import json
import pickle
from datetime import UTC, datetime
from itertools import islice

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from torch.utils import _pytree as pytree

import daskload
from daskload import InputError, steps
from daskload.cli.main import main
from daskload.core.counting_sort import counting_sort_bytes
from daskload.torch import Loader, SparseBatch, SparseDataset

HISTORIES = [["b", "a", "b"], [], ["c"], ["a", "d", "c", "a"]]
LISTS = {"h": {"sequence": "h"}}


def separated(separator=" ", **keys):
    return {"h": {"sequence": "h", "separator": separator, **keys}}


def table_of(cells):
    return {"x": np.ones(len(cells)), "h": cells}


def converted(folder, cells, fields=LISTS, **keywords):
    return daskload.convert(table_of(cells), folder, columns="x", fields=fields, **keywords)


def lists_in(dataset):
    return dataset.table("h")["h"].to_pylist()


def write(path, cells):
    frame = pd.DataFrame(table_of(cells))
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"x": 1, "h": cell}) + "\n" for cell in cells))
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        (frame.to_parquet if path.suffix == ".parquet" else frame.to_feather)(path)
    return path


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("histories"), HISTORIES)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "csv"])
@pytest.mark.parametrize(
    ("last", "dtype", "item"), [("9", "int64", int), ("2.5", "float64", float), ("x", None, str)]
)
def test_separated_items_have_one_type_in_all_files(tmp_path, suffix, last, dtype, item):
    files = [["3 1  3", None, " 7 "], [None, None], ["5", f"4 {last}"]]
    paths = [write(tmp_path / f"{n}.{suffix}", cells) for n, cells in enumerate(files)]
    dataset = daskload.convert(paths, tmp_path / "out", columns="x", fields=separated())
    expected = [list(map(item, (cell or "").split())) for cells in files for cell in cells]
    assert lists_in(dataset) == expected
    assert (dataset.fields["h"].categories is None) == bool(dtype)
    assert dataset.fields["h"].dtype == (dtype or "int64")
    again = daskload.convert(paths[0], tmp_path / "again", like=dataset)
    assert (lists_in(again), again.fields["h"]) == (expected[:3], dataset.fields["h"])
    if suffix == "parquet":
        assert lists_in(daskload.open_parquet(paths, columns="x", fields=separated())) == expected


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_lists_of_several_types_are_widened(tmp_path, suffix):
    files = [[[], []], [[3, 1, 3], None], [[0.5]]]
    paths = [write(tmp_path / f"{n}.{suffix}", cells) for n, cells in enumerate(files)]
    dataset = daskload.convert(paths, tmp_path / "out", columns="x", fields=LISTS)
    assert lists_in(dataset) == [[], [], [3, 1, 3], [], [0.5]]


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["[1, 2, 1]", "[]", "NA"], {}, [[1, 2, 1], [], []]),
        (["['a', 'b c']", "d,e,"], {}, [["a", "b c"], ["d", "e"]]),
        (["1,,3", "NA,4"], {"fill": -1}, [[1, -1, 3], [-1, 4]]),
        (["a,,b"], {}, [["a", None, "b"]]),
        (["007,7"], {}, [["007", "7"]]),
        (["7,8,9"], {"categories": [9, 7]}, [["7", None, "9"]]),
        ([4, None], {}, [[4], []]),
        (["2026-01-02T03:04Z"], {}, [[datetime(2026, 1, 2, 3, 4, tzinfo=UTC)]]),
    ],
)
def test_text_as_people_write_it(tmp_path, cells, keys, expected):
    assert lists_in(converted(tmp_path, cells, separated(",", **keys))) == expected


@pytest.mark.parametrize(
    ("cells", "fields", "message"),
    [
        (["a b"], LISTS, r"holds string.*separator"),
        ([[[1]]], separated(), "needs lists of numbers"),
        ([[1], [2, None]], LISTS, r"row 1 .*an item is null.*'fill'"),
        ([[1]], {"h": {"sequence": "h", "fill": 0.5}}, "cannot hold its fill"),
        ([[1], [2, 3]], ["h"], "'sequence': column"),
    ],
)
def test_what_is_no_sequence_is_refused(tmp_path, cells, fields, message):
    with pytest.raises(InputError, match=message):
        converted(tmp_path, cells, fields)


@pytest.mark.parametrize("cell", ["3 x", "3 2.5"])
def test_like_names_the_item_that_does_not_fit(tmp_path, cell):
    train = converted(tmp_path / "train", ["1 2"], separated())
    with pytest.raises(InputError, match=rf"row 1 .*found the item '?{cell[2:]}.*of int64"):
        daskload.convert(table_of(["4 5", cell, "6"]), tmp_path / "test", like=train)


@pytest.mark.parametrize("n_categories", [0, 1, 70_000])
def test_other_readers_see_lists_of_strings(tmp_path, n_categories):
    names = [*map(str, range(n_categories)), None]
    expected = [[], names, [None], names[::-2], []]
    dataset = converted(tmp_path, pa.array(expected, pa.list_(pa.string())), shuffle=False)
    dataset.verify()
    parts = f"{dataset.url}/part-*.parquet"
    assert lists_in(dataset) == pq.read_table(dataset.url)["h"].to_pylist() == expected
    assert pl.read_parquet(parts)["h"].to_list() == expected
    assert pa.table(duckdb.read_parquet(parts))["h"].to_pylist() == expected


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "bool"])
def test_sequences_that_are_all_empty_are_stored(tmp_path, dtype):
    dataset = converted(tmp_path, pa.array([[], None], pa.list_(pa.from_numpy_dtype(dtype))))
    dataset.verify()
    assert pl.read_parquet(f"{dataset.url}/part-*.parquet")["h"].to_list() == [[], []]
    [batch] = Loader(dataset, 2)
    assert batch.padded("h")[0].shape == (2, 0)
    assert not batch.padded("h", 3)[1].any()


def test_items_of_any_width_are_sorted_stably():
    rng = np.random.default_rng(0)
    keys, records = rng.integers(9, size=200), rng.integers(256, size=(200, 28), dtype=np.uint8)
    for width in (1, 4, 8, 12, 24):
        out = np.empty(200, f"V{width}")
        offsets = counting_sort_bytes(records[:, 4:], keys, 9, out)
        assert out.tobytes() == records[keys.argsort(kind="stable"), 4 : 4 + width].tobytes()
        assert np.array_equal(np.diff(offsets), np.bincount(keys))


def expected_padding(rows, length, keep):
    def padded(row):
        kept = row[max(len(row) - length, 0) :] if keep == "last" else row[:length]
        room = [None] * (length - len(kept))
        return room + kept if keep == "last" else kept + room

    rows = list(map(padded, rows))
    return [[item or 0 for item in row] for row in rows], [
        [item is not None for item in row] for row in rows
    ]


@pytest.mark.parametrize("keep", ["last", "first"])
@pytest.mark.parametrize("length", [None, 0, 2, 6])
def test_padding_is_alike_everywhere(histories, gpus, length, keep):
    codes = [["abcd".index(item) for item in row] for row in HISTORIES]
    expected = expected_padding(codes, 4 if length is None else length, keep)
    [plain], [ours] = (load(histories, 4, shuffle=False) for load in (daskload.batches, Loader))
    [on_gpu] = Loader(histories, 4, shuffle=False, device="cuda")
    others = [
        SparseBatch.from_scipy(plain),
        SparseDataset(histories)[:],
        pickle.loads(pickle.dumps(ours.to(torch.float64))),
        pytree.tree_map(torch.clone, ours),
        ours.pin_memory(),
    ]
    results = [batch.padded("h", length, keep=keep) for batch in (on_gpu, plain, ours, *others)]
    assert not gpus.host_waits
    assert all(tensor.is_cuda for tensor in (*results[0], *on_gpu.fields["h"]))
    for values, mask in results:
        assert (values.tolist(), mask.tolist()) == expected


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its compiler cannot trace a batch")
def test_padding_keeps_a_cast_and_can_be_exported(tmp_path):
    class Last(torch.nn.Module):
        def forward(self, batch):
            return batch.padded("h", 2)[0][:, -1]

    [batch] = Loader(converted(tmp_path, [[1.5, 2.5, 3.5], []]), 2, shuffle=False)
    last = Last()(batch.to(torch.bfloat16))
    assert (last.dtype, last.tolist()) == (torch.bfloat16, [3.5, 0])
    assert torch.export.export(Last(), (batch,)).module()(batch).tolist() == [3.5, 0]


@pytest.mark.parametrize("load", [daskload.batches, Loader])
def test_padding_checks_what_it_is_given(histories, load):
    [batch] = load(histories, 4)
    with pytest.raises(ValueError, match=r"none called 'x'. Choose from \['h'\]"):
        batch.padded("x")
    with pytest.raises(ValueError, match="keep must be"):
        batch.padded("h", keep="left")
    batch.fields["h"].offsets[-1] += 1
    with pytest.raises(IndexError, match="outside its values"):
        batch.padded("h", 2)


@pytest.mark.parametrize("load", [daskload.batches, Loader])
def test_batches_go_by_the_length_of_a_sequence(tmp_path, load):
    lengths = np.random.default_rng(0).permutation(60) // 6
    dataset = converted(tmp_path, [[1] * length for length in lengths])
    loader = load(dataset, 6, bucket_by_length="h")
    batches = list(islice(loader, 3))
    state = loader.state_dict()
    later = load(dataset, 6)  # which finishes the epoch in the order that it was begun in
    later.load_state_dict(state)
    batches += later
    assert sorted(row for batch in batches for row in batch.row_ids.tolist()) == list(range(60))
    assert all(batch.padded("h")[1].all() for batch in batches)
    with pytest.raises(ValueError, match="add it to fields="):
        load(dataset, 6, fields=[]).load_state_dict(state)
    with pytest.raises(ValueError, match=r"Choose from \['h'\]"):
        load(dataset, 6, bucket_by_length="x")


def test_from_scipy_refuses_offsets_beyond_the_values(histories):
    [batch] = daskload.batches(histories, 4)
    batch.fields["h"].offsets[1] = 99
    with pytest.raises(ValueError, match="'h' is malformed"):
        SparseBatch.from_scipy(batch)


def test_members_share_their_codes_and_their_dtype(histories, tmp_path):
    other = converted(tmp_path / "other", [["e", "c"]])
    whole = daskload.concat([histories, other])
    assert (lists_in(whole), whole.fields["h"].categories) == ([*HISTORIES, ["e", "c"]], [*"abcde"])
    assert lists_in(other.like(histories)) == [[None, "c"]]
    assert lists_in(daskload.concat([other], categories={"h": ["e"]})) == [["e", None]]
    whole, halves = (converted(tmp_path / str(n), [[n, 1]]) for n in (2, 0.5))
    assert lists_in(daskload.concat([whole, halves])) == [[2, 1], [0.5, 1]]
    assert whole.like(halves).fields["h"].dtype == "float64"
    with pytest.raises(daskload.DatasetError, match="sequence of int64, not a sequence of categ"):
        daskload.concat([histories, whole])


def test_a_copy_of_a_view_names_only_its_own_items(histories, tmp_path):
    copy = daskload.save(histories.select([0, 2]), tmp_path)
    assert lists_in(copy) == HISTORIES[::2]
    assert copy.fields["h"].categories == ["a", "b", "c", "(left out) 3"]


def test_like_tells_of_unseen_items(histories, tmp_path, caplog):
    test = daskload.convert(table_of([["z", "d", "z"]]), tmp_path, like=histories)
    assert lists_in(test) == [[None, "d", None]]
    assert "2 item(s) with a value of 'h'" in caplog.text


def test_rows_are_chosen_by_their_length(histories):
    assert histories.where(pc.list_value_length(pc.field("h")) > 1).row_ids.tolist() == [0, 3]


def test_an_encoder_takes_lists_and_text(tmp_path):
    words, numbers = (
        daskload.Encoder(converted(tmp_path / name, [cell], separated()))
        for name, cell in [("words", "a 7 c"), ("numbers", "1 2")]
    )
    words.save(tmp_path / "encoder")
    words = daskload.Encoder.load(tmp_path / "encoder")

    def encoded(encoder, *cells):
        values, offsets = encoder([{"x": 1, "h": cell} for cell in cells]).fields["h"]
        assert values.dtype == "int64"
        return [row.tolist() for row in np.split(values, offsets[1:-1])]

    assert encoded(words, "c a", ["a", 7, "new"], None, [7]) == [[2, 1], [1, 0, -1], [], [0]]
    assert encoded(numbers, "3 4", [5.0, 6], 7, []) == [[3, 4], [5, 6], [7], []]
    for cell, expected in (None, []), ([], []), ([8, 8], [8, 8]), ("9", [9]):
        assert encoded(numbers, cell) == [expected]
    with pytest.raises(InputError, match="found the item 'x'"):
        encoded(numbers, "1", "x")


def test_an_encoder_of_lists_refuses_text(histories):
    with pytest.raises(InputError, match=r"Record 1 .*Give a list there"):
        daskload.Encoder(histories)([{"x": 1, "h": ["a"]}, {"x": 1, "h": "a b"}])


def test_an_added_sequence_is_read_again_by_its_separator(tmp_path):
    bare = daskload.convert({"x": [1, 1]}, tmp_path / "out", columns="x")
    table = write(tmp_path / "more.csv", ["1|2", "3"])
    dataset = daskload.add_fields(bare, table, fields=separated("|"))
    assert daskload.Encoder(dataset)([{"x": 1, "h": "4|5"}]).fields["h"].values.tolist() == [4, 5]


def test_a_step_on_values_is_refused(histories):
    with pytest.raises(InputError, match=r"'h' is a sequence of categories\. Change its values in"):
        steps.fit(histories, [steps.Log1p(field="h")])


def test_rare_items_become_null(histories, tmp_path):
    fitted = steps.fit(histories, [steps.DropRareCategories("h", 2)])
    copy = daskload.transform(histories, tmp_path / "copy", fitted)
    assert lists_in(copy) == [*HISTORIES[:3], ["a", None, "c", "a"]]
    batch = daskload.Encoder(copy)([{"x": 1, "h": ["c", "d", "a"]}])
    assert batch.fields["h"].values.tolist() == [2, -1, 0]
    with pytest.raises(InputError, match="takes sequences of categories"):
        steps.fit(converted(tmp_path / "numbers", [[1]]), [steps.DropRareCategories("h", 2)])


def test_results_keep_a_sequence(histories, tmp_path):
    with daskload.ResultWriter(tmp_path / "results", histories, keep="h") as out:
        for batch in Loader(histories, 3):
            out.add(batch, score=torch.ones(len(batch)))
    assert pq.read_table(tmp_path / "results")["h"].to_pylist() == HISTORIES


def test_the_commands_take_a_sequence(tmp_path):
    source, dest = str(write(tmp_path / "in.csv", ["b a b", None])), str(tmp_path / "out")
    field = "h=sequence=h,separator= "
    commands = [
        ["convert", source, dest, "--columns", "x", "--field", field],
        ["verify", dest],
        ["report", dest, str(tmp_path / "report.html")],
        ["info", dest],
    ]
    for command in commands:
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert "sequence of 2 categories: ['a', 'b']" in result.output
    assert "Empty: 50.0%" in (tmp_path / "report.html").read_text()
