import numpy as np
import pytest

from benchmarks.intervals import HARD_DESIGNS, least_k_coverage, rate_coverage
from pipeline.analysis import query
from pipeline.analysis.headline import decay_rate, headline
from pipeline.analysis.rows import Database
from tests.simulated import outcomes, table_of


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


def test_the_mean_counts_each_prompts_own_length():
    assert headline_of([2, 3, 2, 3], lengths=[8])["mean_least_k"] == 2.5
    assert headline_of([0, 3, None], lengths=[2, 4])["mean_least_k"] == pytest.approx(8 / 3)


@pytest.mark.parametrize("design", HARD_DESIGNS)
def test_the_intervals_cover_the_truth_though_the_pairs_of_a_state_agree(design):
    assert least_k_coverage(*design, studies=150) >= 0.93
    assert rate_coverage(*design[:2], studies=150) >= 0.93


def test_with_many_states_the_rates_interval_is_near_that_of_the_likelihoods_curvature():
    places = np.random.default_rng(0).geometric(0.5, 400).clip(max=9)
    rate, low, high = decay_rate(range(9), places, np.arange(400))
    error = np.expm1(rate) / np.sqrt(np.exp(rate) * (places < 9).sum())
    assert 1 < (high - low) / (2 * 1.96 * error) < 1.25
