"""All that concerns format version 1, which the first release wrote.

Its study.json has no steps, and its files do not say what they are, so they are known by their
rows. A few of those rows would now come out otherwise, and this module remembers why.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline.core.errors import InputError, PairError
from pipeline.core.records import Pair
from pipeline.goals.problem import Problem
from pipeline.store.arm import Addition, Arm, Step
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

if TYPE_CHECKING:  # Reading results needs no torch.
    from pipeline.models.source import ModelInfo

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
_CHECKED_COLUMNS = ["pair_id", "k", "status", "target_ids", "prompt_ids", "echo"]
_WITH_VECTORS = ("soft", "project", "cold")
_NAMED_PAIRS, _NAMED_FILES = 10, 20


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
        footer = replace(footer, inputs=len(marks), bookmarks=marks)
    return footer if file.name else replace(footer, provenance=[{"method version": "1"}])


def with_true_target(stored: Pair, given: Pair, same_text: Callable[[str, str], bool]) -> Pair:
    """A target that its tokenizer could not spell was stored as what its tokens read."""
    if given.target_ids or same_text(given.target or "", stored.target or ""):
        return stored
    return replace(stored, target=given.target, target_ids=None)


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


@dataclass(frozen=True)
class _Outdated:
    file: str
    reason: str | None  # why all of its rows are
    pairs: dict[str, str]  # or else why these pairs' rows are, by id


def outdated_rows(
    arm: Arm,
    files: Iterable[tuple[str, ShardFile | None]],
    pairs: Mapping[str, Pair],
    model: ModelInfo,
) -> list[str]:
    """A line for each of these files that has any, or one pattern for a large arm full of them.

    `pairs` are as the user gave them, by id. `model` is the arm's own, under the arm's framing.
    """
    release, shards = _FirstRelease(model), []
    reason = release.fault_of_arm(arm)
    for name, file in files:
        if reason:
            shards.append(_Outdated(name, reason, {}))
        elif file and arm.table == "outcomes" and arm.revision == model.revision:
            rows = file.read(*_CHECKED_COLUMNS).to_pylist()
            if faults := dict(release.faults_of_pairs(rows, pairs, arm)):
                shards.append(_Outdated(name, None, faults))
    if len(shards) == arm.shards > _NAMED_FILES:
        faults = {pair: why for shard in shards for pair, why in shard.pairs.items()}
        shards = [_Outdated(f"{arm.table}/{arm.stem}-*.parquet", reason, faults)]
    return [f"  {shard.file}: {_reasons(shard)}" for shard in shards]


def _reasons(shard: _Outdated) -> str:
    if shard.reason:
        return f"in every row, {shard.reason}"
    by_reason = defaultdict(list)
    for pair_id, reason in shard.pairs.items():
        by_reason[reason].append(pair_id)
    return "; ".join(f"for {_some(ids)}, {reason}" for reason, ids in by_reason.items())


def _some(ids: list[str]) -> str:
    more = f" and {len(ids) - _NAMED_PAIRS:,} more" * (len(ids) > _NAMED_PAIRS)
    return f"pair{'s' * (len(ids) > 1)} {', '.join(map(repr, ids[:_NAMED_PAIRS]))}{more}"


class _FirstRelease:
    """How it framed a pair, and judged an echo."""

    def __init__(self, model: ModelInfo) -> None:
        self._model, self._layout, self._vocabulary = model, model.layout, model.vocabulary

    def fault_of_arm(self, arm: Arm) -> str | None:
        source, framing = self._model.source, self._layout.framing
        if source.adapter:
            return "the model's adapter was ignored, unless peft happened to be installed"
        if arm.revision != self._model.revision:
            return None
        if source.precision not in (None, arm.precision):
            return f"the weights were {source.precision}, not {arm.precision}"
        if arm.precision == "int8" and (fault := self._fault_of_int8()):
            return fault
        name, config = arm.settings.get("name"), self._model.config.get_text_config()
        if name in _WITH_VECTORS and getattr(config, "hidden_size_per_layer_input", None):
            return "vectors gave other logits than the tokens that they copy"
        if name != "soft" and "start" in arm.settings:
            return "the method did not test the start that it was given"
        if framing.ban or framing.ascii:
            texts = [self._vocabulary.texts[token] for token in self._vocabulary.partial]
            banned = set(map(_fold, framing.ban)) & set(map(_fold, texts))
            if (not all(texts)) if framing.ascii else banned:  # ASCII admitted those with no text.
                return "parts of characters were banned or allowed by their text, not their bytes"
        return None

    def faults_of_pairs(
        self, rows: Iterable[dict[str, Any]], pairs: Mapping[str, Pair], arm: Arm
    ) -> Iterator[tuple[str, str]]:
        by_pair = defaultdict(list)
        for row in rows:
            by_pair[row["pair_id"]].append(row)
        for pair_id, own in by_pair.items():
            if pair_id in pairs and (fault := self._fault_of_pair(pairs[pair_id], own, arm)):
                yield pair_id, fault

    def _fault_of_int8(self) -> str | None:
        from pipeline.models.precision import left_by_the_loader, skeleton, stored_quantisation

        source, config = self._model.source, self._model.config
        if source.precision:
            batched = stored_quantisation(config).get("llm_int8_threshold", 6.0) > 0
            return (
                "the checkpoint's outlier threshold tied logits to the batch" if batched else None
            )
        modules = skeleton(config, source.name, source.trust_remote_code)
        return "the large layers were not quantised" if left_by_the_loader(modules) else None

    def _fault_of_pair(self, pair: Pair, rows: list[dict[str, Any]], arm: Arm) -> str | None:
        failed = all(row["status"] == "error" for row in rows)
        try:
            problem = self._layout.pose(pair)
        except PairError:
            return None if failed else "the model cannot write the target"
        if (problem.before, problem.after) != self._framed(problem):
            return "the model was shown other tokens than its tokenizer or template gives"
        if failed:
            return None
        if list(problem.target) != rows[0]["target_ids"]:
            return "the target had other tokens"
        if self._echo_differs(problem, rows, banned=arm.settings.get("echo") is False):
            return "parts of different characters were taken for echoes of each other"
        return None

    def _framed(self, problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
        opening, closing = self._surroundings
        if self._layout.framing.position == "before":
            return opening, problem.state + closing
        return opening + problem.state, closing

    @cached_property
    def _surroundings(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        layout, tokenizer = self._layout, self._vocabulary.tokenizer
        if layout.chat:
            opening, closing = map(self._vocabulary.encode, layout.chat.surroundings())
            return layout.started(opening), tuple(closing)
        if self._model.config.is_encoder_decoder:
            end = tokenizer.eos_token_id
            return layout.started([]), () if end is None else (end,)
        added = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        return layout.started(added), ()

    def _echo_differs(self, problem: Problem, rows: list[dict[str, Any]], banned: bool) -> bool:
        now = set(self._vocabulary.echoes(problem.target).tolist())
        if banned:
            texts = (_fold(self._vocabulary.decode([token])) for token in problem.target)
            return now != {token for text in texts for token in self._by_text.get(text, ())}
        judged = (row for row in rows if row["echo"] is not None)
        return any(row["echo"] == now.isdisjoint(row["prompt_ids"]) for row in judged)

    @cached_property
    def _by_text(self) -> dict[str, list[int]]:
        tokens = defaultdict(list)
        for token, text in self._vocabulary.texts.items():
            tokens[_fold(text)].append(token)
        return tokens


def _fold(text: str) -> str:
    return text.strip().casefold()
