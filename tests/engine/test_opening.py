"""A long opening is computed once, and changes no result."""

import numpy as np
import pytest
import torch

from pipeline.engine import packed
from pipeline.engine.packed import SHORTEST_OPENING, PackedForward
from pipeline.engine.padded import PaddedForward
from pipeline.engine.requests import Gradient, Objective, Predict, Score
from pipeline.engine.scorer import Scorer
from pipeline.goals.among import Among
from pipeline.goals.problem import Problem
from pipeline.runtime import self_check
from pipeline.runtime.runtime import Runtime
from tests import tiny

RNG = np.random.default_rng(0)
LONG, OTHER = (tuple(RNG.integers(tiny.SPECIAL, size=60).tolist()) for _ in range(2))
PROBLEMS = [
    Problem((*LONG, 1, 2), (3, 4), (6, 7)),
    Problem((), (3, 4, 5), (6,)),
    Problem(OTHER, (), (9,), goal=Among(among="rivals"), others=((4, 5), (8,))),
    Problem(LONG, (2, 2, 2, 2, 2, 2), (1,)),
]
PROMPTS = RNG.integers(3, size=(5, 3))


@pytest.fixture(autouse=True)
def room_for_an_opening(monkeypatch):
    monkeypatch.setattr(tiny, "CONTEXT", 128)


def counting(model, batch_tokens=256, keeps=True):
    """A scorer, and how many tokens went through its network in each forward."""
    forward, counts = PackedForward(model.network), []
    forward.network.get_input_embeddings().register_forward_hook(
        lambda _, given, __: counts.append(given[0].numel())
    )
    return Scorer(model, forward if keeps else forward.__call__, batch_tokens), counts


def results(scorer, problems=PROBLEMS):
    fluent = Objective(fluency=0.5)
    scores = scorer.score([Score(p, PROMPTS, fluent) for p in problems])()
    gradients = scorer.differentiate([Gradient(p, PROMPTS[0], fluent) for p in problems])()
    predictions = scorer.predict([Predict(p, PROMPTS[0]) for p in problems])()
    return [
        [torch.tensor(np.stack([each.answer.loss, each.answer.margin])) for each in scores],
        [each.answer.gradient for each in gradients],
        [torch.cat([each.answer.prompt, each.answer.target]) for each in predictions],
        [each.passes for each in (*scores, *gradients, *predictions)],
    ]


@pytest.mark.parametrize(
    ("shape", "window"), [*((shape, None) for shape in tiny.PACKED), ("mistral", 30)]
)
def test_results_are_those_of_the_stock_forward(monkeypatch, caplog, shape, window):
    if window:  # The usual one lies within a row, and this one reaches far into the opening.
        monkeypatch.setitem(tiny.SHAPES, shape, tiny.SHAPES[shape] | {"sliding_window": window})
    model = tiny.model(shape)
    scorer, counts = counting(model)
    stock = Scorer(model, PaddedForward(model.network), 256)
    torch.testing.assert_close(results(scorer), results(stock), atol=2e-4, rtol=2e-3)
    assert (sorted(counts)[-2:], caplog.text) == ([len(LONG) - 1] * 2, "")


def test_an_opening_goes_through_the_network_once_for_all_batches_and_rounds():
    model, problem = tiny.model("llama"), Problem(LONG, (3,), (6,))
    scorer, counts = counting(model, 64)
    prompts = np.arange(30)[:, None]
    scorer.score([Score(problem, prompts)])()
    assert counts.count(len(LONG) - 1) == 1
    counts.clear()
    scorer.score([Score(problem, prompts)])()
    # A row weighs 3 tokens and a read, and the rows of a batch share their first token.
    assert counts == [1 + 2 * 9] * 3 + [1 + 2 * 3]
    scorer.differentiate([Gradient(problem, prompts[0])] * 2)()
    assert counts[4:] == [1 + 2 * 2]


def test_a_short_opening_costs_what_it_did():
    model, problems = tiny.model(), [Problem(LONG[:SHORTEST_OPENING], (3,), (6,))]
    (scorer, counts), (plain, expected) = counting(model), counting(model, keeps=False)
    torch.testing.assert_close(results(scorer, problems), results(plain, problems), atol=0, rtol=0)
    assert counts == expected


def test_results_do_not_depend_on_what_was_kept_and_little_is_kept(monkeypatch):
    monkeypatch.setattr(packed, "KEPT_OPENING_TOKENS", 100)
    model = tiny.model("llama")
    fresh, (scorer, counts) = results(counting(model)[0], PROBLEMS[:1]), counting(model)
    for earlier in (PROBLEMS[3:], PROBLEMS[:1], PROBLEMS[2:3]):
        results(scorer, earlier)
        counts.clear()
        torch.testing.assert_close(results(scorer, PROBLEMS[:1]), fresh, atol=0, rtol=0)
        assert counts.count(len(LONG) + 1) == (earlier != PROBLEMS[:1])


def test_the_screening_copy_keeps_an_opening_of_its_own(monkeypatch):
    monkeypatch.setattr(self_check, "_MOST_SCREENING_BLUR", 1.0)
    monkeypatch.setattr(self_check, "gains_from_bf16", lambda _: True)
    scorer = Runtime(tiny.model("llama"), 256).scorer

    def losses(screening):
        return scorer.score([Score(PROBLEMS[0], PROMPTS, screening=screening)])()[0].answer.loss

    exact, rough = losses(False), losses(True)
    assert 0 < np.abs(rough - exact).max() < 0.1
    np.testing.assert_array_equal(losses(False), exact)


def test_a_row_that_is_not_a_number_harms_no_other():
    scorer, _ = counting(tiny.model("llama"))
    vectors = [torch.full((2, 32), torch.nan), torch.ones(2, 32)]
    replies = scorer.differentiate([Gradient(PROBLEMS[0], each) for each in vectors])()
    assert [reply.answer.finite for reply in replies] == [False, True]
