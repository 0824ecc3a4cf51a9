"""What a study's next run would take, worked out with no weights, no Ray and nothing written."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.engine.attention_table import table_tokens
from pipeline.execution.unit import WorkUnit
from pipeline.models.loading import has_gpu
from pipeline.models.precision import weight_bytes
from pipeline.models.source import ModelInfo
from pipeline.search.method import Search
from pipeline.settings.study import Study
from pipeline.store.arm import Arm
from pipeline.store.due import work_due
from pipeline.store.results import Results
from pipeline.store.writer import preview
from pipeline.workflows.plan import Plan
from pipeline.workflows.precision import settled_precisions, usual_precision
from pipeline.workflows.study.run import checked
from pipeline.workflows.units import StoredUnits


@dataclass(frozen=True)
class Estimate:
    arm: Arm
    shards_left: int
    pairs_left: int  # that would be searched
    most_passes: int  # for those
    parameters: int
    weight_bytes: int
    table_tokens: int  # that building the attention table takes, if it is needed


def estimate(study: Study) -> list[Estimate]:
    planner, results = checked(study)
    return estimate_plan(planner.plan(results), planner.searches, results)


def estimate_plan(plan: Plan, searches: Mapping[str, Search], results: Results) -> list[Estimate]:
    """It goes through the very units of work that the run would hand out."""
    gpus, trust = plan.job.gpus_per_worker, plan.job.trust_remote_code
    on_gpu = has_gpu() if gpus is None else gpus > 0
    usual = {name: usual_precision(model, on_gpu) for name, model in plan.in_auto.items()}
    manifest = plan.manifest(usual | settled_precisions(plan, results))
    preview(results, manifest)
    units = StoredUnits(plan, results.scan(manifest.arms), results, lambda: on_gpu)
    due, estimates = units.shards_due(), []
    for index, arm in enumerate(manifest.arms):
        model, search = plan.models[arm.model], searches[arm.method].at(arm.depth)
        size = weight_bytes(model.config, arm.precision, trust_remote_code=trust, on_gpu=on_gpu)
        shards = [key for key in due if key.arm == index]
        built = (units.build(key) for shard in shards for key in units.units_of(shard))
        costs = [cost for unit in built for cost in _costs(unit, arm, search, model)]
        table = table_tokens(model.layout) if shards and arm.ranking == "attention" else 0
        estimates.append(Estimate(arm, len(shards), len(costs), round(sum(costs)), *size, table))
    return estimates


def _costs(unit: WorkUnit, arm: Arm, search: Search, model: ModelInfo) -> Iterator[float]:
    """The most that each input may yet take, of those that would be searched."""
    state, seen = unit.state, set()
    tokens = len(model.vocabulary.allowed)
    # A budget may cut one pair's sweep short of another's, and so may an earlier run.
    shared = 0 if arm.budget else search.method.shared_passes(tokens, arm.lengths)
    for each in unit.inputs:
        name, price = (
            (each.pair_id, search.price(each)) if isinstance(each, Pair) else (str(each), 1)
        )
        rows, closing = state.rows_of(name), search.closing_replays * price
        due = work_due(
            state.kind.asked(arm), state.bookmarks.get(name), state.retry_errors, rows, closing
        )
        if not due or not due.budget:
            continue
        most = (
            due.budget - sum(row["passes"] for row in rows)
            if arm.budget
            else search.most_passes(model, price)
        )
        if shared and isinstance(each, Pair) and not rows:
            with suppress(PairError):
                problem = model.layout.pose(each, search.goal)
                forwards = problem.before, problem.after, *sorted({a[:-1] for a in problem.answers})
                most -= shared * price * (forwards in seen)
                seen.add(forwards)
        yield max(most, 0)
