"""A curve in two numbers: the mean least k, and the rate at which ε falls.

Arrays are over pairs. `states` are numbered from 0. `places` are the index of the least of the
curve's `lengths`, from 0, that reaches each pair, or `len(lengths)` if none does.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy

from pipeline.analysis.intervals import Array, interval_end, mean_interval, usual_size
from pipeline.analysis.rows import KEY, ArmKey, Database, Row

WithEnds: TypeAlias = tuple[float, float, float]  # an estimate, and the ends of its 95% interval

_FEWEST_POINTS = 3  # with a prompt and an ε above 0. Almost any two would fit.
_SLOWEST, _FASTEST = 1e-9, 50.0  # rates


def headline(database: Database, arm: ArmKey, lengths: list[int]) -> Row:
    """A pair that is not reached counts as one more than the longest length. The rate is null
    unless the fit passes through ε's interval at every length.
    """
    pairs = database.table(
        f"""SELECT arg_min(state, k) AS state, count(*) FILTER (reached IS NOT true) AS place,
            least(min(reached_length), $3) AS length
        FROM internal.facts JOIN internal.arms USING (arm)
        WHERE [{KEY}][:len($1)] = $1 AND list_contains($2, k) GROUP BY pair""",
        list(arm),
        lengths,
        missed := lengths[-1] + 1,
    )
    places = pairs["place"].to_numpy()
    _, states = np.unique(pairs["state"].to_numpy(), return_inverse=True)
    mean = bounded_mean(pairs["length"].to_numpy(), missed, states) if lengths[-1] else None
    rate = decay_rate(lengths, places, states) if places.max() > _FEWEST_POINTS else None
    for place, k in enumerate(lengths):
        if rate:
            _, low, high = bounded_mean(places > place, 1, states)
            rate = rate if low <= (places > 0).mean() * np.exp(-rate[0] * k) <= high else None
    return {
        name + end: value
        for name, values in (("mean_least_k", mean), ("rate", rate))
        for end, value in zip(("", "_low", "_high"), values or [None] * 3, strict=True)
    }


def bounded_mean(values: Array, most: int, states: Array) -> WithEnds:
    """Of values from 0 to `most`."""
    by_state = np.c_[np.bincount(states), np.bincount(states, values)]
    low, high = mean_interval(np.column_stack(_kinds(by_state)).tolist(), 0, most)
    return float(values.mean()), low, high


def decay_rate(lengths: Sequence[int], places: Array, states: Array) -> WithEnds | None:
    """r in ε(k) = ε(0) exp(-rk), by maximum likelihood.

    At the true rate the likelihood's derivative has a mean of 0 over states. The interval holds the
    rates at which that mean's own interval includes 0.
    """
    ks, by_state = np.array(lengths, float), np.zeros((states.max() + 1, len(lengths) + 1))
    np.add.at(by_state, (states, places), places > 0)
    counts, widths = by_state.sum(0), np.diff(ks)
    if by_state.any(1).sum() < 2 or not counts[1:-1].any() or not counts[2:].any():
        return None  # One state says nothing of others, or the likelihood has no maximum.
    kinds, alike = _kinds(by_state)
    size = usual_size(kinds.sum(1), alike)

    def scores(rate: float) -> Array:
        """The derivative of a pair's log likelihood, for each place."""
        gained = widths * np.exp(-rate * widths) / -np.expm1(-rate * widths)
        return np.concatenate([[0], gained - ks[:-1], [-ks[-1]]])

    def end(limit: float, sign: int) -> float:
        def excess(rate: float) -> Array:
            own = sign * scores(rate)
            return np.append(kinds @ own, size * own[1:].max())

        return interval_end(excess, alike, best, limit)

    best = scipy.optimize.brentq(lambda rate: counts @ scores(rate), _SLOWEST, _FASTEST)
    return best, end(_SLOWEST, -1), end(_FASTEST, 1)


def _kinds(by_state: Array) -> tuple[Array, Array]:
    """The distinct rows, and how many states have each."""
    return np.unique(by_state, axis=0, return_counts=True)
