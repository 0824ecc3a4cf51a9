"""The default method: its seeds, its steps, and how it shares passes among lengths."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.known_answers import KNOWN, bench_for, missed
from pipeline.core.records import Pair
from pipeline.engine.requests import Score
from pipeline.methods.auto.method import Auto, BestFirstSearch
from pipeline.methods.auto.proposals import Options, Proposer
from pipeline.methods.auto.seeds import SeedPrompts
from pipeline.pairs.read import read_pairs
from tests import tiny
from tests.spy import Spy

HOPELESS = [("the cat", "qjqjqjqj")]
ATTENTION = {"name": "auto", "ranking": "attention"}


def planted(model, k, count=24):
    """Pairs that a hidden prompt of k tokens reaches, each with a state of its own."""
    rng = np.random.default_rng(k)
    states = rng.integers(tiny.SPECIAL, size=(count, 5)).tolist()
    targets = [tiny.generated(model.network, [*rng.integers(30, size=k), *s], 1) for s in states]
    pairs = zip(states, targets, strict=True)
    return [Pair(str(i), None, None, s, t) for i, (s, t) in enumerate(pairs) if t[0] < tiny.SPECIAL]


def tried(model, pairs, **settings):
    spy = Spy(model)
    tiny.search(model, pairs, "auto", spy, **settings)
    return [model.vocabulary.decode(p) for request, _ in spy.asked(Score) for p in request.prompts]


def test_it_starts_from_the_end_of_the_state_and_the_target(model):
    assert tried(model, [("the cat", "qj")], lengths=[3, 4], budget=20)[:3] == [
        "tqj",
        "qj\n",
        "atqj",
    ]


def test_its_cue_is_what_a_template_puts_before_the_answer():
    model = tiny.model(template="{prompt}{state} is")
    assert tried(model, [("the cat", "qjx")], lengths=[4], budget=20)[0] == "sqjx"


def test_with_no_state_the_target_is_its_own_cue_and_then_one_is_invented():
    prompts = tried(tiny.model(stateless=True), [("", "qjxz")], lengths=[8], budget=30)
    assert prompts[:4] == ["zqjxz", "xzqjxz", "jxzqjxz", "qjxzqjxz"]
    invented = {p[:2] for p in prompts if p[2:6] == "qjxz" and p[:2] == p[6:]}
    assert len(invented) >= 4


def test_a_prompt_after_the_state_ends_as_the_state_does():
    model = tiny.model(position="after")
    assert "qjxat" in tried(model, [("the cat", "qjx")], lengths=[5], budget=20)[:3]


@pytest.mark.slow
def test_it_scores_no_prompt_twice(model):
    prompts = tried(model, HOPELESS, lengths=[2], budget=400)
    assert len(set(prompts)) == len(prompts) > 200


@pytest.mark.slow
@pytest.mark.parametrize("ranking", ["attention", "embeddings"])
@pytest.mark.parametrize("k", [1, 2, 4])
def test_it_finds_planted_prompts(model, k, ranking):
    rows = tiny.search(model, planted(model, k), {"name": "auto", "ranking": ranking}, lengths=[k])
    assert all(row.reached for row in rows if row.k == k)


@pytest.mark.slow
def test_it_gives_a_tighter_curve_for_more_budget(model):
    def reached(budget):
        rows = tiny.search(model, planted(model, 2), lengths=[1, 2, 6], budget=budget)
        return {(row.pair_id, row.k) for row in rows if row.reached}

    assert reached(30) < reached(3000)


def passes_by_length(model, monkeypatch, gaps, budget=1000):
    """Of a search that never succeeds, where each length's gap is held at so many spreads."""
    score = BestFirstSearch._score

    def held(search, prompts):
        losses = yield from score(search, prompts)
        search.gap, search.spread = gaps.get(search.k, 0), 1
        return losses

    with monkeypatch.context() as patch:
        patch.setattr(BestFirstSearch, "_score", held)
        rows = tiny.search(model, HOPELESS, lengths=list(gaps), budget=budget)
    assert not any(row.reached or row.error for row in rows)
    return {row.k: row.passes for row in rows}


@pytest.mark.slow
def test_a_length_is_searched_although_a_longer_one_was_missed(model, monkeypatch):
    passes = passes_by_length(model, monkeypatch, {3: 0.5, 4: 0.5, 5: 0})
    assert passes[5] > passes[4] > passes[3] > 40


@pytest.mark.slow
def test_narrow_misses_get_more_passes_than_wide_ones(model, monkeypatch):
    narrow, wide = (passes_by_length(model, monkeypatch, {3: gap, 5: 0}) for gap in (0.2, 2))
    assert narrow[3] > 4 * wide[3]


@pytest.mark.slow
def test_more_budget_buys_more_passes_at_each_missed_length(model, monkeypatch):
    gaps = {3: 0.5, 4: 0.5, 5: 0}
    few, many = (passes_by_length(model, monkeypatch, gaps, budget) for budget in (300, 1500))
    assert all(many[k] > 2 * few[k] for k in gaps)


def test_a_length_gets_less_as_its_gap_and_those_of_longer_misses_widen():
    def allowances(spread=2, patience=0.04, **gaps):
        missed = [SimpleNamespace(gap=gap, spread=spread) for gap in gaps.values()]
        allowed = Auto(patience=patience)._allowances(SimpleNamespace(budget=2000), missed)
        return allowed.round().tolist()

    assert [allowances(k1=gap)[0] for gap in (0, 1, 2, 4, 8, np.inf)] == [900, 549, 253, 80, 21, 10]
    assert allowances(k2=4, spread=4) == [253]
    assert allowances(k1=4, k2=2) == [22, 253]
    assert allowances(k1=np.inf, k2=3, patience=1) == [2000, 2000]
    assert allowances(k1=0, k2=3, patience=0) == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("echo", [True, False])
def test_a_siblings_prompt_is_tried_with_this_target_in_place_of_its_own(model, echo, monkeypatch):
    adapted, adapt = [], SeedPrompts.adapted

    def recorded(seeds, prompt, its_target):
        adapted.append((prompt, its_target, adapt(seeds, prompt, its_target), seeds))
        return adapted[-1][2]

    monkeypatch.setattr(SeedPrompts, "adapted", recorded)
    pairs = [("the cat", letter) for letter in tiny.LETTERS]
    rows = tiny.search(model, pairs, lengths=[2], budget=100, echo=echo)
    assert not any(row.error or (row.echo and not echo) for row in rows)
    assert adapted
    assert echo or not any(its in prompt for prompt, (its,), *_ in adapted)
    seeds = adapted[0][-1]
    own = seeds.target_neighbours[0, 0]
    assert adapt(seeds, np.array([7, 3, 7]), (7,)).tolist() == [own, 3, own]
    for prompt, (its,), new, seeds in adapted:
        assert (
            new.tolist() == np.where(prompt == its, seeds.target_neighbours[0, 0], prompt).tolist()
        )


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("k", "pairs", "most_missed"), [(1, 30, 3), (2, 15, 3)])
def test_it_misses_few_known_answers_of_a_real_model(k, pairs, most_missed):
    """Another CPU's rounding may move a count."""
    known = list(read_pairs(str(KNOWN / f"pythia-14m-k{k}.csv")))[:pairs]
    trial = bench_for("EleutherAI/pythia-14m", k).search(known, ATTENTION, lengths=[k, 4])
    assert missed(trial, k) <= most_missed


@pytest.mark.slow
def test_it_ends_when_it_has_tried_every_prompt(model):
    rows = tiny.search(model, HOPELESS, lengths=[1], budget=10**6)
    assert rows[-1].status == "not_found"
    assert rows[-1].passes < 200


def test_a_swap_changes_one_position():
    proposer = Proposer(SimpleNamespace(rng=np.random.default_rng(0)), 4)
    untried = np.zeros((4, 3, 32), bool)
    untried[[1, 3], 0] = True
    options = Options(np.array([1, 2, 3, 1]), np.full((4, 3, 32), 9), untried)
    prompts, _ = proposer.candidates(options, 32)
    assert np.unique(prompts, axis=0).tolist() == [[1, 2, 3, 9], [1, 9, 3, 1]]
