"""What one search has spent, and may spend."""

import math
from bisect import bisect_left
from dataclasses import replace
from typing import Any

from pipeline.engine.requests import Steps
from pipeline.goals.goal import Goal
from pipeline.verifier.verdict import Replay, Verdict


class BudgetSpent(Exception):
    """Ends a search, wherever in its method the budget runs out."""


def spare_for(goal: Goal) -> int:
    """Under a limit on perplexity, a lone check takes a pass more."""
    return int(goal.max_perplexity is not None)


class Account:
    """Costs are in passes, and are booked to the least of the `ks` that allows the prompt."""

    def __init__(self, ks: tuple[int, ...] = (0,), price: int = 1, spare: int = 0) -> None:
        """`price` is the passes that one prompt takes. The `spare` ones cover a dearer last one."""
        self.ks, self.price, self._spare = ks, price, spare
        self.budget, self._reserve = math.inf, 0
        self.spent = 0.0
        self.passes, self.seconds = dict.fromkeys(ks, 0.0), dict.fromkeys(ks, 0.0)
        self.earlier = dict(self.passes)  # before the method was last started

    @property
    def affordable(self) -> float:
        """How many more prompts, leaving the reserve."""
        return (self.budget - self._spare - self.spent) / self.price - self._reserve

    @property
    def has_a_prompt_left(self) -> bool:
        """Counting the reserve."""
        return self.budget - self._spare - self.spent >= self.price

    def allow(self, budget: float, reserve: int = 0) -> None:
        """The `reserve` is in prompts, and is kept for the replays that close a search."""
        self.budget, self._reserve = budget, reserve

    def book(self, k: int, passes: float, seconds: float = 0.0) -> None:
        k = self.ks[min(bisect_left(self.ks, k), len(self.ks) - 1)]
        self.passes[k] += passes
        self.seconds[k] += seconds
        self.spent += passes

    def start_method(self) -> None:
        self.earlier = dict(self.passes)

    def ask(self, request: Any, k: int = 0) -> Steps[Any]:
        reply = yield request
        self.book(k, reply.passes, reply.seconds)
        return reply.answer

    def decided(self, claim: Replay, verdict: Verdict, k: int = 0) -> Steps[Verdict]:
        """A batch's verdict, or where that is narrow, the verdict of `generate` on a batch of one.

        On a GPU that costs as much as a hundred passes.
        """
        if not verdict.narrow:
            return verdict
        if not self.has_a_prompt_left:
            raise BudgetSpent
        alone: Verdict = yield from self.ask(replace(claim, alone=True), k)
        return replace(alone, perplexity=alone.perplexity or verdict.perplexity)

    def confirmed(self, claim: Replay, k: int = 0) -> Steps[Verdict]:
        """For a claim that is stored as it stands. A narrow success is checked alone at once."""
        verdict: Verdict = yield from self.ask(replace(claim, alone=self.affordable < 2), k)
        return (yield from self.decided(claim, verdict, k)) if verdict.reached else verdict
