"""What the report, `info` and a notebook say of a dataset."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from watched import MARKUP

import daskload
from daskload import steps
from daskload.cli.main import main
from daskload.storage.stored_segment import StoredSegment


def text_of(page):
    return html.unescape(re.sub(r"<style>.*</style>|<[^>]+>", " ", page, flags=re.DOTALL))


def reported(url, folder):
    result = CliRunner().invoke(main, ["report", str(url), str(folder / "report.html")])
    assert result.exit_code == 0, result.output
    return (folder / "report.html").read_text()


def test_rare_labels_fields_and_members(tmp_path):
    labels, rows = np.arange(400)[:, None] < [400, 200, 30, 4], np.arange(400)
    for day in (1, 2):
        names = ["all", "half", "few", MARKUP]
        dest = tmp_path / f"day-{day}"
        daskload.convert(np.ones((400, 2)), dest, labels=labels, label_names=names)
        sites = np.array([MARKUP, MARKUP, "b", None])[rows % 4]
        daskload.add_fields(dest, {"age": np.where(rows < 40, np.nan, rows), MARKUP: sites})
    page = reported(tmp_path / "day-*", tmp_path)
    for pattern in [
        rf"Rarest: {re.escape(MARKUP)} \(8\), few \(60\)",
        r"rows a label +median 230 \(8 to 800\)",
        r"labels a row +mean 1\.5[89]",
        r"imbalanced, with 8 to 800 rows.*pos_weight",
        r"From 40 to 399\. +Null: 10\.0% \(80 rows\)",
        rf"{re.escape(MARKUP)} +400 +b +200 .* Null: 25\.0%",
        r"day-1: 400 rows.*day-2: 400 rows",
    ]:
        assert re.search(pattern, text_of(page), re.DOTALL), pattern
    assert "<img" not in page
    heights = re.findall(r'height="([\d.]+)"', page.partition("<h3>age")[2])
    assert len(heights) == 36
    assert len(set(heights)) == 1
    assert "imbalanced" in CliRunner().invoke(main, ["info", str(dest), "--stats"]).output


@pytest.mark.parametrize(
    "values",
    [
        [0.0, 0.0, 0.0],
        [np.nan, np.inf, -np.inf],
        [-1.7e308, 0, 1.7e308],
        [5e-324, 0, 1e-320],
        [0.1, 0.1 + 1e-16, 0.1],
        [-3, 1, 93],
        [2**63 - 1, 2**63 - 2, 2**63 - 1],
        [-(2**63), 0, 2**63 - 1],
        [True, False, True],
        np.float16([1, 2, 60_000]),
        np.array(["2026-01-01", "2026-03-01", "NaT"], "M8[ns]")[[0, 1, 1]],
        np.array(["2026-01-01"] * 3, "M8[D]"),
        np.array([1, 5, 900], "m8[s]"),
        np.full((3, 2), np.nan),
        np.eye(3, dtype=int),
    ],
    ids=lambda values: repr(values)[:30],
)
def test_any_numbers_and_data_of_zeros_are_plotted_or_said_to_be_nothing(tmp_path, values):
    dataset = daskload.add_fields(daskload.convert(np.zeros((3, 2)), tmp_path / "d"), {"x": values})
    page = reported(dataset.url, tmp_path)
    assert re.search(r"labels +none.*Nothing to plot.*[Nn]ull: ", text_of(page), re.DOTALL)
    assert not re.search(r"\b(nan|inf)\b|<svg[^>]*></svg>", page)
    for plot in re.findall("<svg.*?</svg>", page):
        ticks = re.findall(r'<text x="(-?\d+)" y="220">(.*?)<', plot)
        assert ticks
        assert all(0 <= int(x) <= 380 for x, _ in ticks)


def test_ticks_are_round(dataset, tmp_path):
    plot = reported(dataset.url, tmp_path).partition("Row lengths")[2]
    assert re.findall(r'y="220">(.*?)<', plot) == ["0", "5", "10"]
    assert re.findall(r'x="-22"[^>]*>(.*?)<', plot) == ["0", "50", "100", "150"]


@pytest.mark.parametrize("out", ["/dev/full", "/proc/report.html", "x" * 300, "x" * 300 + "/r"])
def test_an_output_that_cannot_be_made_is_one_error(dataset, out):
    result = CliRunner().invoke(main, ["report", dataset.url, out])
    assert isinstance(result.exception, SystemExit)
    assert "Error: " in result.output


def test_a_notebook_shows_a_dataset_without_reading_rows(dataset, tmp_path, monkeypatch):
    rows = daskload.transform(dataset, tmp_path / MARKUP, [steps.Tfidf(), steps.RowSums(MARKUP)])
    stats, view, both = daskload.stats(rows), rows.select([1, 2]), daskload.concat([rows, rows])
    for method in ("read", "pick", "row_bytes"):
        monkeypatch.delattr(StoredSegment, method)
    for shown, pattern in [
        (rows, r"1,000 .* 60, float32 .* 12 .* stored .* number of float32 .* Tfidf"),
        (view, r"a view.* 2 of 1,000"),
        (both, r"2,000 .* Members \(2\)"),
        (stats, r"1,000 .* labels a row .* Rows without features"),
    ]:
        assert re.search(pattern, text_of(page := shown._repr_html_()))
        assert not re.search("<img|<script|<style", page)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_evenly_spread_decimals_have_even_bars(tmp_path, dtype):
    dataset = daskload.convert(np.ones((31, 1)), tmp_path / "d")
    daskload.add_fields(dataset, {"x": (np.arange(3, 34) / 10).astype(dtype)})
    plot = reported(dataset.url, tmp_path).partition("<h3>x")[2]
    assert re.findall(r'height="([\d.]+)"', plot) == ["200.0"] * 31


def test_a_vector_with_one_null_counts(tmp_path):
    dataset = daskload.convert(np.ones((2, 1)), tmp_path / "d")
    daskload.add_fields(dataset, {"x": np.array([[1, np.nan], [1, 2]])})
    assert "null: 50.0%" in reported(dataset.url, tmp_path)


@pytest.mark.parametrize(
    ("n_categories", "note"),
    [(12, None), (13, "1 more (1 row)"), (40, "28 more (406 rows)")],
)
def test_every_category_is_listed_or_counted(tmp_path, n_categories, note):
    sizes = np.arange(1, n_categories + 1)
    sites = np.repeat([f"site{size}" for size in sizes], sizes)
    dataset = daskload.convert(np.ones((len(sites), 1)), tmp_path / "d")
    daskload.add_fields(dataset, {"site": sites})
    text = text_of(reported(dataset.url, tmp_path))
    assert re.findall(r"site(\d+)", text) == [str(size) for size in sizes[::-1][:12]]
    assert re.findall(r"Not listed: (.*?)\.", text) == ([note] if note else [])


def test_categories_without_rows_are_counted(tmp_path):
    dataset = daskload.convert(np.ones((2, 1)), tmp_path / "d")
    sizes = pd.Categorical(["S", "L"], ["S", "M", "L", "XL"])
    daskload.add_fields(dataset, pd.DataFrame({"size": sizes}))
    assert "Categories without rows: 2." in reported(dataset.url, tmp_path)


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ([2019, 2024], "From 2019 to 2024."),
        ([2019.0, 2024.5], "From 2019 to 2024.5."),
        ([20260301, 20260328], "From 20260301 to 20260328."),
        (pd.to_datetime(["2026-01-01 09:00"] * 2).tz_localize("Asia/Tokyo"), "01T00:00:00 UTC."),
    ],
)
def test_values_are_written_as_users_write_them(tmp_path, values, note):
    dataset = daskload.convert(np.ones((2, 1)), tmp_path / "d")
    daskload.add_fields(dataset, pd.DataFrame({"when": values}))
    text = text_of(reported(dataset.url, tmp_path).partition("<h3>when")[2])
    assert note in text
    assert not re.search(r"\d,\d|\d{8}\.\d", text)
