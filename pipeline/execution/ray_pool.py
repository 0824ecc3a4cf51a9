"""Ray actors that work through a backlog, on a cluster whose nodes come and go."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from time import monotonic, sleep

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from pipeline.core.errors import LoadError, RunError, gist
from pipeline.execution.backlog import Backlog, ModelKey
from pipeline.execution.ray_actor import Actor
from pipeline.execution.ray_cluster import Cluster
from pipeline.execution.unit import ProgressEvent, UnitId, UnitResult
from pipeline.settings.study import ExecutionConfig

log = logging.getLogger(__name__)

_LOOK_EVERY, _FIRST_NOTICE, _NOTICE_EVERY = 1.0, 120.0, 60.0  # seconds
_FIRST_REST, _LONGEST_REST = 2.0, 300.0  # of a worker that could not load a model


class RayPool:
    def __init__(self, cluster: Cluster, job: ExecutionConfig) -> None:
        self._cluster, self._job, self._warn_once = cluster, job, cache(log.warning)
        self._resources = cluster.resources(job)
        self._actors: list[Actor] = []
        self._failed_starts = 0  # since the last that succeeded
        self._load_failures: Counter[ModelKey] = Counter()
        self._capacity, self._looked = 0, -math.inf
        self._passes_of_the_removed = 0.0
        self._notice = _FIRST_NOTICE if cluster.capacity(self._resources) else 0.0

    def run(self, backlog: Backlog, *, is_last: bool = True) -> Iterator[ProgressEvent]:
        """Unless it `is_last`, idle actors stay, with their models, for the work that follows."""
        self._backlog, self._is_last, self._worked = backlog, is_last, monotonic()
        self._assign()
        while self._backlog or self._busy:
            self._resize()
            began, answered = monotonic(), self._answered()
            waited = monotonic() - began
            results = [each for actor in answered for each in self._collect(actor)]
            self._replace_stuck(waited)
            self._mind_waiting()
            self._assign()  # first, so that the workers work while the driver commits
            heartbeats = [actor.heartbeat for actor in self._actors]
            yield ProgressEvent(
                results,
                sum((heartbeat.done for heartbeat in heartbeats), Counter()),
                self._passes_of_the_removed + sum(heartbeat.passes for heartbeat in heartbeats),
                sum(bool(actor.units) and not actor.heartbeat.preparing for actor in self._actors),
                self._preparing,
            )

    def close(self) -> None:
        for actor in list(self._actors):
            self._remove(actor)

    @property
    def _preparing(self) -> str:
        if doing := next(filter(None, (actor.heartbeat.preparing for actor in self._actors)), None):
            return doing
        return "" if self._busy or not self._backlog else "starting a worker"

    @property
    def _busy(self) -> int:
        return sum(bool(actor.units) for actor in self._actors)

    @property
    def _undone(self) -> int:
        return len(self._backlog) + sum(len(actor.units) for actor in self._actors)

    @property
    def _started_first(self) -> list[Actor]:
        return sorted(self._actors, key=lambda actor: not actor.started)

    def _answered(self) -> list[Actor]:
        oldest = {actor.calls[0][0]: actor for actor in self._actors if actor.calls}
        if not oldest:  # All are resting.
            sleep(_LOOK_EVERY)
        return [oldest[call] for call in ray.wait(list(oldest), timeout=_LOOK_EVERY)[0]]

    def _resize(self) -> None:
        """Asks for actors while there is work for them. The autoscaler sees those that wait."""
        if monotonic() - self._looked >= _LOOK_EVERY:
            self._capacity, self._looked = self._cluster.capacity(self._resources), monotonic()
        limit = max(self._capacity, 1)
        if self._resources.gpus and not self._cluster.private:
            limit = max(limit, 2 * self._busy)
        wanted = min(self._job.workers or limit, len(self._backlog) + self._busy)
        if not self._cluster.private:
            # One that cannot load keeps its place, so that its stand-in starts somewhere else.
            failing = sum(bool(actor.load_failures) for actor in self._actors)
            wanted = max(wanted, min(wanted + failing, self._capacity))
        while len(self._actors) < wanted:
            self._actors.append(Actor.start(self._resources, self._job.batch_tokens))
        idle = [actor for actor in self._started_first if not actor.units]
        # An idle actor would keep its node from being let go.
        needed = max(wanted - self._busy, 0) if self._backlog else 0
        for actor in idle[needed:] if self._is_last else ():
            self._remove(actor)

    def _assign(self) -> None:
        """No worker gets more than its share, or the first to start would take a small study."""
        share = math.ceil(self._undone / max(min(len(self._actors), self._capacity), 1))
        free = (self._job.workers or len(self._actors)) - self._busy
        for actor in self._actors:
            count = min(actor.wanted, share - len(actor.units))
            may_begin = free > 0 and monotonic() >= actor.rests_until
            units = self._backlog.take(count, actor.units) if actor.units or may_begin else []
            free -= bool(units) and not actor.units
            actor.send(units)

    def _collect(self, actor: Actor) -> list[tuple[UnitId, UnitResult]]:
        started = actor.started
        try:
            update = actor.receive()
        except RayError as error:
            self._recover(actor, error)
            return []
        for warning in update.warnings:
            self._warn_once("%s", warning)
        if not started:
            self._failed_starts = 0
        unloaded = {key: end for key, end in update.ended.items() if isinstance(end, LoadError)}
        for key, end in update.ended.items():
            if key in unloaded:
                self._backlog.put_back(key)
                continue
            actor.load_failures.pop(self._backlog.model_of(key), None)
            self._backlog.ended(key, end)
        for model, failure in {self._backlog.model_of(k): e for k, e in unloaded.items()}.items():
            self._failed_to_load(actor, model, failure)
        return update.results

    def _replace_stuck(self, waited: float) -> None:
        limit = self._job.hang_after
        for actor in [each for each in self._actors if each.hangs(waited, limit)]:
            self._remove(actor)
            for key in sorted(actor.units, reverse=True):
                self._backlog.lost(key, f"its worker hung for --hang-after, {limit} s")

    def _failed_to_load(self, actor: Actor, model: ModelKey, error: LoadError) -> None:
        """The worker rests, and others try. Only a model that none can load is given up."""
        failures = actor.load_failures[model] = actor.load_failures.get(model, 0) + 1
        self._load_failures[model] += 1
        placed = self._started_first[: max(self._capacity, 1)]
        if self._load_failures[model] > self._job.retries and all(
            model in each.load_failures for each in placed
        ):
            self._backlog.give_up(model, error)
            for each in self._actors:
                each.load_failures.pop(model, None)
                each.rests_until = 0.0
            return
        actor.rests_until = monotonic() + min(_FIRST_REST * 2 ** (failures - 1), _LONGEST_REST)
        if self._load_failures[model] == 1:
            reason = str(error).split(": ", 1)[-1]
            log.warning("A worker failed to load %s, which is tried again: %s", model[0], reason)

    def _recover(self, actor: Actor, error: RayError) -> None:
        self._remove(actor)
        cause = error.cause if isinstance(error, RayTaskError) else None
        reason = gist(cause) if cause else type(error).__name__
        for key in sorted(actor.units, reverse=True):
            if cause is None:
                self._backlog.lost(key, reason, shortage=isinstance(error, OutOfMemoryError))
            else:
                self._backlog.failed(key, cause)
        if actor.started:
            return
        self._failed_starts += 1
        reason = str(cause) if cause else str(error).strip().splitlines()[-1]
        if self._failed_starts > self._job.retries + len(self._actors) and not self._busy:
            raise RunError(f"Workers fail as they start: {reason} Check each node's installation.")
        if self._failed_starts == 1:
            log.warning("A worker failed to start, and is replaced: %s", reason)

    def _remove(self, actor: Actor) -> None:
        self._actors.remove(actor)
        self._passes_of_the_removed += actor.heartbeat.passes
        actor.kill()

    def _mind_waiting(self) -> None:
        if any(actor.started for actor in self._actors):
            self._worked, self._notice = monotonic(), _FIRST_NOTICE
            return
        waited = monotonic() - self._worked
        if waited > self._job.wait:
            raise RunError(
                f"No worker with {self._resources} started in {self._job.wait} s; the cluster has "
                f"{self._cluster}. Add or free a node, ask for less, or raise --wait. "
                f"The same command resumes. {self._cluster.autoscaler_report()}"
            )
        if waited >= self._notice and not self._cluster.private:  # There one is merely starting.
            self._notice = waited + _NOTICE_EVERY
            log.warning(
                "Waiting for a worker with %s; the cluster has %s. Giving up in %.0f s. %s",
                self._resources,
                self._cluster,
                self._job.wait - waited,
                self._cluster.autoscaler_report(),
            )
