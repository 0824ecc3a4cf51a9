"""Spaces beside a delimiter may be layout or text, and the difference changes a pair."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.core.errors import InputError
from pipeline.pairs.columns import Header, find_roles
from pipeline.pairs.dialect import Dialect, Row

log = logging.getLogger(__name__)

_SPACES = (" ", "\t", "\N{NO-BREAK SPACE}")

_Padded = Literal["plainly", "perhaps", "no"]


@dataclass(frozen=True)
class _Column:
    title: str  # with its spaces: a header that is padded like its cells settles the matter
    cells: list[str]  # but the empty ones
    is_text: bool  # a state, a target or a document, as against an id or a note
    is_target: bool


def check_padding(dialect: Dialect, rows: Sequence[Row], header: Header) -> None:
    """Refuses spaces that plainly pad the columns, and warns of those that perhaps do."""
    texts, target = header.columns(dialect.titles), find_roles(dialect.titles).get("target")
    columns = [
        _Column(title, [r.cells[i] for r in rows if r.cells[i]], title in texts, title == target)
        for i, title in enumerate(dialect.titles)
    ]
    sides = {"follows": _at_the_start(columns[1:]), "precedes": _at_the_end(columns)}
    for side, padded in sides.items():
        if padded == "no":
            continue
        problem = (
            f"{dialect.name}, line {rows[0].line}: a space {side} every delimiter, or many of "
            f"them, and spaces are part of a {header.row}."
        )
        if padded == "plainly":
            raise InputError(
                f"{problem} Remove those that only pad the columns, in the header too."
            )
        log.warning("%s If they only pad the columns, remove them.", problem)
        return


def _at_the_start(later: list[_Column]) -> _Padded:
    """Of the columns after the first. A state or a target may well start with one space."""
    spaced = _most(_starts(later))
    targets = (cell for column in later if column.is_target for cell in column.cells)
    doubled = _most(re.match(r'\s\s|\s"|\t', cell) is not None for cell in targets)
    if all(column.title.startswith(_SPACES) for column in later):
        if spaced and (len(later) > 1 or doubled):
            return "plainly"
        return (
            "perhaps" if any(_starts(c for c in later if c.is_text and not c.is_target)) else "no"
        )
    others = _most(_starts(column for column in later if not column.is_text))
    return "perhaps" if spaced and (doubled or others) else "no"


def _at_the_end(columns: list[_Column]) -> _Padded:
    for column in (column for column in columns if column.is_text):
        ends = [cell.endswith(_SPACES) for cell in column.cells]
        if column.title.endswith(_SPACES) and any(ends):
            return "plainly" if _most(ends) else "perhaps"
        aligned = len(ends) > 1 and len(set(map(len, column.cells))) == 1
        if aligned and any(cell.endswith("  ") for cell in column.cells):
            return "perhaps"
        if _most(bool(c.strip()) and c.startswith(" ") and c.endswith(" ") for c in column.cells):
            return "perhaps"
    return "no"


def _starts(columns: Iterable[_Column]) -> Iterable[bool]:
    return (cell.startswith(_SPACES) for column in columns for cell in column.cells)


def _most(answers: Iterable[bool]) -> bool:
    return sum(1 if answer else -1 for answer in answers) > 0
