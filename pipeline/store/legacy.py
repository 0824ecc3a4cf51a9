"""All that concerns the formats of earlier releases.

Version 1's study.json has no steps, and its files do not say what they are, so they are known by
their rows. Some of those rows would now come out otherwise, so all are replayed before they are
used. Versions 1 and 2 decoded a prompt without its context, so they have `old_texts`.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.store.arm import Addition, Arm, Step
from pipeline.store.due import Bookmark
from pipeline.store.footer import Footer, ShardFile, bookmarks_of_rows
from pipeline.store.inputs import (
    PAIR_COLUMNS,
    describe_texts,
    pairs_in,
    rows_by_shard,
    rows_by_state,
)
from pipeline.store.kinds.registry import kind_of
from pipeline.store.manifest import Manifest

# For each table of that release, a column that no other has.
_OWN_COLUMN = {
    "outcomes": "pair_id",
    "explore": "state_passes",
    "embeddings": "mean_squared_distance",
    "encode": "tokens_written",
    "invert": "tokens_recovered",
    "walk": "output_distance",
    "lens": "view",
    "attention_bound": "vacuous",
}
DOUBTED = "doubted"  # in a bookmark's notes
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[^][]*\]")


def upgraded(manifest: Manifest) -> Manifest:
    """Each of its studies' arms took one step, with all of its pairs."""

    def upgrade(arm: Arm) -> Arm:
        if arm.steps or arm.table != "outcomes" or "pairs" not in arm.shared:
            return arm
        step = Step(**vars(arm.first_depth), inputs=arm.inputs, shards=arm.shards)
        size = arm.shared.get("shard_size", arm.inputs)
        addition = Addition(rows=arm.inputs, pairs=arm.shared["pairs"], shard_size=size)
        return arm.model_copy(update={"steps": (step,), "additions": (addition,)})

    return manifest.model_copy(update={"arms": tuple(map(upgrade, manifest.arms))})


def footer_of(file: ShardFile, arm: Arm, *, notes: bool = False) -> Footer:
    """For a file of any version. What it does not say is worked out from its rows."""
    footer, kind = file.footer(notes=notes), kind_of(arm)
    if footer.inputs is None:
        rows = file.read(*{kind.key, "k", "status", "error"})
        marks = bookmarks_of_rows(kind, rows, arm.first_depth)
        marks = {name: replace(mark, old_texts=True) for name, mark in marks.items()}
        footer = replace(footer, inputs=len(marks), bookmarks=marks)
    return footer if file.name else replace(footer, provenance=[{"method version": "1"}])


def reopened(bookmark: Bookmark, spent: float, further: float, *, search: bool) -> Bookmark:
    """For an input whose rows are wrong by their `old_texts`, with so many `further` passes.

    Its prompts are typed again. With `search`, its proofs are void too, and its search starts anew.
    """
    notes: dict[str, Any] = {} if search else {"lengths": []} | dict(bookmark.notes)
    notes |= {DOUBTED: "proofs" if search else "texts"}
    notes |= {"budget": math.ceil(spent + further)} if further < math.inf else {}
    return Bookmark(
        bookmark.depth, bookmark.final and not search, bookmark.failed, True, notes=notes
    )


def undoubted(rows: list[dict[str, Any]], notes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A pair's stored rows, less what `reopened` has put in doubt."""
    if not (doubted := notes.get(DOUBTED)):
        return rows
    void = {"unreachable": "not_found"} if doubted == "proofs" else {}
    return [
        row | {"reached_as_text": None, "status": void.get(row["status"], row["status"])}
        if row["k"]
        else row
        for row in rows
    ]


class ShardedPairs:
    """The pairs that each shard of a study should hold."""

    def __init__(self, table: pa.Table, size: int) -> None:
        self._table = table.select(PAIR_COLUMNS).combine_chunks()
        self._rows = rows_by_shard(rows_by_state(pairs_in(table)), size)

    def __getitem__(self, shard: int) -> list[Pair]:
        return (
            list(pairs_in(self._table.take(self._rows[shard]))) if shard < len(self._rows) else []
        )


def arms_in(file: ShardFile) -> set[tuple[str, ...]]:
    """The model, precision and method of its rows."""
    rows = file.read("model", "precision", "method")
    distinct = rows.group_by(rows.column_names, use_threads=False).aggregate([])
    return {tuple(row.values()) for row in distinct.to_pylist()}


def inputs_in(file: ShardFile) -> dict[str, str]:
    """The ids of its pairs, states or texts in their order, each with its text."""
    rows = file.read("pair_id", "text_id", "state_id", "text", "state")
    return dict(zip(rows[0].to_pylist(), rows[1].to_pylist(), strict=True))


def fits(file: ShardFile, arm: Arm, shard: int, pairs: ShardedPairs | None) -> bool:
    """Whether the file, taken alone, could be this shard."""
    if not file.read(_OWN_COLUMN.get(arm.table, "")).num_columns:
        return False
    if arms_in(file) != {(arm.model, arm.precision, arm.method)}:
        return False
    if arm.table != "outcomes":
        return True
    rows, lengths = file.read("k", *PAIR_COLUMNS), [0, *arm.shared["lengths"]]
    if rows["k"].to_pylist() != lengths * (len(rows) // len(lengths)):
        return False
    if pairs is None:
        return True
    seen, given = list(pairs_in(rows.take(np.arange(0, len(rows), len(lengths))))), pairs[shard]
    return len(seen) == len(given) and all(map(_is_same_pair, seen, given))


def at_odds(arm: Arm, inputs: Mapping[int, dict[str, str]]) -> set[int]:
    """The shards whose inputs cannot all be right. Which of them is wrong cannot be known."""
    counts = Counter(name for each in inputs.values() for name in each)
    if doubled := {shard for shard, each in inputs.items() if any(counts[n] > 1 for n in each)}:
        return doubled
    if arm.table == "outcomes" or len(inputs) < arm.shards:
        return set()
    texts = {name: text for shard in sorted(inputs) for name, text in inputs[shard].items() if name}
    wanted = arm.settings.get("texts") or arm.settings.get("states")
    return set() if describe_texts(texts) == wanted else set(inputs)


def refuse_clash(name: str, arm: Arm, listed: list[Arm], unlisted: list[tuple[str, ...]]) -> None:
    """Files that do not say their settings admit a new arm only where it must agree with them."""
    rivals = [label for label in unlisted if label[0] == arm.table]
    same = [label for label in rivals if label[1:] == (arm.model, arm.precision, arm.method)]
    # The arms of `outcomes` share their pairs and settings, so one that is listed speaks for all.
    unknown = arm.table == "outcomes" and not any(each.table == arm.table for each in listed)
    if clashes := same or (rivals if unknown else []):
        raise InputError(
            f"{name} holds {in_words(*clashes[0])}, which no study.json lists and "
            "this command did not write. First run the command that did, or give another --out."
        )


def in_words(table: str, model: str, precision: str, method: str) -> str:
    return f"{table} of {method} on {model} in {precision}"


def _is_same_pair(seen: Pair, given: Pair) -> bool:
    sides = (
        (seen.state, seen.state_ids, given.state, given.state_ids),
        (seen.target, seen.target_ids, given.target, given.target_ids),
    )
    return seen.pair_id == given.pair_id and all(
        ids == given_ids if given_ids else _could_decode_to(given_text or "", text or "")
        for text, ids, given_text, given_ids in sides
    )


def _could_decode_to(given: str, decoded: str) -> bool:
    """A tokenizer may drop, normalise or mark as unknown what it reads, but invents no letter."""
    if given == decoded:
        return True
    left = iter(_letters(given))
    return all(letter in left for letter in _letters(_SPECIAL_TOKEN.sub("", decoded)))


def _letters(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKD", text).casefold()
    return [letter for letter in unicodedata.normalize("NFKD", folded) if letter.isalnum()]


def unseen_fault(arm: Arm, target: Iterable[int], partial: Mapping[int, bytes]) -> str | None:
    """What that release did wrong in a search, and no replay would show.

    `partial` has the tokens that hold part of a character.
    """
    if arm.method_name != "soft" and "start" in arm.settings:
        return "the method did not test the start that it was given"
    if not arm.echo and not partial.keys().isdisjoint(target):
        return "parts of different characters were taken for echoes of each other"
    if partial and "\N{REPLACEMENT CHARACTER}" in "".join(arm.shared.get("ban", ())):
        return "parts of characters were banned by their text, not their bytes"
    return None
