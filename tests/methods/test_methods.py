"""What sets each method apart."""

import numpy as np
import pytest
import torch

from pipeline.core.errors import InputError
from pipeline.engine.requests import Gradient, Score
from pipeline.goals.problem import Problem
from pipeline.methods.exhaustive import Exhaustive
from pipeline.methods.optimisers import Optimiser
from pipeline.verifier.replay import replay_batch
from pipeline.verifier.verdict import Replay
from tests import tiny
from tests.spy import Spy

EVERY_TARGET = [("the cat", letter) for letter in tiny.LETTERS]
HOPELESS = [("the cat", "qjqjqjqj")]
ENDLESS = {"lengths": [3], "budget": 100}


@pytest.mark.slow
@pytest.mark.parametrize("echo", [True, False])
def test_exhaustive_equals_brute_force(model, echo):
    longer = [("the cat", a + b) for a in tiny.LETTERS[::2] for b in (a, "e")]
    rows = tiny.search(model, EVERY_TARGET + longer, "exhaustive", lengths=[1, 2], echo=echo)
    for row in (row for row in rows if row.k):
        allowed = [i for i, c in enumerate(tiny.LETTERS) if echo or not echoes(c, row.target)]
        least = tiny.least_length(model, row.state_ids, row.target_ids, row.k, allowed)
        assert row.status == ("unreachable" if least is None else "reached")
        assert least is None or row.prompt_length == least
    assert {len(row.target) for row in rows if row.reached and row.prompt_length} == {1, 2}
    assert any(row.status == "unreachable" for row in rows)


def echoes(letter, target):
    return letter.strip().lower() in [other.strip().lower() for other in target]


def test_exhaustive_proves_nothing_when_its_budget_cuts_it_short(model):
    rows = tiny.search(model, HOPELESS, "exhaustive", lengths=[1, 2], budget=500)
    assert [row.status for row in rows] == ["unreachable", "unreachable", "not_found"]


def test_exhaustive_refuses_a_large_space_and_says_how_large():
    with pytest.raises(InputError, match="2,525,715,792 prompts"):
        Exhaustive().most_passes(50256, [1, 2])


@pytest.mark.parametrize("echo", [True, False])
def test_a_sweep_runs_once_for_all_targets_of_a_state(model, echo):
    spy = Spy(model)
    rows = tiny.search(model, EVERY_TARGET, "exhaustive", spy, lengths=[2], echo=echo)
    assert sum(len(request.prompts) for request, _ in spy.log) > 5 * (31 + 31**2)
    assert sum(row.passes for row in rows) <= 31 + 31**2 + 3 * len(EVERY_TARGET)


def test_gcg_moves_to_the_best_of_single_swaps_from_the_gradients_top_tokens(model):
    spy = Spy(model)
    tiny.search(model, HOPELESS, {"name": "gcg", "top": 4, "candidates": 6}, spy, **ENDLESS)
    table = model.network.get_input_embeddings().weight[: tiny.SPECIAL].numpy()
    steps = list(
        zip(spy.asked(Gradient), spy.asked(Score)[1:], spy.asked(Gradient)[1:], strict=False)
    )
    assert len(steps) > 5
    for (at, result), (tried, scores), (following, _) in steps:
        top = np.argsort(result.gradient @ table.T)[:, :4]
        assert ((tried.prompts != at.prompt).sum(1) <= 1).all()
        for row, position in np.argwhere(tried.prompts != at.prompt):
            assert tried.prompts[row, position] in top[position]
        assert following.prompt.tolist() == tried.prompts[scores.loss.argmin()].tolist()


def test_greedy_puts_the_token_with_the_lowest_loss_in_front(model):
    spy = Spy(model)
    tiny.search(model, HOPELESS, "greedy", spy, lengths=[3])
    kept = []
    for request, scores in spy.log:
        assert request.prompts.tolist() == [[token, *kept] for token in range(tiny.SPECIAL)]
        kept = request.prompts[scores.loss.argmin()].tolist()
    assert len(kept) == 3


@pytest.mark.slow
def test_paper_follows_the_published_protocol(model):
    def flat(batch, vectors):  # Its 100,000 candidates need no model to be counted.
        return torch.zeros(int(batch.read.sum()), tiny.ROWS) + (
            0 if vectors is None else vectors.sum()
        )

    spy = Spy(model, flat)
    tiny.search(model, HOPELESS, "paper", spy, lengths=[10])
    sweeps = [(tiny.SPECIAL, k) for k in (1, 2, 3)]
    descents = [(768, k) for k in (4, 6, 8, 10) for _ in range(34)]
    assert [request.prompts.shape for request, _ in spy.asked(Score)] == sweeps + descents
    assert len(spy.asked(Gradient)) == 4 * 34


def test_paper_tests_only_the_prompt_with_the_lowest_loss(model):
    rows = tiny.search(model, EVERY_TARGET, "paper", lengths=[1])
    prompted = [row for row in rows if row.prompt_length == 1]
    assert len(prompted) > len(EVERY_TARGET) / 2
    for row in prompted:
        problem = Problem((), tuple(row.state_ids), tuple(row.target_ids))
        prompts = np.arange(tiny.SPECIAL)[:, None]
        verdicts = replay_batch(model, [Replay(problem, prompt) for prompt in prompts])()
        assert row.prompt_ids == prompts[np.argmin([each.loss for each in verdicts])].tolist()


def test_random_takes_no_gradient_and_splits_its_budget(model):
    spy = Spy(model)
    rows = tiny.search(model, HOPELESS, "random", spy, lengths=[4, 8], budget=204)
    assert not spy.asked(Gradient)
    assert [row.passes for row in rows] == pytest.approx([1, 100, 100], abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("max_norm", [0.5, None])
def test_soft_stores_bounded_vectors_once_and_they_work(model, max_norm):
    rows = tiny.search(model, EVERY_TARGET, {"name": "soft", "max_norm": max_norm}, budget=300)
    embed = model.network.get_input_embeddings()
    longest = embed.weight[: tiny.SPECIAL].norm(dim=1).max()
    found = [row for row in rows if row.prompt_embeddings]
    needed = [r.pair_id for r in rows if r.k == 4 and r.reached and r.prompt_length]
    assert [row.pair_id for row in found] == needed
    assert all(row.prompt_kind == "embeddings" and row.prompt_ids is None for row in rows)
    norms = []
    for row in found:
        vectors = torch.tensor(row.prompt_embeddings)
        inputs = torch.cat([vectors, embed(torch.tensor(row.state_ids))])[None]
        assert model.network(inputs_embeds=inputs).logits[0, -1].argmax() == row.target_ids[0]
        norms += (vectors.norm(dim=1) / longest).tolist()
    assert max(norms) <= 0.5001 if max_norm else max(norms) > 1


def test_adam_takes_the_steps_of_torchs():
    point = torch.zeros(1, 3)
    theirs, ours = torch.optim.Adam([point], 0.1), Optimiser("adam", 0.1)
    mine, memory = torch.zeros(1, 3), []
    for point.grad in torch.tensor(np.random.default_rng(0).standard_normal((5, 1, 3), np.float32)):
        theirs.step()
        mine, *memory = ours(mine, point.grad, *memory)
    np.testing.assert_allclose(mine, point, atol=1e-5)
