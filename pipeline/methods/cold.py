"""Langevin dynamics on each position's logits over the vocabulary, with a fluency term.

After COLD (Qin et al., arXiv 2202.11705). The model sees each position's mean embedding, and each
step's likeliest tokens are the candidate.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from pipeline.core.records import Tokens
from pipeline.engine.requests import GRADIENT_PASSES, Steps
from pipeline.methods.starts import FromTokens
from pipeline.search.built_in_task import BuiltInTask

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.engine.embeddings import Embeddings

_STEP_PASSES = GRADIENT_PASSES + 2  # and the model's expectations, and the candidate
_DECAY = 0.1  # of the logits in a step, so that no token stays ahead beyond recall


class Cold(FromTokens):
    fluency: NonNegativeFloat = 0.1
    rate: PositiveFloat = 2.0  # the spread of a step's change to the logits
    noise: NonNegativeFloat = 1.0  # the spread of the first step's noise, which falls to nothing

    def step_width(self) -> int:
        return 32  # more than its passes, since each position holds a vocabulary of numbers

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        embeddings, prompt = task.embeddings, (yield from self.first_tokens(task, k))
        steps = int(min((stop - task.spent) / _STEP_PASSES, self.steps or math.inf))
        banned = task.banned_rows(k)
        logits = yield from task.compute(_favouring, prompt, banned, embeddings=embeddings)
        for step in range(steps):
            if task.reached(k):
                return
            uphill = yield from self._gradient(task, logits, prompt)
            noise = np.full((k, 1), self.noise * (1 - step / steps), np.float32)
            rows = logits, uphill, noise, task.rng.integers(2**62, size=k)
            logits, likeliest = yield from task.compute(
                _step, *rows, embeddings=embeddings, rate=self.rate
            )
            prompt = yield from task.fetch(likeliest)
            yield from task.score(prompt[None])

    def _gradient(self, task: BuiltInTask, logits: Tensor, prompt: Tokens) -> Steps[Tensor]:
        """[k, vocabulary]: of the energy, by each token's probability.

        That is the natural gradient of the logits. The plain one is scaled by the probabilities,
        and so is nothing for all but a few of the tokens.
        """
        vectors = yield from task.compute(_mean_embeddings, logits, embeddings=task.embeddings)
        fluent = self.fluency and not task.problem.decoder_prefix
        expected = (yield from task.predict(vectors)).prompt if fluent else None
        result = yield from task.gradient(vectors, spelling=prompt)
        uphill: Tensor = yield from task.compute(task.embeddings.products, result.gradient)
        if expected is not None:
            weight = np.full((len(prompt), 1), self.fluency / len(prompt), np.float32)
            uphill = yield from task.compute(_with_fluency, uphill, expected, weight)
        return uphill


def _favouring(prompt: Tensor, banned: Tensor, embeddings: Embeddings) -> Tensor:
    """Logits that give each of the prompt's tokens most of its position's probability."""
    logits = embeddings.zero_logits(banned)
    return logits.scatter(1, prompt[:, None], logits.logsumexp(1, keepdim=True) + 2)


def _mean_embeddings(logits: Tensor, embeddings: Embeddings) -> Tensor:
    return embeddings.blend(logits.softmax(1))


def _with_fluency(uphill: Tensor, expected: Tensor, weight: Tensor) -> Tensor:
    return uphill - weight * (expected + 1e-30).log()


def _step(
    logits: Tensor,
    uphill: Tensor,
    noise: Tensor,
    seeds: Tensor,
    embeddings: Embeddings,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """The gradient is standardised at each position, over the tokens that are allowed."""
    allowed = logits.isfinite()
    count = allowed.sum(1, keepdim=True)
    uphill = (uphill - uphill.where(allowed, 0).sum(1, keepdim=True) / count).where(allowed, 0)
    uphill /= (uphill.square().sum(1, keepdim=True) / count).sqrt() + 1e-30
    logits = (1 - _DECAY) * logits - rate * uphill + noise * embeddings.noise(seeds)
    return logits, logits.argmax(1)
