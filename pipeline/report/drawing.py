"""Draws each kind of chart."""

import io
import textwrap

import matplotlib as mpl
import numpy as np

from pipeline.analysis.charts import (
    MOST_PANELS,
    Chart,
    Format,
    Heatmaps,
    Histograms,
    Lines,
    Plot,
    TokenBars,
    TokenGrids,
)
from pipeline.analysis.rows import grouped
from pipeline.core.text import visible
from pipeline.report.canvas import COLOURS, Canvas, column, legible, style
from pipeline.report.lines import draw_lines

_GRID_COLUMNS = 8  # the last positions of a text
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def render(chart: Chart) -> dict[str, bytes]:
    """The chart's files, by their suffix. There is always a PNG, for the page."""
    files: dict[str, bytes] = {}
    with mpl.rc_context():
        mpl.rcdefaults()  # The user's own settings might ask for LaTeX.
        mpl.rcParams.update(style(chart.output.width))
        canvas = Canvas(chart)
        _draw(canvas, chart.plot)
        figure = canvas.finish()
        for suffix in dict.fromkeys(map(str, (Format.png, *chart.output.formats))):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=_UNDATED.get(suffix))
            files[suffix] = buffer.getvalue()
            figure.set_layout_engine("none")  # Once is enough, and it is most of the time.
    return files


def _draw(canvas: Canvas, plot: Plot) -> None:
    match plot:
        case Lines():
            draw_lines(canvas, plot)
        case Heatmaps():
            _draw_heatmaps(canvas, plot)
        case Histograms():
            _draw_histograms(canvas, plot)
        case TokenBars():
            _draw_bars(canvas, plot)
        case TokenGrids():
            _draw_grids(canvas, plot)


def _draw_heatmaps(canvas: Canvas, plot: Heatmaps) -> None:
    by_panel = dict(list(grouped(plot.rows, plot.panel).items())[:MOST_PANELS])
    xs = sorted({row[plot.x[0]] for row in plot.rows})
    y_names = {row[plot.y[0]]: plot.y_names(row) for row in plot.rows}
    ys = sorted(y_names)
    panels = canvas.panels(list(by_panel))
    for panel, rows in zip(panels, by_panel.values(), strict=True):
        shares = np.full((len(ys), len(xs)), np.nan)
        for row in rows:
            shares[ys.index(row[plot.y[0]]), xs.index(row[plot.x[0]])] = row[plot.share[0]]
        cells = panel.axes.pcolormesh(
            np.arange(len(xs) + 1) - 0.5, np.arange(len(ys) + 1) - 0.5, shares, vmin=0, vmax=1
        )
        cells.set_edgecolor("face")  # or a PDF shows seams between them
        panel.axes.grid(False)
    axes, width = panels[0].axes, panels[0].width
    names = [y_names[y] for y in ys]
    for axis, values, most in ((axes.xaxis, xs, 4 * width), (axes.yaxis, names, 8)):
        step = next(n for n in (1, 2, 5, 10, 20, 50, 100, len(values)) if len(values) <= n * most)
        axis.set_ticks(range(0, len(values), step), [str(value) for value in values[::step]])
    canvas.label(panels, plot.x[1], plot.y[1])
    canvas.figure.colorbar(
        cells, ax=[p.axes for p in panels], label=plot.share[1], aspect=30, pad=0.02
    )


def _draw_histograms(canvas: Canvas, plot: Histograms) -> None:
    by_panel, handles = grouped(plot.rows, plot.panel), {}
    panels = canvas.panels([""] * len(by_panel), shared=False)
    for panel, (label, rows) in zip(panels, by_panel.items(), strict=True):
        for colour, (name, bins) in zip(COLOURS, grouped(rows, plot.line).items(), strict=False):
            edges = [bins[0]["from"], *column(bins, "to")]
            handles[name] = panel.axes.stairs(column(bins, "count"), edges, color=colour)
        panel.axes.set(xlabel=textwrap.fill(label, int(14 * panel.width)), ylabel="count")
    canvas.legend(handles)


def _draw_bars(canvas: Canvas, plot: TokenBars) -> None:
    bars = range(len(plot.rows))
    canvas.add_height(squeezable=0.04 * len(bars) + 0.2, fixed=0.5 + 0.1 * len(bars))
    axes = canvas.figure.subplots()
    axes.barh(bars, column(plot.rows, plot.x[0]), color=COLOURS[0])
    axes.set_yticks(bars, [_token(row["token"], int(5 * canvas.width)) for row in plot.rows])
    axes.set(xlabel=plot.x[1], ylim=(len(bars) - 0.4, -0.6))
    axes.locator_params(axis="x", integer=True)
    axes.grid(False, axis="y")


def _draw_grids(canvas: Canvas, plot: TokenGrids) -> None:
    grids, layers = grouped(plot.rows, plot.panel), max(row["layer"] for row in plot.rows) + 1
    canvas.add_height(
        squeezable=0.15 * layers * len(grids), fixed=(0.9 + 0.05 * layers) * len(grids)
    )
    panels = canvas.figure.subplots(len(grids), squeeze=False)[:, 0]
    fitting = min(_GRID_COLUMNS, int(canvas.width / 0.75))
    for axes, (title, rows) in zip(panels, grids.items(), strict=True):
        columns = list(grouped(rows, lambda row: row["position"]).values())[-fitting:]
        scores = np.array([column(cells, "score") for cells in columns]).T
        axes.imshow(scores, "Blues", vmin=0, vmax=1.7, aspect="auto", origin="lower")
        for x, cells in enumerate(columns):
            for y, row in enumerate(cells):
                axes.text(x, y, _token(row["nearest"], 12), ha="center", va="center", size=7)
        axes.set_xticks(range(len(columns)), [_token(c[0]["token"], 12) for c in columns])
        axes.set_yticks(range(layers), map(str, range(layers)))
        axes.set(title=title, ylabel="layer")
        axes.grid(False)


def _token(token: str, most: int) -> str:
    return legible(visible(token), most)
