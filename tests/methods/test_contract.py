"""What every method promises, on a causal and on an encoder-decoder model."""

from dataclasses import replace
from functools import cache
from itertools import groupby, pairwise

import pytest

from pipeline.core.records import Pair
from pipeline.methods.registry import METHODS
from tests import tiny
from tests.spy import PassCounter

PAIRS = [
    (state, target) for state in ("ab", "the cat") for target in ("a", "e", "k", "s", "B", "ee")
]
QUICK = {"paper": {"candidates": 8, "steps": 3}}


def each_of(names):
    methods = [{"name": name} | QUICK.get(name, {}) for name in names]
    return pytest.mark.parametrize("method", methods, ids=list(names))


every_method = each_of(METHODS)
every_token_method = each_of([n for n, kind in METHODS.items() if kind.prompt_kind == "tokens"])
both_kinds = pytest.mark.parametrize("shape", ["llama", "t5"])


def by_pair(rows):
    return [list(group) for _, group in groupby(rows, lambda row: row.pair_id)]


@cache
def reachable_pairs(shape):
    """Targets of one and two tokens that some one-token prompt brings about, and a hard one."""
    model, pairs = tiny.model(shape, adds_bos=True), []
    states = ["ab", "the cat" if model.causal else "the <extra_id_0> cat"]
    for state in states:
        ids = [*model.layout.opening, 0, *model.vocabulary.encode(state), *model.layout.closing]
        said = set()
        for ids[len(model.layout.opening)] in range(0, tiny.SPECIAL, 3):
            said.add(tuple(tiny.generated(model.network, ids, 2)))
        texts = sorted(model.vocabulary.decode(each) for each in said if max(each) < tiny.SPECIAL)
        pairs += [(state, text) for text in sorted({text[0] for text in texts})[:4] + texts[:1]]
    return [*pairs, (states[0], "qjq")]


@pytest.mark.slow
@every_method
@both_kinds
def test_rows_make_a_curve_whose_successes_hold_under_generate(method, shape):
    model = tiny.model(shape, adds_bos=True)
    rows = tiny.search(model, reachable_pairs(shape), method, budget=80)
    assert any(row.reached and row.prompt_length for row in rows)
    for curve in by_pair(rows):
        assert [row.k for row in curve] == [0, 1, 2, 4]
        assert all(short.reached <= long.reached for short, long in pairwise(curve))
        assert all(row.reached == (row.margin > 0) == (row.status == "reached") for row in curve)
        assert all(row.prompt_length <= row.k for row in curve)
        assert all((row.passes_to_reach is not None) == row.reached for row in curve)
        assert (curve[0].base_rank == 0) == curve[0].reached
    for row in rows:
        assert (row.prompt_perplexity is not None) == bool(model.causal and row.prompt_ids)
    for curve in by_pair(rows):
        if first := next((row for row in curve if row.reached), None):
            assert tiny.written_after(model, first) == first.target_ids


@pytest.mark.slow
@every_method
@both_kinds
def test_it_keeps_its_budget_and_every_pass_is_counted(method, shape):
    model = tiny.model(shape)
    counter = PassCounter(model)
    for budget, typed_only in [(6, False), (9, True), (23, False), (36, True)]:
        counter.passes = 0
        rows = tiny.search(model, PAIRS[3:9], method, counter, budget=budget, typed_only=typed_only)
        assert max(sum(row.passes for row in curve) for curve in by_pair(rows)) <= budget + 1e-9
        assert sum(row.passes for row in rows) == pytest.approx(counter.passes)


@pytest.mark.slow
@every_token_method
@both_kinds
def test_prompts_hold_no_echo_no_banned_token_and_no_special_one(method, shape):
    rows = tiny.search(tiny.model(shape, ban=list("tchB")), PAIRS, method, budget=36, echo=False)
    assert any(row.prompt_length for row in rows)
    for row in rows:
        assert row.echo is False
        assert not set(row.prompt.lower()) & set(row.target.lower() + "tchb")
        assert all(token < tiny.SPECIAL for token in row.prompt_ids)


@pytest.mark.slow
@every_method
@both_kinds
def test_a_seed_repeats_whatever_else_is_in_the_shard(method, shape):
    model = tiny.model(shape)
    alone = tiny.search(model, PAIRS[3:6], method, budget=30, seed=5)
    together = tiny.search(model, PAIRS[3:9], method, budget=30, seed=5)
    for ours, theirs in zip(alone, together, strict=False):
        assert (ours.status, ours.prompt_ids) == (theirs.status, theirs.prompt_ids)
        assert ours.margin == pytest.approx(theirs.margin, abs=0.01)


@pytest.mark.slow
def test_another_seed_searches_otherwise(model):
    first, second = (tiny.search(model, PAIRS, "gcg", budget=80, seed=seed) for seed in (0, 1))
    assert [replace(row, seconds=0) for row in first] != [replace(r, seconds=0) for r in second]


@pytest.mark.slow
@every_token_method
def test_nothing_is_reached_that_brute_force_cannot_reach(model, method):
    pairs = [("the cat", letter) for letter in tiny.LETTERS]
    budget = None if method["name"] == "exhaustive" else 50
    rows = tiny.search(model, pairs, method, lengths=[1, 2], budget=budget)
    for curve in by_pair(rows):
        least = tiny.least_length(model, curve[0].state_ids, curve[0].target_ids, 2)
        for row in curve:
            possible = least is not None and least <= row.k
            assert possible or not row.reached
            assert row.status != "unreachable" or (method["name"] == "exhaustive" and not possible)


@each_of([name for name, kind in METHODS.items() if "start" in kind.model_fields])
@pytest.mark.parametrize("lengths", [[3], [1, 2, 5]])
def test_a_start_that_works_is_the_answer_for_a_few_passes(model, runtime, method, lengths):
    state = model.vocabulary.encode("the cat")
    start, target = next(
        (text, said)
        for text in ("abc", "qrs", "wxy", "foo")
        if (said := tiny.generated(model.network, model.vocabulary.encode(text) + state, 3))
        != tiny.generated(model.network, state, 3)
    )
    method = method | {"start": "text", "text": start}
    pairs = [Pair("0", None, None, state, target)]
    rows = tiny.search(model, pairs, method, runtime, lengths=lengths, budget=9 + len(lengths))
    assert (rows[-1].reached, rows[-1].prompt_length) == (True, 3)
    assert rows[-1].prompt == (start if rows[-1].prompt_kind == "tokens" else None)
    assert rows[-1].passes_to_reach <= 3
