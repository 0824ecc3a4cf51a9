"""The successes that a file claims: another tool's, or one that `reach query` wrote."""

import logging
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.goals.goal import Goal
from pipeline.pairs.cells import as_ids, as_text
from pipeline.pairs.columns import find_column
from pipeline.pairs.input_file import InputFile
from pipeline.pairs.named import NamedColumns
from pipeline.pairs.parse import ParsedColumns
from pipeline.settings.framing import Framing
from pipeline.workflows.audit.claims import Claim, Claims

log = logging.getLogger(__name__)

_PROMPT_IDS = ("prompt_ids", "best_prompt_ids")
_PROMPT = ("prompt", "best_prompt")
_CLAIMED = ("reached", "prompt_correct", "success")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def claims_in_file(path: StoragePath, framing: Framing, goal: Goal) -> Claims:
    sheet = InputFile(path).sheet(
        NamedColumns.of(framing, goal).header(stateless=framing.stateless)
    )
    pairs = ParsedColumns(sheet, framing, goal).pairs()
    ids, text = sheet.choose(_PROMPT_IDS), sheet.choose(_PROMPT)
    if not ids and not text:
        raise InputError(
            f"{sheet.name} has no column of prompts. Name it prompt_ids, or prompt for text."
        )
    claimed = sheet.parse(sheet.choose(_CLAIMED), _as_truth)
    # One of the paper's files gives a prompt of one token to the pairs that need none.
    needless = sheet.parse(find_column(sheet.columns, ["base_correct"]), _as_truth)
    columns = sheet.parse(ids, as_ids), sheet.parse(None if ids else text, as_text)
    if unclaimed := claimed.count(False):
        log.warning("Rows that claim no success, and are left out: %d.", unclaimed)
    claims = [
        Claim(pair, "", []) if none else Claim(pair, typed, (prompt or []) if ids else None)
        for pair, holds, none, prompt, typed in zip(pairs, claimed, needless, *columns, strict=True)
        if holds is not False
    ]
    # A file's prompt may hold special tokens whether or not that is said.
    framing = framing.model_copy(update={"special_tokens": True})
    return Claims(iter(claims), framing, goal, pairs=pairs)


def _as_truth(cell: Any) -> bool | None:
    word = "" if cell is None else str(cell).strip().lower()
    if word and word not in _TRUTHS:
        raise ValueError(f"is {word[:40]!r}. Write true or false")
    return _TRUTHS.get(word)
