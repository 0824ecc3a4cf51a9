"""The look of every figure."""

import io
from collections.abc import Callable, Mapping
from functools import cache
from itertools import cycle
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pipeline.report.parts import Chart, Row, grouped
from pipeline.text import printable

MOST_LINES, MOST_PANELS = 16, 6
WIDTH = 6.4  # inches

# Okabe and Ito's, which readers with any colour vision can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS, _MOST_MARKERS = "osD^v", 30
_MOST_BANDS = 3  # More would blur into one, and are drawn as bars.
_STYLE: Any = {
    "text.parse_math": False,  # or $x$ in a label would be typeset
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # journals refuse Type 3
}


def render(chart: Chart) -> dict[str, bytes]:
    """The chart's files, by their suffix."""
    files = {}
    with mpl.rc_context():
        mpl.rcdefaults()  # The user's own settings might ask for LaTeX.
        mpl.rcParams.update(_STYLE)
        figure = Figure((WIDTH, 3.8), dpi=180, layout="constrained")
        chart.draw(figure)
        for suffix, metadata in (("png", None), ("pdf", {"CreationDate": None})):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=metadata)
            files[suffix] = buffer.getvalue()
            figure.set_layout_engine("none")  # Once is enough, and it is most of the time.
    return files


def legible(text: str, most: int = 60) -> str:
    """With escapes for the characters that the font lacks, and cut in the middle if it is long."""
    shown = "".join(c if ord(c) in _glyphs() else ascii(c)[1:-1] for c in printable(text))
    return shown if len(shown) <= most else f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"


def line_chart(
    rows: list[Row],
    x: tuple[str, str],  # a column, and its axis's label
    y: tuple[str, str],
    line: Callable[[Row], str],
    panel: Callable[[Row], str] = lambda _: "",
    *,
    log_x: bool = False,
    log_y: bool = False,
    share: bool = False,
    steps: bool = False,
    level: float | None = None,  # of a line to read the others against
) -> Callable[[Figure], None]:
    """Columns that are named as `y` with _low and _high give each line its intervals."""

    def draw(figure: Figure) -> None:
        panels = list(grouped(rows, panel).items())[:MOST_PANELS]
        names = list(grouped([row for _, part in panels for row in part], line))[:MOST_LINES]
        looks = dict(zip(names, zip(cycle(COLOURS), cycle(_MARKERS)), strict=False))
        handles = {}
        for axes, (title, part) in zip(panel_grid(figure, len(panels)), panels, strict=True):
            lines = {name: each for name, each in grouped(part, line).items() if name in looks}
            for name, points in lines.items():
                points = sorted(points, key=lambda row: row[x[0]])
                xs, (colour, marker) = _column(points, x[0]), looks[name]
                look: Any = {"drawstyle": "steps-post" if steps else "default"}
                look["marker"] = marker if len(points) <= _MOST_MARKERS else None
                (handles[name],) = axes.plot(xs, _column(points, y[0]), color=colour, **look)
                if f"{y[0]}_low" in points[0]:
                    low, high = (_column(points, f"{y[0]}_{end}") for end in ("low", "high"))
                    if len(names) <= _MOST_BANDS and len(points) > 1:
                        axes.fill_between(xs, low, high, color=colour, alpha=0.12, linewidth=0)
                    else:
                        axes.vlines(xs, low, high, color=colour, alpha=0.3, linewidth=1.5)
            if level is not None:
                axes.axhline(level, color="grey", linewidth=0.8)
            axes.set(title=legible(title, 70 if len(panels) == 1 else 38), xlabel=x[1])
            axes.set_ylabel(y[1] if axes.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
            _scale(axes, log_x, log_y, whole=all(isinstance(row[x[0]], int) for row in part))
            if share:
                axes.set_ylim(-0.03, 1.03)
        legend(figure, {name: handles[name] for name in names})

    return draw


def panel_grid(figure: Figure, count: int, *, sharey: bool = True) -> list[Axes]:
    columns = min(count, 2)
    rows = -(-count // columns)
    figure.set_figheight(3.5 if count == 1 else 2.6 * rows)
    grid = figure.subplots(rows, columns, sharey=sharey, squeeze=False).ravel().tolist()
    for spare in grid[count:]:
        spare.remove()
    return list(grid[:count])


def legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    labels = [legible(name, 80) for name in handles]
    columns = max(min(84 // (max(map(len, labels)) + 8), len(labels)), 1)
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(labels) // columns) + 0.1)
    figure.legend(list(handles.values()), labels, loc="outside lower center", ncols=columns)


def _scale(axes: Axes, log_x: bool, log_y: bool, *, whole: bool) -> None:
    if whole:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    for axis, name, wanted in ((axes.xaxis, "xscale", log_x), (axes.yaxis, "yscale", log_y)):
        if wanted:
            axes.set(**{name: "log"})
            low, high = axis.get_view_interval()
            within = (1.0,) if high > 100 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
            axis.set_major_locator(LogLocator(subs=tuple(within)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: _short(value)))
            axis.set_minor_formatter(NullFormatter())


def _short(value: float) -> str:
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{unit}"
    return f"{value:g}"


def _column(rows: list[Row], name: str) -> list[float]:
    return [float("nan") if row[name] is None else float(row[name]) for row in rows]


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(get_font(findfont("DejaVu Sans")).get_charmap())
