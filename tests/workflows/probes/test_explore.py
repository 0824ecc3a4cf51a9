import pytest
import torch

from pipeline.engine.padded import PaddedForward
from pipeline.runtime.runtime import Runtime
from tests import tiny
from tests.spy import PassCounter


def brute_force(model, state, longest):
    least = {}
    for k in range(longest, -1, -1):
        _, said = tiny.every_answer(model.network, tuple(model.vocabulary.encode(state)), k)
        least |= dict.fromkeys(said[:, -1].tolist(), k)
    return least


@pytest.mark.slow
@pytest.mark.parametrize("state", ["ab", "the cat"])
def test_with_enough_budget_it_finds_exactly_the_brute_force_set(probe, model, state):
    rows = probe("explore", model, state, lengths=[2], budget=1100)
    assert dict(zip(rows.token_id, rows.k, strict=True)) == brute_force(model, state, 2)
    assert set(rows.k) == {0, 1, 2}
    assert set(rows.exact_up_to) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "random"])
@pytest.mark.parametrize("shape", ["llama", "t5"])
@pytest.mark.parametrize("budget", [2, 25, 150])
def test_it_keeps_its_budget_counts_every_pass_and_each_prompt_holds(probe, method, shape, budget):
    model = tiny.model(shape)
    counter = PassCounter(model)
    settings = {"method": method, "lengths": [1, 4], "budget": budget}
    rows = probe("explore", model, "ab", counter, **settings).to_dict("records")
    assert rows[0]["state_passes"] == pytest.approx(counter.passes)
    assert budget - 3 < counter.passes <= budget
    assert len({row["token_id"] for row in rows}) == len(rows) >= (2 if budget > 2 else 1)
    for row in rows:
        ids = [*row["prompt_ids"], *row["state_ids"], *model.layout.closing]
        assert tiny.generated(model.network, ids, 1) == [row["token_id"]]
        assert row["k"] == len(row["prompt_ids"])


def test_a_state_that_fails_gets_an_error_row(probe):
    model = tiny.model("llama")
    assert "needs 60 positions" in probe("explore", model, "a" * 50).error[0]
    model.network.get_input_embeddings().weight[25] = torch.nan
    assert "not a number" in probe("explore", model, "z").error[0]


@pytest.mark.slow
def test_an_exact_set_does_not_rest_on_the_engines_rounding(probe):
    """Every margin is tiny, and the engine puts one token ahead of every first choice."""
    model = tiny.model("llama")
    model.network.lm_head.weight.mul_(1e-3)

    def rounded_down(batch, vectors):
        logits = PaddedForward(model.network)(batch, vectors)
        rival = logits.amax(1, keepdim=True) + 1e-3
        return torch.where(torch.arange(tiny.ROWS) == tiny.ROWS - 1, rival, logits)

    rows = probe("explore", model, "the cat", Runtime(model, forward=rounded_down), lengths=[1])
    assert dict(zip(rows.token_id, rows.k, strict=True)) == brute_force(model, "the cat", 1)
    assert len(rows) > 3 and set(rows.exact_up_to) == {1}
