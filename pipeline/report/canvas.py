"""What all charts share: their style, their grid of panels, and text that the font can show."""

import logging
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from pipeline.analysis.charts import Chart
from pipeline.core.text import printable

log = logging.getLogger(__name__)

# Okabe and Ito's, which readers with any colour vision can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_COLUMNS = {3: 3, 4: 2, 5: 3, 6: 3, 9: 3}  # for so many panels, to leave few gaps
_NARROWEST_PANEL = 1.5  # inches
_LEAST_SHARE = 0.55  # of its natural height, to which a figure can be squeezed


def style(width: float) -> Any:
    """Text keeps a size for print, so a figure is made at the width at which it will stand."""
    size = 9 if width >= 4.5 else 8
    return {
        "text.parse_math": False,  # or $x$ in a label would be typeset
        "font.size": size,
        "axes.titlesize": size,
        "figure.labelsize": size,
        "xtick.labelsize": size - 1,
        "ytick.labelsize": size - 1,
        "legend.fontsize": size - 1,
        "legend.frameon": False,
        "legend.columnspacing": 1.4,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#e8e8e8",
        "lines.linewidth": 1.3,
        "lines.markersize": 3.5,
        "pdf.fonttype": 42,  # journals refuse Type 3
        "svg.hashsalt": "",  # for the same file each time
    }


@dataclass(frozen=True)
class Panel:
    axes: Axes
    is_first: bool  # of its row
    is_lowest: bool  # stands in the last row
    width: float  # roughly, in inches


class Canvas:
    def __init__(self, chart: Chart) -> None:
        self._name, self._output = chart.name, chart.output
        self.width = chart.output.width
        self.figure = Figure((self.width, 1), dpi=200, layout="constrained")
        self._squeezable = self._fixed = 0.0
        self._spare: tuple[Axes, float] | None = None  # an empty place in the grid, and its width

    def add_height(self, *, squeezable: float = 0.0, fixed: float = 0.0) -> None:
        self._squeezable += squeezable
        self._fixed += fixed

    def panels(
        self, titles: list[str], *, shared: bool = True, columns: int | None = None
    ) -> list[Panel]:
        count = len(titles)
        fitting = max(int(self.width / _NARROWEST_PANEL), 1)
        columns = min(columns or min(_COLUMNS.get(count, 4), fitting), count)
        rows, width = -(-count // columns), self.width / columns
        self.add_height(
            squeezable=rows * min(max(0.75 * width, 1.5), 2.6), fixed=0.45 + 0.3 * (rows == 1)
        )
        grid = self.figure.subplots(rows, columns, sharex=shared, sharey=shared, squeeze=False)
        for spare in grid.flat[count:]:
            spare.set_axis_off()
            self._spare = spare, width
        panels = []
        for at, (axes, title) in enumerate(zip(grid.flat, titles, strict=False)):
            axes.set_title(_fitted(title, int(14.5 * (width - 0.2))))
            panels.append(Panel(axes, at % columns == 0, at >= (rows - 1) * columns, width))
            if at + columns >= count:
                axes.tick_params(labelbottom=True)
        return panels

    def label(self, panels: list[Panel], x: str, y: str) -> None:
        for panel in panels:
            if panel.is_lowest:
                panel.axes.set_xlabel(textwrap.fill(x, int(14 * panel.width)))
        firsts = [panel for panel in panels if panel.is_first]
        if len(firsts) > (1 if self._output.height else 2):  # Each row may be too low for it.
            self.figure.supylabel(y)
        else:
            for panel in firsts:
                panel.axes.set_ylabel(y)

    def legend(self, handles: Mapping[str, Any]) -> None:
        room = int(15.5 * self.width)  # characters
        labels = [legible(name, room - 10) for name in handles]
        if self._spare and len(labels) <= 7 and max(map(len, labels)) + 5 <= 14 * self._spare[1]:
            legend = self._spare[0].legend(list(handles.values()), labels, loc="center")
            legend.set_in_layout(False)
            return
        rows = -(-len(labels) // max(room // (max(map(len, labels)) + 7), 1))
        self.add_height(fixed=0.17 * rows + 0.1)
        columns = -(-len(labels) // rows)
        self.figure.legend(
            list(handles.values()), labels, loc="outside lower center", ncols=columns
        )

    def finish(self) -> Figure:
        wanted = self._output.height or self._squeezable + self._fixed
        least = _LEAST_SHARE * self._squeezable + self._fixed
        if wanted < least:
            log.warning(
                "The figure %s is %.1f inches high, as less would not hold it.", self._name, least
            )
        self.figure.set_figheight(max(wanted, least))
        return self.figure


def legible(text: str, most: int = 60) -> str:
    """With escapes for the characters that the font lacks, and cut in the middle if it is long."""
    shown = "".join(c if ord(c) in _glyphs() else ascii(c)[1:-1] for c in printable(text))
    return shown if len(shown) <= most else f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"


def _fitted(title: str, room: int) -> str:
    """In two lines, broken at its last comma, if it has more characters than there is room for."""
    lines = title.rsplit(", ", 1) if len(title) > room else [title]
    return "\n".join(legible(line, room) for line in lines)


def column(rows: list[dict[str, Any]], name: str) -> list[float]:
    return [float("nan") if row[name] is None else float(row[name]) for row in rows]


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(get_font(findfont("DejaVu Sans")).get_charmap())
