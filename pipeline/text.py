"""States and prompts are arbitrary text. These keep them text, wherever they are shown."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, TextIO

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def visible(text: str) -> str:
    """The text with its spaces shown too."""
    return printable(text).replace(" ", "\N{OPEN BOX}")


def write_csv(file: TextIO, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""
    writer = csv.writer(file)
    writer.writerow(map(_inert, names))
    writer.writerows(map(_inert, row) for row in rows)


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


def _inert(cell: Any) -> Any:
    if isinstance(cell, str):
        return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell
    return json.dumps(plain(cell)) if isinstance(cell, bool | list | dict) else cell
