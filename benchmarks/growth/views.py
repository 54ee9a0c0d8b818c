"""Conditions, copies and concatenations, as their fields and members grow."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

import daskload
from benchmarks.growth import Work, case
from benchmarks.harness import require_equal


def _with_fields(n_fields: int, folder: Path) -> daskload.Dataset:
    bare = daskload.convert(np.ones((200, 1)), folder / "data")
    return daskload.add_fields(bare, {f"f{n}": np.arange(200) for n in range(n_fields)})


@case("`where` on every field, by the fields", size=500)
def where(size: int, folder: Path) -> Work:
    dataset = _with_fields(size, folder)
    condition = [(name, "<", 50) for name in dataset.fields]
    return lambda: require_equal("where", len(dataset.where(condition)), 50)


@case("`where` on one field, by the other fields", size=500)
def where_one(size: int, folder: Path) -> Work:
    dataset = _with_fields(size, folder)
    return lambda: require_equal("where", len(dataset.where([("f0", "<", 50)])), 50)


@case("`save`, by the fields", size=500)
def save(size: int, folder: Path) -> Work:
    dataset = _with_fields(size, folder)
    return lambda: require_equal("save", len(daskload.save(dataset, folder / "copy").fields), size)


@case("`where` on a category with a value of 4 kB, by the rows", size=100_000)
def long_category(size: int, folder: Path) -> Work:
    site = pd.Categorical.from_codes(np.arange(size) % 2, ["a", "b" * 4000])
    bare = daskload.convert(np.zeros((size, 1)), folder / "data")
    dataset = daskload.add_fields(bare, {"site": site})
    return lambda: require_equal("where", len(dataset.where([("site", "==", "a")])), size // 2)


@case("One more day of `concat([days, new], categories=)`, by the days", size=200)
def daily(size: int, folder: Path) -> Work:
    day = daskload.add_fields(daskload.convert(np.eye(2), folder / "day"), {"site": ["a", "b"]})
    sites = {"site": ["b", "a"]}
    days = day
    for _ in range(size - 2):
        days = daskload.concat([days, day], categories=sites)

    def work() -> None:
        grown = pickle.loads(pickle.dumps(daskload.concat([days, day], categories=sites)))
        require_equal("concat", len(grown.where([("site", "==", "a")])), size)

    return work


@case("A stratified split of a saved concatenation, by its members", size=60)
def split_copy(size: int, folder: Path) -> Work:
    labels = np.arange(100) % 5
    days = [
        daskload.convert(np.ones((100, 1)), folder / f"{n}", labels=labels) for n in range(size)
    ]
    copy = daskload.save(daskload.concat(days), folder / "copy")
    return lambda: require_equal("split", len(copy.split([0.8, 0.2], stratify=True)[1]), 20 * size)
