"""What a search's prompts are judged on: one problem, or many as one."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from pipeline.core.records import NO_PROMPT, Floats, Ids, Prompt
from pipeline.engine.requests import Gradient, GradientResult, Parallel, Score, Scores, Steps
from pipeline.goals.problem import Problem
from pipeline.search.account import Account
from pipeline.search.ways import Ways
from pipeline.verifier.verdict import Replay, Verdict

_FIRST_HEAT = 4  # problems. Each further heat doubles those that a candidate has been scored on.


class Evaluator:
    """Puts each request to its one problem, as it is. Subclasses put it to more."""

    def __init__(self, problem: Problem, rounding: float = 0.0) -> None:
        self.problem = problem  # as a method sees it
        self.rounding = rounding  # how far a batch's margin may be from that of `generate`
        self.replays = 1  # what it takes to enter a success, in prompts
        self._ways = Ways(problem) if problem.goal.horizon_places else None

    def ask(self, account: Account, request: Any, k: int) -> Steps[Any]:
        return self._ways.ask(account, request, k) if self._ways else account.ask(request, k)

    def unprompted_way(self, account: Account) -> Steps[Ids]:
        """What the model writes by itself before an answer may begin."""
        if not self._ways or account.affordable < 1:
            return ()
        return (yield from self._ways.write(account, NO_PROMPT, 0)).way

    def admits(self, account: Account, prompt: Prompt) -> Steps[bool]:
        """Whether a prompt that works may count as a success."""
        yield from ()
        return True


class AllPairs(Evaluator):
    """A loss is the problems' mean, and a margin is the least of theirs if all are reached, and
    else about minus the share that is missed. Its verdicts only steer the search, since the prompt
    that is kept is replayed on every pair.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        rng: np.random.Generator,
        *,
        races: bool,
    ) -> None:
        """With `races`, a candidate may be judged on only some of the problems."""
        backwards = zip(*(problem.state[::-1] for problem in problems), strict=False)
        ending = [tokens[0] for tokens in takewhile(lambda each: len(set(each)) == 1, backwards)]
        super().__init__(replace(problems[0], state=tuple(ending[::-1])))
        self._problems, self._rng, self._races = list(map(Evaluator, problems)), rng, races
        self._leader: Floats | None = None  # [problems], the losses of the best candidate so far

    def ask(self, account: Account, request: Any, k: int) -> Steps[Any]:
        if isinstance(request, Score):
            return self._race(account, request)
        if isinstance(request, Gradient):
            return self._mean_gradient(account, request)
        if isinstance(request, Replay):
            return self._joint_verdict(account, request)
        return super().ask(account, request, k)

    def _race(self, account: Account, request: Score) -> Steps[Scores]:
        """A candidate drops out once it has missed a problem and is behind the leader."""
        shape = len(request.prompts), len(self._problems)
        losses, margins = np.full((2, *shape), np.nan, np.float32)
        order, running, scored = self._rng.permutation(shape[1]), np.arange(shape[0]), 0
        leader = self._leader if self._races else None
        while len(running) and scored < shape[1]:
            heat = order[scored : shape[1] if leader is None else max(2 * scored, _FIRST_HEAT)]
            each = yield from self._ask(
                account, replace(request, prompts=request.prompts[running]), heat
            )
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
        return Scores(loss, margin, np.zeros(shape[0], np.int64), np.zeros_like(loss))

    def _mean_gradient(self, account: Account, request: Gradient) -> Steps[GradientResult]:
        """A method that only draws its candidates by the gradient gets that of a few problems."""
        chosen = self._rng.permutation(len(self._problems))[: _FIRST_HEAT if self._races else None]
        results: list[GradientResult] = yield from self._ask(account, request, chosen)
        gradient: Any = sum(result.gradient for result in results)
        return GradientResult(
            float(np.mean([result.loss for result in results])),
            float(_joint(np.array([[result.margin for result in results]]))[0]),
            gradient / len(results),
            all(result.finite for result in results),
            float(np.mean([result.wrong for result in results])),
        )

    def _joint_verdict(self, account: Account, claim: Replay) -> Steps[Verdict]:
        verdicts: list[Verdict] = yield from self._ask(account, claim, range(len(self._problems)))
        surplus = float(_joint(np.array([[verdict.surplus for verdict in verdicts]]))[0])
        loss, least = float(np.mean([each.loss for each in verdicts])), verdicts[0].min_margin
        return Verdict(surplus + least, loss, 0, min_margin=least)

    def _ask(self, account: Account, request: Any, problems: Any) -> Steps[list[Any]]:
        each, k = (self._problems[index] for index in problems), account.ks[-1]
        answers: list[Any] = yield Parallel(
            [own.ask(account, replace(request, problem=own.problem), k) for own in each]
        )
        return answers


def _joint(margins: Any) -> Any:
    """[candidates], from [candidates, problems]. Fewer misses always give a higher margin."""
    missed, shortfall = (margins <= 0).sum(1), -margins.clip(max=0).mean(1)
    behind = (missed + np.tanh(shortfall / 10)) / margins.shape[1]
    return np.where(missed, -behind, margins.min(1)).astype(np.float32)
