"""A file's rows, before their cells are given a meaning."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.core.text import WrittenFloat, as_written
from pipeline.pairs.columns import matching_columns

log = logging.getLogger(__name__)

MOST_ROWS = 5_000_000
DEEPEST_CELL = 48  # Parquet and DuckDB cannot read back what nests much deeper.

_CONTAINERS = (list, tuple, dict)
_ARROWS_OWN_NAMES = ("__filename", "__fragment_index", "__batch_index", "__last_in_fragment")
# The names of the Arrow types that Parquet can hold and that every query can read.
_STORABLE = re.compile(
    r"null|bool|u?int\d+|float|double|(large_)?(string|binary)"
    r"|(decimal128|fixed_size_binary|timestamp|date\d+|time\d+|duration)\W.*"
)

Column: TypeAlias = list[Any] | pa.ChunkedArray


@dataclass(frozen=True)
class Sheet:
    name: str
    columns: dict[str, Column]
    numbers: Sequence[int]  # where each row starts in the file, from 1
    unit: str = "line"

    def __post_init__(self) -> None:
        for name, column in self.columns.items():
            if isinstance(column, list):
                for row, cell in enumerate(column):
                    if isinstance(cell, _CONTAINERS) and _is_too_deep(cell):
                        raise too_deep(f"{self.where(row)}: {name[:40]}")
            elif _is_too_deep(column.type):
                raise too_deep(f"{self.name}: the column {name[:40]!r}")

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def cells(self, column: str) -> list[Any]:
        cells = self.columns[column]
        return cells if isinstance(cells, list) else list(cells.to_pylist())

    def choose(self, accepted: Iterable[str]) -> str | None:
        """The first accepted column that there is, with a warning if a later one disagrees."""
        found = matching_columns(self.columns, accepted)
        for other in found[1:]:
            if self.cells(other) != self.cells(found[0]):
                log.warning(
                    "%s: the columns %r and %r have the same role, and the first is used. "
                    "To use the second, rename or remove the first.",
                    *(self.name, found[0], other),
                )
        return found[0] if found else None

    def parse(self, column: str | None, meaning: Callable[[Any], Any]) -> list[Any]:
        """`meaning` is a function of cells.py, or is like one."""
        if column is None:
            return [None] * len(self.numbers)
        parsed: list[Any] = []
        try:
            for cell in self.cells(column):
                parsed.append(meaning(cell))
        except ValueError as error:
            raise InputError(f"{self.where(len(parsed))}: {column} {error}.") from None
        return parsed

    def check_filled(self, cells: Iterable[Any], noun: str, fix: str = "remove the row") -> None:
        for row, cell in enumerate(cells):
            if cell is None:
                raise InputError(f"{self.where(row)}: the {noun} is empty. Fill it in or {fix}.")

    def check_unique(self, ids: list[str | None]) -> None:
        self.check_filled(ids, "id", "drop the column")
        seen: dict[str | None, int] = {}
        for row, name in enumerate(ids):
            if (first := seen.setdefault(name, row)) != row:
                raise InputError(
                    f"{self.where(row)}: the id {name!r} is also on {self.unit} "
                    f"{self.numbers[first]}. Give each pair its own."
                )

    def storable(self, name: str) -> tuple[str, pa.Array | pa.ChunkedArray]:
        """A column's name and its cells: in their own type if they have one, and else as JSON."""
        column = self.columns[name]
        if isinstance(column, list) or not _is_storable(column.type):
            column = _inferred(self.cells(name))
        name = name.encode(errors="backslashreplace").decode()
        return name.lstrip("_") if name in _ARROWS_OWN_NAMES else name, column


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


def too_deep(what: str) -> InputError:
    return InputError(
        f"{what} is nested over {DEEPEST_CELL} levels deep, the limit. Flatten it or remove it."
    )


def _parts(whole: Any) -> Iterable[Any]:
    """What lies directly within a value or an Arrow type."""
    if isinstance(whole, pa.DataType):
        return [whole.field(index).type for index in range(whole.num_fields)]
    if isinstance(whole, dict):
        return whole.values()
    return whole if isinstance(whole, list | tuple) else ()


def _is_too_deep(outermost: Any) -> bool:
    level = [outermost]
    for _ in range(DEEPEST_CELL):
        # By identity, as values in memory may hold each other many times over.
        level = list({id(p): p for each in level for p in _parts(each) if _parts(p)}.values())
        if not level:
            return False
    return True


def _is_storable(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _is_storable(kind.value_type)
    if kind.num_fields and not pa.types.is_union(kind) and not pa.types.is_run_end_encoded(kind):
        return all(map(_is_storable, _parts(kind)))
    return _STORABLE.fullmatch(str(kind)) is not None


def _inferred(cells: list[Any]) -> pa.Array:
    # As a number, JSON's 3.10 would become 3.1. So its column is text, as it would be in a CSV.
    if any(isinstance(c, WrittenFloat) and re.search(r"\.\d+0$", c.text) for c in cells):
        cells = [str(as_written(c)) if isinstance(c, int | float) else c for c in cells]
    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        column = pa.array(cells)
        # Arrow would give each object the keys of all the others.
        if "struct" not in str(column.type) and _is_storable(column.type):
            return column
    return pa.array([None if cell is None else _as_json(cell) for cell in cells], pa.string())


def _as_json(cell: Any) -> str:
    try:
        return json.dumps(cell, default=str)
    except TypeError:  # a key that JSON cannot have
        return json.dumps(str(cell))
