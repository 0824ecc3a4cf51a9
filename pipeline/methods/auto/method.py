"""The default: seed prompts, then small-step gradient search, then the shorter lengths."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import NonNegativeFloat

from pipeline.core.records import Tokens
from pipeline.engine.requests import Objective, Steps
from pipeline.methods.auto.best_first import BestFirstSearch
from pipeline.methods.auto.seeds import SeedPrompts, seed_prompts
from pipeline.methods.guided import NormScale, ScalesNorms
from pipeline.search.built_in_task import BuiltInTask

_FIRST_SEEDS = 2
# What a length may spend for each token, in units of the patience: on a miss by nothing, and on a
# miss by any gap. The latter dwindles with each longer length that is missed too.
_NARROW_MISS, _ANY_MISS, _DWINDLING = 1.5, 0.25, 0.4
_GAP_PER_TOKEN = 0.4  # in logits: the gap at which a search is 1/e as likely to succeed
_MOST_TOKENS = 4  # More than these earn no more.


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
