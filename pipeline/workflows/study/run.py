"""Runs a study to its end, from wherever an earlier run of it stopped."""

from typing import TYPE_CHECKING

from pipeline.methods.registry import searches_of
from pipeline.pairs.read import read_pairs
from pipeline.settings.study import Study
from pipeline.settings.study_file import default_out
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results, results_of

if TYPE_CHECKING:
    from pipeline.workflows.study.plan import Planner


def checked(study: Study) -> tuple["Planner", Results]:
    searches = searches_of(study)
    pairs = read_pairs(
        study.pairs, add_space=study.add_space, framing=study.framing, goal=study.goal
    )
    results = results_of(study, default_out(study.pairs))
    # torch takes seconds to import, which a mistake in the settings or pairs need not wait for.
    from pipeline.workflows.study.plan import Planner

    return Planner(study, searches, pairs), results


def complete(study: Study) -> tuple[Results, list[ArmProgress]]:
    planner, results = checked(study)
    from pipeline.workflows.driver import execute

    return results, execute(planner.plan, results)
