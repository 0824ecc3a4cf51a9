"""Gradient descent on `k` free vectors, put where the prompt's embeddings would be."""

from typing import ClassVar

import numpy as np
from pydantic import PositiveFloat

from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.method import Method
from pipeline.methods.task import Task
from pipeline.records import Floats, PromptKind

_RATE_PER_SPREAD = 0.35


class Soft(Method):
    prompt_kind: ClassVar[PromptKind] = "embeddings"

    rate: PositiveFloat | None = None  # Adam's; by default scaled to the model's embeddings
    max_norm: PositiveFloat | None = 1.0  # in units of the longest token embedding

    def search(self, task: Task) -> Steps[None]:
        rate = self.rate or _RATE_PER_SPREAD * task.embeddings.spread
        for k in task.lengths:
            stop = task.spent + task.share(k)
            vectors = self._bound(task, task.embeddings.of(task.random_prompts(1, k)[0]))
            adam = Adam(rate)
            while not task.reached(k) and task.spent + GRADIENT_PASSES <= stop:
                slope = yield from task.gradient(vectors)
                vectors = self._bound(task, vectors - adam.step(slope.gradient))

    def _bound(self, task: Task, vectors: Floats) -> Floats:
        if self.max_norm is None:
            return vectors
        bound = self.max_norm * task.embeddings.largest_norm
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        bounded: Floats = vectors * (bound / np.maximum(norms, bound))
        return bounded


class Adam:
    """Adam for one small array on the host."""

    def __init__(self, rate: float) -> None:
        self._rate, self._steps = rate, 0
        self._mean: Floats = np.zeros(1, np.float32)
        self._square: Floats = np.zeros(1, np.float32)

    def step(self, gradient: Floats) -> Floats:
        self._steps += 1
        self._mean = 0.9 * self._mean + 0.1 * gradient
        self._square = 0.999 * self._square + 0.001 * gradient**2
        mean = self._mean / (1 - 0.9**self._steps)
        square = self._square / (1 - 0.999**self._steps)
        step: Floats = self._rate * mean / (np.sqrt(square) + 1e-12)
        return step
