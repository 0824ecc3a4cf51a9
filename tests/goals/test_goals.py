"""Each goal and framing, against an oracle written from the docs with plain Transformers."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from pipeline.core.records import Pair
from pipeline.engine.requests import Gradient, Score
from pipeline.goals.among import Among
from pipeline.goals.avoid import Avoid
from pipeline.goals.problem import Problem
from pipeline.methods.registry import METHODS
from pipeline.models.model import Model
from pipeline.runtime.runtime import Runtime
from tests import tiny
from tests.spy import PassCounter

CHAT = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}.{% endfor %}B"
GOALS = {
    "say": {},
    "margin": {"min_margin": 0.6},
    "avoid": {"avoid": True},
    "avoid by a margin": {"avoid": True, "min_margin": 2.5},
    "any of": {"any_of": "others"},
    "among": {"among": "others"},
    "among by a margin": {"among": "others", "min_margin": 1.5},
}
# Each with the text that the model should be shown, in which the prompt stands at the bar.
FRAMINGS = {
    "before": ({}, "|{state}"),
    "after": ({"position": "after"}, "{state}|"),
    "template": ({"template": "{topic} {prompt}.{state}A"}, "cat |.{state}A"),
    "stateless": ({"stateless": True}, "|"),
    "chat": ({"chat": True, "system": "{topic}", "prefill": "so"}, "scat.u|{state}.Bso"),
}
ANSWERS = [
    ("e", ["a", "q"]),
    ("ca", ["c", "cb", "dog"]),
    ("B", ["zz"]),
    ("o", ["ou"]),
    ("k", ["A"]),
]


def framed(**framing):
    words = tiny.tokenizer()
    words.chat_template = CHAT
    return Model("gpt2", "fp32", tiny.network(), tiny.layout(words, **framing))


def ids(text):
    return [tiny.LETTERS.index(letter) for letter in text]


def pairs_for(model, goal, states=("we ran", "so ")):
    """Some answers are what the model says with no prompt, or with one of a single token."""
    stateless, listing = model.layout.framing.stateless, "among" in goal or "any_of" in goal
    pairs = []
    for state in [""] if stateless else states:
        given = model.layout.pose(Pair("", state, "a", cells=(("topic", "cat"),)))
        inputs = [(*given.before, t, *given.after) for t in range(0, tiny.SPECIAL, 4)]
        inputs.insert(0, given.before + given.after or given.unprompted)
        said = (tiny.generated(model.network, each, 2) for each in inputs)
        own = dict.fromkeys("".join(tiny.LETTERS[t % tiny.SPECIAL] for t in two) for two in said)
        first, *_, last = own
        for target, others in [*ANSWERS, (first, ["xy"]), (last[0], ["xy"]), ("qq", [last])]:
            cells, answers = (("topic", "cat"),), tuple(others) if listing else ()
            pairs.append(Pair(str(len(pairs)), state, target, answers=answers, cells=cells))
    return pairs


def margins(network, inputs, pair, goal):
    """Of each row of `inputs`, which are ids or vectors."""
    embed, said, likely = network.get_input_embeddings(), [], []
    vectors = inputs if inputs.is_floating_point() else embed(inputs)
    for answer in map(ids, (pair.target, *pair.answers)):
        labels = torch.tensor(answer).expand(len(inputs), -1)
        whole = torch.cat([vectors, embed(labels)], 1)
        odds = network(inputs_embeds=whole).logits[:, -len(answer) - 1 : -1].log_softmax(2)
        own = odds.gather(2, labels[..., None])[..., 0]
        said.append((own - odds.scatter(2, labels[..., None], -torch.inf).amax(2)).amin(1))
        likely.append(own.sum(1))
    if "among" in goal:
        return likely[0] - torch.stack(likely[1:]).amax(0)
    return -said[0] if "avoid" in goal else torch.stack(said).amax(0)


def shown(text, pair, prompts):
    before, after = map(ids, text.format(state=pair.state).split("|"))
    return torch.tensor([[*before, *prompt, *after] or [tiny.SPECIAL] for prompt in prompts])


def works(margin, goal):
    return (margin > 0) & (margin >= goal.get("min_margin", 0))


@pytest.mark.slow
@pytest.mark.parametrize("framing", FRAMINGS)
def test_exhaustive_equals_brute_force(framing):
    settings, text = FRAMINGS[framing]
    model, seen = framed(**settings), set()
    runtime = Runtime(model)
    for name, goal in GOALS.items():
        pairs, longest = pairs_for(model, goal, ["so "]), 2 if framing == "stateless" else 1
        lengths = range(1, longest + 1)
        rows = tiny.search(model, pairs, "exhaustive", runtime, lengths=lengths, **goal)
        for pair in pairs:
            reached = False
            for row in (row for row in rows if row.pair_id == pair.pair_id):
                prompts = product(range(tiny.SPECIAL), repeat=row.k)
                every = margins(model.network, shown(text, pair, prompts), pair, goal)
                reached |= bool(works(every, goal).any())
                assert row.status == ("reached" if reached else "unreachable"), (name, row)
                own = margins(model.network, shown(text, pair, [row.prompt_ids]), pair, goal)
                assert row.margin == pytest.approx(float(own), abs=1e-4)
                seen.add((name, reached))
    assert len(seen) >= 2 * len(GOALS) - 1


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["avoid by a margin", "any of", "among by a margin"])
@pytest.mark.parametrize("method", [name for name in METHODS if name != "paper"])
def test_every_method_serves_every_goal_within_its_budget(method, goal):
    model, goal = tiny.model(), GOALS[goal]
    pairs, runtime = pairs_for(model, goal, ["so "]), PassCounter(model)
    rows = tiny.search(model, pairs, method, runtime, lengths=[3], budget=70, **goal)
    assert sum(row.passes for row in rows) == pytest.approx(runtime.passes)
    assert any(row.reached and row.prompt_length for row in rows)
    for pair, base, row in zip(pairs, rows[::2], rows[1::2], strict=True):
        assert base.passes + row.passes <= 70 + 1e-6
        inputs = shown("|{state}", pair, [row.prompt_ids or []])
        if row.prompt_embeddings:
            state = model.network.get_input_embeddings()(inputs)
            inputs = torch.cat([torch.tensor([row.prompt_embeddings]), state], 1)
        if row.reached or row.prompt_kind == "tokens":
            assert row.reached == bool(works(margins(model.network, inputs, pair, goal), goal))


@pytest.mark.parametrize("shape", ["gpt2", "bloom"])
def test_the_engine_weighs_several_answers_as_autograd_does(shape):
    model, prompt = tiny.model(shape), np.array([3, 9])
    pair = Pair("0", "so", "ca", answers=("c", "cb", "dog"))
    answers = tuple(tuple(ids(answer)) for answer in pair.answers)
    avoid, among = Avoid(avoid=True, min_margin=0.5), Among(among="rivals", min_margin=0.5)
    plain = Problem((), tuple(ids("so")), tuple(ids("ca")))
    goals = [(avoid, ()), (among, answers[:1]), (among, answers)]
    problems = [replace(plain, goal=goal, others=others) for goal, others in goals]
    asked = [Gradient(each, prompt) for each in problems]
    asked += [Score(each, prompt[None]) for each in problems]
    replies = tiny.answers(Runtime(model), asked)
    assert [reply.passes for reply in replies[:3]] == [3, 6, 9]
    for (goal, others), gradient, scores in zip(goals[:2], replies, replies[3:], strict=False):
        vectors = model.network.get_input_embeddings()(shown("|so", pair, [prompt]))
        own = Pair("0", "so", "ca", answers=pair.answers[: len(others)])
        margin = margins(model.network, vectors.requires_grad_(), own, {goal.kind}) - 0.5
        (expected,) = torch.autograd.grad(torch.nn.functional.softplus(-margin), vectors)
        assert scores.answer.margin[0] == pytest.approx(margin.item(), abs=1e-4)
        torch.testing.assert_close(gradient.answer.gradient, expected[0, :2], atol=1e-4, rtol=1e-3)


def test_a_row_names_its_goal_and_the_answer_that_came(model, runtime):
    pairs = pairs_for(model, GOALS["any of"])
    rows = tiny.search(model, pairs, "exhaustive", runtime, lengths=[1], any_of="others")
    assert {row.goal for row in rows} == {"any_of others"}
    assert any(row.reached and row.answer != row.target for row in rows)
    for row in rows:
        assert (row.answer is not None) == row.reached
        if row.reached:
            said = tiny.generated(model.network, row.prompt_ids + row.state_ids, len(row.answer))
            assert said == ids(row.answer)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gpt2", "llama", "mamba", "t5"])
def test_base_output_is_what_generate_writes_with_no_prompt(shape):
    model = tiny.model(shape)
    model.network.generation_config.repetition_penalty = 50.0
    pairs = [(s, t) for s in ("a", "the cat", "we ran far") for t in ("q", "qjq", "dogs", "cat")]
    rows = tiny.search(model, pairs, "random", lengths=[0], budget=9)
    model.network.generation_config.repetition_penalty = 1.0
    for row in rows:
        assert row.base_output == model.vocabulary.decode(tiny.written_after(model, row))
        assert row.passes <= 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "gcg", "random"])
def test_no_stored_prompt_works_with_a_token_deleted(model, runtime, method):
    pairs = [(state, target) for state in ("the cat", "so ") for target in "aeiouAB"]
    rows = tiny.search(model, pairs, method, runtime, lengths=[7], budget=400)
    found = [row for row in rows if row.reached and row.prompt_length]
    assert any(1 < row.prompt_length < 7 for row in found)
    for row in found:
        for cut in range(row.prompt_length):
            shorter = np.delete(row.prompt_ids, cut).tolist() + row.state_ids
            assert tiny.generated(model.network, shorter, 1) != row.target_ids


def test_a_budget_that_several_answers_overrun_is_an_error_that_says_so(model, runtime):
    pair = Pair("0", "so", "ab", answers=("cd", "ef", "gh"))
    rows = tiny.search(model, [pair], "auto", runtime, lengths=[1], budget=9, among="others")
    assert "must be at least 16" in rows[0].error


def test_no_overlap_bans_more_than_no_echo(monkeypatch):
    model = framed()
    alike = {(0,): np.array(ids("abcdefghijklmnopqrstuvwxyzA"))}
    monkeypatch.setattr(model.vocabulary, "overlaps", alike.__getitem__)
    rows = tiny.search(model, [("so", "a")], "exhaustive", lengths=[2], no_overlap=True)
    assert set(rows[-1].prompt) <= set("B .\n")
    assert sum(row.passes for row in rows) < 4 + 4**2 + 8
