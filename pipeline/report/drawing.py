"""Draws each kind of chart."""

import io
from collections.abc import Callable
from itertools import cycle
from operator import itemgetter
from typing import Any

import matplotlib as mpl
import numpy as np
import scipy
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator
from matplotlib.transforms import offset_copy

from pipeline.analysis import charts
from pipeline.analysis.charts import MOST_LINES, Chart, Format, Lines
from pipeline.analysis.rows import Row, grouped
from pipeline.core.text import abbreviated, visible
from pipeline.report.canvas import COLOURS, Canvas, legible, style

_MARKERS, _MOST_MARKERS = ["o", "s", "D", "^", "v"], 20
_MOST_BANDS = 3  # More would blur into one, and are drawn as bars.
_MOST_BARS = 12  # on one line
_BAR_GAP, _MOST_SHIFT = 1.3, 8  # points between the bars of neighbouring lines, and of all
_NAME_GAP = 0.17  # inches between the names along an axis
_GRID_COLUMNS = 8  # the last positions of a text
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


def render(chart: Chart) -> dict[str, bytes]:
    """The chart's files, by their suffix. There is always a PNG, for the page."""
    files: dict[str, bytes] = {}
    with mpl.rc_context():
        mpl.rcdefaults()  # The user's own settings might ask for LaTeX.
        mpl.rcParams.update(style(chart.output.width))
        canvas = Canvas(chart)
        _DRAW[type(chart.plot)](canvas, chart.plot)
        figure = canvas.finish()
        for suffix in dict.fromkeys(map(str, (Format.png, *chart.output.formats))):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=_UNDATED.get(suffix))
            files[suffix] = buffer.getvalue()
            figure.set_layout_engine("none")  # Once is enough, and it is most of the time.
    return files


def _draw_lines(canvas: Canvas, plot: Lines) -> None:
    panels = canvas.panels(plot.rows, plot.panel, columns=plot.columns)
    titles = {plot.panel(rows[0]) for rows in panels.values()}
    shown = [row for row in plot.rows if plot.panel(row) in titles]
    if plot.ordered:
        shown.sort(key=itemgetter(plot.ordered))
    styles = _styles(plot, list(grouped(shown, plot.line))[:MOST_LINES])
    handles: dict[str, Any] = {}
    for axes, rows in panels.items():
        handles |= _draw_panel(canvas, axes, plot, rows, styles)
    _scale(canvas, plot, whole=all(isinstance(row[plot.x[0]], int) for row in shown))
    canvas.label(plot.x[1], plot.y[1])
    if plot.x_names:
        _name_points(canvas, list(panels), sorted({(r[plot.x[0]], plot.x_names(r)) for r in shown}))
    legend = {name: handles[name] for name in styles}
    if plot.baseline:
        legend[plot.baseline] = Line2D([], [], color="grey", linestyle=":")
    canvas.legend(legend)


def _styles(plot: Lines, names: list[str]) -> dict[str, dict[str, Any]]:
    scale = mpl.colormaps["viridis"](np.linspace(0, 0.85, len(names)))
    longest = max(map(len, grouped(plot.rows, lambda r: (plot.panel(r), plot.line(r))).values()))
    markers = _MARKERS if longest <= _MOST_MARKERS else [""]
    looks = zip(names, cycle(scale if plot.ordered else COLOURS), cycle(markers), strict=False)
    dashed = {"color": "black", "marker": None, "linestyle": "--", "zorder": 3}
    return {
        name: dashed if name == plot.dashed else {"color": colour, "marker": marker}
        for name, colour, marker in looks
    }


def _draw_panel(
    canvas: Canvas, axes: Axes, plot: Lines, rows: list[Row], styles: dict[str, dict[str, Any]]
) -> dict[str, Line2D]:
    lines = {name: points for name, points in grouped(rows, plot.line).items() if name in styles}
    has_bands = len(styles) <= _MOST_BANDS and not plot.x_names
    has_intervals, handles = f"{plot.y[0]}_low" in rows[0], {}
    for at, (name, unsorted) in enumerate(lines.items()):
        points, style = sorted(unsorted, key=lambda row: row[plot.x[0]]), styles[name]
        xs, ys = _column(points, plot.x[0]), _column(points, plot.y[0])
        (line,) = axes.plot(xs, ys, drawstyle="steps-post" if plot.steps else "default", **style)
        handles[name] = line
        if plot.baseline:
            axes.axhline(ys[0], color=style["color"], linestyle=":", linewidth=1)
        if has_intervals and name != plot.dashed:
            ends = _draw_intervals(axes, plot, points, style["color"], as_band=has_bands)
            if not has_bands and not plot.x_names:  # Side by side, or bars would hide each other.
                shift = min(_BAR_GAP, _MOST_SHIFT / len(lines)) * (at - (len(lines) - 1) / 2)
                beside = offset_copy(axes.transData, canvas.figure, shift, 0, "points")
                line.set_transform(beside)
                ends.set_transform(beside)
    if plot.level is not None:
        axes.axhline(plot.level, color="grey", linewidth=0.8)
    return handles


def _draw_intervals(
    axes: Axes, plot: Lines, points: list[Row], colour: Any, *, as_band: bool
) -> Artist:
    xs = _column(points, plot.x[0])
    low, high = _column(points, f"{plot.y[0]}_low"), _column(points, f"{plot.y[0]}_high")
    if as_band and len(points) > 1:
        return axes.fill_between(xs, low, high, color=colour, alpha=0.13, linewidth=0)
    some = slice(None, None, -(-len(points) // _MOST_BARS))
    return axes.vlines(xs[some], low[some], high[some], color=colour, alpha=0.4, linewidth=0.8)


def _name_points(canvas: Canvas, panels: list[Axes], named: list[tuple[float, str]]) -> None:
    """Ticks at the points, with their names moved apart as far as they need, on leading lines."""
    first, labels = panels[0], [legible(name, 36) for _, name in named]
    xs = np.array([x for x, _ in named], float)
    to_axes = first.transScale + first.transLimits
    first.autoscale_view()
    first.set_autoscalex_on(False)
    true = to_axes.transform(np.c_[xs, np.zeros_like(xs)])[:, 0]
    gaps = np.arange(len(xs)) * min(_NAME_GAP / (canvas.panel_width - 0.35), 1 / len(xs))
    moved = scipy.optimize.isotonic_regression(true - gaps).x.clip(0.01, 0.99 - gaps[-1]) + gaps
    ticks = to_axes.inverted().transform(np.c_[moved, np.zeros_like(xs)])[:, 0]
    for axes in panels:
        axes.set_xticks(ticks, labels, rotation=90)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.tick_params(axis="x", length=0, pad=8, labelbottom=axes in canvas.grid[-1])
        axes.grid(False, axis="x")
        for x, place in zip(true, moved, strict=True):
            axes.plot([x, x], [0, 1], color="#e8e8e8", lw=0.8, zorder=0, transform=axes.transAxes)
            if axes in canvas.grid[-1]:
                below = offset_copy(axes.transAxes, canvas.figure, 0, -6, "points")
                line = {"arrowstyle": "-", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
                axes.annotate("", (x, 0), (place, 0), axes.transAxes, below, arrowprops=line)
    canvas.add_height(fixed=0.062 * max(map(len, labels)))


def _scale(canvas: Canvas, plot: Lines, *, whole: bool) -> None:
    axes = canvas.grid[0, 0]  # The panels share their axes, so this sets them all.
    if whole:
        most = 6 if canvas.panel_width < 3 else 10
        axes.locator_params("x", nbins=most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    for name, axis, is_log in (("x", axes.xaxis, plot.log_x), ("y", axes.yaxis, plot.log_y)):
        if is_log:
            axes.set(**{f"{name}scale": "log"})
            low, high = axis.get_view_interval()
            within = (1.0,) if high > 100 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
            axis.set_major_locator(LogLocator(subs=tuple(within)))
            axis.set_major_formatter(lambda value, _: abbreviated(value))
            axis.set_minor_formatter(NullFormatter())
    if plot.share:
        axes.set(ylim=(-0.03, 1.03), yticks=np.linspace(0, 1, 6))


def _draw_heatmaps(canvas: Canvas, plot: charts.Heatmaps) -> None:
    xs = sorted({row[plot.x[0]] for row in plot.rows})
    y_names = {row[plot.y[0]]: plot.y_names(row) for row in plot.rows}
    ys = sorted(y_names)
    panels = canvas.panels(plot.rows, plot.panel)
    for axes, rows in panels.items():
        shares = np.full((len(ys), len(xs)), np.nan)
        for row in rows:
            shares[ys.index(row[plot.y[0]]), xs.index(row[plot.x[0]])] = row[plot.share[0]]
        x_edges, y_edges = np.arange(len(xs) + 1) - 0.5, np.arange(len(ys) + 1) - 0.5
        cells = axes.pcolormesh(x_edges, y_edges, shares, vmin=0, vmax=1)
        cells.set_edgecolor("face")  # or a PDF shows seams between them
        axes.grid(False)
    axes, width = canvas.grid[0, 0], canvas.panel_width
    names = [y_names[y] for y in ys]
    for axis, values, most in ((axes.xaxis, xs, 4 * width), (axes.yaxis, names, 8)):
        step = next(n for n in (1, 2, 5, 10, 20, 50, 100, len(values)) if len(values) <= n * most)
        axis.set_ticks(range(0, len(values), step), [str(value) for value in values[::step]])
    canvas.label(plot.x[1], plot.y[1])
    canvas.figure.colorbar(cells, ax=list(panels), label=plot.share[1], aspect=30, pad=0.02)


def _draw_histograms(canvas: Canvas, plot: charts.Histograms) -> None:
    handles = {}
    for axes, rows in canvas.panels(plot.rows, plot.panel, shared=False).items():
        for colour, (name, bins) in zip(COLOURS, grouped(rows, plot.line).items(), strict=False):
            edges = [bins[0]["from"], *_column(bins, "to")]
            handles[name] = axes.stairs(_column(bins, "count"), edges, color=colour)
        axes.set(title="", xlabel=canvas.wrapped(plot.panel(rows[0])), ylabel="count")
    canvas.legend(handles)


def _draw_bars(canvas: Canvas, plot: charts.TokenBars) -> None:
    bars = range(len(plot.rows))
    canvas.add_height(squeezable=0.04 * len(bars) + 0.2, fixed=0.5 + 0.1 * len(bars))
    axes = canvas.figure.subplots()
    axes.barh(bars, _column(plot.rows, plot.x[0]), color=COLOURS[0])
    axes.set_yticks(bars, [_token(row["token"], int(5 * canvas.width)) for row in plot.rows])
    axes.set(xlabel=plot.x[1], ylim=(len(bars) - 0.4, -0.6))
    axes.locator_params(axis="x", integer=True)
    axes.grid(False, axis="y")


def _draw_grids(canvas: Canvas, plot: charts.TokenGrids) -> None:
    grids, layers = grouped(plot.rows, plot.panel), max(row["layer"] for row in plot.rows) + 1
    count = len(grids)
    canvas.add_height(squeezable=0.15 * layers * count, fixed=(0.9 + 0.05 * layers) * count)
    panels = canvas.figure.subplots(count, squeeze=False)[:, 0]
    fitting = min(_GRID_COLUMNS, int(canvas.width / 0.75))
    for axes, (title, rows) in zip(panels, grids.items(), strict=True):
        columns = list(grouped(rows, lambda row: row["position"]).values())[-fitting:]
        scores = np.array([_column(cells, "score") for cells in columns]).T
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


def _column(rows: list[Row], name: str) -> list[float]:
    return [float("nan") if row[name] is None else float(row[name]) for row in rows]


_DRAW: dict[type, Callable[[Canvas, Any], None]] = {
    Lines: _draw_lines,
    charts.Heatmaps: _draw_heatmaps,
    charts.Histograms: _draw_histograms,
    charts.TokenBars: _draw_bars,
    charts.TokenGrids: _draw_grids,
}
