"""The work that is still to be done, and what becomes of a unit that fails.

A unit that keeps losing its worker, or that raises an error, is isolated: its inputs run one at a
time, and one that fails alone gets error rows.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from typing import Protocol, TypeAlias

from pipeline.core.errors import InputError, RunError, ShortageError, gist
from pipeline.execution.unit import UnitId, UnitResult, WorkUnit
from pipeline.models.device import is_device_fault

log = logging.getLogger(__name__)

ModelKey: TypeAlias = tuple[str, str]  # a name and a precision

# If so many of a shard's inputs fail alone and nothing has yet worked, they are not the cause.
_MOST_FAILING_ALONE = 8


class UnitSource(Protocol):
    """It is asked only once a worker is free, to save memory."""

    def model_of(self, key: UnitId) -> ModelKey: ...

    def name_of(self, key: UnitId) -> str: ...

    def units_of(self, key: UnitId) -> list[UnitId]: ...

    def build(self, key: UnitId, failure: str | None = None) -> WorkUnit: ...


class Backlog:
    """Units come out model by model, so a worker changes its model only when one is done."""

    def __init__(self, source: UnitSource, shards: Iterable[UnitId], retries: int) -> None:
        self._source, self._retries = source, retries
        self._waiting = deque(shards)
        self._tries_left: dict[UnitId, int] = {}
        self._losses: Counter[UnitId] = Counter()
        self._alone: set[UnitId] = set()  # that must not share a worker
        self._failures: dict[UnitId, str] = {}  # inputs that failed alone, and why
        self._failed_alone: list[UnitId] = []  # those of them whose arm has yet to work at all
        self._working: set[int] = set()  # arms
        self._given_up: set[ModelKey] = set()
        self._said: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._failed_alone)

    def model_of(self, key: UnitId) -> ModelKey:
        return self._source.model_of(key)

    def take(self, count: int, held: Collection[UnitId] = ()) -> list[WorkUnit]:
        """Up to so many units of the next model, for a worker that has those that are `held`."""
        if not self._waiting:
            self._queue_error_rows(lambda _: True)
        keys: list[UnitId] = []
        while self._waiting and len(keys) < count and self._alone.isdisjoint([*held, *keys]):
            key = self._waiting[0]
            if keys and self._source.model_of(key) != self._source.model_of(keys[0]):
                break
            if key in self._alone and (keys or held):
                break
            self._waiting.popleft()
            if key.rows:
                keys.append(key)
            else:
                self._waiting.extendleft(reversed(self._source.units_of(key)))
        return [self._source.build(key, self._failures.get(key)) for key in keys]

    def put_back(self, key: UnitId) -> None:
        if self._source.model_of(key) not in self._given_up:
            self._waiting.appendleft(key)

    def ended(self, key: UnitId, end: UnitResult | Exception) -> None:
        if isinstance(end, Exception):
            self.failed(key, end)
        elif key not in self._failures:
            self._working.add(key.arm)
            self._queue_error_rows(lambda other: other.arm == key.arm)

    def lost(self, key: UnitId, reason: str, *, shortage: bool = False) -> None:
        """The worker, its node or its memory went away, which another try may well survive."""
        self._losses[key] += 1
        if (left := self._tries_left.get(key, self._retries)) > 0:
            log.warning("%s was lost (%s), and is tried again.", self._source.name_of(key), reason)
            self._tries_left[key] = left - 1
            if self._losses[key] > 1:
                self._alone.add(key)
            self.put_back(key)
        elif shortage or not self._retries or key in self._failures:
            log.error(
                "%s was lost %d times (%s), and is left for the next run. If memory ran out, "
                "lower --workers or --batch-tokens.",
                self._source.name_of(key),
                self._losses[key],
                reason,
            )
        else:
            self._isolate(key, f"It lost its worker each time that it ran ({reason}).")

    def failed(self, key: UnitId, error: BaseException) -> None:
        """The work itself raised an error."""
        if isinstance(error, ShortageError) or is_device_fault(error):
            self.lost(key, gist(error), shortage=isinstance(error, ShortageError))
        elif isinstance(error, InputError | RunError):
            self._say_once(str(error))
        elif key in self._failures:
            log.error(
                "%s failed: %s: %s.", self._source.name_of(key), type(error).__name__, gist(error)
            )
        else:
            self._isolate(key, f"It raised {type(error).__name__}: {gist(error)}.")

    def give_up(self, model: ModelKey, error: Exception) -> None:
        """Drops the shards of a model that cannot be loaded."""
        self._say_once(str(error))
        self._given_up.add(model)
        self._drop(lambda key: self._source.model_of(key) == model)

    def _isolate(self, key: UnitId, reason: str) -> None:
        if len(key.rows) > 1:
            log.warning("%s is run one input at a time. %s", self._source.name_of(key), reason)
            for single in (key._replace(rows=(row,)) for row in reversed(key.rows)):
                self._alone.add(single)
                self._tries_left[single] = min(self._retries, 1)
                self.put_back(single)
            return
        self._failures[key] = f"{reason} --retry-errors tries it again."
        self._failed_alone.append(key)
        self._queue_error_rows(lambda other: other.arm in self._working)
        if sum(other[:2] == key[:2] for other in self._failed_alone) >= _MOST_FAILING_ALONE:
            log.error(
                "%s fails on every input, and is left undone. %s", self._source.name_of(key), reason
            )
            self._drop(lambda other: other[:2] == key[:2])

    def _queue_error_rows(self, which: Callable[[UnitId], bool]) -> None:
        """For those that failed alone. The worker writes the rows, and does no other work."""
        for key in list(filter(which, self._failed_alone)):
            self._failed_alone.remove(key)
            self.put_back(key)

    def _drop(self, which: Callable[[UnitId], bool]) -> None:
        self._waiting = deque(key for key in self._waiting if not which(key))
        self._failed_alone = [key for key in self._failed_alone if not which(key)]

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.error("%s", message)
