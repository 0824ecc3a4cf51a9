"""The reachable set of a state: a search for prompts after which the model says something new."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import filterfalse
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from pipeline.analysis.charts import Chart, Lines
from pipeline.analysis.rows import ARM, Database, Row, arm_namer
from pipeline.core.errors import InputError, PairError
from pipeline.core.records import NO_PROMPT, Problem, Tokens
from pipeline.core.settings import setting
from pipeline.engine.requests import Predict, Score, Steps
from pipeline.methods.auto.seeds import SeedPrompts
from pipeline.search.prompts import AllowedTokens, TriedPrompts, all_prompts
from pipeline.settings.study import USUAL_LENGTHS, Job, Lengths
from pipeline.workflows.probes.base import Probe, ProbeTask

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
    columns = pa.schema(
        {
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
    )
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
        longest, account = max(self.lengths, default=0), task.account
        task.check_fits(longest)
        account.limit = self.budget
        search, swept = _ReachableSetSearch(task), 0
        yield from search.predict_unprompted()
        while self.method == "auto" and swept < longest and (yield from search.sweep(swept + 1)):
            swept += 1

        sample = search.thompson_sampling if self.method == "auto" else search.random_sampling
        left = [k for k in self.lengths if k > swept]
        for index, k in enumerate(left):
            yield from sample(k, account.spent + account.remaining / (len(left) - index))
        shared = {
            "lengths": [0, *self.lengths],
            "exact_up_to": swept,
            "state_passes": account.spent,
        }
        return [row | shared for row in search.found.values()] or [shared]

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        size = "mean_tokens", "tokens reached from a state"
        plot = Lines(summary, ("k", "k, tokens allowed"), size, arm_namer(summary))
        yield Chart("explore_by_k", "The reachable set's size: a lower bound.", summary, plot)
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
        plot = Lines(rows, ("passes", "passes"), size, arm_namer(rows), steps=True)
        caption = "As the search goes on, shortest prompts first."
        yield Chart("explore_by_passes", caption, rows, plot)


class _ReachableSetSearch:
    """Prompts come shortest first, so the first to reach a token is the shortest found."""

    def __init__(self, task: ProbeTask) -> None:
        self.found: dict[int, Row] = {}
        self._task, self._account, self._rng = task, task.account, task.rng
        vocabulary = task.model.vocabulary
        self._allowed = AllowedTokens(vocabulary.allowed)
        self._problem = task.model.layout.frame(task.ids, [0])
        blank = np.array([[_BLANK]])
        self._seeds = SeedPrompts.of(blank, self._problem, vocabulary, self._allowed, task.rng)
        self._successes: list[Tokens] = []
        self._ranks = NO_PROMPT  # [vocabulary], with no prompt

    def predict_unprompted(self) -> Steps[None]:
        prediction = yield from self._account.ask(Predict(self._problem, NO_PROMPT))
        probabilities = prediction.target[0].cpu().numpy()
        if not np.isfinite(probabilities).all():
            raise PairError("The model's output is not a number. If fp16 overflowed, use bf16.")
        self._ranks = np.argsort(np.argsort(-probabilities, kind="stable"))
        yield from self._verify(NO_PROMPT[None], probabilities.argmax()[None])

    def sweep(self, k: int) -> Steps[bool]:
        """Whether it could afford to try every prompt of `k` tokens, and did."""
        count = int(len(self._allowed) ** k)
        if count + min(count, len(self._ranks)) > self._account.remaining:
            return False
        for prompts in all_prompts(self._allowed.ids, k):
            if len(prompts) > self._account.remaining:
                return False
            yield from self._try(prompts)
        return not self._account.undecided

    def random_sampling(self, k: int, stop: float) -> Steps[None]:
        while count := self._batch_size(stop):
            yield from self._try(self._allowed.draw(self._rng, (count, k)))

    def thompson_sampling(self, k: int, stop: float) -> Steps[None]:
        """Puts unreached tokens in prompts, and picks each prompt's pattern by Thompson sampling.

        A pattern's chance of giving a new token has a beta posterior, from its wins and losses.
        """
        wins, losses = np.ones((2, _PATTERNS + 1))
        unreached, tried = self._unreached(), TriedPrompts()
        while count := self._batch_size(stop):
            patterns = self._rng.beta(wins, losses, (count, len(wins))).argmax(1)
            prompts = self._propose(patterns, np.fromiter(unreached, np.int64, count), k)
            won = np.zeros(count, bool)
            if new := tried.new_rows(prompts):
                won[new] = yield from self._try(prompts[new])
            else:
                yield from self.random_sampling(k, min(stop, self._account.spent + 2 * count))
            wins, losses = (
                1 + _DISCOUNT * (record - 1) + np.bincount(patterns, outcome, len(record))
                for record, outcome in ((wins, won), (losses, ~won))
            )

    def _unreached(self) -> Iterator[int]:
        """Tokens that are not yet reached, the likeliest first, round and round."""
        allowed = self._allowed.ids
        ranked = allowed[np.argsort(self._ranks[allowed])].tolist()
        while True:
            yield from list(filterfalse(self.found.__contains__, ranked)) or ranked

    def _propose(self, patterns: Tokens, tokens: Tokens, k: int) -> Tokens:
        seeds = self._seeds.of_length(k)
        prompts = seeds[patterns % len(seeds)]
        if self._successes and len(rows := np.flatnonzero(patterns == _PATTERNS)):
            chosen = self._rng.integers(len(self._successes), size=len(rows))
            prompts[rows] = [np.resize(self._successes[index], k) for index in chosen]
            prompts[rows, self._rng.integers(k, size=len(rows))] = _BLANK
        return np.where(prompts == _BLANK, tokens[:, None], prompts)

    def _batch_size(self, stop: float) -> int:
        """How many prompts to score, if each may need a replay."""
        return max(min(_BATCH, math.floor((stop - self._account.spent) / 2)), 0)

    def _try(self, prompts: Tokens) -> Steps[Any]:
        """Whether each prompt gave a token that is new."""
        scores = yield from self._account.ask(Score(self._problem, prompts))
        return (yield from self._verify(prompts, scores.top_token))

    def _verify(self, prompts: Tokens, tokens: Tokens) -> Steps[Any]:
        """Replays a prompt for each new token, and another where that one does not hold."""
        from pipeline.verifier.replay import Replay  # which imports torch

        untried, won = tokens >= 0, np.zeros(len(tokens), bool)
        while True:
            rows = np.flatnonzero(untried & ~np.isin(tokens, list(self.found)))
            rows = rows[np.unique(tokens[rows], return_index=True)[1]]
            if not 0 < len(rows) <= self._account.remaining:
                self._account.undecided += len(rows)
                return won
            untried[rows] = False
            claims = [
                Replay(replace(self._problem, target=(int(tokens[row]),)), prompts[row])
                for row in rows
            ]
            verdicts = yield from self._account.replay_together(claims)
            for row, claim, from_batch in zip(rows, claims, verdicts, strict=True):
                verdict = yield from self._account.confirm(claim, from_batch)
                if verdict and verdict.reached:
                    won[row] = True
                    self._record(claim.problem, prompts[row], verdict.margin)

    def _record(self, problem: Problem, prompt: Tokens, margin: float) -> None:
        model, (token,) = self._task.model, problem.target
        self.found[token] = {
            "state_ids": self._task.ids,
            "token": model.layout.target_text(problem),
            "token_id": token,
            "k": len(prompt),
            "prompt": model.vocabulary.decode(prompt),
            "prompt_ids": prompt.tolist(),
            "margin": margin,
            "base_rank": int(self._ranks[token]),
            "passes_to_reach": self._account.spent,
        }
        if len(prompt):
            self._successes.append(prompt)
