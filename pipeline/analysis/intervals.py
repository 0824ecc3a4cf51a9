"""95% intervals over states, as the pairs of one state are not independent.

Resampling cannot draw a state unlike those that were seen, so it fails where a few rare states
decide a mean. This is Gaffke's bound instead. Each state gets a random exponential weight, as in a
Bayesian bootstrap, and so does one more, which is the worst there could be for that end of the
interval. With one pair a state, a share's interval is then Clopper and Pearson's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy  # It loads its parts on first use, so a command with no interval does not wait.

Array: TypeAlias = np.ndarray[Any, Any]
Kinds: TypeAlias = Sequence[Sequence[float]]  # of states: (its size, its total, how many are so)

SMALLEST_EFFECT = 0.1  # tokens. `states_needed` never plans for less.

_TAIL = 0.025
_POWER = 0.8  # the chance that a study of `states_needed` shows its effect
_MOST_GROWTH = 1e6  # of a study, in `states_needed`
_CERTAIN = 40.0  # standard deviations
_DRAWS = 4000


def mean_interval(kinds: Kinds, least: float, most: float, together: float = 1) -> list[float]:
    """For all totals over all sizes, where a state's total over its size is `least` to `most`.

    So many intervals hold `together`, 95 times in 100, by Bonferroni's rule.
    """
    sizes, totals, counts = np.array(kinds, np.float64).T
    mean, size = totals @ counts / (sizes @ counts), usual_size(sizes, counts)

    def end(limit: float, sign: int) -> float:
        def excess(value: float) -> Array:
            return np.append(sign * (totals - value * sizes), sign * size * (limit - value))

        return interval_end(excess, counts, mean, limit, together)

    return [end(least, -1), end(most, 1)]


def usual_size(sizes: Array, counts: Array) -> float:
    """For the added state: that of the state which a random pair belongs to, on average."""
    return float(sizes**2 @ counts / (sizes @ counts))


def interval_end(
    excess: Callable[[float], Array], counts: Array, mean: float, limit: float, together: float = 1
) -> float:
    """The value, between the `mean` and the `limit`, that the weighted states seldom go beyond.

    `excess` says how far each kind of state goes beyond a value, and last the added state.
    """

    def surprise(value: float) -> float:
        return _surprise(excess(value), counts) - _critical(together)

    if math.isclose(mean, limit, abs_tol=1e-12) or surprise(limit) <= 0:
        return limit
    return float(scipy.optimize.brentq(surprise, mean, limit, xtol=1e-10 * abs(limit - mean)))


def states_needed(kinds: Kinds, most: float, together: float) -> int:
    """For a mean from -`most` to `most` to be told from 0, if it is as large as it seems."""
    sizes, totals, counts = np.array(kinds, np.float64).T
    mean = totals @ counts / (sizes @ counts)
    effect = math.copysign(min(max(abs(mean), SMALLEST_EFFECT), most), mean)
    against = -np.sign(effect) * (totals + (effect - mean) * sizes)
    excess = np.append(against, usual_size(sizes, counts) * most)

    def surprise(growth: float) -> float:
        wanted = _critical(together) + float(scipy.special.ndtri(_POWER))
        return _surprise(excess, growth * counts) - wanted

    if surprise(1) >= 0:
        return int(counts.sum())
    if surprise(_MOST_GROWTH) <= 0:
        return int(counts.sum() * _MOST_GROWTH)
    return math.ceil(float(counts.sum() * scipy.optimize.brentq(surprise, 1, _MOST_GROWTH)))


def _critical(together: float) -> float:
    return -float(scipy.special.ndtri(_TAIL / together))


def _surprise(excess: Array, counts: Array) -> float:
    """In standard deviations, how unlikely it is that the weighted excesses add up to over 0.

    The saddlepoint approximation needs no random draws, so it changes smoothly with the data, and
    it is accurate far into the tail. It gives 0 for a sum that is likely to be over 0.
    """
    if excess.max() <= 0:
        return _CERTAIN
    terms, counts = excess / excess.max(), np.append(counts, 1)
    if counts @ terms >= 0:
        return 0.0
    steepest = 1 - 0.5 / (counts.sum() + 1)
    tilt = scipy.optimize.brentq(lambda each: counts @ (terms / (1 - each * terms)), 0, steepest)
    root = math.sqrt(max(2 * counts @ np.log1p(-tilt * terms), 0))
    wald = tilt * math.sqrt(counts @ (terms / (1 - tilt * terms)) ** 2)
    return float(root + math.log(wald / root) / root) if root > 0.01 else 0.0


def true_epsilon_interval(kinds: Kinds) -> list[float]:
    """For a search's ε times the share of its failures that are unreachable, which a sample gives.

    A kind is a state's pairs, those not reached, those of them with an exact answer, those of
    these that are unreachable, and how many states are so. The two of the sample may be weighed,
    by at most 1. A product of two means has no saddlepoint, so its weights are drawn.
    """
    table = np.array(kinds, np.float64)
    counts, rng = table[:, -1], np.random.default_rng(0)
    # The added state's counts are the means over the states that have any.
    size, unreached = counts @ table[:, :2] / np.maximum(counts @ (table[:, :2] > 0), 1)
    seen = rng.gamma(counts, size=(_DRAWS, len(counts))) @ table[:, :-1]  # [draws, 4]
    weights, ends = rng.exponential(size=(_DRAWS, 1)), []
    for added, tail in ((size, unreached, unreached, 0), _TAIL), ((size,) * 4, 1 - _TAIL):
        pairs, left, settled, stuck = (seen + weights * added).T
        ends.append(float(np.quantile(left / pairs * stuck / np.maximum(settled, 1e-300), tail)))
    return ends
