"""How far one arm of a study has come, in totals that take constant memory."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.store.arm import Arm
from pipeline.store.due import Bookmark, Depth, work_due
from pipeline.store.footer import Footer
from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.registry import kind_of

COLUMNS = ("k", "reached", "passes", "error", "status")  # that a tally reads, with the key


@dataclass
class Tally:
    inputs: int = 0  # pairs; in other tables than `outcomes`, states, texts or lengths
    errors: int = 0  # inputs with an error row
    passes: float = 0.0
    pairs: Counter[int] = field(default_factory=Counter)  # that have a row, by k
    reached: Counter[int] = field(default_factory=Counter)  # pairs, by k
    example_error: str | None = None
    missed: int = 0  # rows with a prompt that are neither reached nor proven unreachable
    most_spent: float = 0.0  # by any one input. Like the example, it is of one shard alone.

    @classmethod
    def of(cls, kind: TableKind, table: pa.Table) -> Self:
        example = next(iter(table["error"].drop_null()[:1].to_pylist()), None)
        key = kind.key
        failing = table[key].filter(table["error"].is_valid())
        tally = cls(len(table[key].unique()), len(failing.unique()), example_error=example)
        if not kind.has_outcomes:
            return tally
        lengths, reached = table["k"].to_numpy(), table["reached"].to_numpy()
        tally.passes = pc.sum(table["passes"]).as_py() or 0.0
        tally.missed = int(
            (~reached & (lengths > 0) & _flags(pc.not_equal(table["status"], "unreachable"))).sum()
        )
        spent = table["passes"].fill_null(0).to_numpy()
        tally.most_spent = float(np.bincount((lengths == 0).cumsum(), spent).max(initial=0))
        tally.pairs, tally.reached = Counter(lengths.tolist()), Counter(lengths[reached].tolist())
        return tally

    def add(self, other: "Tally", times: int = 1) -> None:
        self.inputs += times * other.inputs
        self.errors += times * other.errors
        self.missed += times * other.missed
        self.passes += times * other.passes
        for name in ("pairs", "reached"):
            getattr(self, name).update({key: times * n for key, n in getattr(other, name).items()})


def _flags(column: pa.ChunkedArray) -> Any:
    return column.fill_null(False).to_numpy()


@dataclass(frozen=True)
class StoredShard:
    tally: Tally
    provenance: Sequence[Mapping[str, str]] | None  # None if its file does not name itself
    inputs: int
    bookmarks: Counter[Bookmark]  # how many of its inputs have each

    @classmethod
    def of(cls, kind: TableKind, rows: pa.Table, footer: Footer, *, recorded: bool = True) -> Self:
        kinds = Counter(each.without_notes() for each in footer.bookmarks.values())
        provenance = footer.provenance if recorded else None
        return cls(Tally.of(kind, rows), provenance, footer.inputs or kinds.total(), kinds)

    def done(self, depth: Depth, retry_errors: bool = False) -> int:
        """Of its inputs."""
        return sum(n for b, n in self.bookmarks.items() if not work_due(depth, b, retry_errors))


@dataclass
class ArmProgress:
    arm: Arm
    damaged: set[int] = field(default_factory=set)
    tally: Tally = field(default_factory=Tally)
    # Of whole shards, as found by a scan: whether each (shard, companion) that has a file is sound.
    companions: dict[tuple[int, str], bool] = field(default_factory=dict)
    pairs_damaged: bool = False  # pairs.parquet is missing, or does not hold this arm's pairs
    changed: set[str] = field(default_factory=set)  # a follow-up's inputs that are out of date
    stored: dict[int, StoredShard] = field(default_factory=dict, repr=False)

    @property
    def kind(self) -> TableKind:
        return kind_of(self.arm)

    @property
    def asked(self) -> Depth:
        return self.kind.asked(self.arm)

    def count(self, shard: int, stored: StoredShard) -> None:
        """In place of any earlier file of that shard."""
        if shard in self.stored:
            self.tally.add(self.stored[shard].tally, -1)
        self.tally.add(stored.tally)
        self.stored[shard] = stored

    def forget(self, shards: set[int]) -> None:
        """Counts whole shards as missing, so that they are done again."""
        for shard in shards & self.whole:
            self.tally.add(self.stored.pop(shard).tally, -1)
        self.companions = {k: sound for k, sound in self.companions.items() if k[0] not in shards}

    @property
    def whole(self) -> set[int]:
        """The shards that have a sound file, finished or not."""
        return set(self.stored)

    @property
    def unnamed(self) -> set[int]:
        """The whole shards whose files do not say what they are. See `legacy`."""
        return {shard for shard, stored in self.stored.items() if stored.provenance is None}

    @property
    def bookmarks(self) -> set[Bookmark]:
        return {bookmark for stored in self.stored.values() for bookmark in stored.bookmarks}

    @property
    def has_old_texts(self) -> bool:
        return any(bookmark.old_texts for bookmark in self.bookmarks)

    @property
    def example_error(self) -> str | None:
        return next(filter(None, (s.tally.example_error for s in self.stored.values())), None)

    @property
    def damaged_companions(self) -> list[tuple[int, str]]:
        return [key for key, sound in self.companions.items() if not sound]

    def due(self, retry_errors: bool = False) -> list[int]:
        """The shards that have work left."""
        arm = self.arm

        def is_due(shard: int) -> bool:
            stored = self.stored.get(shard)
            whole = stored.inputs if stored and arm.shards > 1 else arm.inputs
            return (stored.done(self.asked, retry_errors) if stored else 0) < arm.reduced.get(
                shard, whole
            )

        return list(filter(is_due, range(arm.shards)))

    @property
    def most_given(self) -> int | None:
        """The largest budget that any input had. A step that was taken back, or an added length,
        may have given some more than the arm's.
        """
        budgets = [self.arm.budget, *(bookmark.depth.budget for bookmark in self.bookmarks)]
        spent = (math.ceil(each.tally.most_spent - 1e-6) for each in self.stored.values())
        return None if None in budgets else max(*filter(None, budgets), *spent, 0)

    @property
    def is_exact(self) -> bool:
        """Whether every pair is reached, or proven unreachable, at every length."""
        return self.complete and not self.tally.missed

    @property
    def missing(self) -> list[int]:
        return self.due()

    @property
    def complete(self) -> bool:
        is_damaged = self.pairs_damaged or self.damaged_companions
        return not (self.missing or self.tally.errors or self.changed or is_damaged)


def commands_of(arms: Iterable[ArmProgress]) -> str:
    """What to run again for these arms."""
    kinds = (each.kind for each in arms)
    return " and ".join(dict.fromkeys(f"`{k.command}`" if k.source else k.command for k in kinds))


def of_kind(arms: Iterable[ArmProgress], kind: TableKind) -> list[ArmProgress]:
    return [each for each in arms if each.kind is kind]
