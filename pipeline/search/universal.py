"""The work on one length of a universal study: one prompt for many pairs, replayed on each.

The search goes in stages: on ever more of the training pairs, and then for ever wider margins. Each
stage is an ordinary search, whose evaluator is those pairs as one.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.core.errors import InputError, PairError
from pipeline.core.records import NO_PROMPT, Pair, Prompt, is_soft
from pipeline.engine.requests import Parallel, Steps
from pipeline.goals.problem import Problem
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account, spare_for
from pipeline.search.driver import Driver, own_generator
from pipeline.search.evaluator import AllPairs
from pipeline.search.method import Search
from pipeline.search.posing import problems_of
from pipeline.search.resumable import Resumable, Rows, run_searches
from pipeline.search.rows import Row, arm_columns, pair_columns, prompt_of
from pipeline.search.state import SearchState
from pipeline.store.due import Bookmark, Depth
from pipeline.store.kinds.universal import UNIVERSAL, served
from pipeline.store.shard_state import ShardState
from pipeline.verifier.verdict import Replay

_FEWEST_PROBLEMS, _FEWEST_CANDIDATES = 4, 200  # to begin with
# A prompt that only just works on the states that it has seen fails on many others.
_MOST_EXTRA_MARGIN = 3


def universal_shard(
    search: Search,
    splits: dict[str, list[Pair]],
    runtime: Runtime,
    lengths: Sequence[int],
    shard: ShardState,
) -> Steps[dict[str, pa.Table]]:
    (k,) = lengths
    pairs = [pair for own in splits.values() for pair in own]
    problems = yield from problems_of(runtime.model, pairs, search.goal)
    posed = {pair.pair_id: each for pair, each in zip(pairs, problems, strict=True)}
    length = _Length(search.at(shard.depth, shard.ranking), splits, posed, runtime, k, shard)
    tables = yield from run_searches([length], {(length,): length.run()}, shard)
    shard.done = 1
    return tables()


class _Length(Resumable):
    def __init__(
        self,
        search: Search,
        splits: dict[str, list[Pair]],
        posed: dict[str, Problem | PairError],
        runtime: Runtime,
        k: int,
        shard: ShardState,
    ) -> None:
        super().__init__(str(k), shard)
        self._search, self._runtime, self._k, self._shard = search, runtime, k, shard
        self._lengths = range(1, k + 1)  # A sweep meets shorter prompts too.
        self._problems: dict[str, Problem] = {}
        self._by_pair: dict[str, Row] = {
            pair.pair_id: {"pair_id": pair.pair_id, "split": split}
            | self._pose(pair, posed[pair.pair_id])
            for split, pairs in splits.items()
            for pair in pairs
        }
        self.train = list(filter(None, (self._problems.get(p.pair_id) for p in splits["train"])))
        self.load = search.method.step_width() * sum(p.length(k) for p in self.train[:32])
        self._total = Account()  # of all stages that have ended, and of replays
        self._shown: Prompt | None = None  # the prompt that the rows are of
        self._restore(self._rows)
        best = self._notes.get("best", [])
        kind: Any = np.int64 if np.ndim(best) == 1 else np.float32
        self._best: Prompt | None = np.array(best, kind) if best else self._shown
        self._size, self._extra_margin = self._notes.get("stage", (0, 0))
        self._saved: dict[str, Any] = self._notes.get(
            "search", {}
        )  # of a stage that has yet to succeed
        self._live: tuple[SearchState, float] | None = None  # a stage, and what it began with
        self._final = self._failed = False

    @property
    def has_news(self) -> bool:
        return self._live is not None

    def run(self) -> Steps[None]:
        problems = self._problems.values()
        self._total.book(0, sum(problem.reference is not None for problem in problems))
        # Each replay is perhaps made again, alone.
        stop = self._search.depth.most_passes - sum(
            2 * p.price + spare_for(p.goal) for p in problems
        )
        try:
            if self._shard.failure or not self.train:
                raise PairError(self._shard.failure or "No pair is left to train on.")
            self._final = not self._k or (yield from self._stages(stop))
            if self._best is not self._shown or self._best is None:
                yield from self._replay(NO_PROMPT if self._best is None else self._best)
        except PairError as error:
            for row in self._by_pair.values():
                row["error"] = row.get("error") or (None if row.get("reached") else str(error))
            self._final = self._failed = True

    def saved(self, *, unfinished: bool) -> tuple[dict[str, Rows], Bookmark]:
        """Until it ends, the rows are of the last prompt that was replayed on every pair."""
        notes: dict[str, Any] = {"stage": [self._size, self._extra_margin], "search": self._saved}
        spent = self._total.spent
        if self._live and unfinished:
            state, had = self._live
            spent += state.account.spent - had
            best = self._best is not self._shown and self._best is not None and self._best.tolist()
            notes |= {"search": state.saved(self._lengths), "best": best}
        depth = Depth(self._search.depth.budget, (self._k,) if self._k else ())
        how = {"final": self._final, "failed": self._failed, "unfinished": unfinished}
        return {UNIVERSAL.name: self._table(spent)}, self._bookmark(depth, notes, **how)

    def _table(self, spent: float) -> Rows:
        model, prompt = self._runtime.model, self._shown
        shared = arm_columns(self._search, model) | {"k": self._k, "reached": False}
        shared |= {"passes": spent / len(self._by_pair)}
        shared |= {"seconds": self._total.seconds[0] / len(self._by_pair)}
        if prompt is not None:
            shared["prompt_length"] = len(prompt)
        if prompt is not None and self._search.method.prompt_kind == "tokens":
            text = model.layout.prompt_text(self.train[0], prompt.tolist()) if self.train else None
            shared |= {"prompt": text, "prompt_ids": prompt.tolist()}
        rows = [shared | row for row in self._by_pair.values()]
        if prompt is not None and is_soft(prompt):
            rows[0]["prompt_embeddings"] = prompt.tolist()
        return rows

    def _stages(self, stop: float) -> Steps[bool]:
        """Until the passes would exceed `stop`. Says whether no more of them could help."""
        affordable = (stop - self._total.spent) / self.train[0].price / _FEWEST_CANDIDATES
        if self._search.method.default_budget is None:
            affordable = math.inf  # A sweep cannot take on more pairs half way.
        size = max(self._size, int(min(affordable, len(self.train))), _FEWEST_PROBLEMS)
        self._size, self._saved = size, self._saved if size == self._size else {}
        while self._extra_margin <= _MOST_EXTRA_MARGIN:
            state, driver = yield from self._stage(stop)
            if not (found := state.findings.best()) or not found.verdict.reached:
                self._saved = state.saved(self._lengths)
                closest = list(filter(None, map(state.findings.closest, self._lengths)))
                if closest and not self._extra_margin:
                    self._keep(max(closest, key=itemgetter(0))[1])
                return driver.exhausted
            self._keep(found.prompt)
            self._saved = {}
            if self._size < len(self.train):
                self._size *= 2
            else:
                self._extra_margin += 1
        return True

    def _stage(self, stop: float) -> Steps[tuple[SearchState, Driver]]:
        search, k, spent = self._search, self._k, self._total.spent
        name, problems = f"{k} tokens, after {spent:.0f}", self.train[: self._size]
        goal = search.goal.model_copy(
            update={"min_margin": search.goal.min_margin + self._extra_margin}
        )
        # The prompt is shown with every pair, so it may echo none of them, held out or not.
        answers = list({answer for each in self._problems.values() for answer in each.accepted})
        evaluator = AllPairs(
            [replace(problem, goal=goal) for problem in problems],
            own_generator(search.seed, f"heats of {name}"),
            races=search.method.screens,
        )
        account = Account((0, k), sum(problem.price for problem in problems))
        account.book(k, had := spent if self._best is not None else 0.0)
        account.allow(had + stop - spent)
        tokens = search.allowed_tokens(self._runtime.model.vocabulary, answers)
        state = SearchState(evaluator, account, tokens)
        state.restore(self._saved)
        self._live = state, had
        # Until the last stage, a token that is spare now may be needed by the next.
        is_last = self._extra_margin == _MOST_EXTRA_MARGIN
        rng, runtime = own_generator(search.seed, name), self._runtime
        table = search.table(runtime)
        driver = Driver(runtime, search.method, state, (k,), rng, polishes=is_last, table=table)
        if account.affordable >= 2:
            if self._best is not None and not self._saved:
                yield from state.consider(self._best, math.inf)
            yield from Driver.run([driver])
        self._live = None
        self._total.book(0, account.spent - had, sum(account.seconds.values()))
        if driver.error:
            raise PairError(driver.error)
        return state, driver

    def _keep(self, prompt: Prompt) -> None:
        if self._best is None or self._best.tolist() != prompt.tolist():
            self._best = prompt

    def _replay(self, prompt: Prompt) -> Steps[None]:
        """Its verdicts replace the rows' own, unless it serves fewer of the training pairs."""
        claims = (Replay(problem, prompt) for problem in self._problems.values())
        verdicts = yield Parallel(list(map(self._total.confirmed, claims)))
        rows = dict(self._by_pair)
        for name, verdict in zip(self._problems, verdicts, strict=True):
            error = None if math.isfinite(verdict.loss) else "The model's output is not a number."
            rows[name] = rows[name] | {"margin": verdict.margin, "loss": verdict.loss}
            rows[name] |= {"reached": verdict.reached and not error, "error": error}
        if served(rows.values()) >= served(self._by_pair.values()):
            self._by_pair, self._shown = rows, prompt

    def _pose(self, pair: Pair, problem: Problem | PairError) -> Row:
        model = self._runtime.model
        try:
            if isinstance(problem, PairError):
                raise problem
            model.check_fits(problem, self._k)
        except PairError as error:
            return {"state": pair.state, "target": pair.target, "error": str(error)}
        self._problems[pair.pair_id] = problem
        return pair_columns(problem, model)

    def _restore(self, rows: list[Row]) -> None:
        kept = ("reached", "margin", "loss", *("error",) * (not self._shard.retry_errors))
        for row in rows:
            self._total.book(0, row["passes"], row["seconds"])
            if row["pair_id"] in self._problems:
                self._by_pair[row["pair_id"]] |= {name: row[name] for name in kept}
        if rows and rows[0]["prompt_length"] is not None:
            self._shown = prompt_of(rows[0])


def split_by_state(
    pairs: Sequence[Pair], holdout: float, seed: int
) -> tuple[list[Pair], list[Pair]]:
    """The pairs to train on, in a random order, and those to test on. No state is in both."""

    def lot(of: object) -> bytes:
        return sha256(f"{seed}:{of!r}".encode()).digest()

    lots = [lot(pair.state or pair.state_ids or pair.cells or pair.pair_id) for pair in pairs]
    states = sorted(set(lots))
    if holdout and len(states) < 2:
        raise InputError(
            "holdout: all pairs have one state, so none can be held out. Add pairs with other "
            "states, or give --holdout 0."
        )
    held = set(states[: min(max(round(holdout * len(states)), holdout > 0), len(states) - 1)])
    train = [pair for pair, own in zip(pairs, lots, strict=True) if own not in held]
    test = [pair for pair, own in zip(pairs, lots, strict=True) if own in held]
    return sorted(train, key=lambda pair: lot(pair.pair_id)), test
