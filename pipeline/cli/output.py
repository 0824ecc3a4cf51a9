"""Rows on standard output. States and prompts are arbitrary text, and must stay text."""

import io
import json
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any

from rich.cells import cell_len

from pipeline.core.text import Numeral, plain, printable, rounded, write_csv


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


def print_table(table: Any, form: Format = Format.table) -> None:
    """An Arrow table."""
    rows = (
        row
        for batch in table.to_batches(10_000)
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    print_rows(table.column_names, rows, form)


def _print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    rows = list(rows)
    lines = [[printable(name) for name in names], *([_shown(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    right = [any(_is_number(row[column]) for row in rows) for column in range(len(names))]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        cells = (_padded(*column) for column in zip(line, widths, right, strict=True))
        print("  ".join(cells).rstrip())


def _padded(text: str, width: int, right: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if right else text + padding


def _is_number(cell: Any) -> bool:
    return isinstance(cell, int | float | Decimal | Numeral) and not isinstance(cell, bool)


def _shown(cell: Any) -> str:
    if cell is None:
        return "NULL"
    if isinstance(cell, float):
        return rounded(cell)
    if not isinstance(cell, str):
        return printable(json.dumps(plain(cell), ensure_ascii=False))
    # " Paris" is not "Paris", so white space at either end is shown inside quotes.
    return printable(cell) if cell and cell == cell.strip() else f'"{printable(cell)}"'


def _print_csv(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """In UTF-8 whatever the locale. A terminal would obey control characters, so it gets none."""
    if sys.stdout.isatty():
        names = [printable(name) for name in names]
        rows = ([printable(c) if isinstance(c, str) else c for c in row] for row in rows)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    write_csv(sys.stdout, names, rows)


def _print_json(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    keys = [name if name not in names[:i] else f"{name}_{i}" for i, name in enumerate(names)]
    opening = "["
    for row in rows:
        print(opening, json.dumps(dict(zip(keys, map(plain, row), strict=True))), end="")
        opening = ",\n "
    print("[]" if opening == "[" else " ]")
