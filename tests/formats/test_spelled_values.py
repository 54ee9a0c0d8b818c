"""A value is the same in categories, hashes and groups, however a file spells or types it."""

import pandas as pd
import pytest
from helpers import assert_same, label_lists
from sklearn.feature_extraction import FeatureHasher

import daskload

USERS = list(range(1, 41))


def write_days(folder, **keywords):
    """pandas writes the second day's users as 1.0, 2.0 and so on, since one is missing."""
    paths = [folder / "1.csv", folder / "2.csv"]
    for path, users in zip(paths, [USERS, [*USERS, None]], strict=True):
        pd.DataFrame({"x": 0.5, "user": users}).to_csv(path, index=False, **keywords)
    return paths


def users_in(dataset):
    return set(dataset.table("user")["user"].drop_null().to_pylist()) - {""}


@pytest.mark.parametrize("form", ["category", "text"])
@pytest.mark.parametrize("keywords", [{}, {"sep": ";", "decimal": ","}], ids=["points", "commas"])
def test_no_user_is_on_both_sides_of_a_split(tmp_path, form, keywords):
    paths, fields = write_days(tmp_path, **keywords), {"user": {form: "user"}}
    apart = [daskload.convert(path, tmp_path / path.stem, fields=fields) for path in paths]
    together = daskload.convert(paths, tmp_path / "both", fields=fields)
    for dataset in (together, daskload.concat(apart)):
        assert users_in(dataset) == set(map(str, USERS))
        train, test = dataset.split([0.5, 0.5], groups="user")
        assert not users_in(train) & users_in(test)


def test_whole_floats_are_hashed_as_integers(tmp_path):
    paths, spec = write_days(tmp_path), {"hash": "user", "n_columns": 999}
    rows = [{"user": str(user)} for user in USERS] * 2 + [{}]
    expected = FeatureHasher(999, alternate_sign=False, dtype="float32").transform(rows)
    dataset = daskload.convert(paths, tmp_path / "out", columns=spec, range_bytes=200)
    assert_same(dataset.to_scipy()[0], expected)
    added = daskload.add_fields(dataset, paths, fields={"h": spec})
    assert added.table("h")["h_indices"].to_pylist() == list(expected.tolil().rows)


@pytest.mark.parametrize(
    ("days", "keywords", "expected"),
    [
        (["7.0 10.0", "7 guest"], {}, ["7", "10", "7", "guest"]),
        (["7.0 7"], {}, ["7", "7"]),
        (["1.0 2.0", "1.0 1.10"], {}, ["1.0", "2.0", "1.0", "1.10"]),  # versions
        (["1.0 2.0"], {"categories": ["1.0", "2.0", "2.1"]}, ["1.0", "2.0"]),
        (["1.0 2.0"], {"categories": [2, 1]}, ["1", "2"]),
    ],
)
def test_only_a_column_of_whole_numbers_loses_its_points(tmp_path, days, keywords, expected):
    for number, cells in enumerate(days):
        pd.DataFrame({"x": 1, "k": cells.split()}).to_csv(tmp_path / f"{number}.csv", index=False)
    fields = {"k": {"category": "k"} | keywords}
    dataset = daskload.convert(tmp_path / "*.csv", tmp_path / "out", fields=fields)
    assert dataset.table("k")["k"].to_pylist() == expected


@pytest.mark.parametrize("width", [3, 22])
def test_a_word_among_padded_ids_moves_no_user(tmp_path, width):
    ids, sides = [str(user).zfill(width) for user in USERS], []
    for name, users in {"before": ids, "after": [*ids, "guest"]}.items():
        pd.DataFrame({"x": 1, "user": users}).to_csv(path := tmp_path / f"{name}.csv", index=False)
        dataset = daskload.convert(path, tmp_path / name, fields=["user"])
        sides.append(users_in(dataset.split([0.5, 0.5], groups="user", stable=True)[0]))
    assert sides[0] == sides[1] - {"guest"}


def test_padded_numbers_where_numbers_are_asked_for(convert_text):
    fields = {"month": {"number": "m"}, "both": ["m", "d"]}
    table = convert_text("x,m,d\n1,03,09\n2,11,10\n", "x.csv", fields=fields).table(list(fields))
    assert (table["month"].to_pylist(), table["both"].to_pylist()) == ([3, 11], [[3, 9], [11, 10]])


def test_whole_floats_among_label_names(convert_text):
    dataset = convert_text("x,y\n1,0.0\n1,1.0\n", "x.csv", label_columns="y", label_names=[1, 0])
    assert label_lists(dataset) == [[1], [0]]
