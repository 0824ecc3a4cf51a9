import csv
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.backends.backend_agg import RendererAgg

from pipeline import Study, curve, run_study
from pipeline.store.checksum import with_checksum
from tests import tiny
from tests.report.page import Page

HOSTILE = ["<script>alert(1)</script>", "$\\frac{x$", "\x1b[31m\x00\u202e", "東京", "=1+1", " a\n"]


@pytest.mark.slow
def test_a_run_ends_with_a_whole_report_in_which_text_stays_text(
    reach, settings_of, folder, tmp_path, monkeypatch
):
    models = [folder, {"name": "$x$<i>", "folder": tiny.save(tmp_path / "other", "llama")}]
    methods = [{"name": "auto", "label": "=_auto"}, "soft"]
    run_study(Study(**settings_of(models=models, methods=methods, shard_size=12, budget=40)))
    results = tmp_path / "out"
    for path in results.glob("outcomes/*auto*"):
        table = pq.read_table(path)
        texts = [HOSTILE[int(pair) % len(HOSTILE)] for pair in table["pair_id"].to_pylist()]
        for name, cells in (("prompt", texts), ("prompt_tokens", [HOSTILE] * len(texts))):
            table = table.set_column(table.column_names.index(name), name, pa.array(cells))
        path.write_bytes(with_checksum(table))

    drawn, draw_text = [], RendererAgg.draw_text

    def noting(renderer, context, x, y, text, *arguments, **options):
        drawn.append(text)
        draw_text(renderer, context, x, y, text, *arguments, **options)

    monkeypatch.setattr(RendererAgg, "draw_text", noting)
    ending = reach("report", results, "--all")
    assert (ending.status, ending.out, ending.err) == (0, f"{results}/report.html\n", "")

    report = Page(results)
    assert report.titles == [
        "The curve",
        "Miss rate",
        "Summary",
        "Differences in mean least k",
        "Model size",
        "Soft against hard",
        "Pairs",
        "The curve as a table",
        "Paired differences",
        "Splits",
        "Cost",
        "Convergence",
        "Commonest prompt tokens",
        "Settings",
    ]
    (first,) = (
        r
        for r in curve(results).to_pylist()
        if (r["model"], r["method"], r["k"]) == (str(folder), "=_auto", 3)
    )
    assert f"{1 - first['epsilon']:.1%} of 12 pairs" in report.text
    assert "is a lower bound" in report.text
    assert "upper bound" not in report.text
    assert "Of 144 rows, 0 are missing and 0 failed" in report.text
    assert not report.tags & {"i", "link"}
    assert report.source.count("<script") == 2  # the browser's data and its code
    assert all(char.isprintable() or char == "\n" for char in report.source)
    assert "$x$<i>" in report.text
    assert sum(text in report.text for text in (HOSTILE[0], "␣a\\n", "\\x1b[31m\\x00\\u202e")) >= 2
    assert {HOSTILE[0], HOSTILE[1], "\\u6771\\u4eac"} <= set(drawn)

    files = [link for link in report.links if not link.startswith("data:image/png;base64,")]
    assert sorted(results / link for link in files) == sorted(results.glob("figures/*"))
    assert len(files) == 3 * (len(report.links) - len(files)) + 7  # and those of the tables
    assert (results / "figures/curve.pdf").read_bytes().startswith(b"%PDF")
    for path in results.glob("figures/*.csv"):
        with path.open(newline="") as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_an_unfinished_study_says_what_it_lacks_and_leaves_out_empty_sections(
    reach, settings_of, pairs_file, tmp_path
):
    pairs_file.write_text(f"state,target\n{'a' * 60}, b\nab, c\ncd, e\n")
    results = tmp_path / "out"
    run_study(Study(**settings_of(methods="soft", budget=12, shard_size=1, report=True)))
    assert "Of 9 rows, 0 are missing and 3 failed" in Page(results).text

    max(results.glob("outcomes/*")).unlink()
    assert reach("report", results).status == 0
    assert "3 are missing and 3 failed" in Page(results).text
    assert Page(results).titles == [
        "The curve",
        "Summary",
        "Pairs",
        "The curve as a table",
        "Cost",
        "Settings",
    ]
    assert "A soft prompt of at most 3 vectors" in Page(results).text

    for path in results.glob("outcomes/*"):
        path.unlink()
    assert reach("report", results).status == 0
    assert Page(results).titles == ["Settings"]


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_a_report_that_cannot_be_written_does_not_fail_the_run(settings_of, tmp_path, caplog):
    (tmp_path / "out" / "report.html").mkdir(parents=True)
    assert run_study(Study(**settings_of(lengths=[0], shard_size=12, report=True))).complete
    assert "report was not written" in caplog.text


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_a_deepened_study_shows_its_last_budget_and_its_steps(settings_of, tmp_path):
    run_study(Study(**settings_of(avoid=True, lengths=[1], budget=10, shard_size=12)))
    deeper = settings_of(avoid=True, lengths=[1, 2, 3], budget=25, shard_size=12, report=True)
    run_study(Study(**deeper))
    report = Page(tmp_path / "out")
    for words in ("at most 3 tokens keeps", "budget was 25 passes"):
        assert words in report.first_screen
    assert "Of 48 rows, 0 are missing" in report.text
    assert "budget: 25, lengths: 1-3" in report.text
    assert "budget: 10" not in report.text
    steps = re.findall("<td.*>([^<]*)</td>", report.source.split("<h2>Steps</h2>")[1])
    assert (steps[3:7], steps[10:]) == (["1", "10", "1", "12"], ["2", "25", "1-3", "12"])


@pytest.mark.usefixtures("undrawn")
@pytest.mark.slow
def test_a_search_for_a_universal_prompt_ends_with_its_report(settings_of, tmp_path):
    settings = settings_of(holdout=0.25, lengths=[1], budget=100, shard_size=None, report=True)
    run_study(Study(**settings))
    report = Page(tmp_path / "out")
    assert report.titles == ["One prompt for all", "Settings"]
    for words in ("of 3 held-out pairs", "9 training pairs", "100 passes for each length"):
        assert words in report.first_screen
