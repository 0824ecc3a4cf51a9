"""How often the 95% intervals cover the truth, when the pairs of a state succeed together."""

from collections import Counter
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import typer

from pipeline.analysis.intervals import (
    difference_interval,
    share_interval,
    true_epsilon_interval,
)

# States, the pairs of each, and the beta distribution of a state's chance of success.
DESIGNS = ((30, 20, (1, 1)), (25, 75, (2, 6)), (100, 10, (4, 1)), (200, 1, (7, 3)))

# States, the pairs of each, and the correlation between two pairs of one state.
PAIRED_DESIGNS = (
    (16, 1, 0.0),
    (100, 1, 0.0),
    *product([4], [4], (0.0, 0.5, 1.0)),
    *product([20], [5], (0.0, 0.5, 1.0)),
    *product([5], [20], (0.0, 0.5, 1.0)),
    *product([25], [75], (0.0, 0.5, 1.0)),
)
DIFFERING = (0, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25)  # shares of the pairs
GAINING = (0, 0.2, 0.5, 0.8, 1)  # shares of those that differ

# States, the pairs of each, how many states are calibrated, and the correlation within one.
CALIBRATED_DESIGNS = (
    *((states, 1, some, 0.0) for states, some in ((30, 3), (30, 30), (1000, 10), (1000, 100))),
    *product([25], [75], (2, 5, 10, 25), [0.3]),
    *product([100], [5], [10], (0.05, 0.3)),
)
REACHABLE = (0.1, 0.5, 0.9)  # shares of the pairs
MISSED = (0.002, 0.05, 0.4, 0.9)  # shares of those


def coverage(states: int, size: int, beta: tuple[int, int], studies: int) -> float:
    rng, truth, covered = np.random.default_rng(0), beta[0] / sum(beta), 0
    for totals in rng.binomial(size, rng.beta(*beta, (studies, states))):
        kinds = zip(*np.unique(totals, return_counts=True), strict=True)
        low, high = share_interval([(size, total, count) for total, count in kinds])
        covered += low <= truth <= high
    return covered / studies


def paired(
    states: int, size: int, correlation: float, differing: float, gaining: float, studies: int
) -> tuple[float, float, float]:
    """For a difference: the coverage, the mean width, and the width that would just cover 95%."""
    rng = np.random.default_rng(0)
    chances = np.array([differing * gaining, differing * (1 - gaining), 1 - differing])
    concentration = 1 / np.clip(correlation, 1e-6, 0.99) - 1
    counts = rng.multinomial(size, rng.dirichlet(chances * concentration, (studies, states)))
    totals, truth = np.sort(counts[..., 0] - counts[..., 1]), chances[0] - chances[1]
    low, high = np.array([_interval(size, tuple(study)) for study in totals]).T
    errors = abs(totals.mean(1) / size - truth)
    covered = np.mean((low <= truth) & (truth <= high))
    return float(covered), float(np.mean(high - low)), 2 * float(np.quantile(errors, 0.95))


@cache
def _interval(size: int, totals: tuple[int, ...]) -> list[float]:
    return difference_interval([(size, total, totals.count(total)) for total in set(totals)])


def calibrated(
    design: tuple[int, int, int, float], reachable: float, missed: float, studies: int
) -> tuple[float, float, float]:
    """The coverage of the true ε over all states, of that of the study's own, and of the rate."""
    (states, size, some, correlation), rng = design, np.random.default_rng(0)
    concentration, covered = 1 / max(correlation, 1e-6) - 1, np.zeros(3)

    def among(pairs: Any, share: float) -> Any:
        chances = rng.beta(share * concentration, (1 - share) * concentration, states)
        return rng.binomial(pairs, chances)

    for _ in range(studies):
        known = among(size, reachable)
        misses, exact = among(known, missed), np.arange(states) < some
        left = size - known + misses
        kinds = _kinds(np.full(states, size), left, left * exact, (size - known) * exact)
        low, high = _true_epsilon(kinds)
        counted = _kinds(*(each[exact & (known > 0)] for each in (known, misses)))
        least, most = _rate(counted) if counted else (0, 1)
        own = 1 - known.mean() / size
        covered += low <= 1 - reachable <= high, low <= own <= high, least <= missed <= most
    return covered[0] / studies, covered[1] / studies, covered[2] / studies


def _kinds(*columns: Any) -> tuple[tuple[int, ...], ...]:
    counts = Counter(zip(*(column.tolist() for column in columns), strict=True))
    return tuple(sorted((*kind, count) for kind, count in counts.items()))


_true_epsilon = cache(true_epsilon_interval)


def _rate(kinds: Any) -> list[float]:
    return _true_epsilon(tuple((size, size, size, total, n) for size, total, n in kinds))


def main(studies: int = 2000) -> None:
    for states, size, beta in DESIGNS:
        print(f"{states} states of {size} pairs: {coverage(states, size, beta, studies):.1%}")
    print("\nPaired differences. The least width is that of one who knows the true spread.")
    for design in PAIRED_DESIGNS:
        least = min(paired(*design, *each, studies)[0] for each in product(DIFFERING, GAINING))
        few, many = (paired(*design, differing, 0.8, studies) for differing in (0.05, 0.25))
        print(
            "{} states of {} pairs, correlation {}:".format(*design),
            f"covers at least {least:.1%}; width {few[1]:.2f} (least {few[2]:.2f}) if 5% differ,",
            f"and {many[1]:.2f} (least {many[2]:.2f}) if 25% do",
        )
    print("\nCalibration. The least coverage, over the shares that are reachable and missed.")
    for sample in CALIBRATED_DESIGNS:
        each = [calibrated(sample, *shares, studies // 2) for shares in product(REACHABLE, MISSED)]
        print(
            "{} states of {} pairs, {} calibrated, correlation {}:".format(*sample),
            "true ε {:.1%}, the study's own {:.1%}, miss rate {:.1%}".format(*np.min(each, 0)),
        )


if __name__ == "__main__":
    typer.run(main)
