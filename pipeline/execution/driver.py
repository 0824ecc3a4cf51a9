"""Does a plan's shards, from wherever an earlier run of it stopped, and commits each one."""

import logging
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.files import StoragePath, is_uri
from pipeline.execution.journal import keep_journal
from pipeline.settings.study import Job
from pipeline.store.lock import exclusive
from pipeline.store.manifest import Arm
from pipeline.store.results import ArmProgress, Results
from pipeline.store.writer import Writer

if TYPE_CHECKING:
    from pipeline.execution.plan import Plan

log = logging.getLogger(__name__)


def results_of(job: Job, default: str) -> Results:
    out = job.out or default
    # Ray deletes the copy of a job's working folder, and whatever was written into it.
    in_job_folder = {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts)
    if in_job_folder and not is_uri(out) and not Path(out).expanduser().is_absolute():
        out = str(Path.home() / "llm-reachability" / out)
        log.warning("Ray will delete this job's folder, so the results go to %s.", out)
    return Results(StoragePath.of(out))


def execute(plan: "Plan", results: Results) -> list[ArmProgress]:
    """How far each of the plan's arms has come, once no more can be done."""
    with exclusive(results.root), ExitStack() as stack:
        return _commit_missing(plan, results, stack)


def _commit_missing(plan: "Plan", results: Results, stack: ExitStack) -> list[ArmProgress]:
    from pipeline.execution.backlog import Backlog  # These import torch.
    from pipeline.execution.executor import Executor
    from pipeline.execution.parts import Parts
    from pipeline.execution.progress import show_progress
    from pipeline.execution.shard import ShardId

    executor = Executor(plan.job, stack)
    manifest = plan.manifest(results.manifest(), executor.on_gpu)
    writer = Writer(results, manifest, plan.files)
    writer.register()
    arms = results.scan(manifest.arms)
    for each in arms:
        writer.set_aside(each)
    job, parts = plan.job, Parts(plan, arms, results, cache(executor.on_gpu))
    due = [ShardId(i, n) for i, each in enumerate(arms) for n in each.due(job.retry_errors)]
    if not due:
        return arms
    with (
        show_progress(arms, plan.unit, job.retry_errors) as progress,
        keep_journal(results.root, "\n".join(map(_in_words, manifest.arms)), lambda: progress.line),
    ):
        for news in executor.run(Backlog(manifest.arms, due, parts, job.retries)):
            for key, result in news.results:
                parts.commit(key, result, writer)
            progress.show(news)
    return arms


def _in_words(arm: Arm) -> str:
    depth = f", budget {arm.budget}, lengths {list(arm.lengths)}" if arm.steps else ""
    return (
        f"{arm.table}: {arm.method} on {arm.model} in {arm.precision}, {arm.inputs} inputs{depth}"
    )
