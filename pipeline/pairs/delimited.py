"""CSV and TSV: read as spreadsheets and people write them, and written to read back exactly."""

import csv
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice, tee
from typing import Any, NamedTuple, TextIO

from pipeline.core.errors import InputError
from pipeline.core.text import inert
from pipeline.pairs.cells import LONGEST_CELL, too_long
from pipeline.pairs.columns import Header, find_column, find_roles, normalise
from pipeline.pairs.sheet import Sheet, check_size, named_columns

log = logging.getLogger(__name__)

LONGEST_LINE = 2**24  # characters, and likewise in a quoted cell of any column

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # In a file of one column, a comma is text whether or not it is quoted.
_LINES_ABOVE_HEADER = 50
_ROWS_CHECKED_FOR_PADDING = 1000
_SPACES = (" ", "\t", "\N{NO-BREAK SPACE}")
# The column that names the cells of its row whose leading apostrophe is not part of the text.
_APOSTROPHES = "added_apostrophes"

Lines = Callable[[], Iterable[str]]  # gives a file's lines from its start, with their line breaks


class Row(NamedTuple):
    line: int
    cells: list[str]
    written: str  # as it stands in the file


def write_delimited(
    file: TextIO,
    names: Sequence[str],
    rows: Callable[[], Iterable[Sequence[Any]]],
    guarded: Collection[str],
    delimiter: str = ",",
) -> None:
    """No cell of the `guarded` columns is a formula to a spreadsheet. `rows` is called twice."""

    def marked(row: Sequence[Any]) -> list[Any]:
        given = dict(zip(names, row, strict=True))
        safe = {n: inert(c) for n, c in given.items() if n in guarded or not isinstance(c, str)}
        changed = (n for n, c in safe.items() if isinstance(given[n], str) and c != given[n])
        return [*(given | safe).values(), " ".join(map(normalise, changed))]

    # The further column also keeps a row that reads like the header from being skipped as one.
    width = len(names) + any(
        marked(row)[-1] or all(str(cell).strip('\ufeff"') in names for cell in row)
        for row in rows()
    )
    writer = csv.writer(file, "unix", delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*map(inert, names), _APOSTROPHES][:width])
    warn = cache(log.warning)
    for row in rows():
        writer.writerow(marked(row)[:width])
        if any(isinstance(cell, str) and "\0" in cell for cell in row):
            warn("A cell holds a NUL, so this CSV may not read back as it is meant. JSON will.")


def read_delimited(lines: Lines, name: str, header: Header) -> Sheet:
    titles, rows = delimited_rows(lines, name, header)
    columns: list[list[str]] = [[] for _ in titles]
    numbers = []
    for row in rows:
        for column, cell in zip(columns, row.cells, strict=False):
            column.append(cell)
        numbers.append(row.line)
        check_size(len(numbers), name)
    sheet = Sheet(name, named_columns(map(str.strip, titles), columns), numbers)
    if not any(_line_break(line) == "\n" for line in lines()):
        _restore_line_breaks(sheet)
    marks = sheet.columns.pop(find_column(sheet.columns, [_APOSTROPHES]) or "", [])
    roles = find_roles(sheet.columns)
    column_of = cache(lambda word: find_column(sheet.columns, [word]) or roles.get(word))
    for index, words in enumerate(marks):
        for cells in map(sheet.cells, filter(None, map(column_of, words.split()))):
            cells[index] = cells[index].removeprefix("'")
    return sheet


def delimited_rows(lines: Lines, name: str, header: Header) -> tuple[list[str], Iterator[Row]]:
    """The header's names, and the rows below it that hold something, with a cell for each name."""
    dialect = _with_quoting(_find_header(lines(), name, header), lines, header)
    rows = dialect.rows(lines())
    top = next(rows)
    filled = _filled_rows(dialect, top, rows, header)
    first = list(islice(filled, _ROWS_CHECKED_FOR_PADDING))
    # A program that quotes the header's names has quoted the spaces that it means, too.
    if not top.written.startswith(dialect.delimiter.join(f'"{t.strip()}"' for t in dialect.titles)):
        _check_padding(dialect, first, header)
    return dialect.titles, chain(first, filled)


@dataclass(frozen=True)
class _Dialect:
    name: str  # of the file
    above: int  # lines above the header
    delimiter: str
    titles: list[str]  # up to the last that is not blank
    quoting: Any = csv.QUOTE_MINIMAL

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """The header, and then every row, empty ones too."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        parsed, written = tee(islice(lines, self.above, None))
        reader = csv.reader(parsed, delimiter=self.delimiter, quoting=self.quoting, strict=True)
        line, width = self.above + 1, len(self.titles)
        try:
            for cells in reader:
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.name}, line {line}: there are {len(cells)} cells, and the header "
                        f"names {width}. Put double quotes around text that holds "
                        f"{self.delimiter!r}."
                    )
                after = self.above + reader.line_num + 1
                yield Row(line, cells, "".join(islice(written, after - line)))
                line = after
        except csv.Error as error:
            if "field limit" in str(error):
                raise line_too_long(self.name, line) from None
            raise InputError(
                f"{self.name}, line {line}: a quoted cell does not end where it should. Put double "
                'quotes around the whole cell, and double each one inside it ("").'
            ) from None


def line_too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: the row is over the limit of {LONGEST_LINE:,} characters, and a "
        f"pair's text may have {LONGEST_CELL:,}. Shorten it, or close its quotation marks."
    )


def _find_header(lines: Iterable[str], name: str, header: Header) -> _Dialect:
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    readings = [
        (number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter), []))
        for number, line in enumerate(top)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not readings:
        raise InputError(f"{name} is empty. It needs a header and a row for each {header.row}.")
    if re.fullmatch(r"-{4,}\s*|-+(  -+)+\s*", "".join(top[1:2])):
        log.warning("%s looks like a table for the eye. Write it with --format csv or json.", name)
    # A lone word is a title if a header of several columns follows within two lines.
    number, delimiter, titles = min(
        readings, key=lambda each: (len(header.missing(each[2])), each[0] + 3 * (len(each[2]) < 2))
    )
    header.check(titles, f"{name}, line {number + 1}")
    named = max(index for index, title in enumerate(titles) if title.strip()) + 1
    return _Dialect(name, number, delimiter if len(titles) > 1 else _NO_DELIMITER, titles[:named])


def _with_quoting(quoted: _Dialect, lines: Lines, header: Header) -> _Dialect:
    """Decides whether quotation marks enclose cells or are text."""
    bare = replace(quoted, quoting=csv.QUOTE_NONE)
    if not any('"' in line for line in lines()) or not _is_table(bare, lines(), header):
        return quoted
    line, is_text = _quotation_marks(quoted, lines())
    if line:
        enclosing = "enclosing a cell. If they are part of the text, use JSON Lines"
        log.warning(
            "%s, line %d: quotation marks are read as %s. If they are meant to enclose cells, put "
            "them around the header's names too.",
            *(quoted.name, line, "part of the text" if is_text else enclosing),
        )
    return bare if is_text else quoted


def _is_table(bare: _Dialect, lines: Iterable[str], header: Header) -> bool:
    """Could the file have been written by joining its cells, with no quoting?"""
    needed = max(map(bare.titles.index, header.columns(bare.titles))) + 1
    rows = bare.rows(lines)
    try:
        if next(rows).cells[: len(bare.titles)] != bare.titles:
            return False
        return all(len(row.cells) >= needed or not row.written.strip() for row in rows)
    except InputError:
        return False


def _quotation_marks(quoted: _Dialect, lines: Iterable[str]) -> tuple[int | None, bool]:
    """The first line on which their meaning is in doubt, and whether they are likelier text.

    Many programs write tab-separated text with no quoting, whereas CSV has a standard.
    """
    delimiter = quoted.delimiter
    tabs, one_column = delimiter == "\t", delimiter == _NO_DELIMITER
    unquoted_cells = re.compile(rf'"(?:[^"]|"")*+"|([^{re.escape(delimiter)}]+)').findall
    enclosing = swallowing = None  # the first line on which they enclose a cell, or several lines
    stray = False  # Is there one in an unquoted cell? No program that quotes would write that.
    last_line = quoted.above
    try:
        for last_line, cells, written in quoted.rows(lines):
            if '"' in written:
                stray = stray or any('"' in cell for cell in unquoted_cells(written))
                if cells != (text := written.rstrip("\r\n")).split(delimiter):
                    enclosing = enclosing or last_line
                if "\n" in text or "\r" in text:
                    swallowing = swallowing or last_line
    except InputError:
        if tabs or one_column:
            return enclosing or last_line + 1, True
        raise
    if swallowing and (tabs or stray):
        return swallowing, True
    if tabs or stray:
        return enclosing, tabs and stray and enclosing is not None
    return None if one_column else swallowing, False


def _filled_rows(dialect: _Dialect, top: Row, rows: Iterator[Row], header: Header) -> Iterator[Row]:
    width, ending, said = len(dialect.titles), _line_break(top.written), set()
    needed = [dialect.titles.index(title) for title in header.columns(dialect.titles)]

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
        for index in needed if header.limited else ():
            if len(cells[index]) > LONGEST_CELL:
                problem = f"{dialect.titles[index]} {too_long(len(cells[index]))}"
                raise InputError(f"{dialect.name}, line {row.line}: {problem}.")
        if "".join(cells).strip():
            yield row
        elif all(cells[index] for index in needed) and (len(needed) > 1 or '"' in row.written):
            if '"' not in row.written:
                warn_once(row, f"holds only white space, and is read as a {header.row}")
            yield row


def _line_break(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _repeats_header(row: Row, top: Row, name: str) -> bool:
    """As where files were joined end to end, each perhaps with its byte-order mark."""
    first = row.cells[0] if row.cells else ""
    first = first[1:].strip('"') if first.startswith("\ufeff") else first
    if first not in top.cells or sorted(cells := [first, *row.cells[1:]]) != sorted(top.cells):
        return False
    if cells != top.cells:
        raise InputError(
            f"{name}, line {row.line}: the header comes again, in another order. "
            "Give all the rows their columns in one order."
        )
    return True


def _check_padding(dialect: _Dialect, rows: Sequence[Row], header: Header) -> None:
    """Spaces beside a delimiter may be layout or text, and the difference changes a pair."""
    titles, texts = dialect.titles, header.columns(dialect.titles)
    columns = {t: [row.cells[i] for row in rows if row.cells[i]] for i, t in enumerate(titles)}
    target, later = find_roles(titles).get("target"), titles[1:]

    def starts(names: Iterable[str], pattern: Any = _SPACES) -> list[bool]:
        return [cell.startswith(pattern) for name in names for cell in columns[name]]

    # A state or a target may well start with one space, so it takes a second sign.
    targets = [title for title in later if title == target]
    doubled = starts(targets, ("\t", *(a + b for a in _SPACES for b in (*_SPACES, '"'))))
    spaced = _most(starts(later))
    if all(title.startswith(_SPACES) for title in later):
        states = [title for title in later if title in texts and title != target]
        follows = any(starts(states)) or (spaced and (len(later) > 1 or _most(doubled)))
    else:
        follows = spaced and (_most(doubled) or _most(starts(set(later) - set(texts))))
    if not follows and not any(_is_padded_at_end(title, columns[title]) for title in texts):
        return
    problem = (
        f"{dialect.name}, line {rows[0].line}: a space {'follows' if follows else 'precedes'} "
        f"every delimiter, or many of them, and spaces are part of a {header.row}."
    )
    no_doubt = all([*(title.startswith(" ") for title in later), *starts(later, " ")])
    if follows and no_doubt and (later[1:] or (targets and all(starts(targets, ("  ", ' "'))))):
        raise InputError(f"{problem} Remove those that only pad the columns, in the header too.")
    log.warning("%s If they only pad the columns, remove them.", problem)


def _is_padded_at_end(title: str, cells: list[str]) -> bool:
    aligned = len(cells) > 1 and len(set(map(len, cells))) == 1
    return (
        (title.endswith(_SPACES) and any(cell.endswith(_SPACES) for cell in cells))
        or (aligned and any(cell.endswith("  ") for cell in cells))
        or _most(bool(cell.strip()) and cell[0] == cell[-1] == " " for cell in cells)
    )


def _most(answers: Iterable[bool]) -> bool:
    return sum(1 if answer else -1 for answer in answers) > 0


def _restore_line_breaks(sheet: Sheet) -> None:
    """Where no line of a file ends in a bare \\n, the breaks inside cells were converted too."""
    changed = []
    for cells in map(sheet.cells, sheet.columns):
        for row, cell in enumerate(cells):
            if "\r" in cell:
                cells[row] = cell.replace("\r\n", "\n").replace("\r", "\n")
                changed.append(row)
    if changed:
        message = "%s: line breaks inside cells are read as \\n. To keep a \\r, use JSON Lines."
        log.warning(message, sheet.where(min(changed)))
