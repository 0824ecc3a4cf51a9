"""A table's cells as text, and the table as LaTeX and as Markdown."""

from typing import Any

from pipeline.analysis.rows import Named, Row, label_of
from pipeline.core.text import Numeral, latex, markdown, plain, rounded, visible

_EXACT = ("prompt", "state", "target", "first_reading")  # columns whose white space matters
_LONGEST_CELL = 40  # characters. A longer text is wrapped.


def cell(column: str, value: Any) -> tuple[str, str]:
    """A cell's class on the page, and its text."""
    is_own, value = not isinstance(value, Named), plain(label_of(value))
    if isinstance(value, list):
        return "exact long", " ".join(visible(str(item)) for item in value)
    if column in _EXACT and is_own and isinstance(value, str | None):
        value = value or ""
        shown = visible(value if len(value) <= 300 else f"{value[:150]}…{value[-150:]}")
        return "exact long" if len(shown) > 20 else "exact", shown
    if isinstance(value, Numeral):
        return "number", value
    if isinstance(value, str):
        return "prose" if len(value) > _LONGEST_CELL else "", value
    if isinstance(value, float):
        return "number", rounded(value)
    return "number", "" if value is None else f"{value:,}" if type(value) is int else str(value)


def as_latex(table: list[Row], caption: str, name: str = "table") -> str:
    """A float that needs no package. It takes booktabs' rules if the document has them, and
    shrinks to the width of the line if it has graphicx.
    """
    is_number, (names, *rows) = _texts(table)
    kinds = (
        "r" if number else r"p{0.45\linewidth}" if max(map(len, cells)) > _LONGEST_CELL else "l"
        for number, *cells in zip(is_number, *rows, strict=True)
    )
    lines = [
        r"\begin{table}",
        r"\providecommand{\toprule}{\hline}",
        r"\providecommand{\midrule}{\hline}",
        r"\providecommand{\bottomrule}{\hline}",
        r"\providecommand{\resizebox}[3]{\makebox[#1]{#3}}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{latex(caption)}}}\label{{tab:reach-{name.replace('_', '-')}}}\smallskip",
        rf"\sbox0{{\begin{{tabular}}{{@{{}}{''.join(kinds)}@{{}}}}",
        r"\toprule",
        _latex_row(names),
        r"\midrule",
        *map(_latex_row, rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def as_markdown(table: list[Row], caption: str) -> str:
    is_number, texts = _texts(table)
    lines = [[markdown(with_interval(text)) for text in line] for line in texts]
    lines.insert(1, ["---:" if number else "---" for number in is_number])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{markdown(caption)}\n"


def _texts(table: list[Row]) -> tuple[list[bool], list[list[str]]]:
    """Which columns hold numbers, and the rows under the columns' names."""
    is_number = [cell(*each)[0] == "number" for each in table[0].items()]
    rows = [[cell(*each)[1] for each in row.items()] for row in table]
    return is_number, [[name.replace("_", " ") for name in table[0]], *rows]


def _latex_row(cells: list[str]) -> str:
    """Intervals stand in a smaller row below."""
    row = " & ".join(map(latex, cells)) + r" \\"
    intervals = (getattr(text, "interval", "") for text in cells)
    below = [each and rf"{{\tiny {latex(each)}}}" for each in intervals]
    return f"{row}[-3pt]\n{' & '.join(below)}" + r" \\[1pt]" if any(below) else row


def with_interval(text: str) -> str:
    interval = getattr(text, "interval", "")
    return Numeral(f"{text} ({interval})") if interval else text
