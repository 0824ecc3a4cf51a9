"""Rows on standard output. States and prompts are arbitrary text, and must stay text."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from enum import StrEnum
from itertools import repeat
from typing import Any, TextIO

from rich.cells import cell_len

from pipeline.core.text import Numeral, plain, printable, rounded, write_csv
from pipeline.pairs.columns import PAIR_HEADER
from pipeline.pairs.delimited import write_delimited


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def print_rows(
    names: Sequence[str], rows: Iterable[Sequence[Any]], form: Format = Format.table
) -> None:
    printers = {Format.table: _print_table, Format.csv: _print_csv, Format.json: _print_json}
    printers[form](names, rows)


def print_table(table: Any, form: Format = Format.table) -> None:
    """An Arrow table."""

    def rows() -> Iterator[Sequence[Any]]:
        for batch in table.to_batches(10_000):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    # A file of states or targets may be given to another command, which must read it exactly.
    names = table.column_names
    if form == Format.csv and PAIR_HEADER.columns(names) and not sys.stdout.isatty():
        write_delimited(_utf8_stdout(), _distinct(names), rows, guarded=set(_distinct(names)))
    else:
        print_rows(names, rows(), form)


def _print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    columns = list(zip(*rows, strict=True)) or repeat(())
    for line in zip(*map(_column, names, columns), strict=True):
        print("  ".join(line).rstrip())


def _column(name: str, cells: Sequence[Any]) -> list[str]:
    """Padded here, as rich's own table is ten times slower. A character may be two places wide."""
    texts = [printable(name), *map(_shown, cells)]
    width = max(map(cell_len, texts))
    texts.insert(1, "-" * width)
    pad = str.rjust if any(map(_is_number, cells)) else str.ljust
    return [pad(text, width + len(text) - cell_len(text)) for text in texts]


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
    """A terminal would obey control characters, so it gets none."""
    if sys.stdout.isatty():
        names = [printable(name) for name in names]
        rows = ([printable(c) if isinstance(c, str) else c for c in row] for row in rows)
    write_csv(_utf8_stdout(), names, rows)


def _utf8_stdout() -> TextIO:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    return sys.stdout


def _distinct(names: Sequence[str]) -> list[str]:
    return [name if name not in names[:i] else f"{name}_{i}" for i, name in enumerate(names)]


def _print_json(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    keys, opening = _distinct(names), "["
    for row in rows:
        print(opening, json.dumps(dict(zip(keys, map(plain, row), strict=True))), end="")
        opening = ",\n "
    print("[]" if opening == "[" else " ]")
