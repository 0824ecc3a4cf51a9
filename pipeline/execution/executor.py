"""Who does the work: this process, or Ray actors. Ray starts only when it is first needed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.core.errors import InputError, LoadError, RunError
from pipeline.execution.backlog import Backlog, ModelKey
from pipeline.execution.unit import ProgressEvent, UnitId, WorkUnit
from pipeline.execution.worker import Worker
from pipeline.models.loading import has_gpu
from pipeline.settings.study import ExecutionConfig

if TYPE_CHECKING:
    from pipeline.execution.ray_cluster import Cluster
    from pipeline.execution.ray_pool import RayPool


class Executor(ExitStack):
    """Leaving it ends whatever it has started."""

    def __init__(self, settings: ExecutionConfig) -> None:
        super().__init__()
        self._settings = settings

    @cached_property
    def on_gpu(self) -> bool:
        if self._settings.workers != 0:
            return self._cluster.resources(self._settings).gpus > 0
        if self._settings.gpus_per_worker and not has_gpu():
            raise InputError("torch finds no GPU on this machine. Leave out --gpus-per-worker.")
        return self._settings.gpus_per_worker != 0 and has_gpu()

    @cached_property
    def worker(self) -> Worker:
        """The one in this process."""
        return Worker(self.on_gpu, self._settings.batch_tokens)

    def run(self, backlog: Backlog, *, is_last: bool = True) -> Iterator[ProgressEvent]:
        if self._settings.workers == 0:
            return self._work_through(backlog)
        return self._pool.run(backlog, is_last=is_last)

    def as_completed(
        self, units: Sequence[WorkUnit], *, is_last: bool = True
    ) -> Iterator[tuple[int, dict[str, pa.Table]]]:
        """For work that is not stored: the number and the tables of each unit that can be done."""
        keys = [UnitId(0, number) for number in range(len(units))]
        backlog = Backlog(_Listed(units), keys, self._settings.retries)
        for event in self.run(backlog, is_last=is_last):
            yield from ((key.shard, result.tables) for key, result in event.results)

    def map(self, units: Sequence[WorkUnit]) -> Iterator[dict[str, pa.Table]]:
        """Likewise in order, and for all of the units."""
        arrived: dict[int, dict[str, pa.Table]] = {}
        number = 0
        for place, tables in self.as_completed(units):
            arrived[place] = tables
            while number in arrived:
                yield arrived.pop(number)
                number += 1
        if number < len(units):
            raise RunError(f"The work on {units[number].source.name} could not be done.")

    @cached_property
    def _pool(self) -> "RayPool":
        from pipeline.execution.ray_pool import RayPool

        return self.enter_context(closing(RayPool(self._cluster, self._settings)))

    @cached_property
    def _cluster(self) -> "Cluster":
        from pipeline.execution.ray_cluster import connect

        return self.enter_context(connect())

    def _work_through(self, backlog: Backlog) -> Iterator[ProgressEvent]:
        held: set[UnitId] = set()
        wanted = 1
        while backlog or held:
            units = backlog.take(wanted, held)
            if units and not self.worker.holds(units[0]):
                yield ProgressEvent(preparing=f"loading {units[0].source.name}")
            update = self.worker.work(units)
            held, wanted = held.union(u.id for u in units) - update.ended.keys(), update.wanted
            for key, end in update.ended.items():
                if isinstance(end, LoadError):
                    backlog.give_up(backlog.model_of(key), end)
                else:
                    backlog.ended(key, end)
            beat = update.heartbeat
            at_work = int(not beat.preparing)
            yield ProgressEvent(update.results, beat.done, beat.passes, at_work, beat.preparing)


@dataclass(frozen=True)
class _Listed:
    """Units that are never cut."""

    units: Sequence[WorkUnit]

    def model_of(self, key: UnitId) -> ModelKey:
        return self.units[key.shard].source.name, self.units[key.shard].precision

    def name_of(self, key: UnitId) -> str:
        return f"Part {key.shard} of the work on {self.model_of(key)[0]}"

    def units_of(self, key: UnitId) -> list[UnitId]:
        return [key._replace(rows=(0,))]

    def build(self, key: UnitId, failure: str | None = None) -> WorkUnit:
        unit = self.units[key.shard]
        return replace(unit, id=key, state=replace(unit.state, failure=failure))
