"""States and prompts are arbitrary text. These keep them text, wherever they are shown."""

import csv
import html
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any, TextIO

_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"{\ttfamily\char34}",
    "[": "{[}",  # After the end of a table's row, these two would be its options.
    "*": "{*}",
    "ε": r"$\varepsilon$",
    "±": r"$\pm$",
    "…": r"\ldots{}",
    "\N{EN DASH}": r"\textendash{}",
    "\N{OPEN BOX}": r"\allowbreak\textvisiblespace{}",
}


class Numeral(str):
    """A number that is already formatted, to be aligned as one."""

    __slots__ = ()


class Written:
    """A file's number that keeps its spelling, as it may stand for text: 3.10 is not 3.1."""

    def __init__(self, text: Any) -> None:
        self.text = str(text)


class WrittenFloat(Written, float): ...


class WrittenInt(Written, int): ...


def as_written(value: Any) -> Any:
    return value.text if isinstance(value, Written) else value


def fold(text: str) -> str:
    """As words are compared: white space at the ends and case aside."""
    return text.strip().casefold()


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def visible(text: str) -> str:
    """The text with its spaces shown too."""
    return printable(text).replace(" ", "\N{OPEN BOX}")


def latex(text: str) -> str:
    """For pdfLaTeX with no package. Characters that it may lack are spelt out, as `\\u6771`."""
    spelt = "".join(char if _in_latex(char) else ascii(char)[1:-1] for char in printable(text))
    escaped = "".join(_LATEX.get(char, char) for char in spelt)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # A double one would be a ligature.


def markdown(text: str) -> str:
    """With no markup, HTML, formula or link left in it."""
    inert = re.sub(r"[\\`*_\[\]|~$#@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", printable(text))
    return html.escape(inert, quote=False)


def write_csv(file: TextIO, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(file).writerows(map(inert, row) for row in chain([names], rows))


def inert(cell: Any) -> Any:
    """A CSV's cell, with an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str):
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
    return json.dumps(plain(cell)) if isinstance(cell, bool | list | dict) else cell


def plain(cell: Any) -> Any:
    """The value in the types that JSON has."""
    if isinstance(cell, Decimal):
        return int(cell) if cell == cell.to_integral() else float(cell)
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    if isinstance(cell, list | tuple):
        return [plain(item) for item in cell]
    if isinstance(cell, dict):
        return {key: plain(item) for key, item in cell.items()}
    return cell if cell is None or isinstance(cell, str | int) else str(cell)


def rounded(number: float) -> str:
    return f"{number:.4g}" if abs(number) < 1000 else f"{number:.0f}"


def abbreviated(number: float) -> str:
    """To three digits, as 124M."""
    number = float(f"{number:.3g}")
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:g}{unit}"
    return f"{number:g}"


def _in_latex(char: str) -> bool:
    is_accented = ord(char) < 256 and unicodedata.normalize("NFD", char)[0].isascii()
    return char in _LATEX or is_accented
