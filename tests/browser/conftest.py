"""A real browser, which may ask no other host for anything."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

_FLAGS = "gpu quic background-networking component-update sync"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.exit("These tests need chromium on PATH.", 2)
    with sync_playwright() as playwright:
        flags = [f"--disable-{flag}" for flag in _FLAGS.split()]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def tab(browser):
    """A script's error, a dialog or a request to another host fails the test."""
    tab, faults = browser.new_page(), []

    def note_strangers(request):
        if urlsplit(request.url).hostname not in (None, "127.0.0.1"):
            faults.append(request.url)

    tab.on("pageerror", lambda error: faults.append(error))
    tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    tab.on("request", note_strangers)
    yield tab
    tab.close()
    assert not faults


@pytest.fixture(params=["light", "dark"])
def assert_readable(request, tab):
    """The window is narrow, and nothing may reach past it or be faint."""
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.emulate_media(color_scheme=request.param)

    def check():
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360
        assert not tab.evaluate(_OVERFLOWING)
        assert tab.evaluate(_LEAST_CONTRAST) >= 4.5

    return check


_OVERFLOWING = """[...document.querySelectorAll("td, th, p, h1, h2, dd")]
  .filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.textContent)"""

# As WCAG defines it.
_LEAST_CONTRAST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const luminance = (rgb) => rgb.slice(0, 3).map((c) => c / 255)
    .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  document.documentElement.style.background = "Canvas";
  const behind = (e) => {
    const colour = channels(getComputedStyle(e).backgroundColor);
    return colour[3] === 0 ? behind(e.parentElement) : colour;
  };
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  return Math.min(...[...document.body.querySelectorAll("*")]
    .filter((e) => hasText(e) && e.checkVisibility()).map((e) => {
      const style = getComputedStyle(e), back = behind(e);
      const front = channels(e instanceof SVGElement ? style.fill : style.color)
        .map((c, n) => c * style.opacity + back[n] * (1 - style.opacity));
      const [a, b] = [luminance(front), luminance(back)];
      return Math.max(a / b, b / a);
    }));
}"""
