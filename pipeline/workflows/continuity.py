"""Is this still the same experiment? Before an arm goes on, some of its rows are replayed.

Digests show a changed checkpoint or goal. This shows whatever else has changed the rows: a hook, a
function that a goal calls, a library, or a fault of an earlier release.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from pipeline.core.errors import InputError, PairError, RunError
from pipeline.core.records import Claim
from pipeline.engine.requests import Parallel, Steps
from pipeline.execution.backlog import ModelKey
from pipeline.execution.executor import Executor
from pipeline.execution.unit import WorkUnit
from pipeline.goals.goal import Goal
from pipeline.goals.problem import Problem
from pipeline.models.source import ModelInfo
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account
from pipeline.search.posing import completed
from pipeline.store import legacy
from pipeline.store.arm import Arm
from pipeline.store.folder import PAIRS
from pipeline.store.manifest import Manifest
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results
from pipeline.store.shard_state import ShardState
from pipeline.store.writer import begun_arms, preview
from pipeline.verifier.verdict import Replay, Verdict
from pipeline.workflows.audit.claims import claims_of, pairs_of
from pipeline.workflows.audit.old_texts import described
from pipeline.workflows.audit.replay import load_of
from pipeline.workflows.plan import Plan

log = logging.getLogger(__name__)
T = TypeVar("T")

_SHARDS, _CLAIMS = 8, 64  # of each arm, spread evenly
_NAMED = 10  # files, and pairs in each
_SLACK = 0.01  # of a margin, which a user's goal may scale as it likes


def check_continuity(
    plan: Plan, wanted: Manifest, results: Results, executor: Executor
) -> set[ModelKey]:
    """Refuses arms whose rows would now come out otherwise. Gives the models that cannot load."""
    arms, units, files = list(_in_doubt(plan, wanted, results)), [], []
    faults: dict[str, str] = {}
    pairs = plan.files.get(PAIRS, None) or (
        pairs_of(results, [each for each, _ in arms]) if arms else None
    )
    for progress, model in arms:
        arm, old = progress.arm, sorted(progress.unnamed)
        parts = {arm.file(shard): [shard] for shard in old}
        if sampled := _spread(sorted(progress.whole.difference(old)), _SHARDS):
            parts[f"{arm.table}/{arm.stem}-*.parquet"] = sampled
        for file, shards in parts.items():
            if model.source.precision not in (None, arm.precision):
                faults[file] = f"the weights were {model.source.precision}, not {arm.precision}"
                continue
            is_old = shards[0] in progress.unnamed
            claims = list(claims_of(results, progress, pairs, plan.goal, shards, misses=True))
            work = partial(_compare, plan.goal, arm.without_words() if is_old else None)
            chosen = claims if is_old else _spread(claims, _CLAIMS)
            units.append(WorkUnit(model.source, arm.precision, work, chosen))
            files.append(file)
    unchecked = dict(enumerate(units))
    for number, tables in executor.as_completed(units, is_last=False) if units else ():
        del unchecked[number]
        if rows := tables["faults"].to_pylist():
            faults[files[number]] = _in_words(rows)
    if faults:
        lines = [f"  {file}: {why}" for file, why in sorted(faults.items())]
        raise InputError(
            f"{results.root.name} holds rows that would now come out otherwise:\n"
            + "\n".join(lines)
            + "\nIf the model, a hook, the goal's code or a library has changed, undo that, or "
            "give another --out. To redo the rows, delete these files or move them out of the "
            "folder, and run the study again; all other shards are kept."
        )
    return {(unit.source.name, unit.precision) for unit in unchecked.values()}


def _in_doubt(
    plan: Plan, wanted: Manifest, results: Results
) -> Iterator[tuple[ArmProgress, ModelInfo]]:
    """The arms to replay, model by model. A run with nothing to do loads a model only if its
    stored digests cannot vouch for it.
    """
    planned, before = {arm.stem for arm in wanted.arms}, {a.stem: a for a in begun_arms(results)}
    scanned = results.scan(
        arm
        for arm in preview(results, wanted).arms
        if arm.stem in planned or (arm.first_pairs and plan.shared and arm.stem in before)
    )
    retry = plan.job.retry_errors
    due = {
        each.arm.model
        for each in scanned
        if each.arm.stem in planned and (each.changed or each.due(retry))
    }
    for each in sorted(scanned, key=lambda each: (each.arm.model, each.arm.precision)):
        arm, model = each.arm, plan.models.get(each.arm.model)
        if not each.whole or not each.kind.claims:
            continue
        if each.unnamed and (model := model or described(arm, plan.job.trust_remote_code)):
            yield each, model
        elif model and (arm.model in due or arm.stem in planned):
            digests = before.get(arm.stem, arm).digests
            is_vouched = not arm.in_memory and digests.keys() >= plan.digests(model).keys()
            is_continued = arm.model in due and (each.kind is plan.kind or not plan.goal.kind)
            if is_continued or not is_vouched:
                yield each, model


def _spread(items: Sequence[T], most: int) -> list[T]:
    return [items[n] for n in np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int)]


def _in_words(faults: list[dict[str, str]]) -> str:
    by_reason = defaultdict(list)
    for fault in {fault["pair_id"]: fault for fault in faults}.values():
        by_reason[fault["reason"]].append(repr(fault["pair_id"]))
    return "; ".join(
        f"for {', '.join(ids[:_NAMED])}{' and others' * (len(ids) > _NAMED)}, {reason}"
        for reason, ids in by_reason.items()
    )


def _compare(
    goal: Goal, old: Arm | None, runtime: Runtime, claims: Sequence[Claim], shard: ShardState
) -> Steps[dict[str, pa.Table]]:
    """`old` is their arm, if the first release wrote them."""

    def fault(claim: Claim) -> Steps[str | None]:
        vocabulary, pair = runtime.model.vocabulary, claim.pair
        try:
            problem = runtime.model.layout.pose(claim.given or pair, goal)
            stored = problem.target or tuple(pair.target_ids or ())  # A stand-in may be a near tie.
            problem = yield from completed(runtime.model, replace(problem, target=stored))
            runtime.model.check_fits(problem, len(claim.prompt_ids or ()))
        except PairError:
            return "the model cannot be asked the pair"
        ids = np.array(claim.prompt_ids, np.int64)
        if [*problem.state, *problem.target] != [*(pair.state_ids or ()), *(pair.target_ids or ())]:
            return "the pair has other tokens"
        if not np.isin(ids, vocabulary.allowed).all():
            return "the prompt has a token that is not allowed"
        echoes = vocabulary.echoes(token for answer in problem.accepted for token in answer)
        if claim.echo not in (None, np.isin(ids, echoes).any()):
            return "an echo was judged otherwise"
        if old and (unseen := legacy.unseen_fault(old, problem.target, vocabulary.partial)):
            return unseen
        prompt = ids if claim.vectors is None else claim.vectors
        for alone in (False, True):
            verdict = yield from Account().ask(Replay(problem, prompt, alone, perplexity=False))
            if _is_as_stored(verdict, claim, problem, runtime.checked.rounding):
                return None
        return "a replay gives another margin or loss"

    if shard.failure:
        raise RunError(
            f"The stored rows of {runtime.model.name} cannot be replayed. {shard.failure}"
        )
    reasons = yield Parallel(list(map(fault, claims)), list(map(load_of, claims)))
    rows = zip((claim.pair.pair_id for claim in claims), reasons, strict=True)
    return {
        "faults": pa.Table.from_pylist([{"pair_id": n, "reason": why} for n, why in rows if why])
    }


def _is_as_stored(verdict: Verdict, claim: Claim, problem: Problem, rounding: float) -> bool:
    """Both may be off by the rounding, perhaps on different machines."""
    margin, loss = claim.margin or 0.0, verdict.loss if claim.loss is None else claim.loss
    if verdict.leeway <= (leeway := 2 * problem.goal.rounding(rounding, problem.answers)):
        return True  # Rounding may have sent the model another way.
    leeway += _SLACK * abs(margin)
    is_near = verdict.margin == margin or abs(verdict.margin - margin) <= leeway
    return is_near and abs(verdict.loss - loss) <= 2 * rounding
