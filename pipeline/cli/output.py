"""Rows on standard output. States and prompts are arbitrary text, and must stay text."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any

from rich.cells import cell_len

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def print_rows(
    names: Sequence[str], rows: Iterable[Sequence[Any]], form: Format = Format.table
) -> None:
    {Format.table: _print_table, Format.csv: _print_csv, Format.json: _print_json}[form](
        names, rows
    )


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Figure(str):
    """A number that is already formatted, to be aligned as one."""

    __slots__ = ()


def _print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    rows = list(rows)
    lines = [[printable(name) for name in names], *([_shown(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    right = [any(_is_number(row[column]) for row in rows) for column in range(len(names))]
    lines.insert(1, ["-" * width for width in widths])
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        cells = (_padded(*column) for column in zip(line, widths, right, strict=True))
        print("  ".join(cells).rstrip().encode(encoding, "backslashreplace").decode(encoding))


def _padded(text: str, width: int, right: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float | Decimal | Figure) and not isinstance(cell, bool)


def _shown(cell: Any) -> str:
    if cell is None:
        return "NULL"
    if isinstance(cell, float):
        return f"{cell:.4g}" if abs(cell) < 1000 else f"{cell:.0f}"
    if not isinstance(cell, str):
        return printable(json.dumps(_plain(cell), ensure_ascii=False))
    # " Paris" is not "Paris", so white space at either end is shown inside quotes.
    return printable(cell) if cell and cell == cell.strip() else f'"{printable(cell)}"'


def _print_csv(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_inert, names))
    writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: Any) -> Any:
    if isinstance(cell, str):
        return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell
    return json.dumps(_plain(cell)) if isinstance(cell, bool | list | dict) else cell


def _print_json(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    keys = [name if name not in names[:i] else f"{name}_{i}" for i, name in enumerate(names)]
    opening = "["
    for row in rows:
        print(opening, json.dumps(dict(zip(keys, map(_plain, row), strict=True))), end="")
        opening = ",\n "
    print("[]" if opening == "[" else " ]")


def _plain(cell: Any) -> Any:
    """The value in the types that JSON has."""
    if isinstance(cell, Decimal):
        return int(cell) if cell == cell.to_integral() else float(cell)
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    if isinstance(cell, list | tuple):
        return [_plain(item) for item in cell]
    if isinstance(cell, dict):
        return {key: _plain(item) for key, item in cell.items()}
    return cell if cell is None or isinstance(cell, str | int) else str(cell)
