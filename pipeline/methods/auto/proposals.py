"""Which changes to a prompt are worth a pass.

GCG takes one list of tokens for each position, ranked by the gradient, and draws hundreds of swaps
from those lists uniformly. Here a step can afford only a few, so they are chosen with more care:

- Each position has several lists, one from each *source*, and a list is tried from its top.
- Two bandits learn which positions and which sources have been lowering the loss, and their product
  sets how often a list is drawn from. So the part of a prompt that does its work is left alone.
- Every swap that was scored is remembered, with its *relative loss*: the sum of the changes in loss
  that led from the position's first token to this one. Good tokens are offered again in other
  company, and poor ones are not.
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

# The sources: five rankings by `_rankings`, then the tokens that did well at the position before,
# and last plain tokens, which are inserted there while another position is deleted.
_SOURCES, _RECALLED, _INSERTED = 7, 5, 6
_TOP = 32  # tokens in a list
_MOMENTUM = 0.6  # the weight of the earlier gradients in their running mean
_MEMORY = 256  # how many swaps are remembered
_TABU = 0.5  # A token whose relative loss is so far above the present one's is not offered.
_NEAR_MISS = 0.3  # A change that raises the loss by about so much still earns a small reward.
_TIED = 0.5  # how often a swap changes every copy of its token
_PRIOR, _DECAY = 0.2, 0.97  # a bandit's first mean reward, and what a step leaves of its record


@dataclass(frozen=True)
class Options:
    """What one prompt may be changed to."""

    prompt: Tokens
    relative_loss: Floats  # [k], of its own tokens
    position_weights: Floats  # [k]: how often to change each, before anything is learnt
    tokens: Tokens  # [k, sources, top], the most promising first
    untried: Any  # a boolean for each of those


class _Bandit:
    """Each arm's mean reward, in which older rewards count for less."""

    def __init__(self, arms: int) -> None:
        self._rewards, self._pulls = np.zeros((2, arms))

    @property
    def means(self) -> Any:
        return (np.float32(_PRIOR) + self._rewards) / (1 + self._pulls)

    def learn(self, arms: Tokens, rewards: Floats) -> None:
        self._rewards = _DECAY * self._rewards + np.bincount(arms, rewards, len(self._pulls))
        self._pulls = _DECAY * self._pulls + np.bincount(arms, None, len(self._pulls))


class Proposer:
    """For the prompts of one length."""

    def __init__(self, task: BuiltInTask, seeds: SeedPrompts, k: int) -> None:
        self._task, self._seeds, self._k = task, seeds, k
        self._positions, self._sources = _Bandit(k), _Bandit(_SOURCES)
        self._mean_gradient: Tensor | None = None
        fields = [("position", np.int64), ("token", np.int64), ("relative_loss", np.float32)]
        self._swaps = np.zeros(0, fields)  # the latest first

    def options(self, prompt: Tokens, relative_loss: Floats) -> Steps[Options]:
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
        tokens = np.empty((k, _SOURCES, ranked.shape[2]), np.int64)
        tokens[:, :_RECALLED] = ranked
        tokens[:, _RECALLED] = self._recalled(prompt, ranked.shape[2])
        tokens[:, _INSERTED] = task.rng.choice(np.concatenate(plain), (k, ranked.shape[2]))

        swaps = self._swaps
        poor = swaps[swaps["relative_loss"] > relative_loss[swaps["position"]] + _TABU]
        codes = tokens * k + np.arange(k)[:, None, None]  # one number for a token at a position
        untried = ~np.isin(codes, poor["token"] * k + poor["position"], kind="sort")
        untried &= tokens != prompt[:, None, None]
        untried[:, _INSERTED] = True
        weights = _position_weights(prompt, task.target_ids)
        return Options(prompt, relative_loss, weights, tokens, untried)

    def candidates(self, options: Options, count: int) -> tuple[Tokens, Tokens]:
        """[count, k] prompts that each take one option, and the flat index of each one's option.

        This is weighted sampling without replacement, by exponential clocks: each list gives up its
        next token after a random wait, which is short if its weight is high, and the first win.
        """
        rng, prompt, columns = self._task.rng, options.prompt, np.arange(self._k)
        weights = np.outer(options.position_weights * self._positions.means, self._sources.means)
        waits = rng.exponential(size=options.tokens.shape) * options.untried
        times, untried = waits.cumsum(2) / weights[..., None], np.flatnonzero(options.untried)
        choices = untried[times.ravel()[untried].argsort()[:count]]

        # Every change deletes one position and puts a token at one. For a swap they are the same.
        position, source, _ = np.unravel_index(choices[:, None], options.tokens.shape)
        is_swap = source != _INSERTED
        deleted = np.where(is_swap, position, rng.integers(self._k, size=position.shape))
        among_the_rest = columns - (columns > position)
        rest = prompt.take(among_the_rest + (among_the_rest >= deleted), mode="clip")
        # A token that is repeated is often a cue, which works only while its copies agree.
        copies = (prompt == prompt[position]) & is_swap & (rng.random(position.shape) < _TIED)
        tokens = options.tokens.take(choices)[:, None]
        return np.where((columns == position) | copies, tokens, rest), choices

    def learn(self, options: Options, choices: Tokens, rises: Floats) -> Floats:
        """From how much each candidate raised the loss. Gives [candidates, k] relative losses."""
        position, source, _ = np.unravel_index(choices, options.tokens.shape)
        rewards = np.minimum(_NEAR_MISS * np.logaddexp(0, -rises / _NEAR_MISS), 1)  # a softplus
        self._positions.learn(position, rewards)
        self._sources.learn(source, rewards)

        is_swap, new = source != _INSERTED, np.empty(len(choices), self._swaps.dtype)
        new["position"], new["token"] = position, options.tokens.take(choices)
        new["relative_loss"] = options.relative_loss[position] + rises
        self._swaps = np.concatenate([new[is_swap], self._swaps])[:_MEMORY]
        changed = (np.arange(self._k) == position[:, None]) & is_swap[:, None]
        return np.where(changed, new["relative_loss"][:, None], options.relative_loss)

    def _recalled(self, prompt: Tokens, top: int) -> Tokens:
        """[k, top]: the best that each position has held, and then its own token as padding."""
        swaps = np.sort(self._swaps, order=["position", "relative_loss"])
        ranks = np.arange(len(swaps)) - swaps["position"].searchsorted(swaps["position"])
        tokens, best = prompt[:, None].repeat(top, axis=1), swaps[ranks < top]
        tokens[best["position"], ranks[ranks < top]] = best["token"]
        return tokens


def _position_weights(prompt: Tokens, target: Tokens) -> Floats:
    """The tokens that spell the target out count as one position, unless they have a spare copy."""
    spells = (prompt[:, None] == target).any(1) & ((prompt[:, None] == prompt).sum(1) == 1)
    return np.where(spells, 1 / len(target), 1).astype(np.float32)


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
    """[k, 5, top], by this gradient and by the running mean. A gradient holds only nearby, so some
    lists also favour tokens like the present one, or like the target.
    """
    steep, steady = embeddings.steepness(gradient), embeddings.steepness(mean)
    like_own, like_target = embeddings.closeness(prompt), embeddings.closeness(targets)
    merits = steep.new_empty(len(steep), _RECALLED, steep.shape[1])
    merits[:, 0], merits[:, 1] = steep, steady
    merits[:, 2], merits[:, 3] = steady + 0.3 * like_own, steep + like_own
    merits[:, 4] = steep + like_target
    return embeddings.best(merits, top)
