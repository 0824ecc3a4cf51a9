"""What the precision `auto` means for a model."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow as pa

from pipeline.core.errors import RunError
from pipeline.engine.requests import Steps
from pipeline.execution.executor import Executor
from pipeline.execution.unit import WorkUnit
from pipeline.models.device import free_bytes
from pipeline.models.precision import half_precision
from pipeline.models.source import ModelInfo
from pipeline.runtime.runtime import Runtime
from pipeline.store.results import Results
from pipeline.store.shard_state import ShardState
from pipeline.workflows.plan import Plan

log = logging.getLogger(__name__)

_MOST_FOR_WEIGHTS = 0.75  # of a GPU's memory. Batches need the rest.


def auto_precisions(
    plan: Plan, results: Results, choose: Callable[[ModelInfo], str]
) -> dict[str, str]:
    """By model. A study that has begun keeps its own, even if its study.json is lost."""
    if not (names := {name for name, precision, _ in plan.keys if precision == "auto"}):
        return {}
    if manifest := results.manifest():
        earlier = manifest.auto_precision
    else:
        arms = (each.arm for each in plan.stored)
        earlier = {a.model: a.precision for a in arms if a.precision not in plan.job.precision}
    return {
        name: model.source.precision or earlier.get(name) or choose(model)
        for name, model in plan.models.items()
        if name in names
    }


def usual_precision(model: ModelInfo, on_gpu: bool) -> str:
    """As far as it can be known without the weights."""
    return model.source.precision or (half_precision(model.config) if on_gpu else "fp32")


def measured_precision(model: ModelInfo, executor: Executor) -> str:
    """The usual one, unless a worker finds that it rounds the model's choices into ties."""
    usual, name = usual_precision(model, executor.on_gpu), model.source.name
    if usual == "fp32" or model.source.precision:
        return usual
    with suppress(RunError):  # The work itself will meet the same fault, and say so.
        (tables,) = executor.map([WorkUnit(model.source, usual, _measure_ties, [])])
        (found,) = tables["ties"].to_pylist()
        if found["spoils_choices"] and found["fp32_fits"]:
            message = "%s runs in fp32, since %s would round %.0f%% of its first choices into ties."
            log.warning(message, name, usual, 100 * found["ties"])
            return "fp32"
    return usual


def _measure_ties(
    runtime: Runtime, _inputs: Sequence[None], _state: ShardState
) -> Steps[dict[str, pa.Table]]:
    yield from ()
    checked, model = runtime.checked, runtime.model
    room = free_bytes(model.device) + 2 * model.parameters  # once the halves are let go
    found = {"ties": checked.ties, "spoils_choices": checked.spoils_choices}
    found["fp32_fits"] = 4 * model.parameters <= _MOST_FOR_WEIGHTS * room
    return {"ties": pa.Table.from_pylist([found])}
