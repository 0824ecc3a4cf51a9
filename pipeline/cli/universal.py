"""`reach universal`"""

from typing import Annotated, Any

import typer

from pipeline.cli.options import with_flags
from pipeline.cli.run import DRY_RUN, run_file
from pipeline.settings.study import Study
from pipeline.settings.study_file import StudyFile

_USUAL_HOLDOUT = 0.3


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
