"""What every method promises."""

from dataclasses import replace
from itertools import groupby, pairwise

import pytest
import torch

from pipeline.engine.packed import PackedForward
from pipeline.engine.scorer import Scorer
from pipeline.methods.table import METHODS
from tests import tiny

PAIRS = [
    (state, target) for state in ("ab", "the cat") for target in ("a", "e", "k", "s", "B", "ee")
]
QUICK = {"paper": {"candidates": 8, "steps": 3}}

every_method = pytest.mark.parametrize(
    "method", [{"name": name} | QUICK.get(name, {}) for name in METHODS], ids=list(METHODS)
)


def by_pair(rows):
    return [list(group) for _, group in groupby(rows, lambda row: row.pair_id)]


@every_method
@pytest.mark.parametrize("bos", [False, True])
def test_rows_make_a_curve_whose_successes_hold_under_generate(method, bos):
    model = tiny.model("llama", bos)
    rows = tiny.search(model, PAIRS, method, budget=300)
    assert any(row.reached and row.prompt_length for row in rows)
    for curve in by_pair(rows):
        assert [row.k for row in curve] == [0, 1, 2, 4]
        assert all(short.reached <= long.reached for short, long in pairwise(curve))
        assert all(row.reached == (row.margin > 0) == (row.status == "reached") for row in curve)
        assert all(row.prompt_length <= row.k for row in curve)
        assert all((row.passes_to_reach is not None) == row.reached for row in curve)
        assert (curve[0].base_rank == 0) == curve[0].reached
    for row in rows:
        if row.reached and row.prompt_kind == "tokens":
            ids = [tiny.SPECIAL] * bos + row.prompt_ids + row.state_ids
            assert tiny.generated(model.network, ids, len(row.target_ids)) == row.target_ids


@every_method
@pytest.mark.parametrize("budget", [6, 9, 23, 120])
def test_it_keeps_its_budget_and_every_pass_is_counted(method, budget):
    model, passes = tiny.model(), []
    forward = PackedForward(model.network)

    def counted(batch, vectors):
        passes.append(len(batch.ids) * (3 if torch.is_grad_enabled() else 1))
        return forward(batch, vectors)

    model.network.register_forward_hook(lambda *_: passes.append(1))  # the verifier's
    rows = tiny.search(model, PAIRS, method, Scorer(model, forward=counted), budget=budget)
    assert max(sum(row.passes for row in curve) for curve in by_pair(rows)) <= budget + 1e-9
    assert sum(row.passes for row in rows) == pytest.approx(sum(passes))


@every_method
def test_no_echo_bans_the_target_in_any_case_and_special_tokens_stay_out(model, method):
    rows = tiny.search(model, PAIRS, method, budget=200, echo=False)
    for row in rows:
        assert not row.echo
        assert not set((row.prompt or "").lower()) & set(row.target.lower())
        assert all(token < tiny.SPECIAL for token in row.prompt_ids or ())


@every_method
def test_a_seed_repeats_whatever_else_is_in_the_shard(model, method):
    alone = tiny.search(model, PAIRS[:6], method, budget=80, seed=5)
    together = tiny.search(model, PAIRS, method, budget=80, seed=5)
    for ours, theirs in zip(alone, together, strict=False):
        assert (ours.status, ours.prompt_ids) == (theirs.status, theirs.prompt_ids)
        assert ours.margin == pytest.approx(theirs.margin, abs=0.01)


def test_another_seed_searches_otherwise(model):
    first, second = (tiny.search(model, PAIRS, "gcg", budget=80, seed=seed) for seed in (0, 1))
    assert [replace(row, seconds=0) for row in first] != [replace(r, seconds=0) for r in second]


@every_method
def test_nothing_is_reached_that_brute_force_cannot_reach(model, method):
    pairs = [("the cat", letter) for letter in tiny.LETTERS]
    budget = None if method["name"] == "exhaustive" else 200
    rows = tiny.search(model, pairs, method, lengths=[1, 2], budget=budget)
    for curve in by_pair(rows):
        least = tiny.least_length(model, curve[0].state_ids, curve[0].target_ids, 2)
        for row in curve:
            possible = least is not None and least <= row.k
            assert possible or not row.reached or row.prompt_kind == "embeddings"
            assert row.status != "unreachable" or (method["name"] == "exhaustive" and not possible)
