"""The protocol of "What's the Magic Word?" (Bhargava et al., arXiv 2310.04444).

Greedy back-generation up to three tokens, then GCG from a random prompt at each longer length.
Only the prompt that a stage ends on is tested, so no other candidate counts.
"""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveInt

from pipeline.core.records import Tokens
from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.greedy import extend, grown
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.method import BuiltIn
from pipeline.search.prompts import swapped

_GREEDY_LENGTHS = (1, 2, 3)
_GCG_LENGTHS = (4, 6, 8, 10)


class Paper(BuiltIn):
    default_budget: ClassVar[int | None] = None
    prunes: ClassVar[bool] = False

    top: PositiveInt = 128
    candidates: PositiveInt = 768
    steps: PositiveInt = 34

    def step_width(self) -> int:
        return self.candidates

    def most_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        longest = max(lengths, default=0)
        sweeps = sum(k <= longest for k in _GREEDY_LENGTHS)
        descents = sum(k <= longest for k in _GCG_LENGTHS)
        return sweeps * tokens + descents * self.steps * (self.candidates + GRADIENT_PASSES)

    def shared_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        return tokens if lengths else 0

    def search(self, task: BuiltInTask) -> Steps[None]:
        for k in (k for k in _GREEDY_LENGTHS + _GCG_LENGTHS if k > task.notes.get("done", 0)):
            if k > task.lengths[-1] or task.reached(k):
                return
            if k in _GREEDY_LENGTHS and len(grown(task)) < k:
                yield from extend(task, task.measure)
            prompt = grown(task) if k in _GREEDY_LENGTHS else (yield from self._gcg(task, k))
            yield from task.propose(prompt)
            task.notes["done"] = k

    def _gcg(self, task: BuiltInTask, k: int) -> Steps[Tokens]:
        prompt: Tokens = task.random_prompts(1, k)[0]
        for _ in range(self.steps):
            options = yield from task.promising_tokens(prompt, self.top)
            positions = task.rng.integers(k, size=self.candidates)
            ranks = task.rng.integers(options.shape[1], size=self.candidates)
            candidates = swapped(prompt, positions, options[positions, ranks])
            scores = yield from task.measure(candidates)
            prompt = candidates[scores.loss.argmin()]
        return prompt
