"""What a study's next run would take, worked out with no weights, no Ray and nothing written."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow.compute as pc

from pipeline.execution.driver import results_of
from pipeline.execution.plan import Plan
from pipeline.methods.registry import searches_of
from pipeline.models.loading import has_gpu
from pipeline.models.precision import weight_bytes
from pipeline.search.method import Search
from pipeline.settings.study import Study
from pipeline.settings.study_file import default_out
from pipeline.store.bookmarks import Depth
from pipeline.store.footer import ShardFile
from pipeline.store.manifest import Arm
from pipeline.store.results import ArmProgress, Results
from pipeline.store.schema import input_column
from pipeline.store.writer import preview
from pipeline.workflows.study.plan import plan_study
from pipeline.workflows.study.run import pairs_of
from pipeline.workflows.study.searches import most_passes


@dataclass(frozen=True)
class Estimate:
    arm: Arm
    shards_left: int
    pairs_left: int  # that would be searched
    most_passes: int  # for those
    parameters: int
    weight_bytes: int


def estimate(study: Study) -> list[Estimate]:
    searches = {each.label: each for each in searches_of(study)}
    pairs = pairs_of(study)
    results, gpus = results_of(study, default_out(study.pairs)), study.gpus_per_worker
    plan = plan_study(study, list(searches.values()), pairs, results)
    on_gpu = has_gpu() if gpus is None else gpus > 0
    manifest = plan.manifest(results.manifest(), lambda: on_gpu)
    preview(results, manifest)
    price = 1 + max(len(pair.answers) for pair in pairs) if study.answers_column else 1
    estimates = []
    for progress in results.scan(manifest.arms):
        arm, model = progress.arm, plan.models[progress.arm.model]
        size = weight_bytes(
            model.config, arm.precision, trust_remote_code=study.trust_remote_code, on_gpu=on_gpu
        )
        search, due = searches[arm.method].at(arm.depth), progress.due(study.retry_errors)
        costs = list(_costs(plan, progress, results, search, most_passes(search, model, price)))
        estimates.append(Estimate(arm, len(due), len(costs), round(sum(costs)), *size))
    return estimates


def _costs(
    plan: Plan, progress: ArmProgress, results: Results, search: Search, most: int
) -> Iterator[float]:
    """The most that each pair may yet take, of those that can gain."""
    for shard in progress.due(plan.job.retry_errors):
        stored = progress.stored.get(shard)
        yield from [most] * (len(plan.shards[shard]) - (stored.bookmarks.total() if stored else 0))
        if stored and (file := results.shard_file(progress.arm.file(shard))):
            yield from _costs_of_going_on(file, progress.arm, search, most, plan.job.retry_errors)


def _costs_of_going_on(
    file: ShardFile, arm: Arm, search: Search, most: int, retry_errors: bool
) -> Iterator[float]:
    key, config = input_column(file.columns), search.config
    rows = file.read(key, "passes", "reached", "prompt_length")
    rows = rows.append_column("least", pc.if_else(rows["reached"], rows["prompt_length"], 2**30))
    totals = rows.group_by(key).aggregate([("passes", "sum"), ("least", "min")])
    bookmarks = file.footer(arm).bookmarks
    for pair in totals.to_pylist():
        mark, spent = bookmarks[str(pair[key])], pair["passes_sum"]
        missed = (k for k in config.lengths if k < pair["least_min"] and key == "pair_id")
        added = len(set(missed).difference(mark.depth.lengths))
        if (added and not mark.failed) or mark.is_behind(Depth(config.budget), retry_errors):
            limit = config.budget_with(added, spent) if config.budget else most
            yield max(limit - spent, 0)
