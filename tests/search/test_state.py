import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from pipeline.core.records import NO_PROMPT, Pair
from pipeline.engine.padded import PaddedForward
from pipeline.goals.problem import Problem
from pipeline.models.model import Model
from pipeline.runtime.runtime import Runtime
from pipeline.verifier.replay import replay_batch
from pipeline.verifier.verdict import Replay
from tests import tiny
from tests.tiny import replay

EVERY_TARGET = [("the cat", letter) for letter in tiny.LETTERS]


@pytest.mark.slow
def test_a_lying_engine_cannot_store_a_success_and_the_search_goes_on(model):
    def flattering(batch, vectors):
        logits = PaddedForward(model.network)(batch, vectors)
        return logits + 50 * (torch.arange(tiny.ROWS) == flattered)

    flattered = 0
    runtime = Runtime(model, forward=flattering)
    reached = 0
    for flattered, pair in enumerate(EVERY_TARGET[:12]):  # noqa: B007
        rows = tiny.search(model, [pair], "random", runtime, budget=120)
        for row in rows:
            problem = Problem((), tuple(row.state_ids), tuple(row.target_ids))
            verdict = replay(model, problem, np.array(row.prompt_ids, np.int64))
            assert row.reached == verdict.reached
            assert (row.margin, row.loss) == pytest.approx((verdict.margin, verdict.loss), abs=1e-4)
        reached += rows[-1].reached and not rows[0].reached
    assert reached > 3


def test_a_miss_is_the_closest_of_all_lengths_within_k(model):
    for row in tiny.search(model, EVERY_TARGET, "exhaustive", lengths=[1]):
        if row.k == 1 and not row.reached:
            problem = Problem((), tuple(row.state_ids), tuple(row.target_ids))
            prompts = [NO_PROMPT, *np.arange(tiny.SPECIAL)[:, None]]
            verdicts = replay_batch(model, [Replay(problem, prompt) for prompt in prompts])()
            assert row.prompt_ids == prompts[np.argmax([v.margin for v in verdicts])].tolist()


def test_a_candidate_that_reaches_a_sibling_counts_for_it(model, runtime):
    def reached(pairs):
        rows = tiny.search(model, pairs, "random", runtime, lengths=[4], budget=8)
        return {row.target for row in rows if row.reached}

    pairs = [Pair(str(index), *pair) for index, pair in enumerate(EVERY_TARGET)]
    assert reached(pairs) > set().union(*(reached([pair]) for pair in pairs))


@pytest.mark.parametrize("typed_only", [False, True])
def test_reached_as_text_replays_the_prompt_as_it_would_be_typed(typed_only):
    # Every prompt that ends in a, b, c or d merges with this state once it is typed.
    tokens = [*"abcdxyz", "ax", "bx", "cx", "dx"]
    core = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [(c, "x") for c in "abcd"]))
    core.decoder = decoders.Fuse()
    layout = tiny.layout(PreTrainedTokenizerFast(tokenizer_object=core))
    model = Model("merging", "fp32", tiny.network(), layout)
    pairs = [(state, target) for state in ("x", "xy", "xz") for target in tokens]
    rows = tiny.search(model, pairs, "exhaustive", lengths=[2], typed_only=typed_only)
    rows = [row for row in rows if row.reached]
    for row in rows:
        typed = model.vocabulary.encode(row.prompt + row.state)
        assert row.reached_as_text == (tiny.generated(model.network, typed, 1) == row.target_ids)
    assert {row.reached_as_text for row in rows} == {True, typed_only}


@pytest.mark.parametrize(("state", "cause"), [("a" * 49, "positions"), ("az", "not a number")])
def test_a_pair_that_fails_gets_error_rows_and_its_neighbours_are_unharmed(state, cause):
    model = tiny.model("llama")
    runtime = Runtime(model)
    model.network.get_input_embeddings().weight[tiny.LETTERS.index("z")] = torch.nan
    good = [Pair("before", "ab", "c"), Pair("after", "cd", "e")]
    rows = tiny.search(
        model, [good[0], Pair("bad", state, "c"), good[1]], "random", runtime, budget=99
    )
    failed = [row for row in rows if row.pair_id == "bad"]
    assert [(row.k, row.status, row.reached) for row in failed] == [
        (k, "error", False) for k in (0, 1, 2, 4)
    ]
    assert all(cause in row.error for row in failed)
    undisturbed = tiny.search(model, good, "random", runtime, budget=99)
    for ours, theirs in zip((r for r in rows if r.pair_id != "bad"), undisturbed, strict=True):
        assert (ours.prompt_ids, ours.passes) == (theirs.prompt_ids, theirs.passes)
        assert ours.margin == pytest.approx(theirs.margin, abs=1e-4)
