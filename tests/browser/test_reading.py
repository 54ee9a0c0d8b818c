"""The job page keeps what a reader has selected and scrolled to, while jobs come and go."""

import re
from contextlib import ExitStack

import pytest
from distributed import Client
from playwright.sync_api import expect
from watched import OwnScheduler, job_named, page_of, run_empty, slow_job, tell_of_job

from daskload.jobs.runner.runner import Task, running

# Where the first match of a pattern begins and ends in the window, within an element's text.
_ENDS = """(element, pattern) => {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT), letters = [];
  while (walker.nextNode()) {
    for (let n = 0; n < walker.currentNode.length; n++) letters.push([walker.currentNode, n]);
  }
  const boxOf = ([node, n]) => {
    const range = new Range();
    range.setStart(node, n);
    range.setEnd(node, n + 1);
    return range.getBoundingClientRect();
  };
  const match = element.textContent.match(pattern);
  const first = boxOf(letters[match.index]);
  const last = boxOf(letters[match.index + match[0].length - 1]);
  return [[first.left + 1, first.top + 8], [last.right - 1, last.top + 8]];
}"""


@pytest.fixture
def card(tab, client):
    """Opens the page, and finds the newest job with this title."""
    tab.set_viewport_size({"width": 900, "height": 600})
    tab.goto(page_of(client))
    return lambda title: card_of(tab, title)


@pytest.fixture(params=["anchoring", "no anchoring"])
def any_browser(request, tab, card):
    """Not every browser keeps the scroll position by itself when the page grows above it."""
    if request.param == "no anchoring":
        tab.add_style_tag(content="* { overflow-anchor: none }")


def card_of(tab, title):
    return tab.locator("section", has=tab.get_by_text(title, exact=True)).first


def ends_of(element, pattern=".+"):
    return element.evaluate(_ENDS, pattern)


def drag(tab, start, end):
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(*end, steps=5)
    tab.mouse.up()


def selected(tab):
    return tab.evaluate("getSelection().toString()")


def top_of(element):
    return element.bounding_box()["y"]


def scroll_to(element):
    element.evaluate("(e) => e.scrollIntoView({ block: 'center' })")


def wait_for_change(element):
    expect(element).not_to_have_text(element.text_content())


def add_jobs(client, card, name, count):
    for number in range(count):
        run_empty(client, f"{name} {number}")
    expect(card(f"{name} {count - 1}").locator(".state")).to_have_text("finished")


@pytest.mark.parametrize(
    ("part", "pattern"), [(".facts", r"\w+ \d+, \d{4}, [\d:]+"), (".title", "watched")]
)
def test_a_selection_on_a_job_stays_while_it_runs_and_ends(
    client, card, any_browser, tab, tmp_path, part, pattern
):
    add_jobs(client, card, tmp_path.name, 8)
    title = f"watched {tmp_path.name}"
    element = card(title).locator(part)
    with slow_job(client, title, tmp_path):
        expect(card(title).locator("td").first).to_be_visible()
        drag(tab, *ends_of(element, pattern))
        text, top = selected(tab), top_of(element)
        assert re.fullmatch(pattern, text)
        wait_for_change(card(title).locator(".facts"))
        assert selected(tab) == text
        add_jobs(client, card, f"after {tmp_path.name}", 5)
    expect(card(title).locator(".state")).to_have_text("finished")
    assert selected(tab) == text
    assert top_of(element) == pytest.approx(top, abs=2)


@pytest.mark.parametrize("is_backwards", [False, True])
def test_a_selection_that_ends_in_a_changing_figure_follows_it(
    client, card, tab, tmp_path, is_backwards
):
    facts = card(tmp_path.name).locator(".facts")
    with running(client, tmp_path.name, progress=False):
        start, (x, y) = ends_of(facts)
        ends = [start, (x + 100, y)]
        drag(tab, *(reversed(ends) if is_backwards else ends))
        wait_for_change(facts)
    expect(facts).to_contain_text("ended")
    assert selected(tab).strip() == facts.inner_text()


@pytest.mark.parametrize(("first", "last"), [(3, 2), (1, 0), (1, 2)])
def test_a_drag_selects_the_cards_that_it_crosses(client, card, tab, tmp_path, first, last):
    titles = [f"{tmp_path.name}, job {number}" for number in range(4)]
    with ExitStack() as stack:
        for number, title in enumerate(titles):
            if number % 2:
                run_empty(client, title)
            else:
                stack.enter_context(running(client, title, progress=False))
            expect(card(title)).to_be_visible()
        headings = [card(title).locator(".title") for title in titles]
        tops = [top_of(heading) for heading in headings]
        upper, lower = sorted([first, last], key=tops.__getitem__)
        ends = [ends_of(headings[upper])[0], ends_of(headings[lower])[1]]
        drag(tab, *(ends if upper == first else reversed(ends)))
        crossed = [
            t for t, top in zip(titles, tops, strict=True) if tops[upper] <= top <= tops[lower]
        ]
        assert [title for title in titles if title in selected(tab)] == crossed


def test_nothing_moves_under_a_pressed_button(client, card, tab):
    add_jobs(client, card, "pressed", 1)
    start, end = ends_of(card("pressed 0").locator(".title"))
    tab.mouse.move(*start)
    tab.mouse.down()
    tab.mouse.move(start[0] + 20, start[1])
    run_empty(client, "meanwhile")
    for _ in range(3):
        tab.wait_for_event("requestfinished")
    tab.mouse.move(*end)
    tab.mouse.up()
    expect(card("meanwhile")).to_be_visible()
    assert selected(tab) == "pressed 0"


def test_a_drag_to_the_windows_top_takes_no_cards_from_beyond_it(client, card, tab):
    with running(client, "on top", progress=False):
        add_jobs(client, card, "passed", 12)
        scroll_to(card("passed 3"))
        drag(tab, ends_of(card("passed 3").locator(".title"))[1], (300, 30))
        assert "passed 4" in selected(tab)
        assert "passed 11" not in selected(tab)


@pytest.mark.parametrize("read", ["long", "later 5"])
def test_no_card_moves_when_a_job_grows_or_ends(client, card, any_browser, tab, tmp_path, read):
    name = tmp_path.name
    add_jobs(client, card, f"{name} earlier", 6)
    with running(client, f"{name} long", progress=False) as runner:
        expect(card(f"{name} long")).to_be_visible()
        add_jobs(client, card, f"{name} later", 12)
        scroll_to(card(f"{name} {read}"))
        top = top_of(card(f"{name} {read}"))
        with running(client, f"{name} newest", progress=False) as newest:
            for each in (runner, newest, newest):
                each.run("work", [Task(int, 1)])
    expect(card(f"{name} long").locator(".state")).to_have_text("finished")
    expect(card(f"{name} newest").locator(".state")).to_have_text("finished")
    assert top_of(card(f"{name} {read}")) == pytest.approx(top, abs=2)


def test_at_the_top_a_new_job_comes_into_view(client, card):
    add_jobs(client, card, "old", 10)
    add_jobs(client, card, "new", 10)
    expect(card("new 9")).to_be_in_viewport(ratio=1)


def test_the_button_goes_to_each_running_job(client, card, tab):
    with ExitStack() as stack:
        for title in ("buried", "less buried"):
            stack.enter_context(running(client, title, progress=False))
            expect(card(title)).to_be_visible()
            add_jobs(client, card, f"over {title}", 10)
        for title in ("less buried", "buried", "less buried"):
            expect(card(title)).not_to_be_in_viewport()
            tab.get_by_role("button", name="2 running").click()
            expect(card(title)).to_be_in_viewport(ratio=1)
    expect(tab.get_by_role("button")).to_be_hidden()


def test_a_selected_card_outlasts_the_schedulers_record(client, card, tab):
    add_jobs(client, card, "kept", 2)
    title = card("kept 0").locator(".title")
    drag(tab, *ends_of(title))
    tab.mouse.wheel(0, 3000)
    for batch in range(5):
        add_jobs(client, card, f"flood {batch}", 50)
    assert selected(tab) == "kept 0"
    assert tab.locator("section").count() == 200


def test_a_selected_stage_stays_as_earlier_ones_leave(client, card, tab):
    with running(client, "many stages", progress=False) as runner:
        for number in range(40):
            runner.run(f"stage{number}", [Task(int, 1)])
        expect(card("many stages")).to_contain_text("stage39")
        drag(tab, *ends_of(card("many stages").get_by_text("stage5", exact=True)))
        for number in range(40, 43):
            runner.run(f"stage{number}", [Task(int, 1)])
    expect(card("many stages")).to_contain_text("3 earlier stages not shown")
    names = card("many stages").locator("td:first-child")
    expect(names).to_have_text([f"stage{number}" for number in range(3, 43)])
    assert selected(tab) == "stage5"


@pytest.mark.parametrize("state", ["finished", "unknown"])
def test_a_restarted_scheduler_is_announced_and_earlier_jobs_stay(tab, state):
    with OwnScheduler() as own:
        with Client(own.address, set_as_default=False) as client:
            tell_of_job(client, "before", state="running" if state == "unknown" else state)
            job_named(own.page, "before")
            tab.goto(own.page)
            drag(tab, *ends_of(card_of(tab, "before").locator(".title")))
        own.restart()
        run_empty(own.address, "after")
        expect(tab.locator(".title")).to_have_text(["after", "before"])
        expect(tab.locator(".state")).to_have_text(["finished", state])
        expect(tab.locator("#notice")).to_contain_text("The scheduler was restarted")
        assert tab.locator("#notice.trouble").count() == (state == "unknown")
        expect(card_of(tab, "before")).to_contain_text("before the restart")
        assert selected(tab) == "before"
