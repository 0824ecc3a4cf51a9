"""Gradient descent on `k` free vectors, put where the prompt's embeddings would be."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from pipeline.core.records import PromptKind, Tokens
from pipeline.engine.requests import GRADIENT_PASSES, GradientResult, Steps, reads_prompt
from pipeline.methods.optimisers import Optimiser
from pipeline.methods.starts import FromStart
from pipeline.search.built_in_task import BuiltInTask

if TYPE_CHECKING:
    from torch import Tensor

_WIDENING = 3  # further steps from a narrow success, which are cheaper than its lone check


class Soft(FromStart):
    prompt_kind: ClassVar[PromptKind] = "embeddings"

    optimiser: Literal["adam", "normalised"] = "adam"
    rate: PositiveFloat | None = None  # by default scaled to the model's embeddings
    max_norm: PositiveFloat | None = 1.0  # in units of the longest token embedding
    attraction: NonNegativeFloat = 0.0  # the weight of the squared distance to the nearest tokens

    def step_width(self) -> int:
        return GRADIENT_PASSES

    def test_start(self, task: BuiltInTask, tokens: Tokens) -> Steps[None]:
        vectors = yield from task.embed(tokens)
        yield from task.propose(
            (yield from task.compute(_bounded, vectors, bound=self._bound(task)))
        )

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        best, margin = yield from self.descend(task, k, stop)
        if not task.reached(k):
            yield from task.propose(best, margin)

    def descend(self, task: BuiltInTask, k: int, stop: float) -> Steps[tuple[Tensor, float]]:
        """The vectors of the highest merit that it finds, and that merit."""
        optimiser = Optimiser.scaled_to(task.embeddings, self.optimiser, self.rate)
        start, bound = (yield from self.first_vectors(task, k)), self._bound(task)
        best = vectors = yield from task.compute(_bounded, start, bound=bound)
        highest, narrow = -math.inf, 0
        memory: list[Tensor] = []
        for _ in self.each_step(task, k, stop, GRADIENT_PASSES):
            result = yield from self._gradient(task, vectors)
            narrow += result.margin > 0
            is_enough = result.margin > task.rounding or (result.margin > 0 and narrow > _WIDENING)
            if self.prompt_kind == "embeddings" and is_enough:
                yield from task.propose(vectors, result.margin)
            improved = np.full((k, 1), self.merit(result) > highest)
            highest = max(highest, self.merit(result))
            rows = improved, best, vectors, result.gradient, *memory
            best, vectors, *memory = yield from task.compute(
                _step, *rows, optimiser=optimiser, bound=bound
            )
        return best, highest

    def merit(self, result: GradientResult) -> float:
        return result.margin

    def _gradient(self, task: BuiltInTask, vectors: Tensor) -> Steps[GradientResult]:
        if not self.attraction and not reads_prompt(task.problem, self.objective()):
            return (yield from task.gradient(vectors))
        nearest = (yield from task.nearest(vectors, 1, "l2"))[:, 0]
        result = yield from task.gradient(vectors, spelling=nearest)
        k = len(vectors)
        pull = self.attraction / k / task.embeddings.typical_norm**2
        rows = vectors, (yield from task.embed(nearest)), np.full((k, 1), pull, np.float32)
        result.gradient, penalties = yield from task.compute(_attracted, result.gradient, *rows)
        result.loss += float((yield from task.fetch(penalties)).sum())
        return result

    def _bound(self, task: BuiltInTask) -> float:
        return math.inf if self.max_norm is None else self.max_norm * task.embeddings.largest_norm


def _step(
    improved: Tensor,
    best: Tensor,
    vectors: Tensor,
    *rest: Tensor,
    optimiser: Optimiser,
    bound: float,
) -> tuple[Tensor, ...]:
    moved, *memory = optimiser(vectors, *rest)
    return vectors.where(improved, best), _bounded(moved, bound), *memory


def _bounded(vectors: Tensor, bound: float) -> Tensor:
    bounded: Tensor = vectors / (vectors.norm(dim=1, keepdim=True) / bound).clamp(min=1)
    return bounded


def _attracted(
    gradient: Tensor, vectors: Tensor, nearest: Tensor, pull: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient with the pull towards the nearest tokens, and what each row adds to the loss."""
    gaps = vectors - nearest
    return gradient + 2 * pull * gaps, (pull * gaps.square()).sum(1)
