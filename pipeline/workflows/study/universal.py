"""The plan of a study with a `holdout`, which searches for one prompt for all of its pairs."""

from functools import partial

from pipeline.core.errors import InputError
from pipeline.core.settings import SettingError
from pipeline.execution.plan import Experiment, Plan
from pipeline.pairs.parse import Pairs
from pipeline.search.method import Search
from pipeline.settings.study import Study
from pipeline.store.bookmarks import Depth
from pipeline.store.recovery import begun_arms
from pipeline.store.results import PAIRS, Results
from pipeline.universal.shard import universal_shard
from pipeline.universal.split import split_by_state
from pipeline.workflows.study.searches import (
    checked_models,
    fixed_settings,
    provenance_of,
    question_of,
)

_USUAL_BUDGET, _LEAST_BUDGET = 6000, 20  # beside the replays


def plan_universal(study: Study, searches: list[Search], pairs: Pairs, results: Results) -> Plan:
    """An arm has one shard, whose inputs are the lengths, and each length is a part."""
    train, test = split_by_state(list(pairs), study.holdout or 0.0, study.seed)
    models = checked_models(study, searches, pairs)
    arms = [arm for arm in begun_arms(results) if arm.table == "universal"]
    shared = question_of(study) | {"pairs": pairs.digest(), "holdout": study.holdout}
    if arms and arms[0].shared["pairs"] != shared["pairs"]:
        raise InputError(
            f"{results.root.name} holds a universal prompt for other pairs, or for these in "
            "another order. Give the same file, or another --out."
        )
    stored = results.scan(arms) if arms else []
    begun = (k for each in stored for mark in each.bookmarks for k in mark.depth.lengths)
    lengths = sorted({0, *study.lengths, *begun})
    replays = 2 * sum(1 + len(pair.answers) for pair in (*train, *test))

    def experiment(search: Search) -> Experiment:
        if search.method.projects:
            raise SettingError(("methods",), f"{search.name} serves one pair at a time. Use soft.")
        work = partial(universal_shard, search, {"train": train, "test": test})
        return Experiment(
            search.method,
            fixed_settings(search, study),
            work,
            depth=Depth(_budget(search, replays), tuple(lengths[1:])),
            cut=lambda inputs, *_: [[index] for index in range(len(inputs))],
            provenance=provenance_of(search),
        )

    experiments = {search.label: experiment(search) for search in searches}
    return Plan(
        job=study,
        table="universal",
        unit="lengths",
        models=models,
        experiments=experiments,
        shards=[range(len(lengths))],
        take=lambda rows: [lengths[row] for row in rows],
        name_of=str,
        shared=shared,
        files={PAIRS: pairs.table},
        stored=stored,
    )


def _budget(search: Search, replays: int) -> int | None:
    budget = search.config.budget
    if budget and not search.has_own_budget:
        return _USUAL_BUDGET + replays
    if budget and budget < replays + _LEAST_BUDGET:
        raise SettingError(
            ("budget",),
            f"{budget} passes do not cover a search and the replay of every pair. Give at least "
            f"{replays + _LEAST_BUDGET:,}.",
        )
    return budget
