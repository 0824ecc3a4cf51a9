"""Does a plan's shards, from wherever an earlier run of it stopped, and commits each one."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config import Job
from pipeline.errors import gist
from pipeline.files import Place, is_uri
from pipeline.run.progress import progress
from pipeline.store.results import Results, Standing
from pipeline.store.tally import Tally
from pipeline.store.writer import Writer, exclusive

if TYPE_CHECKING:
    from pipeline.run.plan import Plan

log = logging.getLogger(__name__)


def results_of(job: Job, default: str) -> Results:
    out = job.out or default
    # Ray deletes the copy of a job's working folder, and whatever was written into it.
    in_job_folder = {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts)
    if in_job_folder and not is_uri(out) and not Path(out).expanduser().is_absolute():
        out = str(Path.home() / "llm-reachability" / out)
        log.warning("Ray will delete this job's folder, so the results go to %s.", out)
    return Results(Place.of(out))


def execute(plan: "Plan", results: Results) -> list[Standing]:
    """How far each of the plan's arms has come, once no more can be done."""
    with exclusive(results):
        with ExitStack() as stack:
            standings = _commit_missing(plan, results, stack)
        if plan.job.report:
            _report(results)
    return standings


def _commit_missing(plan: "Plan", results: Results, stack: ExitStack) -> list[Standing]:
    from pipeline.run.backlog import Backlog, Ticket
    from pipeline.run.crew import Crew

    crew = Crew(plan.job, stack)
    arms, manifest = plan.arms(results.manifest(), crew.on_gpu)
    writer = Writer(results, manifest, plan.inputs)
    writer.register()
    standings = results.survey(manifest.arms)
    for standing in standings:
        writer.set_aside(standing)
    tickets = [
        Ticket(planned.arm, index, partial(planned.shard, index))
        for planned, standing in zip(arms, standings, strict=True)
        for index in standing.missing
    ]
    if not tickets:
        return standings
    by_stem = {standing.arm.stem: standing for standing in standings}
    with progress(standings, plan.size, plan.unit) as display:
        for ticket, table in crew.run(Backlog(tickets, plan.job.retries)):
            writer.commit(ticket.arm, ticket.index, table)
            by_stem[ticket.arm.stem].whole.add(ticket.index)
            by_stem[ticket.arm.stem].tally.add(Tally.of(table))
            display.show()
    return standings


def _report(results: Results) -> None:
    from pipeline.report.page import write_report

    try:
        write_report(results)
    except Exception as error:  # Whatever it is, it must not make a finished run look failed.
        log.warning("The results are safe, but their report was not written: %s.", gist(error))
