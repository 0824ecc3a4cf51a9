"""What all charts share: their style, their grid of panels, and text that the font can show."""

import logging
import textwrap
from collections.abc import Mapping
from itertools import islice
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from pipeline.analysis.charts import MOST_PANELS, Chart, Name
from pipeline.analysis.rows import Row, grouped
from pipeline.core.text import printable

log = logging.getLogger(__name__)

_COLUMNS = {3: 3, 4: 2, 5: 3, 6: 3, 9: 3}  # for so many panels, to leave few gaps
_NARROWEST_PANEL, _LINE = 1.5, 0.13  # inches. The second is a line of a title.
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
        "lines.linewidth": 1.2,
        "lines.markersize": 3.2,
        "lines.markeredgewidth": 0.8,
        "lines.scale_dashes": False,
        "pdf.fonttype": 42,  # journals refuse Type 3
        "svg.hashsalt": "",  # for the same file each time
    }


class Canvas:
    def __init__(self, chart: Chart) -> None:
        self._name, self._output = chart.name, chart.output
        self.width = self.panel_width = chart.output.width  # inches, and roughly for a panel
        self.figure = Figure((self.width, 1), dpi=200, layout="constrained")
        self._squeezable = self._fixed = 0.0

    def add_height(self, *, squeezable: float = 0.0, fixed: float = 0.0) -> None:
        self._squeezable += squeezable
        self._fixed += fixed

    def panels(
        self,
        rows: list[Row],
        title: Name,
        *,
        shared: bool = True,
        columns: int | None = None,
        height: float | None = None,
    ) -> dict[Axes, list[Row]]:
        """A panel for each title, with its rows. They stand in `grid`, which may end in gaps."""
        titles = dict(islice(grouped(rows, title).items(), MOST_PANELS))
        self.titles, count = set(titles), len(titles)
        fitting = max(int(self.width / _NARROWEST_PANEL), 1)
        columns = min(columns or _COLUMNS.get(count, 4), fitting, count)
        down, self.panel_width = -(-count // columns), self.width / columns
        height = height or min(max(0.75 * self.panel_width, 1.5), 2.6 if down == 1 else 1.95)
        self.add_height(squeezable=down * height, fixed=0.45 + 0.3 * (down == 1))
        self.grid = self.figure.subplots(down, columns, sharex=shared, sharey=shared, squeeze=False)
        panels = list(self.grid.flat[:count])
        for empty in self.grid.flat[count:]:
            empty.set_axis_off()
        fitted = [_fitted(text, int(14.5 * (self.panel_width - 0.2))) for text in titles]
        self.add_height(fixed=_LINE * down * max(text.count("\n") for text in fitted))
        for axes, text in zip(panels, fitted, strict=True):
            axes.set_title(text)
        for axes in panels[-columns:]:
            axes.tick_params(labelbottom=True)
        return dict(zip(panels, titles.values(), strict=True))

    def wrapped(self, label: str) -> str:
        return textwrap.fill(label, int(14 * self.panel_width))

    def label(self, x: str, y: str) -> None:
        for axes in self.grid[-1]:
            axes.set_xlabel(self.wrapped(x))
        if len(self.grid) > (1 if self._output.height else 2):  # Each row may be too low for it.
            self.figure.supylabel(y)
        else:
            for axes in self.grid[:, 0]:
                axes.set_ylabel(y)

    def legend(self, handles: Mapping[str, Any]) -> None:
        """In the grid's last place if that is empty and large enough, and else below the grid."""
        last, room = self.grid[-1, -1], int(15.5 * self.width)  # in characters
        artists, labels = list(handles.values()), [legible(name, room - 10) for name in handles]
        longest = max(map(len, labels))
        if not last.axison and len(labels) <= 7 and longest + 5 <= 15 * self.panel_width:
            last.legend(artists, labels, loc="center").set_in_layout(False)
            return
        rows = -(-len(labels) // max(room // (longest + 7), 1))
        self.add_height(fixed=0.17 * rows + 0.1)
        columns = -(-len(labels) // rows)
        self.figure.legend(artists, labels, loc="outside lower center", ncols=columns)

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
    font = get_font(findfont("DejaVu Sans"))
    shown = "".join(c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in printable(text))
    return shown if len(shown) <= most else f"{shown[: most // 2]}…{shown[1 - most // 2 :]}"


def _fitted(title: str, room: int) -> str:
    """In up to three lines of so many characters, broken at its last comma if that is enough."""
    whole = legible(title, int(2.5 * room))
    halves = whole.rsplit(", ", 1) if len(whole) > room else [whole]
    return "\n".join(halves if max(map(len, halves)) <= room else textwrap.wrap(whole, room))
