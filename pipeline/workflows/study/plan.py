"""The plan of a reachability study, given what its folder already holds."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from pipeline.core.records import Pair
from pipeline.execution.plan import Experiment, Plan
from pipeline.models.source import ModelInfo
from pipeline.pairs.parse import Pairs
from pipeline.search.method import Search
from pipeline.search.shard import search_shard
from pipeline.settings.study import Study
from pipeline.store.bookmarks import Depth
from pipeline.store.recovery import begun_arms
from pipeline.store.results import PAIRS, Results
from pipeline.workflows.study.checks import refuse_outdated_rows
from pipeline.workflows.study.growth import with_stored_pairs
from pipeline.workflows.study.questions import warn_of_questions
from pipeline.workflows.study.searches import (
    checked_models,
    fixed_settings,
    most_passes,
    provenance_of,
    question_of,
)
from pipeline.workflows.study.sharding import cut_into_parts, cut_into_shards
from pipeline.workflows.study.universal import plan_universal

_FIRST_VALUES = ("pairs", "lengths", "shard_size")  # which a study's later steps leave as they are


def plan_study(study: Study, searches: list[Search], pairs: Pairs, results: Results) -> Plan:
    if study.holdout is None:
        plan, pairs = _plan_for_each_pair(study, searches, pairs, results)
        refuse_outdated_rows(plan, pairs, results)
    else:
        plan = plan_universal(study, searches, pairs, results)
    for model in plan.models.values():
        warn_of_questions(pairs, model, study)
    return plan


def _plan_for_each_pair(
    study: Study, searches: list[Search], pairs: Pairs, results: Results
) -> tuple[Plan, Pairs]:
    """With all of the study's pairs, of which the given ones may be only some."""
    models = checked_models(study, searches, pairs)
    arms = [arm for arm in begun_arms(results) if arm.table == "outcomes"]
    shared = question_of(study) | {"lengths": list(study.lengths), "shard_size": study.shard_size}
    earlier = max((arm.every_addition for arm in arms), key=len, default=())
    if arms:
        first = {name: arms[0].shared[name] for name in _FIRST_VALUES}
        shared |= first | {"shard_size": study.shard_size or first["shard_size"]}
    if arms and arms[0].shared == shared:  # Any other study is refused, for what it has changed.
        pairs = with_stored_pairs(pairs, earlier[-1], results)
    else:
        earlier = ()
    additions, shards = cut_into_shards(pairs, earlier, study.shard_size, study.batch_tokens)
    if not arms:
        shared |= {"pairs": additions[0].pairs, "shard_size": additions[0].shard_size}
    experiments = {search.label: _experiment(search, study) for search in searches}
    plan = Plan(
        job=study,
        table="outcomes",
        unit="pairs",
        models=models,
        experiments=experiments,
        shards=shards,
        take=pairs.take,
        name_of=attrgetter("pair_id"),
        shared=shared,
        files={PAIRS: pairs.table},
        additions=additions,
        stored=results.scan(arms) if arms else (),
    )
    return plan, pairs


def _experiment(search: Search, study: Study) -> Experiment:
    return Experiment(
        search.method,
        fixed_settings(search, study),
        partial(search_shard, search),
        depth=search.config.depth,
        cut=partial(_parts, search),
        provenance=provenance_of(search),
    )


def _parts(
    search: Search, pairs: Sequence[Pair], model: ModelInfo, depth: Depth, on_gpu: bool
) -> list[list[int]]:
    passes = search.method.usual_share * most_passes(search.at(depth), model)
    return cut_into_parts(pairs, model.config, max(depth.lengths, default=0), passes, on_gpu)
