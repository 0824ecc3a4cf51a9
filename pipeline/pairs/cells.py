"""The meaning of one cell. Each function raises `ValueError` with the rest of a sentence."""

import json
import re
from typing import Any

import pyarrow as pa

from pipeline.pairs.sheet import LONGEST_CELL
from pipeline.pairs.structured import Decimal

_ID_LIST = re.compile(
    r"[\[(\s]*(?:\d{1,9}(?:\.0)?(?:[,;\s]+\d{1,9}(?:\.0)?)*,?)?[\])\s]*", re.ASCII
)


def as_text(cell: Any) -> str | None:
    """The cell's text, untrimmed, or None if it is empty."""
    if isinstance(cell, Decimal):
        cell = cell.text
    elif isinstance(cell, int):
        cell = json.dumps(cell)
    if cell is None or cell == "":
        return None
    if not isinstance(cell, str):
        raise ValueError(f"is {repr(cell)[:40]}, not text. Save it as text")
    if len(cell) > LONGEST_CELL:
        raise ValueError(
            f"has {len(cell):,} characters, over the limit of {LONGEST_CELL:,}. Shorten it"
        )
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        raise ValueError("holds half of a surrogate pair, which is not text. Remove it")
    return cell


def as_ids(cell: Any) -> list[int] | None:
    """Token ids from a list, from one integer or from the text of either, or None if empty."""
    if cell is None:
        return None
    text = cell if isinstance(cell, str) else str(cell)
    if len(text) > 8 * LONGEST_CELL:
        raise ValueError("is too long. Shorten it")
    if not isinstance(cell, str):
        text = text.replace("'", "")
    if not _ID_LIST.fullmatch(text):
        raise ValueError(f"is {text[:40]!r}, not token ids. Write them as in [464, 6766]")
    return [int(token) for token in re.findall(r"\d+", text.replace(".0", ""))] or None


def as_column(cells: list[Any] | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """One of the user's own columns, in its own type if it has just one."""
    if not isinstance(cells, list):
        return cells
    try:
        column = pa.array(cells)
        if "struct" not in str(column.type):  # Parquet cannot hold every struct
            return column
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pa.array([None if cell is None else json.dumps(cell) for cell in cells], pa.string())
