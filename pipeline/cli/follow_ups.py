"""The commands that add to a stored study: `reach calibrate` and `reach transfer`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipeline.cli.options import with_flags
from pipeline.cli.results import ResultsArgument, conclude
from pipeline.cli.run import DRY_RUN, resumable, show_estimate
from pipeline.cli.verify import TrustRemoteCode
from pipeline.report.page import report_after_run
from pipeline.settings.study import ExecutionConfig, Job
from pipeline.settings.study_file import method_entry
from pipeline.store.results import Results

if TYPE_CHECKING:
    from pipeline.workflows.plan import Plan

Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="NAME", help="Repeatable. Default: the study's."),
]
OwnGoal = Annotated[
    str | None,
    typer.Option("--goal", metavar="MODULE:CLASS", help="The study's goal, if it is a user's own."),
]


@with_flags(ExecutionConfig)
def calibrate(
    results: ResultsArgument,
    states: Annotated[int, typer.Option(min=1, help="How many states to sample.")] = 10,
    models: Models = None,
    goal: OwnGoal = None,
    dry_run: Annotated[bool, DRY_RUN] = False,
    trust_remote_code: TrustRemoteCode = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Measure what a study's searches missed, by trying every one-token prompt on some states.

    The same command, run again, resumes. With more --states, it does only the new ones.
    """
    opened, settings = Results.open(results), flags | {"trust_remote_code": trust_remote_code}
    from pipeline.workflows.audit.calibration import Calibration  # imports torch
    from pipeline.workflows.study.estimate import estimate_plan

    calibration = Calibration(opened, states, models or (), _entry(goal), settings)
    if dry_run:
        show_estimate(estimate_plan(calibration.plan(opened), calibration.searches, opened))
    else:
        _follow_up(calibration.plan, calibration.job, opened)


@with_flags(ExecutionConfig)
def transfer(
    results: ResultsArgument,
    models: Models = None,
    precisions: Annotated[
        list[str] | None,
        typer.Option("--precision", help="Repeatable. Default: the study's."),
    ] = None,
    goal: OwnGoal = None,
    trust_remote_code: TrustRemoteCode = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Replay each arm's shortest token prompts under other models and precisions.

    The same command, run again, resumes, and takes in the prompts that have been found since.
    """
    opened, settings = Results.open(results), flags | {"trust_remote_code": trust_remote_code}
    from pipeline.workflows.audit.transfer import Transfer  # imports torch

    work = Transfer(opened, models or (), ",".join(precisions or ()), _entry(goal), settings)
    _follow_up(work.plan, work.job, opened)


def _entry(goal: str | None) -> Any:
    return goal and method_entry(goal, "--goal")


def _follow_up(plan: Callable[[Results], "Plan"], job: Job, results: Results) -> None:
    from pipeline.workflows.driver import execute

    with resumable():
        arms_progress = execute(plan, results)
        report_after_run(results, job)
        conclude(results, arms_progress)
