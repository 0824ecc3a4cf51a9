"""Replaying claims as a kind of work: from some claims to a table of what holds, on any worker."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pipeline.core.errors import PairError, RunError, gist
from pipeline.core.records import NO_PROMPT, Prompt
from pipeline.engine.requests import Parallel, Steps
from pipeline.goals.goal import Goal
from pipeline.goals.problem import Problem
from pipeline.models.device import is_device_fault
from pipeline.models.model import Model
from pipeline.pairs.read import same_text
from pipeline.runtime.runtime import Runtime
from pipeline.search.rows import Row
from pipeline.store.shard_state import ShardState
from pipeline.verifier.verdict import Replay
from pipeline.workflows.audit.claims import Claim

REPLAYS = pa.schema(
    {
        "pair_id": pa.string(),
        "holds": pa.bool_(),  # null if it could not be replayed
        "margin": pa.float64(),
        "claimed_margin": pa.float64(),
        "prompt_length": pa.int32(),
        "replayed_as": pa.string(),  # ids, text or vectors
        "model": pa.string(),
        "precision": pa.string(),
        "claimed_by": pa.string(),
        "error": pa.string(),
    }
)


def replay_claims(
    goal: Goal, claimed_by: str | None, runtime: Runtime, claims: Sequence[Claim], shard: ShardState
) -> Steps[dict[str, pa.Table]]:
    """Each is replayed alone, by `generate`. A file's claims are `claimed_by` nobody."""
    model = runtime.model
    shared = {"model": model.name, "precision": model.precision, "claimed_by": claimed_by}

    def row(claim: Claim) -> Steps[Row]:
        known = shared | {"pair_id": claim.pair.pair_id, "claimed_margin": claim.margin}
        try:
            if shard.failure:
                raise PairError(shard.failure)
            found = yield from _replayed(claim, goal, model)
        except PairError as error:
            return known | {"error": str(error)}
        return known | (found if claimed_by else _held_to_limits(found, claim, model))

    rows = yield Parallel(list(map(row, claims)))
    return {"replays": pa.Table.from_pylist(rows, REPLAYS)}


def _replayed(claim: Claim, goal: Goal, model: Model) -> Steps[Row]:
    form, problem, prompt = _posed(claim, goal, model)
    model.check_fits(problem, len(prompt))
    try:
        verdict = (yield Replay(problem, prompt, alone=True)).answer
    except (RuntimeError, TypeError, ValueError) as error:  # as from one that takes no vectors
        if isinstance(error, RunError) or is_device_fault(error):
            raise
        raise PairError(f"{model.name} cannot run this claim: {gist(error)}.") from error
    if np.isnan(verdict.margin):
        raise PairError(f"The model's output is not a number in {model.precision}.")
    given = claim.prompt_ids if claim.vectors is None else claim.vectors
    length = len(model.vocabulary.encode(claim.prompt or "") if given is None else given)
    return {
        "holds": verdict.reached,
        "margin": verdict.margin,
        "prompt_length": length,
        "replayed_as": form,
    }


def _held_to_limits(row: Row, claim: Claim, model: Model) -> Row:
    """A prompt that works by a token that `ban` or `ascii` excludes does not hold."""
    framing, vocabulary = model.layout.framing, model.vocabulary
    if not row["holds"] or not (framing.ban or framing.ascii):
        return row
    ids = claim.prompt_ids if row["replayed_as"] == "ids" else vocabulary.encode(claim.prompt or "")
    tokens = np.array(ids, np.int64)
    if len(excluded := tokens[~np.isin(tokens, vocabulary.allowed)]):
        error = f"The prompt holds {vocabulary.pieces(excluded)[0]!r}, which is not allowed."
        return row | {"holds": False, "error": error}
    return row


def _posed(claim: Claim, goal: Goal, model: Model) -> tuple[str, Problem, Prompt]:
    """By ids where they mean to this model what they were meant to, and otherwise as text."""
    pair, layout = claim.pair, model.layout
    sides = (pair.state, pair.state_ids), (pair.target, pair.target_ids)
    if not all(_means(model, *side) for side in sides):
        pair = replace(pair, state_ids=None, target_ids=None)
    problem = layout.pose(pair, goal)
    if claim.vectors is not None:
        width = model.network.get_input_embeddings().weight.shape[1]
        if claim.vectors.shape[1] != width:
            raise PairError(
                f"The vectors are {claim.vectors.shape[1]} wide, and the model's {width}."
            )
        return "vectors", problem, claim.vectors
    ids = claim.prompt_ids
    if ids is not None and pair is claim.pair and _means(model, claim.prompt, ids):
        return "ids", problem, np.array(ids, np.int64)
    if ids is not None and claim.prompt is None:
        raise PairError(f"The prompt holds a token that {model.name} lacks.")
    state = pair.state or model.vocabulary.decode(problem.state)
    return "text", layout.typed(problem, claim.prompt or "", state), NO_PROMPT


def _means(model: Model, text: str | None, ids: list[int] | None) -> bool:
    if not ids:
        return True
    vocabulary = model.vocabulary
    return max(ids) < vocabulary.rows and (not text or same_text(text, vocabulary.decode(ids)))
