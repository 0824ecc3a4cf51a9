"""A search that starts from its stored rows and can be saved at any moment, and the loop that runs
such searches. One is for a pair, or for one length of a universal prompt.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipeline.engine.requests import Parallel, Steps
from pipeline.store.due import Bookmark, Depth, bookmark_after
from pipeline.store.shard_state import ShardState

Rows = list[dict[str, Any]]


class Resumable(ABC):
    load = 0  # the tokens that it asks for in a round

    def __init__(self, name: str, shard: ShardState) -> None:
        self.name, self._earlier, self._rows = name, shard.bookmarks.get(name), shard.rows_of(name)
        self._notes = self._earlier.notes if self._earlier else {}

    @property
    @abstractmethod
    def has_news(self) -> bool:
        """Whether it is worth saving before it ends."""

    @abstractmethod
    def saved(self, *, unfinished: bool) -> tuple[dict[str, Rows], Bookmark]:
        """Its rows as they stand, by the table's name, and what a later run goes on from."""

    def _bookmark(self, depth: Depth, notes: Mapping[str, Any], **how: bool) -> Bookmark:
        mark = bookmark_after(depth, self._earlier, **how)
        return replace(mark, notes={name: note for name, note in notes.items() if note})


def run_searches(
    searches: Sequence[Resumable],
    groups: Mapping[tuple[Resumable, ...], Steps[None]],
    shard: ShardState,
) -> Steps[Callable[[], dict[str, pa.Table]]]:
    """Runs each group's steps, and gives what makes the tables. A search in no group is done."""
    unfinished = {search for group in groups for search in group}
    schemas = {kind.name: kind.schema for kind in (shard.kind, *shard.kind.companions)}

    def run(group: tuple[Resumable, ...]) -> Steps[None]:
        yield from groups[group]
        unfinished.difference_update(group)

    def tables() -> dict[str, pa.Table]:
        rows: dict[str, Rows] = {shard.kind.name: []}
        for search in searches:
            if search not in unfinished or search.has_news:
                own, shard.bookmarks[search.name] = search.saved(unfinished=search in unfinished)
                for name, some in own.items():
                    rows.setdefault(name, []).extend(some)
        shard.saved = len(searches) - len(unfinished)
        return {name: pa.Table.from_pylist(some, schemas[name]) for name, some in rows.items()}

    shard.snapshot, shard.done = tables, len(searches) - len(unfinished)
    yield Parallel(list(map(run, groups)), [sum(each.load for each in group) for group in groups])
    return tables
