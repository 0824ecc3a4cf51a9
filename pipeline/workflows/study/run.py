"""Runs a study to its end, or from wherever an earlier run of it stopped."""

from pipeline.execution.driver import execute, results_of
from pipeline.methods.registry import searches_of
from pipeline.pairs.parse import Pairs
from pipeline.pairs.read import read_pairs
from pipeline.settings.study import Study
from pipeline.settings.study_file import default_out
from pipeline.store.results import ArmProgress, Results


def pairs_of(study: Study) -> Pairs:
    framing, goal = study.framing, study.goal
    return read_pairs(study.pairs, add_space=study.add_space, framing=framing, goal=goal)


def complete(study: Study) -> tuple[Results, list[ArmProgress]]:
    searches = searches_of(study)
    pairs = pairs_of(study)
    results = results_of(study, default_out(study.pairs))
    # torch takes seconds to import, which a mistake in the settings or pairs need not wait for.
    from pipeline.workflows.study.plan import plan_study

    plan = plan_study(study, searches, pairs, results)
    return results, execute(plan, results)
