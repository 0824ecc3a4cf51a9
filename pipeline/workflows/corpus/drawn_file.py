"""The file that `reach pairs` writes, and reads again to add to it."""

import io
import json
import re
from collections import Counter, defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import InputError, gist
from pipeline.core.files import StoragePath
from pipeline.pairs.cells import as_text, is_missing
from pipeline.pairs.delimited import write_delimited
from pipeline.pairs.input_file import InputFile
from pipeline.store.kinds.sql import PASSAGE
from pipeline.workflows.corpus.settings import DrawSettings

_ALWAYS = ("id", "state", "state_length", "state_id", "target")
_NUMBERS = ("state_length", "state_id", PASSAGE, "rank")
_DELIMITERS = {"csv": ",", "tsv": "\t"}


class EarlierFile:
    """A file that was drawn earlier, and that its user may have edited since."""

    def __init__(self, path: StoragePath, design: DrawSettings) -> None:
        self._file = InputFile(path)
        self.sheet = sheet = self._file.sheet()
        if missing := [name for name in _ALWAYS if name not in sheet.columns]:
            raise InputError(
                f"{sheet.name} has no column {missing[0]!r}, so `reach pairs` did not draw it, or "
                "it has lost that column. Put the column back, or give another --out."
            )
        self._numbers = {
            name: sheet.parse(name, _as_number) for name in _NUMBERS if name in sheet.columns
        }
        # By state's text. Rows that the user wrote have no number, but their states are taken too.
        self.targets: dict[str, Counter[str | None]] = defaultdict(Counter)
        states, targets = (sheet.parse(side, as_text) for side in ("state", "target"))
        for state, target in zip(states, targets, strict=True):
            self.targets[state][target] += 1
        numbered = zip(self._numbers["state_id"], self._numbers["state_length"], strict=True)
        by_length = sorted(numbered, key=lambda each: each[1] or 0)  # The longest nested one wins.
        self.lengths = {number: length for number, length in by_length if number is not None}
        self.drawn = max(self.lengths, default=-1) + 1  # states, with those deleted since
        if design.ids != ("state_ids" in sheet.columns):
            raise self.other_settings("--ids")
        if design.nested != (PASSAGE in sheet.columns):
            raise self.other_settings("--nested")
        if design.is_ranked and "rank" not in sheet.columns:
            raise self.other_settings("--targets")
        if not {*design.state_lengths, None} >= set(self.lengths.values()):
            raise self.other_settings("--state-lengths")

    def other_settings(self, flags: str) -> InputError:
        return InputError(
            f"{self.sheet.name} was drawn with other settings, or most of it has been rewritten. "
            f"Give the same {flags} as then, or another --out."
        )

    def followed_by(self, rows: list[dict[str, Any]], form: str) -> bytes:
        sheet, ids = self.sheet, set(self.sheet.parse("id", as_text))
        if taken := [row["id"] for row in rows if row["id"] in ids]:
            raise InputError(f"{sheet.name} has a row with the next id, {taken[0]!r}. Rename it.")
        if form == "parquet":
            try:
                tables = [pa.table(sheet.columns), _as_table(rows)]
                return _as_parquet(pa.concat_tables(tables, promote_options="permissive"))
            except pa.ArrowException as error:
                raise InputError(
                    f"{sheet.name}: a column has changed its type ({gist(error)}). Change it back."
                ) from None
        if form == "jsonl" and sheet.unit == "line" and self._file.text.lstrip().startswith("{"):
            return (self._file.text.rstrip() + "\n").encode() + serialise(rows, form)
        columns = {name: sheet.cells(name) for name in sheet.columns} | self._numbers
        earlier = zip(*columns.values(), strict=True)
        return serialise([dict(zip(columns, row, strict=True)) for row in earlier] + rows, form)


def _as_number(cell: Any) -> int | None:
    """pandas makes floats of a column that has an empty cell."""
    if is_missing(cell) or cell == "":
        return None
    if not (digits := re.fullmatch(r"\s*(\d{1,7})(\.0+)?\s*", str(cell))):
        raise ValueError(f"is {str(cell)[:40]!r}, not a whole number. Put it back, or empty it")
    return int(digits[1])


def format_of(path: StoragePath) -> str:
    suffix = path.path.lower().rpartition(".")[2]
    if suffix not in ("parquet", "jsonl", *_DELIMITERS):
        raise InputError(f"{path.name}: end the name in .parquet, .jsonl, .csv or .tsv.")
    return suffix


def serialise(rows: list[dict[str, Any]], form: str) -> bytes:
    if form == "parquet":
        return _as_parquet(_as_table(rows))
    if form == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO(newline="")
    cells = [[row.get(name) for name in names] for row in rows]
    # The user's own columns stay as the user wrote them.
    write_delimited(text, names, lambda: cells, ("state", "target"), _DELIMITERS[form])
    return text.getvalue().encode()


def _as_table(rows: list[dict[str, Any]]) -> pa.Table:
    """`from_pylist` would keep only the first row's columns."""
    return pa.Table.from_struct_array(pa.array(rows))


def _as_parquet(table: pa.Table) -> bytes:
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()
