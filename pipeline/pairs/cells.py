"""The meaning of one cell. Each function raises `ValueError` with the rest of a sentence."""

import ast
import json
import math
import re
import warnings
from typing import Any

from pipeline.core.text import WrittenFloat, as_written

LONGEST_CELL = 100_000  # characters
MOST_ANSWERS = 256

_ID_LIST = re.compile(
    r"[\[(\s]*+(?:\d{1,9}(?:\.0)?(?:[,;\s]+\d{1,9}(?:\.0)?)*,?)?[\])\s]*", re.ASCII
)
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_PRINTED_LIST = re.compile(
    rf"\s*[\[(]\s*(?:(?:{_QUOTED.pattern})(?:\s*,\s*|\s+|(?=[\])])))*+[\])]\s*"
)


def as_text(cell: Any) -> str | None:
    """The cell's text, untrimmed, or None if it is empty."""
    cell = json.dumps(cell) if isinstance(cell, int) else as_written(cell)
    if is_missing(cell) or cell == "":
        return None
    if not isinstance(cell, str):
        raise ValueError(f"is {repr(cell)[:40]}, not text. Save it as text")
    if len(cell) > LONGEST_CELL:
        raise ValueError(too_long(len(cell)))
    if not cell.isascii() and re.search("[\ud800-\udfff]", cell):
        raise ValueError("holds half of a surrogate pair, which is not text. Remove it")
    return cell


def too_long(characters: int) -> str:
    return f"has {characters:,} characters, over the limit of {LONGEST_CELL:,}. Shorten it"


def as_ids(cell: Any) -> list[int] | None:
    """Token ids from a list, from one integer or from the text of either, or None if empty."""
    if is_missing(cell):
        return None
    text = cell if isinstance(cell, str) else str(cell)
    if len(text) > 8 * LONGEST_CELL:
        raise ValueError("is too long. Shorten it")
    if not isinstance(cell, str):
        text = text.replace("'", "")
    if not _ID_LIST.fullmatch(text):
        raise ValueError(f"is {text[:40]!r}, not token ids. Write them as in [464, 6766]")
    return [int(token) for token in re.findall(r"\d+", text.replace(".0", ""))] or None


def as_answers(cell: Any) -> list[str]:
    """Texts from a list or from the text of one. An empty cell is an empty list."""
    if is_missing(cell) or (isinstance(cell, str) and not cell.strip()):
        return []
    items = _list_in(as_text(cell) or "") if isinstance(cell, str) else cell
    if not isinstance(items, list | tuple):
        raise ValueError(
            f'is {repr(cell)[:40]}, not a list. Write it as JSON, with straight quotes: [" yes"] '
            'or [" yes", " maybe"]'
        )
    if len(items) > MOST_ANSWERS:
        raise ValueError(
            f"lists {len(items):,} answers, over the limit of {MOST_ANSWERS}. List fewer"
        )
    try:
        answers = [as_text(item) for item in items]
    except ValueError as error:
        raise ValueError(f"has an answer that {error}") from None
    if None in answers:
        raise ValueError("has an empty answer. Fill it in or take it off the list")
    return list(filter(None, answers))


def _list_in(text: str) -> Any:
    """JSON, or what pandas writes: Python's print of a list, or NumPy's, which has no commas."""
    try:
        return json.loads(text, parse_float=WrittenFloat, strict=False)
    except (ValueError, RecursionError):
        if not _PRINTED_LIST.fullmatch(text):
            return None
    try:
        with warnings.catch_warnings(action="error"):  # of a backslash that escapes nothing
            return [ast.literal_eval(item) for item in _QUOTED.findall(text)]
    except (SyntaxError, ValueError):
        return None


def is_missing(cell: Any) -> bool:
    """pandas marks an empty cell with NaN."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))
