"""How deeply a cell may nest. Parquet and DuckDB cannot read back what goes much deeper."""

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.pairs.sheet import Sheet

DEEPEST_CELL = 48
_CONTAINERS = (list, tuple, dict)


def too_deep(what: str) -> InputError:
    return InputError(
        f"{what} is nested over {DEEPEST_CELL} levels deep, the limit. Flatten it or remove it."
    )


def check_nesting(sheet: Sheet) -> None:
    for name, column in sheet.columns.items():
        if not isinstance(column, list):
            if _exceeds_limit(column.type, _inner_types):
                raise too_deep(f"{sheet.name}: the column {name[:40]!r}")
            continue
        for row, cell in enumerate(column):
            if isinstance(cell, _CONTAINERS) and _exceeds_limit(cell, _inner_values):
                raise too_deep(f"{sheet.where(row)}: {name[:40]}")


def _exceeds_limit(outermost: Any, inner: Callable[[Any], Iterable[Any]]) -> bool:
    """`inner` gives the containers that lie directly within one."""
    level = [outermost]
    for _ in range(DEEPEST_CELL):
        # By identity, as values in memory may hold each other many times over.
        level = list({id(part): part for each in level for part in inner(each)}.values())
        if not level:
            return False
    return True


def _inner_values(value: Any) -> Iterable[Any]:
    parts = value.values() if isinstance(value, dict) else value
    return [part for part in parts if isinstance(part, _CONTAINERS)]


def _inner_types(kind: pa.DataType) -> Iterable[pa.DataType]:
    parts = (kind.field(index).type for index in range(kind.num_fields))
    return [part for part in parts if part.num_fields]
