"""The successes that a folder of results, or another tool's file, claims."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import pyarrow.dataset as ds

from pipeline.core.errors import InputError
from pipeline.core.records import Claim, Pair
from pipeline.core.settings import validated
from pipeline.goals.goal import Goal
from pipeline.pairs.read import NamedColumns, Pairs, same_text
from pipeline.settings.framing import Framing
from pipeline.settings.study import Job, ModelSpec
from pipeline.store import legacy
from pipeline.store.arm import Arm
from pipeline.store.folder import PAIRS
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results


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
    if arm.in_memory:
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
        if not progress.kind.claims or not (progress.whole or progress.kind.schema):
            continue
        framing, goal = arm.framing, arm.goal
        named = NamedColumns.of(framing, goal)
        if named.names and "pairs" not in tables:
            raise InputError(
                f"{results.root.name} has lost {PAIRS}, which holds the column {named.names[0]!r}. "
                "Run the study again, which restores it."
            )
        rows = results.rows(progress)
        stored = StoredArm(results, progress, partial(by_id, named), rows)
        claims = progress.kind.claims(rows)
        if named.names:
            claims = _with_named_columns(claims, stored)
        if arm.first_pairs and progress.unnamed:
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
