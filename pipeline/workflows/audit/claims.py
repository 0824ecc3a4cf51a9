"""The successes that a folder of results, or another tool's file, claims."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow.dataset as ds

from pipeline.core.errors import InputError
from pipeline.core.records import IN_MEMORY, Floats, Pair
from pipeline.core.settings import validated
from pipeline.goals.goal import Goal
from pipeline.goals.registry import goal_in
from pipeline.pairs.read import NamedColumns, Pairs, same_text
from pipeline.settings.framing import Framing
from pipeline.settings.study import Job, ModelSpec
from pipeline.store import legacy
from pipeline.store.folder import PAIRS
from pipeline.store.inputs import PAIR_COLUMNS
from pipeline.store.manifest import Arm, framing_of
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results


@dataclass(frozen=True)
class Claim:
    """That a prompt reaches a pair. The prompt is vectors, or else ids, or else text."""

    pair: Pair
    prompt: str | None = None
    prompt_ids: list[int] | None = None
    vectors: Floats | None = None
    margin: float | None = None


@dataclass(frozen=True)
class StoredArm:
    results: Results
    progress: ArmProgress
    pairs: Callable[[], dict[str, Pair]]  # as the user gave them, by id
    rows: ds.Dataset

    @property
    def has_token_prompts(self) -> bool:
        return bool(self.rows.head(1, ["prompt_kind"])[0].to_pylist() == ["tokens"])


@dataclass(frozen=True)
class Claims:
    """Those of one arm, or of one model and precision in a file."""

    claims: Iterator[Claim]
    framing: Framing
    goal: Goal
    stored: StoredArm | None = None
    pairs: Pairs | None = None  # of a file, whose ids must be the model's
    model: str | None = None  # as a file names it
    precision: str | None = None

    @property
    def arm(self) -> Arm | None:
        return self.stored.progress.arm if self.stored else None


def spec_of(arm: Arm) -> ModelSpec:
    if arm.revision.startswith(IN_MEMORY):
        raise InputError(
            f"The model {arm.model!r} was in memory, and the results do not hold its weights. Save "
            "it and its tokenizer with save_pretrained, and give that folder as --model."
        )
    revision = None if arm.folder else arm.revision
    return ModelSpec(name=arm.model, folder=arm.folder, revision=revision)


def job_of(spec: ModelSpec, framing: Framing, **settings: Any) -> Job:
    return validated(Job, framing.model_dump() | {"models": [spec], **settings})


def stored_claims(results: Results, arms: Iterable[Arm] | None = None) -> Iterator[Claims]:
    """Of these arms, by default of all."""
    arms_progress = results.scan(arms)
    tables = results.tables(arms_progress)
    by_id = cache(partial(_by_id, tables.get("pairs")))
    for progress in arms_progress:
        arm = progress.arm
        if arm.table not in _READERS or arm.table not in tables:
            continue
        framing, goal = framing_of(arm), goal_in(arm.shared)
        named = NamedColumns.of(framing, goal)
        if named.names and "pairs" not in tables:
            raise InputError(
                f"{results.root.name} has lost {PAIRS}, which holds the column {named.names[0]!r}. "
                "Run the study again, which restores it."
            )
        own = [ds.field(name) == getattr(arm, name) for name in ("model", "precision", "method")]
        rows = tables[arm.table].filter(own[0] & own[1] & own[2])
        stored = StoredArm(results, progress, partial(by_id, named), rows)
        claims = _READERS[arm.table](rows)
        if named.names:
            claims = _with_named_columns(claims, stored)
        if arm.table == "outcomes" and progress.unnamed:
            claims = _with_given_targets(claims, stored)
        yield Claims(claims, framing, goal, stored)


def _by_id(pairs: ds.Dataset | None, named: NamedColumns) -> dict[str, Pair]:
    if pairs is None:
        return {}
    table = pairs.to_table(named.select(pairs.schema.empty_table()).column_names)
    return {pair.pair_id: pair for pair in named.pairs_in(table)}


def _with_named_columns(claims: Iterable[Claim], stored: StoredArm) -> Iterator[Claim]:
    for claim in claims:
        given = stored.pairs()[claim.pair.pair_id]
        yield replace(claim, pair=replace(claim.pair, answers=given.answers, cells=given.cells))


def _with_given_targets(claims: Iterable[Claim], stored: StoredArm) -> Iterator[Claim]:
    for claim in claims:
        given = stored.pairs().get(claim.pair.pair_id, claim.pair)
        yield replace(claim, pair=legacy.with_true_target(claim.pair, given, same_text))


def _of_outcomes(table: ds.Dataset) -> Iterator[Claim]:
    """Each distinct success once, though it stands on the row of every k that allows it."""
    last = None
    for row in _rows(table, ds.field("reached")):
        if row["pair_id"] != last:  # A pair's rows stand together, the least k first.
            yield _claim(row, row["prompt_embeddings"])
        last = row["pair_id"]


def _of_universal(table: ds.Dataset) -> Iterator[Claim]:
    """A soft prompt stands on just one row of its k, which need not be reached."""
    holders = _rows(table, ds.field("prompt_embeddings").is_valid())
    vectors = {row["k"]: row["prompt_embeddings"] for row in holders}
    for row in _rows(table, ds.field("reached")):
        yield _claim(row, vectors.get(row["k"]))


def _of_explore(table: ds.Dataset) -> Iterator[Claim]:
    for row in _rows(table, ds.field("margin") > 0):
        name = f"{row['state_id']}-{row['token_id']}"
        yield _claim(
            row | {"pair_id": name, "target": row["token"], "target_ids": [row["token_id"]]}
        )


_READERS = {
    "outcomes": _of_outcomes,
    "calibration": _of_outcomes,
    "universal": _of_universal,
    "explore": _of_explore,
}


def _rows(table: ds.Dataset, condition: ds.Expression) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(filter=condition) for row in batch.to_pylist())


def _claim(row: dict[str, Any], embeddings: list[list[float]] | None = None) -> Claim:
    pair = Pair(*(row[name] for name in PAIR_COLUMNS))
    vectors = np.array(embeddings, np.float32) if embeddings else None
    return Claim(pair, row["prompt"] or "", row["prompt_ids"] or [], vectors, row["margin"])
