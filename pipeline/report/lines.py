"""Draws a chart of lines."""

from itertools import cycle
from operator import itemgetter
from typing import Any

import matplotlib as mpl
import numpy as np
import scipy
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator
from matplotlib.transforms import ScaledTranslation, Transform

from pipeline.analysis.charts import MOST_LINES, MOST_PANELS, Lines
from pipeline.analysis.rows import Row, grouped
from pipeline.core.text import abbreviated
from pipeline.report.canvas import COLOURS, Canvas, Panel, column, legible

_MARKERS, _MOST_MARKERS = ["o", "s", "D", "^", "v"], 20
_MOST_BANDS = 3  # More would blur into one, and are drawn as bars.
_MOST_BARS = 12  # on one line
_BAR_GAP, _MOST_SHIFT = 1.3, 8  # points between the bars of neighbouring lines, and of all
_NAME_GAP = 0.17  # inches between the names along an axis


def draw_lines(canvas: Canvas, plot: Lines) -> None:
    by_panel = dict(list(grouped(plot.rows, plot.panel).items())[:MOST_PANELS])
    shown = [row for row in plot.rows if plot.panel(row) in by_panel]
    if plot.ordered:
        shown.sort(key=itemgetter(plot.ordered))
    styles = _styles(plot, list(grouped(shown, plot.line))[:MOST_LINES])
    panels = canvas.panels(list(by_panel), columns=plot.columns)
    handles: dict[str, Any] = {}
    for panel, rows in zip(panels, by_panel.values(), strict=True):
        handles |= _draw_panel(panel.axes, plot, rows, styles)
    whole = all(isinstance(row[plot.x[0]], int) for row in shown)
    _scale(panels[0], plot, whole=whole)
    canvas.label(panels, plot.x[1], plot.y[1])
    if plot.x_names:
        _name_points(canvas, panels, sorted({(r[plot.x[0]], plot.x_names(r)) for r in shown}))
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
    axes: Axes, plot: Lines, rows: list[Row], styles: dict[str, dict[str, Any]]
) -> dict[str, Line2D]:
    lines = {name: points for name, points in grouped(rows, plot.line).items() if name in styles}
    has_bands = len(styles) <= _MOST_BANDS and not plot.x_names
    has_intervals, handles = f"{plot.y[0]}_low" in rows[0], {}
    for at, (name, unsorted) in enumerate(lines.items()):
        points, style = sorted(unsorted, key=lambda row: row[plot.x[0]]), styles[name]
        xs, ys = column(points, plot.x[0]), column(points, plot.y[0])
        (line,) = axes.plot(
            xs,
            ys,
            drawstyle="steps-post" if plot.steps else "default",
            **style,
        )
        handles[name] = line
        if plot.baseline:
            axes.axhline(ys[0], color=style["color"], linestyle=":", linewidth=1)
        if has_intervals and name != plot.dashed:
            ends = _draw_intervals(axes, plot, points, style["color"], as_band=has_bands)
            if not has_bands and not plot.x_names:  # Side by side, or bars would hide each other.
                gap = min(_BAR_GAP, _MOST_SHIFT / len(lines))
                for artist in (line, ends):
                    artist.set_transform(
                        _shifted(axes.transData, axes, gap * (at - (len(lines) - 1) / 2), 0)
                    )
    if plot.level is not None:
        axes.axhline(plot.level, color="grey", linewidth=0.8)
    return handles


def _draw_intervals(
    axes: Axes, plot: Lines, points: list[Row], colour: Any, *, as_band: bool
) -> Artist:
    xs, low, high = (
        column(points, n) for n in (plot.x[0], f"{plot.y[0]}_low", f"{plot.y[0]}_high")
    )
    if as_band and len(points) > 1:
        return axes.fill_between(xs, low, high, color=colour, alpha=0.13, linewidth=0)
    some = slice(None, None, -(-len(points) // _MOST_BARS))
    return axes.vlines(xs[some], low[some], high[some], color=colour, alpha=0.4, linewidth=0.8)


def _shifted(transform: Transform, axes: Axes, x: float, y: float) -> Transform:
    """By so many points."""
    return transform + ScaledTranslation(x / 72, y / 72, axes.figure.dpi_scale_trans)


def _name_points(canvas: Canvas, panels: list[Panel], named: list[tuple[float, str]]) -> None:
    """Ticks at the points, with their names moved apart as far as they need, on leading lines."""
    first, labels = panels[0].axes, [legible(name, 36) for _, name in named]
    xs = np.array([x for x, _ in named], float)
    to_axes = first.transScale + first.transLimits
    first.autoscale_view()
    first.set_autoscalex_on(False)
    true = to_axes.transform(np.c_[xs, np.zeros_like(xs)])[:, 0]
    gaps = np.arange(len(xs)) * min(_NAME_GAP / (panels[0].width - 0.35), 1 / len(xs))
    moved = scipy.optimize.isotonic_regression(true - gaps).x.clip(0.01, 0.99 - gaps[-1]) + gaps
    ticks = to_axes.inverted().transform(np.c_[moved, np.zeros_like(xs)])[:, 0]
    for panel in panels:
        axes = panel.axes
        axes.set_xticks(ticks, labels, rotation=90)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.tick_params(axis="x", length=0, pad=8, labelbottom=panel.is_lowest)
        axes.grid(False, axis="x")
        for x, place in zip(true, moved, strict=True):
            axes.plot([x, x], [0, 1], color="#e8e8e8", lw=0.8, zorder=0, transform=axes.transAxes)
            if panel.is_lowest:
                below = _shifted(axes.transAxes, axes, 0, -6)
                line = {"arrowstyle": "-", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
                axes.annotate("", (x, 0), (place, 0), axes.transAxes, below, arrowprops=line)
    canvas.add_height(fixed=0.062 * max(map(len, labels)))


def _scale(panel: Panel, plot: Lines, *, whole: bool) -> None:
    """The panels share their axes, so this sets them all."""
    axes = panel.axes
    if whole:
        most = 6 if panel.width < 3 else 10
        axes.xaxis.set_major_locator(
            MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        )
    for axis, name, is_log in (
        (axes.xaxis, "xscale", plot.log_x),
        (axes.yaxis, "yscale", plot.log_y),
    ):
        if is_log:
            axes.set(**{name: "log"})
            low, high = axis.get_view_interval()
            within = (1.0,) if high > 100 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
            axis.set_major_locator(LogLocator(subs=tuple(within)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: abbreviated(value)))
            axis.set_minor_formatter(NullFormatter())
    if plot.share:
        axes.set(ylim=(-0.03, 1.03), yticks=np.linspace(0, 1, 6))
