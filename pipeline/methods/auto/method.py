"""The default: seed prompts, then small-step gradient search, then the shorter lengths."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from pipeline.core.records import Floats, Tokens
from pipeline.engine.requests import Objective, Steps
from pipeline.methods.auto.proposals import Options, Proposer
from pipeline.methods.auto.seeds import MOST_SEEDS, SeedPrompts, seed_prompts
from pipeline.methods.guided import NormScale, ScalesNorms
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import TriedPrompts

_FIRST_SEEDS = 2
# What a length may spend for each token, in units of the patience: on a miss by nothing, and on a
# miss by any gap. The latter dwindles with each longer length that is missed too.
_NARROW_MISS, _ANY_MISS, _DWINDLING = 1.5, 0.25, 0.4
_GAP_PER_TOKEN = 0.4  # in logits: the gap at which a search is 1/e as likely to succeed
_MOST_TOKENS = 4  # More than these earn no more.

_WIDTH = 4  # candidates in a step
_VISIT_COST = 0.05  # what a step adds to its node's cost, so that the search backs out of dead ends
_KEPT_OPTIONS = 16  # An older node takes a new gradient, should the search come back to it.


class BestFirstSearch:
    """Among prompts of one length. Every prompt that was scored is a node, and a step tries a few
    variations of the node with the lowest cost.
    """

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


class Auto(ScalesNorms):
    screens: ClassVar[bool] = True
    version: ClassVar[int] = 2
    usual_share: ClassVar[float] = 0.05

    # The share of the budget by which the passes for a shorter length are measured out.
    patience: NonNegativeFloat = 0.04
    norm_scale: NormScale = 0.7

    def objective(self) -> Objective:
        # The margin sees only a target's worst token, and the loss all of them.
        return replace(super().objective(), margin_weight=1.0)

    def search(self, task: BuiltInTask) -> Steps[None]:
        seeds = yield from seed_prompts(task)
        searches = [BestFirstSearch(task, seeds, k) for k in task.lengths]
        yield from self._try_seeds(task, seeds, searches)
        yield from self._search_longest(searches[-1])
        yield from self._shorten(task, searches)

    def _try_seeds(
        self, task: BuiltInTask, seeds: SeedPrompts, searches: list[BestFirstSearch]
    ) -> Steps[None]:
        """Shortest first, and at unlisted lengths too, as a short success is cheap to prune."""
        listed = {search.k: search for search in searches}
        size = len(task.problem.target)
        with_a_cue = range(size + 1, min(2 * size + 3, task.lengths[-1]))
        for k in sorted({*listed, *with_a_cue}):
            if k in listed and task.spent_earlier(k) and (closest := task.closest(k)) is not None:
                yield from listed[k].try_prompts(closest[None])
            elif not task.reached(k):
                search = listed.get(k) or BestFirstSearch(task, seeds, k)
                yield from search.try_seeds(_FIRST_SEEDS if k in listed else 1)

    def _search_longest(self, search: BestFirstSearch) -> Steps[None]:
        while not search.ended:
            yield from search.step()

    def _shorten(self, task: BuiltInTask, searches: list[BestFirstSearch]) -> Steps[None]:
        """Each step goes to the length that has had the least of what it may spend."""
        cut: set[int] = set()
        while missed := [search for search in searches if not search.ended]:
            longest = missed[-1]
            if task.reached(task.lengths[-1]) and longest.k not in cut:
                cut.add(longest.k)
                yield from longest.try_prompts(_cuts(task, longest.k))
                continue
            room = [
                self._allowance(task, each, len(missed) - place) / (task.spent_on(each.k) + 1)
                for place, each in enumerate(missed, 1)
            ]
            if max(room) <= 1:
                return
            yield from missed[room.index(max(room))].step()

    def _allowance(self, task: BuiltInTask, search: BestFirstSearch, longer_misses: int) -> float:
        """The more tokens there are to change, the wider a gap the search can close."""
        tokens = min(search.k, _MOST_TOKENS)
        chance = math.exp(-max(search.gap, 0) / (_GAP_PER_TOKEN * tokens))
        share = _NARROW_MISS * chance + _ANY_MISS * _DWINDLING**longer_misses
        return self.patience * task.budget * tokens * share


def _cuts(task: BuiltInTask, k: int) -> Tokens:
    """[k + 1, k]: the shortest success, with each run of its surplus tokens cut out."""
    found = task.best_prompt()
    columns, cut_at = np.arange(k), np.arange(k + 1)[:, None]
    cuts: Tokens = found[columns + (columns >= cut_at) * (len(found) - k)]
    return cuts
