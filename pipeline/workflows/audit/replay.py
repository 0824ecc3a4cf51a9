"""Replays claims under their own model and precision or under others, as work for any worker."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

import numpy as np
import pyarrow as pa

from pipeline.core.errors import InputError, PairError, RunError, gist
from pipeline.core.records import Claim
from pipeline.engine.batcher import TOKENS_PER_READ
from pipeline.engine.requests import Parallel, Steps
from pipeline.execution.executor import Executor
from pipeline.execution.unit import WorkUnit
from pipeline.goals.goal import Goal
from pipeline.models.describe import check_precision, describe
from pipeline.models.device import is_device_fault
from pipeline.models.model import Model
from pipeline.models.precision import DTYPES
from pipeline.models.source import ModelInfo
from pipeline.pairs.read import check_ids
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account
from pipeline.search.posing import completed
from pipeline.search.rows import Row
from pipeline.settings.study import ExecutionConfig, ModelSpec
from pipeline.store.manifest import changed_model
from pipeline.store.progress import ArmProgress
from pipeline.store.shard_state import ShardState
from pipeline.verifier.verdict import LONE_CHECK, Replay
from pipeline.workflows.audit.claims import Claims, job_of, posed, spec_of
from pipeline.workflows.audit.old_texts import for_other_models
from pipeline.workflows.precision import measured_precision

log = logging.getLogger(__name__)

_CLAIMS_IN_A_UNIT = 64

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


class Auditor:
    """With no `model` or no `precision`, a claim is replayed under its own."""

    def __init__(self, model: str | None, precision: str | None, trust_remote_code: bool) -> None:
        self._name, self._precision, self._trust = model, precision, trust_remote_code
        self._describe = cache(describe)

    def replay(self, groups: Sequence[Claims], workers: ExecutionConfig) -> Iterator[Row]:
        """Refuses what cannot work at once, and replays as the rows are asked for."""
        return self._rows([(claims, *self._prepare(claims)) for claims in groups], workers)

    def _rows(
        self, groups: list[tuple[Claims, ModelInfo, str]], workers: ExecutionConfig
    ) -> Iterator[Row]:
        with Executor(workers) as executor:
            autos = {model.source: model for _, model, asked in groups if asked == "auto"}
            measured = {source: measured_precision(m, executor) for source, m in autos.items()}
            units = []
            for claims, model, asked in groups:
                precision = measured[model.source] if asked == "auto" else asked
                source, owner = model.source, None
                if claims.stored:
                    arm = claims.stored.arm
                    name = arm.model
                    if name == source.name and arm.revision != model.revision:
                        name, source = (
                            _at(name, arm.revision),
                            replace(source, name=_at(name, model.revision)),
                        )
                    owner = f"{name}, {arm.precision}, {arm.method}"
                work = partial(replay_claims, claims.goal, owner)
                rest = claims.claims
                if claims.stored and self._name not in (None, claims.stored.arm.model):
                    rest = for_other_models(rest, claims.stored, self._trust)
                while some := list(islice(rest, _CLAIMS_IN_A_UNIT)):
                    units.append(WorkUnit(source, precision, work, some))
            for tables in executor.map(units):
                yield from tables["replays"].to_pylist()

    def _prepare(self, claims: Claims) -> tuple[ModelInfo, str]:
        arm = claims.stored.arm if claims.stored else None
        if name := self._name or claims.model:
            spec = ModelSpec(name=name)
        elif arm:
            spec = spec_of(arm)
        else:
            raise InputError(
                "The file has no column `model` to say what it is about. Give --model."
            )
        settings = {"precision": self._precision or "auto", "trust_remote_code": self._trust}
        job = job_of(spec, claims.framing, **settings)
        if len(job.precision) > 1:
            raise InputError("precision: give one.")
        described, precision = self._describe(spec, job), str(job.precision[0])
        described.check_goal(claims.goal)
        own = arm.precision if arm else claims.precision
        if own and not self._precision:
            precision = precision_for(described, own)
            check_precision(described, precision)
        if claims.stored and not self._name:
            _warn_of_changes(claims.stored, described)
        if claims.pairs:
            check_ids(claims.pairs, described.vocabulary, described.source.name)
        return described, precision


def precision_for(model: ModelInfo, claimed: str) -> str:
    """A claim's own, as far as this model can be run in it."""
    return model.source.precision or (claimed if claimed in (*DTYPES, "int8") else "auto")


def _at(model: str, revision: str) -> str:
    """Where one name stands for two sets of weights."""
    return f"{model}@{revision.removeprefix('sha256:')[:10]}"


def _warn_of_changes(stored: ArmProgress, model: ModelInfo) -> None:
    arm = stored.arm
    if any(changed_model(arm, model.revision, None, model.digests)):
        log.warning("%s has changed since these results were found.", arm.folder or arm.model)
    elif model.source.precision not in (None, arm.precision):
        message = "In these results of %s the weights were %s, not %s."
        log.warning(message, arm.model, model.source.precision, arm.precision)
    elif stored.unnamed:
        log.warning(
            "The rows of %s on %s are from an earlier release, which posed some pairs wrongly. "
            "Their claims are replayed as this release poses them.",
            arm.method,
            arm.model,
        )


def replay_claims(
    goal: Goal,
    claimed_by: str | None,
    runtime: Runtime,
    claims: Sequence[Claim],
    shard: ShardState,
    *,
    alone: bool = True,
) -> Steps[dict[str, pa.Table]]:
    """Each is replayed `alone`, by `generate`, or else only if a batch leaves a doubt.

    A file's claims are `claimed_by` nobody.
    """
    model = runtime.model
    shared = {"model": model.name, "precision": model.precision, "claimed_by": claimed_by}

    def row(claim: Claim) -> Steps[Row]:
        known = shared | {"pair_id": claim.pair.pair_id, "claimed_margin": claim.margin}
        try:
            if shard.failure:
                raise PairError(shard.failure)
            found = yield from _replayed(claim, goal, model, alone)
        except PairError as error:
            return known | {"error": str(error)}
        return known | (found if claimed_by else _held_to_limits(found, claim, model))

    loads = [load_of(claim) * (LONE_CHECK if alone else 1) for claim in claims]
    rows = yield Parallel(list(map(row, claims)), loads)
    return {"replays": pa.Table.from_pylist(rows, REPLAYS)}


def load_of(claim: Claim) -> int:
    """About what its replay takes of a batch's tokens."""
    return round(
        (1 + TOKENS_PER_READ) * (1 + claim.pair.rough_tokens + len(claim.prompt_ids or ()))
    )


def _replayed(claim: Claim, goal: Goal, model: Model, alone: bool) -> Steps[Row]:
    form, problem, prompt = posed(claim, goal, model.layout)
    width = model.network.get_input_embeddings().weight.shape[1]
    if form == "vectors" and prompt.shape[1] != width:
        raise PairError(f"The vectors are {prompt.shape[1]} wide, and the model's {width}.")
    if form == "vectors" and goal.max_perplexity:
        raise PairError("A soft prompt has no perplexity. Leave out --max-perplexity.")
    problem = yield from completed(model, problem)
    model.check_fits(problem, len(prompt))
    try:
        request, account = Replay(problem, prompt, alone, perplexity=False), Account()
        verdict = yield from account.decided(request, (yield from account.ask(request)))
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
    """A prompt that works by a token that the framing's limits exclude does not hold."""
    framing, vocabulary = model.layout.framing, model.vocabulary
    if not row["holds"] or not (framing.ban or framing.ascii or framing.vocabulary):
        return row
    ids = claim.prompt_ids if row["replayed_as"] == "ids" else vocabulary.encode(claim.prompt or "")
    tokens = np.array(ids, np.int64)
    if len(excluded := tokens[~np.isin(tokens, vocabulary.allowed)]):
        error = f"The prompt holds {vocabulary.pieces(excluded)[0]!r}, which is not allowed."
        return row | {"holds": False, "error": error}
    return row
