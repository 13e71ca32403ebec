"""The viewer, in the system's Chromium."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lapilli as lp
from lapilli import ops
from lapilli.cli.main import main
from lapilli.engine.bindings.protocol import Timing
from lapilli.trace.format.records import Log
from tests.trace import programs
from tests.trace.test_drift import network
from tests.trace.test_nonfinite import masked_overflow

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
    page.on(
        "request",
        lambda request: request.url.partition("#")[0] == file.as_uri() or noise.append(request),
    )

    def opened(trace, color_scheme="light", **options):
        trace.view(file, **options)
        page.emulate_media(color_scheme=color_scheme)
        page.goto("about:blank")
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


def column(page, table, place):
    return page.locator(
        f"table:has(caption:has-text('{table}')) td:nth-child({place})"
    ).all_inner_texts()


def test_it_opens_on_the_first_failure_with_all_that_is_known(view, one_engine, faulty):
    faulty = programs.faulty(one_engine)  # a second run, whose kernels are compiled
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
    press(page, "/", *"mix")
    page.click(".row")
    press(page, "Escape")
    assert (page.input_value("#search"), page.inner_text("#matches")) == ("", "4 ops")
    for button in ("#show-time", "#zoom-all"):
        page.click(".row:has-text('multiply')")
        page.click(button)
        assert press(page, "ArrowDown") == "3 add"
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
    page.fill("#search", "<img")
    assert page.inner_text(".why mark") == "<img"
    page.fill("#search", "<img>")
    assert "<img>" in page.inner_text("#no-match")
    assert page.locator("img").count() == 0
    named = lp.Trace(Log(healthy.machines, [replace(op, scope=text) for op in healthy.ops]))
    page = view(named, drift=named)
    assert (page.inner_text(".layer button"), page.locator("img").count()) == (text, 0)


def test_fifty_thousand_ops_make_only_a_screenful_of_elements(view, one_engine):
    op = programs.recorded(one_engine, "none").ops[-1]
    many = [
        replace(op, index=n, scope=f"step.{n // 100}", timings=(Timing(10 * n, 10 * n + 9),))
        for n in range(50_000)
    ]
    page = view(lp.Trace(Log([op.machine], many)))
    assert press(page, "End") == "49999 add"
    assert page.locator("body *").count() < 500
    page.fill("#search", "step.321")
    assert (page.inner_text("#matches"), title(page)) == ("100 of 50,000 ops", "32100 add")


def test_an_empty_trace_and_one_that_died_in_its_first_op_open(view, healthy):
    assert "no ops" in view(lp.Trace(Log())).inner_text("#details")
    page = view(lp.Trace(Log(healthy.machines, in_flight=healthy.ops[:1])))
    assert "In flight" in page.inner_text(".verdict")


def test_it_opens_on_the_overflow_where_no_contract_is_broken(view, one_engine):
    with one_engine.record() as trace:
        masked_overflow(one_engine)
    page = view(trace)
    assert (title(page), "65504" in page.inner_text("#details")) == ("3 linear", True)
    assert press(page, "f") == "2 multiply"


def test_time_is_summed_as_show_sums_it_with_first_uses_apart(view, healthy):
    timings = [
        Timing(0, 900_000, first_use=True),
        Timing(0, 3000),
        Timing(0, 1000),
        Timing(0, 4000),
    ]
    timed = [
        replace(op, timings=(t,) * len(op.timings))
        for op, t in zip(healthy.ops, timings, strict=True)
    ]
    page = view(lp.Trace(Log(healthy.machines, timed)))
    summary = lp.Trace(Log(healthy.machines, timed)).show().split("\n\n")[-1]
    assert "first use" in page.inner_text("#details")
    assert page.is_visible("#first-use")
    white = "byId('strip').getContext('2d').getImageData(2, byId('strip').height - 6, 1, 1).data"
    assert page.evaluate(f"[...{white}]") == [255] * 4
    page.click("#show-time")
    assert column(page, "By contract", 1) == ["add", "layer_norm", "multiply", "linear"]
    shown = {line.split()[0]: re.findall(r"\S+%", line) for line in summary.splitlines()[1:5]}
    shares = zip(column(page, "By contract", 1), column(page, "By contract", 4), strict=True)
    assert shown == {name: share.split() for name, share in shares}
    assert (shown["add"], shown["linear"]) == (["50.0%"], [])
    assert column(page, "By contract", 5)[-1] == "900.0 µs"
    assert summary.splitlines()[4].endswith("0.900 ms")
    assert column(page, "By scope", 3) == ["8.0 µs", "3.0 µs", ""]
    page.click("table:has(caption:has-text('slowest')) th button:text('time')")
    assert column(page, "slowest", 1) == ["2 multiply", "1 layer_norm", "3 add"]
    page.click(".row:has-text('norm') >> nth=0")
    assert (title(page), column(page, "By contract", 4)) == ("block/norm", ["100.0%"])


def test_a_first_use_is_recorded_and_kept(binding, reloaded):
    with lp.Engine(binding=binding) as engine:
        x = engine.matrix([1.0])
        with engine.record("none") as trace:
            for _ in range(3):
                ops.exp(x)
    first, *_, last = reloaded(trace).ops
    assert (first.first_use, last.first_use) == (True, False)


def test_producers_go_by_the_bytes_touched(view, one_engine):
    buffer, row = one_engine.zeros((4, 4)), one_engine.ones((2, 4))
    with one_engine.record("none") as trace:
        buffer[0:2].assign(row), buffer[2:4].assign(row)
        buffer[:, 1].assign(row[0]), buffer[:, 2].assign(row[0])
        -buffer[0:2, 0], -buffer[:, 1], -buffer[1:3, 1:3], -buffer[3]
    found = view(trace).evaluate("ops.slice(4).map((op) => op.from)")
    assert found == [[0], [2], [2, 3], [1, 2, 3]]


def test_each_op_has_an_address_and_back_works(view, healthy):
    page = view(healthy)
    page.set_viewport_size({"width": 1000, "height": 400})
    page.eval_on_selector("#details", "(pane) => { pane.scrollTop = 60; }")
    page.eval_on_selector("#details details", "(one) => { one.open = false; }")
    press(page, "t")
    state = "[byId('details').scrollTop, document.querySelector('#details details').open]"
    assert page.evaluate(state) == [60, False]
    assert press(page, "End") == "3 add"
    assert (page.url[-5:], page.evaluate(state)[0]) == ("#op=3", 0)
    page.reload()
    assert title(page) == "3 add"
    page.go_back()
    page.wait_for_selector("#details h2:text('0 linear')")


def test_the_title_names_the_file_and_a_replay(view, healthy, one_engine, tmp_path):
    healthy.save(tmp_path / "card <b>.lptrace")
    page = view(lp.Trace.load(tmp_path / "card <b>.lptrace").replay(one_engine))
    assert page.title().startswith("card <b>.lptrace (a replay)")


def test_search_takes_globs_shapes_and_types(view, healthy):
    scopes = ["encoder.1/mix", "encoder.10/norm", "encoder.2", "encoder.1"]
    named = [replace(op, scope=scope) for op, scope in zip(healthy.ops, scopes, strict=True)]
    page = view(lp.Trace(Log(healthy.machines, named)))
    searches = {"encoder.1": 2, "encoder.?": 3, "*/norm": 1, "encoder.[!1]": 1, "l*": 2, "[z-a]": 0}
    searches |= {"[16, 16]": 1, "16x16": 1, "float32[16]": 2, "float16": 0}
    searches |= {"(16, 16)": 1, "float32(16,)": 2}
    for text, count in searches.items():
        page.fill("#search", text)
        assert page.inner_text("#matches") == f"{count} of 4 ops", text
        assert page.is_visible("#no-match") == (not count)
    cut = "(name) => fitted(byId('strip').getContext('2d'), name, 40)"
    assert page.evaluate(cut, "encoder.layer.55") == "…55"
    assert page.evaluate(cut, "attention_output").endswith("…")


def test_a_search_says_why_each_row_matches_and_which_word_matches_nothing(view, healthy):
    page = view(healthy)
    page.fill("#search", "norm")
    assert page.locator(".why").all_inner_texts() == ["op: layer_norm"]
    page.fill("#search", "mix 16x16")
    assert page.locator(".why mark").all_inner_texts() == ["mix", "16, 16"]
    assert page.inner_text(".why").startswith("scope: block/mix")
    for text, count in {"32": 0, "loat32": 4, "eps": 1, "op:mix": 0, "scope:mix": 1}.items():
        page.fill("#search", text)
        assert page.inner_text("#matches") == f"{count} of 4 ops", text
    page.fill("#search", "mix nowhere")
    assert page.inner_text("#no-match") == "No op matches “nowhere”."
    page.fill("#search", "mix layer_norm")
    assert "together" in page.inner_text("#no-match")


def test_a_type_is_not_found_inside_another(view, one_engine):
    x = one_engine.matrix([1.0], "bfloat16")
    with one_engine.record("none") as trace:
        ops.exp(x)
    page = view(trace)
    page.fill("#search", "float16")
    assert page.inner_text("#matches") == "0 of 1 op"


def test_back_undoes_a_whole_search_and_returns_to_the_place_in_the_tree(view, healthy):
    many = [replace(healthy.ops[n % 4], index=n, scope=f"step.{n // 4}") for n in range(120)]
    page = view(lp.Trace(Log(healthy.machines, many)))
    place = """[byId("tree").scrollTop, byId("search").value, byId("rows").innerText,
                byId("details").querySelector("h2").innerText, location.hash]"""

    def settled():
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return page.evaluate(place)

    page.click("#row-5 .mark")  # which folds step.1
    page.eval_on_selector("#tree", "(box) => { box.scrollTop = 1001; }")
    page.click("#row-53")
    before = settled()
    assert (before[0], before[3]) == (1001, "42 multiply")
    # The first letter leaves the selection where it is.
    assert press(page, "/", *"linear") == "0 linear"
    searched = settled()
    page.click("#show-time")
    for move, expected in ((page.go_back, searched), (page.go_back, before)):
        move()
        assert settled() == expected
    page.go_forward()
    assert settled() == searched


def test_a_nan_in_an_input_is_on_the_first_screen_and_its_carriers_are_marked(view, one_engine):
    clean, spoiled = one_engine.matrix([1.0, 2.0]), one_engine.matrix([1.0, np.nan])
    mask = one_engine.matrix([0.0, -np.inf])
    with one_engine.record() as trace:
        y = ops.exp(clean + mask)
        ops.exp(y + spoiled) + clean
    page = view(trace)
    banner = "A NaN or an infinity comes in with an input of 2 add, and reaches a result."
    assert (title(page), page.inner_text("#nonfinite")) == ("2 add", banner)
    assert "Input 1, float32[2], already holds 1 NaN" in page.inner_text("#details")
    badges = page.locator(".badge").all_inner_texts()
    assert badges == ["−∞ mask", "NaN comes in", "carries NaN", "carries NaN"]  # noqa: RUF001
    assert "".join(page.locator(".row .mark").all_inner_texts()) == "✓✓!!!"
    assert "3 with NaN" in page.inner_text("#tally")
    assert press(page, "End") == "4 add"
    assert "holds 1 NaN" in page.inner_text(".verdict.warning")
    assert "amber: NaN" in page.inner_text("figure:last-child")
    assert [cell == "q" for cell in page.evaluate("ops[4].heat.cells")] == [False, True]
    page.click("#details .notice button")
    assert title(page) == "2 add"
    assert not view(lp.Trace(Log(trace.machines, trace.ops[:2]))).is_visible("#nonfinite")


def test_a_fused_op_shows_the_attributes_of_each_part(view, one_engine):
    x = one_engine.matrix(programs.random(12, 16))
    with one_engine.record("none") as trace:
        lp.capture(lambda x: ops.layer_norm(x + x, eps=0.125))(x)
    page = view(trace)
    add, norm = page.locator(".part").all_inner_texts()
    assert (title(page), add.split()[0]) == ("0 fused_norm", "add")
    assert norm.startswith("layer_norm eps=0.125")
    assert "test_viewer.py" in norm
    page.fill("#search", "op:add")
    assert page.inner_text(".why") == "part: add"


def test_a_badge_leaves_the_ops_name_whole_at_800_pixels(view, one_engine):
    x = one_engine.matrix([1.0, np.nan])
    with one_engine.record() as trace, one_engine.scope("model/layers.0/probe"):
        ops.layer_norm(x)
    page = view(trace)
    page.set_viewport_size({"width": 800, "height": 600})
    is_whole = "(names) => names.map((name) => name.scrollWidth <= name.clientWidth)"
    assert page.eval_on_selector_all(".row:has(.badge) :is(.name, .badge)", is_whole) == [True] * 2


def test_the_timelines_ticks_are_round_and_differ_at_any_zoom(view, healthy):
    times = (Timing(n * 10**9, (n + 1) * 10**9 + 77) for n in range(4))
    slow = [replace(op, timings=(t,)) for op, t in zip(healthy.ops, times, strict=True)]
    page = view(lp.Trace(Log(healthy.machines, slow)))
    units = {"s": 1e9, "ms": 1e6, "µs": 1e3, "ns": 1}
    for _ in range(9):
        ticks = page.evaluate("timeline.ticks()")
        times = [tick["time"] for tick in ticks]
        labels = [tick["label"].replace(",", "").split() for tick in ticks]
        assert [round(float(number) * units[unit]) for number, unit in labels] == times
        assert len(times) > 3
        assert str(times[1] - times[0]).rstrip("0") in ("1", "2", "5")
        press(page, *"+++")
    assert page.inner_text("#span").endswith("of 4.00 s")


def test_nothing_wraps_or_overflows_at_800_pixels(view, healthy):
    machine = replace(healthy.machines[0], device="A card with a very long name " * 3)
    long = [replace(op, machine=machine, scope="a.long.scope" * 9) for op in healthy.ops]
    trace = lp.Trace(Log([machine], long, name="a-long-name" * 9))
    page = view(trace, drift=trace)
    page.set_viewport_size({"width": 800, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 800
    for selector in ("#buttons", "#timeline .caption", "nav .caption"):
        box = page.locator(selector).bounding_box()
        assert (box["height"] < 32, box["x"] + box["width"] <= 800) == (True, True), selector
    assert page.locator("#device").bounding_box()["width"] > 300


def bars(page):
    """For each layer of the plot, the share of its track that the error's bar takes."""
    lines = page.locator(".layer:not(.titles)").all()
    widths = [line.locator(".bar").first.evaluate("(bar) => bar.style.width") for line in lines]
    names = [line.locator("button").inner_text() for line in lines]
    return {name: float(width[:-1]) for name, width in zip(names, widths, strict=True)}


def test_the_drift_plot_names_its_layers_and_marks_the_worst(view, one_engine):
    page = view(network(one_engine), drift=network(one_engine, "float16"))
    widths = bars(page)
    assert (title(page), list(widths)) == ("Drift", [f"layers.{n}" for n in range(3)])
    assert 0 < widths["layers.0"] < widths["layers.1"]
    assert page.inner_text(".worst button") == page.inner_text(".headline b") == "layers.1"
    page.click(".worst button")
    assert (title(page), "with an effect of" in page.inner_text("#details")) == ("5 add", True)


def test_a_comparison_with_a_reference_gets_the_same_plot(view, one_engine, tmp_path):
    x = programs.random(12, 16)
    matrix = one_engine.matrix(x)
    with one_engine.record() as trace:
        for number, factor in enumerate((2.0, 3.0, 2.0)):
            with one_engine.scope(f"layers.{number}"):
                matrix = matrix * factor
    reference = {f"layers.{number}": x * 2 ** (number + 1) for number in range(3)}
    page = view(trace, reference={"<b>head</b>": np.ones(3)} | reference)
    assert (page.url[-8:], list(bars(page))) == ("#compare", list(reference))
    assert page.inner_text(".worst").split()[:2] == ["layers.1", "0.5"]
    assert trace.compare(reference).first_failure.hint in page.inner_text(".headline")
    assert page.text_content("#details details") == "No partner in the trace: 1<b>head</b>"
    assert (press(page, "f"), page.locator(".badge").all_inner_texts()) == (
        "1 multiply",
        ["differs"],
    )
    assert "differs from the reference" in page.inner_text("#details .notice.failed")
    assert "Nothing was compared" in view(trace, reference={}).inner_text(".headline")

    run, saved, written = (str(tmp_path / name) for name in ("run", "reference", "run.html"))
    trace.save(run)
    safetensors.numpy.save_file(reference, saved)
    assert main(["trace", "view", run, "--reference", saved, "-o", saved]) == 2
    assert main(["trace", "view", run, "--reference", saved]) == 0
    assert '"comparisons":{"compare":' in Path(written).read_text()


def test_an_infinite_error_lies_beyond_the_plots_scale(view, one_engine):
    def run(dtype):
        x = one_engine.matrix([1.1, 3.3], dtype)
        with one_engine.record() as trace:
            for number in range(3):
                with one_engine.scope(f"layers.{number}"):
                    x = ops.exp(x) if number < 2 else x + 1
        return trace

    page = view(run("float32"), drift=run("float16"))
    widths = bars(page)
    assert widths["layers.0"] <= 65 < widths["layers.1"] == widths["layers.2"] == 100
    assert page.locator(".axis span").all_inner_texts()[-1] == "∞"
    assert page.inner_text(".worst").split() == ["layers.1", "∞", "∞"]
