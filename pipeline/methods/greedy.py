"""Greedy back-generation: grow the prompt leftwards, by the token that lowers the loss most."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from pipeline.core.records import Tokens
from pipeline.engine.requests import Scores, Steps
from pipeline.methods.guided import Guided
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import SWEEP_CHUNK


class Greedy(Guided):
    default_budget: ClassVar[int | None] = None

    def step_width(self) -> int:
        return SWEEP_CHUNK

    def most_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        return tokens * max(lengths, default=0)

    def shared_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        return tokens if lengths else 0  # After the first token, each target has its own prompt.

    def search(self, task: BuiltInTask) -> Steps[None]:
        while (k := len(grown(task)) + 1) <= task.lengths[-1] and not task.reached(k):
            yield from extend(task, task.score)


def grown(task: BuiltInTask) -> Tokens:
    return np.array(task.notes.get("grown", []), np.int64)


def extend(task: BuiltInTask, score: Callable[[Tokens], Steps[Scores]]) -> Steps[None]:
    """Puts the best of all tokens in front. Stops early once that length is reached."""
    prompt, notes = grown(task), task.notes
    for tokens in task.every_prompt(1):
        candidates = np.hstack([tokens, np.tile(prompt, (len(tokens), 1))])
        losses = (yield from score(candidates)).loss
        if "best" not in notes or losses.min() < notes["lowest"]:
            notes.update(best=candidates[losses.argmin()].tolist(), lowest=float(losses.min()))
        if task.reached(len(prompt) + 1):
            return
    notes["grown"] = notes.pop("best")
