"""Many problems as one, so that any method can search for a prompt that serves them all."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from pipeline.core.records import Floats, Problem, Prompt
from pipeline.engine.requests import Gradient, GradientResult, Parallel, Score, Scores, Steps
from pipeline.runtime.runtime import Runtime
from pipeline.search.method import Search
from pipeline.search.state import SearchState
from pipeline.verifier.replay import Replay
from pipeline.verifier.verdict import Verdict

_FIRST_HEAT = 4  # problems. Each further heat doubles those that a candidate has been scored on.


class JointState(SearchState):
    """Puts each request to every problem. A loss is their mean, and a margin is the least of
    theirs if all are reached, and else about minus the share that is missed.
    """

    def __init__(
        self,
        runtime: Runtime,
        search: Search,
        problems: Sequence[Problem],
        start: Prompt | None,
        rng: np.random.Generator,
    ) -> None:
        backwards = zip(*(problem.state[::-1] for problem in problems), strict=False)
        ending = [tokens[0] for tokens in takewhile(lambda each: len(set(each)) == 1, backwards)]
        typical = replace(problems[0], state=tuple(ending[::-1]))
        super().__init__(runtime, typical, search.config, search.method.prompt_kind)
        self.price = sum(problem.passes for problem in problems)
        self._band = 0.0  # Nothing that it finds counts until each pair has replayed it.
        self._problems, self._start, self._rng = problems, start, rng
        self._samples = search.method.screens
        self._leader: Floats | None = None  # [problems], the losses of the best candidate so far

    @property
    def accepted(self) -> Sequence[tuple[int, ...]]:
        return list({answer for problem in self._problems for answer in problem.accepted})

    def open(self) -> Steps[None]:
        if self._start is not None:
            yield from self.consider(self._start, np.inf)

    def ask(self, request: Any, k: int = 0) -> Steps[Any]:
        if isinstance(request, Score):
            return self._race(request, k)
        if isinstance(request, Gradient):
            return self._mean_gradient(request, k)
        if isinstance(request, Replay):
            return self._joint_verdict(request, k)
        return super().ask(request, k)

    def _race(self, request: Score, k: int) -> Steps[Scores]:
        """A candidate drops out once it has missed a problem and is behind the leader."""
        shape = len(request.prompts), len(self._problems)
        losses, margins = np.full((2, *shape), np.nan, np.float32)
        order, running, scored = self._rng.permutation(shape[1]), np.arange(shape[0]), 0
        leader = self._leader if self._samples else None
        while len(running) and scored < shape[1]:
            heat = order[scored : shape[1] if leader is None else max(2 * scored, _FIRST_HEAT)]
            each = yield from self._ask(replace(request, prompts=request.prompts[running]), k, heat)
            losses[np.ix_(running, heat)] = np.stack([scores.loss for scores in each], axis=1)
            margins[np.ix_(running, heat)] = np.stack([scores.margin for scores in each], axis=1)
            scored += len(heat)
            if leader is not None and scored < shape[1]:
                ahead = np.nanmean(losses[running] - leader, axis=1) < 0
                running = running[ahead | (np.nanmin(margins[running], axis=1) > 0)]
        if leader is not None:  # A problem that it skipped is taken to lag as the others did.
            lag = np.nanmean(losses - leader, axis=1, keepdims=True)
            losses = np.where(np.isnan(losses), leader + lag, losses)
        loss = losses.mean(1)
        best = int(loss.argmin())
        if loss[best] < (np.inf if self._leader is None else self._leader.mean()):
            self._leader = losses[best]
        margin = _joint(np.where(np.isnan(margins), -np.inf, margins))
        return Scores(loss, margin, np.zeros(shape[0], np.int64))

    def _mean_gradient(self, request: Gradient, k: int) -> Steps[GradientResult]:
        """A method that only draws its candidates by the gradient gets that of a few problems."""
        chosen = self._rng.permutation(len(self._problems))[
            : _FIRST_HEAT if self._samples else None
        ]
        results: list[GradientResult] = yield from self._ask(request, k, chosen)
        gradient: Any = sum(result.gradient for result in results)
        return GradientResult(
            float(np.mean([result.loss for result in results])),
            float(_joint(np.array([[result.margin for result in results]]))[0]),
            gradient / len(results),
            all(result.finite for result in results),
        )

    def _joint_verdict(self, claim: Replay, k: int) -> Steps[Verdict]:
        verdicts: list[Verdict] = yield from self._ask(claim, k, range(len(self._problems)))
        surplus = float(_joint(np.array([[verdict.surplus for verdict in verdicts]]))[0])
        loss, least = float(np.mean([each.loss for each in verdicts])), verdicts[0].min_margin
        return Verdict(surplus + least, loss, 0, min_margin=least)

    def _ask(self, request: Any, k: int, problems: Any) -> Steps[list[Any]]:
        each = (replace(request, problem=self._problems[index]) for index in problems)
        answers: list[Any] = yield Parallel([SearchState.ask(self, own, k) for own in each])
        return answers


def _joint(margins: Any) -> Any:
    """[candidates], from [candidates, problems]. Fewer misses always give a higher margin."""
    missed, shortfall = (margins <= 0).sum(1), -margins.clip(max=0).mean(1)
    behind = (missed + np.tanh(shortfall / 10)) / margins.shape[1]
    return np.where(missed, -behind, margins.min(1)).astype(np.float32)
