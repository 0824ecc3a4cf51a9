"""CSV and TSV, as spreadsheets and people write them."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from pipeline.core.errors import InputError
from pipeline.pairs.columns import Header
from pipeline.pairs.dialect import Dialect, Row, dialect_of
from pipeline.pairs.padding import check_padding
from pipeline.pairs.sheet import Sheet, check_size, named_columns

log = logging.getLogger(__name__)

_ROWS_CHECKED_FOR_PADDING = 1000


def read_delimited(text: str, name: str, header: Header) -> Sheet:
    dialect = dialect_of(lambda: _lines(text), name, header)
    columns: list[list[str]] = [[] for _ in dialect.titles]
    numbers = []
    for row in data_rows(dialect, _lines(text), header):
        for column, cell in zip(columns, row.cells, strict=False):
            column.append(cell)
        numbers.append(row.line)
        check_size(len(numbers), name)
    sheet = Sheet(name, named_columns(map(str.strip, dialect.titles), columns), numbers)
    if "\r" in text and text.count("\n") in (0, text.count("\r\n")):
        _restore_line_breaks(sheet)
    return sheet


def data_rows(dialect: Dialect, lines: Iterable[str], header: Header) -> Iterator[Row]:
    """The rows below the header that hold something, with a cell for each of its names."""
    rows = _filled_rows(dialect, lines, header)
    first = list(islice(rows, _ROWS_CHECKED_FOR_PADDING))
    check_padding(dialect, first, header)
    return chain(first, rows)


def _filled_rows(dialect: Dialect, lines: Iterable[str], header: Header) -> Iterator[Row]:
    rows, width = dialect.rows(lines), len(dialect.titles)
    top = next(rows)
    needed = [dialect.titles.index(title) for title in header.columns(dialect.titles)]
    ending, said = _line_break(top.written), set()

    def warn_once(row: Row, doubt: str) -> None:
        if doubt not in said:
            log.warning("%s, line %d %s.", dialect.name, row.line, doubt)
        said.add(doubt)

    for row in rows:
        cells = row.cells
        if _line_break(row.written) not in (ending, ""):
            warn_once(row, "ends in another line break than the header. Quote a \\r that is text")
        if _repeats_header(row, top, dialect.name):
            warn_once(row, "repeats the header, and such lines are skipped")
            continue
        if len(cells) > len(top.cells) and width - 1 in needed and any(cells):
            warn_once(row, "ends in a spare delimiter, which is dropped. Quote one that is text")
        cells += [""] * (width - len(cells))
        if "".join(cells).strip():
            yield row
        elif all(cells[index] for index in needed) and (len(needed) > 1 or '"' in row.written):
            if '"' not in row.written:
                warn_once(row, f"holds only white space, and is read as a {header.row}")
            yield row


def _lines(text: str) -> Iterator[str]:
    # str.splitlines would also split at form feeds and Unicode separators, which are text here.
    return (line.group() for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _line_break(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _repeats_header(row: Row, top: Row, name: str) -> bool:
    """As where files were joined end to end, each perhaps with its byte-order mark."""
    if len(row.cells) != len(top.cells):
        return False
    first = row.cells[0]
    first = first[1:].strip('"') if first.startswith("\ufeff") else first
    if first not in top.cells or sorted(cells := [first, *row.cells[1:]]) != sorted(top.cells):
        return False
    if cells != top.cells:
        raise InputError(
            f"{name}, line {row.line}: the header comes again, in another order. "
            "Give all the rows their columns in one order."
        )
    return True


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
