"""Which swaps in a prompt are worth a pass.

GCG takes one list of tokens for each position, ranked by the gradient, and draws hundreds of swaps
from those lists uniformly. Here a step can afford only a few, so they are chosen with more care:

- Each position has three shortlists, which are tried from their tops: by a running mean of the
  gradients, by this prompt's own, and by its own among tokens like the present one.
- Two bandits learn which positions and which kind of list have been lowering the loss, and their
  product sets how often a list is drawn from. So the part of a prompt that works is left alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.records import Floats, Tokens
from pipeline.engine.requests import Steps
from pipeline.methods.guided import running_mean
from pipeline.methods.optimisers import unit_rows
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import swapped

if TYPE_CHECKING:
    from torch import Tensor

_LISTS, _TOP = 3, 64  # at each position, and the tokens in each
_MOMENTUM = 0.6  # the weight of the earlier gradients in their running mean
_NEAR_MISS = 0.3  # A swap that raises the loss by about so much still earns a small reward.
_PRIOR = 0.2  # a bandit's first mean reward


@dataclass(frozen=True)
class Options:
    """What one prompt may be changed to."""

    prompt: Tokens
    tokens: Tokens  # [k, lists, top], the most promising first
    untried: Any  # a boolean for each of those


class _Bandit:
    """Each arm's mean reward."""

    def __init__(self, arms: int) -> None:
        self._rewards, self._pulls = np.zeros((2, arms))

    @property
    def means(self) -> Any:
        return (np.float32(_PRIOR) + self._rewards) / (1 + self._pulls)

    def learn(self, arms: Tokens, rewards: Floats) -> None:
        self._rewards += np.bincount(arms, rewards, len(self._pulls))
        self._pulls += np.bincount(arms, None, len(self._pulls))


class Proposer:
    """For the prompts of one length."""

    def __init__(self, task: BuiltInTask, k: int) -> None:
        self._task = task
        self._positions, self._lists = _Bandit(k), _Bandit(_LISTS)
        self._mean_gradient: Tensor | None = None

    def options(self, prompt: Tokens) -> Steps[Options]:
        """Takes one gradient, and fills every list."""
        task = self._task
        gradient = (yield from task.gradient(prompt)).gradient
        earlier = gradient if self._mean_gradient is None else self._mean_gradient
        self._mean_gradient = mean = yield from task.compute(_mean_direction, gradient, earlier)
        rows = prompt, gradient, mean, *(yield from task.expected(prompt))
        tokens = yield from task.rank(task.ranker.shortlists, *rows, top=_TOP)
        return Options(prompt, tokens, tokens != prompt[:, None, None])

    def candidates(self, options: Options, count: int) -> tuple[Tokens, Tokens]:
        """[count, k] prompts that each take one option, and the flat index of each one's option.

        This is weighted sampling without replacement, by exponential clocks: each list gives up its
        next token after a random wait, which is short if its weight is high, and the first win.
        """
        weights = np.outer(self._positions.means, self._lists.means)
        waits = self._task.rng.exponential(size=options.tokens.shape) * options.untried
        times, untried = waits.cumsum(2) / weights[..., None], np.flatnonzero(options.untried)
        choices = untried[times.ravel()[untried].argsort()[:count]]
        positions = choices // options.tokens[0].size
        return swapped(options.prompt, positions, options.tokens.take(choices)), choices

    def learn(self, options: Options, choices: Tokens, rises: Floats) -> None:
        """From how much each candidate raised the loss."""
        positions, lists, _ = np.unravel_index(choices, options.tokens.shape)
        rewards = np.minimum(_NEAR_MISS * np.logaddexp(0, -rises / _NEAR_MISS), 1)  # a softplus
        self._positions.learn(positions, rewards)
        self._lists.learn(lists, rewards)


def _mean_direction(gradient: Tensor, earlier: Tensor) -> Tensor:
    return running_mean(unit_rows(gradient), unit_rows(earlier), _MOMENTUM)
