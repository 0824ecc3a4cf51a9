"""How a CSV or TSV file is written: its header, its delimiter, and what quotation marks mean."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

from pipeline.core.errors import InputError
from pipeline.core.files import LARGEST_FILE
from pipeline.pairs.columns import Header

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma is text whether or not it is quoted.
_LINES_ABOVE_HEADER = 50

Lines = Callable[[], Iterable[str]]  # gives a file's lines from its start, with their line breaks


class Row(NamedTuple):
    line: int
    height: int  # in lines
    cells: list[str]
    written: str  # as it stands in the file


@dataclass(frozen=True)
class Dialect:
    name: str  # of the file
    above: int  # lines above the header
    delimiter: str
    titles: list[str]  # up to the last that is not blank
    quoted: bool = True  # False if quotation marks are text

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """The header, and then every row, empty ones too."""
        csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
        taken: list[str] = []

        def noted(line: str) -> str:
            taken.append(line)
            return line

        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        rest, line = map(noted, islice(lines, self.above, None)), self.above + 1
        try:
            for cells in csv.reader(rest, delimiter=self.delimiter, quoting=quoting, strict=True):
                if len(cells) > len(self.titles) and "".join(cells[len(self.titles) :]).strip():
                    raise InputError(
                        f"{self.name}, line {line}: there are {len(cells)} cells, and the header "
                        f"names {len(self.titles)}. Put double quotes around text that holds "
                        f"{self.delimiter!r}."
                    )
                yield Row(line, len(taken), cells, "".join(taken))
                line += len(taken)
                taken.clear()
        except csv.Error:
            raise InputError(
                f"{self.name}, line {line}: a quoted cell does not end where it should. Put double "
                'quotes around the whole cell, and double each one inside it ("").'
            ) from None


def dialect_of(lines: Lines, name: str, header: Header) -> Dialect:
    quoted = _find_header(lines(), name, header)
    bare = replace(quoted, quoted=False)
    if not any('"' in line for line in lines()) or not _is_table(bare, lines(), header):
        return quoted
    line, is_text = _quotation_marks(quoted, lines())
    advice = "If they are meant to enclose cells, put them around the header's names too."
    if is_text:
        log.warning(
            "%s, line %d: quotation marks are read as part of the text. %s", name, line, advice
        )
    elif line:
        log.warning(
            "%s, line %d: quotation marks are read as enclosing a cell. If they are part of the "
            "text, use JSON Lines. %s",
            name,
            line,
            advice,
        )
    return bare if is_text else quoted


def _find_header(lines: Iterable[str], name: str, header: Header) -> Dialect:
    readings = [
        (number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter), []))
        for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER))
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not readings:
        raise InputError(f"{name} is empty. It needs a header and a row for each {header.row}.")
    # A lone word is a title if a header of several columns follows within two lines.
    number, delimiter, titles = min(
        readings, key=lambda each: (len(header.missing(each[2])), each[0] + 3 * (len(each[2]) < 2))
    )
    header.check(titles, f"{name}, line {number + 1}")
    named = max(index for index, title in enumerate(titles) if title.strip()) + 1
    return Dialect(name, number, delimiter if len(titles) > 1 else _NO_DELIMITER, titles[:named])


def _is_table(bare: Dialect, lines: Iterable[str], header: Header) -> bool:
    """Could the file have been written by joining its cells, with no quoting?"""
    needed = max(map(bare.titles.index, header.columns(bare.titles))) + 1
    rows = bare.rows(lines)
    try:
        if next(rows).cells[: len(bare.titles)] != bare.titles:
            return False
        return all(len(row.cells) >= needed or not row.written.strip() for row in rows)
    except InputError:
        return False


def _quotation_marks(quoted: Dialect, lines: Iterable[str]) -> tuple[int | None, bool]:
    """The first line on which their meaning is in doubt, and whether they are likelier text.

    Many programs write tab-separated text with no quoting, whereas CSV has a standard.
    """
    tabs, one_column = quoted.delimiter == "\t", quoted.delimiter == _NO_DELIMITER
    enclosing = swallowing = None  # the first line on which they enclose a cell, or several lines
    stray, unread = False, quoted.above + 1
    try:
        for row in quoted.rows(lines):
            unread = row.line + row.height
            if '"' in row.written:
                stray = stray or _has_stray_quote(row.written, quoted.delimiter)
                if not enclosing and row.cells != row.written.rstrip("\r\n").split(
                    quoted.delimiter
                ):
                    enclosing = row.line
                if not swallowing and row.height > 1:
                    swallowing = row.line
    except InputError:
        if tabs or one_column:
            return enclosing or unread, True
        raise
    if swallowing and (tabs or stray):
        return swallowing, True
    if tabs or stray:
        return enclosing, tabs and stray and enclosing is not None
    return None if one_column else swallowing, False


def _has_stray_quote(written: str, delimiter: str) -> bool:
    """One in a cell that is not quoted, which no program that quotes would write."""
    unquoted = re.findall(rf'"(?:[^"]|"")*+"|([^{re.escape(delimiter)}]+)', written)
    return any('"' in cell for cell in unquoted)
