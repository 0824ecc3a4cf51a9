"""A worker holds one model and works through shards. It knows nothing of Ray or of storage."""

import gc
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from time import monotonic

import pyarrow as pa
import torch

from pipeline.core.errors import InputError, LoadError, RunError
from pipeline.engine.batcher import Batcher
from pipeline.engine.scheduler import Coroutine
from pipeline.execution.shard import Shard, ShardId, ShardResult
from pipeline.models.device import describe_device, require_gpu, shortage_if_out_of_memory
from pipeline.models.loading import load_model
from pipeline.models.modes import standard_modes
from pipeline.models.source import Source
from pipeline.runtime.runtime import Runtime
from pipeline.store.bookmarks import ShardState

_LIBRARIES = ("llm-reachability", "torch", "transformers", "bitsandbytes", "peft")
_WORTH_COLLECTING = 10**7  # parameters; a collection takes longer than loading a smaller model
_ASK_EVERY = 0.25  # seconds, while there is room for more shards
_TELL_EVERY = 1.0
_SAVE_EVERY = 240.0  # of a part that is still running


@dataclass(frozen=True)
class Pulse:
    done: int = 0  # inputs whose work has ended, and is not yet saved
    passes: float = 0.0  # since the worker started
    batches: int = 0  # It grows for as long as the worker is not stuck.
    loading: bool = False


@dataclass
class Update:
    """What a worker has to say after a spell of work."""

    ended: dict[ShardId, ShardResult | Exception] = field(default_factory=dict)
    wanted: int = 0  # how many more shards would keep it full
    snapshots: dict[ShardId, ShardResult] = field(default_factory=dict)
    pulse: Pulse = Pulse()

    @property
    def results(self) -> list[tuple[ShardId, ShardResult]]:
        every = (self.snapshots | self.ended).items()
        return [(key, end) for key, end in every if isinstance(end, ShardResult)]


@dataclass
class _Running:
    coroutine: Coroutine
    state: ShardState
    saved_at: float


class Worker:
    def __init__(
        self, use_gpu: bool, batch_tokens: int | None = None, *, overlap: bool | None = None
    ) -> None:
        if use_gpu:
            require_gpu()
        self._use_gpu, self._batch_tokens, self._overlap = use_gpu, batch_tokens, overlap
        self._held: dict[tuple[Source, str], Runtime] = {}
        self._provenance: dict[str, str] = {}
        self._queued: deque[Shard] = deque()
        self._running: dict[ShardId, _Running] = {}
        self._shard_load = 1  # of the last one
        self._passes, self._loading = 0.0, False

    @standard_modes()
    def work(self, shards: Sequence[Shard] = ()) -> Update:
        """Takes these shards too, and works until one ends or it is time to tell or ask."""
        self._queued += shards
        began, spell = monotonic(), 0.0
        while True:
            ended = self._start_queued() | self._take_finished()
            wanted = self._wanted()
            asks = wanted and (shards or spell > _ASK_EVERY)  # It fills up before it runs a batch.
            if ended or not self._running or asks or spell > _TELL_EVERY:
                return Update(ended, wanted, self._snapshots(), self.pulse())
            scheduler = self._runtime.scheduler
            before = scheduler.passes
            scheduler.step()
            self._passes += scheduler.passes - before
            spell = monotonic() - began

    def pulse(self) -> Pulse:
        """Another thread may ask for it at any time."""
        done = sum(each.state.done - each.state.saved for each in list(self._running.values()))
        return Pulse(done, self._passes, Batcher.batches_run, self._loading)

    @standard_modes()
    def hold(self, source: Source, precision: str) -> Runtime:
        """The model, loaded in place of any other."""
        if (source, precision) not in self._held:
            self.release()
            model = load_model(source, precision, self._use_gpu)
            with shortage_if_out_of_memory():
                runtime = Runtime(model, self._batch_tokens, overlap=self._overlap)
            self._held[source, precision] = runtime
            self._provenance = describe_device(model.device) | library_versions(_LIBRARIES)
            if model.quantised_share:
                self._provenance["quantised"] = f"{model.quantised_share:.0%} of weights"
        return self._held[source, precision]

    def release(self) -> None:
        large = any(each.model.parameters > _WORTH_COLLECTING for each in self._held.values())
        self._held.clear()
        if large:
            gc.collect()
            torch.cuda.empty_cache()

    @property
    def _runtime(self) -> Runtime:
        return next(iter(self._held.values()))

    def _start_queued(self) -> dict[ShardId, ShardResult | Exception]:
        """Gives the shards whose model cannot be had."""
        while self._queued and self._can_start(shard := self._queued[0]):
            try:
                self._loading = True
                runtime = self.hold(shard.source, shard.precision)
            except (InputError, RunError) as error:
                model = shard.source, shard.precision
                alike = [each for each in self._queued if (each.source, each.precision) == model]
                self._queued = deque(each for each in self._queued if each not in alike)
                return dict.fromkeys((each.id for each in alike), LoadError(str(error)))
            finally:
                self._loading = False
            scheduler, before = runtime.scheduler, runtime.scheduler.load
            coroutine = scheduler.start(shard.work(runtime, shard.inputs, shard.state))
            self._running[shard.id] = _Running(coroutine, shard.state, monotonic())
            self._shard_load = max(scheduler.load - before, 1)
            self._queued.popleft()
        return {}

    def _can_start(self, shard: Shard) -> bool:
        joins = (shard.source, shard.precision) in self._held and self._runtime.overlap
        return joins or not self._running

    def _take_finished(self) -> dict[ShardId, ShardResult | Exception]:
        done = {key: each for key, each in self._running.items() if each.coroutine.done}
        self._running = {key: each for key, each in self._running.items() if key not in done}
        return {
            key: each.coroutine.error or self._result(each.coroutine.value, each.state)
            for key, each in done.items()
        }

    def _snapshots(self) -> dict[ShardId, ShardResult]:
        snapshots = {}
        for key, each in self._running.items():
            if each.state.snapshot and monotonic() - each.saved_at >= _SAVE_EVERY:
                snapshots[key] = self._result(each.state.snapshot(), each.state)
                each.saved_at = monotonic()
        return snapshots

    def _result(self, tables: dict[str, pa.Table], state: ShardState) -> ShardResult:
        return ShardResult(tables, self._provenance, dict(state.bookmarks))

    def _wanted(self) -> int:
        if self._queued:
            return 0
        if not self._running:
            return 1
        room = self._runtime.scheduler.room if self._runtime.overlap else 0
        return math.ceil(room / self._shard_load)


@cache
def library_versions(names: tuple[str, ...]) -> dict[str, str]:
    """Of those that are installed."""
    return {name: found.version for name in names for found in metadata.distributions(name=name)}
