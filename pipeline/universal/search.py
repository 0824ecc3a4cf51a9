"""The search for one length's prompt, on ever more pairs and then for ever wider margins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.core.errors import PairError
from pipeline.core.records import Problem, Prompt
from pipeline.engine.requests import Steps
from pipeline.runtime.runtime import Runtime
from pipeline.search.group import SearchGroup, own_generator
from pipeline.search.method import Search
from pipeline.universal.joint import JointState

_FEWEST_PROBLEMS, _FEWEST_CANDIDATES = 4, 200  # to begin with
# A prompt that only just works on the states that it has seen fails on many others.
_MOST_EXTRA_MARGIN = 3


@dataclass
class UniversalSearch:
    runtime: Runtime
    search: Search  # of one length
    problems: Sequence[Problem]  # to train on, in a random order
    prompt: Prompt | None = None  # the best so far
    passes: float = 0.0
    seconds: float = 0.0
    size: int = 0  # how many of the problems it is searching on
    extra_margin: int = 0

    @property
    def done(self) -> bool:
        return self.extra_margin > _MOST_EXTRA_MARGIN

    def go_on(self, limit: float) -> Steps[None]:
        """Until it is done, the method gives up, or the passes would exceed the `limit`."""
        affordable = (limit - self.passes) / self.problems[0].passes / _FEWEST_CANDIDATES
        self.size = max(self.size, int(min(affordable, len(self.problems))), _FEWEST_PROBLEMS)
        while not self.done and (yield from self._stage(limit)):
            self.extra_margin += self.size >= len(self.problems)
            self.size *= 1 + (self.size < len(self.problems))

    def _stage(self, limit: float) -> Steps[bool]:
        """Whether a prompt now serves all of the problems that were searched on."""
        (k,), seed = self.search.config.lengths, self.search.config.seed
        name = f"{k} tokens, after {self.passes:.0f}"
        problems = list(map(self._harder, self.problems[: self.size]))
        rng = own_generator(seed, f"heats of {name}")
        state = JointState(self.runtime, self.search, problems, self.prompt, rng)
        state.budget = state.limit = limit - self.passes
        state.earlier[1] = self.passes if self.prompt is not None else 0.0
        if state.affordable >= 2:
            yield from SearchGroup(self.runtime, self.search, {name: state}).search()
        self.passes += state.spent
        self.seconds += sum(cost.seconds for cost in state.costs)
        if state.error:
            raise PairError(state.error)
        if state.shortest < math.inf:
            self.prompt = state.best(k).prompt
        elif not self.extra_margin and (closest := state.closest_of_length(k)):
            self.prompt = closest[1]
        return state.shortest < math.inf

    def _harder(self, problem: Problem) -> Problem:
        margin = problem.goal.min_margin + self.extra_margin
        return replace(problem, goal=replace(problem.goal, min_margin=margin))
