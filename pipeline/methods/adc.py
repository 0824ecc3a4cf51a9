"""Adaptive dense-to-sparse constrained optimisation (Hu et al., arXiv 2405.09113).

Each position holds a distribution over the vocabulary, which descends with heavy momentum. After
each step it is cut to its likeliest tokens: the fewer of the target's tokens are wrong, the fewer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from pipeline.core.records import Tokens
from pipeline.engine.requests import GRADIENT_PASSES, Parallel, Steps
from pipeline.methods.guided import Momentum, ScalesNorms
from pipeline.methods.starts import FromTokens
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import TriedPrompts

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.engine.embeddings import Embeddings

_STEP_PASSES = GRADIENT_PASSES + 1  # and the candidate
_PUBLISHED_RESTARTS, _FEWEST_STEPS = 8, 500
_SMOOTHING = 0.01  # the weight of a step in the running count of wrong tokens
_MOST_WRONG = 16  # beyond which no token is cut


@dataclass
class _Descent:
    weights: Tensor  # [k, vocabulary]
    prompt: Tokens  # the likeliest tokens
    velocity: tuple[Tensor, ...] = ()
    wrong: float | None = None


class Adc(ScalesNorms, FromTokens):
    screens: ClassVar[bool] = True

    rate: PositiveFloat = 10.0
    momentum: Momentum = 0.99
    # By default the published number, or fewer where a length's budget would buy too few steps.
    restarts: PositiveInt | None = None

    def step_width(self) -> int:
        return 32 * (self.restarts or 1)  # as each position holds a vocabulary of numbers

    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        affordable = max(int((stop - task.spent) / _STEP_PASSES / _FEWEST_STEPS), 1)
        restarts = self.restarts or min(affordable, _PUBLISHED_RESTARTS)
        first, tried = (yield from self.first_tokens(task, k)), TriedPrompts()
        given = self.start != "random" or task.spent_earlier(k) > 0
        descents = yield Parallel(
            [_begin(task, first, given and not each) for each in range(restarts)]
        )
        for _ in self.each_step(task, k, stop, restarts * _STEP_PASSES):
            yield Parallel([self._advance(task, each) for each in descents])
            prompts = np.stack([each.prompt for each in descents])
            if new := tried.new_rows(prompts):
                yield from task.score(prompts[new])

    def _advance(self, task: BuiltInTask, descent: _Descent) -> Steps[None]:
        embeddings, k = task.embeddings, len(descent.prompt)
        vectors = yield from task.compute(embeddings.blend, descent.weights)
        result = yield from task.gradient(vectors, spelling=descent.prompt)
        before = result.wrong if descent.wrong is None else descent.wrong
        descent.wrong = before + _SMOOTHING * (result.wrong - before)
        # A fraction is met on average, by rounding it up at some of the positions.
        sparsity = 2 ** min(descent.wrong, _MOST_WRONG) + task.rng.permutation(k) / k
        most = min(2 ** min(len(task.problem.target), _MOST_WRONG), len(task.vocabulary.allowed))
        kept = np.minimum(sparsity.astype(np.int64), min(most, len(task.tokens)))
        rows = descent.weights, result.gradient, kept, task.banned_rows(k), *descent.velocity
        settings: dict[str, Any] = {"rate": self.rate, "momentum": self.momentum, "most": most}
        descent.weights, velocity, likeliest = yield from task.compute(
            _step, *rows, embeddings=embeddings, **settings
        )
        descent.velocity, descent.prompt = (velocity,), (yield from task.fetch(likeliest))


def _begin(task: BuiltInTask, prompt: Tokens, given: bool) -> Steps[_Descent]:
    k = len(prompt)
    rows = prompt, np.full((k, 1), given), task.rng.integers(2**62, size=k), task.banned_rows(k)
    return _Descent((yield from task.compute(_start, *rows, embeddings=task.embeddings)), prompt)


def _start(
    prompt: Tensor, given: Tensor, seeds: Tensor, banned: Tensor, embeddings: Embeddings
) -> Tensor:
    """The prompt's own tokens where it was given, and else a dense random distribution."""
    dense = (embeddings.zero_logits(banned) + embeddings.noise(seeds)).softmax(1)
    return dense.new_zeros(dense.shape).scatter(1, prompt[:, None], 1.0).where(given, dense)


def _step(
    weights: Tensor,
    gradient: Tensor,
    kept: Tensor,
    banned: Tensor,
    velocity: Tensor | float = 0.0,
    *,
    embeddings: Embeddings,
    rate: float,
    momentum: float,
    most: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The velocity is kept by embedding, of which that by token is a linear function."""
    velocity = gradient + momentum * velocity
    moved = weights - rate * embeddings.products(velocity) + embeddings.zero_logits(banned)
    values, tokens = moved.topk(most)
    within = values >= values.gather(1, kept[:, None] - 1)
    values = (values.relu() + 1e-6) * within
    sparse = weights.new_zeros(weights.shape).scatter(1, tokens, values / values.sum(1, True))
    return sparse, velocity, tokens[:, 0]
