"""The browser of pairs, in a real Chromium."""

import os

import pytest

from benchmarks import chromium
from pipeline import Study, load_outcomes, run_study
from pipeline.core.files import StoragePath
from pipeline.report import browser, drawing
from pipeline.report.page import write_report
from pipeline.store.results import Results
from tests.report.page import Page
from tests.simulated import outcomes, store

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("chromium")]

HOSTILE = [
    "</script><script>window.ran=1</script>",
    '<img/src="x"/onerror="window.ran=1">',
    "<!--<script>{{7*7}}${window.ran=1}&amp;",
    "\x1b[31m\x00\u202e\u2028東京\n",
    "w" * 400,
]
SHOWN = [*HOSTILE[:3], "\\x1b[31m\\x00\\u202e\\u2028東京\\n", HOSTILE[4]]
MODEL = "<b>\"one'"
LEAST = [0, 1, 2, 4, None]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Two models of 15 pairs. The second needs 4 tokens for each."""
    columns = dict.fromkeys(("state", "target", "base_output"), lambda p, _: HOSTILE[p % 5])
    columns |= {
        "prompt_tokens": lambda pair, k: [HOSTILE[pair % 5], f" at{k}"],
        "margin": lambda pair, k: pair - 20.0 - abs(k - 2),
        "loss": 1.0,
        "echo": lambda pair, _: pair < 5,
    }
    arms = (outcomes(LEAST * 3, model=MODEL, **columns), {}), (outcomes([4] * 15, **columns), {})
    folder = store(tmp_path_factory.mktemp("hostile"), *arms)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drawing, "render", lambda chart: {"png": b""})
        write_report(Results.open(folder))
    return folder


@pytest.fixture(scope="module")
def program():
    if not chromium.PATH and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    with chromium.chromium() as running:
        yield running


@pytest.fixture
def visit(program):
    """Opens a report, which must raise nothing and fetch nothing."""
    faults, pages = [], []

    def open_page(folder, width=1280, **options):
        page = program.new_page(viewport={"width": width, "height": 800}, **options)
        address = (folder / "report.html").as_uri()
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.on("request", lambda r: r.url == address or r.url[:5] == "data:" or faults.append(r))
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def cells(page, kind):
    return page.locator(f"#rows td.{kind}").all_text_contents()


@pytest.mark.parametrize("width", [1280, 360])
def test_hostile_text_stays_text_and_within_the_screen(visit, results, width):
    page = visit(results, width)
    assert cells(page, "state")[:5] == cells(page, "target")[:5] == SHOWN
    assert cells(page, "model")[0] == MODEL
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for place, text in enumerate(SHOWN):
        page.locator("#rows td.state button").nth(place).press("Enter")
        assert page.text_content("#question") == text * 2
        assert f"With no prompt it writes {text}." in page.text_content("#unprompted")
        assert page.evaluate("pair.scrollWidth <= pair.clientWidth")
        if place < 4:
            page.keyboard.press("Escape")
    assert page.locator("#steps .token").all_text_contents()[:2] == [SHOWN[4], "␣at1"]
    assert page.locator("#steps td.result").all_text_contents() == ["missed"] * 4
    assert "k = 2" in page.text_content("#steps tr:has-text('closest miss')")
    assert page.locator("#steps td.probability").first.text_content() == "0.368"
    assert page.evaluate("[window.ran, document.querySelectorAll('#pairs img').length]") == [
        None,
        0,
    ]


def test_searching_filtering_sorting_and_paging(visit, results):
    page = visit(results)

    def count(**choices):
        for name, value in choices.items():
            page.select_option(f"[name={name}]", value)
        return page.text_content("#count")

    assert count() == "1–20 of 30"
    page.click("#next")
    assert (count(), page.is_disabled("#next")) == ("21–30 of 30", True)
    assert count(outcome="missed") == "1–3 of 3"
    assert count(k="2") == "1–20 of 21"
    assert count(model=MODEL) == "1–6 of 6"
    assert count(outcome="reached") == "1–9 of 9"
    assert count(outcome="prompted") == "1–6 of 6"
    assert count(echo="false") == "1–4 of 4"
    for expected in (
        ["−15.00", "−13.00", "−10.00", "−8.00"],
        ["−8.00", "−10.00", "−13.00", "−15.00"],
    ):
        page.click("#headings .margin")
        assert cells(page, "margin") == expected
    for words, expected in ((" AT2", "1–2 of 2"), ("<img", "1–2 of 2"), (".*", "No pair matches.")):
        page.fill("[name=search]", words)
        assert count() == expected


@pytest.fixture
def mixed(tmp_path, undrawn):
    """30 pairs under two token methods with other lengths, and under a soft one."""
    states = {0: "שלום עולם", 1: "one line\n\nand the next"}
    columns = {
        "state": lambda pair, _: states.get(pair, "so"),
        "prompt_tokens": lambda pair, k: [" he" if pair % 2 else "she"] * k,
        "prompt_length": lambda pair, k: 0 if pair < 10 else k,
    }
    soft = {"method": "soft", "prompt_kind": "embeddings", "prompt_tokens": None, "echo": None}
    arms = [
        outcomes([None] * 30, **columns),
        outcomes([None] * 30, (1, 2), method="short", **columns),
        outcomes([2] * 30, prompt=None, **soft),
    ]
    write_report(Results.open(store(tmp_path, *((rows, {}) for rows in arms))))
    return tmp_path


def counted(page, **choices):
    for name, value in choices.items():
        (page.fill if name == "search" else page.select_option)(f"[name={name}]", value)
    return page.text_content("#count").split()[-1]


def test_the_filters_count_as_sql_does(visit, mixed):
    page = visit(mixed)
    assert counted(page, outcome="missed") == "30"
    assert counted(page, outcome="unsearched") == "30"
    assert set(cells(page, "result")) == {"not searched"}
    assert counted(page, k="1", outcome="missed", echo="false") == "60"  # 20 have no prompt.
    assert (counted(page, search="he"), counted(page, search="␣he")) == ("60", "30")
    for typed in ("line\n\nand", "line  and", "line\\n\\nand"):
        assert counted(page, search=typed) == "2"


def test_hebrew_runs_from_right_to_left(visit, mixed):
    lefts = """element => [0, 1].map(at => {
        const range = new Range();
        range.setStart(element.firstChild, at);
        range.setEnd(element.firstChild, at + 1);
        return range.getBoundingClientRect().left;
    })"""
    page = visit(mixed)
    page.click("#rows td.state")
    for place in ("#rows td.state button", "#question"):
        first, second = page.locator(place).first.evaluate(lefts)
        assert first > second


def test_back_closes_a_pair_and_a_reload_keeps_the_view(visit, mixed):
    page = visit(mixed)
    counted(page, outcome="missed", k="2", search="so")
    page.click("#headings .state")
    page.click("#next")
    before = page.inner_text("#list")
    for leave in (page.go_back, lambda: page.click("#close")):
        page.click("#rows tr")
        leave()
        page.wait_for_selector("#pair", state="hidden")
        page.wait_for_function("() => !Number.isInteger(history.state.pair)")
    page.reload()
    assert (page.inner_text("#list"), page.is_visible("#pair")) == (before, False)
    assert page.input_value("[name=search]") == "so"


def test_back_closes_a_pair_that_was_opened_right_after_another(visit, mixed):
    page = visit(mixed)
    page.click("#rows tr")
    entries = page.evaluate("history.length")
    page.evaluate("pair.close(), rows.children[1].click()")
    assert page.evaluate("history.length") == entries
    page.click("#close")
    counted(page, outcome="missed")
    page.click("#rows tr")
    page.go_back()
    page.wait_for_selector("#pair", state="hidden")
    assert page.input_value("[name=outcome]") == "missed"


def test_on_a_phone_the_count_and_the_top_of_each_page_are_in_view(visit, mixed):
    page = visit(mixed, 390)
    page.locator("#pairs h2").evaluate("heading => heading.scrollIntoView()")
    counted(page, outcome="missed")
    assert 0 <= page.locator("#count").bounding_box()["y"] < 800
    page.locator("#rows tr").last.scroll_into_view_if_needed()
    page.click("#next")
    assert 0 <= page.locator("#rows tr").first.bounding_box()["y"] < 200


def test_without_scripts_the_words_are_the_same(visit, mixed):
    text = visit(mixed, java_script_enabled=False).inner_text("#examples")
    assert all(words in text for words in ("missed", "reached at 2", "2 vectors"))
    assert "not_found" not in text


def test_without_scripts_the_page_has_its_result_and_some_pairs(visit, results):
    page = visit(results, java_script_enabled=False)
    assert (page.is_visible("#browser"), page.is_visible(".headline")) == (False, True)
    assert SHOWN[0] in page.inner_text("#examples")
    assert not page.is_visible("details table")
    page.click("summary")
    assert page.is_visible("details table")


@pytest.mark.usefixtures("undrawn")
def test_the_code_of_an_opened_pair_replays_the_chosen_length(visit, settings_of, tmp_path, capsys):
    run_study(Study(**settings_of(template="B{state}{prompt}.", report=True, shard_size=12)))
    page = visit(tmp_path / "out")
    page.select_option("[name=outcome]", "prompted")
    page.click("#rows tr")
    pair = page.text_content("#about").split()[-1]
    first = next(r for r in load_outcomes(tmp_path / "out").to_pylist() if r["pair_id"] == pair)
    for written in (first["target"], first["base_output"]):
        capsys.readouterr()
        exec(page.text_content("#code"), {})
        assert capsys.readouterr().out.startswith(f"writes {written!r}\n")
        page.click("#steps tr")


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(("limit", "value"), [("_MOST_ROWS", 40), ("_MOST_BYTES", 5000)])
def test_a_large_study_gives_a_stated_sample_of_whole_pairs(
    results, tmp_path, monkeypatch, limit, value
):
    monkeypatch.setattr(browser, limit, value)
    write_report(Results.open(results), folder=StoragePath.of(tmp_path))
    page = Page(tmp_path)
    ids = [[entry["id"] for entry in page.data["entries"] if entry["arm"] == n] for n in (0, 1)]
    assert ids[0] == ids[1] != []
    assert f"A sample of {len(ids[0])} of the 15 pairs" in page.text
