"""One pair's search: what comes before its method runs and after, and its rows at any moment."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Prompt, is_soft
from pipeline.engine.requests import NextRound, Steps
from pipeline.goals.problem import Problem
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account, spare_for
from pipeline.search.built_in_task import SOFT_REACHED
from pipeline.search.driver import Driver, own_generator
from pipeline.search.evaluator import Evaluator
from pipeline.search.findings import Trace
from pipeline.search.method import Search
from pipeline.search.prompts import PromptKey, key_of
from pipeline.search.resumable import Resumable, Rows
from pipeline.search.rows import (
    Row,
    arm_columns,
    pair_columns,
    prompt_of,
    restore,
    token_columns,
    verdict_columns,
)
from pipeline.search.state import SearchState
from pipeline.store.due import Bookmark, Due, work_due
from pipeline.store.kinds.outcomes import TRACES
from pipeline.store.legacy import undoubted
from pipeline.store.shard_state import ShardState
from pipeline.verifier.verdict import Replay, Write


class OnePair(Evaluator):
    """It also knows whether a prompt works when it is typed as text."""

    def __init__(self, runtime: Runtime, problem: Problem, typed_only: bool) -> None:
        super().__init__(problem, runtime.rounding(problem))
        self.replays, self.typed_only, self._model = 1 + typed_only, typed_only, runtime.model
        self.as_text: dict[PromptKey, bool] = {}

    def admits(self, account: Account, prompt: Prompt) -> Steps[bool]:
        if not self.typed_only or not len(prompt):
            return True
        return (yield from self.holds_as_text(account, prompt))

    def holds_as_text(self, account: Account, prompt: Prompt) -> Steps[bool]:
        if (key := key_of(prompt)) not in self.as_text:
            problem, tokens, layout = self.problem, prompt.tolist(), self._model.layout
            typed = layout.typed(problem, layout.prompt_text(problem, tokens))
            holds = typed.after == (*problem.before, *tokens, *problem.after)
            if not holds and typed.after and account.has_a_prompt_left:
                with suppress(PairError):
                    self._model.check_fits(typed, 0)
                    claim = Replay(typed, NO_PROMPT)  # Its ids have met any limit on perplexity.
                    holds = (yield from account.confirmed(claim, len(prompt))).reached
            self.as_text[key] = holds
        return self.as_text[key]


class PairSearch(Resumable):
    def __init__(
        self, runtime: Runtime, search: Search, name: str, problem: Problem, shard: ShardState
    ) -> None:
        super().__init__(name, shard)
        self._search, self._model, self.problem = search, runtime.model, problem
        self._table, notes = shard.kind.name, self._notes
        rows = undoubted(self._rows, notes)
        self._stored = {row["k"]: row for row in rows}
        self._writes_output = shard.columns is None or "base_output" in shard.columns
        self._base_output = rows[0].get("base_output") if rows else None
        self._paid_for_output = False

        takes_tokens = search.method.prompt_kind == "tokens"
        self._pair = pair = OnePair(runtime, problem, search.typed_only and takes_tokens)
        account = Account((0, *search.depth.lengths), problem.price, spare_for(search.goal))
        tokens = search.allowed_tokens(runtime.model.vocabulary, problem.accepted)
        self._state = state = SearchState(pair, account, tokens, Trace() if search.trace else None)
        restore(state, rows, notes)
        for row in rows:
            if row["reached"] and row["reached_as_text"] is not None:
                pair.as_text.setdefault(key_of(prompt_of(row)), row["reached_as_text"])
        for point in shard.rows_of(name, TRACES):
            if state.trace and point["passes"] <= account.spent:  # A kill may leave later ones.
                state.trace.add(point["k"], point["passes"], point["loss"], point["margin"])

        closing = search.closing_replays * account.price
        due = work_due(search.depth, self._earlier, shard.retry_errors, rows, closing)
        self._due = due or Due((), 0)
        account.allow(self._due.budget, search.closing_replays)
        self._too_long = {k: why for k in account.ks if (why := self._misfit(k))}
        if 0 in self._too_long:  # The longest length says how much shorter the state must be.
            self._too_long = dict.fromkeys(account.ks, self._too_long[account.ks[-1]])
        reached = (k for k in search.depth.lengths if k >= state.findings.shortest)
        lengths = tuple(k for k in (*self._due.lengths, *reached) if k not in self._too_long)
        # A search that goes on must not draw again what it has tried.
        rng = own_generator(
            search.seed, f"{name}, after {account.spent:.0f}" if account.spent else name
        )
        pruned = bool(self._earlier and (self._earlier.final or "pruned" in notes))
        table = search.table(runtime)
        self.driver = Driver(
            runtime, search.method, state, lengths, rng, pruned=pruned, table=table
        )
        self.driver.error = shard.failure
        self.load = search.method.step_width() * account.price * problem.length(account.ks[-1])

    @property
    def is_due(self) -> bool:
        return self._due.budget > 0 and not self.driver.error

    @property
    def has_news(self) -> bool:
        spent_before = sum(row["passes"] for row in self._stored.values())
        has_base = self._state.findings.confirmed().get(NO_PROMPT) is not None
        return has_base and self._state.account.spent > spent_before

    def open(self) -> Steps[None]:
        """Replays the empty prompt, and types any stored success whose row is in doubt."""
        state, account = self._state, self._state.account
        self._model.check_fits(self.problem, 0)
        account.book(0, self.problem.reference is not None)
        stored = state.findings.best()
        if (
            stored
            and stored.verdict.reached
            and not (yield from self._pair.admits(account, stored.prompt))
        ):
            state.findings.withdraw(stored.prompt)
        if state.findings.get(NO_PROMPT):
            return
        if account.affordable < 2:
            least = round(account.budget + (2 - account.affordable) * account.price)
            raise PairError(
                f"One prompt takes {account.price} passes with this pair's answers, so the budget "
                f"must be at least {least}."
            )
        yield from state.replay(NO_PROMPT)
        if not (base := state.findings.get(NO_PROMPT)):
            raise PairError(
                f"The model's output is not a number in {self._model.precision}. "
                "If that is an overflow, bf16 or fp32 avoids it."
            )
        if base.verdict.written:
            self._set_base_output(base.verdict.written)
        elif self._writes_output and account.affordable >= 2:
            self._paid_for_output = True
            account.book(0, 1)

    def close(self) -> Steps[None]:
        """Replays the closest misses, and then the shortest success as text."""
        state, account = self._state, self._state.account
        if self.driver.error is None:
            account.allow(account.budget, reserve=not self._pair.typed_only)
            with suppress(PairError):  # A row then keeps a miss that was replayed before.
                if misses := self._closer_misses():
                    yield NextRound()
                    yield from state.replay_together(misses)
                    yield from state.confirm()
        account.allow(account.budget)
        best = state.findings.confirmed().best()
        if best and best.verdict.reached and self._search.method.prompt_kind == "tokens":
            yield NextRound()
            yield from self._pair.holds_as_text(account, best.prompt)

    def write_base_output(self) -> Steps[None]:
        """Where the replay did not show it. That takes a forward for each token, so a shard asks
        for all of its pairs at once, and `open` has set the pass aside.
        """
        if self._paid_for_output:
            with suppress(PairError):
                reply = yield Write(self.problem)
                self._state.account.book(0, 0, reply.seconds)
                self._set_base_output(reply.answer)

    def saved(self, *, unfinished: bool) -> tuple[dict[str, Rows], Bookmark]:
        names = arm_columns(self._search, self._model) | {"pair_id": self.name}
        tables = {self._table: [names | row for row in self._outcomes()]}
        if trace := self._state.trace:
            tables[TRACES.name] = [names | {"k": k} | point._asdict() for k, point in trace]
        return tables, self._mark(tables[self._table], unfinished=unfinished)

    def _outcomes(self) -> Iterator[Row]:
        state, model, problem = self._state, self._model, self.problem
        findings, account = state.findings.confirmed(), state.account
        base, reached_after = findings.get(NO_PROMPT), findings.passes_to_reach()
        shared = pair_columns(problem, model) | {"base_output": self._base_output}
        if base:
            shared |= {"base_rank": base.verdict.rank, "base_loss": base.verdict.loss}
        shown, columns = None, {}
        for k in account.ks:
            row = shared | {"k": k, "passes": account.passes[k], "seconds": account.seconds[k]}
            row |= self._status(k, reached=findings.shortest <= k, has_base=base is not None)
            if finding := findings.best(k):
                row["passes_to_reach"] = min(
                    (at for length, at in reached_after.items() if length <= k), default=None
                )
                if self._search.method.projects:
                    soft = state.notes.get(SOFT_REACHED, math.inf)
                    row["soft_reached"] = findings.shortest == 0 or soft <= k
            if finding and finding is not shown:
                shown, columns = finding, verdict_columns(finding, problem, model)
                if self._search.method.prompt_kind == "tokens":
                    columns |= token_columns(finding, problem, model)
                    # Null only on the row of an unfinished search, which has yet to try it.
                    as_text = self._pair.as_text.get(key_of(finding.prompt))
                    columns["reached_as_text"] = finding.verdict.reached and as_text
                elif finding.verdict.reached and is_soft(finding.prompt):
                    row["prompt_embeddings"] = finding.prompt.tolist()  # on its first row alone
            yield row | columns

    def _mark(self, rows: Sequence[Row], *, unfinished: bool) -> Bookmark:
        findings, earlier, depth = (
            self._state.findings.confirmed(),
            self._earlier,
            self._search.depth,
        )
        left = {r["k"] for r in rows if r["status"] == "not_found" and r["k"] and not r["error"]}
        if self.driver.exhausted:
            left.difference_update(self._due.lengths)
        was_final = bool(earlier and earlier.final) and left.isdisjoint(self._due.lengths)
        final = self.driver.pruned and (was_final or not left) and not unfinished
        failed = any(row["error"] and row["error"] != self._too_long.get(row["k"]) for row in rows)
        missed = range(1, int(min(findings.shortest, max(depth.lengths, default=0) + 1)))
        notes = self._state.saved(missed) | (self._due.noted(depth) if unfinished else {})
        notes["pruned"] = self.driver.pruned and 1 < findings.shortest < math.inf and not final
        # The rows give these for the study's own lengths, and another length may be added.
        notes["reached"] = [
            e for e in findings.passes_to_reach().items() if e[0] not in self._state.account.ks
        ]
        return self._bookmark(depth, notes, final=final, failed=failed, unfinished=unfinished)

    def _status(self, k: int, *, reached: bool, has_base: bool) -> Row:
        """An error concerns only the lengths that were searched, and undoes no stored miss."""
        if reached or k <= self._state.swept:
            return {
                "status": "reached" if reached else "unreachable",
                "reached": reached,
                "error": None,
            }
        stored = self._stored.get(k, {})
        is_searched = k in self._due.lengths or (k == 0 and self._due.budget > 0)
        error = self.driver.error if is_searched else stored.get("error")
        if k == 0 and has_base:
            error = None
        error = self._too_long.get(k, error)
        is_miss = not error or stored.get("status") == "not_found"
        return {"status": "not_found" if is_miss else "error", "reached": False, "error": error}

    def _misfit(self, k: int) -> str | None:
        try:
            self._model.check_fits(self.problem, k)
        except PairError as error:
            return str(error)
        return None

    def _closer_misses(self) -> list[Prompt]:
        """For each row that is not reached, any prompt that comes nearer than what it has."""
        findings, account = self._state.findings, self._state.account
        misses, bar = [], -math.inf
        for shorter, k in pairwise(k for k in account.ks if k < findings.shortest):
            best, scored = findings.best(k), findings.closest_scored(range(shorter + 1, k + 1))
            bar = max(bar, best.verdict.surplus if best else bar)
            if scored and scored[0] > bar and not self._state.has_replayed(scored[1]):
                bar = scored[0]
                misses.append(scored[1])
        return misses[: int(min(max(account.affordable, 0), len(misses)))]

    def _set_base_output(self, written: Sequence[int]) -> None:
        ends = (n for n, token in enumerate(written, 1) if token in self._model.vocabulary.ends)
        said = self.problem.saying(tuple(written[: next(ends, None)]))
        self._base_output = self._model.layout.target_text(said)
