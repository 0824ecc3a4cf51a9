"""A worker as a Ray actor, and the driver's record of one."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import Any

import ray
import torch
from ray import cloudpickle

from pipeline.core.errors import RunError, gist
from pipeline.core.threads import thread_settings
from pipeline.execution.backlog import ModelKey
from pipeline.execution.ray_cluster import WorkerResources
from pipeline.execution.unit import UnitId, WorkUnit
from pipeline.execution.worker import Heartbeat, Update, Worker

_HEARTBEAT_EVERY = 2.0  # seconds
_LOADING_MAY_TAKE = 6  # times as long as anything else


class _RayWorker:
    """It works in a second thread, so that it can answer however long a batch or a load takes."""

    def start(self, resources: WorkerResources, batch_tokens: int | None) -> Update:
        """Not `__init__`, whose errors reach the driver only as text."""
        self._logged: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.captureWarnings(True)
        handler = QueueHandler(self._logged)
        handler.setLevel(logging.WARNING)
        for name in (None, "transformers"):  # The second keeps its records from the root.
            logging.getLogger(name).addHandler(handler)
        # Ray would do this itself, unless the node's environment sets OMP_NUM_THREADS.
        self._thread = ThreadPoolExecutor(1, "work", torch.set_num_threads, (resources.cpus,))
        self._worker = self._thread.submit(Worker, resources.gpus > 0, batch_tokens).result()
        self._arrived: dict[UnitId, bytes] = {}
        self._future: Future[Update] | None = None
        return self.work({})

    def work(self, pickled: dict[UnitId, bytes]) -> Update:
        self._arrived |= pickled
        if self._future is None:
            self._future, self._arrived = self._thread.submit(self._work, self._arrived), {}
        if wait([self._future], _HEARTBEAT_EVERY).done:
            future, self._future = self._future, None
            update = future.result()
            update.wanted -= len(self._arrived)
        else:
            update = Update(heartbeat=self._worker.heartbeat())
        while not self._logged.empty():
            update.warnings.append(self._logged.get().getMessage().strip())
        return update

    def _work(self, pickled: dict[UnitId, bytes]) -> Update:
        """Unpickles the units itself, since one may name a module that this node lacks."""
        units, refused = [], {}
        for key, data in pickled.items():
            try:
                units.append(cloudpickle.loads(data))
            except (ImportError, AttributeError) as error:
                refused[key] = RunError(
                    f"A worker cannot import the method: {gist(error)}. Install its module on "
                    "every node, or put it in the job's --working-dir."
                )
        update = self._worker.work(units)
        update.ended.update(refused)
        return update


_RemoteWorker: Any = ray.remote(_RayWorker)


@dataclass(eq=False)
class Actor:
    handle: Any
    calls: deque[tuple[Any, int]]  # unanswered, oldest first: a reference, and the units it took
    started: bool = False
    units: set[UnitId] = field(default_factory=set)  # that it holds
    wanted: int = 0
    load_failures: dict[ModelKey, int] = field(default_factory=dict)  # in a row
    rests_until: float = 0.0
    heartbeat: Heartbeat = field(default_factory=Heartbeat)  # its last
    stuck_for: float = 0.0  # seconds that the driver has waited for it to move

    @classmethod
    def start(cls, resources: WorkerResources, batch_tokens: int | None) -> "Actor":
        asked = {"num_cpus": resources.cpus, "num_gpus": resources.gpus}
        handle = _RemoteWorker.options(
            **asked, runtime_env={"env_vars": thread_settings()}
        ).remote()
        return cls(handle, deque([(handle.start.remote(resources, batch_tokens), 0)]))

    def send(self, units: list[WorkUnit]) -> None:
        """Keeps a second call queued, so that the worker goes on while the driver commits."""
        self.units.update(unit.id for unit in units)
        self.wanted -= len(units)
        while units or (self.units and len(self.calls) < 2):
            pickled = {unit.id: cloudpickle.dumps(unit) for unit in units}
            self.calls.append((self.handle.work.remote(pickled), len(units)))
            units = []

    def receive(self) -> Update:
        """The answer to the oldest call."""
        update: Update = ray.get(self.calls.popleft()[0])
        self.started = True
        if update.ended or update.heartbeat != self.heartbeat:
            self.heartbeat, self.stuck_for = update.heartbeat, 0.0
        self.units -= update.ended.keys()
        self.wanted = update.wanted - sum(count for _, count in self.calls)
        return update

    def hangs(self, waited: float, limit: float) -> bool:
        """Whether it has now had work, and done none of it, for too long."""
        self.stuck_for = self.stuck_for + waited if self.units else 0.0
        return self.stuck_for > limit * (_LOADING_MAY_TAKE if self.heartbeat.preparing else 1)

    def kill(self) -> None:
        ray.kill(self.handle)
