"""A worker holds one model and works through units. It knows nothing of Ray or of storage."""

import gc
import logging
import math
from collections import Counter, deque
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
from pipeline.execution.unit import UnitId, UnitResult, WorkUnit
from pipeline.models.device import (
    describe_device,
    lacks_bf16,
    require_gpu,
    shortage_if_out_of_memory,
)
from pipeline.models.loading import load_model
from pipeline.models.modes import standard_modes
from pipeline.models.source import Source
from pipeline.runtime.runtime import Runtime
from pipeline.store.footer import FORWARD, TIES
from pipeline.store.shard_state import ShardState

log = logging.getLogger(__name__)

_LIBRARIES = ("llm-reachability", "torch", "transformers", "bitsandbytes", "peft")
_WORTH_COLLECTING = 10**7  # parameters; a collection takes longer than loading a smaller model
_ASK_EVERY = 0.25  # seconds, while there is room for more units
_TELL_EVERY = 1.0
_SAVE_EVERY = 240.0  # of a unit that is still running


@dataclass(frozen=True)
class Heartbeat:
    # By arm, the inputs whose work has ended, and is not yet saved.
    done: Counter[int] = field(default_factory=Counter)
    passes: float = 0.0  # since the worker started
    batches: int = 0  # It grows for as long as the worker is not stuck.
    preparing: str = ""  # such as "loading gpt2"


@dataclass
class Update:
    """What a worker has to say after working for a while."""

    ended: dict[UnitId, UnitResult | Exception] = field(default_factory=dict)
    wanted: int = 0  # how many more units would keep it full
    snapshots: dict[UnitId, UnitResult] = field(default_factory=dict)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    warnings: list[str] = field(default_factory=list)  # that another process has logged

    @property
    def results(self) -> list[tuple[UnitId, UnitResult]]:
        every = (self.snapshots | self.ended).items()
        return [(key, end) for key, end in every if isinstance(end, UnitResult)]


@dataclass
class _Running:
    coroutine: Coroutine
    state: ShardState
    saved_at: float
    load: int  # that it has told the scheduler of


class Worker:
    def __init__(
        self, use_gpu: bool, batch_tokens: int | None = None, *, overlap: bool | None = None
    ) -> None:
        if use_gpu:
            require_gpu()
        self._use_gpu, self._batch_tokens, self._overlap = use_gpu, batch_tokens, overlap
        self._held: dict[tuple[Source, str], Runtime] = {}
        self._provenance: dict[str, str] = {}
        self._queued: deque[WorkUnit] = deque()
        self._running: dict[UnitId, _Running] = {}
        self._warn_once = cache(log.warning)
        self._passes, self._preparing = 0.0, ""

    @standard_modes()
    def work(self, units: Sequence[WorkUnit] = ()) -> Update:
        """Takes these units too, and works until one ends or it is time to tell or ask."""
        self._queued += units
        began, worked = monotonic(), 0.0
        while True:
            ended = self._start_queued() | self._take_finished()
            wanted = self._wanted()
            asks = wanted and (units or worked > _ASK_EVERY)  # It fills up before it runs a batch.
            if ended or not self._running or asks or worked > _TELL_EVERY:
                return Update(ended, wanted, self._snapshots(), self.heartbeat())
            scheduler = self._runtime.scheduler
            before = scheduler.passes
            scheduler.step()
            self._passes += scheduler.passes - before
            worked = monotonic() - began

    def heartbeat(self) -> Heartbeat:
        """Another thread may ask for it at any time."""
        done: Counter[int] = Counter()
        for key, each in list(self._running.items()):
            done[key.arm] += each.state.done - each.state.saved
        return Heartbeat(done, self._passes, Batcher.batches_run, self._preparing)

    @standard_modes()
    def hold(self, source: Source, precision: str) -> Runtime:
        """The model, loaded in place of any other."""
        if (source, precision) not in self._held:
            self.release()
            model = load_model(source, precision, self._use_gpu)
            self._provenance = describe_device(model.device) | library_versions(_LIBRARIES)
            identity = source.identity and (source.identity, precision, *self._provenance.items())
            with shortage_if_out_of_memory():
                runtime = Runtime(
                    model, self._batch_tokens, overlap=self._overlap, identity=identity
                )
            self._held[source, precision] = runtime
            self._provenance[FORWARD] = runtime.checked.forward_name
            if runtime.checked.warning:
                self._warn_once("%s", runtime.checked.warning)
            if precision == "bf16" and lacks_bf16(model.device):
                self._provenance["bf16"] = "emulated"
            if runtime.checked.spoils_choices:
                self._provenance[TIES] = f"{runtime.checked.ties:.0%}"
            if model.quantised_share:
                self._provenance["quantised"] = f"{model.quantised_share:.0%} of weights"
        return self._held[source, precision]

    def holds(self, unit: WorkUnit) -> bool:
        """Whether its model is loaded."""
        return (unit.source, unit.precision) in self._held

    def release(self) -> None:
        large = any(each.model.parameters > _WORTH_COLLECTING for each in self._held.values())
        self._held.clear()
        if large:
            gc.collect()
            torch.cuda.empty_cache()

    @property
    def _runtime(self) -> Runtime:
        return next(iter(self._held.values()))

    def _start_queued(self) -> dict[UnitId, UnitResult | Exception]:
        """Gives the units whose model cannot be had."""
        while self._queued and self._can_start(unit := self._queued[0]):
            try:
                if not self._prepare(unit):
                    break
            except (InputError, RunError) as error:
                self._preparing = ""
                model = unit.source, unit.precision
                alike = [each for each in self._queued if (each.source, each.precision) == model]
                self._queued = deque(each for each in self._queued if each not in alike)
                return dict.fromkeys((each.id for each in alike), LoadError(str(error)))
            self._preparing, runtime = "", self._runtime
            scheduler, before = runtime.scheduler, runtime.scheduler.load
            coroutine = scheduler.start(unit.work(runtime, unit.inputs, unit.state))
            load = scheduler.load - before
            self._running[unit.id] = _Running(coroutine, unit.state, monotonic(), load)
            self._queued.popleft()
        return {}

    def _prepare(self, unit: WorkUnit) -> bool:
        """Says whether all that the unit needs is there. A table takes many calls."""
        if not self.holds(unit):
            self._preparing = f"loading {unit.source.name}"
        runtime, began = self.hold(unit.source, unit.precision), monotonic()
        while unit.state.ranking == "attention" and (share := runtime.build_table()) is not None:
            self._preparing = f"building the attention table of {unit.source.name} ({share:.0%})"
            if not share or monotonic() - began > _TELL_EVERY:
                return False
        return True

    def _can_start(self, unit: WorkUnit) -> bool:
        return (self.holds(unit) and self._runtime.overlap) or not self._running

    def _take_finished(self) -> dict[UnitId, UnitResult | Exception]:
        done = {key: each for key, each in self._running.items() if each.coroutine.done}
        self._running = {key: each for key, each in self._running.items() if key not in done}
        return {
            key: each.coroutine.error or self._result(each.coroutine.value, each.state)
            for key, each in done.items()
        }

    def _snapshots(self) -> dict[UnitId, UnitResult]:
        snapshots = {}
        for key, each in self._running.items():
            if each.state.snapshot and monotonic() - each.saved_at >= _SAVE_EVERY:
                snapshots[key] = self._result(each.state.snapshot(), each.state)
                each.saved_at = monotonic()
        return snapshots

    def _result(self, tables: dict[str, pa.Table], state: ShardState) -> UnitResult:
        provenance = self._provenance
        if state.ranking:
            by_table = state.ranking == "attention" and self._runtime.table
            provenance = provenance | {"ranking": "attention" if by_table else "embeddings"}
        return UnitResult(tables, provenance, dict(state.bookmarks))

    def _wanted(self) -> int:
        if self._queued:
            return 0
        if not self._running:
            return 1
        last = next(reversed(self._running.values())).load  # Work that tells none runs alone.
        return (
            math.ceil(self._runtime.scheduler.room / last) if self._runtime.overlap and last else 0
        )


@cache
def library_versions(names: tuple[str, ...]) -> dict[str, str]:
    """Of those that are installed."""
    return {name: found.version for name in names for found in metadata.distributions(name=name)}
