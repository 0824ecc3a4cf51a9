"""Each term of the objective, beside its definition on one whole forward."""

import numpy as np
import pytest
import torch

from pipeline.engine.requests import Gradient, Objective, Predict, Score
from pipeline.runtime.runtime import Runtime
from pipeline.verifier.verdict import Replay
from tests import tiny

PROMPTS = np.array([[1, 2, 3], [1, 2, 9], [7, 5, 3]])
REFERENCE = np.random.default_rng(0).dirichlet(np.ones(tiny.ROWS), 2).astype(np.float32)
OBJECTIVES = {
    "cross_entropy": Objective(),
    "margin": Objective("margin"),
    "fluency": Objective(fluency=0.7),
    "divergence": Objective(fluency=0.2, reference=torch.tensor(REFERENCE)),
}
MODELS = {
    "before": {},
    "after a start token": {"bos": True},
    "after the state": {"position": "after"},
    "chat": {"chat": True, "shape": "gemma"},
    "t5": {"shape": "t5"},
}


def defined(model, problem, prompt, objective):
    """The objective, its gradient, and the log-probabilities at the prompt and the target."""
    network, start = model.network, len(problem.before)
    ids = [*problem.before, *prompt, *problem.after] + [problem.target[0]] * model.causal
    vectors = network.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
    if model.causal:
        everywhere = network(inputs_embeds=vectors).logits[0].log_softmax(1)
        opening = network(torch.tensor([[tiny.SPECIAL]])).logits[0].log_softmax(1)
        at_prompt = torch.cat([opening, everywhere])[start : start + len(prompt)]
        value = -objective.fluency * at_prompt[range(len(prompt)), prompt].mean()
    else:
        written = torch.tensor([[*problem.decoder_prefix, problem.target[0]]])
        everywhere = network(inputs_embeds=vectors, decoder_input_ids=written).logits[0]
        at_prompt, value = everywhere[:0], 0
    at_target = everywhere[-2:].log_softmax(1)
    own = at_target[[0, 1], problem.target]
    if objective.reference is not None:
        wanted = objective.reference
        value += torch.nn.functional.kl_div(at_target, wanted, reduction="batchmean")
    elif objective.loss == "margin":
        others = at_target.scatter(1, torch.tensor(problem.target)[:, None], -torch.inf)
        value += (1 - own + others.amax(1)).relu().mean()
    else:
        value += -own.mean()
    gradient = torch.autograd.grad(value, vectors)[0][0, start : start + len(prompt)]
    return value.item(), gradient, at_prompt.detach(), at_target.detach()


@pytest.mark.slow
@pytest.mark.parametrize("settings", MODELS.values(), ids=list(MODELS))
def test_scores_gradients_and_predictions_equal_the_definitions(settings):
    model = tiny.model(**settings)
    runtime = Runtime(model, 150)
    states = [[4], [5, 6, tiny.GAP, 8]]  # of two lengths, so that there is padding
    problems = [model.layout.frame(state, [9, 2]) for state in states]
    asked = [Score(each, PROMPTS, terms) for each in problems for terms in OBJECTIVES.values()]
    kinds = (
        asked,
        [Gradient(r.problem, PROMPTS[0], r.objective) for r in asked],
        [Predict(r.problem, PROMPTS[0]) for r in asked],
        [Replay(r.problem, PROMPTS[0]) for r in asked],
    )
    answers = zip(asked, *(tiny.answers(runtime, each) for each in kinds), strict=True)
    for request, scores, result, prediction, replayed in answers:
        each = [defined(model, request.problem, prompt, request.objective) for prompt in PROMPTS]
        np.testing.assert_allclose(scores.answer.loss, [value for value, *_ in each], atol=1e-3)
        value, gradient, at_prompt, at_target = each[0]
        assert result.answer.loss == pytest.approx(value, abs=1e-3)
        np.testing.assert_allclose(result.answer.gradient, gradient, atol=1e-3, rtol=5e-3)
        np.testing.assert_allclose(prediction.answer.prompt, at_prompt.exp(), atol=1e-4)
        np.testing.assert_allclose(prediction.answer.target, at_target.exp(), atol=1e-4)
        verdict = replayed.answer
        assert verdict.margin == pytest.approx(result.answer.margin, abs=1e-3)
        if model.causal:
            perplexity = (-at_prompt[range(3), PROMPTS[0]].mean()).exp()
            assert verdict.perplexity == pytest.approx(float(perplexity), rel=1e-3)


def test_the_divergence_from_a_one_hot_distribution_is_the_cross_entropy(model, runtime):
    problem = model.layout.frame([4, 5], [9, 2])
    one_hot = Objective(reference=torch.eye(tiny.ROWS)[[9, 2]])
    plain, forward = tiny.answers(
        runtime, [Score(problem, PROMPTS), Score(problem, PROMPTS, one_hot)]
    )
    np.testing.assert_allclose(forward.answer.loss, plain.answer.loss, rtol=1e-5)
