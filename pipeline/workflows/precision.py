"""What the precision `auto` means for a model."""

import logging
from collections.abc import Mapping, Sequence

import pyarrow as pa

from pipeline.core.errors import RunError
from pipeline.engine.requests import Steps
from pipeline.execution.executor import Executor
from pipeline.execution.unit import WorkUnit
from pipeline.models.device import free_bytes, lacks_bf16
from pipeline.models.precision import half_precision
from pipeline.models.source import ModelInfo
from pipeline.runtime.runtime import Runtime
from pipeline.store.results import Results
from pipeline.store.shard_state import ShardState
from pipeline.store.writer import begun_arms
from pipeline.workflows.plan import Plan

log = logging.getLogger(__name__)

_MOST_FOR_WEIGHTS = 0.75  # of a GPU's memory. Batches need the rest.


def settled_precisions(plan: Plan, results: Results) -> dict[str, str]:
    """What `auto` means for each model that has begun, even if study.json is lost."""
    open_to_choice = {name for name, model in plan.in_auto.items() if not model.source.precision}
    arms = [arm for arm in begun_arms(results) if arm.model in open_to_choice]
    if manifest := results.manifest():
        arms = [arm for arm in arms if manifest.auto_precision.get(arm.model) == arm.precision]
    else:
        arms = [
            a for a in arms if a.table == plan.kind.name and a.precision not in plan.job.precision
        ]
    return {arm.model: arm.precision for arm in arms}


def usual_precision(model: ModelInfo, on_gpu: bool) -> str:
    """As far as it can be known without the weights."""
    return model.source.precision or (half_precision(model.config) if on_gpu else "fp32")


def measured_precisions(models: Sequence[ModelInfo], executor: Executor) -> list[str | None]:
    """The usual ones, unless a worker finds that those do not suit the model or the GPU.

    A model that no worker can load has None, and the cause is logged.
    """
    usual = [usual_precision(model, executor.on_gpu) for model in models]
    doubtful = [n for n, m in enumerate(models) if usual[n] != "fp32" and not m.source.precision]
    units = [WorkUnit(models[n].source, usual[n], _measure_ties, []) for n in doubtful]
    measured: dict[int, str | None] = dict.fromkeys(doubtful)
    for unit, tables in executor.as_completed(units, is_last=False) if units else ():
        (found,) = tables["ties"].to_pylist()
        measured[doubtful[unit]] = _suited(units[unit].source.name, units[unit].precision, found)
    return [measured.get(number, precision) for number, precision in enumerate(usual)]


def measured_precision(model: ModelInfo, executor: Executor) -> str:
    if not (precision := measured_precisions([model], executor)[0]):
        raise RunError(f"The work on {model.source.name} could not be done.")
    return precision


def _suited(name: str, half: str, found: Mapping[str, float]) -> str:
    if half == "bf16" and found["lacks_bf16"]:
        precision = "fp32" if found["fp32_fits"] else "fp16"
        log.warning("%s runs in %s, since the GPU would only emulate bf16.", name, precision)
        return precision
    if found["spoils_choices"] and found["fp32_fits"]:
        message = "%s runs in fp32, since %s would round %.0f%% of its first choices into ties."
        log.warning(message, name, half, 100 * found["ties"])
        return "fp32"
    return half


def _measure_ties(
    runtime: Runtime, _inputs: Sequence[None], _state: ShardState
) -> Steps[dict[str, pa.Table]]:
    yield from ()
    checked, model = runtime.checked, runtime.model
    room = free_bytes(model.device) + 2 * model.parameters  # once the halves are let go
    found = {"ties": checked.ties, "spoils_choices": checked.spoils_choices}
    found["fp32_fits"] = 4 * model.parameters <= _MOST_FOR_WEIGHTS * room
    found["lacks_bf16"] = lacks_bf16(model.device)
    return {"ties": pa.Table.from_pylist([found])}
