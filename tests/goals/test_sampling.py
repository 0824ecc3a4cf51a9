"""The sampling goal, against probabilities from plain Transformers in fp64."""

import math
from itertools import product

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.core.records import Pair
from pipeline.engine.requests import Gradient, Score
from pipeline.goals.registry import goal_in
from pipeline.methods.registry import METHODS
from pipeline.runtime.runtime import Runtime
from pipeline.verifier.verdict import Replay
from tests import tiny
from tests.goals.test_goals import ids, pairs_for, shown
from tests.spy import PassCounter

WITH = {
    "say": {},
    "any of": {"any_of": "others"},
    "among": {"among": "others"},
    "avoid": {"avoid": True},
}
BARS = {"say": 0.15, "any of": 0.2, "among": 0.7, "avoid": 0.97}
NESTED = Pair("0", "so", "ca", answers=("c", "cb", "dog", "do", "dot", "e"))


def chances(network, inputs, pair, goal):
    """For each row of `inputs`, which are ids or vectors."""
    embed, texts, each = network.get_input_embeddings(), (pair.target, *pair.answers), {}
    vectors = inputs if inputs.is_floating_point() else embed(inputs)
    for text in texts:
        labels = torch.tensor(ids(text)).expand(len(inputs), -1)
        logits = network(inputs_embeds=torch.cat([vectors, embed(labels)], 1)).logits.double()
        odds = (logits[:, -len(text) - 1 : -1] / goal.get("temperature", 1)).softmax(2)
        each[text] = odds.gather(2, labels[..., None]).prod(1)[:, 0]
    shortest = (t for t in each if not any(t != other and t.startswith(other) for other in texts))
    of_any = sum(each[text] for text in shortest)
    if "among" in goal:
        return each[pair.target] / of_any
    return 1 - of_any if "avoid" in goal else of_any


def recovered(margin, bar):
    """As docs/questions.md gives it."""
    return 1 / (1 + math.exp(-margin) * (1 - bar) / bar)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.7, 1])
@pytest.mark.parametrize("name", WITH)
def test_exhaustive_equals_brute_force(model, runtime, name, temperature):
    goal = WITH[name] | {"min_probability": BARS[name], "temperature": temperature}
    pairs = pairs_for(model, goal, ["so "])
    rows = tiny.search(model, pairs, "exhaustive", runtime, lengths=[1, 2], **goal)
    assert {row.status for row in rows} == {"reached", "unreachable"}
    assert any(row.reached and row.prompt_length for row in rows)
    for pair in pairs:
        reached = False
        for row in (row for row in rows if row.pair_id == pair.pair_id):
            if not reached:
                every = shown("|{state}", pair, product(range(tiny.SPECIAL), repeat=row.k))
                reached = bool(chances(model.network, every, pair, goal).max() >= BARS[name])
            assert row.status == ("reached" if reached else "unreachable"), row
            own = shown("|{state}", pair, [row.prompt_ids])
            expected = chances(model.network, own, pair, goal).item()
            assert recovered(row.margin, BARS[name]) == pytest.approx(expected, rel=1e-4)
            at_one = chances(model.network, own, Pair("", "", pair.target), {}).item()
            assert math.exp(-row.loss * len(pair.target)) == pytest.approx(at_one, rel=1e-4)


@pytest.mark.parametrize("name", WITH)
def test_the_engine_and_the_verifier_count_nested_answers_once(model, runtime, name):
    goal = WITH[name] | {"min_probability": 0.9, "temperature": 0.6}
    pair = NESTED if "others" in goal.values() else Pair("0", "so", "ca")
    problem, prompt = model.layout.pose(pair, goal_in(goal)), np.array([3, 9])
    greedy = model.layout.pose(Pair("1", "so", "cb"))  # It would share a row with the target.
    asked = [Gradient(problem, prompt), Score(problem, prompt[None]), Replay(problem, prompt)]
    asked += [Replay(problem, prompt, alone=True), Score(greedy, prompt[None])]
    replies = [reply.answer for reply in tiny.answers(runtime, [*asked, Replay(greedy, prompt)])]
    vectors = model.network.get_input_embeddings()(shown("|so", pair, [prompt])).requires_grad_()
    margin = chances(model.network, vectors, pair, goal).logit() - math.log(9)
    for reply in replies[:4]:
        assert reply.margin == pytest.approx(margin.item(), abs=1e-4)
    (expected,) = torch.autograd.grad(torch.nn.functional.softplus(-margin), vectors)
    torch.testing.assert_close(replies[0].gradient, expected[0, :2], atol=1e-4, rtol=1e-3)
    assert replies[4].loss == pytest.approx(replies[5].loss, abs=1e-4)


def test_a_probability_near_one_keeps_its_digits_and_its_gradient(model, runtime):
    prompt, state = np.array([3, 9]), "so"
    said = tiny.LETTERS[tiny.generated(model.network, [*prompt, *ids(state)], 1)[0]]
    pair, inputs = Pair("0", state, said), torch.tensor([[*prompt, *ids(state)]])
    best, second = model.network(inputs).logits[0, -1].topk(2).values
    goal = {"avoid": True, "min_probability": 0.5, "temperature": float(best - second) / 22}
    problem = model.layout.pose(pair, goal_in(goal))
    gradient, verdict = tiny.answers(runtime, [Gradient(problem, prompt), Replay(problem, prompt)])
    expected = chances(model.network, inputs, pair, goal).logit().item()
    assert expected < -20
    assert (gradient.answer.margin, verdict.answer.margin) == pytest.approx([expected] * 2, 1e-3)
    assert gradient.answer.gradient.norm() > 1


@pytest.mark.parametrize("temperature", [0.3, 2])
@pytest.mark.parametrize("name", WITH)
def test_the_band_holds_whatever_rounding_does_to_the_logits(name, temperature):
    model, rng = tiny.model(), np.random.default_rng(0)
    goal = WITH[name] | {"min_probability": 0.9, "temperature": temperature}
    pair = Pair("0", "so", "cab", answers=("dog",) * ("others" in goal.values()))
    problem, inputs = model.layout.pose(pair, goal_in(goal)), shown("|so", pair, [[3]] * 200)
    exact = chances(model.network, inputs, pair, goal).logit()
    noise = torch.tensor(rng.choice([0, 0.01], (200, 6, tiny.ROWS)), dtype=torch.float32)
    model.network.lm_head.register_forward_hook(lambda _layer, _given, logits: logits + noise)
    moved = (chances(model.network, inputs, pair, goal).logit() - exact).abs().max()
    band = problem.goal.rounding(0.01, problem.answers)
    assert band / 5 < moved <= band


def test_a_share_that_equals_the_bar_reaches_it_and_a_certain_one_is_finite():
    model = tiny.model("llama")
    model.network.lm_head.weight[1] = model.network.lm_head.weight[0]
    pairs = [Pair("0", "so", "a", answers=("b",)), Pair("1", "so", "a", answers=("ab",))]
    goal = {"among": "others", "min_probability": 0.5}
    tie, certain = tiny.search(model, pairs, "exhaustive", Runtime(model), lengths=[0], **goal)
    assert (tie.reached, tie.margin) == (True, pytest.approx(0, abs=1e-6))
    assert certain.reached and recovered(certain.margin, 0.5) == 1 and certain.margin < math.inf


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_serves_it_within_its_budget(model, method):
    goal = {"min_probability": 0.1, "temperature": 0.7}
    pairs, runtime = pairs_for(model, goal, ["so "]), PassCounter(model)
    rows = tiny.search(model, pairs, method, runtime, lengths=[3], budget=70, **goal)
    assert sum(row.passes for row in rows) == pytest.approx(runtime.passes)
    assert any(row.reached and row.prompt_length for row in rows)
    for pair, row in zip(pairs, rows[1::2], strict=True):
        inputs = shown("|{state}", pair, [row.prompt_ids or []])
        if row.prompt_embeddings:
            state = model.network.get_input_embeddings()(inputs)
            inputs = torch.cat([torch.tensor([row.prompt_embeddings]), state], 1)
        if row.reached or row.prompt_kind == "tokens":
            assert row.reached == bool(chances(model.network, inputs, pair, goal) >= 0.1)


def test_a_study_stores_it_resumes_and_is_verified(settings_of, tmp_path, reach):
    out, goal = tmp_path / "out", {"min_probability": 0.08}
    run_study(Study(**settings_of(**goal)))
    rows = load_outcomes(out)
    assert set(rows["goal"].to_pylist()) == {"say, min_probability 0.08, temperature 1"}
    run_study(Study(**settings_of(**goal, temperature=1)))
    assert load_outcomes(out).equals(rows)
    with pytest.raises(InputError, match=r"temperature was 1\.0 and is now 0\.7"):
        run_study(Study(**settings_of(**goal, temperature=0.7)))
    reached = {row["pair_id"] for row in rows.to_pylist() if row["reached"]}
    assert reached
    assert f"{len(reached)} of {len(reached)} claims" in reach("verify", out).err


def test_solve_and_universal_prompts_serve_it(model, folder, settings_of, tmp_path):
    goal = {"min_probability": 0.3, "temperature": 0.7}
    found = solve("so", "ca", model=folder, any_of=list(NESTED.answers), lengths=[4], **goal)
    chance = chances(model.network, shown("|so", NESTED, [found.prompt_ids]), NESTED, goal)
    assert found.reached and found.answer in NESTED.answers
    assert recovered(found.margin, 0.3) == pytest.approx(chance.item(), rel=1e-4)

    pairs = [{"state": state, "target": "e"} for state in ("so", "we", "a dog")]
    own = {"pairs": pairs, "holdout": 0.3, "shard_size": None, "lengths": [3], "budget": 400}
    run_study(Study(**settings_of(**own, position="after", **goal)))
    rows = pq.read_table(tmp_path / "out" / "universal").to_pylist()
    assert any(row["reached"] for row in rows)
    for row in rows:
        pair = Pair("", row["state"], "e")
        chance = chances(model.network, shown("{state}|", pair, [row["prompt_ids"]]), pair, goal)
        assert row["reached"] == bool(chance >= 0.3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-probability 0", "min_probability: 0.0 is not allowed. It should be greater than 0"),
        ("--min-probability 1", "It should be less than 1"),
        ("--min-probability nan", "min_probability: nan is not allowed"),
        ("--min-probability 0.5 --temperature 0", "temperature: 0.0 is not allowed"),
        ("--temperature 0.7", "Add --min-probability"),
        ("--temperature 1 --avoid", "Add --min-probability"),
        ("--min-probability 0.5 --avoid --among x", "error: --among and --avoid are different"),
    ],
)
def test_settings_that_make_no_sense_are_refused(reach, pairs_file, flags, message):
    ending = reach("run", "--pairs", pairs_file, "--model", "./absent", *flags.split())
    assert ending.status == 2
    assert message in ending.err
