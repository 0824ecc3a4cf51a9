"""What the work on some of a shard's inputs starts from, and what it has to tell on the way."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.core.records import Ranking
from pipeline.store.due import Bookmark, Depth
from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.outcomes import OUTCOMES


@dataclass
class ShardState:
    depth: Depth | None = None
    ranking: Ranking | None = None
    kind: TableKind = OUTCOMES
    stored: dict[str, pa.Table] = field(default_factory=dict)  # their rows, by the table's name
    bookmarks: dict[str, Bookmark] = field(default_factory=dict)  # by id. The work updates them.
    columns: list[str] | None = None  # that can be stored, since a table keeps its first ones
    retry_errors: bool = False
    failure: str | None = None  # With it, the work only gives error rows that say this.
    done: int = 0  # inputs
    saved: int = 0  # those of them that the last snapshot held
    snapshot: Callable[[], dict[str, pa.Table]] | None = None  # gives the tables as they stand

    def rows_of(self, name: str, companion: TableKind | None = None) -> list[dict[str, Any]]:
        """One input's stored rows."""
        return self._rows[name, (companion or self.kind).name]

    @cached_property
    def _rows(self) -> dict[tuple[str, str], list[dict[str, Any]]]:
        rows = defaultdict(list)
        for name, table in self.stored.items():
            for row in table.to_pylist():
                rows[str(row[self.kind.key]), name].append(row)
        return rows
