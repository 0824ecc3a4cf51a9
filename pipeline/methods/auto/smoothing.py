"""Under `fluency`, a success gives way to any as short whose objective is lower."""

import numpy as np

from pipeline.engine.requests import Steps
from pipeline.methods.auto.proposals import Proposer
from pipeline.search.built_in_task import BuiltInTask


def smooth(task: BuiltInTask, passes: float, width: int) -> Steps[None]:
    """Descends from the shortest success, among prompts that still work."""
    prompt, stop = task.best_prompt(), task.spent + passes
    proposer, options = Proposer(task, len(prompt)), None
    lowest = (yield from task.score(prompt[None])).loss[0]
    while task.spent < stop:
        options = options or (yield from proposer.options(prompt))
        swaps, choices = proposer.candidates(options, width)
        if not len(swaps):
            return
        options.untried.put(choices, False)
        scores = yield from task.score(swaps)
        proposer.learn(options, choices, scores.loss - lowest)
        losses = np.where(scores.margin > task.rounding, scores.loss, np.inf)
        if losses.min() < lowest and (yield from task.prefer(swaps[losses.argmin()])):
            prompt, lowest, options = swaps[losses.argmin()], losses.min(), None
