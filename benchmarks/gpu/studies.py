"""Whole shards on a worker, as a study runs them: searches, verification and rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from threading import Event, Thread
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from pipeline.core.records import Pair
from pipeline.engine.packed import PackedForward, Tree
from pipeline.engine.sequences import Batch
from pipeline.execution.unit import UnitId, UnitResult, WorkUnit
from pipeline.execution.worker import Worker
from pipeline.methods.registry import searches_of
from pipeline.models.model import Model
from pipeline.models.source import Source
from pipeline.search.shard import search_shard
from pipeline.settings.study import Study
from pipeline.store.checksum import with_checksum
from pipeline.store.shard_state import ShardState

_STATE_LENGTHS = (8, 10, 16, 22, 32)  # as in the published study
_SHARD = 32
_SAMPLE_EVERY = 0.1  # seconds


@dataclass
class Run:
    pairs: int = 0
    passes: float = 0.0
    seconds: float = 0.0
    operations: float = 0.0  # in the products that the engine's answers need
    table_seconds: float = 0.0  # to build the attention table, which the other figures leave out
    busy: float = math.nan  # the share of the time


@torch.no_grad()
def planted_pairs(model: Model, count: int) -> list[Pair]:
    """Each target is what a hidden prompt of 0 to 4 tokens brings about, so that searches end at
    varied times.
    """
    rng = np.random.default_rng(0)
    pairs: list[Pair] = []
    for start in range(0, count, _SHARD):
        length = _STATE_LENGTHS[start // _SHARD % len(_STATE_LENGTHS)]
        ids = rng.choice(model.vocabulary.allowed, (min(_SHARD, count - start), 4 + length))
        shown = np.arange(4 + length) >= np.arange(len(ids))[:, None] % 5
        inputs = {"input_ids": ids, "attention_mask": shown}
        inputs["position_ids"] = (shown.cumsum(1) - 1).clip(min=0)
        tensors = {name: torch.tensor(each, device=model.device) for name, each in inputs.items()}
        targets = model.network(**tensors, logits_to_keep=1).logits[:, -1].argmax(1).tolist()
        for state, target in zip(ids[:, 4:].tolist(), targets, strict=True):
            pairs.append(Pair(str(len(pairs)), None, None, state, [target]))
    return pairs


def run_shards(
    worker: Worker, source: Source, precision: str, count: int, budget: int, seconds: float
) -> Run:
    """The figures are of a whole run, with its start and its tail."""
    runtime, run, started = worker.hold(source, precision), Run(), perf_counter()
    model = runtime.model
    while runtime.build_table() is not None:
        pass
    run.table_seconds, pairs = perf_counter() - started, planted_pairs(model, count)
    (search,) = searches_of(Study(pairs="-", models="-", budget=budget))
    work = partial(search_shard, search.at(None, "attention"))
    shards = [
        WorkUnit(source, precision, work, pairs[start : start + _SHARD], id=UnitId(0, start))
        for start in range(0, count, _SHARD)
    ]
    started = perf_counter()
    with _counting_arithmetic(model, run), _watching_the_gpu(model, run):
        for result in _results(worker, shards, started + seconds):
            table = result.tables["outcomes"]
            with_checksum(table)
            run.pairs += len(table["pair_id"].unique())
            run.passes += sum(table["passes"].to_pylist())
    run.seconds = perf_counter() - started
    return run


def _results(worker: Worker, shards: list[WorkUnit], deadline: float) -> Iterator[UnitResult]:
    left, held, wanted = [replace(each, state=ShardState()) for each in shards], 0, 1
    while left or held:
        given, left = left[:wanted], left[wanted:] if perf_counter() < deadline else []
        update = worker.work(given)
        held, wanted = held + len(given) - len(update.ended), update.wanted
        for end in update.ended.values():
            if isinstance(end, Exception):
                raise end
            yield end


@contextmanager
def _watching_the_gpu(model: Model, run: Run) -> Iterator[None]:
    """The driver counts the time in which any kernel runs. A profiler would slow the host."""
    if model.device.type != "cuda" or not find_spec("pynvml"):
        yield
        return
    ended, samples = Event(), []

    def watch() -> None:
        while not ended.wait(_SAMPLE_EVERY):
            samples.append((perf_counter(), torch.cuda.utilization(model.device)))

    (watcher := Thread(target=watch)).start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    if len(samples) > 1:
        times, percents = np.array(samples).T
        run.busy = float(np.average(percents[1:], weights=np.diff(times))) / 100


@contextmanager
def _counting_arithmetic(model: Model, run: Run) -> Iterator[None]:
    """Work that the engine skips earns no credit, and nor does verification."""
    config, forward = model.network.config, PackedForward._run
    block = 12 * config.n_embd**2
    # Of the last block, every position needs only its keys and values.
    each_node = block * (config.n_layer - 1 + 2 / 12)
    each_read = block * 10 / 12 + config.n_embd * config.vocab_size

    def counted(self: PackedForward, batch: Batch, tree: Tree, *rest: Any, **watch: Any) -> Any:
        nodes = len(tree.places)
        directions = 1 + torch.is_grad_enabled()  # No weight has a gradient.
        run.operations += 2 * directions * (nodes * each_node + batch.read.sum() * each_read)
        return forward(self, batch, tree, *rest, **watch)

    with patch.object(PackedForward, "_run", counted):
        yield
