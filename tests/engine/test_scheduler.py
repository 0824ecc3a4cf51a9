from dataclasses import replace

import pytest

from pipeline.engine.packed import PackedForward
from pipeline.engine.scorer import Scorer
from tests import tiny

PAIRS = [("ab" + "c" * n, "z") for n in range(12)]


def count_forwards(model, batch_tokens):
    forward, calls = PackedForward(model.network), []
    scorer = Scorer(model, batch_tokens, lambda *a: calls.append(1) or forward(*a))
    return tiny.search(model, PAIRS, "gcg", scorer, budget=100), len(calls)


def test_pairs_share_forwards_and_their_outcomes_do_not_depend_on_it(model):
    (together, few), (in_turn, many) = count_forwards(model, 4096), count_forwards(model, 64)
    assert few < many / 5
    for ours, theirs in zip(together, in_turn, strict=True):
        assert replace(ours, seconds=0) == replace(theirs, seconds=0)


def test_a_fault_in_the_engine_is_not_passed_off_as_a_pairs_error(model):
    def broken(batch, vectors):
        raise RuntimeError("shapes differ")

    with pytest.raises(RuntimeError, match="shapes differ"):
        tiny.search(model, PAIRS, scorer=Scorer(model, forward=broken))
