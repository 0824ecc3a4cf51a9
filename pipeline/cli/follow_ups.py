"""The commands that add to a stored study: `reach calibrate` and `reach transfer`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.analysis.query import query
from pipeline.cli.options import with_flags
from pipeline.cli.output import print_rows, print_table
from pipeline.cli.results import ResultsArgument, conclude
from pipeline.cli.run import DRY_RUN, _resumable
from pipeline.cli.verify import TrustRemoteCode
from pipeline.core.text import Numeral
from pipeline.report.page import report_after_run
from pipeline.settings.study import ExecutionConfig, Job
from pipeline.store.results import Results

if TYPE_CHECKING:
    from pipeline.workflows.audit.calibration import Calibration
    from pipeline.workflows.plan import Plan


def _with_interval(share: str) -> str:
    ends = f"100 * {share}_low, 100 * {share}_high"
    return f"coalesce(format('{{:.1f}}% ({{:.1f}} to {{:.1f}})', 100 * {share}, {ends}), '-')"


_MISS_RATE = f"""
    SELECT model, precision, method, k, states, known, missed,
        {_with_interval("rate")} AS "miss rate", format('{{:.1f}}%', 100 * epsilon) AS "ε found",
        {_with_interval("true_epsilon")} AS "true ε"
    FROM miss_rate"""
_TRANSFER_MATRIX = f"""
    SELECT source, source_precision AS "found in", method, model, precision, pairs, held,
        {_with_interval("share")} AS share
    FROM transfer_matrix"""


@with_flags(ExecutionConfig)
def calibrate(
    results: ResultsArgument,
    states: Annotated[int, typer.Option(min=1, help="How many states to sample.")] = 10,
    dry_run: Annotated[bool, DRY_RUN] = False,
    trust_remote_code: TrustRemoteCode = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Measure what a study's searches missed, by trying every one-token prompt on some states.

    The same command, run again, resumes. With more --states, it does only the new ones.
    """
    opened = Results.open(results)
    from pipeline.workflows.audit.calibration import Calibration  # imports torch

    calibration = Calibration(opened, states, flags | {"trust_remote_code": trust_remote_code})
    if dry_run:
        _show_estimate(calibration, opened)
    else:
        heading = "Of the pairs `known` to need a prompt and to have one, those that were missed"
        _follow_up(calibration.plan, calibration.job, opened, heading, _MISS_RATE)


@with_flags(ExecutionConfig)
def transfer(
    results: ResultsArgument,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME", help="Repeatable. Default: the study's."),
    ] = None,
    precisions: Annotated[
        list[str] | None,
        typer.Option("--precision", help="Repeatable. Default: the study's."),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Replay each arm's shortest token prompts under other models and precisions.

    The same command, run again, resumes, and takes in the prompts that have been found since.
    """
    opened, settings = Results.open(results), flags | {"trust_remote_code": trust_remote_code}
    from pipeline.workflows.audit.transfer import Transfer  # imports torch

    work = Transfer(opened, models or (), ",".join(precisions or ()), settings)
    heading = "Of the pairs that need a prompt on both sides, those whose prompt held"
    _follow_up(work.plan, work.job, opened, heading, _TRANSFER_MATRIX)


def _show_estimate(calibration: "Calibration", results: Results) -> None:
    from pipeline.workflows.study.estimate import estimate_plan

    left = estimate_plan(calibration.plan(results), calibration.searches, results)
    rows = (
        [e.arm.model, e.arm.precision, e.arm.method, e.arm.inputs, e.pairs_left, passes]
        for e in left
        for passes in [Numeral(f"{e.most_passes:,}")]
    )
    print_rows(["model", "precision", "method", "pairs", "pairs to search", "most passes"], rows)
    shards, passes = sum(e.shards_left for e in left), sum(e.most_passes for e in left)
    print(f"\n{shards:,} shards to do, for at most {passes:,} passes. Nothing was run or written.")


def _follow_up(
    plan: Callable[[Results], "Plan"],
    job: Job,
    results: Results,
    heading: str,
    summary: str,
) -> None:
    from pipeline.workflows.driver import execute

    with _resumable():
        arms_progress = execute(plan, results)
        report_after_run(results, job)
        if any(progress.whole for progress in arms_progress):
            print(f"{heading}, with 95% intervals:\n")
            print_table(results.root.retrying(lambda: query(results, summary)))
            print()
        conclude(results, arms_progress)
