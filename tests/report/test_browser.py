"""The page in headless Chromium."""

import os
import re
import shutil
import time
from dataclasses import replace

import pytest

from faultlab.history.origins import Origins
from faultlab.protocol.events import Site
from faultlab.report.html.page import write_files
from tests.report import runs

pytestmark = pytest.mark.slow

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
COUNT_PIXELS = """(name) => {
  const canvas = document.querySelector("canvas");
  const hex = getComputedStyle(canvas).getPropertyValue(name).trim();
  const wanted = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  let found = 0;
  for (let at = 0; at < data.length; at += 4) found += wanted.every((value, n) => data[at + n] === value);
  return found;
}"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's page. The test fails on a script error, a console message or a further request."""
    page = browser.new_page(viewport={"width": 1200, "height": 800})
    complaints, requests = [], []
    page.on("pageerror", complaints.append)
    page.on("console", complaints.append)
    page.on("request", lambda request: requests.append(request.url))

    def opened(run):
        page.goto(write_files(*run, tmp_path).as_uri())
        return page

    yield opened
    page.close()
    assert complaints == []
    assert requests == [(tmp_path / "report.html").as_uri()]


def view(page):
    """The first and last second shown."""
    text = page.inner_text(".range").replace("\N{MINUS SIGN}", "-")
    return [float(number) for number in re.findall(r"[-+][\d.]+", text)]


def length(page):
    start, end = view(page)
    return end - start


def point(page, x, y):
    """A place on the canvas. `x` is a share of its width, and `y` counts from the bottom if negative."""
    box = page.locator("canvas").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y % box["height"]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def test_buttons_and_keys_zoom_and_pan(show):
    page = show(runs.kill())
    whole = view(page)
    page.get_by_label("Zoom in").click()
    assert length(page) == pytest.approx((whole[1] - whole[0]) / 2, rel=0.05)
    start = view(page)[0]
    page.press("canvas", "ArrowRight")
    assert view(page)[0] > start
    page.press("canvas", "0")
    page.press("canvas", "-")
    assert view(page) == whole


def test_the_pointer_zooms_and_pans(show):
    page = show(runs.kill())
    whole = length(page)
    drag(page, point(page, 0.5, 10), point(page, 0.6, 10))
    assert length(page) == pytest.approx(whole / 10, rel=0.2)
    start = view(page)[0]
    drag(page, point(page, 0.5, 60), point(page, 0.8, 60))
    assert view(page)[0] < start
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert length(page) < whole / 13


def test_a_span_tells_what_it_is(show):
    page = show(runs.kill())
    page.mouse.click(*point(page, 0.4, -12))
    page.mouse.move(*point(page, 0.41, -12))
    for told in (page.inner_text(".selection"), page.inner_text(".tooltip")):
        assert told.startswith("rank 3: all_reduce #3 raised")
        assert "train.py:31" in told
        assert "Timed out waiting 2000ms" in told


def test_a_finding_leads_to_its_wait_among_100_000_events(show):
    run = runs.kill(ranks=64, steps=400)
    assert 4 * len(run[1].launches[0].waits) > 100_000  # a form, a call, a wait and a return each
    page = show(run)
    assert page.evaluate(COUNT_PIXELS, "--completed") > 10_000
    assert view(page)[0] < -4
    page.get_by_role("button", name="long-wait").click()
    start, end = view(page)
    assert -1 < start < 0 < 2.004 < end
    assert page.inner_text(".selection").startswith("rank 63: all_reduce #401 raised")
    assert page.evaluate("document.querySelector('.viewport').scrollTop") > 1000


def test_an_event_leads_to_its_moment(show):
    page = show(runs.kill())
    page.click(".events .fault")
    start, end = view(page)
    assert -0.01 < start < 0 < end < 0.01


def test_a_hang_is_drawn_in_both_colour_schemes_with_its_stacks(show):
    page = show(runs.hang())
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.press("canvas", "0")
        assert page.evaluate(COUNT_PIXELS, "--pending") > 50_000
    assert re.search(r"ranks 0, 2-7\s+train.py:31 in main", page.inner_text(".stacks"))


def test_each_launch_has_its_own_axis(show):
    page = show(runs.eventful())
    assert page.evaluate(COUNT_PIXELS, "--link") > 500
    before = page.locator(".range").all_inner_texts()
    page.get_by_label("Zoom in").nth(1).click()
    after = page.locator(".range").all_inner_texts()
    assert after[0] == before[0]
    assert after[1] != before[1]


def test_hostile_text_does_nothing(show):
    page = show(runs.hostile())
    page.locator(".finding button").first.click()
    assert page.evaluate("window.pwned") is None
    assert runs.MARKUP in page.inner_text("h1")
    assert runs.MARKUP in page.title()


def test_the_policy_lets_nothing_else_load_or_run(browser, tmp_path):
    (tmp_path / "other.js").write_text("window.pwned = 1")
    path = write_files(*runs.kill(), tmp_path)
    added = "<script src=other.js></script><script>window.pwned = 2</script></main>"
    path.write_text(path.read_text(encoding="utf-8").replace("</main>", added), encoding="utf-8")
    page = browser.new_page()
    page.goto(path.as_uri())
    assert page.evaluate("window.pwned") is None
    assert page.inner_text(".range")
    page.close()


@pytest.mark.parametrize("width", [1200, 360])
def test_a_finding_shows_its_source_lines_as_text(show, tmp_path, width):
    call = f"save(  # {runs.MARKUP} {'long ' * 12}".rstrip()
    (tmp_path / "train.py").write_text(f"{call}\n    state)\n")
    Origins.of(str(tmp_path), time.time_ns(), {"/project": str(tmp_path)}).store(tmp_path)
    plan, history, judgement = runs.kill()
    finding = replace(judgement.findings[0], site=Site("/project/train.py", 1))
    page = show((plan, history, replace(judgement, findings=(finding,))))
    page.set_viewport_size({"width": width, "height": 800})
    assert page.inner_text(".finding .headline") == f"error[long-wait] {finding.title}"
    assert page.inner_text(".to-change figcaption").endswith("train.py:1 this is the line to change")
    assert page.locator(".quote .line").all_text_contents() == [f"{call}\n", "    state)\n"]
    assert page.get_attribute(".quote .marked", "data-number") == "1"
    assert page.evaluate("(box => box.scrollWidth <= box.clientWidth)(document.querySelector('.quote pre'))")
