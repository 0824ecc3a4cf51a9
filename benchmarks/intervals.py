"""How often the 95% intervals cover the truth, when the pairs of a state succeed together."""

from collections import Counter
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import typer

from pipeline import least_k_differences, trend
from pipeline.analysis.headline import bounded_mean, decay_rate
from pipeline.analysis.intervals import Array, mean_interval, true_epsilon_interval

# States, the pairs of each, and the beta distribution of a state's chance of success.
DESIGNS = (
    (30, 20, (1, 1)),
    (25, 75, (2, 6)),
    (100, 10, (4, 1)),
    (200, 1, (7, 3)),
    (200, 20, (2, 2)),
)
# Shares of 5%, 2% and 95%, which a few states decide.
SKEWED = tuple(
    (states, 75, beta) for states in (10, 25) for beta in ((0.1, 1.9), (0.05, 2.5), (1.9, 0.1))
)
# States, the pairs of each, and the share of states that no prompt steers.
HARD_DESIGNS = ((25, 75, 0.05), (10, 20, 0.1), (20, 1, 0.1), (200, 1, 0.02), (200, 5, 0.02))

# States, the pairs of each, and the correlation between two pairs of one state.
PAIRED_DESIGNS = (
    (16, 1, 0.0),
    (100, 1, 0.0),
    *product([4], [4], (0.0, 1.0)),
    *product([20], [5], (0.0, 0.5, 1.0)),
    *product([25], [75], (0.5, 1.0)),
)
DIFFERING = (0.02, 0.1, 0.25)  # shares of the pairs
GAINING = (0.5, 0.8, 1)  # shares of those that differ

# States, the pairs of each, how many states are calibrated, and the correlation within one.
CALIBRATED_DESIGNS = (
    *((states, 1, some, 0.0) for states, some in ((30, 3), (30, 30), (1000, 10), (1000, 100))),
    *product([25], [75], (2, 5, 10, 25), [0.3]),
    *product([100], [5], [10], (0.05, 0.3)),
)
REACHABLE = (0.1, 0.5, 0.9)  # shares of the pairs
MISSED = (0.002, 0.05, 0.4, 0.9)  # shares of those

LONGEST = 10  # of the simulated lengths


def coverage(
    states: int, size: int, beta: tuple[float, float], studies: int, *, uneven: bool = False
) -> float:
    """Of a share. `uneven` states have from one pair to several times `size`."""
    rng, truth = np.random.default_rng(0), beta[0] / sum(beta)
    shape = studies, states
    sizes = rng.geometric(1 / size, shape) if uneven else np.full(shape, size)
    totals = rng.binomial(sizes, rng.beta(*beta, shape))
    ends = np.array([_interval(_kinds(*each), 0, 1) for each in zip(sizes, totals, strict=True)])
    return _covered(ends, truth)


def paired(
    states: int, size: int, correlation: float, differing: float, gaining: float, studies: int
) -> tuple[float, float, float]:
    """For a difference: the coverage, the mean width, and the width that would just cover 95%."""
    rng = np.random.default_rng(0)
    chances = np.array([differing * gaining, differing * (1 - gaining), 1 - differing])
    concentration = 1 / np.clip(correlation, 1e-6, 0.99) - 1
    counts = rng.multinomial(size, rng.dirichlet(chances * concentration, (studies, states)))
    totals, truth = counts[..., 0] - counts[..., 1], chances[0] - chances[1]
    ends = np.array([_interval(_kinds(np.full(states, size), each), -1, 1) for each in totals])
    errors = abs(totals.mean(1) / size - truth)
    return _covered(ends, truth), float(np.diff(ends).mean()), 2 * float(np.quantile(errors, 0.95))


def lengths_needed(rng: np.random.Generator, states: int, size: int, hard: float) -> Array:
    """[states, size]. Each state has its own mean, and the `hard` ones miss at every length."""
    lengths = rng.poisson(rng.gamma(6, 0.4, (states, 1)), (states, size))
    return np.where(rng.random((states, 1)) < hard, LONGEST + 1, lengths.clip(max=LONGEST + 1))


def least_k_coverage(states: int, size: int, hard: float, studies: int) -> float:
    rng, of_pairs = np.random.default_rng(0), np.arange(states).repeat(size)
    drawn = (lengths_needed(rng, states, size, hard).ravel() for _ in range(studies))
    ends = np.array([bounded_mean(each, LONGEST + 1, of_pairs)[1:] for each in drawn])
    return _covered(ends, lengths_needed(rng, 10**6, 1, hard).mean())


def rate_coverage(states: int, size: int, studies: int) -> float:
    """Of the rate of a curve that is exponential, where most pairs of a state need one length."""
    rng, rate, lengths, ends = np.random.default_rng(0), 0.3, [0, 1, 2, 4, 8], []
    epsilons, of_pairs = 0.8 * np.exp(-rate * np.array(lengths)), np.arange(states).repeat(size)
    for _ in range(studies):
        follows, own = rng.random((2, len(of_pairs)))
        luck = np.where(follows < 0.7, rng.random(states)[of_pairs], own)
        if found := decay_rate(lengths, (luck[:, None] < epsilons).sum(1), of_pairs):
            ends.append(found[1:])
    return _covered(np.array(ends), rate)


def outcomes_of(lengths: Array) -> pa.Table:
    """From [models, states, pairs of each], for one family whose sizes rise by tens."""
    model, state, target = np.indices(lengths.shape).reshape(3, -1)
    return pa.table(
        {
            "model": [f"m-{10**each}m" for each in model.tolist()],
            "parameters": 10**6 * 10**model,
            "state": state,
            "pair_id": state * lengths.shape[2] + target,
            "k": np.full(lengths.size, LONGEST),
            "reached": lengths.ravel() <= LONGEST,
            "prompt_length": lengths.ravel(),
        }
    )


def together(states: int, size: int, hard: float, studies: int, *, alike: bool) -> Array:
    """For seven models: how often all of their differences are covered at once, and their slope.

    Unless they are `alike`, only the smallest has `hard` states.
    """
    rng, covered = np.random.default_rng(0), np.zeros(2)
    shares = [hard] * 7 if alike else [hard, *[0.0] * 6]
    true = {share: lengths_needed(rng, 10**6, 1, share).mean() for share in shares}
    means = {f"m-{10**place}m": true[share] for place, share in enumerate(shares)}
    slope = np.polyfit(np.arange(7), list(means.values()), 1)[0]
    for _ in range(studies):
        table = outcomes_of(np.stack([lengths_needed(rng, states, size, each) for each in shares]))
        holds = [
            row["difference_low"]
            <= means[row["model"]] - means[row["other_model"]]
            <= row["difference_high"]
            for row in least_k_differences(table).to_pylist()
        ]
        (line,) = trend(table).to_pylist()
        covered += all(holds), line["slope_low"] <= slope <= line["slope_high"]
    return covered / studies


def _covered(ends: Array, truth: float) -> float:
    return float(np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])))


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
        least, most = _interval(counted, 0, 1) if counted else (0, 1)
        own = 1 - known.mean() / size
        covered += low <= 1 - reachable <= high, low <= own <= high, least <= missed <= most
    return covered[0] / studies, covered[1] / studies, covered[2] / studies


def _kinds(*columns: Any) -> tuple[tuple[int, ...], ...]:
    counts = Counter(zip(*(column.tolist() for column in columns), strict=True))
    return tuple(sorted((*kind, count) for kind, count in counts.items()))


_true_epsilon, _interval = cache(true_epsilon_interval), cache(mean_interval)


def main(studies: int = 1000) -> None:
    """The slower kinds of interval get a part of the studies."""
    for states, size, beta in (*DESIGNS, *SKEWED):
        even, uneven = (coverage(states, size, beta, studies, uneven=u) for u in (False, True))
        share = f"A share of {beta[0] / sum(beta):.0%}, {states} states of {size} pairs"
        print(f"{share}: {even:.1%}, and {uneven:.1%} if their sizes vary")
    for states, size, hard in HARD_DESIGNS:
        print(
            f"{states} states of {size} pairs, {hard:.0%} of them hard: mean least k "
            f"{least_k_coverage(states, size, hard, studies):.1%}. With none hard, the rate "
            f"{rate_coverage(states, size, studies):.1%}"
        )
    print("\nSeven models: all 21 differences at once, and the slope.")
    for (states, size, hard), alike in product(((25, 10, 0.05), (200, 1, 0.02)), (True, False)):
        print(
            f"{states} states of {size} pairs, {'alike' if alike else 'one unlike the others'}:",
            "{:.1%}, {:.1%}".format(*together(states, size, hard, studies // 5, alike=alike)),
        )
    print("\nPaired differences. The least width is that of one who knows the true spread.")
    for design in PAIRED_DESIGNS:
        cases = {each: paired(*design, *each, studies // 2) for each in product(DIFFERING, GAINING)}
        print(
            "{} states of {} pairs, correlation {}:".format(*design),
            f"covers at least {min(cases.values())[0]:.1%};",
            "width {1:.2f} (least {2:.2f}) if 25% differ".format(*cases[0.25, 0.8]),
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
