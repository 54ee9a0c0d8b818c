"""The report and the notebook's view, in narrow windows of both themes."""

import numpy as np
import pytest
from cli.test_report import reported
from jupyter_client.manager import run_kernel
from playwright.sync_api import expect
from watched import MARKUP

import daskload
from daskload import steps

LONG = MARKUP + "long" * 30


@pytest.fixture(scope="module")
def days(dataset, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("days"), np.random.default_rng(0)
    for day in (1, 2):
        rows = daskload.transform(dataset, folder / f"{LONG}-{day}", [steps.Tfidf()])
        times = np.datetime64("2026-01-01", "s") + rng.integers(10**7, size=1000)
        fields = {LONG: rng.choice([LONG, "b"], 1000), "age": rng.normal(40, 9, 1000), "at": times}
        daskload.add_fields(rows, fields)
    return daskload.open_dataset(folder / "*")


def test_the_report(days, tab, assert_readable, tmp_path):
    tab.set_content(reported(days.url, tmp_path))
    expect(
        tab.locator("figure", has_text="number of float64").locator("rect").first
    ).to_be_visible()
    assert sorted(tab.locator("th").all_inner_texts()) == [LONG, "b"]
    assert tab.locator("img, script").count() == 0
    assert_readable()


def test_the_notebooks_views(days, tab, assert_readable):
    shown = days, days.select([1]), daskload.stats(days)
    cards = "".join(each._repr_html_() for each in shown)
    tab.set_content(f'<!doctype html><meta name="color-scheme" content="light dark">{cards}')
    expect(tab.get_by_text(LONG, exact=True).first).to_be_visible()
    assert tab.locator("img, script").count() == 0
    assert_readable()
    tab.get_by_text("Fields (3)").first.click()
    expect(tab.get_by_text(LONG, exact=True).first).to_be_hidden()


def test_a_real_kernel_shows_a_bar_and_the_view(dataset):
    code = f"""
import time, daskload
from daskload import steps
steps.fit({dataset.url!r}, [lambda block: time.sleep(0.05) or block, steps.Tfidf()])
daskload.open_dataset({dataset.url!r})"""
    outputs = []
    with run_kernel(kernel_name="python3") as kernel:
        reply = kernel.execute_interactive(code, output_hook=outputs.append, timeout=120)
    assert reply["content"]["status"] == "ok"
    by_kind = {output["msg_type"]: output["content"] for output in outputs}
    assert "application/vnd.jupyter.widget-view+json" in by_kind["display_data"]["data"]
    assert "100%" in str([output for output in outputs if output["msg_type"] == "comm_msg"])
    assert "1,000" in by_kind["execute_result"]["data"]["text/html"]
    assert "stream" not in by_kind
