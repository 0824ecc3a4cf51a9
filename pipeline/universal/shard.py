"""The work on one length of a universal study: its prompt, replayed on every pair."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Pair, Problem, Prompt, is_soft
from pipeline.engine.requests import Parallel, Steps
from pipeline.models.goals import pose
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account
from pipeline.search.method import Search
from pipeline.search.outcomes import Row, arm_columns, pair_columns
from pipeline.store.bookmarks import Bookmark, Depth, ShardState
from pipeline.store.schema import UNIVERSAL
from pipeline.universal.search import UniversalSearch
from pipeline.verifier.replay import Replay

_SPELL_PER_REPLAY = 20  # The search goes on for at least so many times what saving it costs.


def universal_shard(
    search: Search,
    splits: dict[str, list[Pair]],
    runtime: Runtime,
    lengths: Sequence[int],
    shard: ShardState,
) -> Steps[dict[str, pa.Table]]:
    (k,), search = lengths, search.at(shard.depth)
    length = _Length(search, splits, runtime, k, shard)
    load = search.method.step_width() * sum(p.length(k) for p in length.train[:32])
    yield Parallel([length.run()], [load])
    shard.done = 1
    return length.tables()


class _Length:
    def __init__(
        self,
        search: Search,
        splits: dict[str, list[Pair]],
        runtime: Runtime,
        k: int,
        shard: ShardState,
    ) -> None:
        self._search, self._runtime, self._k, self._shard = search, runtime, k, shard
        self._problems: dict[str, Problem] = {}
        self._rows: dict[str, Row] = {
            pair.pair_id: {"pair_id": pair.pair_id, "split": split} | self._pose(pair)
            for split, pairs in splits.items()
            for pair in pairs
        }
        train = (self._problems.get(pair.pair_id) for pair in splits["train"])
        self.train = list(filter(None, train))
        one_length = replace(search, config=replace(search.config, lengths=(k,)))
        self._found = UniversalSearch(runtime, one_length, self.train)
        self._prompt: Prompt | None = None  # that the rows are of
        self._earlier = shard.bookmarks.get(str(k))
        if shard.rows and self._earlier:
            self._restore(shard.rows.to_pylist(), self._earlier)

    def run(self) -> Steps[None]:
        earlier, depth = self._earlier, self._search.config.depth
        if earlier and not earlier.is_behind(Depth(depth.budget), self._shard.retry_errors):
            self._shard.bookmarks[str(self._k)] = replace(earlier, depth=depth)
            return
        try:
            if self._shard.failure or not self.train:
                raise PairError(self._shard.failure or "No pair is left to train on.")
            yield from self._find() if self._k else self._replay(NO_PROMPT)
            self._mark(final=not self._k or self._found.done)
        except PairError as error:
            for row in self._rows.values():
                row["error"] = row.get("error") or (None if row.get("reached") else str(error))
            self._mark(failed=True)

    def tables(self) -> dict[str, pa.Table]:
        model, found, prompt = self._runtime.model, self._found, self._prompt
        shared = arm_columns(self._search, model) | {"k": self._k, "reached": False}
        shared |= {"passes": found.passes / len(self._rows)}
        shared |= {"seconds": found.seconds / len(self._rows)}
        if prompt is not None:
            shared["prompt_length"] = len(prompt)
        if prompt is not None and self._search.method.prompt_kind == "tokens":
            shared |= {"prompt": model.vocabulary.decode(prompt), "prompt_ids": prompt.tolist()}
        rows = [shared | row for row in self._rows.values()]
        if prompt is not None and is_soft(prompt):
            rows[0]["prompt_embeddings"] = prompt.tolist()
        return {"universal": pa.Table.from_pylist(rows, UNIVERSAL)}

    def _find(self) -> Steps[None]:
        """In spells of a few minutes, after each of which there are rows to save."""
        found, replays = self._found, sum(p.passes for p in self._problems.values())
        limit = self._search.config.depth.most_passes - 2 * replays  # each perhaps again, alone
        spell = self._runtime.passes_to_save_after(self.train[0].length(self._k))
        spell = max(spell, _SPELL_PER_REPLAY * replays)
        if self._search.method.default_budget is None:  # It would begin again in each spell.
            spell = math.inf
        while True:
            stop = limit if found.passes + 2 * spell > limit else found.passes + spell
            began = found.passes
            yield from found.go_on(stop)
            gave_up = found.passes - began < (stop - began) / 2
            prompt = NO_PROMPT if found.prompt is None else found.prompt
            if prompt is not self._prompt:
                yield from self._replay(prompt)
            if stop == limit or found.done or gave_up:
                return
            self._mark(unfinished=True)
            self._shard.snapshot = self.tables

    def _replay(self, prompt: Prompt) -> Steps[None]:
        """Its verdicts replace the rows' own, unless it serves fewer of the training pairs."""
        account = Account(self._runtime.traits.band, (len(prompt),))
        claims = [Replay(problem, prompt) for problem in self._problems.values()]
        from_batch = yield from account.replay_together(claims)
        verdicts = yield Parallel(list(map(account.confirm, claims, from_batch)))
        self._found.passes += account.spent
        self._found.seconds += account.costs[0].seconds
        rows = dict(self._rows)
        for name, verdict in zip(self._problems, verdicts, strict=True):
            error = None if math.isfinite(verdict.loss) else "The model's output is not a number."
            rows[name] = rows[name] | {"margin": verdict.margin, "loss": verdict.loss}
            rows[name] |= {"reached": verdict.reached and not error, "error": error}
        if _served(rows) >= _served(self._rows):
            self._rows, self._prompt = rows, prompt

    def _pose(self, pair: Pair) -> Row:
        model = self._runtime.model
        try:
            problem = pose(model.layout, pair, self._search.config.goal)
            model.check_fits(problem, self._k)
        except PairError as error:
            return {"state": pair.state, "target": pair.target, "error": str(error)}
        self._problems[pair.pair_id] = problem
        return pair_columns(problem, model)

    def _restore(self, rows: list[Row], bookmark: Bookmark) -> None:
        found, first = self._found, rows[0]
        found.passes, found.seconds = (sum(r[name] for r in rows) for name in ("passes", "seconds"))
        found.size, found.extra_margin = bookmark.notes.get("stage", (0, 0))
        for row in (row for row in rows if row["pair_id"] in self._problems):
            kept = ("reached", "margin", "loss", *("error",) * (not self._shard.retry_errors))
            self._rows[row["pair_id"]] |= {name: row[name] for name in kept}
        if first["prompt_embeddings"]:
            self._prompt = found.prompt = np.array(first["prompt_embeddings"], np.float32)
        elif first["prompt_length"] is not None:
            self._prompt = found.prompt = np.array(first["prompt_ids"] or [], np.int64)

    def _mark(self, *, final: bool = False, failed: bool = False, unfinished: bool = False) -> None:
        notes = {"stage": [self._found.size, self._found.extra_margin]}
        bookmark = Bookmark(self._search.config.depth, final, failed, unfinished, notes)
        self._shard.bookmarks[str(self._k)] = bookmark


def _served(rows: dict[str, Row]) -> int:
    return sum(row["split"] == "train" and row.get("reached", False) for row in rows.values())
