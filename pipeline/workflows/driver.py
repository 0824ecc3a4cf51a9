"""Does a plan's shards, from wherever an earlier run of it stopped, and commits each one."""

import logging
from collections.abc import Callable
from functools import cache

from pipeline.execution.backlog import Backlog
from pipeline.execution.executor import Executor
from pipeline.execution.journal import keep_journal
from pipeline.models.architectures import rough_parameters
from pipeline.store.arm import Arm
from pipeline.store.footer import warnings_in
from pipeline.store.lock import exclusive
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results
from pipeline.store.writer import Writer
from pipeline.workflows.continuity import check_continuity
from pipeline.workflows.plan import Plan
from pipeline.workflows.precision import measured_precisions, settled_precisions, usual_precision
from pipeline.workflows.progress import show_progress
from pipeline.workflows.units import StoredUnits

log = logging.getLogger(__name__)


def execute(make_plan: Callable[[Results], Plan], results: Results) -> list[ArmProgress]:
    """How far each of the plan's arms has come, once no more can be done.

    A plan depends on what is stored, so it is made under the lock.
    """
    with exclusive(results.root) as check_lock:
        plan = make_plan(results)
        with Executor(plan.job) as executor:
            arms = _commit_missing(plan, results, executor, check_lock)
    return results.scan(each.arm for each in arms) if any(each.changed for each in arms) else arms


def _commit_missing(
    plan: Plan, results: Results, executor: Executor, check_lock: Callable[[], None]
) -> list[ArmProgress]:
    autos, job = settled_precisions(plan, results), plan.job
    new = {name: model for name, model in plan.in_auto.items() if name not in autos}
    measured = measured_precisions(list(new.values()), executor) if new else []
    autos |= {name: precision for name, precision in zip(new, measured, strict=True) if precision}
    # A model that could not be loaded is listed as missing, and is measured by the next run.
    unloaded = {n: usual_precision(m, on_gpu=True) for n, m in new.items() if n not in autos}
    manifest = plan.manifest(autos | unloaded).model_copy(update={"auto_precision": autos})
    unusable = check_continuity(plan, manifest, results, executor) | unloaded.items()
    writer = Writer(results, manifest, plan.files, check_lock)
    writer.register()
    arms = results.scan(manifest.arms)
    for each in arms:
        writer.set_aside(each)
        for shard in each.whole if each.changed else ():
            if each.arm.reduced.get(shard) == 0:  # Nothing is left of what it was made from.
                writer.remove(each.arm, shard)
    units, warn_once = StoredUnits(plan, arms, results, lambda: executor.on_gpu), cache(log.warning)
    if not (due := [key for key in units.shards_due() if units.model_of(key) not in unusable]):
        return arms
    sizes = [rough_parameters(plan.models[each.arm.model].config) for each in arms]
    with (
        show_progress(arms, sizes, job.retry_errors) as progress,
        keep_journal(results.root, "\n".join(map(_in_words, manifest.arms)), lambda: progress.line),
    ):
        for event in executor.run(Backlog(units, due, job.retries)):
            for key, result in event.results:
                units.commit(key, result, writer)
                for warning in warnings_in(result.provenance, *units.model_of(key)):
                    warn_once("%s", warning)
            progress.show(event)
    return arms


def _in_words(arm: Arm) -> str:
    depth = f", budget {arm.budget}, lengths {list(arm.lengths)}" if arm.steps else ""
    return (
        f"{arm.table}: {arm.method} on {arm.model} in {arm.precision}, {arm.inputs} inputs{depth}"
    )
