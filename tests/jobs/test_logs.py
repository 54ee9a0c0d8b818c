"""`rows=` and `order=`, against pandas' groupby."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import sparse

import daskload
from daskload import InputError, steps
from daskload.cli.main import main
from daskload.jobs.log import lines
from daskload.torch import Loader, RankingMetrics

KEYWORDS = {
    "rows": "user",
    "order": "time",
    "columns": {"indices": "item", "values": "rating"},
    "fields": {"history": {"sequence": "item"}, "times": {"sequence": "time"}},
}


def drawn_log(seed, n_lines=600):
    """Skewed users, repeated items and many ties. The seed also chooses the columns' types."""
    rng = np.random.default_rng(seed)
    users, items = rng.zipf(1.3, n_lines) % 150 * 7 - 20, rng.integers(30, size=n_lines)
    times = rng.integers(-6, 6, n_lines)
    return pd.DataFrame(
        {
            "user": [f"u{user}" for user in users] if seed % 2 else users,
            "item": [f"i{item}" for item in items] if seed // 2 % 2 else items,
            "rating": rng.integers(1, 11, n_lines) / 2,
            "time": [times, times / 4, pd.to_datetime(times * 3601, unit="s").as_unit("us")][
                seed % 3
            ],
        }
    )


def saved(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        frame.to_parquet(path, row_group_size=70)
    return path


def assert_grouped(dataset, frame):
    groups = frame.sort_values("time", kind="stable").groupby("user", sort=True)
    table = dataset.table()
    assert list(dataset.row_names) == [str(key) for key, _ in groups]
    for field, column in ("history", "item"), ("rating", "rating"), ("times", "time"):
        assert table[field].to_pylist() == [group[column].tolist() for _, group in groups]
    sums = frame.pivot_table("rating", "user", "item", "sum", fill_value=0)
    matrix = dataset.to_scipy()[0].toarray()
    if dataset.feature_names:
        assert dataset.feature_names == list(dataset.fields["history"].categories) == list(sums)
    assert np.array_equal(matrix if dataset.feature_names else matrix[:, list(sums)], sums)
    assert matrix.sum() == frame["rating"].sum()


def assert_any_files_are_grouped(seed, scheduler, folder):
    frame, rng = drawn_log(seed), np.random.default_rng(seed)
    suffix = ["csv", "parquet", "jsonl"][seed // 4 % 3]
    parts = [frame[200 * n : 200 * n + 200] for n in rng.permutation(3)]
    files = [saved(part, folder / f"{n}.{suffix}") for n, part in enumerate(parts)]
    sizes = {"range_bytes": 1500, "part_bytes": [2000, 9000][seed % 2]} if seed % 5 else {}
    dataset = daskload.convert(
        files, folder / "d", **KEYWORDS, **sizes, scheduler=scheduler, shuffle=seed != 3
    )
    assert_grouped(dataset, pd.concat(parts))
    dataset.verify()


@pytest.mark.parametrize("seed", range(12))
def test_a_log_in_any_order_equals_pandas_groups(seed, tmp_path):
    assert_any_files_are_grouped(seed, ["threads", "synchronous"][seed // 3 % 2], tmp_path)


@pytest.mark.integration
@pytest.mark.parametrize("scheduler", ["processes", "client"])
def test_other_processes_group_alike(scheduler, request, tmp_path):
    scheduler = request.getfixturevalue(scheduler) if scheduler == "client" else scheduler
    assert_any_files_are_grouped(7, scheduler, tmp_path)


def test_a_frame_without_an_order_keeps_its_own_and_has_no_rows_for_unused_keys(tmp_path):
    users = pd.Categorical(list("baba"), list("cba"))
    frame = pd.DataFrame({"user": users, "item": [3, 1, 3, 0], "age": [9, 4, 9, 4]})
    frame["tag"] = ["x", "y", "z", "y"]
    fields = {"seen": {"sequence": "item"}, "age": "age"}
    dataset = daskload.convert(
        frame,
        tmp_path,
        rows="user",
        columns={"indices": "item"},
        label_columns="tag",
        fields=fields,
    )
    table = dataset.table().to_pydict()
    assert (list(dataset.row_names), table["seen"], table["age"]) == (
        ["a", "b"],
        [[1, 0], [3, 3]],
        [4, 9],
    )
    features, labels = dataset.to_scipy()
    assert features.toarray().tolist() == [[1, 1, 0, 0], [0, 0, 0, 1]]
    assert labels.toarray().tolist() == [[0, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize("seed", [0, 2])
def test_a_later_log_and_a_request_get_the_training_logs_codes(seed, tmp_path, caplog):
    frame = drawn_log(seed).assign(time=lambda frame: range(len(frame)))
    train = daskload.convert(saved(frame, tmp_path / "a.csv"), tmp_path / "a", **KEYWORDS)
    name = (lambda item: f"i{item}") if seed else int
    later = pd.DataFrame(
        {"user": [8, 5, 8], "item": map(name, [4, 99, 2]), "rating": [1, 2, 3], "time": [2, 0, 1]}
    )
    test = daskload.convert(saved(later, tmp_path / "b.csv"), tmp_path / "b", like=train)
    assert ("1 line(s) whose 'item' is not among" if seed else "They are dropped") in caplog.text
    code = (lambda item: train.feature_names.index(name(item))) if seed else int
    expected = np.zeros((2, train.n_features))
    expected[1, [code(4), code(2)]] = 1, 3

    encoder = daskload.Encoder(train)
    listed = [{"item": [name(99)], "rating": [2]}, {"item": [name(2), name(4)], "rating": [3, 1]}]
    [stored] = daskload.batches(test, 9, shuffle=False)
    for batch in stored, encoder(later), encoder(later.to_dict("records")), encoder(listed):
        assert np.array_equal(batch.features.toarray(), expected)
        history = batch.fields["history"]
        assert history.offsets.tolist() == [0, 1, 3]
        assert history.values.tolist() == [-1, code(2), code(4)]
    with pytest.raises(InputError, match="differ in length"):
        encoder([{"item": [name(2)], "rating": [3, 1]}])
    with pytest.raises(InputError, match="'time' are out of order"):
        encoder([listed[1] | {"time": [2, 1]}])
    with pytest.raises(InputError, match="lack the column 'user'"):
        encoder(later.rename(columns={"user": "id"}))

    columns = {"indices": "film", "values": "rating"}
    renamed = daskload.convert(
        later.rename(columns={"item": "film"}),
        tmp_path / "c",
        like=train,
        columns=columns,
        fields={"history": {"sequence": "film"}},
    )
    assert renamed.table()["history"].equals(test.table()["history"])
    with pytest.raises(InputError, match="order"):
        daskload.add_fields(test, {"user": [8, 5], "age": [30, 40]})


def test_days_that_were_converted_apart_share_their_items_codes(tmp_path):
    frames = [drawn_log(2, 9), drawn_log(14, 9)]
    days = [daskload.convert(f, tmp_path / str(n), **KEYWORDS) for n, f in enumerate(frames)]
    both = daskload.concat(days)
    assert both.feature_names == list(both.fields["history"].categories)
    assert set(both.feature_names) == set(pd.concat(frames)["item"])


def test_long_ids_as_names_and_times_in_a_format(tmp_path):
    (tmp_path / "log.csv").write_text(
        "user,item,at\n10,9000000000001,02/01/2026\n9,5,01/03/2026\n10,5,01/02/2025\n"
    )
    dataset = daskload.convert(
        tmp_path / "log.csv",
        tmp_path / "d",
        rows="user",
        order={"time": "at", "format": "%d/%m/%Y"},
        columns={"indices": "item", "min_count": 1},
        fields={"history": {"sequence": "item"}},
    )
    assert dataset.feature_names == ["5", "9000000000001"]
    assert dataset.table()["history"].to_pylist() == [["5"], ["5", "9000000000001"]]


@pytest.mark.parametrize(
    ("line", "more", "message"),
    [
        (",1,1,1", {}, r"log.csv, row 2 .*'user': the key is null"),
        ("a,1,1,", {}, r"log.csv, row 2 .*'time'.*is null here. Every line"),
        ("a,1,,1", {}, r"log.csv, row 2 .*'rating'.*is null here"),
        ("a,,1,1", {}, r"log.csv, row 2 .*'item'.*is null here"),
        ("a,x,1,1\na,,1,1", {}, r"log.csv, row 3 .*'item'.*is null here"),
        ("a,-1,1,1", {}, r"log.csv, row 2 .*'item': found -1"),
        ("a,1,1,noon", {}, r"order= takes numbers or times.*'time'.*'format'"),
        ("b,1,1,1\nb,2,1,1\nb,3,1,1", {}, r"4 lines with 'user' = 'b', and a key may have 3"),
        ("b,1,1,1\nb,2,1,1\nb,3,1,1", {"part_bytes": 1}, r"4 lines with 'user' = 'b'"),
        ("b,1,5,1", {"fields": ["rating"]}, r"'user' = 'b' differ in the column 'rating'"),
    ],
)
def test_a_bad_line_is_refused_by_its_place(line, more, message, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINES", 3)
    (tmp_path / "log.csv").write_text(f"user,item,rating,time\na,1,2,3\nb,2,3,4\n{line}\n")
    with pytest.raises(InputError, match=message):
        daskload.convert(tmp_path / "log.csv", tmp_path / "d", **KEYWORDS | more)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rows": "user"}, "Say what a row"),
        ({"order": "time", "columns": ["rating"]}, "Give their key as rows="),
        (KEYWORDS | {"columns": {"words": "item"}}, "A log's features are"),
        (KEYWORDS | {"fields": {"t": {"text": "item"}}}, "cannot be text"),
        (KEYWORDS | {"rows": "nobody"}, "no column 'nobody'"),
    ],
)
def test_a_mistaken_request_is_refused(keywords, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        daskload.convert(drawn_log(0), tmp_path, **keywords)


def test_the_command_line_converts_a_log(tmp_path):
    frame = drawn_log(3)
    arguments = ["convert", str(saved(frame, tmp_path / "log.csv")), str(tmp_path / "d")]
    arguments += ["--rows", "user", "--order", "time", "--columns", "indices=item,values=rating"]
    arguments += ["--field", "history=sequence=item", "--field", "times=sequence=time"]
    for more in ["--dry-run"], []:
        assert CliRunner().invoke(main, [*arguments, *more]).exit_code == 0
    assert_grouped(daskload.open_dataset(tmp_path / "d"), frame)


LINES = """user,item,amount,tag,n,day
10,3,1,x,9,02/01/2026
9,1,5,y,7,01/01/2026
10,2,10,y,10,01/02/2026
"""
HISTORY = {"history": {"sequence": "item"}}


@pytest.mark.parametrize(
    "keywords",
    [
        {"order": {"time": "day", "format": "%d/%m/%Y"}, "fields": HISTORY},
        {"order": "n", "fields": HISTORY, "columns": {"indices": "item"}, "feature_base": 1},
        {"fields": HISTORY, "columns": ["amount"], "label_columns": "tag"},
        {"columns": [{"hash": "tag", "n_columns": 9}, "amount"]},
    ],
)
def test_an_encoder_makes_of_lines_what_convert_does(keywords, tmp_path):
    (tmp_path / "log.csv").write_text(LINES)
    frame = pd.read_csv(tmp_path / "log.csv")
    dataset = daskload.convert(frame, tmp_path / "d", rows="user", **keywords)
    [expected] = daskload.batches(dataset, 9, shuffle=False)
    for records in frame, frame.astype({"user": str, "n": str}).to_dict("records"):
        batch = daskload.Encoder(dataset)(records)
        assert np.array_equal(batch.features.toarray(), expected.features.toarray())
        assert (batch.labels is None) == (expected.labels is None)
        assert batch.labels is None or (batch.labels != expected.labels).nnz == 0
        for name, items in expected.fields.items():
            assert batch.fields[name].values.tolist() == items.values.tolist()
            assert batch.fields[name].offsets.tolist() == items.offsets.tolist()


def test_only_a_log_has_features_that_its_sequence_explains(tmp_path):
    keywords = {"columns": {"indices": "item"}, "fields": HISTORY}
    log = daskload.convert(
        {"user": [1] * 3, "item": [0, 1, 3]}, tmp_path / "a", rows="user", **keywords
    )
    other = daskload.convert(
        {"item": [[0, 1, 2]], "x": [[3]]},
        tmp_path / "b",
        **keywords | {"columns": {"indices": "x"}},
    )
    with pytest.raises(InputError, match="cannot cut the features"):
        steps.fit(other.like(log), [steps.HoldOut("history")])


def test_a_sequence_is_not_recoded_around_hold_out(tmp_path):
    lists = {"item": [list("abc"), list("bcc"), list("cbb")]}
    dataset = daskload.convert(lists, tmp_path, columns=[], fields=HISTORY)
    recipe = [steps.DropRareCategories("history", 2), steps.HoldOut("history")]
    for each in recipe, recipe[::-1]:
        with pytest.raises(InputError, match="HoldOut"):
            steps.fit(dataset, each)


def test_a_log_is_read_like_a_copy_in_groups_and_a_copy_never_splits_groups(tmp_path):
    frame = drawn_log(0, 40).assign(country=lambda frame: frame["user"] % 2)
    users = daskload.convert(frame, tmp_path / "a", **KEYWORDS | {"fields": ["country"]})
    grouped = daskload.save(users, tmp_path / "b", groups="country")
    assert len(daskload.convert(frame, tmp_path / "c", like=grouped)) == len(users)
    with pytest.raises(ValueError, match="would split its groups"):
        daskload.save(daskload.concat([users, grouped]), tmp_path / "d")


def test_indices_that_differ_by_63_bits_are_stored_whole(tmp_path):
    indices = np.array([0, 2**63 - 2, 1, 2**63 - 3])

    def widened(_):
        return sparse.csr_array((np.ones(4), indices, [0, 2, 4]), shape=(2, 2**63 - 1))

    dataset = daskload.convert(np.eye(2), tmp_path / "a", shuffle=False)
    copy = daskload.transform(dataset, tmp_path / "b", [widened])
    assert copy.to_scipy()[0].indices.tolist() == indices.tolist()


def test_a_sequence_of_seen_items_is_excluded_from_a_ranking(tmp_path):
    lists = {"item": [[2, 0, 2, 1], [1, 2]]}
    dataset = daskload.convert(lists, tmp_path, columns=[], fields=HISTORY)
    fitted = steps.fit(dataset, [steps.HoldOut("history")])
    [batch] = Loader(dataset, 2, steps=fitted, shuffle=False)
    metrics = RankingMetrics([1])
    metrics.update(np.array([[3.0, 1, 2], [2, 3, 1]]), batch, exclude=batch.fields["history"])
    assert metrics.compute()["precision@1"] == 0.5
