"""Refuses a planned study whose stored rows would now come out otherwise."""

import logging
from collections.abc import Sequence
from functools import cache

from pipeline.core.errors import InputError
from pipeline.execution.plan import Plan
from pipeline.models.source import ModelInfo, describe
from pipeline.pairs.read import Pairs
from pipeline.store.manifest import Arm
from pipeline.store.results import ArmProgress, Results
from pipeline.workflows.audit.claims import StoredArm, framing_of, job_of, spec_of
from pipeline.workflows.audit.outdated import explain, outdated_shards

log = logging.getLogger(__name__)


def refuse_outdated_rows(plan: Plan, pairs: Pairs, results: Results) -> None:
    """Rows that the first release got wrong must not stand beside new ones."""
    models: dict[str, ModelInfo | None] = {**plan.models}
    by_id, lines = cache(lambda: {pair.pair_id: pair for pair in pairs}), []
    for progress in _stored_arms(plan, results):
        arm, stored = progress.arm, StoredArm(results, progress, by_id)
        if stored.old_shards and arm.model not in models:
            models[arm.model] = _left_out_model(arm, plan.job.trust_remote_code)
        if model := models.get(arm.model):
            lines += explain(arm, list(outdated_shards(stored, model)))
    if lines:
        raise InputError(
            f"{results.root.name} holds rows from an earlier release that would now come out "
            "otherwise:\n" + "\n".join(lines) + "\nTo redo them, delete these files or move them "
            "out of the folder, and run the study again; all other shards are kept. To leave "
            "them as they are, give another --out."
        )


def _stored_arms(plan: Plan, results: Results) -> Sequence[ArmProgress]:
    """A study that differs in what its arms share is refused for that, and not here."""
    if results.manifest() or not results.root.is_folder():
        return [each for each in plan.stored if each.arm.shared == plan.shared]
    # Without study.json, a run keeps the files that bear its own arms' names.
    either = (*plan.manifest(None, lambda: False).arms, *plan.manifest(None, lambda: True).arms)
    return results.scan({arm.stem: arm for arm in either}.values())


def _left_out_model(arm: Arm, trust_remote_code: bool) -> ModelInfo | None:
    try:
        spec = spec_of(arm)
        return describe(spec, job_of(spec, framing_of(arm), trust_remote_code=trust_remote_code))
    except InputError as error:
        log.warning("An earlier release's rows for %s cannot be checked. %s", arm.model, error)
        return None
