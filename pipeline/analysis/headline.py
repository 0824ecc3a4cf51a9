"""A curve in two numbers: the mean least k, and the rate at which ε falls.

Both take the curve's `lengths`, from 0, and two arrays over pairs: `places`, the index of the least
length that reaches each, or `len(lengths)` if none does, and `states`, numbered from 0.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy

from pipeline.analysis.intervals import mean_interval
from pipeline.analysis.rows import KEY, ArmKey, Database, Row

Array: TypeAlias = np.ndarray[Any, Any]
Estimate: TypeAlias = tuple[float, float, float]  # with the ends of its 95% interval

_FEWEST_POINTS = 3  # with a prompt and an ε above 0. Almost any two would fit.


def headline(database: Database, arm: ArmKey, lengths: list[int]) -> Row:
    """The rate is null unless the fit passes through ε's interval at every length."""
    pairs = database.table(
        f"""SELECT arg_min(state, k) AS state, count(*) FILTER (reached IS NOT true) AS place
        FROM internal.facts JOIN internal.arms USING (arm)
        WHERE [{KEY}][:len($1)] = $1 AND list_contains($2, k) GROUP BY pair""",
        list(arm),
        lengths,
    )
    places = pairs["place"].to_numpy()
    _, states = np.unique(pairs["state"].to_numpy(), return_inverse=True)
    mean = mean_least_k(lengths, places, states) if lengths[-1] else None
    rate = decay_rate(lengths, places, states) if places.max() > _FEWEST_POINTS else None
    for place, k in enumerate(lengths):
        if rate:
            _, low, high = _mean(places > place, 1, states)
            rate = rate if low <= (places > 0).mean() * np.exp(-rate[0] * k) <= high else None
    return {
        name + end: value
        for name, values in (("mean_least_k", mean), ("rate", rate))
        for end, value in zip(("", "_low", "_high"), values or [None] * 3, strict=True)
    }


def mean_least_k(lengths: Sequence[int], places: Array, states: Array) -> Estimate:
    """A restricted mean: a pair that is not reached counts as one more than the longest length."""
    return _mean(np.array([*lengths, lengths[-1] + 1])[places], lengths[-1] + 1, states)


def _mean(values: Array, most: int, states: Array) -> Estimate:
    """Of whole numbers from 0 to `most`, by resampling states."""
    by_state = np.c_[most * np.bincount(states), np.bincount(states, values)].astype(int)
    kinds, counts = np.unique(by_state, axis=0, return_counts=True)
    low, high = mean_interval(np.c_[kinds, counts].tolist())  # of values / most
    return float(values.mean()), most * max(low, 0.0), most * high


def decay_rate(lengths: Sequence[int], places: Array, states: Array) -> Estimate | None:
    """r in ε(k) = ε(0) exp(-rk), by maximum likelihood. Its interval is the sandwich estimator's
    over states, on a log scale, and never narrower than if the pairs were independent.
    """
    ks = np.array(lengths, float)
    counts, widths = np.bincount(places, minlength=len(ks) + 1), np.diff(ks)
    needing = len(np.unique(states[places > 0]))
    if needing < 2 or not counts[1:-1].any() or not counts[2:].any():
        return None  # The likelihood has no maximum, or nothing to say how sure it is.

    def scores(rate: float) -> Array:
        """The derivative of a pair's log likelihood, for each place."""
        gained = widths * np.exp(-rate * widths) / -np.expm1(-rate * widths)
        return np.concatenate([[0], gained - ks[:-1], [-ks[-1]]])

    rate = scipy.optimize.brentq(lambda each: counts @ scores(each), 1e-12, 50)
    curvature = widths**2 * np.exp(-rate * widths) / np.expm1(-rate * widths) ** 2
    information = counts[1:-1] @ curvature
    spread = np.square(np.bincount(states, scores(rate)[places])).sum() * needing / (needing - 1)
    error = np.sqrt(max(spread, information)) / information
    factor = float(np.exp(scipy.special.stdtrit(needing - 1, 0.975) * error / rate))
    return rate, rate / factor, rate * factor
