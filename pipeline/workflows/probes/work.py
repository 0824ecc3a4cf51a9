"""The work of a probe's shard: from its texts to its table's rows."""

from collections.abc import Generator, Sequence
from copy import deepcopy
from dataclasses import replace
from time import perf_counter

import numpy as np
import pyarrow as pa

from pipeline.analysis.rows import Row
from pipeline.core.errors import PairError
from pipeline.engine.batcher import Batcher
from pipeline.engine.requests import Parallel, Steps
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account
from pipeline.search.driver import own_generator
from pipeline.store.shard_state import ShardState
from pipeline.workflows.probes.base import Probe, ProbeTask

_STEP_WIDTH = 16  # about how many sequences a probe asks for in a round


def probe_shard(
    probe: Probe,
    label: str,
    seed: int,
    runtime: Runtime,
    texts: Sequence[tuple[str, str]],
    shard: ShardState | None = None,
) -> Steps[dict[str, pa.Table]]:
    """Each of the `texts` comes after its id."""
    model, kind, shard = runtime.model, probe.text_column, shard or ShardState()
    encode = model.vocabulary.encode
    tasks = [
        ProbeTask(runtime, encode(text), own_generator(seed, name), Account())
        for name, text in texts
    ]
    batcher = Batcher(model, 1)
    loads = [_STEP_WIDTH * (len(task.ids) + 1) for task in tasks]
    results = yield Parallel([_rows(probe, task, batcher, shard) for task in tasks], loads)

    arm = {"model": model.name, "parameters": model.parameters, "precision": model.precision}
    schema = pa.schema(
        {"model": pa.string(), "parameters": pa.int64(), "precision": pa.string()}
        | dict.fromkeys(("method", f"{kind}_id", kind), pa.string())
        | probe.columns
        | {"seconds": pa.float64(), "error": pa.string()}
    )
    rows = [
        arm
        | {"method": label, f"{kind}_id": name, kind: text}
        | {"seconds": task.account.seconds[0] / len(own)}
        | row
        for (name, text), task, own in zip(texts, tasks, results, strict=True)
        for row in own
    ]
    return {probe.table: pa.Table.from_pylist(rows, schema)}


def _rows(probe: Probe, task: ProbeTask, batcher: Batcher, shard: ShardState) -> Steps[list[Row]]:
    def attempt(_: slice) -> list[Row] | Steps[list[Row]]:
        """If memory is short for a while, the next try begins with the same random numbers."""
        return probe.run(replace(task, rng=deepcopy(task.rng)))

    try:
        if shard.failure:
            raise PairError(shard.failure)
        if probe.needs_text and not task.ids:
            raise PairError(f"The {probe.text_column} has no tokens under this tokenizer.")
        started = perf_counter()
        (result,) = batcher.map(attempt, np.array([len(task.ids) + 1]))
        task.account.book(0, 0, perf_counter() - started)
        return (yield from result) if isinstance(result, Generator) else result
    except PairError as error:
        return [{"error": str(error)}]
    finally:
        shard.done += 1
