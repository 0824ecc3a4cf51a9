"""One pair as a method sees it. docs/python.md explains every public member of `Task`."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.errors import PairError
from pipeline.core.records import Tokens
from pipeline.engine.requests import (
    GRADIENT_PASSES,
    Compute,
    Gradient,
    GradientResult,
    Objective,
    Predict,
    Score,
    Scores,
    Steps,
    is_tokens,
    reads_prompt,
    unchanged,
)
from pipeline.search.account import BudgetSpent
from pipeline.search.siblings import Siblings
from pipeline.search.state import SearchState

if TYPE_CHECKING:  # These import torch, which checking a study's settings must not wait for.
    from torch import Tensor

    from pipeline.engine.attention_table import AttentionTable
    from pipeline.runtime.runtime import Runtime


@dataclass(eq=False)
class Task:
    """Whatever gives `Steps` is used with `yield from`. Costs are counted in prompts: where one
    takes several passes, as with several answers, the budget is so many times smaller.
    """

    lengths: tuple[int, ...]  # ascending, without 0
    rng: np.random.Generator
    _state: SearchState
    _runtime: Runtime
    _objective: Objective
    _takes_tokens: bool  # whether its prompts are tokens, and not vectors
    _screens: bool  # whether `score` and `gradient` may use a cheaper precision
    _siblings: Siblings
    _table: AttentionTable | None  # in whose coordinates gradients are given, if any

    @property
    def state_ids(self) -> Tokens:
        return np.array(self._state.evaluator.problem.state, np.int64)

    @property
    def target_ids(self) -> Tokens:
        return np.array(self._state.evaluator.problem.target, np.int64)

    @property
    def budget(self) -> float:
        return self._state.account.budget / self._state.account.price

    @property
    def spent(self) -> float:
        return self._state.account.spent / self._state.account.price

    @property
    def allowed(self) -> Tokens:
        """The tokens that a prompt may hold, ascending."""
        return self._state.tokens.ids

    def allows(self, tokens: Tokens) -> Any:
        """A boolean for each token."""
        return self._state.tokens.contain(tokens)

    def reached(self, k: int) -> bool:
        return self._state.findings.shortest <= k

    def share(self, k: int) -> float:
        """What length `k` may spend, if it and the longer lengths split the rest evenly.

        This is water-filling: what earlier runs gave each of them counts towards its share.
        """
        account = self._state.account
        had = [account.earlier[each] / account.price for each in self.lengths if each >= k]
        levels = ((account.affordable + sum(sorted(had)[:n])) / n for n in range(1, len(had) + 1))
        return min(levels) - had[0]

    def random_prompts(self, count: int, k: int) -> Tokens:
        return self._state.tokens.draw(self.rng, (count, k))

    def score(self, prompts: Any) -> Steps[Scores]:
        """Scores [candidates, k] prompts. Any that works, for this pair or another of its state,
        is replayed and counts.
        """
        return self._try(prompts, screening=self._screens)

    def gradient(self, prompt: Any, spelling: Tokens | None = None) -> Steps[GradientResult]:
        """The objective's gradient at the prompt's embeddings, or at [k, width] vectors.

        `spelling` is the tokens that vectors are taken for, where their fluency matters.
        """
        state = self._state
        if isinstance(prompt, list | tuple) or is_tokens(prompt):
            (prompt,) = self._checked([prompt])
        if state.account.affordable < GRADIENT_PASSES:
            raise BudgetSpent
        problem, objective = state.evaluator.problem, self._objective
        request = Gradient(problem, prompt, objective, spelling, self._screens, self._table)
        result: GradientResult = yield from state.ask(request, len(prompt))
        if is_tokens(prompt) == self._takes_tokens:
            state.note_progress(len(prompt), result.loss, result.margin)
        if result.finite:
            return result
        if not is_tokens(prompt):
            raise PairError("The gradient is not a number. If fp16 overflowed, use bf16 or fp32.")
        # A token search loses only its guidance for one step.
        noise = self.rng.standard_normal(result.gradient.shape, np.float32)
        return replace(result, gradient=(yield from self._compute(Compute(unchanged, (noise,)))))

    def promising_tokens(self, prompt: Tokens, top: int) -> Steps[Tokens]:
        """[k, top]: for each position, the tokens that the gradient says lower the loss most."""
        result = yield from self.gradient(prompt)
        rows = result.gradient, *(yield from self._expected(prompt))
        return (yield from self._rank(self._runtime.embeddings.downhill, *rows, top=top))

    def _expected(self, prompt: Any) -> Steps[tuple[Tensor, ...]]:
        """If the prompt's likelihood counts, the [k, vocabulary] probabilities within it."""
        state, problem = self._state, self._state.evaluator.problem
        if not reads_prompt(problem, self._objective) or state.account.affordable < 2:
            return ()
        return ((yield from state.ask(Predict(problem, np.asarray(prompt)), len(prompt))).prompt,)

    def _try(
        self, prompts: Any, *, screening: bool = False, proving: bool = False
    ) -> Steps[Scores]:
        """For `proving`, the verifier also decides every candidate that rounding may have cost."""
        state, problem, prompts = self._state, self._state.evaluator.problem, self._checked(prompts)
        affordable, k = prompts[: self._afford(len(prompts))], prompts.shape[1]
        request = Score(problem, affordable, self._objective, screening)
        scores, shortest = (yield from state.score(request)), state.findings.shortest
        bar = -state.evaluator.rounding if proving else 0.0
        hopeful = max(np.count_nonzero(scores.margin > bar), 1)
        for row in np.argsort(-scores.margin, kind="stable")[:hopeful]:
            if proving and scores.margin[row] > bar:
                yield from state.decide(affordable[row])
            else:
                yield from state.consider(affordable[row], float(scores.margin[row]))
            if self.reached(k):
                break
        self._siblings.tell(state, affordable, scores.top_token)
        yield from state.consider_suggestions()
        if state.findings.shortest < shortest:
            self._siblings.note_success(state)
        if len(affordable) < len(prompts):
            raise BudgetSpent
        return scores

    def _rank(
        self, function: Callable[..., Tensor], *rows: Any, top: int, **settings: Hashable
    ) -> Steps[Tokens]:
        tokens = self._state.tokens
        settings["top"] = top + tokens.spare
        ranked = yield from self._compute(Compute(function, rows, settings, to_host=True))
        return tokens.first(ranked, top)

    def _compute(self, request: Compute) -> Steps[Any]:
        return self._state.ask(request, min(len(request.rows[0]), self.lengths[-1]))

    def _checked(self, prompts: Any) -> Tokens:
        if not self._takes_tokens:
            raise ValueError("a search for soft prompts cannot try tokens")
        return self._state.tokens.checked(prompts, self.lengths[-1])

    def _afford(self, candidates: int) -> int:
        if (affordable := self._state.account.affordable) < 1:
            raise BudgetSpent
        return math.floor(min(candidates, affordable))
