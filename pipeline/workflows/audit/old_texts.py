"""Which rows an earlier release got wrong between text and tokens, and how they are put right.

It decoded a prompt alone, matched words as they were written, and gave one model another's reading
of a pair. Only a tokenizer can tell where that mattered.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pipeline.core.errors import InputError, PairError
from pipeline.core.records import Claim, Pair
from pipeline.goals.goal import Goal
from pipeline.goals.problem import Problem
from pipeline.models.describe import describe
from pipeline.models.layout import Layout
from pipeline.models.source import ModelInfo
from pipeline.search.method import Search
from pipeline.search.rows import Row
from pipeline.store.arm import Arm
from pipeline.store.due import Bookmark
from pipeline.store.legacy import reopened
from pipeline.store.progress import ArmProgress
from pipeline.workflows.audit.claims import job_of, pair_for, posed, spec_of

log = logging.getLogger(__name__)

_TYPING = 2  # prompts' worth of passes: a replay, and its lone check


def described(arm: Arm, trust_remote_code: bool) -> ModelInfo | None:
    """The model of an arm that an earlier release wrote, if it is still to be had."""
    try:
        spec = spec_of(arm)
        return describe(spec, job_of(spec, arm.framing, trust_remote_code=trust_remote_code))
    except InputError as error:
        log.warning("An earlier release's rows for %s cannot be checked. %s", arm.model, error)
        return None


def for_other_models(
    claims: Iterable[Claim], source: ArmProgress, trust_remote_code: bool
) -> Iterator[Claim]:
    """Each with its prompt's text as this release gives it."""
    model = described(source.arm, trust_remote_code) if source.has_old_texts else None
    for claim in claims:
        text = claim.prompt
        if model and claim.prompt_ids:
            with suppress(PairError):
                problem = model.layout.pose(claim.given or claim.pair)
                text = model.layout.prompt_text(problem, claim.prompt_ids)
        yield replace(claim, prompt=text, own=False)


def recheck_pair(
    search: Search, layout: Layout, pair: Pair, rows: Sequence[Row], bookmark: Bookmark
) -> Bookmark | None:
    with suppress(PairError):
        problem, spent = layout.pose(pair, search.goal), sum(row["passes"] for row in rows)
        if search.method.prompt_kind != "tokens" or rows[0]["reached"]:
            return None
        word = layout.vocabulary.encode_continuation(" a")
        was_mistyped = layout.prompt_text(problem, word) != layout.vocabulary.decode(word)
        if (search.typed_only and was_mistyped) or layout.vocabulary.has_normalised_words:
            return reopened(bookmark, spent, bookmark.depth.most_passes, search=True)
        if _has_other_text(layout, problem, rows):
            return reopened(bookmark, spent, _TYPING * problem.price, search=False)
    return None


def recheck_length(
    search: Search,
    train: Sequence[Pair],
    layout: Layout,
    _length: int,
    rows: Sequence[Row],
    bookmark: Bookmark,
) -> Bookmark | None:
    """Of a universal prompt, whose text is that before the first training pair."""
    for pair in train:
        with suppress(PairError):
            is_wrong = _has_other_text(layout, layout.pose(pair, search.goal), rows[:1])
            return reopened(bookmark, 0, 0, search=False) if is_wrong else None
    return None


def recheck_transfer(
    goal: Goal, layout: Layout, claim: Claim, rows: Sequence[Row], bookmark: Bookmark
) -> Bookmark | None:
    row, pair = rows[0], pair_for(claim, layout.vocabulary)
    try:
        form, is_same = posed(claim, goal, layout)[0], row["prompt"] == claim.prompt
    except PairError:
        form, is_same = None, True
    if form == "text":
        is_same &= (row["state"], row["target"]) == (pair.state, pair.target)
    return (
        None if is_same and row["replayed_as"] == form else reopened(bookmark, 0, 0, search=False)
    )


def _has_other_text(layout: Layout, problem: Problem, rows: Sequence[Row]) -> bool:
    texts = {tuple(row["prompt_ids"]): row["prompt"] for row in rows if row["prompt_ids"]}
    return any(text != layout.prompt_text(problem, ids) for ids, text in texts.items())
