"""What the benchmarks share: a model in this process, and a timed search on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from benchmarks.hardware import hardware
from pipeline.core.records import Outcome, Pair
from pipeline.engine.requests import Parallel, Steps
from pipeline.execution.worker import Worker
from pipeline.methods.registry import searches_of
from pipeline.models.describe import describe
from pipeline.models.loading import has_gpu
from pipeline.pairs.read import read_pairs
from pipeline.search.shard import search_shard
from pipeline.settings.study import Study
from pipeline.workflows.study.ranking import choose_ranking, mean_tokens

GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Trial:
    rows: list[Outcome]
    seconds: float

    @property
    def pairs(self) -> int:
        return sum(row.k == 0 for row in self.rows)

    @property
    def reached(self) -> int:
        return len({row.pair_id for row in self.rows if row.reached})

    def __str__(self) -> str:
        passes = sum(row.passes for row in self.rows) / self.pairs
        return f"{self.reached} of {self.pairs}, {passes:.1f} passes a pair, {self.seconds:.1f} s"


class Bench:
    def __init__(self, name: str = GPT2, precision: str = "fp32", **framing: Any) -> None:
        study = Study(pairs="-", models=name, **framing)
        self._described = describe(study.models[0], study)
        self.runtime = Worker(has_gpu()).hold(self._described.source, precision)
        self.model = self.runtime.model
        self.search([Pair("warm-up", "Salt and", " rain")], lengths=[1], budget=20, echo=False)
        print(f"{name} in {precision} on {hardware()}", flush=True)

    def search(
        self, pairs: Sequence[Pair], method: Any = "auto", *, apart: bool = False, **settings: Any
    ) -> Trial:
        """As a study of these pairs in one shard, or `apart` in one each, so that none helps
        another. Its seconds include building any table that is not yet in the cache.
        """
        (search,) = searches_of(Study(pairs="-", models="-", methods=method, **settings))
        tokens, depth = mean_tokens(pairs), search.depth
        search = search.at(
            depth, choose_ranking(search, tokens, self._described, depth, len(pairs))
        )
        started = perf_counter()
        shards = [[pair] for pair in pairs] if apart else [pairs]
        tables = self.runtime.run(
            _together([search_shard(search, self.runtime, s) for s in shards])
        )
        seconds = perf_counter() - started
        return Trial(
            [Outcome(**row) for each in tables for row in each["outcomes"].to_pylist()], seconds
        )


def _together(shards: list[Steps[Any]]) -> Steps[Any]:
    return (yield Parallel(shards))


def every_fifth(table: str) -> list[Pair]:
    return list(read_pairs(table))[::5]
