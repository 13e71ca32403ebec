"""The viewer, in the system's Chromium."""

import shutil
from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.engine.bindings.protocol import Timing
from lapilli.trace.format.records import Log
from tests.trace import programs

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def view(browser, tmp_path):
    """Opens a trace's page, which must load nothing else and report no error."""
    context, file, noise = browser.new_context(offline=True), tmp_path / "trace.html", []
    page = context.new_page()
    page.set_default_timeout(120_000)
    page.on("pageerror", noise.append)
    page.on("console", noise.append)
    page.on("request", lambda request: request.url == file.as_uri() or noise.append(request))

    def opened(trace, color_scheme="light"):
        trace.view(file)
        page.emulate_media(color_scheme=color_scheme)
        page.goto(file.as_uri())
        return page

    yield opened
    context.close()
    assert noise == []


def title(page):
    return page.inner_text("#details h2")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return title(page)


def painted(page, selector):
    """How many of a canvas's pixels are plainly red, and how many plainly blue."""
    return page.eval_on_selector(
        selector,
        """(canvas) => {
            const { width, height } = canvas;
            const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
            const counts = [0, 0];
            for (let at = 0; at < data.length; at += 4) {
                counts[0] += data[at] > 150 && data[at + 1] < 60 && data[at + 2] < 60;
                counts[1] += data[at + 2] > 150 && data[at] < 60;
            }
            return counts;
        }""",
    )


def test_it_opens_on_the_first_failure_with_all_that_is_known(view, faulty):
    page = view(faulty)
    details = page.inner_text("#details")
    assert title(page) == "1 layer_norm"
    for words in (str(faulty.check().worst[1]), "block/norm", "programs.py", "GB/s", "workgroups"):
        assert words in details
    assert page.inner_text("#tally").split() == ["3", "passed", "1", "failed"]
    assert painted(page, "#strip")[0]
    assert painted(page, "figure:first-child canvas")[1]
    assert painted(page, "figure:last-child canvas")[0]

    page.click("#details button:text('0 linear')")
    assert "GFLOP/s" in page.inner_text("#details")
    assert not painted(page, "figure:last-child canvas")[0]
    page.click("#details button:text('1 layer_norm')")
    assert title(page) == "1 layer_norm"
    strip = page.locator("#strip").bounding_box()
    page.mouse.click(strip["x"] + 1, strip["y"] + strip["height"] - 10)
    assert title(page) == "0 linear"


def test_it_works_by_keyboard(view, faulty):
    page = view(faulty)
    assert press(page, "ArrowDown") == "2 multiply"
    assert press(page, "End") == "3 add"
    press(page, "Home", "ArrowLeft")
    assert page.locator(".row").count() == 1
    assert press(page, "f") == "1 layer_norm"
    assert press(page, "/", *"mix", "Enter") == "0 linear"
    assert page.inner_text("#matches") == "1 of 4 ops"
    assert press(page, "f") == "1 layer_norm"
    assert page.inner_text("#matches") == "4 ops"
    whole = page.evaluate("timeline.width")
    press(page, "+")
    assert page.evaluate("timeline.width") == whole / 2


def test_it_follows_dark_mode(view, healthy):
    page, background = view(healthy, "dark"), "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(20, 23, 28)"
    press(page, "t")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_other_peoples_text_stays_text(view, healthy):
    text = "<!--<script></script><img src=x onerror=alert(1)>$data &amp;"
    op = healthy.ops[0]
    lowering = replace(op.lowering, contract=op.contract._replace(name=text, bound=text))
    op = replace(op, scope=text, source=text, lowering=lowering)
    page = view(lp.Trace(Log([replace(op.machine, device=text)], [op], notes=[text])))
    assert page.inner_text("#details").count(text) >= 4
    assert (title(page), page.inner_text("#remarks")) == (f"0 {text}", text)
    assert page.locator("img").count() == 0


def test_fifty_thousand_ops_make_only_a_screenful_of_elements(view, one_engine):
    op = programs.recorded(one_engine, "none").ops[-1]
    ops = [
        replace(op, index=n, scope=f"step.{n // 100}", timings=(Timing(10 * n, 10 * n + 9),))
        for n in range(50_000)
    ]
    page = view(lp.Trace(Log([op.machine], ops)))
    assert press(page, "End") == "49999 add"
    assert page.locator("body *").count() < 500
    page.fill("#search", "step.321")
    assert (page.inner_text("#matches"), title(page)) == ("100 of 50,000 ops", "32100 add")


def test_an_empty_trace_and_one_that_died_in_its_first_op_open(view, healthy):
    assert "no ops" in view(lp.Trace(Log())).inner_text("#details")
    page = view(lp.Trace(Log(healthy.machines, in_flight=healthy.ops[:1])))
    assert "In flight" in page.inner_text(".verdict")
