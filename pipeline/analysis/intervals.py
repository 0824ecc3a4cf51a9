"""95% intervals over states, as the pairs of one state are not independent."""

import math
from collections.abc import Sequence

import numpy as np
import scipy  # It loads `stats` on first use, so a command with no interval does not wait for it.

_DRAWS = 4000
_TAIL = 0.025

Kinds = Sequence[Sequence[int]]  # of states: (its pairs, their total, how many states are so)


def share_interval(kinds: Kinds) -> list[float]:
    """For a share of pairs. It is never narrower than if the pairs were independent."""
    low, high = mean_interval(kinds)
    pairs = sum(size * states for size, _, states in kinds)
    total = sum(total * states for _, total, states in kinds)
    # Wilson's interval does not shrink to nothing near 0 and 1, as resampling does.
    wilson = scipy.stats.binomtest(total, pairs, total / pairs).proportion_ci(
        1 - 2 * _TAIL, "wilson"
    )
    return [max(min(low, float(wilson.low)), 0.0), min(max(high, float(wilson.high)), 1.0)]


def true_epsilon_interval(kinds: Sequence[Sequence[float]]) -> list[float]:
    """For a search's ε times the share of its failures that are unreachable, which a sample gives.

    A kind is a state's pairs, those not reached, those of them with an exact answer, those of
    these that are unreachable, and how many states are so. The two of the sample may be weighed,
    by at most 1. For a plain share, the first three are alike.

    Resampling a few states cannot draw one unlike them. So this is Gaffke's bound: a Bayesian
    bootstrap with one more state, which is the worst that there could be for that end. With one
    pair a state and every answer exact, it is Clopper and Pearson's interval.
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


def difference_interval(kinds: Kinds) -> list[float]:
    """For the mean over pairs of -1, 0 or 1, where few pairs may differ from 0.

    Resampling cannot draw a loss if none was seen. So this is Bonett and Price's adjusted Wald
    interval, over states: it adds one state that gains all its pairs and one that loses them.
    """
    sizes, totals, counts = np.array(kinds, np.float64).T
    if np.ptp(totals / sizes) == 0:
        return mean_interval(kinds)
    states, pairs = counts.sum(), sizes @ counts
    # Their size lies between the largest change in a state and a whole state's. With the first,
    # benchmarks/intervals.py finds too little coverage, and with the second, needless width.
    added = math.sqrt(abs(totals).max() * pairs / states)
    mean = totals @ counts / (pairs + 2 * added)
    squares = (totals - mean * sizes) ** 2 @ counts + 2 * added**2 * (1 + mean**2)
    error = math.sqrt(squares) / (pairs + 2 * added)
    half = scipy.special.stdtrit(states - 1, 1 - _TAIL) * error + 0.5 / pairs  # for continuity
    return [max(float(mean - half), -1.0), min(float(mean + half), 1.0)]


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
    # Resampling few states understates their spread, and takes that spread as known.
    student, normal = scipy.special.stdtrit(states - 1, 1 - _TAIL), scipy.special.ndtri(1 - _TAIL)
    widening = float(student / normal) * math.sqrt(states / (states - 1))
    return [float(end) for end in np.clip(mean + (ends - mean) * widening, -1, 1)]
