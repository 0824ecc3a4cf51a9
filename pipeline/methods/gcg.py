"""Greedy coordinate gradient (Zou et al., arXiv 2307.15043), afresh at each length.

`momentum` is that of MAC (Zhang and Wei, arXiv 2405.01229), and `norm_scale` that of I-GCG (Li et
al., arXiv 2405.20778).
"""

from typing import ClassVar

from pydantic import PositiveInt

from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.guided import Momentum, Ranks, running_mean
from pipeline.methods.starts import FromTokens
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import random_swaps

_PUBLISHED_CANDIDATES, _FEWEST_CANDIDATES = 512, 8
_FEWEST_STEPS = 16


class Gcg(Ranks, FromTokens):
    version: ClassVar[int] = 2
    screens: ClassVar[bool] = True

    top: PositiveInt = 256
    # By default the published number, or fewer where a length's budget would buy too few steps.
    candidates: PositiveInt | None = None
    momentum: Momentum = 0.0  # the weight of the earlier gradients

    def step_width(self) -> int:
        return self.candidates or 2 * _FEWEST_CANDIDATES

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        affordable = int(max((stop - task.spent) / _FEWEST_STEPS, _FEWEST_CANDIDATES))
        width = self.candidates or min(affordable, _PUBLISHED_CANDIDATES)
        prompt, mean = (yield from self.first_tokens(task, k)), None
        for _ in self.each_step(task, k, stop, GRADIENT_PASSES + 1):
            gradient = (yield from task.gradient(prompt)).gradient
            if self.momentum and mean is not None:
                gradient = yield from task.compute(
                    running_mean, gradient, mean, momentum=self.momentum
                )
            mean = gradient
            rows = gradient, *(yield from task.expected(prompt))
            options = yield from task.rank(task.ranker.downhill, *rows, top=self.top)
            count = max(min(width, int(stop - task.spent)), 1)
            candidates = random_swaps(task.rng, prompt, options, count)
            scores = yield from task.score(candidates)
            prompt = candidates[scores.loss.argmin()]
