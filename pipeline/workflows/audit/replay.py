"""Replays claims, in this process, under any model and precision."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from pipeline.core.errors import InputError, PairError
from pipeline.core.records import NO_PROMPT, Problem, Prompt
from pipeline.models.goals import pose
from pipeline.models.loading import load_here
from pipeline.models.model import Model
from pipeline.models.precision import DTYPES
from pipeline.models.source import ModelInfo, check_precision, describe
from pipeline.pairs.token_ids import check_ids, same_text
from pipeline.settings.goal import GoalSettings
from pipeline.settings.study import ModelSpec
from pipeline.verifier.replay import replay
from pipeline.workflows.audit.claims import Claim, Claims, StoredArm, job_of, spec_of
from pipeline.workflows.audit.outdated import explain, outdated_shards

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One row of `reach verify`."""

    pair_id: str
    holds: bool | None = None  # None if it could not be replayed
    margin: float | None = None
    claimed_margin: float | None = None
    prompt_length: int | None = None
    replayed_as: str | None = None  # ids, text or vectors
    model: str
    precision: str
    claimed_by: str | None = None
    error: str | None = None


class Auditor:
    """With no `model` or no `precision`, a claim is replayed under its own."""

    def __init__(self, model: str | None, precision: str | None, trust_remote_code: bool) -> None:
        self._name, self._precision, self._trust = model, precision, trust_remote_code
        self._describe = cache(describe)
        self._held: dict[object, Model] = {}

    def prepare(self, claims: Claims) -> tuple[ModelInfo, str]:
        """The model and precision for these claims. Refuses what cannot work, loading nothing."""
        arm = claims.arm
        if self._name:
            spec = ModelSpec(name=self._name)
        elif arm:
            spec = spec_of(arm)
        else:
            raise InputError("A file does not say which model it is about. Give --model.")
        settings = {"precision": self._precision or "auto", "trust_remote_code": self._trust}
        job = job_of(spec, claims.framing, **settings)
        if len(job.precision) > 1:
            raise InputError("precision: give one.")
        described, precision = self._describe(spec, job), str(job.precision[0])
        if arm and not self._precision and not described.source.precision:
            precision = arm.precision if arm.precision in (*DTYPES, "int8") else "auto"
            check_precision(described, precision)
        if claims.stored and not self._name:
            _warn_of_changes(claims.stored, described)
        if claims.pairs:
            check_ids(claims.pairs, described.vocabulary, described.source.name)
        return described, precision

    def replay(self, claims: Claims, described: ModelInfo, precision: str) -> Iterator[Finding]:
        key = described.source, precision
        if key not in self._held:
            self._held.clear()
            self._held[key] = load_here(described, precision)
        model, arm = self._held[key], claims.arm
        for claim in claims.claims:
            finding = Finding(
                pair_id=claim.pair.pair_id,
                claimed_margin=claim.margin,
                model=model.name,
                precision=model.precision,
                claimed_by=f"{arm.model}, {arm.precision}, {arm.method}" if arm else None,
            )
            try:
                finding = _replayed(finding, claim, claims.goal, model)
            except PairError as error:
                finding = replace(finding, error=str(error))
            yield finding if arm else _held_to_limits(finding, claim, model)


def _warn_of_changes(stored: StoredArm, model: ModelInfo) -> None:
    arm = stored.progress.arm
    if lines := explain(arm, list(outdated_shards(stored, model))):
        log.warning(
            "These rows are from an earlier release, and would now come out otherwise. Their "
            "claims are replayed as this release poses them.\n%s",
            "\n".join(lines),
        )
    elif model.revision != arm.revision:
        log.warning("%s has changed since these results were found.", arm.folder or arm.model)


def _held_to_limits(finding: Finding, claim: Claim, model: Model) -> Finding:
    """A prompt that works by a token that `ban` or `ascii` excludes does not hold."""
    framing, vocabulary = model.layout.framing, model.vocabulary
    if not finding.holds or not (framing.ban or framing.ascii):
        return finding
    ids = (
        claim.prompt_ids if finding.replayed_as == "ids" else vocabulary.encode(claim.prompt or "")
    )
    tokens = np.array(ids, np.int64)
    if len(excluded := tokens[~np.isin(tokens, vocabulary.allowed)]):
        error = f"The prompt holds {vocabulary.pieces(excluded)[0]!r}, which is not allowed."
        return replace(finding, holds=False, error=error)
    return finding


def _replayed(finding: Finding, claim: Claim, goal: GoalSettings, model: Model) -> Finding:
    form, problem, prompt = _posed(claim, goal, model)
    model.check_fits(problem, len(prompt))
    verdict = replay(model, problem, prompt)
    if np.isnan(verdict.margin):
        raise PairError(f"The model's output is not a number in {model.precision}.")
    given = claim.prompt_ids if claim.vectors is None else claim.vectors
    length = len(model.vocabulary.encode(claim.prompt or "") if given is None else given)
    return replace(
        finding,
        holds=verdict.reached,
        margin=verdict.margin,
        prompt_length=length,
        replayed_as=form,
    )


def _posed(claim: Claim, goal: GoalSettings, model: Model) -> tuple[str, Problem, Prompt]:
    """By ids where they mean to this model what they were meant to, and otherwise as text."""
    pair, layout = claim.pair, model.layout
    sides = (pair.state, pair.state_ids), (pair.target, pair.target_ids)
    if not all(_means(model, *side) for side in sides):
        pair = replace(pair, state_ids=None, target_ids=None)
    problem = pose(layout, pair, goal)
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
