"""Pairs as a file that reads back exactly."""

import csv
import io
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.core.text import FORMULA_STARTS
from pipeline.pairs.columns import APOSTROPHES

_DELIMITERS = {"csv": ",", "tsv": "\t"}


def format_of(path: StoragePath) -> str:
    suffix = path.path.lower().rpartition(".")[2]
    if suffix not in ("parquet", "jsonl", *_DELIMITERS):
        raise InputError(f"{path.name}: end the name in .parquet, .jsonl, .csv or .tsv.")
    return suffix


def serialise(rows: list[dict[str, Any]], form: str) -> bytes:
    if form == "parquet":
        return as_parquet(pa.Table.from_pylist(rows))
    if form == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    rows = [_guarded(row) for row in rows]
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO(newline="")
    options: Any = {"delimiter": _DELIMITERS[form], "quoting": csv.QUOTE_NONNUMERIC}
    writer = csv.DictWriter(text, names, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return bytes(sink.getvalue())


def _guarded(row: dict[str, Any]) -> dict[str, Any]:
    """With an apostrophe before what a spreadsheet would run, and a note that says where."""
    risky = [side for side in ("state", "target") if str(row[side]).startswith(FORMULA_STARTS)]
    if not risky:
        return row
    return row | {side: f"'{row[side]}" for side in risky} | {APOSTROPHES: " ".join(risky)}
