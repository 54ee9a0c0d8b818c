"""The manual, opened from its folder. Any request to a host fails a test."""

import pytest
from helpers import ROOT
from playwright.sync_api import expect

SITE = ROOT / "build/docs"


@pytest.mark.parametrize("width", [360, 1280])
def test_every_page_fits_and_has_its_pictures(tab, width):
    tab.set_viewport_size({"width": width, "height": 800})
    pages = sorted(SITE.rglob("*.html"))
    assert len(pages) > 30
    for page in pages:
        tab.goto(page.as_uri())
        assert tab.evaluate("[...document.images].every((image) => image.naturalWidth)"), page
        assert tab.evaluate("document.documentElement.scrollWidth") <= width, page


@pytest.mark.parametrize(("words", "title"), [("LazyAdam", "LazyAdam"), ("donor", "Single cells")])
def test_search(tab, words, title):
    tab.goto((SITE / "index.html").as_uri())
    tab.fill("input[name=q]", words)
    tab.keyboard.press("Enter")
    tab.locator("#search-results a", has_text=title).first.click()
    expect(tab.locator("article")).to_contain_text(words)
