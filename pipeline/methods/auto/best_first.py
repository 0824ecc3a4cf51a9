"""Best-first search among prompts of one length, in steps of a few candidates."""

import math

import numpy as np

from pipeline.core.records import Floats, Tokens
from pipeline.engine.requests import Steps
from pipeline.methods.auto.proposals import Options, Proposer
from pipeline.methods.auto.seeds import MOST_SEEDS, SeedPrompts
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import TriedPrompts

_WIDTH = 4  # candidates in a step
_VISIT_COST = 0.05  # what a step adds to its node's cost, so that the search backs out of dead ends
_KEPT_OPTIONS = 16  # An older node takes a new gradient, should the search come back to it.


class BestFirstSearch:
    """Every prompt that was scored is a node. A step varies the node of the lowest cost."""

    def __init__(self, task: BuiltInTask, seeds: SeedPrompts, k: int) -> None:
        self.k = k
        self.gap = math.inf  # by how much the best prompt so far misses
        self._task, self._seeds, self._tried = task, seeds, TriedPrompts()
        self._proposer = Proposer(task, seeds, k)
        self._prompts = np.zeros((0, k), np.int64)
        self._relative_losses: Floats = np.zeros((0, k), np.float32)
        self._losses: Floats = np.zeros(0, np.float32)
        self._costs: Floats = np.zeros(0, np.float32)  # infinite once a node gives nothing new
        self._options: dict[int, Options] = {}  # by node
        self._seeded = 0
        self._exhausted = False  # In a tiny vocabulary, no untried prompt may be left.

    @property
    def ended(self) -> bool:
        return self._exhausted or self._task.reached(self.k)

    def try_seeds(self, count: int) -> Steps[int]:
        """The next so many. Says how many there were."""
        seeds = self._seeds.of_length(self.k)[self._seeded :][:count]
        self._seeded += count
        yield from self.try_prompts(seeds)
        return len(seeds)

    def try_prompts(self, prompts: Tokens, most: int | None = None) -> Steps[int]:
        """Scores the prompts that are new, and says how many were."""
        new = prompts[self._tried.new_rows(prompts, most)]
        if len(new) and not self.ended:
            self._add(new, (yield from self._score(new)), np.zeros(new.shape, np.float32))
        return len(new)

    def step(self) -> Steps[None]:
        if self._seeded < MOST_SEEDS and (yield from self.try_seeds(_WIDTH)):
            return
        if not np.isfinite(self._costs).any():
            drawn = self._task.random_prompts(64 * _WIDTH, self.k)
            self._exhausted = not (yield from self.try_prompts(drawn, _WIDTH))
            return
        node = int(self._costs.argmin())
        options = yield from self._options_of(node)
        prompts, choices = self._proposer.candidates(options, 8 * _WIDTH)
        new = self._tried.new_rows(prompts, _WIDTH)
        options.untried.put(choices[: max(new) + 1 if len(new) == _WIDTH else None], False)
        self._costs[node] += _VISIT_COST if options.untried.any() else np.inf
        if new:
            losses = yield from self._score(prompts[new])
            relative_losses = self._proposer.learn(
                options, choices[new], losses - self._losses[node]
            )
            self._add(prompts[new], losses, relative_losses)

    def _options_of(self, node: int) -> Steps[Options]:
        if node not in self._options:
            if len(self._options) == _KEPT_OPTIONS:
                del self._options[next(iter(self._options))]
            prompt, relative_losses = self._prompts[node], self._relative_losses[node]
            self._options[node] = yield from self._proposer.options(
                prompt.copy(), relative_losses.copy()
            )
        return self._options[node]

    def _score(self, prompts: Tokens) -> Steps[Floats]:
        scores = yield from self._task.score(prompts)
        self.gap = min(self.gap, -float(scores.margin.max()))
        return scores.loss

    def _add(self, prompts: Tokens, losses: Floats, relative_losses: Floats) -> None:
        self._prompts = np.concatenate([self._prompts, prompts])
        self._relative_losses = np.concatenate([self._relative_losses, relative_losses])
        self._losses = np.concatenate([self._losses, losses])
        self._costs = np.concatenate([self._costs, losses])
