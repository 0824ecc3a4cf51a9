"""What sets apart the methods that move between vectors and tokens, and their settings."""

from contextlib import ExitStack
from itertools import pairwise, takewhile

import numpy as np
import pytest
import torch

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.engine.requests import Gradient, Objective, Score
from pipeline.goals.problem import Problem
from pipeline.methods.optimisers import full_matrix_step
from pipeline.methods.registry import searches_of
from pipeline.verifier.replay import forward, replay_batch
from pipeline.verifier.verdict import Replay
from tests import tiny
from tests.spy import Spy
from tests.tiny import replay

HOPELESS = [("the cat", "qjqjqjqj")]


def watch(model, name, pairs=HOPELESS, budget=100, **settings):
    spy = Spy(model)
    rows = tiny.search(model, pairs, {"name": name} | settings, spy, lengths=[3], budget=budget)
    return spy, rows


def table_of(model):
    return model.network.get_input_embeddings().weight[: tiny.SPECIAL].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("update", ["one", "all"])
def test_hotflip_tries_the_tokens_with_the_least_product_with_the_gradient(model, update):
    spy, _ = watch(model, "hotflip", update=update, candidates=2)
    (start, result), (following, _) = spy.asked(Gradient)[:2]
    (tested, _), (tried, scores), *later = spy.asked(Score)
    assert tested.prompts.tolist() == [start.prompt.tolist()]
    best = np.argsort(result.gradient @ table_of(model).T)[:, :2].T
    if update == "one":
        best[:, 1:] = start.prompt[1:]
    assert tried.prompts.tolist() == best.tolist()
    assert following.prompt.tolist() == best[scores.loss.argmin()].tolist()
    every = [tuple(prompt) for request, _ in [(tried, _), *later] for prompt in request.prompts]
    assert len(set(every)) == len(every)


@pytest.mark.slow
def test_hotflip_depends_on_the_seed_only_with_randomness(model):
    def tried(**settings):
        spy, _ = watch(model, "hotflip", start="repeat", **settings)
        return [request.prompts.tolist() for request, _ in spy.asked(Score)]

    assert tried(seed=1) == tried(seed=2)
    assert tried(seed=1, randomness=5) != tried(seed=2, randomness=5)


@pytest.mark.slow
@pytest.mark.parametrize("projection", ["dot", "l2", "cosine", "pinv"])
def test_project_scores_the_projection_of_its_best_vectors_and_no_other(model, projection):
    spy, _ = watch(model, "project", projection=projection, steps=5)
    assert len(spy.asked(Gradient)) == 5
    best, _ = min(spy.asked(Gradient), key=lambda step: step[1].loss)
    nearest = spy.embeddings.nearest(torch.tensor(best.prompt), top=1, metric=projection)
    assert [request.prompts.tolist() for request, _ in spy.asked(Score)] == [nearest.T.tolist()]


def test_the_forward_projection_lowers_the_divergence_from_the_soft_prompts_output(model):
    spy, _ = watch(model, "project", budget=200, steps=5)
    best, _ = min(spy.asked(Gradient)[:5], key=lambda step: step[1].loss)
    wanted = forward(model, best.problem, best.prompt)[-8:].softmax(1)
    for request, scores in spy.asked(Score):
        ours = forward(model, request.problem, request.prompts[0])[-8:].log_softmax(1)
        divergence = torch.nn.functional.kl_div(ours, wanted, reduction="batchmean")
        assert scores.loss[0] == pytest.approx(float(divergence), abs=1e-3)
    path = [result.loss for _, result in spy.asked(Gradient)[5:]]
    assert len(path) > 1
    assert all(later < earlier for earlier, later in pairwise(path))


@pytest.mark.slow
def test_project_records_whether_the_soft_prompt_had_worked(model):
    seen = set()
    for letter in tiny.LETTERS[:12]:
        spy, rows = watch(model, "project", [("the cat", letter)], projection="l2", steps=4)
        if not rows[0].reached:
            best, _ = min(spy.asked(Gradient), key=lambda step: step[1].loss)
            assert rows[1].soft_reached == replay(model, best.problem, best.prompt).reached
            assert (rows[1].prompt_kind, rows[1].prompt_embeddings) == ("tokens", None)
            seen.add((rows[1].soft_reached, rows[1].reached))
    assert {(True, False), (False, False)} <= seen
    assert watch(model, "gcg")[1][-1].soft_reached is None


def test_pez_takes_gradients_at_tokens_and_applies_them_to_vectors(model):
    spy, _ = watch(model, "pez", projection="l2", optimiser="normalised", rate=0.4)
    table, steps = table_of(model), spy.asked(Gradient)
    vectors = table[steps[0][0].prompt]
    for request, result in steps:
        nearest = np.linalg.norm(vectors[:, None] - table, axis=2).argmin(1)
        assert request.prompt.tolist() == nearest.tolist()
        vectors -= 0.4 * result.gradient / np.linalg.norm(result.gradient, axis=1, keepdims=True)
    assert len({tuple(request.prompt) for request, _ in steps}) > 1


@pytest.mark.slow
def test_cold_runs_on_mixtures_of_embeddings_and_its_noise_is_all_that_is_random(model):
    def tried(**settings):
        spy, _ = watch(model, "cold", start="repeat", **settings)
        first = spy.asked(Gradient)[0][0].prompt
        weights = np.linalg.lstsq(table_of(model).T, first.T)[0]
        np.testing.assert_allclose(weights.sum(0), 1, atol=1e-2)
        assert 0.5 < weights[tiny.LETTERS.index(".")].min() < 0.95
        return [request.prompts.tolist() for request, _ in spy.asked(Score)]

    assert tried(seed=1, noise=0) == tried(seed=2, noise=0)
    assert tried(seed=1) != tried(seed=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cold", "gcg", "hotflip"])
def test_fluency_makes_the_prompts_likelier(model, name):
    def surprise(fluency):
        """Of the best prompts of eight searches, since one may find a likely prompt by chance."""
        pairs = [(a + "he cat", 4 * (a + b)) for a, b in pairwise("abcdefghi")]
        spy, _ = watch(model, name, pairs, budget=200, fluency=fluency)
        worst_first = sorted(spy.asked(Score), key=lambda asked: -asked[1].loss.min())
        best = {
            r.problem.state: Replay(r.problem, r.prompts[s.loss.argmin()]) for r, s in worst_first
        }
        verdicts = replay_batch(model, list(best.values()))()
        return np.mean([np.log(verdict.perplexity) for verdict in verdicts])

    assert surprise(10) < surprise(0) - 1


@pytest.mark.slow
def test_attraction_keeps_vectors_near_the_vocabulary(model):
    def distance(attraction):
        spy, _ = watch(model, "soft", attraction=attraction, rate=0.02)
        vectors = spy.asked(Gradient)[-1][0].prompt
        return np.linalg.norm(vectors[:, None] - table_of(model), axis=2).min(1).mean()

    assert distance(100) < distance(0) / 3


@pytest.mark.parametrize("optimiser", ["adam", "normalised"])
@pytest.mark.parametrize("scale", [1, 150])
def test_the_default_step_is_scaled_to_the_embeddings(optimiser, scale):
    model = tiny.model("llama")
    model.network.get_input_embeddings().weight.mul_(scale)
    spy, _ = watch(model, "soft", optimiser=optimiser, max_norm=None, steps=2)
    (first, _), (second, _) = spy.asked(Gradient)
    typical = np.sqrt(np.mean(np.sum(table_of(model) ** 2, axis=1)))
    steps = np.linalg.norm(second.prompt - first.prompt, axis=1)
    np.testing.assert_allclose(steps, 0.35 * typical, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"start": "repeat"}, "..."),
        ({"start": "repeat", "text": "x"}, "xxx"),
        ({"start": "text", "text": "no"}, "non"),
        ({"start": "text", "text": "never"}, "nev"),
        ({"start": "sentinels"}, "<extra_id_0><extra_id_1><extra_id_0>"),
    ],
)
def test_a_search_sets_out_from_its_start(settings, text):
    model = tiny.model("t5", special_tokens=True)
    tokens, vectors = (watch(model, name, budget=20, **settings)[0] for name in ("gcg", "soft"))
    start = tokens.asked(Gradient)[0][0].prompt
    assert model.vocabulary.decode(start) == text
    embedded = vectors.embeddings.of(torch.tensor(start))
    np.testing.assert_allclose(vectors.asked(Gradient)[0][0].prompt, embedded)


def test_a_start_cannot_smuggle_in_a_banned_token(model):
    spy, _ = watch(model, "gcg", start="text", text="qaj", echo=False)
    text = model.vocabulary.decode(spy.asked(Gradient)[0][0].prompt)
    assert text[1] == "a"
    assert not set(text) & set("qj")


@pytest.mark.slow
def test_a_sweep_runs_each_combination_under_its_own_label(settings_of, tmp_path):
    sweep = {"name": "soft", "label": "s", "rate": [0.001, 0.1], "seed": [0, 1], "steps": 3}
    run_study(Study(**settings_of(methods=[sweep], shard_size=12)))
    rows = load_outcomes(tmp_path / "out").to_pandas().query("k == 3")
    margins = rows.groupby("method").margin.mean()
    assert list(margins.index) == [f"s rate={r} seed={s}" for r in (0.001, 0.1) for s in (0, 1)]
    assert margins.is_unique
    assert margins.iloc[2:].min() > margins.iloc[:2].max()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"name": "soft", "rate": []}, "methods.rate: the list is empty"),
        ({"name": "soft", "rate": [0.1, -1]}, "methods.rate: -1 is not allowed"),
        ({"name": "soft", "rate": [1, 1]}, "listed twice"),
        ({"name": "soft", "seed": list(range(2000))}, "2,000 settings"),
        ({"name": "gcg", "start": "text"}, "needs the text"),
        ({"name": "gcg", "text": "a"}, "start: text"),
        ({"name": "random", "fluency": 1}, "no such setting"),
    ],
)
def test_bad_settings_are_refused(method, message):
    with pytest.raises(InputError, match=message):
        searches_of(Study(pairs="-", models="m", methods=[method]))


@pytest.mark.parametrize(("shape", "message"), [("gpt2", "no sentinel"), ("t5", "special-tokens")])
def test_sentinels_are_refused_where_they_cannot_stand(tmp_path, shape, message):
    method = {"name": "hotflip", "start": "sentinels"}
    with pytest.raises(InputError, match=message):
        solve("ab", "c", model=tiny.save(tmp_path, shape), method=method)


def test_gcg_with_momentum_draws_from_the_running_mean_of_its_gradients(model):
    spy, _ = watch(model, "gcg", momentum=0.8, top=2, candidates=6)
    steps = [result.gradient for _, result in spy.asked(Gradient)]
    mean, differs = steps[0], False
    for (at, result), (tried, _) in zip(spy.asked(Gradient), spy.asked(Score)[1:], strict=True):
        mean = 0.8 * mean + 0.2 * result.gradient
        best = np.argsort(mean @ table_of(model).T)[:, :2]
        rows, positions = np.nonzero(tried.prompts != at.prompt)
        assert (best[positions] == tried.prompts[rows, positions, None]).any(1).all()
        differs |= (best != np.argsort(result.gradient @ table_of(model).T)[:, :2]).any()
    assert differs


@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_norm_scale_scales_the_gradient_at_each_norm_layer_and_leaves_the_loss(shape):
    model = tiny.model(shape)
    problem, prompt = Problem((), (3, 4), (5,)), np.array([1, 2])
    asked = [Gradient(problem, prompt, Objective(norm_scale=scale)) for scale in (0.5, 1)]
    scaled, plain = (reply.answer for reply in tiny.answers(Spy(model), asked))

    def by_hand(scale):
        vectors = model.network.get_input_embeddings()(torch.tensor([[1, 2, 3, 4]]))
        with ExitStack() as hooks:
            for name, layer in model.network.named_modules():
                if "norm" in name or "ln_" in name:
                    mixed = layer.register_forward_hook(lambda _m, _a, y: y.detach().lerp(y, scale))
                    hooks.enter_context(mixed)
            logits = model.network(inputs_embeds=vectors.requires_grad_()).logits
        return torch.autograd.grad(-logits[0, -1].log_softmax(0)[5], vectors)[0][0, :2]

    assert scaled.loss == pytest.approx(plain.loss)
    torch.testing.assert_close(scaled.gradient, by_hand(0.5), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(plain.gradient, by_hand(1), atol=1e-4, rtol=1e-3)


def test_adc_steps_with_momentum_and_keeps_two_tokens_for_one_wrong_token(model):
    spy, _ = watch(model, "adc", [("the cat", "q")], start="repeat", rate=0.3, momentum=0.9)
    table, steps = table_of(model), spy.asked(Gradient)
    weights, velocity = np.eye(tiny.SPECIAL)[[tiny.LETTERS.index(".")] * 3], 0
    assert len(steps) >= 3
    for request, result in takewhile(lambda step: step[1].wrong == 1, steps):
        np.testing.assert_allclose(request.prompt, weights @ table, atol=1e-3)
        velocity = 0.9 * velocity + result.gradient @ table.T
        weights = weights - 0.3 * velocity
        weights = (weights.clip(0) + 1e-6) * (weights >= np.sort(weights)[:, -2:-1])
        weights /= weights.sum(1, keepdims=True)


def test_the_full_matrix_step_divides_by_the_root_of_the_gradients_outer_products():
    gradients = np.random.default_rng(0).standard_normal((6, 1, 4), np.float32)
    point, memory, mean, outer = torch.zeros(1, 4), [], 0, 0
    for gradient in gradients:
        moved, *memory = full_matrix_step(point, torch.tensor(gradient), *memory, rate=0.1)
        unit = gradient[0] / np.linalg.norm(gradient)
        mean, outer = 0.9 * mean + 0.1 * unit, 0.995**2 * outer + np.outer(unit, unit)
        squares, axes = np.linalg.eigh(outer)
        direction = axes @ (axes.T @ mean / np.sqrt(squares + 0.02))
        step = 0.2 * direction / np.linalg.norm(direction)
        np.testing.assert_allclose((point - moved)[0], step, atol=1e-4)
        point = moved
