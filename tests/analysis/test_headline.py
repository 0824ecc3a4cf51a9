import numpy as np
import pytest

from pipeline.analysis import query
from pipeline.analysis.headline import decay_rate, headline, mean_least_k
from pipeline.analysis.rows import Database
from tests.simulated import outcomes, table_of

LENGTHS = [0, 1, 2, 4, 8]


def headline_of(least, lengths=range(1, 7)):
    with query.database({"outcomes": table_of(outcomes(least, lengths))}) as connection:
        return headline(Database(connection, []), ("org/m", "fp32", "auto"), [0, *lengths])


def test_a_curve_that_halves_with_each_token_has_its_exact_rate():
    least = [k for k in range(7) for _ in range(2 ** (6 - k))] + [None]
    row = headline_of(least)
    assert row["rate"] == pytest.approx(np.log(2))
    assert row["mean_least_k"] == pytest.approx(np.mean([*least[:-1], 7]))
    for name in ("rate", "mean_least_k"):
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]


@pytest.mark.parametrize(
    "least", [[5] * 60 + [None] * 4, [0] * 4, [1] * 4, [None] * 4, [1, 2, 2], [0, 0, 4], [None]]
)
def test_a_curve_that_is_no_exponential_or_says_too_little_has_a_mean_and_no_rate(least):
    row = headline_of(least)
    assert row["rate"] is row["rate_low"] is None
    assert 0 <= row["mean_least_k_low"] <= row["mean_least_k"] <= row["mean_least_k_high"] <= 7


def test_a_study_with_no_prompt_has_no_headline():
    assert set(headline_of([0, None], lengths=()).values()) == {None}


@pytest.mark.parametrize("targets", [1, 4])
def test_the_intervals_cover_the_truth_though_the_pairs_of_a_state_agree(targets):
    rng, rate, unprompted, studies = np.random.default_rng(0), 0.3, 0.2, 200
    epsilons = (1 - unprompted) * np.exp(-rate * np.array(LENGTHS))
    truths = {decay_rate: rate, mean_least_k: epsilons @ np.diff([*LENGTHS, 9])}
    states, covered = np.arange(60).repeat(targets), dict.fromkeys(truths, 0)
    for _ in range(studies):
        luck = np.where(
            rng.random(len(states)) < 0.7, rng.random(60)[states], rng.random(len(states))
        )
        places = (luck[:, None] < epsilons).sum(1)
        for estimate, truth in truths.items():
            _, low, high = estimate(LENGTHS, places, states)
            covered[estimate] += low <= truth <= high
    assert all(0.92 <= count / studies <= 0.99 for count in covered.values()), covered
