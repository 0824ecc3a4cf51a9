from itertools import product

import numpy as np
import pyarrow as pa
import pytest

import pipeline
from pipeline import InputError, best_known, compression, convergence, curve, curve_best_known
from pipeline.analysis.query import database
from pipeline.store.kinds.universal import UNIVERSAL
from tests.simulated import outcomes, table_of


def picked(table, *names):
    return [tuple(row[name] for name in names) for row in table.to_pylist()]


def test_best_known_has_each_pairs_shortest_token_prompt_at_every_length_of_any_arm():
    least = np.random.default_rng(0).integers(0, 12, (3, 12)).tolist()
    rows = [
        *outcomes(least[0][:8], (1, 4)),
        # This arm has more pairs, and only half of them have been deepened.
        *outcomes(least[1][:6], (2, 3, 8), method="gcg"),
        *outcomes(least[1][6:], (2,), first=6, method="gcg"),
        *outcomes([1] * 12, (1, 9), method="soft", prompt_kind="embeddings"),
        *outcomes(least[2], (5,), model="other"),
    ]
    own = [r for r in rows if r["model"] == "org/m" and r["method"] != "soft" and r["reached"]]
    expected = []
    for pair, k in product(map(str, range(12)), (0, 1, 2, 3, 4, 8)):
        found = [r for r in own if r["pair_id"] == pair and r["prompt_length"] <= k]
        best = min(found, key=lambda r: (r["prompt_length"], r["method"]), default={})
        expected.append((pair, k, bool(found), best.get("method"), best.get("prompt_ids")))
    assert {row[3] for row in expected} == {None, "auto", "gcg"}

    ours = best_known(table_of(rows))
    assert picked(ours, "pair_id", "k", "reached", "method", "prompt_ids")[:72] == expected
    assert picked(ours, "model")[72:] == [("other",)] * 24
    assert picked(curve_best_known(table_of(rows)), "k", "pairs", "reached")[:6] == [
        (k, 12, sum(row[2] for row in expected if row[1] == k)) for k in (0, 1, 2, 3, 4, 8)
    ]


def test_the_best_known_curve_of_one_method_is_its_curve():
    failed = outcomes([None], first=9, status=lambda _, k: "error" if k else "not_found")
    table = table_of(outcomes([0, 1, 1, 2, 4, None], state_ids=lambda p, _: [p // 2]) + failed)
    assert curve(table)["errors"].to_pylist() == [0, 1, 1, 1]
    assert curve_best_known(table).drop_columns("method") == curve(table).drop_columns("method")


def test_convergence_counts_the_pairs_gained_in_the_last_half_of_what_misses_were_given():
    passes = [0, 10, 50, 51, 140, 90, 100, 300, 5, 7]
    status = ["reached"] * 5 + ["not_found"] * 3 + ["error", "unreachable"]
    rows = outcomes(
        [0, 2, 2, 2, 2] + [None] * 5,
        (2,),
        passes=lambda pair, k: passes[pair] if k else 1,
        status=lambda pair, k: status[pair] if k else "not_found",
    )
    table = table_of(rows + outcomes([1, 2], (2,), method="done"))
    names = "k", "pairs", "missed", "least_passes", "median_passes", "gained_late", "errors"
    assert picked(convergence(table), *names) == [
        (2, 10, 3, 90, 100, 2, 1),
        (2, 2, 0, None, None, 0, 0),
    ]


def test_compression_divides_by_the_prompts_own_length():
    table = table_of(outcomes([0, 3, None], (1, 4), target_ids=[7] * 6))
    assert picked(compression(table), "target_length", "prompt_length", "ratio") == [
        (6, 0, None),
        (6, 3, 2.0),
        (6, None, None),
    ]


@pytest.mark.parametrize("name", ["curve", "least_k", "best_known", "differences"])
def test_repeated_keys_are_refused(name):
    # The first release's rows have no goal, which means "say".
    table = table_of(outcomes([1, 2]) + outcomes([1], (1,), first=1, goal="say"))
    with pytest.raises(InputError, match=r"2 rows for model 'org/m', .* pair_id '1', k 0.* Drop"):
        getattr(pipeline, name)(table)


def test_goals_are_never_pooled():
    said = outcomes([1], (1,)) + outcomes([None], (1,), first=1, goal="say")
    avoided = outcomes([0, 0], (1,), goal="avoid")
    table = table_of(said + avoided + outcomes([1, 1], (1,), goal="among rivals", method="gcg"))
    expected = [("among rivals", 2, 2), ("avoid", 2, 2), ("say", 2, 1)]
    for function in (curve, curve_best_known):
        assert picked(function(table), "goal", "pairs", "reached")[1::2] == expected
    assert picked(pipeline.least_k(table), "least_k") == [(1,), (1,), (0,), (0,), (1,), (None,)]
    assert len(best_known(table)) == 12
    assert len(pipeline.differences(table)) == 0


def test_pairs_with_no_state_are_resampled_one_by_one():
    least = [1, None] * 20
    stateless = curve(table_of(outcomes(least, state="", state_ids=[])))
    assert stateless == curve(table_of(outcomes(least)))
    assert stateless["states"][0].as_py() == 40


def test_a_universal_prompts_two_shares_stay_apart():
    rows = outcomes(
        [0, 2, 2, 2, 2, None],
        (2,),
        goal="say",
        state="",
        prompt=lambda _, k: "ab"[:k],
        split=lambda pair, _: "train" if pair < 4 else "test",
        error=lambda pair, _: "too long" if pair == 5 else None,
    )
    with database({"universal": pa.Table.from_pylist(rows)}) as connection:
        summary = pa.table(connection.sql(UNIVERSAL.summary))
        curves = pa.table(connection.sql("FROM curve_universal WHERE k = 2"))
    assert picked(summary, "k", "train", "test", "prompt") == [(0, 0.25, 0, ""), (2, 1, 0.5, "ab")]
    assert picked(curves, "split", "pairs", "reached", "errors") == [
        ("test", 2, 1, 1),
        ("train", 4, 4, 0),
    ]
