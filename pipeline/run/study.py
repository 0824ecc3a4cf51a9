"""Runs a study to its end, or from wherever an earlier run of it stopped."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pipeline.config import Study
from pipeline.files import Place, is_uri
from pipeline.methods.table import rules_of
from pipeline.pairs.read import read_pairs
from pipeline.run.progress import progress
from pipeline.store.results import PAIRS, Results, Standing
from pipeline.store.tally import Tally
from pipeline.store.writer import Writer, exclusive
from pipeline.study_file import default_out

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """How a run ended."""

    out: str
    missing_shards: int
    failed_pairs: int

    @property
    def complete(self) -> bool:
        return not self.missing_shards and not self.failed_pairs


def run_study(study: Study) -> Summary:
    """Runs what the study's results still lack. Raises `InputError` if the study is refused."""
    results, standings = complete(study)
    return Summary(
        out=results.place.name,
        missing_shards=sum(len(standing.missing) for standing in standings),
        failed_pairs=sum(standing.tally.errors for standing in standings),
    )


def complete(study: Study) -> tuple[Results, list[Standing]]:
    all_rules = rules_of(study)
    pairs = read_pairs(study.pairs, add_space=study.add_space)
    results = results_of(study)
    # torch takes seconds to import, which a mistake in the settings or pairs need not wait for.
    from pipeline.run.backlog import Backlog, Ticket
    from pipeline.run.crew import Crew
    from pipeline.run.plan import Plan

    plan = Plan(study, all_rules, pairs)
    with exclusive(results), ExitStack() as stack:
        crew = Crew(study, stack)
        arms, manifest = plan.arms(results.manifest(), crew.on_gpu)
        writer = Writer(results, manifest, {PAIRS: pairs.table})
        writer.register()
        standings = results.survey(manifest.arms)
        for standing in standings:
            writer.set_aside(standing)
        tickets = [
            Ticket(planned.arm, index, partial(plan.shard, planned, index))
            for planned, standing in zip(arms, standings, strict=True)
            for index in standing.missing
        ]
        if not tickets:
            return results, standings
        by_stem = {standing.arm.stem: standing for standing in standings}
        with progress(standings, len(pairs)) as display:
            for ticket, table in crew.run(Backlog(tickets, study.retries)):
                writer.commit(ticket.arm, ticket.index, table)
                by_stem[ticket.arm.stem].whole.add(ticket.index)
                by_stem[ticket.arm.stem].tally.add(Tally.of(table))
                display.show()
    return results, standings


def results_of(study: Study) -> Results:
    out = study.out or default_out(study.pairs)
    # Ray deletes the copy of a job's working folder, and whatever was written into it.
    in_job_folder = {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts)
    if in_job_folder and not is_uri(out) and not Path(out).expanduser().is_absolute():
        out = str(Path.home() / "llm-reachability" / out)
        log.warning("Ray will delete this job's folder, so the results go to %s.", out)
    return Results(Place.of(out))
