import json

import numpy as np
import pandas as pd
import pytest
import scipy

from benchmarks.intervals import DESIGNS, SKEWED, coverage, paired
from pipeline import InputError, Study, curve, curve_by_passes, differences, least_k, run_study
from pipeline.analysis.intervals import mean_interval
from pipeline.analysis.views import VIEWS


@pytest.mark.slow
@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("design", [*DESIGNS, *SKEWED])
def test_intervals_cover_the_truth_95_times_in_100_when_states_are_clustered(design, uneven):
    assert coverage(*design, studies=300, uneven=uneven) >= 0.93


@pytest.mark.parametrize("design", [(16, 1, 0), (100, 1, 0), (4, 4, 0.5), (20, 5, 0.5), (20, 5, 1)])
def test_paired_intervals_cover_the_truth_when_few_pairs_differ(design):
    for differing, gaining in [(0, 1), (0.02, 1), (0.1, 0), (0.25, 1), (0.25, 0.5)]:
        assert paired(*design, differing, gaining, studies=1000)[0] >= 0.94


def test_paired_intervals_are_not_needlessly_wide():
    _, width, least = paired(100, 1, 0, 0.25, 0.8, studies=1000)
    assert least < width < 1.25 * least


@pytest.mark.parametrize(
    ("gained", "pairs", "size", "is_shown"),
    [(4, 16, 1, False), (7, 16, 1, True), (20, 100, 1, True), (20, 100, 5, False)],
)
def test_a_gain_is_shown_where_the_sign_test_over_states_shows_it(gained, pairs, size, is_shown):
    shared = pd.DataFrame({"pair_id": range(pairs), "k": 1, "state": np.arange(pairs) // size})
    more = shared.assign(method="a", reached=shared.pair_id < gained)
    ours, theirs = differences(
        pd.concat([more, more.assign(method="b", reached=False)])
    ).to_pylist()
    assert (ours["gained"], ours["difference_low"] > 0) == (gained, is_shown)
    assert theirs["difference_high"] == pytest.approx(-ours["difference_low"])


@pytest.mark.parametrize(("reached", "pairs"), [(0, 10), (3, 20), (81, 263), (999, 1000), (5, 5)])
@pytest.mark.parametrize("together", [1, 50])
def test_with_one_pair_a_state_a_share_has_clopper_and_pearsons_interval(reached, pairs, together):
    kinds = [each for each in ((1, 1, reached), (1, 0, pairs - reached)) if each[2]]
    exact = scipy.stats.binomtest(reached, pairs).proportion_ci(1 - 0.05 / together)
    assert mean_interval(kinds, 0, 1, together) == pytest.approx(list(exact), abs=0.003)


def test_the_ends_are_those_that_drawing_the_weights_gives():
    rng = np.random.default_rng(0)
    sizes, weights = rng.integers(1, 9, 12), rng.exponential(size=(200_000, 13))
    totals, added = rng.uniform(-1, 3, 12) * sizes, sizes @ sizes / sizes.sum()
    drawn = [
        np.quantile(weights @ [*totals, added * limit] / (weights @ [*sizes, added]), tail)
        for limit, tail in ((-5, 0.025), (5, 0.975))
    ]
    assert mean_interval(np.c_[sizes, totals, np.ones(12)], -5, 5) == pytest.approx(drawn, abs=0.02)


def test_an_interval_moves_smoothly_as_states_come_to_agree():
    ends = np.array([mean_interval([(4, 1, 7), (4, total, 1)], 0, 1) for total in range(5)])
    assert ((np.diff(ends, axis=0) > 0) & (np.diff(ends, axis=0) < 2 / 32)).all()
    assert mean_interval([(75, 30, 1)], 0, 1) == pytest.approx([0.01, 0.985], abs=0.003)


def test_with_many_ordinary_states_an_interval_is_not_needlessly_wide():
    totals = np.random.default_rng(0).binomial(20, np.random.default_rng(1).beta(2, 2, 200))
    low, high = mean_interval([(20, total, 1) for total in totals], 0, 1)
    assert 1 < (high - low) / (2 * 1.96 * scipy.stats.sem(totals / 20)) < 1.15


@pytest.fixture
def outcomes():
    """Two methods on 60 pairs of 12 states, with every column that a view reads."""
    rng, rows = np.random.default_rng(0), []
    for pair in range(60):
        shared = {
            "model": "m",
            "precision": "fp32",
            "prompt_kind": "tokens",
            "pair_id": str(pair),
            "state_ids": [pair // 5] * (3 + pair // 30),
            "base_rank": [0, 7, 10, 999, 1000][pair % 5],
            "base_loss": pair / 3,
        }
        for method in ("a", "b"):
            least = int(rng.integers(1, 5)) if pair % 5 else 0
            traits = {"echo": bool(least and pair % 2), "reached_as_text": pair % 3 > 0}
            for k in (0, 1, 3):
                found = {"reached": least <= k, "passes_to_reach": 3**least if least <= k else None}
                rows.append(shared | traits | found | {"method": method, "k": k})
    return pd.DataFrame(rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "rows", "counted", "band"),
    [
        ({}, "k >= 0", "reached", None),
        ({"needing_prompt": True}, "base_rank > 0", "reached", None),
        ({"counting": "no_echo"}, "k >= 0", "reached and not echo", None),
        ({"counting": "text"}, "k >= 0", "reached and reached_as_text", None),
        ({"by": "state_length"}, "k >= 0", "reached", lambda t: t.state_ids.map(len)),
        ({"by": "base_rank"}, "k >= 0", "reached", lambda t: t.base_rank.replace({7: 1, 999: 100})),
        ({"by": "base_loss"}, "k >= 0", "reached", lambda t: (t.base_loss // 3 * 3).clip(0, 15)),
    ],
)
def test_each_curve_equals_a_count_in_pandas(outcomes, options, rows, counted, band):
    chosen, keys = outcomes.query(rows), ["method", "k"]
    if band:
        keys.append(options["by"])
        chosen = chosen.assign(**{options["by"]: band(chosen).astype(int)})
    expected = chosen.assign(counted=chosen.eval(counted)).groupby(keys).counted
    ours = curve(outcomes, **options).to_pandas().set_index(keys)
    assert ours.pairs.to_dict() == expected.size().to_dict()
    assert ours.reached.to_dict() == expected.sum().to_dict()
    assert ours.epsilon.to_dict() == pytest.approx((1 - expected.mean()).to_dict())
    assert (
        (ours.epsilon_low <= ours.epsilon + 1e-9) & (ours.epsilon <= ours.epsilon_high + 1e-9)
    ).all()


def test_the_interval_counts_states_and_not_pairs():
    rows = pd.DataFrame({"pair_id": range(1000), "k": 1, "reached": np.arange(1000) < 500})
    (apart,), (clustered,) = (
        curve(table).to_pylist() for table in (rows, rows.assign(state=rows.pair_id // 100))
    )
    assert (apart["states"], clustered["states"]) == (1000, 10)
    assert apart["epsilon_high"] == pytest.approx(0.531, abs=0.003)
    assert clustered["epsilon_high"] > 0.75
    (nested,) = curve(rows.assign(state=rows.pair_id, passage_id=rows.pair_id // 100)).to_pylist()
    assert nested == clustered


@pytest.mark.slow
def test_least_k_cost_and_differences_equal_counts_in_pandas(outcomes):
    least = least_k(outcomes).to_pandas().set_index(["method", "pair_id"]).least_k
    assert (
        least.dropna().to_dict()
        == outcomes.query("reached").groupby(["method", "pair_id"]).k.min().to_dict()
    )
    assert len(least) == 120

    for row in curve_by_passes(outcomes).to_pylist():
        own = outcomes[(outcomes.method == row["method"]) & (outcomes.k == row["k"])]
        assert row["epsilon"] == pytest.approx(1 - (own.passes_to_reach <= row["passes"]).mean())

    both = outcomes.pivot(index=["k", "pair_id"], columns="method", values="reached")
    compared = differences(outcomes).to_pylist()
    assert len(compared) == 6
    for row in compared:
        ours, theirs = (both.loc[row["k"], row[name]] for name in ("method", "other_method"))
        assert (row["gained"], row["lost"]) == ((ours & ~theirs).sum(), (theirs & ~ours).sum())
        assert row["difference"] == pytest.approx(ours.mean() - theirs.mean())
        assert row["difference_low"] < row["difference"] < row["difference_high"]


@pytest.mark.slow
def test_every_view_answers_in_reach_query_and_soft_prompts_keep_apart(
    reach, settings_of, tmp_path
):
    run_study(Study(**settings_of(methods=["auto", "soft"], shard_size=12, budget=20)))

    def asked(view):
        return json.loads(reach("query", tmp_path / "out", f"FROM {view}", "--format", "json").out)

    assert [view for view in VIEWS if not asked(view)] == [
        "miss_rate",
        "trend",
    ]  # of one model, searched
    assert asked("curve") == curve(tmp_path / "out").to_pylist()
    assert {row["prompt_kind"] for row in asked("curve_as_text")} == {"tokens"}


def test_bad_arguments_are_refused(outcomes):
    with pytest.raises(InputError, match="Did you mean 'base_rank'"):
        curve(outcomes, "baserank")
    with pytest.raises(InputError, match="no column 'reached'"):
        curve(outcomes.drop(columns="reached"))
