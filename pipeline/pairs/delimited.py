"""CSV and TSV, as spreadsheets and people write them."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pipeline.errors import InputError
from pipeline.files import LARGEST_FILE
from pipeline.pairs.columns import Header, find_roles
from pipeline.pairs.sheet import Sheet, check_size

log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma is text whether or not it is quoted.
_LINES_ABOVE_HEADER = 50


def read_delimited(text: str, name: str, header: Header) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_FILE))
    above, delimiter = _find_header(text, name, header)
    try:
        sheet = _read(text, name, above, delimiter, csv.QUOTE_MINIMAL)
    except _BadQuotes as error:
        if delimiter != "\t":
            raise
        try:  # Many programs write tab-separated text with no quoting at all.
            sheet = _read(text, name, above, delimiter, csv.QUOTE_NONE)
        except InputError:
            raise error from None
        log.warning("%s: quotation marks are read as part of the text.", name)
    if "\r" in text and text.count("\n") in (0, text.count("\r\n")):
        _restore_line_breaks(sheet)
    return sheet


class _BadQuotes(InputError):
    pass


def _lines(text: str) -> Iterator[str]:
    # str.splitlines would also split at form feeds and Unicode separators, which are text here.
    return (line.group() for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _find_header(text: str, name: str, header: Header) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter under which it is one."""
    readings = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter), []))
        for number, line in enumerate(islice(_lines(text), _LINES_ABOVE_HEADER))
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not readings:
        raise InputError(f"{name} is empty. It needs a header and a row for each {header.row}.")
    number, delimiter, names = min(
        readings, key=lambda each: (len(header.missing(each[2])), len(each[2]) < 2, each[0])
    )
    header.check(names, f"{name}, line {number + 1}")
    return number, delimiter if len(names) > 1 else _NO_DELIMITER


def _read(text: str, name: str, above: int, delimiter: str, quoting: Any) -> Sheet:
    lines = islice(_lines(text), above, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    line, numbers = above + 1, []
    try:
        header = next(reader)
        named = max(index for index, title in enumerate(header) if title.strip()) + 1
        columns: list[list[str]] = [[] for _ in range(named)]
        while True:
            line = above + reader.line_num + 1
            if (row := next(reader, None)) is None:
                break
            if not "".join(row).strip():
                continue
            if row == header:
                log.warning("%s, line %d repeats the header, and is skipped.", name, line)
                continue
            if "".join(row[named:]).strip():
                raise InputError(
                    f"{name}, line {line}: there are {len(row)} cells, and the header names "
                    f"{named}. Put double quotes around text that holds {delimiter!r}."
                )
            for index, column in enumerate(columns):
                column.append(row[index] if index < len(row) else "")
            numbers.append(line)
            check_size(len(numbers), name)
    except csv.Error:
        raise _BadQuotes(
            f"{name}, line {line}: a quoted cell does not end where it should. Put double quotes "
            'around the whole cell, and double each one inside it ("").'
        ) from None
    sheet = Sheet(name, dict(zip(_distinct(header[:named]), columns, strict=True)), numbers)
    _mind_padding(sheet, header[1:named])
    return sheet


def _distinct(header: list[str]) -> list[str]:
    names: list[str] = []
    for index, title in enumerate(header, 1):
        name = title.strip() or f"column_{index}"
        names.append(f"{name}_{index}" if name in names else name)
    return names


def _mind_padding(sheet: Sheet, later_titles: list[str]) -> None:
    """A space after every delimiter may be layout or text, and here it would change the pair."""
    later = {name: sheet.cells(name)[:1000] for name in list(sheet.columns)[1:]}
    cells = [cell for column in later.values() for cell in column if cell]
    if not cells or not all(cell.startswith(" ") for cell in cells):
        return
    roles = find_roles(sheet.columns)
    targets = later.get(roles.get("target", ""), [])
    # A state or a target may well start with one space. More than that looks like layout.
    other_columns = later.keys() - {roles.get("state"), roles.get("target")}
    doubled = bool(targets) and all(cell.startswith(("  ", ' "')) for cell in targets)
    problem = f"{sheet.where(0)}: a space follows every delimiter, and spaces are part of a pair."
    if all(title.startswith(" ") for title in later_titles) and (len(later) > 1 or doubled):
        raise InputError(f"{problem} Remove those that only pad the columns, in the header too.")
    if other_columns or doubled:
        log.warning("%s If they only pad the columns, remove them.", problem)


def _restore_line_breaks(sheet: Sheet) -> None:
    """Where every line break of a file is a Windows one, those inside cells were converted too."""
    changed = []
    for name in sheet.columns:
        cells = sheet.cells(name)
        for row, cell in enumerate(cells):
            if "\r" in cell:
                cells[row] = cell.replace("\r\n", "\n").replace("\r", "\n")
                changed.append(row)
    if changed:
        log.warning(
            "%s: line breaks inside cells are read as \\n. To keep a \\r, use JSON Lines.",
            sheet.where(min(changed)),
        )
