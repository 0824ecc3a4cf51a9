"""The work of a study's shard: from its pairs, and any rows that they have, to their outcomes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.engine.requests import Parallel, Steps
from pipeline.models.goals import pose
from pipeline.runtime.runtime import Runtime
from pipeline.search.group import SearchGroup
from pipeline.search.method import Search
from pipeline.search.outcomes import Row, arm_columns, error_rows, outcome_rows
from pipeline.search.resume import bookmark_of, restore
from pipeline.search.state import SearchState
from pipeline.store.bookmarks import Bookmark, ShardState
from pipeline.store.schema import OUTCOMES, TRACES


def search_shard(
    search: Search, runtime: Runtime, pairs: Sequence[Pair], shard: ShardState | None = None
) -> Steps[dict[str, pa.Table]]:
    shard = shard or ShardState()
    return _ShardSearch(search.at(shard.depth), runtime, pairs, shard).run()


class _ShardSearch:
    def __init__(
        self, search: Search, runtime: Runtime, pairs: Sequence[Pair], shard: ShardState
    ) -> None:
        self._search, self._runtime, self._pairs, self._shard = search, runtime, pairs, shard
        self._earlier = dict(shard.bookmarks)
        self._states: dict[str, SearchState] = {}
        self._unfinished: set[str] = set()
        self._outcomes: dict[str, list[Row]] = {}
        self._traces: dict[str, list[Row]] = {}

    def run(self) -> Steps[dict[str, pa.Table]]:
        stored, by_state = defaultdict(list), defaultdict[object, dict[str, SearchState]](dict)
        for row in self._shard.rows.to_pylist() if self._shard.rows else ():
            stored[row["pair_id"]].append(row)
        for pair in self._pairs:
            state = self._begin(pair, stored[pair.pair_id])
            if state and state.due and not self._shard.failure:
                by_state[state.problem.before, state.problem.after][pair.pair_id] = state
                self._unfinished.add(pair.pair_id)
        self._shard.snapshot = self._tables
        self._shard.done = len(self._pairs) - len(self._unfinished)

        def run(group: SearchGroup, names: Iterable[str]) -> Steps[None]:
            yield from group.search(self._count_one)
            yield from group.close()
            self._unfinished.difference_update(names)

        groups = [SearchGroup(self._runtime, self._search, own) for own in by_state.values()]
        yield Parallel(list(map(run, groups, by_state.values())), [each.load for each in groups])
        yield Parallel([state.write_base_output() for state in self._states.values()])
        return self._tables()

    def _begin(self, pair: Pair, rows: list[Row]) -> SearchState | None:
        name, shard, layout = pair.pair_id, self._shard, self._runtime.model.layout
        config, kind = self._search.config, self._search.method.prompt_kind
        try:
            if shard.failure and not any(row["prompt_length"] is not None for row in rows):
                raise PairError(shard.failure)
            problem = pose(layout, pair, config.goal)
        except PairError as error:
            self._outcomes[name] = error_rows(pair, config.lengths, error, rows)
            shard.bookmarks[name] = Bookmark(config.depth, failed=True)
            return None
        state = self._states[name] = SearchState(self._runtime, problem, config, kind)
        state.wants_output = shard.columns is None or "base_output" in shard.columns
        if rows:
            restore(state, rows, self._earlier[name], layout, shard.retry_errors)
        state.error = shard.failure or state.error
        return state

    def _count_one(self) -> None:
        self._shard.done += 1

    def _write_rows(self) -> None:
        """Of every pair that has ended or made a start."""
        model, projects = self._runtime.model, self._search.method.projects
        self._shard.saved = len(self._pairs) - len(self._unfinished)
        for name, state in self._states.items():
            unfinished = name in self._unfinished
            if unfinished and not (state.base and state.spent > sum(state.earlier)):
                continue
            self._outcomes[name] = list(outcome_rows(state, model, projects=projects))
            self._traces[name] = [{"k": k, **point._asdict()} for k, point in state.trace or ()]
            earlier = self._earlier.get(name)
            self._shard.bookmarks[name] = bookmark_of(state, earlier, unfinished=unfinished)

    def _tables(self) -> dict[str, pa.Table]:
        self._write_rows()
        arm = arm_columns(self._search, self._runtime.model)

        def table(rows: dict[str, list[Row]], schema: pa.Schema) -> pa.Table:
            ids = (pair.pair_id for pair in self._pairs)
            every = [arm | {"pair_id": name} | row for name in ids for row in rows.get(name, ())]
            return pa.Table.from_pylist(every, schema)

        tables = {"outcomes": table(self._outcomes, OUTCOMES)}
        if self._search.config.trace:
            tables["traces"] = table(self._traces, TRACES)
        return tables
