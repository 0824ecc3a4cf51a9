"""What the store, the driver and the commands know of a table. They know no table's name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from pipeline.core.records import Claim, Pair
from pipeline.store.arm import Arm
from pipeline.store.due import Depth
from pipeline.store.inputs import PAIR_COLUMNS


@dataclass(frozen=True, eq=False)
class TableKind:
    name: str  # of its folder, and in SQL
    schema: pa.Schema = None  # A probe brings its own.
    key: str = "pair_id"  # the column that says which of a shard's inputs a row belongs to
    unit: str = "pairs"  # what those inputs are
    command: str = "the study's command"  # that makes it
    # Further tables of a shard, each in a folder of its name, under the name of the shard's file.
    companions: tuple["TableKind", ...] = ()
    has_outcomes: bool = False  # whether it has a row with a `status` for each pair and k
    # Reads the successes in an arm's rows or, if told to, its misses too.
    claims: Callable[[ds.Dataset, bool], Iterator[Claim]] | None = None
    views: Mapping[str, str] = field(default_factory=dict)  # SQL, by name
    summary: str = ""  # SQL for the few rows that a run ends with, under the `heading`
    heading: str = ""
    source: "TableKind | None" = None  # the table that a follow-up is made from

    @property
    def origin(self) -> "TableKind":
        """The table whose shared settings it has."""
        return self.source or self

    def asked(self, arm: Arm) -> Depth:
        """Of each input."""
        return arm.depth

    def names(self, rows: pa.Table) -> pa.ChunkedArray:
        """Each row's input."""
        return rows[self.key].cast(pa.string())

    def settled(self, rows: pa.Table) -> pa.Table:
        """A shard's rows, once those of its inputs have been put together."""
        return rows


@dataclass(frozen=True, eq=False)
class FollowUp(TableKind, ABC):
    """A table that is made from the arms of its `source`, and that goes stale as they change."""

    @abstractmethod
    def basis(self, source: ds.Dataset) -> set[Any]:
        """What it takes from the rows of one of those arms."""

    @abstractmethod
    def changed(self, arm: Arm, rows: ds.Dataset, basis: set[Any], pairs: list[str]) -> set[str]:
        """The inputs for which the arm is out of date. `pairs` are the study's ids, in order."""

    @abstractmethod
    def flags(self, arm: Arm) -> list[str]:
        """With which the `command` brings the arm up to date."""

    @abstractmethod
    def tie(self, arm: Arm) -> Hashable:
        """Equal for a follow-up's arm and the arms of the `source` that it is made from."""


def rows_where(rows: ds.Dataset, condition: ds.Expression) -> Iterator[dict[str, Any]]:
    return (row for batch in rows.to_batches(filter=condition) for row in batch.to_pylist())


def claim_of(row: Mapping[str, Any], embeddings: Sequence[Sequence[float]] | None = None) -> Claim:
    pair = Pair(*(row[name] for name in PAIR_COLUMNS))
    vectors = np.array(embeddings, np.float32) if embeddings else None
    return Claim(
        pair,
        row["prompt"] or "",
        row["prompt_ids"] or [],
        vectors,
        row["margin"],
        row.get("loss"),
        row.get("echo"),
        own=True,
    )
