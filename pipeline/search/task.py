"""One pair as a method sees it: what it may ask, within what budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.errors import PairError
from pipeline.core.records import Problem, Prompt, Tokens
from pipeline.engine.requests import (
    GRADIENT_PASSES,
    Compute,
    Gradient,
    GradientResult,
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
from pipeline.search.prompts import SWEEP_CHUNK, AllowedTokens, key_of, numbered_prompts

if TYPE_CHECKING:  # These import torch, which checking a study's settings must not wait for.
    from torch import Tensor

    from pipeline.engine.embeddings import Embeddings
    from pipeline.models.vocabulary import Vocabulary
    from pipeline.search.state import SearchState

_SCREENING_ROUNDING = 0.5  # a generous bound on how far a cheaper precision moves a margin


class BudgetSpent(Exception):
    """Ends a search, wherever in its method the budget runs out."""


@dataclass(eq=False)
class Task:
    """A method's view of one pair. docs/python.md lists the part of it that is public.

    Whatever gives `Steps` is used with `yield from`. Costs are counted in prompts: where one
    takes several passes, as with several answers, the budget is so many times smaller.
    """

    _state: SearchState
    _siblings: dict[int, list[Task]]  # the state's pairs with a target of one token, by that token
    vocabulary: Vocabulary
    tokens: AllowedTokens
    embeddings: Embeddings
    objective: Objective
    rng: np.random.Generator
    rounding: float  # how far the engine's margin may be from the verifier's
    shares_state: bool  # with another pair of the shard
    screening: bool  # whether `score` may use a cheaper precision

    @property
    def problem(self) -> Problem:
        return self._state.problem

    @property
    def state_ids(self) -> Tokens:
        return np.array(self.problem.state, np.int64)

    @property
    def target_ids(self) -> Tokens:
        return np.array(self.problem.target, np.int64)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        """The study's prompt lengths, ascending, without 0."""
        return self._state.ks[1:]

    @property
    def budget(self) -> float:
        return self._state.budget / self._state.price

    @property
    def spent(self) -> float:
        return self._state.spent / self._state.price

    def spent_on(self, k: int) -> float:
        """On one of the `lengths`, in this run and in earlier ones."""
        return self._state.costs[self._state.ks.index(k)].passes / self._state.price

    def spent_earlier(self, k: int) -> float:
        """On one of the `lengths`, before the study was deepened or resumed."""
        return self._state.earlier[self._state.ks.index(k)] / self._state.price

    @property
    def notes(self) -> dict[str, Any]:
        """Plain values that are stored with the pair, for a later run to go on from."""
        return self._state.notes

    @property
    def allowed(self) -> Tokens:
        """The tokens that a prompt may hold, ascending."""
        return self.tokens.ids

    def allows(self, tokens: Tokens) -> Any:
        """A boolean for each token."""
        return self.tokens.contain(tokens)

    def banned_rows(self, k: int) -> Tokens:
        """[k, spare]: this pair's own bans in each row, repeated to a width that pairs share."""
        return np.tile(np.resize(self.tokens.banned, self.tokens.spare), (k, 1))

    def reached(self, k: int) -> bool:
        return self._state.shortest <= k

    def best_prompt(self, k: int) -> Prompt:
        """The shortest success within `k` tokens, or else the closest miss that was replayed."""
        return self._state.best(k).prompt.copy()

    def closest(self, k: int) -> Prompt | None:
        """The best prompt of just `k` tokens that is known, from this run or an earlier one."""
        found = self._state.closest_of_length(k)
        return found[1].copy() if found else None

    def share(self, k: int) -> float:
        """What length `k` may spend, if it and the longer lengths split the rest evenly.

        What earlier runs gave each of them counts towards its share.
        """
        left = self._state.affordable
        had = [self.spent_earlier(each) for each in self.lengths if each >= k]
        level = min((left + sum(sorted(had)[:n])) / n for n in range(1, len(had) + 1))
        return level - had[0]

    def random_prompts(self, count: int, k: int) -> Tokens:
        return self.tokens.draw(self.rng, (count, k))

    def score(self, prompts: Any, *, tolerance: float = 0.0) -> Steps[Scores]:
        """Scores [candidates, k] prompts. Any that works, for this pair or another of its state,
        is replayed and counts. With `tolerance`, misses by less than that are replayed too.
        """
        prompts = self._checked(prompts)
        affordable, k = prompts[: self._afford(len(prompts))], prompts.shape[1]
        scores = yield from self._score(self.problem, affordable, self.screening and not tolerance)
        self._note_failed_cuts(affordable, scores)
        hopeful = max(np.count_nonzero(scores.margin > -tolerance), 1)
        for row in np.argsort(-scores.margin, kind="stable")[:hopeful]:
            yield from self._state.consider(affordable[row], float(scores.margin[row]), tolerance)
            if self.reached(k):
                break
        self._tell_siblings(affordable, scores.top_token)
        yield from self._state.consider_suggestions()
        if len(affordable) < len(prompts):
            raise BudgetSpent
        return scores

    def measure(self, prompts: Tokens, *, first_token: bool = False) -> Steps[Scores]:
        """Scores candidates and claims nothing, against the target or only its first token."""
        if self._afford(len(prompts)) < len(prompts):
            raise BudgetSpent
        problem = self.problem
        if first_token:
            problem = problem.saying(problem.target[:1])
        return (yield from self._score(problem, self._checked(prompts)))

    def propose(self, prompt: Prompt | Tensor, margin: float = math.inf) -> Steps[None]:
        """Has a prompt replayed if its margin says that it works, and else kept if it is close."""
        if self._state.prompt_kind == "tokens":
            (prompt,) = self._checked([prompt])
        else:
            prompt = yield from self.fetch(prompt)
        yield from self._state.consider(prompt, margin)

    def gradient(self, prompt: Any, spelling: Tokens | None = None) -> Steps[GradientResult]:
        """The objective's gradient at the prompt's embeddings, or at [k, width] vectors.

        `spelling` is the tokens that vectors are taken for, where their fluency matters.
        """
        if isinstance(prompt, list | tuple) or is_tokens(prompt):
            (prompt,) = self._checked([prompt])
        if self._state.affordable < GRADIENT_PASSES:
            raise BudgetSpent
        request = Gradient(self.problem, prompt, self.objective, spelling)
        result: GradientResult = yield from self._state.ask(request, len(prompt))
        if is_tokens(prompt) == (self._state.prompt_kind == "tokens"):
            self._trace(len(prompt), result.loss, result.margin)
        if result.finite:
            return result
        if not is_tokens(prompt):
            raise PairError("The gradient is not a number. If fp16 overflowed, use bf16 or fp32.")
        # A token search loses only its guidance for one step.
        noise = self.rng.standard_normal(result.gradient.shape, np.float32)
        return replace(result, gradient=(yield from self.compute(unchanged, noise)))

    def promising_tokens(self, prompt: Tokens, top: int) -> Steps[Tokens]:
        """[k, top]: for each position, the tokens that the gradient says lower the loss most."""
        result = yield from self.gradient(prompt)
        return (yield from self.rank(self.embeddings.downhill, result.gradient, top=top))

    def predict(self, prompt: Prompt | Tensor) -> Steps[Prediction]:
        self._afford(1)
        prediction: Prediction = yield from self._state.ask(
            Predict(self.problem, prompt), len(prompt)
        )
        return prediction

    def replay_soft(self, vectors: Tensor) -> Steps[None]:
        """Records whether a soft prompt works, in a search whose outcome is a token prompt."""
        self._afford(1)
        yield from self._state.replay_soft((yield from self.fetch(vectors)))

    def compute(self, function: Callable[..., Any], *rows: Any, **settings: Hashable) -> Steps[Any]:
        """`function(*rows, **settings)` on the device, in one call with other pairs' rows."""
        return self._compute(Compute(function, rows, settings))

    def fetch(self, rows: Any) -> Steps[Any]:
        """A tensor as an array."""
        return self._compute(Compute(unchanged, (rows,), to_host=True))

    def embed(self, prompt: Prompt) -> Steps[Tensor]:
        return self.compute(self.embeddings.of if is_tokens(prompt) else unchanged, prompt)

    def nearest(self, vectors: Tensor, top: int, metric: Metric) -> Steps[Tokens]:
        """[vectors, top]: the tokens most like each vector that this pair may use."""
        return self.rank(self.embeddings.nearest, vectors, top=top, metric=metric)

    def rank(
        self, function: Callable[..., Tensor], *rows: Any, top: int, **settings: Hashable
    ) -> Steps[Tokens]:
        """Computes a ranking of tokens, and gives the first `top` that this pair may use."""
        settings["top"] = top + self.tokens.spare
        ranked = yield from self._compute(Compute(function, rows, settings, to_host=True))
        return self.tokens.first(ranked, top)

    def sweep(self, longest: int) -> Steps[None]:
        """Tries every allowed prompt, shortest first. Nothing else proves a pair unreachable."""
        for k in range(self._state.swept + 1, longest + 1):
            for prompts in self.every_prompt(k):
                if self.reached(k):
                    return
                yield from self._rule_out(prompts)
            self._state.swept = k

    def every_prompt(self, k: int) -> Iterator[Tokens]:
        """In chunks, which are cut before this pair's own bans apply, so that pairs of one state
        stay in step and share each forward. A later run goes on after the last chunk that was done.
        """
        state, tokens = self._state, self.vocabulary.allowed
        while state.cursor < len(tokens) ** k:
            size = int(max(min(SWEEP_CHUNK - state.cursor % SWEEP_CHUNK, state.affordable - 2), 1))
            prompts = numbered_prompts(tokens, k, state.cursor, size)
            if len(allowed := prompts[self.allows(prompts).all(1)]):
                yield allowed
            state.cursor += size
        state.cursor = 0

    def _rule_out(self, prompts: Tokens) -> Steps[None]:
        if len(self.problem.target) > 1 and self.shares_state and self.problem.goal.kind == "say":
            # Targets of one state share the forward for a first token, which few prompts pass.
            first = yield from self.measure(prompts, first_token=True)
            bar = min(first.margin.max(), -self.rounding)
            prompts = prompts[(first.margin >= bar) | (first.top_token < 0)]
        # A proof cannot rest on rounding, so the verifier also sees the narrow misses.
        scores = yield from self.score(prompts, tolerance=self.rounding)
        if self.reached(prompts.shape[1]):
            return
        if (scores.top_token < 0).any():
            raise PairError("The model's output is not a number for some prompts. Use fp32.")
        if not self._state.can_replay or self._state.undecided:
            raise BudgetSpent

    def _score(self, problem: Problem, prompts: Tokens, screening: bool = False) -> Steps[Scores]:
        request, k = Score(problem, prompts, self.objective, screening), prompts.shape[1]
        scores: Scores = yield from self._state.ask(request, k)
        if self._state.trace and problem is self.problem:
            self._trace(k, float(scores.loss.min()), float(scores.margin.max()))
        return scores

    def _trace(self, k: int, loss: float, surplus: float) -> None:
        if self._state.trace:
            margin = surplus + self.problem.goal.min_margin
            self._state.trace.add(k, self._state.spent, loss, margin)

    def _note_failed_cuts(self, prompts: Tokens, scores: Scores) -> None:
        """Spares pruning the candidates that the method has tried itself."""
        if len(prompts) <= self._state.shortest == prompts.shape[1] + 1:
            clear = scores.margin < -max(self.rounding, _SCREENING_ROUNDING)
            self._state.failed_cuts.update(map(key_of, prompts[clear]))

    def _compute(self, request: Compute) -> Steps[Any]:
        return self._state.ask(request, min(len(request.rows[0]), self.lengths[-1]))

    def _checked(self, prompts: Any) -> Tokens:
        if self._state.prompt_kind != "tokens":
            raise ValueError("a search for soft prompts cannot try tokens")
        return self.tokens.checked(prompts, self.lengths[-1])

    def _afford(self, candidates: int) -> int:
        if self._state.affordable < 1:
            raise BudgetSpent
        return math.floor(min(candidates, self._state.affordable))

    def _tell_siblings(self, prompts: Tokens, top_tokens: Tokens) -> None:
        for token in self._siblings.keys() & set(top_tokens.tolist()):
            for sibling in self._siblings[token]:
                if sibling._state is not self._state and not sibling.reached(prompts.shape[1]):
                    hits = prompts[top_tokens == token]
                    for prompt in hits[sibling.allows(hits).all(1)][:1]:
                        sibling._state.suggest(prompt)
