"""Does a plan's shards, from wherever an earlier run of it stopped, and commits each one."""

import logging
from collections.abc import Callable
from functools import cache

from pipeline.execution.backlog import Backlog
from pipeline.execution.executor import Executor
from pipeline.execution.journal import keep_journal
from pipeline.store.footer import TIES, ties_in_words
from pipeline.store.lock import exclusive
from pipeline.store.manifest import Arm
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results
from pipeline.store.writer import Writer
from pipeline.workflows.plan import Plan
from pipeline.workflows.precision import auto_precisions, measured_precision
from pipeline.workflows.progress import show_progress
from pipeline.workflows.units import StoredUnits

log = logging.getLogger(__name__)


def execute(make_plan: Callable[[Results], Plan], results: Results) -> list[ArmProgress]:
    """How far each of the plan's arms has come, once no more can be done.

    A plan depends on what is stored, so it is made under the lock.
    """
    with exclusive(results.root):
        plan = make_plan(results)
        with Executor(plan.job) as executor:
            return _commit_missing(plan, results, executor)


def _commit_missing(plan: Plan, results: Results, executor: Executor) -> list[ArmProgress]:
    autos = auto_precisions(plan, results, lambda model: measured_precision(model, executor))
    manifest, job = plan.manifest(autos), plan.job
    writer = Writer(results, manifest, plan.files)
    writer.register()
    arms = results.scan(manifest.arms)
    for each in arms:
        writer.set_aside(each)
    units, warn_once = StoredUnits(plan, arms, results, lambda: executor.on_gpu), cache(log.warning)
    if not (due := units.shards_due()):
        return arms
    with (
        show_progress(arms, plan.unit, job.retry_errors) as progress,
        keep_journal(results.root, "\n".join(map(_in_words, manifest.arms)), lambda: progress.line),
    ):
        for event in executor.run(Backlog(units, due, job.retries)):
            for key, result in event.results:
                units.commit(key, result, writer)
                if ties := result.provenance.get(TIES):
                    warn_once("%s", ties_in_words(*units.model_of(key), ties))
            progress.show(event)
    return arms


def _in_words(arm: Arm) -> str:
    depth = f", budget {arm.budget}, lengths {list(arm.lengths)}" if arm.steps else ""
    return (
        f"{arm.table}: {arm.method} on {arm.model} in {arm.precision}, {arm.inputs} inputs{depth}"
    )
