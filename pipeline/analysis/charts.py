"""The kinds of chart, and the report's sections that hold them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import TypeAlias

from pipeline.analysis.rows import Row

Axis: TypeAlias = tuple[str, str]  # a column, and its label
Name: TypeAlias = Callable[[Row], str]  # Rows with the same name are drawn together.

MOST_LINES, MOST_PANELS = 16, 24  # in one figure


@dataclass(frozen=True)
class Lines:
    """Columns that are named as `y` with _low and _high give each line its intervals."""

    rows: list[Row]
    x: Axis
    y: Axis
    line: Name
    panel: Name = field(default=lambda _: "")
    _: KW_ONLY
    log_x: bool = False
    log_y: bool = False
    share: bool = False  # y runs from 0 to 1
    steps: bool = False
    level: float | None = None  # of a line to read the others against
    ordered: str | None = None  # a column by which the lines are ordered, and coloured on a scale
    dashed: str | None = None  # the name of a line that sums up the others, and may lie on one
    baseline: str | None = None  # what to call each line's first value, which is drawn across
    joined: Name | None = None  # if each line is one point: those of one name are joined
    columns: int | None = None  # of panels, if their order calls for a number


@dataclass(frozen=True)
class Heatmaps:
    """A row is a cell, shaded by a share."""

    rows: list[Row]
    x: Axis
    y: Axis
    share: Axis
    panel: Name
    y_names: Name


@dataclass(frozen=True)
class Dots:
    """A row is a share `value` with its _low and _high, and any share `found` to set beside it."""

    rows: list[Row]
    name: Name  # of a dot's place on the vertical axis
    panel: Name
    legend: tuple[str, str]  # for the two


@dataclass(frozen=True)
class Matrices:
    """A row is a cell `from` one name `to` another, with a `share` and its _low and _high."""

    rows: list[Row]
    panel: Name
    order: list[str]  # of the names
    from_label: str
    to_label: str


@dataclass(frozen=True)
class Histograms:
    """A row is a bin, with the columns `from`, `to` and `count`."""

    rows: list[Row]
    line: Name
    panel: Name


@dataclass(frozen=True)
class TokenBars:
    """A row is a `token`, with its bar's length."""

    rows: list[Row]
    x: Axis


@dataclass(frozen=True)
class TokenGrids:
    """A row is a cell at a `layer` and a `token`'s `position`: `nearest`, shaded by its `score`."""

    rows: list[Row]
    panel: Name


Plot: TypeAlias = Lines | Dots | Matrices | Heatmaps | Histograms | TokenBars | TokenGrids


class Format(StrEnum):
    pdf = "pdf"
    png = "png"
    svg = "svg"


@dataclass(frozen=True)
class Output:
    """How a chart is saved."""

    width: float = 6.4  # inches
    height: float | None = None  # None suits it to the chart
    formats: tuple[Format, ...] = (Format.pdf, Format.png)


@dataclass(frozen=True)
class Chart:
    name: str  # of its files
    caption: str
    rows: list[Row]  # which its CSV holds
    plot: Plot
    output: Output = field(default_factory=Output)


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: list[Chart] = field(default_factory=list)
    table: list[Row] = field(default_factory=list)
    table_caption: str = ""
    table_name: str | None = None  # of its files, if it is also saved as LaTeX and Markdown
    folded: bool = False  # until the reader opens it
