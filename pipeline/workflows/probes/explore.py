"""`reach explore`: the tokens that prompts can make a model say after a state.

The search has an evaluator for which any new token wins, and two methods. Prompts come shortest
first, so the first to reach a token is the shortest found.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from pipeline.analysis.charts import Chart
from pipeline.analysis.rows import ARM, Database, Row
from pipeline.core.errors import InputError, PairError
from pipeline.core.records import NO_PROMPT, Floats, Tokens
from pipeline.core.settings import setting
from pipeline.engine.requests import Parallel, Predict, Score, Scores, Steps
from pipeline.methods.auto.seeds import SeedPrompts
from pipeline.search.account import Account, BudgetSpent
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.evaluator import Evaluator
from pipeline.search.method import BuiltIn
from pipeline.search.prompts import AllowedTokens, TriedPrompts
from pipeline.search.state import SearchState
from pipeline.settings.study import USUAL_LENGTHS, Job, Lengths
from pipeline.verifier.verdict import Replay, Verdict
from pipeline.workflows.probes.base import Probe, ProbeTask, line_chart

if TYPE_CHECKING:
    from pipeline.models.source import ModelInfo

_BATCH = 32
_BLANK = -1  # in a pattern, where the token to be reached goes
_PATTERNS = 6  # of seed prompts. One more pattern changes a token of a prompt that worked.
_DISCOUNT = 0.95  # of the wins and losses in each round, since the easy tokens run out


class Explore(Probe):
    """Map the tokens that prompts can make a model say after a state."""

    method: Literal["auto", "random"] = setting("auto", "auto (the default), or random prompts.")
    lengths: Lengths = setting(USUAL_LENGTHS, "Prompt lengths. Default: 1,2,3,4,6,8,10.")
    budget: Annotated[int, Field(ge=2)] = setting(5000, "For each state. Default: 5000.")

    table = "explore"
    title = "Reachable sets"
    text_column = "state"
    columns: ClassVar = {
        "state_ids": pa.list_(pa.int32()),
        "token": pa.string(),
        "token_id": pa.int32(),
        "k": pa.int32(),
        "prompt": pa.string(),
        "prompt_ids": pa.list_(pa.int32()),
        "margin": pa.float64(),
        "base_rank": pa.int32(),
        "passes_to_reach": pa.float64(),
        "lengths": pa.list_(pa.int32()),
        "exact_up_to": pa.int32(),
        "state_passes": pa.float64(),
    }
    summary = f"""
        WITH found AS (
            SELECT {ARM}, state_id, unnest(lengths) AS within, k, state_passes FROM explore
        ), sizes AS (
            SELECT {ARM}, within, state_id, count(*) FILTER (k <= within) AS tokens,
                max(state_passes) AS passes
            FROM found GROUP BY ALL
        )
        SELECT {ARM}, within AS k, count(*) AS states, avg(tokens) AS mean_tokens,
            min(tokens) AS fewest, max(tokens) AS most, avg(passes) AS passes_a_state
        FROM sizes GROUP BY ALL ORDER BY ALL"""

    def label(self, job: Job) -> str:
        return f"{self.method} seed={job.seed}" if job.seed else self.method

    def check(self, model: "ModelInfo") -> None:
        if columns := model.layout.framing.named_columns:
            raise InputError(
                f"`reach explore` reads only states, so it cannot fill {{{columns[0]}}}. Write "
                "that text out."
            )

    def run(self, task: ProbeTask) -> Steps[list[Row]]:
        from pipeline.search.driver import Driver  # which imports torch

        task.check_fits(max(self.lengths, default=0))
        task.account.allow(self.budget)
        tokens = AnyNewToken(task)
        state = SearchState(tokens, task.account, AllowedTokens(task.model.vocabulary.allowed))
        with suppress(BudgetSpent):
            yield from tokens.predict_unprompted(task.account)
        method = Thompson(tokens=tokens) if self.method == "auto" else Uniform()
        driver = Driver(task.runtime, method, state, self.lengths, task.rng)
        yield from Driver.run([driver])
        if driver.error:
            raise PairError(driver.error)
        shared: Row = {"lengths": [0, *self.lengths], "exact_up_to": max(state.swept, 0)}
        shared["state_passes"] = task.account.spent
        return [row | shared for row in tokens.found.values()] or [shared]

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        size = "mean_tokens", "tokens reached from a state"
        caption = "The reachable set's size: a lower bound."
        yield line_chart("explore_by_k", caption, summary, ("k", "k, tokens allowed"), size)
        rows = database.rows(
            f"""WITH arms AS (
                SELECT {ARM}, count(DISTINCT state_id) AS states, max(state_passes) AS most
                FROM explore WHERE error IS NULL GROUP BY ALL
            ), found AS (
                SELECT {ARM}, states, ceil(passes_to_reach / most * 100) * most / 100 AS passes,
                    count(token_id) AS tokens
                FROM explore JOIN arms USING ({ARM}) WHERE error IS NULL GROUP BY ALL
            )
            SELECT {ARM}, passes,
                sum(tokens) OVER (PARTITION BY {ARM} ORDER BY passes) / states AS mean_tokens
            FROM found ORDER BY ALL"""
        )
        caption = "As the search goes on, shortest prompts first."
        yield line_chart("explore_by_passes", caption, rows, ("passes", "passes"), size, steps=True)


class AnyNewToken(Evaluator):
    """A prompt's loss is 0 if it gave a new token, which is replayed and kept here, and else 1. No
    margin is above 0, since no one prompt ends the search.
    """

    def __init__(self, task: ProbeTask) -> None:
        problem = task.model.layout.frame(task.ids, [0])
        super().__init__(problem, task.runtime.rounding(problem))
        self.proving = False  # whether every token that a prompt may give must be found
        self.found: dict[int, Row] = {}
        self.prompts: list[Tokens] = []  # that worked
        self.ranks = NO_PROMPT  # [vocabulary], with no prompt
        self._model, self._state_ids = task.model, task.ids

    def predict_unprompted(self, account: Account) -> Steps[None]:
        odds = yield from self._predicted(account, NO_PROMPT)
        self.ranks = np.argsort(np.argsort(-odds, kind="stable"))
        yield from self._settle(account, NO_PROMPT, odds)

    def ask(self, account: Account, request: Any, k: int) -> Steps[Any]:
        return self._score(account, request) if isinstance(request, Score) else account.ask(request)

    def _score(self, account: Account, request: Score) -> Steps[Scores]:
        """Replays a prompt for each new token, and another where that one does not hold."""
        scores: Scores = yield from account.ask(request)
        tokens = scores.top_token
        untried, loss = tokens >= 0, np.ones(len(tokens), np.float32)
        while len(rows := np.flatnonzero(untried & ~np.isin(tokens, list(self.found)))):
            rows = rows[np.unique(tokens[rows], return_index=True)[1]]
            if len(rows) > account.affordable:
                raise BudgetSpent
            untried[rows] = False
            saying = self.problem.saying
            claims = [Replay(saying((int(tokens[n]),)), request.prompts[n]) for n in rows]
            verdicts = yield Parallel(list(map(account.ask, claims)))
            for row, claim, verdict in zip(rows, claims, verdicts, strict=True):
                verdict = yield from account.decided(claim, verdict)
                loss[row] = not self._keep(claim, verdict, account)
        for prompt in request.prompts[(scores.lead <= self.rounding) & self.proving]:
            yield from self._settle(account, prompt, (yield from self._predicted(account, prompt)))
        return Scores(loss, np.full_like(loss, -np.inf), tokens, scores.lead)

    def _predicted(self, account: Account, prompt: Tokens) -> Steps[Floats]:
        if account.affordable < 1:
            raise BudgetSpent
        prediction = yield from account.ask(Predict(self.problem, prompt))
        odds: Floats = prediction.target[0].cpu().numpy()
        if not np.isfinite(odds).all():
            raise PairError("The model's output is not a number. If fp16 overflowed, use bf16.")
        return odds

    def _settle(self, account: Account, prompt: Tokens, odds: Floats) -> Steps[None]:
        """Replays the new tokens that rounding may have put behind the engine's first choice."""
        near = np.flatnonzero(odds >= odds.max() * math.exp(-self.rounding))
        for token in filterfalse(self.found.__contains__, near[np.argsort(-odds[near])].tolist()):
            if account.affordable < 1:
                raise BudgetSpent
            claim = Replay(self.problem.saying((token,)), prompt, alone=account.affordable < 2)
            verdict = yield from account.decided(claim, (yield from account.ask(claim)))
            if self._keep(claim, verdict, account):
                return

    def _keep(self, claim: Replay, verdict: Verdict, account: Account) -> bool:
        if verdict.reached:
            (token,), prompt = claim.problem.target, claim.prompt.astype(np.int64)
            self.prompts += [prompt] * bool(len(prompt))
            self.found[token] = {
                "state_ids": self._state_ids,
                "token": self._model.layout.target_text(claim.problem),
                "token_id": token,
                "k": len(prompt),
                "prompt": self._model.layout.prompt_text(self.problem, prompt.tolist()),
                "prompt_ids": prompt.tolist(),
                "margin": verdict.margin,
                "base_rank": int(self.ranks[token]),
                "passes_to_reach": account.spent,
            }
        return verdict.reached


class Uniform(BuiltIn):
    """The control: random prompts, with the budget split evenly among the lengths."""

    def search(self, task: BuiltInTask) -> Steps[None]:
        for k, stop in _shares(task, task.lengths):
            yield from _draw(task, k, stop)


class Thompson(BuiltIn):
    """Sweeps the lengths that it can afford to. At the others it puts unreached tokens in prompts,
    and picks each prompt's pattern by Thompson sampling: a pattern's chance of giving a new token
    has a beta posterior, from its wins and losses.
    """

    tokens: Any  # the `AnyNewToken` that judges it

    def search(self, task: BuiltInTask) -> Steps[None]:
        blank, swept = np.array([[_BLANK]]), 0
        seeds = SeedPrompts.of(blank, task.problem, task.vocabulary, task.tokens, task.rng)
        self.tokens.proving = True
        while swept < task.lengths[-1] and self._can_sweep(task, swept + 1):
            yield from task.sweep(swept := swept + 1)
        self.tokens.proving = False
        for k, stop in _shares(task, [k for k in task.lengths if k > swept]):
            yield from self._sample(task, seeds.of_length(k), stop)

    def _can_sweep(self, task: BuiltInTask, k: int) -> bool:
        count = int(len(task.tokens) ** k)
        return count + min(count, len(self.tokens.ranks)) <= task.budget - task.spent

    def _sample(self, task: BuiltInTask, seeds: Tokens, stop: float) -> Steps[None]:
        wins, losses = np.ones((2, _PATTERNS + 1))
        unreached, tried = self._unreached(task.allowed), TriedPrompts()
        while count := _batch_size(task, stop):
            patterns = task.rng.beta(wins, losses, (count, len(wins))).argmax(1)
            prompts = self._fill(task.rng, seeds, patterns, np.fromiter(unreached, np.int64, count))
            won = np.zeros(count, bool)
            if new := tried.new_rows(prompts):
                won[new] = (yield from task.score(prompts[new])).loss == 0
            else:
                yield from _draw(task, seeds.shape[1], min(stop, task.spent + 2 * count))
            wins, losses = (
                1 + _DISCOUNT * (record - 1) + np.bincount(patterns, outcome, len(record))
                for record, outcome in ((wins, won), (losses, ~won))
            )

    def _unreached(self, allowed: Tokens) -> Iterator[int]:
        """Tokens that are not yet reached, the likeliest first, round and round."""
        ranked = allowed[np.argsort(self.tokens.ranks[allowed])].tolist()
        while True:
            yield from list(filterfalse(self.tokens.found.__contains__, ranked)) or ranked

    def _fill(
        self, rng: np.random.Generator, seeds: Tokens, patterns: Tokens, tokens: Tokens
    ) -> Tokens:
        prompts, worked, k = seeds[patterns % len(seeds)], self.tokens.prompts, seeds.shape[1]
        if worked and len(rows := np.flatnonzero(patterns == _PATTERNS)):
            prompts[rows] = [
                np.resize(worked[n], k) for n in rng.integers(len(worked), size=len(rows))
            ]
            prompts[rows, rng.integers(k, size=len(rows))] = _BLANK
        return np.where(prompts == _BLANK, tokens[:, None], prompts)


def _shares(task: BuiltInTask, lengths: Sequence[int]) -> Iterator[tuple[int, float]]:
    """Each length, with what may have been spent when it ends."""
    for index, k in enumerate(lengths):
        yield k, task.spent + (task.budget - task.spent) / (len(lengths) - index)


def _draw(task: BuiltInTask, k: int, stop: float) -> Steps[None]:
    while count := _batch_size(task, stop):
        yield from task.score(task.random_prompts(count, k))


def _batch_size(task: BuiltInTask, stop: float) -> int:
    """How many prompts to score, if each may need a replay."""
    return max(min(_BATCH, math.floor((stop - task.spent) / 2)), 0)
