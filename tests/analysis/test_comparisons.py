"""Paired differences and slopes of the mean least k, against plain counts."""

import numpy as np
import pytest

from benchmarks.intervals import lengths_needed, outcomes_of, together
from pipeline import least_k_differences, trend
from pipeline.analysis.intervals import mean_interval
from tests.simulated import outcomes, store, table_of

RNG = np.random.default_rng(0)
SIZES = {"org/m-1m": 10**6, "org/m-3m": 3 * 10**6, "org/m-50m": 5 * 10**7, "else/n-2m": 2 * 10**6}
NEEDED = {model: RNG.integers(0, 8 - place, 40) for place, model in enumerate(SIZES)}


def arm(model, needed=None, lengths=(2, 4), **columns):
    own = (NEEDED[model] if needed is None else needed).tolist()
    usual = {"parameters": SIZES.get(model, 1), "state_ids": lambda pair, _: [pair // 2]}
    return outcomes(own, lengths, model=model, **usual | columns)


def by_sides(rows):
    found = least_k_differences(table_of(rows)).to_pylist()
    return {(row["model"], row["other_model"]): row for row in found}


def test_differences_equal_plain_counts_and_their_intervals_hold_together():
    found = by_sides([row for model in SIZES for row in arm(model)])
    assert len(found) == 12
    for (ours, theirs), row in found.items():
        gaps = NEEDED[ours].clip(max=5) - NEEDED[theirs].clip(max=5)
        assert (row["pairs"], row["states"], row["comparisons"]) == (40, 20, 6)
        assert row["difference"] == pytest.approx(gaps.mean())
        kinds = [(2, total, 1) for total in gaps.reshape(20, 2).sum(1)]
        ends = [row["difference_low"], row["difference_high"]]
        assert ends == pytest.approx(mean_interval(kinds, -5, 5, 6))


def test_arms_are_compared_on_the_pairs_and_up_to_the_length_that_both_have():
    ours, theirs = list(SIZES)[:2]
    failed = {"status": lambda pair, _: "error" if pair == 0 else "not_found"}
    needed = np.array([99, *NEEDED[theirs][1:30]])
    row = by_sides(arm(ours) + arm(theirs, needed, (1, 2), **failed))[ours, theirs]
    gaps = (NEEDED[ours][:30].clip(max=3) - needed.clip(max=3))[1:]
    assert (row["k"], row["pairs"], row["difference"]) == (2, 29, pytest.approx(gaps.mean()))


def test_folders_are_compared_too(tmp_path):
    folders = [
        store(tmp_path / name, (arm("m", np.array(needed)), {"echo": name == "a"}))
        for name, needed in (("a", [1, 1, 2]), ("b", [3, 9, 2]))
    ]
    row = least_k_differences(folders).to_pylist()[0]
    assert (row["condition"], row["other_condition"]) == ("echo: false", "echo: true")
    assert row["difference"] == 2


def test_the_trend_is_the_least_squares_slope_within_a_family_on_the_pairs_that_all_have():
    family, rows = list(SIZES)[:3], [row for model in SIZES for row in arm(model)]
    rows = [row for row in rows if (row["model"], row["pair_id"]) != (family[1], "39")]
    (row,) = trend(table_of(rows)).to_pylist()
    means = [NEEDED[model][:39].clip(max=5).mean() for model in family]
    assert (row["against"], row["family"], row["models"], row["pairs"]) == ("size", "m", 3, 39)
    assert row["slope"] == pytest.approx(np.polyfit(np.log10([1, 3, 50]), means, 1)[0])
    assert row["slope_low"] < row["slope"] < row["slope_high"]


def test_between_two_sizes_a_tenfold_apart_the_slope_is_their_difference():
    table = outcomes_of(np.stack([lengths_needed(RNG, 30, 3, 0.1) for _ in range(2)]))
    (line,), (row, _) = trend(table).to_pylist(), least_k_differences(table).to_pylist()
    assert (row["model"], row["other_model"]) == ("m-10m", "m-1m")
    for end in ("", "_low", "_high"):
        assert line[f"slope{end}"] == pytest.approx(row[f"difference{end}"])


def test_each_stage_of_a_run_has_its_own_slope_and_only_its_last_step_has_a_size():
    needed = {"m-1m@step0": 0, "m-1m@step10": 4, "m-1m@step1000": 3, "m-10m": 1}
    needed |= {"x@stage1-step100": 4, "x@stage1-step1000": 1, "x@stage2-step10": 2}
    arms = (
        arm(name, np.full(6, length), parameters=10 if "10m" in name else 1)
        for name, length in needed.items()
    )
    found = trend(table_of([row for rows in arms for row in rows])).to_pylist()
    assert {(row["against"], row["family"]): row["slope"] for row in found} == pytest.approx(
        {("size", "m"): -2, ("step", "m-1m"): -0.5, ("step", "x@stage1"): -3}
    )


@pytest.mark.slow
def test_a_study_of_the_states_that_are_said_to_be_needed_mostly_shows_the_difference():
    rng = np.random.default_rng(0)
    pilot = np.stack([lengths_needed(rng, 30, 1, 0) for _ in range(2)])
    pilot[1] += rng.random((30, 1)) < 0.5 + (pilot[0] - pilot[1]).mean()
    row = least_k_differences(outcomes_of(pilot)).to_pylist()[0]
    assert row["difference_low"] < 0 < row["difference_high"]
    gaps = rng.choice((pilot[1] - pilot[0]).ravel(), (300, row["states_needed"]))
    lows = [mean_interval([(1, gap, 1) for gap in each], -11, 11)[0] for each in gaps]
    assert 0.7 < np.mean(np.array(lows) > 0) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("alike", [True, False])
def test_the_differences_of_seven_models_hold_together_and_so_does_their_slope(alike):
    assert (together(25, 4, 0.05, studies=20, alike=alike) >= 0.94).all()
