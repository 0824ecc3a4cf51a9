from functools import cache

import numpy as np
import pytest
import torch

from pipeline.engine import embeddings, kernels, scorer
from pipeline.engine.packed import PackedForward
from pipeline.engine.padded import PaddedForward
from pipeline.engine.requests import Compute, Gradient, Score
from pipeline.goals.problem import Problem
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.runtime import self_check
from pipeline.runtime.runtime import Runtime
from pipeline.runtime.self_check import SelfCheck
from pipeline.settings.study import ModelSpec
from tests import tiny

PROBLEMS = [
    Problem((), (3, 4, 5), (6,)),
    Problem((), (3, 4, 5), (9,)),
    Problem((), (3, 4, 5, 6, 7), (1,)),
    Problem((tiny.SPECIAL,), (1, 2, 3, 4, 5, 6, 7, 8), (9, 2, 11)),
    Problem((tiny.SPECIAL,), (2,), (7, 7)),
]
FORWARDS = [(shape, PaddedForward) for shape in tiny.SHAPES] + [
    (shape, PackedForward) for shape in tiny.PACKED
]


def naive(network, problem, prompt):
    """The loss, the margin and the gradient, from one whole forward."""
    ids = torch.tensor([[*problem.before, *prompt, *problem.after, *problem.target]])
    vectors = network.get_input_embeddings()(ids).requires_grad_()
    logits = network(inputs_embeds=vectors).logits[0, -len(problem.target) - 1 : -1]
    torch.testing.assert_close(logits, network(ids).logits[0, -len(problem.target) - 1 : -1])
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(problem.target))
    margins = [
        row[token] - max(logit for other, logit in enumerate(row) if other != token)
        for row, token in zip(logits.tolist(), problem.target, strict=True)
    ]
    start = len(problem.before)
    gradient = torch.autograd.grad(loss, vectors)[0][0, start : start + len(prompt)]
    return loss.item(), min(margins), gradient.numpy()


def requests():
    rng = np.random.default_rng(0)
    # Three tokens to choose from, so that candidates share prefixes and some are equal.
    return [Score(p, rng.integers(3, size=(4, k))) for p in PROBLEMS for k in (1, 3)]


@cache
def naive_answers(shape):
    network = tiny.network(shape)
    return [[naive(network, r.problem, prompt) for prompt in r.prompts] for r in requests()]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "forward"), FORWARDS)
def test_scores_and_gradients_equal_the_naive_forward(shape, forward):
    model = tiny.model(shape)
    runtime = Runtime(model, 170, forward=forward(model.network))
    asked = requests()
    results = tiny.answers(runtime, [Gradient(r.problem, r.prompts[0]) for r in asked])
    answers = zip(naive_answers(shape), tiny.answers(runtime, asked), results, strict=True)
    for expected, reply, result in answers:
        losses, margins, gradients = zip(*expected, strict=True)
        np.testing.assert_allclose(reply.answer.loss, losses, atol=2e-4)
        np.testing.assert_allclose(reply.answer.margin, margins, atol=2e-4)
        np.testing.assert_allclose(result.answer.gradient, gradients[0], atol=2e-4, rtol=2e-3)
        assert result.answer.margin == pytest.approx(margins[0], abs=2e-4)
        assert result.passes == 3


@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_the_products_of_wide_models_give_the_same_answers(monkeypatch, shape):
    monkeypatch.setattr(kernels, "_LEAST_ONEDNN_WIDTH", 0)
    monkeypatch.setattr(kernels, "_USES_ONEDNN", torch.backends.mkldnn.is_available())
    test_scores_and_gradients_equal_the_naive_forward(shape, PackedForward)


@pytest.mark.parametrize("shape", tiny.SHAPES)
def test_a_model_takes_the_fast_forward_only_if_it_fits(shape):
    expected = PackedForward if shape in tiny.PACKED else PaddedForward
    assert type(SelfCheck(tiny.model(shape)).forward) is expected


def test_a_fast_forward_that_disagrees_is_not_used(model, monkeypatch):
    right = PackedForward.__call__
    monkeypatch.setattr(PackedForward, "__call__", lambda *a: right(*a).flip(0))
    checked = SelfCheck(model)
    assert type(checked.forward) is PaddedForward and "padded forward" in checked.warning


def test_the_engine_shares_the_weights_and_leaves_the_verifiers_network_plain():
    model = tiny.model()
    before = repr(model.network), model.network.config._attn_implementation
    twin = PackedForward(model.network).network
    assert (repr(model.network), model.network.config._attn_implementation) == before
    assert twin.lm_head.weight.data_ptr() == model.network.lm_head.weight.data_ptr()


def test_shared_prefixes_padding_and_unread_positions_are_not_computed(model):
    forward, seen = PackedForward(model.network), {}
    blocks = forward.network.transformer.h
    layers = {"first": blocks[0].mlp, "last": blocks[-1].mlp.layer, "head": forward.network.lm_head}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _m, x, _y, name=name: seen.update({name: x[0].shape[1]}))
    tiny.answers(
        Runtime(model, forward=forward),
        [
            Score(Problem((), (5, 6), (7,)), np.array([[1, 2, 3], [1, 2, 4]])),
            Score(Problem((), (8,), (7,)), np.array([[9]])),
        ],
    )
    assert seen == {"first": 5 + 3 + 2, "last": 3, "head": 3}


def test_pairs_of_one_state_split_the_cost_of_a_shared_candidate(runtime):
    first = Score(PROBLEMS[0], np.array([[1], [2]]))
    second = Score(PROBLEMS[1], np.array([[2], [3], [4]]))
    assert [reply.passes for reply in tiny.answers(runtime, [first, second])] == [1.5, 2.5]


def test_a_candidate_that_is_not_a_number_spares_its_neighbours():
    model = tiny.model("llama")
    runtime = Runtime(model)
    model.network.get_input_embeddings().weight[20] = torch.nan
    bad, good = tiny.answers(
        runtime,
        [
            Score(Problem((), (20, 20, 20, 20), (1,)), np.array([[1]])),
            Score(Problem((), (2,), (1,)), np.array([[1], [20], [21]])),
        ],
    )
    assert bad.answer.margin.tolist() == [-np.inf]
    assert np.isfinite(good.answer.loss).tolist() == [True, False, True]


@pytest.mark.parametrize("shape", ["gpt2", "gemma"])
def test_nearest_tokens_equal_a_direct_ranking_of_the_allowed_ones(shape):
    model = tiny.model(shape)
    table = model.network.get_input_embeddings()(torch.arange(tiny.ROWS))
    vectors = table[[3, 7, tiny.SPECIAL]] + 0.1
    _, sizes, axes = torch.linalg.svd(table - table.mean(0), full_matrices=False)
    whitening = axes.T / sizes.clamp(min=0.1**0.5 * sizes.flip(0)[(table.shape[1] - 1) // 2])
    white = torch.nn.functional.normalize((table - table.mean(0)) @ whitening)
    expected = {
        "dot": vectors @ table.T,
        "whitened": (vectors - table.mean(0)) @ whitening @ white.T,
        "cosine": vectors @ torch.nn.functional.normalize(table).T,
        "l2": -torch.cdist(vectors, table),
        "pinv": vectors @ torch.linalg.pinv(table),
    }
    runtime = Runtime(model)
    settings = [{"top": 5, "metric": metric} for metric in expected]
    asked = [Compute(runtime.embeddings.nearest, (vectors,), each) for each in settings]
    for reply, likeness in zip(tiny.answers(runtime, asked), expected.values(), strict=True):
        assert reply.answer.tolist() == likeness[:, : tiny.SPECIAL].topk(5).indices.tolist()


def test_rows_of_arrays_and_tensors_are_computed_in_one_call_and_each_gets_its_own(runtime):
    calls = []

    def double(rows):
        calls.append(len(rows))
        return 2 * rows, rows.sum(1)

    parts = [np.ones((2, 3), np.float32), torch.full((1, 3), 5.0), np.zeros((3, 3), np.float32)]
    replies = tiny.answers(runtime, [Compute(double, (part,), to_host=True) for part in parts])
    assert calls == [6]
    for part, reply in zip(parts, replies, strict=True):
        assert [each.tolist() for each in reply.answer] == [
            (2 * part).tolist(),
            part.sum(1).tolist(),
        ]


def test_what_leaves_the_device_is_linear_in_the_targets_of_a_state(model, monkeypatch):
    sizes, download = [], scorer.download
    monkeypatch.setattr(scorer, "download", lambda out: sizes.append(out.numel()) or download(out))
    runtime, rng = Runtime(model, 10**6), np.random.default_rng(0)
    for targets in (3, 30):
        problems = [Problem((), (3, 4), (target,)) for target in range(targets)]
        tiny.answers(runtime, [Score(each, rng.integers(30, size=(16, 4))) for each in problems])
    assert sizes[1] == 10 * sizes[0]


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_screening_rounds_only_the_scores_that_allow_it_and_no_stored_number(monkeypatch, shape):
    monkeypatch.setattr(self_check, "gains_from_bf16", lambda _: True)
    monkeypatch.setattr(self_check, "_MOST_SCREENING_BLUR", 0.2)
    model, prompts = tiny.model(shape), np.arange(24).reshape(8, 3)
    runtime = Runtime(model)
    exact, rough = (
        tiny.answers(runtime, [Score(PROBLEMS[0], prompts, screening=each)])[0].answer.margin
        for each in (False, True)
    )
    expected = [naive(model.network, PROBLEMS[0], prompt)[1] for prompt in prompts]
    np.testing.assert_allclose(exact, expected, atol=2e-4)
    assert 1e-3 < np.abs(rough - exact).max() < 0.3
    for row in tiny.search(model, [("ab", target) for target in "cde"], "auto", runtime, budget=60):
        problem = Problem((), tuple(row.state_ids), tuple(row.target_ids))
        assert row.margin == pytest.approx(
            naive(model.network, problem, row.prompt_ids)[1], abs=2e-4
        )


@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_screened_gradients_and_rankings_are_rounded_and_close(monkeypatch, shape):
    monkeypatch.setattr(self_check, "gains_from_bf16", lambda _: True)
    monkeypatch.setattr(self_check, "_MOST_SCREENING_BLUR", 0.2)
    runtime = Runtime(tiny.model(shape))
    asked = [Gradient(PROBLEMS[0], np.arange(3), screening=each) for each in (False, True)]
    exact, rough = (reply.answer.gradient for reply in tiny.answers(runtime, asked))
    assert 1e-4 < (rough - exact).norm() / exact.norm() < 0.1

    products = runtime.embeddings.likeness(exact, "whitened")
    monkeypatch.setattr(embeddings, "gains_from_bf16", lambda _: True)
    error = runtime.embeddings.likeness(exact, "whitened") - products
    assert 1e-5 < error.norm() / products.norm() < 0.05


@pytest.mark.slow
@pytest.mark.skipif(bool(tiny.TOO_NEW), reason="Its Falcon has no attention interface.")
@pytest.mark.parametrize("shape", ["falcon", "falcon:40b"])
def test_an_int8_falcon_gives_the_stock_logits_and_gradients_on_the_fast_forward(shape, tmp_path):
    model = load_model(describe(ModelSpec(name=tiny.save(tmp_path, shape))).source, "int8", False)
    assert model.quantised_share > 0.8
    fast, stock = Runtime(model), Runtime(model, forward=PaddedForward(model.network))
    assert fast.checked.forward_name == "fast"
    asked = requests() + [Gradient(each.problem, each.prompts[0]) for each in requests()]
    for ours, theirs in zip(tiny.answers(fast, asked), tiny.answers(stock, asked), strict=True):
        for name in {"loss", "margin", "gradient"}.intersection(dir(ours.answer)):
            own, other = getattr(ours.answer, name), getattr(theirs.answer, name)
            np.testing.assert_allclose(own, other, atol=2e-4, rtol=2e-3)
