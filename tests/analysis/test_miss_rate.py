import math

import pyarrow as pa
import pytest
import scipy

from benchmarks.intervals import calibrated
from pipeline import best_known, curve_best_known, miss_rate
from pipeline.analysis.intervals import true_epsilon_interval
from pipeline.analysis.query import database
from tests.analysis.test_views import picked
from tests.simulated import outcomes, store, table_of


def swept(least, lengths=(1,), cut_short=(), **columns):
    rows = outcomes(least, lengths, **{"method": "exhaustive"} | columns)
    proven = (r for r in rows if not r["reached"] and (r["pair_id"], r["k"]) not in cut_short)
    for row in proven:
        row["status"] = "unreachable"
    return rows


def answer(sql, **tables):
    with database({name: table_of(rows) for name, rows in tables.items()}) as connection:
        return pa.table(connection.sql(sql))


def test_an_exhaustive_arm_gives_exact_answers_at_the_lengths_that_it_settled():
    found = outcomes([0, 1, 2, None, None, None], (1, 2, 3))
    exact = swept([0, 1, 1, 2, 3, None], (1, 2, 3), cut_short=[("5", 3)])
    soft = outcomes([1] * 6, (1, 2), method="soft", prompt_kind="embeddings")
    rows = miss_rate(table_of(found + exact + soft + outcomes([None] * 6, model="other")))
    assert picked(rows, "method", "k", "known", "missed", "true_epsilon") == [
        ("auto", 1, 2, 1, pytest.approx(3 / 6)),
        ("auto", 2, 3, 1, pytest.approx(2 / 6)),
        ("exhaustive", 1, 2, 0, pytest.approx(3 / 6)),
        ("exhaustive", 2, 3, 0, pytest.approx(2 / 6)),
    ]
    assert len(miss_rate(table_of(found))) == 0


def test_an_exhaustive_arm_judges_only_arms_with_its_limits(tmp_path):
    free, quiet = outcomes([None, 1], (1,)), outcomes([None, None], (1,), method="quiet")
    exact = swept([None, 1]), {"name": "exhaustive", "echo": False}
    rows = miss_rate(store(tmp_path, (free, {}), (quiet, {"echo": False}), exact))
    assert picked(rows, "method", "known", "missed") == [("exhaustive", 1, 0), ("quiet", 1, 1)]


def test_the_sample_says_what_share_of_all_failures_is_unreachable():
    by_two = {"state_ids": lambda pair, _: [pair // 2]}
    found = outcomes([1, None, None, None] + [None] * 4 + [1, 0], (1,), **by_two)
    # The third state's sweep is under way, and the last pair is not the study's.
    sample = swept([1, 1, None, None, 1, None], cut_short=[("5", 1)], **by_two)
    sample += swept([1], (1, 2), first=99)
    tables = {"outcomes": found, "calibration": sample}
    (row,) = answer("FROM miss_rate", **tables).to_pylist()
    assert (row["states"], row["known"], row["missed"], row["epsilon"]) == (2, 2, 1, 0.7)
    assert row["true_epsilon_low"] < row["true_epsilon"] < row["true_epsilon_high"]
    assert row["true_epsilon"] == pytest.approx(0.7 * 2 / 3)
    pooled = answer("FROM curve_best_known", **tables)
    assert picked(pooled, "k", "pairs", "reached") == [(0, 10, 1), (1, 10, 5)]
    assert len(answer("FROM best_known", **tables)) == len(best_known(table_of(found)))
    assert picked(curve_best_known(table_of(found)), "reached") == [(1,), (3,)]


def test_a_sweep_that_failed_settles_nothing():
    failed = outcomes([None], (1,), first=1, status="error", method="exhaustive")
    tables = {"outcomes": outcomes([None, None], (1,)), "calibration": swept([1]) + failed}
    assert picked(answer("FROM miss_rate", **tables), "states", "true_epsilon") == [(1, 0)]


def test_with_one_pair_a_state_the_interval_is_clopper_and_pearsons():
    exact = scipy.stats.binomtest(3, 20).proportion_ci()
    assert true_epsilon_interval([(1, 1, 1, 0, 17), (1, 1, 1, 1, 3)]) == pytest.approx(
        list(exact), abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("design", [(300, 1, 10, 0.0), (12, 75, 3, 0.3), (12, 20, 10, 0.3)])
@pytest.mark.parametrize("missed", [0.01, 0.8])
def test_the_intervals_cover_the_truth(design, missed):
    assert min(calibrated(design, 0.5, missed, studies=120)) >= 0.93


def test_chances_says_what_the_stored_columns_can():
    def success(goal, **columns):
        own = {"loss": 0.5, "target": "ab", "target_ids": [1, 2], "goal": goal, "method": goal}
        return outcomes([2, None], **own | columns)

    rows = success(None) + success("avoid, min_margin 1") + success("among rivals")
    rows += success("any_of also", answer="ab") + success("any_of more", answer="c")
    rows += success("mine:Number")
    chance, table = pytest.approx(math.exp(-1)), answer("FROM chances", outcomes=rows)
    assert picked(table, "goal", "probability") == [
        ("among rivals", chance),
        ("any_of also", chance),
        ("any_of more", None),
        ("avoid, min_margin 1", pytest.approx(1 - math.exp(-1))),
        ("mine:Number", None),
        ("say", chance),
    ]
    assert picked(table, "pair_id", "k", "target_probability") == [("0", 2, chance)] * 6
