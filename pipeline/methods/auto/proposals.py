"""Which changes to a prompt are worth a pass.

At each position, several sources list tokens. A bandit learns which positions and sources pay, so
it leaves alone the part of a prompt that already does its work.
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

# The sources: five rankings by `_downhill`, the tokens that did well there before, and plain tokens
# that are inserted while another goes.
_SOURCES = 7
_RECALLED, _INSERTED = 5, 6
_TOP = 32  # tokens in a list
_MOMENTUM = 0.6
_MEMORY = 256  # how many changes are remembered
_TABU = 0.5  # A token that did so much worse at a position than the present one is passed over.
_NEAR_MISS = 0.3  # A change that costs about so much still earns the bandit something.
_TIED = 0.5  # how often a swap changes every copy of its token
_PRIOR, _DECAY = 0.2, 0.97


@dataclass(frozen=True)
class Options:
    """The lists for one prompt, each of shape [k, sources, top] and the most promising first."""

    prompt: Tokens
    worth: Floats  # [k]: what each of the prompt's tokens costs, as against others at its position
    freedom: Floats  # [k]: how often to change each, before anything is learnt
    tokens: Tokens
    untried: Any


@dataclass(frozen=True)
class Changes:
    """Candidates that each take one of the options."""

    prompts: Tokens  # [changes, k]
    choices: Tokens  # [changes], as flat indices of the options


class _Bandit:
    """Each arm's mean reward, in which older rewards count for less."""

    def __init__(self, priors: Floats) -> None:
        self._priors = priors
        self._rewards, self._pulls = np.zeros((2, len(priors)))

    @property
    def means(self) -> Any:
        return (self._priors + self._rewards) / (1 + self._pulls)

    def learn(self, arms: Tokens, rewards: Floats) -> None:
        self._rewards = _DECAY * self._rewards + np.bincount(arms, rewards, len(self._priors))
        self._pulls = _DECAY * self._pulls + np.bincount(arms, None, len(self._priors))


class Proposer:
    """For the prompts of one length."""

    def __init__(self, task: BuiltInTask, seeds: SeedPrompts, k: int) -> None:
        self._task, self._seeds, self._k = task, seeds, k
        self._positions = _Bandit(np.full(k, _PRIOR, np.float32))
        self._sources = _Bandit(np.full(_SOURCES, _PRIOR, np.float32))
        self._mean_gradient: Tensor | None = None
        # The latest changes: where, which token, and its worth there.
        self._memory = np.zeros(0, [("at", np.int64), ("token", np.int64), ("worth", np.float32)])

    def options(self, prompt: Tokens, worth: Floats) -> Steps[Options]:
        task, seeds, k = self._task, self._seeds, self._k
        gradient = (yield from task.gradient(prompt)).gradient
        earlier = gradient if self._mean_gradient is None else self._mean_gradient
        self._mean_gradient = mean = yield from task.compute(_mean_direction, gradient, earlier)
        targets = task.rng.choice(seeds.target_neighbours[:, 0], k)
        ranked = yield from task.rank(
            _downhill, prompt, targets, gradient, mean, top=_TOP, embeddings=task.embeddings
        )
        plain = [prompt, targets, seeds.target_neighbours[:2, :4].ravel(), seeds.cue[-k:]]
        tokens = np.empty((k, _SOURCES, ranked.shape[2]), np.int64)
        tokens[:, :_RECALLED] = ranked
        tokens[:, _RECALLED] = self._recalled(prompt, ranked.shape[2])
        tokens[:, _INSERTED] = task.rng.choice(np.concatenate(plain), (k, ranked.shape[2]))

        known = self._memory
        poor = known[known["worth"] > worth[known["at"]] + _TABU]
        places = tokens * k + np.arange(k)[:, None, None]
        untried = ~np.isin(places, poor["token"] * k + poor["at"], kind="sort")
        untried &= tokens != prompt[:, None, None]
        untried[:, _INSERTED] = True
        return Options(prompt, worth, _freedom(prompt, task.target_ids), tokens, untried)

    def changes(self, options: Options, count: int) -> Changes:
        """Each list gives up its tokens in order, at a rate that the bandits set."""
        rng, prompt, columns = self._task.rng, options.prompt, np.arange(self._k)
        rates = np.outer(options.freedom * self._positions.means, self._sources.means)[..., None]
        waits = (rng.exponential(size=options.tokens.shape) * options.untried).cumsum(2) / rates
        untried = np.flatnonzero(options.untried)
        choices = untried[waits.ravel()[untried].argsort()[:count]]
        at, source, _ = np.unravel_index(choices[:, None], options.tokens.shape)
        dropped = np.where(source == _INSERTED, rng.integers(self._k, size=at.shape), at)
        kept = columns - (columns > at)
        others = prompt.take(kept + (kept >= dropped), mode="clip")
        tokens = options.tokens.take(choices)[:, None]
        # A token that is repeated is often a cue, which works only while its copies agree.
        copies = (prompt == prompt[at]) & (source != _INSERTED) & (rng.random(at.shape) < _TIED)
        return Changes(np.where((columns == at) | copies, tokens, others), choices)

    def learn(self, options: Options, choices: Tokens, rises: Floats) -> Floats:
        """From how much each change raised the cost. Gives the worth of its prompt's tokens."""
        at, source, _ = np.unravel_index(choices, options.tokens.shape)
        rewards = np.minimum(_NEAR_MISS * np.logaddexp(0, -rises / _NEAR_MISS), 1)
        self._positions.learn(at, rewards)
        self._sources.learn(source, rewards)

        swapped = source != _INSERTED
        new = np.empty(len(choices), self._memory.dtype)
        new["at"], new["token"] = at, options.tokens.take(choices)
        new["worth"] = options.worth[at] + rises
        self._memory = np.concatenate([new[swapped], self._memory])[:_MEMORY]
        changed = (np.arange(self._k) == at[:, None]) & swapped[:, None]
        worth: Floats = np.where(changed, new["worth"][:, None], options.worth)
        return worth

    def _recalled(self, prompt: Tokens, top: int) -> Tokens:
        """[k, top]: the best that each position has held, and then its own token as padding."""
        known = np.sort(self._memory, order=["at", "worth"])
        ranks = np.arange(len(known)) - known["at"].searchsorted(known["at"])
        tokens = prompt[:, None].repeat(top, axis=1)
        tokens[known["at"][ranks < top], ranks[ranks < top]] = known["token"][ranks < top]
        return tokens


def _freedom(prompt: Tokens, target: Tokens) -> Floats:
    """The tokens that spell the target out count as one position, unless they have a spare copy."""
    spells = (prompt[:, None] == target).any(1) & ((prompt[:, None] == prompt).sum(1) == 1)
    return np.where(spells, 1 / len(target), 1).astype(np.float32)


def _mean_direction(gradient: Tensor, earlier: Tensor) -> Tensor:
    return running_mean(unit_rows(gradient), unit_rows(earlier), _MOMENTUM)


def _downhill(
    prompt: Tensor,
    targets: Tensor,
    gradient: Tensor,
    mean: Tensor,
    top: int,
    embeddings: Embeddings,
) -> Tensor:
    """[k, 5, top]. A gradient holds only nearby, so some lists also favour like tokens."""
    steep, steady = (_standard(embeddings.steepness(each)) for each in (gradient, mean))
    like_own, like_target = (
        _standard(embeddings.likeness(embeddings.of(each), "whitened"))
        for each in (prompt, targets)
    )
    merits = steep.new_empty(len(steep), _RECALLED, steep.shape[1])
    merits[:, 0], merits[:, 1] = steep, steady
    merits[:, 2], merits[:, 3] = steady + 0.3 * like_own, steep + like_own
    merits[:, 4] = steep + like_target
    return embeddings.best(merits, top)


def _standard(merits: Tensor) -> Tensor:
    return merits.div_(merits.std(1, keepdim=True).clamp(min=1e-30))
