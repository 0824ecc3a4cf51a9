"""A study of several sizes, with and without echo, as its figures and tables show it."""

from itertools import pairwise

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from pipeline.analysis.charts import Output
from pipeline.analysis.rows import grouped
from pipeline.core.files import StoragePath
from pipeline.report import drawing
from pipeline.report.drawing import render
from pipeline.report.page import write_report
from pipeline.report.study import Choices
from pipeline.store.results import Results
from tests.report.page import Page
from tests.simulated import outcomes, store

MODELS = [
    "distilgpt2",
    "gpt2",
    "gpt2-medium",
    "gpt2-large",
    "pythia-14m",
    "pythia-70m",
    "pythia-1b",
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The page, and its charts by name. Every pair is reached by k = 8."""

    def arm(place, precision, echo):
        least = [0] * 6 + [1] * (8 - place) + [2] * place + [4 if echo else 8] * 6
        ranks = [0] * 6 + ([5] * 7 + [50] * 7 if place else [5, 50, 500, 5000] * 4)
        model = {"model": f"org/{MODELS[place]}", "parameters": 10**7 * (place + 1)}
        how = {"precision": precision, "method": "auto" if echo else "plain"}
        rows = outcomes(least, (1, 2, 4, 8), base_rank=lambda p, _: ranks[p], **model, **how)
        return rows, {"echo": echo}

    subjects = sorted([*((place, "fp32") for place in range(7)), (1, "int8")])
    arms = [arm(*subject, echo) for subject in subjects for echo in (True, False)]
    folder, charts = store(tmp_path_factory.mktemp("sizes"), *arms), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drawing, "render", lambda c: charts.update({c.name: c}) or {"png": b""})
        write_report(Results.open(folder))
    return Page(folder), charts


def test_the_summary_tells_apart_models_that_all_reach_every_pair(report):
    page, _ = report
    means = [row["mean least k"] for row in page.table("summary")]
    assert (means[0], means[7]) == ("1.60", "1.90")
    assert page.headline.startswith("With echo allowed, larger models show no clear difference in")
    assert {row["k=8"] for row in page.table("summary")} == {"100.0%"}
    assert float(page.sheet("summary")[1]["mean_least_k"]) == pytest.approx(2.8)


def test_titles_say_what_is_shown_and_no_panel_is_missing_or_says_nothing(report):
    _, charts = report
    panels = {name: grouped(c.plot.rows, c.plot.panel) for name, c in charts.items()}
    assert not {"tokens", "convergence", "by_base_loss"} & panels.keys()
    assert not any("auto" in title for titles in panels.values() for title in titles)
    assert list(panels["curve"])[1:3] == ["gpt2 family, no echo", "pythia family, echo allowed"]
    assert list(panels["by_base_rank"]) == MODELS
    assert all(row["base_rank"] for row in charts["by_base_rank"].plot.rows)
    assert list(panels["by_size"]) == ["echo allowed, k = 1", "no echo, k = 1"]
    assert {"int8 against fp32", "no echo against echo allowed"} < set(panels["differences"])
    assert {c.plot.y[0] for c in charts.values()} == {"share", "difference", "mean_least_k"}


def test_the_table_has_an_interval_for_each_share_and_the_passes_beside_the_budget(report):
    page, _ = report
    row = page.table(intervals=True)[0]
    low, high = (
        round(100 * float(page.sheet("curve")[0][f"share_{end}"])) for end in ("low", "high")
    )
    assert list(row.items())[3:6] == [
        ("passes", "5"),
        ("budget", "60"),
        ("k=0", f"30.0% ({low}–{high})"),
    ]
    assert all(cell.endswith(")") for cell in list(row.values())[5:])
    assert (
        rf"{{\tiny {low}\textendash{{}}{high}}}" in (page.folder / "figures/table.tex").read_text()
    )


@pytest.mark.slow
def test_a_model_has_one_colour_in_every_figure_however_many_are_shown(
    report, undrawn, tmp_path, monkeypatch
):
    page, charts = report
    write_report(
        Results.open(page.folder),
        Choices(["gpt2-large", "pythia-70m"]),
        folder=StoragePath.of(tmp_path),
    )
    figures, colours = [], {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    for chart in (charts["curve"], charts["by_size"], charts["differences"], undrawn["curve"]):
        render(chart)
        (legend,) = figures[-1].legends or filter(None, (a.get_legend() for a in figures[-1].axes))
        for text, line in zip(legend.get_texts(), legend.get_lines(), strict=True):
            colours.setdefault(text.get_text().split(",")[0], set()).add(to_hex(line.get_color()))
    assert list(map(len, colours.values())) == [1] * 7
    assert len(set.union(*colours.values())) == 7


@pytest.mark.slow
def test_a_narrow_figure_with_a_log_axis_keeps_its_intervals_and_its_labels_apart(
    report, undrawn, tmp_path, monkeypatch
):
    choices = Choices(["gpt2-large", "pythia-70m"], ["auto"], log=True)
    write_report(Results.open(report[0].folder), choices, Output(3.3), StoragePath.of(tmp_path))
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    render(undrawn["curve"])
    (axes,) = figures[0].axes
    assert [list(line.get_xdata()) for line in axes.lines] == [[0, 1, 2]] * 2  # ε(4) is 0.
    for band in axes.collections:
        assert np.isfinite(axes.transData.transform(band.get_paths()[0].vertices)).all()
    render(undrawn["by_size"])
    figures[-1].draw_without_rendering()
    axes = figures[-1].axes[0]
    low, high = axes.get_xlim()
    shown = [each for each in axes.get_xticklabels() if low <= each.get_position()[0] <= high]
    assert len(shown) > 1
    assert not any(
        a.get_window_extent().overlaps(b.get_window_extent()) for a, b in pairwise(shown)
    )
