"""A file's rows, before their cells are given a meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from pipeline.errors import InputError

LONGEST_CELL = 100_000  # characters
MOST_ROWS = 5_000_000


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, list[Any] | pa.ChunkedArray]
    numbers: Sequence[int]  # where each row starts in the file, from 1
    unit: str = "line"

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def cells(self, column: str) -> list[Any]:
        cells = self.columns[column]
        return cells if isinstance(cells, list) else list(cells.to_pylist())


def check_size(rows: int, name: str) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"{name} has over {MOST_ROWS:,} rows, the limit. Split it into studies.")
