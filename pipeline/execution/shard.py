"""What goes to a worker, and what comes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from pipeline.engine.requests import Steps
from pipeline.models.source import Source
from pipeline.runtime.runtime import Runtime
from pipeline.store.bookmarks import Bookmark, ShardState

# From some of a shard's inputs to their tables, by name.
Work: TypeAlias = Callable[[Runtime, Sequence[Any], ShardState], Steps[dict[str, pa.Table]]]


class ShardId(NamedTuple):
    arm: int  # among the plan's
    number: int
    part: tuple[int, ...] = ()  # rows of the plan's input; none before the shard is cut into parts


@dataclass(frozen=True)
class Shard:
    """A part of one, which is often all of it."""

    id: ShardId
    source: Source
    precision: str
    work: Work
    inputs: Sequence[Any]
    state: ShardState = field(default_factory=ShardState)


@dataclass(frozen=True)
class ShardResult:
    """It is saved as soon as it arrives, whether or not the work has ended."""

    tables: dict[str, pa.Table]
    provenance: dict[str, str]  # the device and the libraries that made them
    bookmarks: Mapping[str, Bookmark] = field(default_factory=dict)
