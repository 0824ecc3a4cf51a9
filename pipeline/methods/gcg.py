"""Greedy coordinate gradient (Zou et al., arXiv 2307.15043), afresh at each length."""

from pydantic import PositiveInt

from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.method import Method
from pipeline.methods.proposals import promising_tokens, random_swaps
from pipeline.methods.task import Task

_PUBLISHED_CANDIDATES = 512
_FEWEST_STEPS = 16


class Gcg(Method):
    top: PositiveInt = 256
    # By default the published number, or fewer where a length's budget would buy too few steps.
    candidates: PositiveInt | None = None

    def search(self, task: Task) -> Steps[None]:
        for k in task.lengths:
            share = task.share(k)
            stop = task.spent + share
            width = self.candidates or int(
                min(max(share / _FEWEST_STEPS, 8), _PUBLISHED_CANDIDATES)
            )
            prompt = task.random_prompts(1, k)[0]
            while not task.reached(k) and (room := int(stop - task.spent) - GRADIENT_PASSES) > 0:
                options = yield from promising_tokens(task, prompt, self.top)
                candidates = random_swaps(task, prompt, options, min(width, room))
                scores = yield from task.score(candidates)
                prompt = candidates[scores.loss.argmin()]
