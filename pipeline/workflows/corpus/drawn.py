"""A file that `reach pairs` drew earlier, and that its user may have edited since."""

import re
from collections import defaultdict
from typing import Any

import pyarrow as pa

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError, gist
from pipeline.core.files import StoragePath
from pipeline.pairs.cells import as_text, is_missing
from pipeline.pairs.parse import parse_column
from pipeline.pairs.read import read_sheet
from pipeline.workflows.corpus.settings import DrawSettings
from pipeline.workflows.corpus.write import as_parquet, serialise

_ALWAYS = ("id", "state", "state_length", "state_id", "target")
_NUMBERS = ("state_length", "state_id", "rank")


class DrawnFile:
    def __init__(self, path: StoragePath, design: DrawSettings) -> None:
        self._path, self._sheet = path, read_sheet(path)
        sheet = self._sheet
        if missing := [name for name in _ALWAYS if name not in sheet.columns]:
            raise InputError(
                f"{sheet.name} has no column {missing[0]!r}, so `reach pairs` did not draw it, or "
                "it has lost that column. Put the column back, or give another --out."
            )
        self._numbers = {
            name: parse_column(sheet, name, _as_number)
            for name in _NUMBERS
            if name in sheet.columns
        }
        self._ids = set(parse_column(sheet, "id", as_text))
        # By state's text. Rows that the user wrote have no number, but their states are taken too.
        self.targets: dict[str, list[str | None]] = defaultdict(list)
        states, targets = (parse_column(sheet, side, as_text) for side in ("state", "target"))
        for state, target in zip(states, targets, strict=True):
            self.targets[state].append(target)
        numbered = zip(self._numbers["state_id"], self._numbers["state_length"], strict=True)
        self.lengths = {number: length for number, length in numbered if number is not None}
        self.drawn = max(self.lengths, default=-1) + 1  # states, with those deleted since
        self._check_columns(design)

    def __len__(self) -> int:
        return len(self._sheet.numbers)

    def other_settings(self, flags: str) -> InputError:
        return InputError(
            f"{self._sheet.name} was drawn with other settings, or most of it has been rewritten. "
            f"Give the same {flags} as then, or another --out."
        )

    def followed_by(self, rows: list[dict[str, Any]], form: str) -> bytes:
        sheet = self._sheet
        if taken := [row["id"] for row in rows if row["id"] in self._ids]:
            raise InputError(f"{sheet.name} has a row with the next id, {taken[0]!r}. Rename it.")
        if form == "parquet":
            try:
                tables = [pa.table(sheet.columns), pa.Table.from_pylist(rows)]
                return as_parquet(pa.concat_tables(tables, promote_options="permissive"))
            except pa.ArrowException as error:
                raise InputError(
                    f"{sheet.name}: a column has changed its type ({gist(error)}). Change it back."
                ) from None
        if form == "jsonl" and sheet.unit == "line":
            text = decode(self._path.read(), sheet.name)
            if text.lstrip().startswith("{"):
                return (text.rstrip() + "\n").encode() + serialise(rows, form)
        columns = {name: sheet.cells(name) for name in sheet.columns} | self._numbers
        earlier = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        return serialise(earlier + rows, form)

    def _check_columns(self, design: DrawSettings) -> None:
        columns = self._sheet.columns
        if design.ids != ("state_ids" in columns):
            raise self.other_settings("--ids")
        if design.kind in ("top", "ranks") and "rank" not in columns:
            raise self.other_settings("--targets")
        if not {*design.state_lengths, None} >= set(self.lengths.values()):
            raise self.other_settings("--state-lengths")


def _as_number(cell: Any) -> int | None:
    """pandas makes floats of a column that has an empty cell."""
    if is_missing(cell) or cell == "":
        return None
    if not (digits := re.fullmatch(r"\s*(\d{1,7})(\.0+)?\s*", str(cell))):
        raise ValueError(f"is {str(cell)[:40]!r}, not a whole number. Put it back, or empty it")
    return int(digits[1])
