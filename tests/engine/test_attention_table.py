"""The table of what each token writes into attention, against the stock model's own numbers."""

import numpy as np
import pytest
import torch

from pipeline.engine import attention_table
from pipeline.engine.attention_table import TableBuilder, contexts_of
from pipeline.engine.packed import SHORTEST_OPENING
from pipeline.engine.requests import Gradient, Score
from pipeline.engine.sequences import Sequences
from pipeline.goals.problem import Problem
from pipeline.models.model import Model
from pipeline.runtime.runtime import Runtime
from tests import tiny

PROMPT, THE = np.array([3, 9, 4]), tiny.LETTERS.index("e")


@torch.no_grad()
def stock_features(network, ids):
    """Of the last token: its values as Transformers caches them, and its input to the head."""
    output = network.base_model(torch.tensor([ids]), use_cache=True)
    values = [layer.values[0, :, -1].flatten() for layer in output.past_key_values.layers]
    return torch.cat([*values, output.last_hidden_state[0, -1]])


def gradients(runtime, problems, prompt=PROMPT):
    asked = [Gradient(problem, prompt, table=runtime.table) for problem in problems]
    return [reply.answer.gradient for reply in tiny.answers(runtime, asked)]


@pytest.mark.parametrize("shape", tiny.PACKED)
@pytest.mark.parametrize("context", [(), (tiny.SPECIAL, THE)])
def test_features_are_the_values_of_the_stock_model(shape, context):
    model = tiny.model(shape)
    ours = Runtime(model).checked.forward.features(context, PROMPT)
    theirs = [stock_features(model.network, [*context, token]) for token in PROMPT]
    torch.testing.assert_close(ours, torch.stack(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("framing", "contexts"),
    [
        ({}, [(), (THE,)]),
        ({"stateless": True}, [(), (THE,)]),
        ({"adds_bos": True}, [(tiny.SPECIAL, THE)]),
        ({"position": "after"}, [(THE,)]),
        ({"template": "so {prompt}{state}"}, [(THE,)]),
        ({"chat": True}, [(tiny.SPECIAL, THE)]),
    ],
)
def test_only_a_prompt_that_opens_the_input_needs_two_contexts(framing, contexts):
    assert contexts_of(tiny.model(**framing).layout) == contexts


@pytest.mark.parametrize("shape", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("before", [(), (THE,)])
def test_a_product_with_the_table_is_the_loss_to_first_order(shape, before):
    """With so few tokens nothing is compressed away. The stock model is moved a little of the way
    towards each token's values, and its loss must move as the table says.
    """
    runtime = Runtime(model := tiny.model(shape))
    problem, forward, own = Problem(before, (5, 6, 7), (8,)), runtime.checked.forward, PROMPT[:1]
    (gradient,) = gradients(runtime, [problem], own)
    said = (runtime.table.rows.flatten(1).float() @ gradient[0])[: tiny.SPECIAL]

    batch = Sequences([Score(problem, own[None])]).batch(slice(None))
    start = stock_features(model.network, [*before, own[0]])
    ways = [stock_features(model.network, [*before, t]) - start for t in range(tiny.SPECIAL)]
    losses = [-forward.nudged(batch, 0.01 * way[None]).log_softmax(1)[0, 8] for way in ways]
    assert np.corrcoef(said, losses)[0, 1] > 0.995


def test_a_gradient_is_zero_outside_the_block_of_its_position(runtime):
    opening, later = gradients(runtime, [Problem((), (5,), (8,)), Problem((2,), (5,), (8,))])
    assert opening.view(3, 2, -1).any(2).tolist() == [[True, False], [False, True], [False, True]]
    assert later.view(3, 2, -1).any(2).tolist() == [[False, True]] * 3


def test_merged_gradients_are_those_of_each_request_alone():
    network = tiny.network("llama")
    network.config.max_position_embeddings = 256
    runtime = Runtime(Model("llama", "fp32", network, tiny.layout(tiny.tokenizer())), 512)
    long = tuple(n % 30 for n in range(SHORTEST_OPENING + 5))  # Its keys and values are kept.
    problems = [
        Problem((), (5, 6), (8,)),
        Problem((1, 2), (), (8, 9)),
        Problem(long, (5,), (8,)),
        Problem(long, (6, 7), (9,)),
    ]
    alone = Runtime(runtime.model, 10**6)
    for ours, problem in zip(gradients(runtime, problems), problems, strict=True):
        (theirs,) = gradients(alone, [problem])
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
    assert max(map(len, runtime.checked.forward._openings)) > SHORTEST_OPENING
    assert max(map(len, alone.checked.forward._openings)) < SHORTEST_OPENING


def test_it_ranks_only_allowed_tokens_and_nearness_favours_the_prompts_own(monkeypatch):
    runtime = Runtime(tiny.model(ban=["a", "b"]))
    table, (gradient,) = runtime.table, gradients(runtime, [Problem((), (5, 6), (8,))])
    for ranked in table.downhill(gradient, top=99):
        assert sorted(ranked.tolist()) == runtime.model.vocabulary.allowed.tolist()
    monkeypatch.setattr(attention_table, "_NEARNESS", 100.0)
    _, far, near = table.shortlists(torch.tensor(PROMPT), gradient, gradient, top=1)[
        ..., 0
    ].T.tolist()
    assert near == PROMPT.tolist() != far


@pytest.mark.parametrize("kind", [torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "features"), [(50_257, 49 * 1600), (152_064, 28 * 512 + 3584)])
def test_the_table_of_gpt2_xl_or_of_a_large_vocabulary_is_under_half_a_gigabyte(
    rows, features, kind
):
    components, sample = attention_table.sizes(2, rows, features, kind)
    assert 2 * components * (rows + features) * kind.itemsize < 0.5e9
    assert sample * features * kind.itemsize < 0.5e9
    assert sample >= 2 * components >= 2 * 256


def test_a_table_keeps_within_its_bytes(runtime, monkeypatch):
    monkeypatch.setattr(attention_table, "MOST_BYTES", 4000)
    table = Runtime(runtime.model).table
    assert 2000 < table.rows.nbytes + table.axes.nbytes <= 4000


def test_a_token_whose_values_overflow_spoils_no_other():
    model = tiny.model("llama")
    runtime = Runtime(model)
    model.network.get_input_embeddings().weight[7] = torch.inf
    assert runtime.table.rows.isfinite().all()
    assert runtime.table.rows[:7].flatten(1).any(1).all()


def test_building_reports_a_share_that_rises(runtime, monkeypatch):
    monkeypatch.setattr(attention_table, "_TOKENS_AT_ONCE", 8)
    shares = list(TableBuilder(runtime.model, runtime.checked.forward, 8).build())
    assert shares == sorted(shares)
    assert shares[0] == 0 < 0.8 < shares[-1] < 1


@pytest.mark.parametrize("shape", ["t5", "opt:350m"])
def test_a_model_without_the_fast_forward_has_none(shape):
    assert Runtime(tiny.model(shape)).table is None
