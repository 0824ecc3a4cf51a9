"""The successes that a folder of results, or another tool's file, claims."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import InputError
from pipeline.core.records import Claim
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

_CLAIMS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Claims:
    """Those of one arm, or of one model and precision in a file."""

    claims: Iterator[Claim]
    framing: Framing
    goal: Goal
    stored: ArmProgress | None = None
    pairs: Pairs | None = None  # of a file, whose ids must be the model's
    model: str | None = None  # as a file names it
    precision: str | None = None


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


def stored_claims(results: Results, named_goal: Any) -> list[Claims]:
    """Of every arm. `named_goal` is what the user gave as --goal."""
    arms = [each for each in results.scan() if each.kind.claims]
    pairs = pairs_of(results, arms)
    return [
        Claims(
            claims_of(results, each, pairs),
            each.arm.framing,
            each.arm.goal.loaded(named_goal),
            each,
        )
        for each in arms
    ]


def pairs_of(results: Results, arms: list[ArmProgress]) -> pa.Table | None:
    """As the user gave them, unless their file is lost."""
    pairs = results.tables(arms).get("pairs")
    return None if pairs is None else results.root.retrying(pairs.to_table)


def claims_of(
    results: Results,
    progress: ArmProgress,
    pairs: pa.Table | None,
    shards: Iterable[int] | None = None,
    *,
    misses: bool = False,
) -> Iterator[Claim]:
    """Of an arm's shards, by default of all, each with its pair as it was given."""
    arm, read = progress.arm, progress.kind.claims
    claims = read(results.rows(progress, shards), misses) if read and progress.whole else iter(())
    named = NamedColumns.of(arm.framing, arm.goal)
    if named.names and pairs is None:
        raise InputError(
            f"{results.root.name} has lost {PAIRS}, which holds the column {named.names[0]!r}. "
            "Run the study again, which restores it."
        )
    if pairs is None or not arm.first_pairs:
        return claims
    return _with_given_pairs(claims, named, named.select(pairs), bool(progress.unnamed))


def _with_given_pairs(
    claims: Iterator[Claim], named: NamedColumns, pairs: pa.Table, is_old: bool
) -> Iterator[Claim]:
    while some := list(islice(claims, _CLAIMS_AT_ONCE)):
        ids = pa.array([claim.pair.pair_id for claim in some])
        given = named.pairs_in(pairs.take(pc.index_in(ids, pairs["pair_id"])))
        for claim, own in zip(some, given, strict=True):
            pair = replace(claim.pair, answers=own.answers, cells=own.cells)
            pair = legacy.with_true_target(pair, own, same_text) if is_old else pair
            yield replace(claim, pair=pair, given=own)
