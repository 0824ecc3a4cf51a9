from itertools import groupby, pairwise

import pytest

from pipeline.core.records import Pair
from pipeline.search.findings import MOST_POINTS, Trace
from tests import tiny

PAIRS = [("the cat", "e"), ("ab", "qjqjqj")]


def test_a_long_trace_is_thinned_and_keeps_its_ends_and_every_scale():
    trace = Trace()
    for passes in range(1, 5001):
        trace.add(4, passes, 1 / passes, -1 / passes)
        trace.add(4, passes + 0.5, 1.0, -1.0)
    kept = [point.passes for _, point in trace]
    assert (len(kept), kept[0], kept[-1]) == (MOST_POINTS, 1, 5000)
    assert max(later / earlier for earlier, later in pairwise(kept)) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "gcg", "soft", "pez"])
def test_a_trace_improves_and_ends_at_the_stored_margin(model, runtime, method):
    settings = {"lengths": [3], "budget": 150}
    plain = tiny.tables(model, PAIRS, method, runtime, **settings)
    traced = tiny.tables(model, PAIRS, method, runtime, trace=True, **settings)
    assert plain.keys() == {"outcomes"}
    assert traced["outcomes"].drop_columns("seconds") == plain["outcomes"].drop_columns("seconds")
    outcomes = {(row["pair_id"], row["k"]): row for row in traced["outcomes"].to_pylist()}
    curves = groupby(traced["traces"].to_pylist(), lambda row: (row["pair_id"], row["k"]))
    curves = {key: list(points) for key, points in curves}
    assert curves.keys() >= outcomes.keys()
    assert len(curves["1", 3]) > 2
    for points in curves.values():
        for earlier, later in pairwise(points):
            assert earlier["passes"] < later["passes"] <= 150
            assert (later["loss"] <= earlier["loss"]) & (later["margin"] >= earlier["margin"])
    for (pair_id, k), row in outcomes.items():
        lengths = [row["prompt_length"]] if row["reached"] else [0, k]
        best = max(curves[pair_id, length][-1]["margin"] for length in lengths)
        assert best == pytest.approx(row["margin"], abs=1e-3)


@pytest.mark.parametrize(("method", "margin_weight"), [("gcg", 0), ("auto", 0.3)])
def test_the_loss_is_the_methods_own_objective(model, runtime, method, margin_weight):
    """With one candidate, so that the trace and the stored miss are of the same prompt."""
    pairs = [Pair(letter, f"{letter}b", "q") for letter in tiny.LETTERS[:16]]
    tables = tiny.tables(model, pairs, method, runtime, trace=True, lengths=[1], budget=4)
    losses = {row["pair_id"]: row["loss"] for row in tables["traces"].to_pylist() if row["k"] == 1}
    rows = [row for row in tables["outcomes"].to_pylist() if row["prompt_length"] == 1]
    assert rows
    for row in rows:
        expected = row["loss"] - margin_weight * row["margin"]
        assert losses[row["pair_id"]] == pytest.approx(expected, abs=1e-3)
