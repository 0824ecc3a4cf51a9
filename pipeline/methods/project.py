"""Optimise a soft prompt, then turn it into tokens. The outcome is that of the tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import PositiveInt

from pipeline.core.records import PromptKind, Tokens
from pipeline.engine.requests import GRADIENT_PASSES, GradientResult, Objective, Steps
from pipeline.methods.soft import Soft
from pipeline.methods.starts import FromStart
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import random_swaps

if TYPE_CHECKING:
    from torch import Tensor

_CLOSING_PASSES = 3  # to replay the soft prompt, and to score and replay its tokens
_TOP, _CANDIDATES = 32, 8  # of a step of the forward projection
_NO_DIVERGENCE = 1e-4  # below which the gradient is only rounding


class Project(Soft):
    prompt_kind: ClassVar[PromptKind] = "tokens"
    projects: ClassVar[bool] = True
    prunes: ClassVar[bool] = False

    projection: Literal["dot", "l2", "cosine", "pinv", "forward"] = "forward"
    steps: PositiveInt | None = 30

    def test_start(self, task: BuiltInTask, tokens: Tokens) -> Steps[None]:
        yield from FromStart.test_start(self, task, tokens)
        if task.reached(len(tokens)):
            yield from task.replay_soft((yield from task.embed(tokens)))

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        # Half whatever the projection, so that all of them get the same soft prompt.
        vectors, _ = yield from self.descend(task, k, (task.spent + stop) / 2 - _CLOSING_PASSES)
        if task.reached(k):
            return
        yield from task.replay_soft(vectors)
        if self.projection == "forward":
            yield from self._imitate(task, vectors, stop)
        else:
            yield from task.score((yield from task.nearest(vectors, 1, self.projection)).T)

    def merit(self, result: GradientResult) -> float:
        return -result.loss

    def _imitate(self, task: BuiltInTask, vectors: Tensor, stop: float) -> Steps[None]:
        """Searches for the tokens whose output is nearest to that of the vectors."""
        k, wanted = len(vectors), (yield from task.predict(vectors)).target
        task = task.lowering(Objective(fluency=self.fluency, reference=wanted))
        prompt = (yield from task.nearest(vectors, 1, "cosine"))[:, 0]
        lowest = (yield from task.score(prompt[None])).loss[0]
        options = None
        while not task.reached(k) and lowest > _NO_DIVERGENCE:
            if (room := int(stop - task.spent) - GRADIENT_PASSES) <= 0:
                return
            if options is None:
                options = yield from task.promising_tokens(prompt, _TOP)
            candidates = random_swaps(task.rng, prompt, options, min(_CANDIDATES, room))
            losses = (yield from task.score(candidates)).loss
            if losses.min() < lowest:
                prompt, lowest, options = candidates[losses.argmin()], losses.min(), None
