"""Tells by its rows whether a file of the first release is the shard that its name says."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from pipeline.core.records import Pair
from pipeline.store.footer import ShardFile
from pipeline.store.inputs import (
    PAIR_COLUMNS,
    describe_texts,
    pairs_in,
    rows_by_shard,
    rows_by_state,
)
from pipeline.store.manifest import Arm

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
_SPECIAL_TOKEN = re.compile(r"<[^<>]*>|\[[^][]*\]")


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
