"""What one search has spent and may spend, and the verdicts that it pays for."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from pipeline.core.records import Problem, Prompt
from pipeline.engine.requests import Parallel, Steps
from pipeline.verifier.replay import Replay
from pipeline.verifier.verdict import Verdict


@dataclass
class Cost:
    passes: float = 0.0
    seconds: float = 0.0


class Account:
    def __init__(self, band: float, ks: tuple[int, ...] = (0,), price: int = 1) -> None:
        """Costs are booked to the first of the `ks` that allows the prompt. `price` is the passes
        that one prompt takes.
        """
        self.ks, self.price, self.limit = ks, price, math.inf
        self.costs = [Cost() for _ in ks]
        self.spent = 0.0
        self.undecided = 0  # verdicts that were too narrow, with no pass left to check them
        self._band = band

    @property
    def remaining(self) -> float:
        return self.limit - self.spent

    @property
    def affordable(self) -> float:
        """How many more prompts."""
        return self.remaining / self.price

    def ask(self, request: Any, k: int = 0) -> Steps[Any]:
        reply = yield request
        cost = self.costs[bisect_left(self.ks, k)]
        cost.passes += reply.passes
        cost.seconds += reply.seconds
        self.spent += reply.passes
        return reply.answer

    def replay(
        self, problem: Problem, prompt: Prompt, k: int = 0, keep: int = 0
    ) -> Steps[Verdict | None]:
        """The verdict, or None for a narrow success that it cannot afford to check."""
        claim = Replay(problem, prompt)
        return (yield from self.confirm(claim, (yield from self.ask(claim, k)), k, keep))

    def replay_together(self, claims: list[Replay]) -> Steps[list[Verdict]]:
        """A batch's verdicts, each of which is yet to be confirmed."""
        last = self.ks[-1]
        verdicts: list[Verdict] = yield Parallel(
            [self.ask(c, min(len(c.prompt), last)) for c in claims]
        )
        return verdicts

    def confirm(
        self, claim: Replay, verdict: Verdict, k: int = 0, keep: int = 0
    ) -> Steps[Verdict | None]:
        """Checks alone what a batch's rounding may have decided, if that leaves `keep` prompts."""
        if not abs(verdict.surplus) <= self._band * claim.problem.margin_terms:
            return verdict
        if self.affordable < 1 + keep:
            self.undecided += 1
            return None if verdict.reached else verdict
        alone: Verdict = yield from self.ask(replace(claim, alone=True), k)
        return replace(alone, perplexity=verdict.perplexity)
