"""Discrete descent: rank tokens by their product with the gradient, and re-score the best few.

After Ebrahimi et al., arXiv 1712.06751.
"""

from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from pipeline.core.records import Tokens
from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.starts import FromTokens
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import TriedPrompts, swapped

_SPARE = 32  # further ranks, to stand in for candidates that were tried before


class Hotflip(FromTokens):
    version: ClassVar[int] = 2
    candidates: PositiveInt = 3
    update: Literal["one", "all"] = "one"  # positions in a step
    # Draw the position, and draw the candidates from this many further ranks.
    randomness: NonNegativeInt = 0

    def step_width(self) -> int:
        return self.candidates + GRADIENT_PASSES

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        prompt = yield from self.first_tokens(task, k)
        tried = TriedPrompts()  # Without this, a deterministic descent goes round in a loop.
        for step in self.each_step(task, k, stop, GRADIENT_PASSES + 1):
            top = self.candidates + self.randomness + _SPARE
            ranked = self._ranked(
                task, prompt, (yield from task.promising_tokens(prompt, top)), step
            )
            count = max(min(self.candidates, int(stop - task.spent)), 1)
            candidates = ranked[tried.new_rows(ranked, count) or slice(count)]
            prompt = candidates[(yield from task.score(candidates)).loss.argmin()]

    def _ranked(self, task: BuiltInTask, prompt: Tokens, options: Tokens, step: int) -> Tokens:
        """[candidates, k], in the order in which they are to be tried."""
        position = step % len(prompt)
        if self.randomness:
            position, pool = int(task.rng.integers(len(prompt))), self.candidates + self.randomness
            options = np.hstack([task.rng.permuted(options[:, :pool], axis=1), options[:, pool:]])
        if self.update == "all":
            return options.T
        return swapped(prompt, np.full(options.shape[1], position), options[position])
