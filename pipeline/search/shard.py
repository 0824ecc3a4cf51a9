"""The work of a study's shard: from its pairs, and any rows that they have, to their outcomes."""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa

from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.engine.requests import Parallel, Steps
from pipeline.runtime.runtime import Runtime
from pipeline.search.driver import Driver
from pipeline.search.method import Search
from pipeline.search.pair import PairSearch
from pipeline.search.posing import problems_of
from pipeline.search.resumable import Resumable, Rows, run_searches
from pipeline.search.rows import Row, arm_columns
from pipeline.store.due import Bookmark, Depth
from pipeline.store.shard_state import ShardState


def search_shard(
    search: Search, runtime: Runtime, pairs: Sequence[Pair], shard: ShardState | None = None
) -> Steps[dict[str, pa.Table]]:
    shard = shard or ShardState()
    search, searches = search.at(shard.depth, shard.ranking), list[Resumable]()
    by_state: dict[object, list[PairSearch]] = defaultdict(list)
    problems = yield from problems_of(runtime.model, pairs, search.goal)
    for pair, problem in zip(pairs, problems, strict=True):
        if shard.failure and not shard.rows_of(pair.pair_id):
            problem = PairError(shard.failure)
        if isinstance(problem, PairError):
            columns = arm_columns(search, runtime.model) | vars(pair) | {"error": str(problem)}
            searches.append(_Unposed(columns, search.depth, shard))
            continue
        searches.append(own := PairSearch(runtime, search, pair.pair_id, problem, shard))
        if own.is_due:
            by_state[problem.before, problem.after].append(own)

    def count_one() -> None:
        shard.done += 1

    def run(group: list[PairSearch]) -> Steps[None]:
        yield Parallel([each.driver.guarded(each.open()) for each in group])
        yield from Driver.run([each.driver for each in group], count_one)
        yield Parallel([each.driver.guarded(each.close()) for each in group])

    groups = by_state.values()
    tables = yield from run_searches(searches, {tuple(g): run(g) for g in groups}, shard)
    yield Parallel([each.write_base_output() for each in searches if isinstance(each, PairSearch)])
    return tables()


class _Unposed(Resumable):
    """A pair that could not be put to the model. Any stored row but an error stays as it is."""

    has_news = True

    def __init__(self, columns: Row, depth: Depth, shard: ShardState) -> None:
        super().__init__(columns["pair_id"], shard)
        self._columns, self._depth, self._table = columns, depth, shard.kind.name

    def saved(self, *, unfinished: bool) -> tuple[dict[str, Rows], Bookmark]:
        failed = self._columns | {
            "status": "error",
            "reached": False,
            "passes": 0.0,
            "seconds": 0.0,
        }
        stored, error = {row["k"]: row for row in self._rows}, {"error": failed["error"]}
        rows = [failed | {"k": k} | stored.get(k, {}) for k in (0, *self._depth.lengths)]
        rows = [row | error if row["status"] == "error" else row for row in rows]
        mark = self._bookmark(self._depth, {}, final=True, failed=True, unfinished=False)
        return {self._table: rows}, mark
