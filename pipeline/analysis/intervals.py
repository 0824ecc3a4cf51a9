"""95% intervals that resample states, as the pairs of one state are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_DRAWS = 4000
_TAIL = 0.025
_Z = NormalDist().inv_cdf(1 - _TAIL)

Kinds = Sequence[Sequence[int]]  # of states: (its pairs, their total, how many states are so)


def share_interval(kinds: Kinds) -> list[float]:
    """For a share of pairs. It is never narrower than if the pairs were independent."""
    low, high = mean_interval(kinds)
    pairs = sum(size * states for size, _, states in kinds)
    share = sum(total * states for _, total, states in kinds) / pairs
    # Wilson's interval, which does not shrink to nothing near 0 and 1 as resampling does.
    centre = (pairs * share + _Z**2 / 2) / (pairs + _Z**2)
    half = _Z * math.sqrt(pairs * share * (1 - share) + _Z**2 / 4) / (pairs + _Z**2)
    return [max(min(low, centre - half), 0.0), min(max(high, centre + half), 1.0)]


def mean_interval(kinds: Kinds) -> list[float]:
    """For the mean over pairs of a value between -1 and 1."""
    sizes, totals, counts = np.array(kinds, np.int64).T
    states, mean = int(counts.sum()), float(totals @ counts / (sizes @ counts))
    if states == 1:
        return [-1.0, 1.0]
    if np.ptp(totals / sizes) == 0:
        unseen = 1 - _TAIL ** (1 / states)  # the largest share of states that may yet differ
        return [max(mean - unseen, -1.0), min(mean + unseen, 1.0)]
    # Drawing states is drawing how many of each kind there are, whatever the study's size.
    drawn = np.random.default_rng(0).multinomial(states, counts / states, _DRAWS)
    ends = np.quantile(drawn @ totals / (drawn @ sizes), [_TAIL, 1 - _TAIL])
    return [float(end) for end in np.clip(mean + (ends - mean) * _widening(states), -1, 1)]


def _widening(states: int) -> float:
    """Resampling few states understates their spread, and takes that spread as known."""
    freedom = states - 1
    # Student's t over z, by the Cornish-Fisher expansion.
    student = 1 + (_Z**2 + 1) / (4 * freedom) + (5 * _Z**4 + 16 * _Z**2 + 3) / (96 * freedom**2)
    return student * math.sqrt(states / freedom)
