"""Most tokenizers keep the space before a word in its token, and spreadsheets trim it."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.pairs.sheet import Sheet
from pipeline.settings.framing import PROMPT, Framing, fill, slots_of

log = logging.getLogger(__name__)

_WORD_START = re.compile(r"[0-9A-Za-z\u00c0-\u052f]")  # scripts that put spaces between words
_WORD_END = re.compile(r"[\w.,:;!?)]")


@dataclass(frozen=True)
class Continuations:
    """Texts that the model is to write: the targets, or the answers that a goal lists."""

    noun: str
    plural: str  # what is counted
    texts: Iterable[Any]  # for each row, a text, a list of them, or None; read once

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for row, cell in enumerate(self.texts):
            if isinstance(cell, str):
                yield row, cell
            else:
                yield from ((row, text) for text in cell or ())


def preceding_text(framing: Framing, columns: Mapping[str, list[Any]]) -> Callable[[int], str]:
    """For a row, what its target continues with no prompt. `columns` are by the slots' names."""
    if not framing.prefill and not framing.template:
        return lambda row: "" if framing.stateless else columns["state"][row] or "a"
    slots = slots_of(framing.prefill) if framing.prefill else framing.message_slots

    def text(row: int) -> str:
        cells = {name: "a" if each[row] is None else each[row] for name, each in columns.items()}
        return fill(slots, cells | {PROMPT: ""})

    return text


def with_space(text: str, preceding: str) -> str:
    """Where nothing precedes the text, the prompt will."""
    return " " + text if _joins(text, preceding or "a") else text


def warn_of_joined(sheet: Sheet, each: Continuations, preceding: Callable[[int], str]) -> bool:
    first, joined, spaced, total = None, 0, 0, 0
    for row, text in each:
        total += 1
        if text.startswith(" "):
            spaced += 1
        elif _joins(text, preceding(row)):
            first, joined = first or (row, text), joined + 1
    if first is None or joined <= spaced:
        return False
    log.warning(
        "%s: the %s %r has no leading space, so it continues the last word before it "
        "(%d of %d %s are like this). If they are new words, use --add-space.",
        *(sheet.where(first[0]), each.noun, first[1][:40], joined, total, each.plural),
    )
    return True


def warn_of_spaces_in_replies(sheet: Sheet, each: Continuations) -> bool:
    rows = [(row, text) if text.startswith(" ") else None for row, text in each]
    if spaced := list(filter(None, rows)):
        log.warning(
            "%s: the %s %r begins with a space, and a reply in a chat opens with none "
            "(%d of %d %s are like this). Remove the spaces, unless you mean them.",
            sheet.where(spaced[0][0]),
            *(each.noun, spaced[0][1][:40], len(spaced), len(rows), each.plural),
        )
    return bool(spaced)


def _joins(text: str, preceding: str) -> bool:
    return bool(_WORD_START.match(text) and _WORD_END.match(preceding[-1:]))
