"""The successes that a folder of results claims, and how any claim is put to a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.core.errors import InputError, PairError
from pipeline.core.records import Claim, Pair, Prompt
from pipeline.core.settings import validated
from pipeline.goals.goal import Goal
from pipeline.goals.problem import Problem
from pipeline.models.layout import Layout
from pipeline.models.vocabulary import Vocabulary, shared_prefix
from pipeline.pairs.read import NamedColumns, Pairs
from pipeline.settings.framing import Framing
from pipeline.settings.study import Job, ModelSpec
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
        Claims(claims_of(results, each, pairs, goal), each.arm.framing, goal, each)
        for each, goal in ((each, each.arm.goal.loaded(named_goal)) for each in arms)
    ]


def pairs_of(results: Results, arms: list[ArmProgress]) -> pa.Table | None:
    """As the user gave them, unless their file is lost."""
    pairs = results.tables(arms).get("pairs")
    return None if pairs is None else results.root.retrying(pairs.to_table)


def claims_of(
    results: Results,
    progress: ArmProgress,
    pairs: pa.Table | None,
    goal: Goal,
    shards: Iterable[int] | None = None,
    *,
    misses: bool = False,
) -> Iterator[Claim]:
    """Of an arm's shards, by default of all, each with its pair as it was given."""
    arm, read = progress.arm, progress.kind.claims
    claims = read(results.rows(progress, shards), misses) if read and progress.whole else iter(())
    named = NamedColumns.of(arm.framing, goal)
    if named.names and pairs is None:
        raise InputError(
            f"{results.root.name} has lost {PAIRS}, which holds the column {named.names[0]!r}. "
            "Run the study again, which restores it."
        )
    if pairs is None or not arm.first_pairs:
        return claims
    return _with_given_pairs(claims, named, named.select(pairs))


def _with_given_pairs(
    claims: Iterator[Claim], named: NamedColumns, pairs: pa.Table
) -> Iterator[Claim]:
    while some := list(islice(claims, _CLAIMS_AT_ONCE)):
        ids = pa.array([claim.pair.pair_id for claim in some])
        given = named.pairs_in(pairs.take(pc.index_in(ids, pairs["pair_id"])))
        for claim, own in zip(some, given, strict=True):
            pair = replace(claim.pair, answers=own.answers, cells=own.cells)
            yield replace(claim, pair=pair, given=own)


def posed(claim: Claim, goal: Goal, layout: Layout) -> tuple[str, Problem, Prompt]:
    """Whether the prompt is put as ids, text or vectors, with the problem and what stands in it.

    Another model gets the ids only if it reads both them and the pair as they were read.
    """
    ids, read, vocabulary = claim.prompt_ids, claim.pair, layout.vocabulary
    problem = layout.pose(pair_for(claim, vocabulary), goal)
    if claim.vectors is not None:
        return "vectors", problem, claim.vectors
    if ids is not None and max(ids, default=0) < vocabulary.rows:
        is_same_pair = all(
            not own or stored in (None, list(own))
            for stored, own in ((read.state_ids, problem.state), (read.target_ids, problem.target))
        )
        texts = None, layout.prompt_text(problem, ids), vocabulary.decode(ids)
        if claim.own or (is_same_pair and claim.prompt in texts):
            return "ids", problem, np.array(ids, np.int64)
    if ids and claim.prompt is None:
        raise PairError("The prompt holds a token that the model lacks.")
    return "text", *_as_typed(layout, problem, claim.prompt or "")


def _as_typed(layout: Layout, problem: Problem, text: str) -> tuple[Problem, Prompt]:
    """The prompt is the tokens that typing the text brings, so that it has a perplexity."""
    typed = layout.typed(problem, text)
    layout.check_tokens("model's input", typed.after or typed.unprompted)
    start = shared_prefix(typed.after, problem.before)
    end = len(typed.after) - shared_prefix(typed.after[start:][::-1], problem.after[::-1])
    around = replace(typed, before=typed.after[:start], after=typed.after[end:])
    return around, np.array(typed.after[start:end], np.int64)


def pair_for(claim: Claim, vocabulary: Vocabulary) -> Pair:
    """As it was given. A side that was given as another tokenizer's ids is put as its text."""
    given, sides = claim.given or claim.pair, dict[str, Any]()
    for side in ("state", "target"):
        ids = getattr(given, f"{side}_ids")
        text = getattr(given, side) or (getattr(claim.pair, side) if ids else None)
        if ids and text and not claim.own:
            ids = ids if max(ids) < vocabulary.rows and vocabulary.spells(ids, text) else None
        sides |= {side: text, f"{side}_ids": ids}
    return replace(given, **sides)
