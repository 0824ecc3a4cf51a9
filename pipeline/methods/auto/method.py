"""The default: seed prompts, then a gradient search at each length, the hopeful ones most."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat

from pipeline.core.records import Floats, Ranking, Tokens
from pipeline.engine.requests import GRADIENT_PASSES, Objective, Steps
from pipeline.methods.auto.proposals import Options, Proposer
from pipeline.methods.auto.seeds import MOST_SEEDS, SeedPrompts, seed_prompts
from pipeline.methods.auto.smoothing import smooth
from pipeline.methods.guided import NormScale, Ranks
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import TriedPrompts

# `python -m benchmarks.ablation` measures what each of these is worth.
_WIDTH = 8  # candidates in a step, until the square root of those that were tried is more
_VISIT_COST = 0.6  # in nats, shared among the tokens of the node that a step varies
_MARGIN_WEIGHT = 0.3  # The margin sees only a target's worst token, and the loss all of them.

# These set the allowances. Larger values miss less and cost more.
_MOST_SHARE = 0.45  # of the budget, for any length but the longest
_WIDE_GAP = 2  # spreads
_WIDEST = 3  # wide gaps. Beyond that, as with no prompt scored yet, a share falls no further.

_KEPT_OPTIONS = 16  # bounds memory: an older node takes a new gradient, should the search come back


class BestFirstSearch:
    """Among prompts of one length. Every prompt that was scored is a node, and a step tries a few
    variations of the node with the lowest cost.

    As in guided local search, a node's cost is its loss plus a charge for each visit to its tokens.
    So a search that stalls leaves a whole family of prompts. A new lowest loss clears the charges.
    """

    def __init__(self, task: BuiltInTask, seeds: SeedPrompts, k: int) -> None:
        self.k = k
        self.gap = math.inf  # by how much the best prompt so far misses
        self.spread = 1.0  # the standard deviation of the margins so far
        self._margins: Floats = np.zeros(0, np.float32)
        self._task, self._seeds, self._tried = task, seeds, TriedPrompts()
        self._proposer = Proposer(task, k)
        self._prompts = np.zeros((0, k), np.int64)
        self._losses: Floats = np.zeros(0, np.float32)
        self._costs: Floats = np.zeros(0, np.float32)  # infinite once a node gives nothing new
        self._visited = self._prompts  # since the lowest loss last fell
        self._options: dict[int, Options] = {}  # by node
        self._seeded = self._borrowed = 0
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
            self._add(new, (yield from self._score(new)))
        return len(new)

    def step(self) -> Steps[None]:
        if self._seeded < MOST_SEEDS and (yield from self.try_seeds(MOST_SEEDS)):
            return
        if (yield from self._try_siblings()):
            return
        if not np.isfinite(self._costs).any():
            drawn = self._task.random_prompts(64 * _WIDTH, self.k)
            self._exhausted = not (yield from self.try_prompts(drawn, _WIDTH))
            return
        node = int(self._costs.argmin())
        options = yield from self._options_of(node)
        width = max(_WIDTH, math.isqrt(len(self._prompts)))
        prompts, choices = self._proposer.candidates(options, 8 * width)
        new = self._tried.new_rows(prompts, width)
        options.untried.put(choices[: max(new) + 1 if len(new) == width else None], False)
        if not options.untried.any():
            self._costs[node] = np.inf
        if new:
            self._visited = np.concatenate([self._visited, options.prompt[None]])
            self._costs += _charges(self._prompts, self._visited[-1:])
            losses = yield from self._score(prompts[new])
            self._proposer.learn(options, choices[new], losses - self._losses[node])
            self._add(prompts[new], losses)

    def _try_siblings(self) -> Steps[int]:
        """What worked for the state's other targets, as up to half of all that is tried."""
        room = len(self._prompts) // 2 - self._borrowed
        successes = self._task.siblings_successes[self.k][self._borrowed :][: max(room, 0)]
        if not successes:
            return 0
        self._borrowed += len(successes)
        prompts = np.stack([self._seeds.adapted(*success) for success in successes])
        return (yield from self.try_prompts(prompts[self._task.allows(prompts).all(1)]))

    def _options_of(self, node: int) -> Steps[Options]:
        if node not in self._options:
            if len(self._options) == _KEPT_OPTIONS:
                del self._options[next(iter(self._options))]
            self._options[node] = yield from self._proposer.options(self._prompts[node].copy())
        return self._options[node]

    def _score(self, prompts: Tokens) -> Steps[Floats]:
        scores = yield from self._task.score(prompts)
        self.gap = min(self.gap, -float(scores.margin.max()))
        self._margins = np.concatenate([self._margins, scores.margin[np.isfinite(scores.margin)]])
        if count := len(self._margins):  # A prior of one logit stands in while there are few.
            self.spread = math.sqrt(self._margins.var() + 1 / count)
        return scores.loss

    def _add(self, prompts: Tokens, losses: Floats) -> None:
        if losses.min() < self._losses.min(initial=np.inf):
            self._visited = self._visited[:0]
            self._costs = np.where(np.isinf(self._costs), self._costs, self._losses)
        self._prompts = np.concatenate([self._prompts, prompts])
        self._losses = np.concatenate([self._losses, losses])
        self._costs = np.concatenate([self._costs, losses + _charges(prompts, self._visited)])


def _charges(prompts: Tokens, visited: Tokens) -> Floats:
    shared = (prompts[:, None] == visited).sum((1, 2), dtype=np.float32)
    charges: Floats = shared * np.float32(_VISIT_COST / prompts.shape[1])
    return charges


class Auto(Ranks):
    screens: ClassVar[bool] = True
    version: ClassVar[int] = 5
    usual_share: ClassVar[float] = 0.075

    # The share of the budget for the longest length that is missed, if its gap is wide.
    patience: NonNegativeFloat = 0.04
    norm_scale: NormScale = 0.7
    ranking: Ranking | Literal["auto"] = "auto"

    def step_width(self) -> int:
        return _WIDTH + GRADIENT_PASSES

    def objective(self) -> Objective:
        return replace(super().objective(), margin_weight=_MARGIN_WEIGHT)

    def search(self, task: BuiltInTask) -> Steps[None]:
        seeds = yield from seed_prompts(task)
        searches = [BestFirstSearch(task, seeds, k) for k in task.lengths]
        yield from self._try_seeds(task, seeds, searches)
        yield from self._take_steps(task, searches)
        if self.fluency and task.reached(task.lengths[-1]) and not task.problem.decoder_prefix:
            yield from smooth(task, self.patience * task.budget, _WIDTH)

    def _try_seeds(
        self, task: BuiltInTask, seeds: SeedPrompts, searches: list[BestFirstSearch]
    ) -> Steps[None]:
        """Shortest first, and at unlisted lengths too, as a short success is cheap to prune."""
        listed = {search.k: search for search in searches}
        size = len(task.problem.target)
        with_a_cue = range(size + 1, min(2 * size + 3, task.lengths[-1]))
        whole = {len(seeds.replaced)}.intersection(range(1, task.lengths[-1]))
        for k in sorted({*listed, *with_a_cue, *whole}):
            if k in listed and task.spent_earlier(k) and (closest := task.closest(k)) is not None:
                yield from listed[k].try_prompts(closest[None])
            elif not task.reached(k):
                search = listed.get(k) or BestFirstSearch(task, seeds, k)
                yield from search.try_seeds(2 if k in listed else 1)

    def _take_steps(self, task: BuiltInTask, searches: list[BestFirstSearch]) -> Steps[None]:
        """Each step goes to the length that has had the least of what it may spend."""
        cut: set[int] = set()
        while missed := [search for search in searches if not search.ended]:
            longest = missed[-1]
            if task.reached(task.lengths[-1]) and longest.k not in cut:
                cut.add(longest.k)
                yield from longest.try_prompts(_cuts(task, longest.k))
                continue
            allowances = self._allowances(task, missed)
            if longest is searches[-1]:  # It goes on until the budget is spent.
                allowances[-1] = task.budget + 2
            room = allowances / [task.spent_on(each.k) + 1 for each in missed]
            if room.max() <= 1:
                return
            yield from missed[room.argmax()].step()

    def _allowances(self, task: BuiltInTask, missed: list[BestFirstSearch]) -> Any:
        """Each length's passes: the budget, times its share, times the hope of each longer miss.

        A share is `most` at no gap, and `patience` at a wide one. It then goes on falling as the
        square of the gap. A hope is a share over `most`.
        """
        gaps = np.minimum.accumulate([each.gap for each in missed])
        wide = [each.spread * _WIDE_GAP for each in missed]
        most = max(self.patience, _MOST_SHARE)
        fall = self.patience + (most - self.patience) * (gaps / wide).clip(0, _WIDEST) ** 2
        hopes = self.patience / fall if self.patience else np.zeros(len(missed))
        return task.budget * most * hopes[::-1].cumprod()[::-1]


def _cuts(task: BuiltInTask, k: int) -> Tokens:
    """[k + 1, k]: the shortest success, with each run of its surplus tokens cut out."""
    found = task.best_prompt()
    columns, cut_at = np.arange(k), np.arange(k + 1)[:, None]
    cuts: Tokens = found[columns + (columns >= cut_at) * (len(found) - k)]
    return cuts
