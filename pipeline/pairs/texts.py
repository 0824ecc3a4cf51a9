"""The texts of a probe, or the states of `reach explore`."""

import re
from collections.abc import Sequence
from typing import Any

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, read_input
from pipeline.pairs.cells import as_text
from pipeline.pairs.columns import ROLES, Header
from pipeline.pairs.parse import check_pair_ids, parse_column
from pipeline.pairs.read import read_sheet
from pipeline.pairs.sheet import Sheet

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


def read_texts(kind: str, typed: Sequence[str], file: str | None) -> dict[str, str]:
    """Each distinct text by its id: those that were `typed` as flags, or those of a file."""
    if typed and file:
        raise InputError(f"Give --{kind} or --{kind}s, not both.")
    names = (kind, "text", *ROLES["state"])
    if file is None:
        sheet = Sheet(f"--{kind}", {kind: list(typed)}, range(1, len(typed) + 1), "number")
    elif (path := StoragePath.of(file)).path.lower().endswith(_TABLES):
        sheet = read_sheet(path, Header((names,), kind, f'{{"{kind}": "The sky is"}}'))
    else:
        lines = enumerate(re.split(r"\r\n?|\n", decode(read_input(path), path.name)), 1)
        filled = {number: line for number, line in lines if line.strip()}
        sheet = Sheet(path.name, {kind: list(filled.values())}, list(filled))
    if file and not sheet.numbers:
        raise InputError(f"{sheet.name} has no {kind}s. Add a line for each.")

    texts = parse_column(sheet, sheet.choose(names), as_text)
    if None in texts:
        raise InputError(f"{sheet.where(texts.index(None))}: the {kind} is empty. Remove it.")
    ids: list[Any] = [str(row) for row in range(len(texts))]
    if column := sheet.choose((f"{kind}_id", "id")):
        ids = parse_column(sheet, column, as_text)
        check_pair_ids(sheet, ids)
    first = dict(zip(reversed(texts), reversed(ids), strict=True))
    return {name: text for name, text in zip(ids, texts, strict=True) if first[text] == name}
