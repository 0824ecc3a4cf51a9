"""JSON, JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import InputError, gist
from pipeline.pairs.columns import Header, normalise
from pipeline.pairs.sheet import Sheet, check_size

_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")


class Decimal(float):
    """A JSON number that keeps its spelling, since the target 1.50 is not the target 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_parquet(data: bytes, name: str, header: Header) -> Sheet:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows, name)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole Parquet file: {gist(error)}.") from None
    header.check(table.column_names, name)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    return Sheet(name, columns, range(1, len(table) + 1), "row")


def read_json(text: str, name: str, header: Header) -> Sheet:
    """One object for each row: one after another, in a list, or in a list under one key."""
    values = json_values(text, name)
    line, first = next(values, (1, []))
    listed = _rows_within(first, header)
    if listed is None:
        return _sheet(chain([(line, first)], values), name, "line", header)
    if more := next(values, None):
        raise InputError(
            f"{name}, line {more[0]}: a list has ended before this. Give one object a line."
        )
    return _sheet(enumerate(listed, 1), name, "item", header)


def json_values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_without_repeats)
    position, counted, line = 0, 0, 1
    while (gap := _BETWEEN_VALUES.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, position = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name}, line {error.lineno}: this is not valid JSON ({error.msg}, column "
                f"{error.colno}). Correct it or remove the line."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {line}: {gist(error)}.") from None
        yield line, value


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(items)
    if len(fields) < len(items):
        raise ValueError("an object has one key twice. Keep one of them")
    return fields


def _rows_within(value: Any, header: Header) -> list[Any] | None:
    if isinstance(value, list):
        return value
    if isinstance(value, dict) and len(header.missing(value)) == len(header.needs):
        lists = [v for v in value.values() if v and isinstance(v, list) and isinstance(v[0], dict)]
        return lists[0] if len(lists) == 1 else None
    return None


def _sheet(rows: Iterator[tuple[int, Any]], name: str, unit: str, header: Header) -> Sheet:
    columns: dict[str, Any] = {}
    column_of: dict[str, str] = {}  # rows may spell one key in several ways
    numbers: list[int] = []
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(
                f"{name}, {unit} {number}: a {header.row} is an object, as in {header.example}."
            )
        for key, value in row.items():
            if key not in column_of:
                same = (known for known in columns if normalise(known) == normalise(key))
                column_of[key] = next(same, key)
                columns.setdefault(column_of[key], [None] * len(numbers))
            if len(columns[column_of[key]]) > len(numbers):
                raise InputError(f"{name}, {unit} {number}: {key!r} is given twice. Keep one.")
            columns[column_of[key]].append(value)
        numbers.append(number)
        check_size(len(numbers), name)
        for cells in columns.values():
            if len(cells) < len(numbers):
                cells.append(None)
    if numbers:
        header.check(list(columns), name)
    return Sheet(name, columns, numbers, unit)
