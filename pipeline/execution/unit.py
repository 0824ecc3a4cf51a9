"""What goes to a worker, and what comes back."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from pipeline.engine.requests import Steps
from pipeline.models.source import Source
from pipeline.runtime.runtime import Runtime
from pipeline.store.due import Bookmark
from pipeline.store.shard_state import ShardState

# From some of a shard's inputs to their tables, by name.
Work: TypeAlias = Callable[[Runtime, Sequence[Any], ShardState], Steps[dict[str, pa.Table]]]


class UnitId(NamedTuple):
    arm: int  # Units of one arm do the same work on the same model.
    shard: int
    rows: tuple[int, ...] = ()  # of the input; none before the shard is cut into units


_UNNUMBERED = UnitId(0, 0)


@dataclass(frozen=True)
class WorkUnit:
    """The inputs that are sent to one worker together: a shard, or a part of one."""

    source: Source
    precision: str
    work: Work
    inputs: Sequence[Any]
    state: ShardState = field(default_factory=ShardState)
    id: UnitId = _UNNUMBERED


@dataclass(frozen=True)
class UnitResult:
    """It is saved as soon as it arrives, whether or not the work has ended."""

    tables: dict[str, pa.Table]
    provenance: dict[str, str]  # the device and the libraries that made them
    bookmarks: Mapping[str, Bookmark] = field(default_factory=dict)


@dataclass
class ProgressEvent:
    """What an executor has to tell, about once a second."""

    results: list[tuple[UnitId, UnitResult]] = field(default_factory=list)
    done: Counter[int] = field(default_factory=Counter)  # as in a worker's `Heartbeat`
    passes: float = 0.0  # in this run
    workers: int = 0  # that are at work
    preparing: str = ""  # what keeps another from it, such as "loading gpt2"
