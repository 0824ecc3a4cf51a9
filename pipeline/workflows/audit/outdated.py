"""The rows that the first release stored and that would now come out otherwise.

This is the one place that remembers how that release framed a pair and judged an echo.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import PairError
from pipeline.core.records import Pair, Problem
from pipeline.models.precision import skeleton
from pipeline.models.quantisation import left_by_the_loader, stored_quantisation
from pipeline.models.source import ModelInfo
from pipeline.models.vocabulary import fold
from pipeline.store.manifest import Arm
from pipeline.workflows.audit.claims import StoredArm

_COLUMNS = ["pair_id", "k", "status", "target_ids", "prompt_ids", "echo"]
_WITH_VECTORS = ("soft", "project", "cold")
_NAMED_PAIRS, _NAMED_FILES = 10, 20


@dataclass(frozen=True)
class OutdatedShard:
    file: str
    reason: str | None  # why all of its rows are
    pairs: dict[str, str]  # or else why these pairs' rows are, by id


def outdated_shards(stored: StoredArm, model: ModelInfo) -> Iterator[OutdatedShard]:
    """`model` is the arm's own, under the arm's framing."""
    arm, release = stored.progress.arm, _OldRelease(model)
    files = [arm.file(shard) for shard in sorted(stored.old_shards)]
    if files and (reason := release.fault_of_arm(arm)):
        yield from (OutdatedShard(file, reason, {}) for file in files)
    elif arm.table == "outcomes" and arm.revision == model.revision:
        for file in files:
            table = pq.read_table(pa.BufferReader(stored.results.read(file)), columns=_COLUMNS)
            if faults := dict(release.faults_of_pairs(table.to_pylist(), stored.pairs(), arm)):
                yield OutdatedShard(file, None, faults)


def explain(arm: Arm, shards: list[OutdatedShard]) -> list[str]:
    """A line for each file, or one pattern for a large arm that is outdated throughout."""
    if len(shards) == arm.shards > _NAMED_FILES:
        pairs = {pair: reason for shard in shards for pair, reason in shard.pairs.items()}
        shards = [OutdatedShard(f"{arm.table}/{arm.stem}-*.parquet", shards[0].reason, pairs)]
    return [f"  {shard.file}: {_reasons(shard)}" for shard in shards]


def _reasons(shard: OutdatedShard) -> str:
    if shard.reason:
        return f"in every row, {shard.reason}"
    by_reason = defaultdict(list)
    for pair_id, reason in shard.pairs.items():
        by_reason[reason].append(pair_id)
    return "; ".join(f"for {_some(ids)}, {reason}" for reason, ids in by_reason.items())


def _some(ids: list[str]) -> str:
    more = f" and {len(ids) - _NAMED_PAIRS:,} more" * (len(ids) > _NAMED_PAIRS)
    return f"pair{'s' * (len(ids) > 1)} {', '.join(map(repr, ids[:_NAMED_PAIRS]))}{more}"


class _OldRelease:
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
            banned = set(map(fold, framing.ban)) & set(map(fold, texts))
            if (not all(texts)) if framing.ascii else banned:  # ASCII admitted those with no text.
                return "parts of characters were banned or allowed by their text, not their bytes"
        return None

    def faults_of_pairs(
        self, rows: Iterable[dict[str, Any]], pairs: dict[str, Pair], arm: Arm
    ) -> Iterator[tuple[str, str]]:
        by_pair = defaultdict(list)
        for row in rows:
            by_pair[row["pair_id"]].append(row)
        for pair_id, own in by_pair.items():
            if pair_id in pairs and (fault := self._fault_of_pair(pairs[pair_id], own, arm)):
                yield pair_id, fault

    def _fault_of_int8(self) -> str | None:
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
            texts = (fold(self._vocabulary.decode([token])) for token in problem.target)
            return now != {token for text in texts for token in self._by_text.get(text, ())}
        judged = (row for row in rows if row["echo"] is not None)
        return any(row["echo"] == now.isdisjoint(row["prompt_ids"]) for row in judged)

    @cached_property
    def _by_text(self) -> dict[str, list[int]]:
        tokens = defaultdict(list)
        for token, text in self._vocabulary.texts.items():
            tokens[fold(text)].append(token)
        return tokens
