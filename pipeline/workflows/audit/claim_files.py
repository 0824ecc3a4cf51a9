"""The successes that a file claims: another tool's, or one that `reach query` wrote."""

import json
import logging
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.core.records import Claim, Floats
from pipeline.goals.goal import Goal
from pipeline.pairs.cells import as_ids, as_text, is_missing
from pipeline.pairs.columns import find_column
from pipeline.pairs.input_file import read_sheet
from pipeline.pairs.read import NamedColumns, ParsedColumns
from pipeline.pairs.sheet import Sheet
from pipeline.settings.framing import Framing
from pipeline.workflows.audit.claims import Claims

log = logging.getLogger(__name__)

_PROMPT_IDS = ("prompt_ids", "best_prompt_ids")
_PROMPT = ("prompt", "best_prompt")
_CLAIMED = ("reached", "prompt_correct", "success")
_OUTCOME = {"model", "precision", "method"}  # the columns by which our own tables are known
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def claims_in_file(path: StoragePath, framing: Framing, goal: Goal) -> list[Claims]:
    """Grouped by the model and precision that the file names."""
    named = NamedColumns.of(framing, goal)
    sheet = read_sheet(path, named.header(stateless=framing.stateless))
    if is_ours := sheet.columns.keys() >= _OUTCOME:
        if "target" in sheet.columns and "answer" not in named.names:
            sheet.columns.pop("answer", None)  # what the model wrote, and not another target
        if others := set(_labels(sheet, "goal")) - {None, goal.name}:
            message = "%s has the goal %r, but is replayed under %r. Give its study's flags."
            log.warning(message, sheet.name, min(others), goal.name)
    pairs = ParsedColumns(sheet, framing, goal).pairs()
    ids, text = sheet.choose(_PROMPT_IDS), sheet.choose(_PROMPT)
    if not ids and not text:
        raise InputError(
            f"{sheet.name} has no column of prompts. Name it prompt_ids, or prompt for text."
        )
    claimed = sheet.parse(sheet.choose(_CLAIMED), _as_truth)
    # One of the paper's files gives a prompt of one token to the pairs that need none.
    needless = sheet.parse(find_column(sheet.columns, ["base_correct"]), _as_truth)
    if unclaimed := claimed.count(False):
        log.warning("Rows that claim no success, and are left out: %d.", unclaimed)
    # Our own text spells its ids, so it can stand in for them under another tokenizer.
    typed = sheet.parse(text if is_ours or not ids else None, lambda cell: as_text(cell) or "")
    tokens, vectors = sheet.parse(ids, as_ids), _vectors(sheet, claimed)
    origins = zip(_labels(sheet, "model"), _labels(sheet, "precision"), strict=True)
    groups = defaultdict(list)
    for row, (pair, origin) in enumerate(zip(pairs, origins, strict=True)):
        if claimed[row] is not False:
            prompt = typed[row], (tokens[row] or []) if ids else None, vectors[row]
            groups[origin].append(Claim(pair, "", []) if needless[row] else Claim(pair, *prompt))
    # A file's prompt may hold special tokens whether or not that is said.
    framing = framing.model_copy(update={"special_tokens": True})
    return [
        Claims(iter(claims), framing, goal, None, None if is_ours else pairs, *origin)
        for origin, claims in groups.items()
    ]


def _labels(sheet: Sheet, name: str) -> list[Any]:
    """Another tool may mean anything by such a column, so only its text counts."""
    column = find_column(sheet.columns, [name])
    return sheet.parse(
        column, lambda cell: (cell.strip() or None) if isinstance(cell, str) else None
    )


def _vectors(sheet: Sheet, claimed: list[bool | None]) -> list[Floats | None]:
    """Each row's soft prompt. A universal one stands on just one row of its arm and k."""
    vectors = sheet.parse(find_column(sheet.columns, ["prompt_embeddings"]), _as_vectors)
    if sheet.columns.keys() >= {"split", "k", *_OUTCOME}:
        keys = list(zip(*(sheet.parse(name, str) for name in ("k", *_OUTCOME)), strict=True))
        held = {key: each for key, each in zip(keys, vectors, strict=True) if each is not None}
        vectors = list(map(held.get, keys))
    lengths = sheet.parse(find_column(sheet.columns, ["prompt_length"]), str)
    for row, kind in enumerate(_labels(sheet, "prompt_kind")):
        if kind == "embeddings" and claimed[row] and vectors[row] is None and lengths[row] != "0":
            raise InputError(
                f"{sheet.where(row)}: this soft prompt's vectors are not in the file. Add them as "
                "prompt_embeddings, or verify the folder of results."
            )
    return vectors


def _as_vectors(cell: Any) -> Floats | None:
    if is_missing(cell) or cell in ("", "[]", []):
        return None
    with suppress(ValueError, TypeError, RecursionError):
        vectors = np.array(json.loads(cell) if isinstance(cell, str) else cell, np.float32)
        if vectors.ndim == 2:
            return vectors
    raise ValueError("is not a list of vectors. Write it as in [[0.1, 0.2], [0.3, 0.4]]")


def _as_truth(cell: Any) -> bool | None:
    word = "" if cell is None else str(cell).strip().lower()
    if word and word not in _TRUTHS:
        raise ValueError(f"is {word[:40]!r}. Write true or false")
    return _TRUTHS.get(word)
