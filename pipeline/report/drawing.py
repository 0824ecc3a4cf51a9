"""Draws each kind of chart."""

import io
from collections.abc import Callable
from itertools import cycle
from operator import itemgetter
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import offset_copy

from pipeline.analysis import charts
from pipeline.analysis.charts import MOST_LINES, Chart, Format, Lines
from pipeline.analysis.rows import Named, Row, grouped
from pipeline.core.text import abbreviated, visible
from pipeline.report.canvas import Canvas, legible, style
from pipeline.report.names import HUES, MARKERS
from pipeline.report.wording import Estimate

_COLOURS = [middle for _, middle, _ in HUES]
_DASHES = ("-", (0, (3.5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))  # for the lines of one model
_MOST_MARKERS = 20  # on one line
_MOST_BANDS = 3  # More would blur into one, and are drawn as bars.
_MOST_BARS = 12  # on one line
_BAR_GAP = 1.6  # points between the bars of neighbouring lines
_BARS_SHARE = 0.62  # of the room between two values of x, which their bars may take
_POINT: Row = {"linestyle": "", "markersize": 4.4}  # a marker that stands alone
_CELL_WIDTH = 0.62  # inches, for a percentage with its interval
_LOG_TICKS = (tuple(range(1, 10)), (1, 2, 5), (1, 3))  # in a decade, if there is room for them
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
    shown = [row for row in plot.rows if plot.panel(row) in canvas.titles]
    if plot.ordered:
        shown.sort(key=itemgetter(plot.ordered))
    lines = dict(list(grouped(shown, plot.line).items())[:MOST_LINES])
    own = _styles({n: lines[n] for n in lines if n != plot.dashed}, ordered=bool(plot.ordered))
    longest = max(map(len, grouped(shown, lambda row: (plot.panel(row), plot.line(row))).values()))
    marks = _POINT if plot.joined else {"marker": ""} if longest > _MOST_MARKERS else {}
    dashed = {"color": "black", "linestyle": "--", "zorder": 3}
    styles = {name: own[name] | marks if name in own else dashed for name in lines}
    for axes, rows in panels.items():
        _draw_panel(canvas, axes, plot, rows, styles)
    _scale(canvas, plot, shown)
    canvas.label(plot.x[1], plot.y[1])
    legend = {name: Line2D([], [], **style) for name, style in styles.items()}
    if plot.baseline:
        legend[plot.baseline] = Line2D([], [], color="grey", linestyle=":")
    canvas.legend(legend)


def _styles(own: dict[str, list[Row]], *, ordered: bool = False) -> dict[str, dict[str, Any]]:
    """A line that stands for a condition or a model has its colour. Others keep clear of those."""
    models = [row.get("model") for rows in own.values() for row in rows]
    hues = {model.look["hue"] for model in models if isinstance(model, Named)}
    styles: list[dict[str, Any]]
    if ordered:
        scale = mpl.colormaps["viridis"](np.linspace(0, 0.85, len(own)))
        styles = [{"color": c, "marker": m} for c, m in zip(scale, cycle(MARKERS), strict=False)]
    elif owners := _owners(own, "condition") or _owners(own, "model"):
        styles = [_own_style(each, owners[:at].count(each)) for at, each in enumerate(owners)]
    else:
        is_alone = len(set(models)) == 1
        order = sorted(range(len(HUES)), key=lambda hue: (hue in hues) != is_alone)
        looks = zip(own, cycle(order), cycle(MARKERS), strict=False)
        styles = [{"color": _COLOURS[hue], "marker": marker} for _, hue, marker in looks]
    return dict(zip(own, styles, strict=True))


def _owners(lines: dict[str, list[Row]], field: str) -> list[Named]:
    """Each line's one value of the field, if that tells the lines apart."""
    values = [value for rows in lines.values() for value in {row.get(field) for row in rows}]
    named = [value for value in values if isinstance(value, Named)]
    is_telling = len(named) == len(values) == len(lines) and len(set(named)) >= min(len(lines), 2)
    return named if is_telling else []


def _own_style(owner: Named, variant: int) -> dict[str, Any]:
    """A model's second line in a figure, as in another precision, is dashed and hollow."""
    style = {"color": owner.look["colour"], "marker": owner.look["marker"]}
    hollow = {"markerfacecolor": "white"} if variant else {}
    return style | hollow | {"linestyle": _DASHES[variant % len(_DASHES)]}


def _draw_panel(
    canvas: Canvas, axes: Axes, plot: Lines, rows: list[Row], styles: dict[str, dict[str, Any]]
) -> None:
    x, y = plot.x[0], plot.y[0]
    every = _column(rows, x)
    # An ε of 0 has no place on a log axis. An interval that ends there runs off its foot.
    rows = sorted((r for r in rows if r[y] or not (plot.share and plot.log_y)), key=itemgetter(x))
    by_name = grouped(rows, plot.line)
    lines = {name: by_name[name] for name in styles if name in by_name}
    places = len(grouped(rows, itemgetter(x)))
    has_bands = (len(styles) <= _MOST_BANDS or plot.ordered) and places > 1 and not plot.joined
    for points in grouped(rows, plot.joined).values() if plot.joined else ():
        axes.plot(_column(points, x), _column(points, y), color="#b8b8b8", linewidth=0.9, zorder=1)
    for name, points in lines.items():
        xs, ys, style = _column(points, x), _column(points, y), styles[name]
        drawn = axes.plot(xs, ys, drawstyle="steps-post" if plot.steps else "default", **style)
        if plot.baseline:
            axes.axhline(ys[0], color=style["color"], linestyle=":", linewidth=1)
        if f"{y}_low" not in points[0] or name == plot.dashed:
            continue
        low, high = _column(points, f"{y}_low"), _column(points, f"{y}_high")
        if has_bands:
            axes.fill_between(xs, low, high, color=style["color"], alpha=0.13, linewidth=0)
            continue
        some = slice(None, None, -(-len(points) // _MOST_BARS))
        bars = axes.vlines(xs[some], low[some], high[some], style["color"], alpha=0.6, lw=0.7)
        # Side by side, or the bars at one x would hide each other.
        beside = [n for n in lines if not plot.joined or lines[n][0][x] == points[0][x]]
        room = 72 * (canvas.panel_width - 0.4) / min(places, _MOST_BARS)
        gap = 3 * _BAR_GAP if plot.joined else min(_BAR_GAP, _BARS_SHARE * room / len(beside))
        shift = gap * (beside.index(name) - (len(beside) - 1) / 2)
        for artist in (*drawn, bars):
            artist.set_transform(offset_copy(axes.transData, canvas.figure, shift, 0, "points"))
    axes.update_datalim([(min(every), 0), (max(every), 0)], updatey=False)
    if plot.level is not None:
        axes.axhline(plot.level, color="grey", linewidth=0.8)


def _scale(canvas: Canvas, plot: Lines, rows: list[Row]) -> None:
    axes = canvas.grid[0, 0]  # The panels share their axes, so this sets them all.
    if all(isinstance(row[plot.x[0]], int) for row in rows):
        most = 6 if canvas.panel_width < 3 else 12
        axes.locator_params("x", nbins=most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    xs = sorted({row[plot.x[0]] for row in rows})
    has_zero = plot.log_x and len(xs) > 1 and xs[0] == 0
    for each in canvas.grid.flat if plot.joined else ():
        each.set_xmargin(0.1)
    if has_zero:  # as training's step 0, which stands a little to the left of the next
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(xs[1])), linscale=0.5)
    elif plot.log_x:
        axes.set_xscale("log")
    if plot.log_y:
        axes.set_yscale("log")
    if plot.share and plot.log_y:
        least = min((row[plot.y[0]] for row in rows if row[plot.y[0]]), default=0.1)
        axes.set_ylim(least / 2, 1.1)
    elif plot.share:
        axes.set(ylim=(-0.03, 1.03), yticks=np.linspace(0, 1, 6))
    for axis, is_log in ((axes.xaxis, plot.log_x), (axes.yaxis, plot.log_y)):
        if is_log and has_zero and axis is axes.xaxis:
            axis.set_major_formatter(lambda value, _: abbreviated(value))
        elif is_log:
            low, high = axis.get_view_interval()
            room = 2.6 * (canvas.panel_width - 0.35) if axis is axes.xaxis else 11  # in labels
            closest = {subs: np.diff(np.log10([*subs, 10])).min() for subs in _LOG_TICKS}
            fitting = (subs for subs, gap in closest.items() if np.log10(high / low) <= room * gap)
            axis.set_major_locator(LogLocator(subs=next(fitting, (1,))))
            if axis is axes.xaxis and sum(low <= x <= high for x in axis.get_majorticklocs()) < 2:
                axis.set_ticks([xs[0], xs[-1]])
            axis.set_major_formatter(lambda value, _: abbreviated(value))
            axis.set_minor_formatter(NullFormatter())
    if plot.share:
        axes.yaxis.set_major_formatter(_percent)


def _percent(share: float, _: object) -> str:
    return f"{100 * share:.3g}%"


def _draw_dots(canvas: Canvas, plot: charts.Dots) -> None:
    names = grouped(plot.rows, plot.name)
    styles, columns = _styles(names), 2 if canvas.width >= 4.5 else 1
    panels = canvas.panels(plot.rows, plot.panel, columns=columns, height=0.15 * len(names) + 0.3)
    mark: Row = {"color": "black", "marker": "|", "markersize": 7, "linestyle": ""}
    for axes, rows in panels.items():
        for name, own in grouped(rows, plot.name).items():
            y, style = [list(names).index(name)], styles[name] | _POINT
            axes.hlines(y, _column(own, "value_low"), _column(own, "value_high"), style["color"])
            axes.plot(_column(own, "value"), y, **style)
            axes.plot(_column(own, "found"), y, **mark)
    axes = canvas.grid[0, 0]
    axes.set_yticks(range(len(names)), [legible(name, 28) for name in names])
    axes.set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(_percent)
    handles = Line2D([], [], color="grey", marker="o"), Line2D([], [], **mark)
    canvas.legend(dict(zip(plot.legend, handles, strict=True)))


def _draw_matrices(canvas: Canvas, plot: charts.Matrices) -> None:
    ys, xs = (
        [n for n in plot.order if n in grouped(plot.rows, itemgetter(s))] for s in ("from", "to")
    )
    columns = 2 if len(xs) * _CELL_WIDTH + 0.6 < canvas.width / 2 else 1
    panels = canvas.panels(plot.rows, plot.panel, columns=columns, height=0.24 * len(ys) + 0.35)
    room = (canvas.panel_width - 1.2 / columns) / len(xs)  # inches for a cell
    for axes, rows in panels.items():
        shares = np.full((len(ys), len(xs)), np.nan)
        for row in (each for each in rows if each["share"] is not None):
            y, x = ys.index(row["from"]), xs.index(row["to"])
            shares[y, x], text = row["share"], f"{100 * row['share']:.0f}"
            text += f" ({Estimate.of(row, 'share').interval})" * (room >= _CELL_WIDTH)
            ink = "white" if row["share"] > 0.65 else "black"
            axes.text(x, y, text, ha="center", va="center", size=7, color=ink)
        edges = np.arange(len(xs) + 1) - 0.5, np.arange(len(ys) + 1) - 0.5
        axes.pcolormesh(*edges, shares, cmap="Greens", vmin=-0.08, vmax=1, edgecolors="white")
        labels = [legible(name, 24) for name in xs]
        slant: Any = {"rotation": 20, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(
            range(len(xs)), labels, **slant if max(map(len, labels)) > 15 * room else {}
        )
        axes.set_yticks(range(len(ys)), [legible(name, 24) for name in ys])
        axes.set_ylim(len(ys) - 0.5, -0.5)
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
        axes.grid(False)
    canvas.add_height(fixed=0.2)
    canvas.label(plot.to_label, plot.from_label)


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
    bar = canvas.figure.colorbar(cells, ax=list(panels), label=plot.share[1], aspect=30, pad=0.02)
    bar.ax.yaxis.set_major_formatter(_percent)


def _draw_histograms(canvas: Canvas, plot: charts.Histograms) -> None:
    handles = {}
    for axes, rows in canvas.panels(plot.rows, plot.panel, shared=False).items():
        for colour, (name, bins) in zip(_COLOURS, grouped(rows, plot.line).items(), strict=False):
            edges = [bins[0]["from"], *_column(bins, "to")]
            handles[name] = axes.stairs(_column(bins, "count"), edges, color=colour)
        axes.set(title="", xlabel=canvas.wrapped(plot.panel(rows[0])), ylabel="count")
    canvas.legend(handles)


def _draw_bars(canvas: Canvas, plot: charts.TokenBars) -> None:
    bars = range(len(plot.rows))
    canvas.add_height(squeezable=0.04 * len(bars) + 0.2, fixed=0.5 + 0.1 * len(bars))
    axes = canvas.figure.subplots()
    axes.barh(bars, _column(plot.rows, plot.x[0]), color=_COLOURS[0])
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
    charts.Dots: _draw_dots,
    charts.Matrices: _draw_matrices,
    charts.Heatmaps: _draw_heatmaps,
    charts.Histograms: _draw_histograms,
    charts.TokenBars: _draw_bars,
    charts.TokenGrids: _draw_grids,
}
