"""Puts one problem's requests to the engine under a horizon, each along some way.

A prompt's own way is exact, and takes a pass to write. So once a gradient is taken at a prompt, its
variations are screened along its way, and only the best of them has its own written.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.core.records import Ids, Prompt, Tokens
from pipeline.engine.requests import (
    Compute,
    Gradient,
    Parallel,
    Predict,
    Score,
    Scores,
    Steps,
    is_tokens,
    unchanged,
)
from pipeline.goals.problem import Problem
from pipeline.search.account import Account
from pipeline.verifier.verdict import Replay, Verdict

_KEPT = 256  # prompts, whose ways are remembered


class Ways:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._unlimited = replace(
            problem, goal=problem.goal.model_copy(update={"max_perplexity": None})
        )
        self._written: dict[Ids, Verdict] = {}
        self._held: dict[int, tuple[Tokens, Problem, float]] = {}  # by length, with its loss
        self._predicted = problem  # along which an objective's `reference` was taken

    def ask(self, account: Account, request: Any, k: int) -> Steps[Any]:
        if isinstance(request, Score | Gradient) and request.objective.reference is not None:
            return (yield from account.ask(replace(request, problem=self._predicted), k))
        if isinstance(request, Score):
            return (yield from self._score(account, request, k))
        if not isinstance(request, Gradient | Predict):
            return (yield from account.ask(request, k))
        problem = self._problem.holding((yield from self.write(account, request.prompt, k)).way)
        answer = yield from account.ask(replace(request, problem=problem), k)
        if isinstance(request, Predict):
            self._predicted = problem
        elif is_tokens(request.prompt):
            self._held[len(request.prompt)] = np.array(request.prompt), problem, answer.loss
        return answer

    def write(self, account: Account, prompt: Any, k: int) -> Steps[Verdict]:
        if not is_tokens(prompt):
            vectors: Prompt = yield from account.ask(Compute(unchanged, (prompt,), to_host=True), k)
            return (yield from self._replay(account, vectors, k))
        if not (verdict := self._written.get(key := tuple(prompt.tolist()))):
            self._written[key] = verdict = yield from self._replay(account, prompt, k)
            if len(self._written) > _KEPT:
                del self._written[next(iter(self._written))]
        return verdict

    def _replay(self, account: Account, prompt: Prompt, k: int) -> Steps[Verdict]:
        return account.ask(Replay(self._unlimited, prompt, perplexity=False), k)

    def _score(self, account: Account, request: Score, k: int) -> Steps[Scores]:
        prompts = request.prompts
        held = self._held.get(prompts.shape[1]) if request.screening and len(prompts) > 1 else None
        if not held or (prompts != held[0]).sum(1).max() > 1:
            each = yield Parallel([self._exactly(account, request, row, k) for row in prompts])
            return Scores.joined(each)
        scores: Scores = yield from account.ask(replace(request, problem=held[1]), k)
        if scores.loss[best := scores.loss.argmin()] < held[2] and scores.margin.max() <= 0:
            own = yield from self._exactly(account, request, prompts[best], k)
            scores.loss[best], scores.margin[best] = own.loss[0], own.margin[0]
        return scores

    def _exactly(self, account: Account, request: Score, prompt: Tokens, k: int) -> Steps[Scores]:
        verdict = yield from self.write(account, prompt, k)
        own = replace(request, problem=self._problem.holding(verdict.way), prompts=prompt[None])
        scores: Scores = yield from account.ask(own, k)
        if verdict.narrow and not request.screening:  # On another way it may work.
            scores.margin = scores.margin.clip(min=0)
        return scores
