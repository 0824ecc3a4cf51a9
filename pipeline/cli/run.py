"""`reach run` and `reach universal`"""

from typing import Annotated, Any

import typer

from pipeline.cli.options import with_flags
from pipeline.cli.output import print_rows
from pipeline.cli.status import conclude, resumable
from pipeline.core.text import Numeral
from pipeline.report.page import report_after_run
from pipeline.settings.study import Study
from pipeline.settings.study_file import StudyFile, bundled_study, method_entry
from pipeline.workflows.study.run import complete

_USUAL_HOLDOUT = 0.3
DRY_RUN = typer.Option("--dry-run", help="Check the study and price what is left, and run nothing.")


@with_flags(Study, without=["holdout"])
def run(
    study_file: Annotated[
        str | None,
        typer.Argument(
            metavar="[STUDY.yaml]", help="Without it and --pairs, the bundled sample study."
        ),
    ] = None,
    dry_run: Annotated[bool, DRY_RUN] = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Search for prompts that reach each pair.

    Flags override the study file. The same command, run again, resumes. With a larger budget, more
    lengths or more pairs, it deepens the study.
    """
    alone = "pairs" in flags and not study_file
    run_file(
        StudyFile() if alone else StudyFile.read(study_file or bundled_study()), flags, dry_run
    )


def run_file(file: StudyFile, flags: dict[str, Any], dry_run: bool) -> None:
    if "methods" in flags:
        flags["methods"] = [method_entry(text) for text in flags["methods"]]
    study = file.study(flags)
    with resumable(), file.blamed(flags):
        if dry_run:
            _show_estimate(study)
        else:
            results, arms_progress = complete(study)
            report_after_run(results, study)
            conclude(results, arms_progress)


def _show_estimate(study: Study) -> None:
    from pipeline.workflows.study.estimate import estimate  # imports torch

    estimates, unit = estimate(study), "pairs" if study.holdout is None else "lengths"
    names = ["model", "parameters", "precision", "weights", "method", unit, "shards", "to do"]
    rows = (
        [
            each.arm.model,
            Numeral(f"{each.parameters:,}"),
            each.arm.precision,
            Numeral(f"{each.weight_bytes / 1e9:.2f} GB"),
            each.arm.method,
            each.arm.inputs,
            each.arm.shards,
            each.shards_left,
            each.pairs_left,
            Numeral(f"{each.most_passes:,}"),
        ]
        for each in estimates
    )
    print_rows([*names, f"{unit} to search", "most passes"], rows)
    shards, passes = sum(e.shards_left for e in estimates), sum(e.most_passes for e in estimates)
    print(f"\n{shards:,} shards to do, for at most {passes:,} passes. Nothing was run or written.")


@with_flags(Study, without=Study.FOR_SINGLE_PAIRS)
def universal(
    study_file: Annotated[str | None, typer.Argument(metavar="[STUDY.yaml]")] = None,
    dry_run: Annotated[bool, DRY_RUN] = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Search for one prompt for all pairs, and test it on states that it has not seen.

    Here --budget is the passes for one length. The same command, run again, resumes.
    """
    file = StudyFile.read(study_file) if study_file else StudyFile()
    if "holdout" not in file.settings:
        flags.setdefault("holdout", _USUAL_HOLDOUT)
    run_file(file, flags, dry_run)
