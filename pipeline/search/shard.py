"""The work of a study's shard: from its pairs, and any rows that they have, to their outcomes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.engine.requests import Parallel, Steps
from pipeline.runtime.runtime import Runtime
from pipeline.search.driver import Driver
from pipeline.search.method import Search
from pipeline.search.pair import PairSearch
from pipeline.search.rows import Row, arm_columns
from pipeline.store.due import bookmark_after
from pipeline.store.schema import OUTCOMES, TRACES
from pipeline.store.shard_state import ShardState


def search_shard(
    search: Search, runtime: Runtime, pairs: Sequence[Pair], shard: ShardState | None = None
) -> Steps[dict[str, pa.Table]]:
    shard = shard or ShardState()
    search, searches, unposed = search.at(shard.depth, shard.ranking), dict[str, PairSearch](), {}
    by_state: dict[object, list[PairSearch]] = defaultdict(list)
    for pair in pairs:
        try:
            if shard.failure and not shard.rows_of(pair.pair_id):
                raise PairError(shard.failure)
            problem = runtime.model.layout.pose(pair, search.goal)
        except PairError as error:
            unposed[pair.pair_id] = _error_rows(pair, search, shard, str(error))
            continue
        own = searches[pair.pair_id] = PairSearch(runtime, search, pair.pair_id, problem, shard)
        if own.is_due:
            by_state[problem.before, problem.after].append(own)
    unfinished = {each for group in by_state.values() for each in group}

    def count_one() -> None:
        shard.done += 1

    def run(group: list[PairSearch]) -> Steps[None]:
        yield Parallel([each.driver.guarded(each.open()) for each in group])
        yield from Driver.run([each.driver for each in group], count_one)
        yield Parallel([each.driver.guarded(each.close()) for each in group])
        unfinished.difference_update(group)

    def tables() -> dict[str, pa.Table]:
        """Of every pair that has ended or made a start."""
        shard.saved, outcomes, traces = len(pairs) - len(unfinished), dict(unposed), {}
        for name, own in searches.items():
            if own not in unfinished or own.has_news:
                outcomes[name], traces[name] = list(own.rows()), own.trace_rows()
                shard.bookmarks[name] = own.bookmark(outcomes[name], unfinished=own in unfinished)
        table = partial(_table, arm_columns(search, runtime.model), pairs)
        with_traces = {"traces": table(traces, TRACES)} if search.trace else {}
        return {"outcomes": table(outcomes, OUTCOMES), **with_traces}

    shard.snapshot, shard.done = tables, len(pairs) - len(unfinished)
    groups = list(by_state.values())
    yield Parallel(list(map(run, groups)), [sum(each.load for each in group) for group in groups])
    yield Parallel([each.write_base_output() for each in searches.values()])
    return tables()


def _error_rows(pair: Pair, search: Search, shard: ShardState, error: str) -> list[Row]:
    """For a pair that could not be put to the model. Any stored row but an error stays as it is."""
    name, depth = pair.pair_id, search.depth
    mark = bookmark_after(
        depth, shard.bookmarks.get(name), final=True, failed=True, unfinished=False
    )
    shard.bookmarks[name], stored = mark, {row["k"]: row for row in shard.rows_of(name)}
    failed = vars(pair) | {"status": "error", "reached": False, "passes": 0.0, "seconds": 0.0}
    rows = [stored.get(k, failed | {"k": k}) for k in (0, *depth.lengths)]
    return [row | {"error": error} if row["status"] == "error" else row for row in rows]


def _table(
    arm: Row, pairs: Sequence[Pair], rows: dict[str, list[Row]], schema: pa.Schema
) -> pa.Table:
    names = (pair.pair_id for pair in pairs)
    every = [arm | row | {"pair_id": name} for name in names for row in rows.get(name, ())]
    return pa.Table.from_pylist(every, schema)
