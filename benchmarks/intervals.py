"""How often the 95% intervals cover the truth, when the pairs of a state succeed together."""

import numpy as np
import typer

from pipeline.analysis.intervals import share_interval

# States, the pairs of each, and the beta distribution of a state's chance of success.
DESIGNS = ((30, 20, (1, 1)), (25, 75, (2, 6)), (100, 10, (4, 1)), (200, 1, (7, 3)))


def coverage(states: int, size: int, beta: tuple[int, int], studies: int) -> float:
    rng, truth, covered = np.random.default_rng(0), beta[0] / sum(beta), 0
    for totals in rng.binomial(size, rng.beta(*beta, (studies, states))):
        kinds = zip(*np.unique(totals, return_counts=True), strict=True)
        low, high = share_interval([(size, total, count) for total, count in kinds])
        covered += low <= truth <= high
    return covered / studies


def main(studies: int = 2000) -> None:
    for states, size, beta in DESIGNS:
        print(f"{states} states of {size} pairs: {coverage(states, size, beta, studies):.1%}")


if __name__ == "__main__":
    typer.run(main)
