"""Tables whose cells have types: JSON, data frames, Arrow tables and lists of dicts."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core.errors import InputError, gist
from pipeline.core.text import WrittenFloat
from pipeline.pairs.cells import LONGEST_CELL, is_missing
from pipeline.pairs.columnar import check_cells
from pipeline.pairs.columns import Header, find_column, normalise
from pipeline.pairs.sheet import Sheet, check_size, named_columns, too_deep

MOST_KEYS = 2000
_LONGEST_ESCAPE = 12  # characters of JSON, for one of text
_CHARACTER = r'[^"\\]|\\u[dD][89abAB]..\\u....|\\u....|\\.'
_LONG_TEXT = re.compile(rf'"([^"]{{1,80}})"\s*:\s*"(?>{_CHARACTER}){{{LONGEST_CELL + 1}}}+')
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")


def read_in_memory(source: Any, name: str, header: Header) -> Sheet:
    if isinstance(source, list | tuple):
        rows = ({str(k): _plain(r[k]) for k in r} if isinstance(r, Mapping) else r for r in source)
        return _of_objects(enumerate(rows, 1), name, "row", header)
    if hasattr(source, "iloc") and source.ndim == 2:
        return _read_pandas(source, name, header)
    try:
        table = pa.table(source)
    except (pa.ArrowException, TypeError, ValueError) as error:
        if "Recursion level" in str(error):
            raise too_deep(f"{name}: a column") from None
        raise InputError(
            f"{name}: this {type(source).__name__} is not a table ({gist(error)}). "
            "Give a data frame, an Arrow table or a list of dicts."
        ) from None
    check_cells(table.to_batches(), name, header)
    return _of_columns(table.column_names, table.columns, name, header)


def _read_pandas(frame: Any, name: str, header: Header) -> Sheet:
    """Cell by cell, as Arrow refuses a column of mixed types. A named index is a column."""
    check_size(len(frame), name)
    series = list(frame.items()) + [
        (title, frame.index.get_level_values(level).to_series())
        for level, title in enumerate(frame.index.names)
        if title is not None and title not in frame.columns
    ]
    columns = [
        [None if empty else _plain(cell) for cell, empty in zip(each, each.isna(), strict=True)]
        for _, each in series
    ]
    return _of_columns([str(title) for title, _ in series], columns, name, header)


def _plain(cell: Any) -> Any:
    """Python's own value for one of NumPy's or torch's, or for a list of them."""
    if isinstance(cell, list | tuple):
        return [item.item() if isinstance(item, np.generic) else item for item in cell]
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if is_missing(value) else value


def _of_columns(titles: list[str], columns: list[Any], name: str, header: Header) -> Sheet:
    header.check(titles, name)
    check_size(rows := len(columns[0]), name)
    return Sheet(name, named_columns(titles, columns), range(1, rows + 1), "row")


def read_json(text: str, name: str, header: Header) -> Sheet:
    """An object for each row, one after another, or one value that holds the whole table."""
    values = _values(text, name)
    line, first = next(values, (1, []))
    rows = _rows_within(first, name, header)
    if rows is None:
        return _of_objects(chain([(line, first)], values), name, "line", header)
    if more := next(values, None):
        raise InputError(
            f"{name}, line {more[0]}: a list has ended before this. Give one object a line."
        )
    return _of_objects(enumerate(rows, 1), name, "item", header)


def check_json_cells(blocks: Iterable[str], name: str, header: Header) -> None:
    """Finds a text over the limit under one of the header's keys, and holds only a few blocks."""
    text, line = "", 1
    for block in blocks:
        kept = max(len(text) - _LONGEST_ESCAPE * (LONGEST_CELL + 100), 0)
        line, text = line + text.count("\n", 0, kept), text[kept:] + block
        for found in _LONG_TEXT.finditer(text):
            if header.columns([found[1]]):
                line += text.count("\n", 0, found.start())
                raise InputError(
                    f"{name}, line {line}: {found[1]} is over the limit of {LONGEST_CELL:,} "
                    "characters. Shorten it."
                )


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with the line on which it starts."""
    decoder = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_without_repeats)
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
        except RecursionError:
            raise too_deep(f"{name}, line {line}: a value") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {gist(error)}.") from None
        yield line, value


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(items)
    if len(fields) < len(items):
        raise ValueError("an object has one key twice. Keep one of them")
    return fields


def _rows_within(value: Any, name: str, header: Header) -> Iterable[Any] | None:
    """The rows of a list, or of a table as pandas writes it. None if the value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if header.columns(list(value)):
        return _rows_of_columns(value, name, header)
    titles, data = value.get("columns"), value.get("data")
    if isinstance(titles, list) and _all_are(data, list):  # pandas' orient="split"
        titles = list(map(str, titles))
        header.check(titles, name)
        return (_titled(titles, row, f"{name}, item {n}") for n, row in enumerate(data or [], 1))
    lists = [v for v in value.values() if v and isinstance(v, list) and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise InputError(f"{name} holds {len(lists)} lists of objects. Keep the one to be read.")
    if _all_are(list(value.values()), dict):  # pandas' orient="index"
        return list(value.values()) if header.columns([*next(iter(value.values()))]) else None
    return lists[0] if lists else None


def _rows_of_columns(table: dict[str, Any], name: str, header: Header) -> Iterable[Any] | None:
    """Where each key holds a column: a list, or an object by row as in pandas' default."""
    columns = list(table.values())
    is_row_of_ids = all(
        normalise(key).endswith("ids") and not _all_are(table[key], list)
        for key in header.columns(list(table))
        if not find_column([key], header.named)
    )
    if _all_are(columns, list) and not is_row_of_ids:
        if len(set(map(len, columns))) > 1:
            raise InputError(f"{name}: its lists differ in length. Give each an item for each row.")
        return (dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True))
    if _all_are(columns, dict):
        labels = dict.fromkeys(chain.from_iterable(columns))
        return ({key: column.get(label) for key, column in table.items()} for label in labels)
    return None


def _all_are(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(v, kind) for v in values)


def _titled(titles: list[str], row: list[Any], where: str) -> dict[str, Any]:
    if len(row) != len(titles):
        raise InputError(f"{where}: there are {len(row)} cells for {len(titles)} columns.")
    return dict(zip(titles, row, strict=True))


def _of_objects(rows: Iterable[tuple[int, Any]], name: str, unit: str, header: Header) -> Sheet:
    """From numbered rows, each a dict. They may lack keys, and spell one key in several ways."""
    columns: dict[str, Any] = {}
    first_spellings: dict[str, str] = {}
    column_of: dict[str, list[Any]] = {}
    numbers: list[int] = []
    for number, row in rows:
        where = f"{name}, {unit} {number}"
        if not isinstance(row, dict):
            raise InputError(f"{where}: a {header.row} is an object, as in {header.example}.")
        for key, value in row.items():
            if key not in column_of:
                title = first_spellings.setdefault(normalise(key), key)
                column_of[key] = columns.setdefault(title, [None] * len(numbers))
                if len(columns) > MOST_KEYS:
                    raise InputError(
                        f"{where}: the rows have over {MOST_KEYS:,} different keys, the limit. "
                        "Give every row the same keys."
                    )
            if len(column_of[key]) > len(numbers):
                raise InputError(f"{where}: {key!r} is given twice. Keep one.")
            column_of[key].append(value)
        numbers.append(number)
        check_size(len(numbers), name)
        for cells in columns.values():
            if len(cells) < len(numbers):
                cells.append(None)
    if numbers:
        header.check(list(columns), name)
    return Sheet(name, columns, numbers, unit)
