"""A batch rounds otherwise than one sequence does, and must never decide an outcome."""

from dataclasses import replace

import pytest
import torch

from pipeline import Outcome, Study
from pipeline.core.records import Pair
from pipeline.engine.padded import PaddedForward
from pipeline.methods.registry import searches_of
from pipeline.runtime import runtime as wiring
from pipeline.runtime.runtime import Runtime
from pipeline.search import driver
from pipeline.search.shard import search_shard
from pipeline.store.shard_state import ShardState
from pipeline.verifier.replay import replay_alone, replay_batch
from tests import tiny
from tests.spy import PassCounter

PAIRS = [("the cat", letter) for letter in tiny.LETTERS]


@pytest.fixture
def rough(monkeypatch):
    """A runtime whose batches move every margin by `error`, within its band."""

    def build(error):
        def rough_batch(model, claims):
            verdicts = replay_batch(model, claims)()
            return lambda: [replace(each, margin=each.margin + error) for each in verdicts]

        monkeypatch.setattr(wiring, "replay_batch", rough_batch)
        runtime = PassCounter(tiny.model())
        runtime.checked.rounding = abs(error) + 1e-3
        return runtime

    return build


@pytest.mark.parametrize("error", [1.5, -1.5])
def test_a_margin_within_the_band_is_decided_alone(model, rough, error):
    exact = tiny.search(model, PAIRS, "exhaustive", lengths=[1])
    runtime = rough(error)
    ours = tiny.search(runtime.model, PAIRS, "exhaustive", runtime, lengths=[1])
    assert [(row.status, row.prompt_length * row.reached) for row in ours] == [
        (row.status, row.prompt_length * row.reached) for row in exact
    ]
    assert sum(row.passes for row in ours) == pytest.approx(runtime.passes)
    assert runtime.passes > sum(row.passes for row in exact)


@pytest.mark.slow
@pytest.mark.parametrize("typed_only", [False, True])
@pytest.mark.parametrize("budget", [6, 7, 8, 9, 14])
def test_with_no_pass_left_a_narrow_success_is_not_stored(rough, budget, typed_only):
    runtime = rough(3.0)
    settings = {"lengths": [1, 3], "budget": budget, "typed_only": typed_only}
    rows = tiny.search(runtime.model, PAIRS, "random", runtime, **settings)
    for first in range(0, len(rows), 3):
        assert sum(row.passes for row in rows[first : first + 3]) <= budget + 1e-9
    assert any(row.reached for row in rows)
    for row in rows:
        assert not row.reached or tiny.written_after(runtime.model, row) == row.target_ids


def test_a_proof_does_not_rest_on_the_engines_rounding():
    """Every margin is tiny, and the engine makes every success a narrow miss."""
    model = tiny.model("llama")
    model.network.lm_head.weight.mul_(1e-3)
    expected = tiny.search(model, PAIRS[::2], "exhaustive", lengths=[1])

    def rounded_down(batch, vectors):
        logits = PaddedForward(model.network)(batch, vectors)
        rival = logits.amax(1, keepdim=True) + 1e-3
        return torch.where(torch.arange(tiny.ROWS) == tiny.ROWS - 1, rival, logits)

    rows = tiny.search(
        model, PAIRS[::2], "exhaustive", Runtime(model, forward=rounded_down), lengths=[1]
    )
    assert [row.status for row in rows] == [row.status for row in expected]
    assert sum(row.reached and row.prompt_length for row in rows) > 2
    assert any(row.status == "unreachable" for row in rows)


def with_rounding(rounding):
    runtime = Runtime(tiny.model())
    runtime.checked.rounding = rounding
    return runtime


@pytest.mark.parametrize("method", ["random", "soft"])
def test_only_a_narrow_success_that_is_stored_is_checked_alone(method):
    runtime = with_rounding(0.5)
    rows = tiny.search(runtime.model, PAIRS, method, runtime, lengths=[4], budget=200)
    narrow = {row.pair_id for row in rows if row.reached and row.margin <= 0.5}
    assert runtime.lone_checks == len(narrow) < sum(row.reached for row in rows) / 2


def test_widening_spares_lone_checks_and_loses_no_pair(monkeypatch):
    def search():
        runtime = with_rounding(0.5)
        rows = tiny.search(runtime.model, PAIRS, "random", runtime, lengths=[4], budget=300)
        return runtime.lone_checks, {row.pair_id for row in rows if row.reached}

    checks, reached = search()
    monkeypatch.setattr(driver, "WIDENING_STEPS", 0)
    without, fewer = search()
    assert checks <= without / 2 and reached >= fewer


def test_a_search_goes_on_when_its_success_fails_alone(monkeypatch):
    """The first prompt that each pair would store is refused."""
    refused = {}

    def alone(model, claim):
        verdict = replay_alone(model, claim)()
        is_first = (
            refused.setdefault(claim.problem.target, claim.prompt.tolist()) == claim.prompt.tolist()
        )
        return lambda: replace(verdict, margin=-0.1) if is_first else verdict

    monkeypatch.setattr(wiring, "replay_alone", alone)
    runtime = with_rounding(100.0)
    rows = tiny.search(runtime.model, PAIRS[:12], "random", runtime, lengths=[3], budget=900)
    reached = [row for row in rows if row.reached]
    assert len(reached) > len(refused) / 2
    for row in reached:
        assert row.prompt_ids != refused[tuple(row.target_ids)]
        assert tiny.written_after(runtime.model, row) == row.target_ids


def test_a_snapshot_holds_no_success_that_is_yet_to_be_checked(rough):
    runtime, shard = rough(3.0), ShardState()
    (search,) = searches_of(Study(pairs="-", models="-", lengths=[3], budget=60))
    pairs = [Pair(str(number), *pair) for number, pair in enumerate(PAIRS[:10])]
    running, seen = runtime.scheduler.start(search_shard(search, runtime, pairs, shard)), {}
    while not running.done:
        runtime.scheduler.step()
        rows = (Outcome(**row) for row in shard.snapshot()["outcomes"].to_pylist())
        seen |= {(row.pair_id, row.prompt): row for row in rows if row.reached}
    assert seen
    for row in seen.values():
        assert tiny.written_after(runtime.model, row) == row.target_ids
