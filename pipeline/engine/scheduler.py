"""Advances many searches in rounds, so that their small requests fill large batches.

A round answers every live request, kind by kind. Searches that start together therefore stay in
step, and can share forwards, whoever else is live.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeAlias

from pipeline.core.errors import RunError, ShortageError
from pipeline.engine.requests import NextRound, Parallel, Reply, Steps
from pipeline.models.device import Pending, is_device_fault, shortage_if_out_of_memory

# Starts the device on requests of one kind, without waiting for it.
Service: TypeAlias = Callable[[list[Any]], Pending[list[Reply]]]

# Of the capacity. With less load a round costs the host more than the device, in every lane.
_THIN = 1 / 8


@dataclass(eq=False)
class _Lane:
    """Searches whose requests are merged. While the device works for one lane, the host does for
    another."""

    load: int = 0
    asking: dict[type, list[tuple["Coroutine", Any]]] = field(
        default_factory=lambda: defaultdict(list)
    )


@dataclass(eq=False, slots=True)
class Coroutine:
    """A generator that the scheduler runs, and how it ended."""

    steps: Steps[Any]
    lane: _Lane
    parent: "Coroutine | None" = None
    load: int = 0
    children: Sequence["Coroutine"] = ()
    unfinished: int = 0  # of its children
    done: bool = False
    value: Any = None
    error: Exception | None = None


class Scheduler:
    def __init__(
        self,
        model_services: Mapping[type, Service],
        quick_services: Mapping[type, Service],
        capacity: int,
        lanes: int = 1,
    ) -> None:
        """A round gives each of the `model_services` one turn, in their order. A search may use
        the `quick_services` any number of times between two turns.

        `capacity` is the load, in tokens a round, that the live searches may add up to.
        """
        self._model_services, self._quick_services = model_services, quick_services
        self._lanes = [_Lane() for _ in range(lanes)]
        self._turns = [self._rounds(lane) for lane in self._lanes]
        self._capacity = capacity
        self._waiting: deque[Coroutine] = deque()
        self.load = 0  # of the searches that are live or waiting
        self.passes = 0.0

    @property
    def room(self) -> int:
        """The load that would fill every lane, and leave enough waiting to refill them."""
        return max(self._capacity * 3 // 2 - self.load, 0)

    def start(self, steps: Steps[Any]) -> Coroutine:
        coroutine = Coroutine(steps, self._lanes[0])
        self._resume(coroutine, None)
        return coroutine

    def step(self) -> None:
        """Lets each lane take in the replies that it waits for, and start its next batches."""
        for turn in self._turns:
            next(turn)

    def run(self, steps: Steps[Any]) -> Any:
        coroutine = self.start(steps)
        while not coroutine.done:
            self.step()
        if coroutine.error:
            raise coroutine.error
        return coroutine.value

    def _rounds(self, lane: _Lane) -> Iterator[None]:
        while True:
            while self._waiting and lane.load < self._capacity / len(self._lanes):
                coroutine = self._waiting.popleft()
                coroutine.lane = lane
                lane.load += coroutine.load
                self._resume(coroutine, None)
            if self.load < _THIN * self._capacity:
                self._hand_over(lane, self._lanes[0])
            if not lane.asking:
                yield
            for kind, service in self._model_services.items():
                while quick := next(filter(lane.asking.get, self._quick_services), None):
                    yield from self._serve(self._quick_services[quick], lane.asking.pop(quick))
                yield from self._serve(service, lane.asking.pop(kind, []))
            for coroutine, _ in lane.asking.pop(NextRound, []):
                self._resume(coroutine, None)

    def _hand_over(self, lane: _Lane, heir: _Lane) -> None:
        for kind in [] if lane is heir else list(lane.asking):
            for coroutine, request in lane.asking.pop(kind):
                lane.load, heir.load = lane.load - coroutine.load, heir.load + coroutine.load
                coroutine.lane = heir
                heir.asking[kind].append((coroutine, request))

    def _serve(self, service: Service, asking: list[tuple[Coroutine, Any]]) -> Iterator[None]:
        """Pauses while the device works. Halving finds a request that cannot be answered."""
        if not asking:
            return
        started = perf_counter()
        try:
            with shortage_if_out_of_memory():
                pending = service([request for _, request in asking])
        except Exception as error:  # It is raised in the search that asked.
            if is_device_fault(error):
                raise
            failure = error.with_traceback(None)  # whose frames hold tensors
        else:
            seconds = perf_counter() - started
            yield
            try:
                started, replies = perf_counter(), pending()
            except RunError as error:  # as from a user's goal
                for coroutine, _ in asking:
                    self._resume(coroutine, error)
                return
            seconds += perf_counter() - started
            per_token = seconds / sum(reply.tokens for reply in replies)
            for (coroutine, _), reply in zip(asking, replies, strict=True):
                self.passes += reply.passes
                reply.seconds = reply.tokens * per_token
                self._resume(coroutine, reply)
            return
        if len(asking) == 1 or isinstance(failure, ShortageError):
            for coroutine, _ in asking:
                self._resume(coroutine, failure)
        else:
            yield from self._serve(service, asking[: len(asking) // 2])
            yield from self._serve(service, asking[len(asking) // 2 :])

    def _resume(self, coroutine: Coroutine, reply: Any) -> None:
        steps = coroutine.steps
        try:
            request = steps.throw(reply) if isinstance(reply, Exception) else steps.send(reply)
        except StopIteration as end:
            coroutine.value = end.value
            return self._end(coroutine)
        except Exception as error:  # It goes to the parent, and spares other shards.
            coroutine.error = error
            return self._end(coroutine)
        kind = type(request)
        if kind is Parallel:
            return self._fork(coroutine, request)
        if kind in self._model_services or kind in self._quick_services or kind is NextRound:
            return coroutine.lane.asking[kind].append((coroutine, request))
        mistake = f"it yielded a {kind.__name__}. Write `yield from task.score(...)`"
        return self._resume(coroutine, TypeError(mistake))

    def _fork(self, parent: Coroutine, request: Parallel) -> None:
        loads = request.loads or [0] * len(request.searches)
        children = [
            Coroutine(steps, parent.lane, parent, load)
            for steps, load in zip(request.searches, loads, strict=True)
        ]
        parent.children, parent.unfinished = children, len(children)
        self.load += sum(loads)
        if not children:
            self._resume(parent, [])
        elif request.loads:
            self._waiting += children
        else:
            for child in children:
                self._resume(child, None)

    def _end(self, coroutine: Coroutine) -> None:
        coroutine.done = True
        coroutine.lane.load -= coroutine.load
        self.load -= coroutine.load
        if (parent := coroutine.parent) is None:
            return
        parent.unfinished -= 1
        if not parent.unfinished:
            children, parent.children = parent.children, ()
            error = next((child.error for child in children if child.error), None)
            self._resume(parent, error or [child.value for child in children])
