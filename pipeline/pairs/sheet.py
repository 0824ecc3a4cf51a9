"""A file's rows, before their cells are given a meaning."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.pairs.columns import matching_columns

log = logging.getLogger(__name__)

LONGEST_CELL = 100_000  # characters
MOST_ROWS = 5_000_000

Column: TypeAlias = list[Any] | pa.ChunkedArray


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, Column]
    numbers: Sequence[int]  # where each row starts in the file, from 1
    unit: str = "line"

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def cells(self, column: str) -> list[Any]:
        cells = self.columns[column]
        return cells if isinstance(cells, list) else list(cells.to_pylist())

    def choose(self, accepted: Iterable[str]) -> str | None:
        """The first accepted column that there is, with a warning if a later one disagrees."""
        if not (found := matching_columns(self.columns, accepted)):
            return None
        used, *others = found
        for other in others:
            if self.cells(other) != self.cells(used):
                log.warning(
                    "%s: the columns %r and %r have the same role, and the first is used. "
                    "To use the second, rename or remove the first.",
                    self.name,
                    used,
                    other,
                )
        return used


def named_columns(titles: Iterable[str], columns: Iterable[Column]) -> dict[str, Column]:
    """Each column under a name of its own, though titles may be blank or repeated."""
    named: dict[str, Column] = {}
    for number, (title, column) in enumerate(zip(titles, columns, strict=True), 1):
        name = title if title.strip() else f"column_{number}"
        while name in named:
            name = f"{name}_{number}"
        named[name] = column
    return named


def check_size(rows: int, name: str) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"{name} has over {MOST_ROWS:,} rows, the limit. Split it into studies.")
