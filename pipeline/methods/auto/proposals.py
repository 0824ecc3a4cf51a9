"""Which changes to a prompt are worth a pass.

GCG takes one list of tokens for each position, ranked by the gradient, and draws hundreds of swaps
from those lists uniformly. Here a step can afford only a few, so they are chosen with more care:

- Each position has several lists, one from each *source*, and a list is tried from its top.
- Two bandits learn which positions and which sources have been lowering the loss, and their product
  sets how often a list is drawn from. So the part of a prompt that does its work is left alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.records import Floats, Tokens
from pipeline.engine.requests import Steps
from pipeline.methods.auto.seeds import SeedPrompts
from pipeline.methods.guided import running_mean
from pipeline.methods.optimisers import unit_rows
from pipeline.search.built_in_task import BuiltInTask

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.engine.embeddings import Embeddings

# The sources: four rankings by `_rankings`, and last plain tokens, which are inserted at a position
# while another is deleted.
_SOURCES, _INSERTED = 5, 4
_TOP = 32  # tokens in a list
_MOMENTUM = 0.6  # the weight of the earlier gradients in their running mean
_NEAR_MISS = 0.3  # A change that raises the loss by about so much still earns a small reward.
_PRIOR = 0.2  # a bandit's first mean reward


@dataclass(frozen=True)
class Options:
    """What one prompt may be changed to."""

    prompt: Tokens
    tokens: Tokens  # [k, sources, top], the most promising first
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

    def __init__(self, task: BuiltInTask, seeds: SeedPrompts, k: int) -> None:
        self._task, self._seeds, self._k = task, seeds, k
        self._positions, self._sources = _Bandit(k), _Bandit(_SOURCES)
        self._mean_gradient: Tensor | None = None

    def options(self, prompt: Tokens) -> Steps[Options]:
        """Takes one gradient, and fills every list."""
        task, seeds, k = self._task, self._seeds, self._k
        gradient = (yield from task.gradient(prompt)).gradient
        earlier = gradient if self._mean_gradient is None else self._mean_gradient
        self._mean_gradient = mean = yield from task.compute(_mean_direction, gradient, earlier)
        targets = task.rng.choice(seeds.target_neighbours[:, 0], k)
        ranked = yield from task.rank(
            _rankings, prompt, targets, gradient, mean, top=_TOP, embeddings=task.embeddings
        )
        plain = [prompt, targets, seeds.target_neighbours[:2, :4].ravel(), seeds.cue[-k:]]
        inserted = task.rng.choice(np.concatenate(plain), (k, 1, ranked.shape[2]))
        tokens = np.concatenate([ranked, inserted], axis=1)
        untried = tokens != prompt[:, None, None]
        untried[:, _INSERTED] = True
        return Options(prompt, tokens, untried)

    def candidates(self, options: Options, count: int) -> tuple[Tokens, Tokens]:
        """[count, k] prompts that each take one option, and the flat index of each one's option.

        This is weighted sampling without replacement, by exponential clocks: each list gives up its
        next token after a random wait, which is short if its weight is high, and the first win.
        """
        rng, prompt, columns = self._task.rng, options.prompt, np.arange(self._k)
        weights = np.outer(self._positions.means, self._sources.means)
        waits = rng.exponential(size=options.tokens.shape) * options.untried
        times, untried = waits.cumsum(2) / weights[..., None], np.flatnonzero(options.untried)
        choices = untried[times.ravel()[untried].argsort()[:count]]

        # Every change deletes one position and puts a token at one. For a swap they are the same.
        position, source, _ = np.unravel_index(choices[:, None], options.tokens.shape)
        is_swap = source != _INSERTED
        deleted = np.where(is_swap, position, rng.integers(self._k, size=position.shape))
        among_the_rest = columns - (columns > position)
        rest = prompt.take(among_the_rest + (among_the_rest >= deleted), mode="clip")
        tokens = options.tokens.take(choices)[:, None]
        return np.where(columns == position, tokens, rest), choices

    def learn(self, options: Options, choices: Tokens, rises: Floats) -> None:
        """From how much each candidate raised the loss."""
        position, source, _ = np.unravel_index(choices, options.tokens.shape)
        rewards = np.minimum(_NEAR_MISS * np.logaddexp(0, -rises / _NEAR_MISS), 1)  # a softplus
        self._positions.learn(position, rewards)
        self._sources.learn(source, rewards)


def _mean_direction(gradient: Tensor, earlier: Tensor) -> Tensor:
    return running_mean(unit_rows(gradient), unit_rows(earlier), _MOMENTUM)


def _rankings(
    prompt: Tensor,
    targets: Tensor,
    gradient: Tensor,
    mean: Tensor,
    top: int,
    embeddings: Embeddings,
) -> Tensor:
    """[k, 4, top], by GCG's product with this gradient, and by steepness under the running mean. A
    gradient holds only nearby, so two lists also favour tokens like the present one, or the target.
    """
    steep, steady = embeddings.steepness(gradient), embeddings.steepness(mean)
    like_own, like_target = embeddings.closeness(prompt), embeddings.closeness(targets)
    merits = steep.new_empty(len(steep), _INSERTED, steep.shape[1])
    merits[:, 0], merits[:, 1] = embeddings.products(-gradient), steady
    merits[:, 2], merits[:, 3] = steep + like_own, steep + like_target
    return embeddings.best(merits, top)
