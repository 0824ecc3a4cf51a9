"""The report of several folders."""

import pytest

from pipeline import Study, run_study
from pipeline.analysis.rows import grouped
from tests import tiny
from tests.report.page import Page
from tests.simulated import outcomes, store

HERE = ("--workers", 0, "--gpus-per-worker", 0, "--no-report")


def lines_by_panel(chart):
    panels = grouped(chart.plot.rows, chart.plot.panel)
    return {title: list(grouped(rows, chart.plot.line)) for title, rows in panels.items()}


def test_conditions_are_lines_and_every_number_is_of_the_shared_pairs(reach, tmp_path, undrawn):
    unshared = {"echo": lambda pair, _: pair > 3, "passes": lambda pair, _: 1 + 99 * (pair > 3)}
    arms = [(outcomes([1, 2, 2, None, 1, 1], model=name, **unshared), {}) for name in "mn"]
    first = store(tmp_path / "a", *arms, kind=list("xxyyzz"))
    arms = [(outcomes([1, 1, 1, 4], model=name), {"echo": False}) for name in "mn"]
    flags = "--rename", "echo: false=<quiet>", "--by", "kind", "--all"
    ending = reach("report", first, store(tmp_path / "b", *arms), *flags)
    assert (ending.status, ending.err) == (0, "")
    assert not (first / "report.html").exists()
    page, lines = Page(tmp_path / "a-vs-b"), ["echo: true", "<quiet>"]
    assert page.titles.index("Paired differences") < page.titles.index("Pairs")
    assert [row["gained"] for row in page.table("differences")] == list("0201" * 2)
    assert "share: 4, of 6 in" in page.first_screen
    assert "missing" not in page.first_screen
    assert "quiet" not in page.tags
    assert lines_by_panel(undrawn["curve"]) == {"m": lines, "n": lines}
    assert lines_by_panel(undrawn["differences"]) == {
        "against echo: true": ["m, <quiet>", "n, <quiet>"]
    }
    summary = page.sheet("summary")
    assert {
        (r["condition"], r["mean_least_k"], r["echo"], r["passes_a_pair"]) for r in summary
    } == {
        ("echo: true", "2.5", "0.0", "4.0"),
        ("echo: false", "1.75", "0.0", "4.0"),
    }
    assert {row["method"] for row in page.table()} == {"auto"}
    assert {row["band"] for row in page.sheet("split_by_kind")} == {"x", "y"}
    assert len(page.data["entries"]) == 16


def test_folders_of_one_model_each_stand_as_one_study(reach, tmp_path, undrawn):
    both = [
        store(tmp_path / name, (outcomes([1, size], model=name, parameters=size), {}))
        for size, name in enumerate("mn", 1)
    ]
    assert reach("report", *both, "--out", tmp_path).status == 0
    assert lines_by_panel(undrawn["curve"]) == {"token prompts": ["m", "n"]}
    assert {"by_size", "differences"} <= undrawn.keys()
    assert "condition" not in Page(tmp_path).sheet("curve")[0]


def test_a_long_vocabulary_is_counted_among_the_settings(reach, tmp_path, undrawn):
    words = {"vocabulary": [f"word{number}" for number in range(2000)]}
    assert reach("report", store(tmp_path, (outcomes([1]), {}), shared=words)).status == 0
    assert "vocabulary: 2,000 entries" in Page(tmp_path).text


@pytest.mark.slow
def test_each_goal_has_its_own_line_miss_rate_transfer_and_trace(
    reach, settings_of, tmp_path, undrawn
):
    other = tiny.save(tmp_path / "other", "llama")
    both = tmp_path / "greedy", tmp_path / "sampled"
    for out, goal in zip(both, ({}, {"min_probability": 0.05, "position": "after"}), strict=True):
        run_study(
            Study(**settings_of(out=out, methods="random", shard_size=12, trace=True, **goal))
        )
        assert reach("calibrate", out, *HERE).status == 0
        assert reach("transfer", out, "--model", other, *HERE).status == 0
    assert reach("report", *both, "--model", "tiny", "--method", "random").status == 0
    page = Page(tmp_path / "greedy-vs-sampled")
    labels = ["position: before", "min_probability: 0.05, temperature: 1.0, position: after"]
    assert lines_by_panel(undrawn["curve"]) == {"tiny": labels}
    for name in ("miss_rate", "transfer", "trace_loss"):
        assert {row["condition"] for row in page.sheet(name)} == set(labels)
    assert "meets its own goal" in page.text
    first, last = page.data["entries"][0], page.data["entries"][-1]
    assert "= [], [" in first["inputs"]
    assert ", []\n" in last["inputs"]

    status = reach("status", both[0]).out
    assert "miss rate" in status and "whose prompt held" in status
    for table, command in (("calibration", "reach calibrate"), ("transfer", "reach transfer")):
        next((both[0] / table).glob("*.parquet")).unlink()
        ending = reach("status", both[0])
        assert (ending.status, f"{command}`, run again" in ending.err) == (1, True)
        assert "study's command" not in ending.err
