"""From a file, or a table in memory, to a checked table of pairs."""

import os
import re
from typing import Any

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, read_input
from pipeline.pairs.columns import (
    APOSTROPHES,
    PAIR_HEADER,
    Header,
    find_column,
    find_roles,
)
from pipeline.pairs.delimited import read_delimited
from pipeline.pairs.json_rows import read_json
from pipeline.pairs.named import NamedColumns
from pipeline.pairs.parse import Pairs as Pairs
from pipeline.pairs.parse import ParsedColumns, check_pair_ids
from pipeline.pairs.sheet import Sheet
from pipeline.pairs.spaces import warn_of_joined, warn_of_spaces_in_replies
from pipeline.pairs.tables import read_in_memory, read_parquet
from pipeline.settings.framing import Framing
from pipeline.settings.goal import GoalSettings

_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed. Unpack it first",
}


def read_pairs(
    source: Any,
    *,
    add_space: bool = False,
    framing: Framing | None = None,
    goal: GoalSettings | None = None,
) -> Pairs:
    """From a path or address, a pandas or polars frame, an Arrow table or a list of dicts."""
    framing, goal = framing or Framing(), goal or GoalSettings()
    header = NamedColumns.of(framing, goal).header(stateless=framing.stateless)
    if isinstance(source, str | os.PathLike):
        sheet = read_sheet(StoragePath.of(source), header)
    else:
        sheet = read_in_memory(source, "pairs", header)
    columns = ParsedColumns(sheet, framing, goal)
    if not columns.numbered:
        check_pair_ids(sheet, columns.own["pair_id"])
    if add_space:
        columns.add_spaces()
    if framing.chat and not framing.prefill:  # The targets open a reply, and need no space.
        any(warn_of_spaces_in_replies(sheet, each) for each in columns.continuations())
    elif not add_space:
        any(warn_of_joined(sheet, each, columns.preceding) for each in columns.continuations())
    return columns.pairs()


def read_sheet(path: StoragePath, header: Header = PAIR_HEADER) -> Sheet:
    """Mostly the content decides the format, as files are often misnamed."""
    data = read_input(path)
    if data.startswith(b"PAR1"):
        return read_parquet(data, path.name, header)
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise InputError(f"{path.name} is {kind}.")
    text = decode(data, path.name)
    named_json = path.path.lower().endswith((".json", ".jsonl", ".ndjson"))
    if re.match(r"\s*\S" if named_json else r'\s*+(\{|\[\s*+[{[])\s*+"', text):
        return read_json(text, path.name, header)
    return _without_apostrophes(read_delimited(text, path.name, header))


def _without_apostrophes(sheet: Sheet) -> Sheet:
    """Takes off those that `reach pairs` put on to keep a spreadsheet from running a cell."""
    marks = sheet.columns.pop(find_column(sheet.columns, [APOSTROPHES]) or "", [])
    roles = find_roles(sheet.columns)
    for row, sides in enumerate(marks):
        for side in roles.keys() & str(sides).split():
            cells = sheet.cells(roles[side])
            cells[row] = cells[row].removeprefix("'")
    return sheet
