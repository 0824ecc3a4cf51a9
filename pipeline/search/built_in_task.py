"""What the built-in methods need beyond `Task`. None of it is public."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Ids, Prompt, Tokens
from pipeline.engine.requests import (
    Compute,
    Metric,
    Objective,
    Predict,
    Prediction,
    Score,
    Scores,
    Steps,
    is_tokens,
    unchanged,
)
from pipeline.goals.problem import Problem
from pipeline.search.account import BudgetSpent
from pipeline.search.task import Task
from pipeline.verifier.verdict import Replay

if TYPE_CHECKING:
    from torch import Tensor


SOFT_REACHED = "soft_reached"  # among the notes: the length of the shortest soft prompt that worked


@dataclass(eq=False)
class BuiltInTask(Task):
    rank = Task._rank  # computes a ranking of tokens, and gives the first `top` that are allowed
    expected = Task._expected  # further rows for such a ranking

    def __post_init__(self) -> None:
        state, runtime = self._state, self._runtime
        self.problem, self.tokens = state.evaluator.problem, state.tokens
        self.vocabulary, self.embeddings = runtime.model.vocabulary, runtime.embeddings
        self.ranker = self._table or runtime.embeddings  # that `gradient` suits
        self.rounding = state.evaluator.rounding  # A success by less must be checked alone.
        self.notes = state.notes  # plain values, stored with the pair for a later run to go on from
        self.prefer = state.prefer
        self.every_prompt, self.siblings_successes = state.every_prompt, self._siblings.successes

    def lowering(self, objective: Objective) -> Self:
        return replace(self, _objective=objective)

    def spent_on(self, k: int) -> float:
        """On one of the `lengths`, in this run and in earlier ones."""
        return self._state.account.passes[k] / self._state.account.price

    def spent_earlier(self, k: int) -> float:
        """On one of the `lengths`, before the study was deepened or resumed."""
        return self._state.account.earlier[k] / self._state.account.price

    def banned_rows(self, k: int) -> Tokens:
        """[k, spare]: this pair's own bans in each row, repeated to a width that pairs share."""
        return np.tile(np.resize(self.tokens.banned, self.tokens.spare), (k, 1))

    def best_prompt(self) -> Any:
        """The shortest success, or else the closest miss that was replayed."""
        best = self._state.findings.best()
        return best.prompt.copy() if best else NO_PROMPT

    def closest(self, k: int) -> Any:
        """The best prompt of just `k` tokens that is known, from any run, or None."""
        found = self._state.findings.closest(k)
        return found[1].copy() if found else None

    def score_exactly(self, prompts: Tokens) -> Steps[Scores]:
        """As `score`, but never in a cheaper precision."""
        return self._try(prompts)

    def measure(self, prompts: Tokens, problem: Problem | None = None) -> Steps[Scores]:
        """Scores candidates and claims nothing."""
        if self._afford(len(prompts)) < len(prompts):
            raise BudgetSpent
        request = Score(problem or self.problem, self._checked(prompts), self._objective)
        return (yield from self._state.score(request))

    def propose(self, prompt: Prompt | Tensor, margin: float = math.inf) -> Steps[None]:
        """Has a prompt replayed if its margin says that it works, and else kept if it is close."""
        on_host = (
            self._checked([prompt])[0] if self._takes_tokens else (yield from self.fetch(prompt))
        )
        yield from self._state.consider(on_host, margin)

    def predict(self, prompt: Prompt | Tensor) -> Steps[Prediction]:
        self._afford(1)
        return self._state.ask(Predict(self.problem, prompt), len(prompt))

    def unprompted_way(self) -> Steps[Ids]:
        return self._state.evaluator.unprompted_way(self._state.account)

    def replay_soft(self, vectors: Tensor) -> Steps[None]:
        """Records whether a soft prompt works, in a search whose outcome is a token prompt."""
        self._afford(1)
        claim = Replay(self.problem, (yield from self.fetch(vectors)))
        if (yield from self._state.account.confirmed(claim, len(vectors))).reached:
            self.notes[SOFT_REACHED] = min(self.notes.get(SOFT_REACHED, math.inf), len(vectors))

    def compute(self, function: Callable[..., Any], *rows: Any, **settings: Hashable) -> Steps[Any]:
        """`function(*rows, **settings)` on the device, in one call with other pairs' rows."""
        return self._compute(Compute(function, rows, settings))

    def fetch(self, rows: Any) -> Steps[Any]:
        """A tensor as an array."""
        return self._compute(Compute(unchanged, (rows,), to_host=True))

    def embed(self, prompt: Prompt) -> Steps[Tensor]:
        return self.compute(self.embeddings.of if is_tokens(prompt) else unchanged, prompt)

    def nearest(
        self, vectors: Tensor, top: int, metric: Metric, *expected: Tensor
    ) -> Steps[Tokens]:
        """[vectors, top]: the tokens most like each vector that this pair may use."""
        return self.rank(self.embeddings.nearest, vectors, *expected, top=top, metric=metric)

    def sweep(self, longest: int) -> Steps[None]:
        """Tries every allowed prompt, shortest first. Nothing else proves a pair unreachable."""
        if self._state.findings.get(NO_PROMPT):
            yield from self._state.decide(NO_PROMPT)
        self._state.note_swept(0)
        for k in range(self._state.swept + 1, longest + 1):
            for prompts in self.every_prompt(k):
                if not self.reached(k):
                    yield from self._rule_out(prompts)
                if self.reached(k):  # The chunk is not ticked off, as the success may yet fail.
                    return
            self._state.note_swept(k)

    def _rule_out(self, prompts: Tokens) -> Steps[None]:
        problem = self.problem
        if len(problem.target) > 1 and self._siblings.several and problem.goal.needs_target:
            # Targets of one state share the forward for a first token, which few prompts pass.
            first = yield from self.measure(prompts, problem.saying(problem.target[:1]))
            bar = min(first.margin.max(), -self.rounding)
            prompts = prompts[(first.margin >= bar) | (first.top_token < 0)]
        scores = yield from self._try(prompts, proving=True)
        if not self.reached(prompts.shape[1]) and (scores.top_token < 0).any():
            raise PairError("The model's output is not a number for some prompts. Use fp32.")
