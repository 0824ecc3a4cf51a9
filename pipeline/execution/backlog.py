"""The work that is still to be done, and what becomes of a part that fails.

A part that keeps losing its worker, or that raises an error, is isolated: its inputs run one at a
time, and one that fails alone gets error rows.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol, TypeAlias

from pipeline.core.errors import InputError, RunError, ShortageError, gist
from pipeline.execution.shard import Shard, ShardId, ShardResult
from pipeline.models.device import is_device_fault
from pipeline.store.manifest import Arm

log = logging.getLogger(__name__)

ModelKey: TypeAlias = tuple[str, str]  # a name and a precision

# If so many of a shard's inputs fail alone and nothing has yet worked, they are not the cause.
_MOST_SUSPECTS = 8


class PartSource(Protocol):
    """It is asked only once a worker is free, to save memory."""

    def of(self, key: ShardId) -> list[ShardId]: ...

    def build(self, key: ShardId, failure: str | None = None) -> Shard: ...


class Backlog:
    """Parts come out model by model, so a worker changes its model only when one is done."""

    def __init__(
        self, arms: Sequence[Arm], shards: Iterable[ShardId], parts: PartSource, retries: int
    ) -> None:
        self._arms, self._parts, self._retries = arms, parts, retries
        self._waiting = deque(shards)
        self._tries_left: dict[ShardId, int] = {}
        self._losses: Counter[ShardId] = Counter()
        self._alone: set[ShardId] = set()  # that must not share a worker
        self._failures: dict[ShardId, str] = {}  # inputs that failed alone, and why
        self._suspects: list[ShardId] = []  # those of them whose arm has yet to work at all
        self._working: set[int] = set()  # arms
        self._given_up: set[ModelKey] = set()
        self._said: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._suspects)

    def model_of(self, key: ShardId) -> ModelKey:
        return self._arms[key.arm].model, self._arms[key.arm].precision

    def take(self, count: int, held: Collection[ShardId] = ()) -> list[Shard]:
        """Up to so many parts of the next model, for a worker that has those that are `held`."""
        if not self._waiting:
            self._convict(lambda _: True)
        keys: list[ShardId] = []
        while self._waiting and len(keys) < count and self._alone.isdisjoint([*held, *keys]):
            key = self._waiting[0]
            if keys and self.model_of(key) != self.model_of(keys[0]):
                break
            if key in self._alone and (keys or held):
                break
            self._waiting.popleft()
            if key.part:
                keys.append(key)
            else:
                self._waiting.extendleft(reversed(self._parts.of(key)))
        return [self._parts.build(key, self._failures.get(key)) for key in keys]

    def put_back(self, key: ShardId) -> None:
        if self.model_of(key) not in self._given_up:
            self._waiting.appendleft(key)

    def ended(self, key: ShardId, end: ShardResult | Exception) -> None:
        if isinstance(end, Exception):
            self.failed(key, end)
        elif key not in self._failures:
            self._working.add(key.arm)
            self._convict(lambda suspect: suspect.arm == key.arm)

    def lost(self, key: ShardId, reason: str, *, shortage: bool = False) -> None:
        """The worker, its node or its memory went away, which another try may well survive."""
        self._losses[key] += 1
        if (left := self._tries_left.get(key, self._retries)) > 0:
            log.warning("%s was lost (%s), and is tried again.", self._name(key), reason)
            self._tries_left[key] = left - 1
            if self._losses[key] > 1:
                self._alone.add(key)
            self.put_back(key)
        elif shortage or not self._retries or key in self._failures:
            log.error(
                "%s was lost %d times (%s), and is left for the next run. If memory ran out, "
                "lower --workers or --batch-tokens.",
                self._name(key),
                self._losses[key],
                reason,
            )
        else:
            self._isolate(key, f"It lost its worker each time that it ran ({reason}).")

    def failed(self, key: ShardId, error: BaseException) -> None:
        """The work itself raised an error."""
        if isinstance(error, ShortageError) or is_device_fault(error):
            self.lost(key, gist(error), shortage=isinstance(error, ShortageError))
        elif isinstance(error, InputError | RunError):
            self._say_once(str(error))
        elif key in self._failures:
            log.error("%s failed: %s: %s.", self._name(key), type(error).__name__, gist(error))
        else:
            self._isolate(key, f"It raised {type(error).__name__}: {gist(error)}.")

    def give_up(self, model: ModelKey, error: Exception) -> None:
        """Drops the shards of a model that cannot be loaded."""
        self._say_once(str(error))
        self._given_up.add(model)
        self._drop(lambda key: self.model_of(key) == model)

    def _isolate(self, key: ShardId, reason: str) -> None:
        if len(key.part) > 1:
            log.warning("%s is run one input at a time. %s", self._name(key), reason)
            for single in (key._replace(part=(row,)) for row in reversed(key.part)):
                self._alone.add(single)
                self._tries_left[single] = min(self._retries, 1)
                self.put_back(single)
            return
        self._failures[key] = f"{reason} --retry-errors tries it again."
        self._suspects.append(key)
        self._convict(lambda suspect: suspect.arm in self._working)
        if sum(suspect[:2] == key[:2] for suspect in self._suspects) >= _MOST_SUSPECTS:
            log.error("%s fails on every input, and is left undone. %s", self._name(key), reason)
            self._drop(lambda other: other[:2] == key[:2])

    def _convict(self, which: Callable[[ShardId], bool]) -> None:
        """Queues those suspects for their error rows."""
        for key in list(filter(which, self._suspects)):
            self._suspects.remove(key)
            self.put_back(key)

    def _drop(self, which: Callable[[ShardId], bool]) -> None:
        self._waiting = deque(key for key in self._waiting if not which(key))
        self._suspects = [key for key in self._suspects if not which(key)]

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.error("%s", message)

    def _name(self, key: ShardId) -> str:
        arm = self._arms[key.arm]
        return f"Shard {key.number} of {arm.method} on {arm.model}"
