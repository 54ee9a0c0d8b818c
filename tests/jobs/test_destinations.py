"""No job writes where it would spoil or destroy a user's data."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from formats.test_tenx import write_folder
from helpers import snapshot

import daskload
from daskload.cli.main import main


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def write_table(folder, **keywords):
    frame = pd.DataFrame({"a": np.arange(5.0), "day": [1, 1, 2, 2, 2]})
    if keywords:
        frame.to_parquet(folder, **keywords)
    else:
        folder.mkdir()
        frame.to_parquet(folder / "part-0.parquet")
    return folder


@pytest.fixture
def assert_refused(tmp_path):
    def check(message, *words):
        before, result = snapshot(tmp_path), run(*words)
        assert result.exit_code == 1, result.output
        assert message in result.output
        assert snapshot(tmp_path) == before

    return check


@pytest.mark.parametrize("layout", [{}, {"partition_cols": ["day"]}])
def test_nothing_is_converted_into_a_table(tmp_path, layout, assert_refused):
    tables = [write_table(tmp_path / f"day-{n}", **layout) for n in (1, 2, 3)]
    assert_refused("add a destination after it", "convert", *tables, "--columns", "a")
    assert_refused(
        "lies in the table", "convert", tables[0], tables[0] / "converted", "--columns", "a"
    )
    with pytest.raises(daskload.DatasetError, match="holds another program's table"):
        daskload.convert(tables[0], tables[1], columns="a", overwrite=True)
    with pytest.raises(daskload.DatasetError, match="holds another program's table"):
        daskload.save(daskload.open_parquet(tables[0], columns="a"), tables[1])
    assert len(daskload.convert(tables[0], tables[0] / "_converted", columns="a")) == 5
    assert [len(pd.read_parquet(table)) for table in tables] == [5, 5, 5]


def test_nor_into_the_last_of_some_samples(tmp_path, assert_refused):
    samples = [tmp_path / name for name in ("lung", "skin")]
    for sample in samples:
        write_folder(sample, 10, is_new=True)
    assert_refused("add a destination after it", "convert", *samples)
    assert run("convert", *samples, tmp_path / "both").exit_code == 0


def test_nothing_is_written_inside_a_dataset(tmp_path):
    one, other = (daskload.convert(np.eye(5), tmp_path / name) for name in ("one", "other"))
    before, inside = snapshot(tmp_path), tmp_path / "one/more/out"
    for dataset in (one, other):
        for write in (
            lambda dataset: daskload.export(dataset, inside, "mtx"),
            lambda dataset: daskload.save(dataset, inside),
            lambda dataset: daskload.convert(dataset.to_scipy()[0], inside),
        ):
            with pytest.raises(daskload.DatasetError, match=r"lies in the table .*one,"):
                write(dataset)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("names", [("day-1", "day-2"), ("day-9", "day-10", "day-11"), "abc"])
def test_overwrite_does_not_destroy_the_last_source(tmp_path, names, assert_refused):
    days = [daskload.convert(np.eye(2), tmp_path / name).url for name in names]
    assert_refused("would destroy", "save", *days, "--overwrite")
    for sources in (days[:1], days, days[1:]):
        assert run("save", *sources, tmp_path / "all", "--overwrite").exit_code == 0
    assert len(daskload.open_dataset(tmp_path / "all")) == 2 * len(days) - 2


def test_nor_does_that_of_a_transform(tmp_path, assert_refused):
    days = [daskload.convert(np.eye(2), tmp_path / f"day-{n}").url for n in (1, 2)]
    assert_refused("would destroy", "transform", *days, "--step", "log1p", "--overwrite")
    for _ in range(2):
        result = run("transform", days[1], tmp_path / "day-3", "--step", "log1p", "--overwrite")
        assert result.exit_code == 0
