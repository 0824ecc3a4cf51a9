"""The host never waits for all of a GPU's queued work while it answers batched requests."""

import numpy as np
import pytest

from pipeline.core.records import Pair
from pipeline.engine.requests import Compute, Gradient, Score
from pipeline.goals.registry import goal_in
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.runtime.runtime import Runtime
from pipeline.search.posing import completed
from pipeline.settings.study import ModelSpec
from pipeline.verifier.verdict import Replay
from tests import tiny
from tests.gpu.devices import stalls

pytestmark = pytest.mark.cuda
PROMPTS = np.random.default_rng(0).integers(tiny.SPECIAL, size=(4, 3))
VOWEL = "tests.goals.own_goals:Letter"


@pytest.fixture(scope="module", params=["gpt2 fp16", "gpt_neox int8", "llama bf16", "t5 bf16"])
def runtime(request, tmp_path_factory):
    shape, precision = request.param.split()
    source = describe(ModelSpec(name=tiny.save(tmp_path_factory.mktemp(shape), shape))).source
    return Runtime(load_model(source, precision, True))


def stalls_of(runtime, kind, prompts):
    """In a second round, since the first may fill caches. The rows are of two lengths."""
    problems = [runtime.model.layout.frame(state, [6, 7]) for state in ([3, 4, 5], [8])]
    for _ in range(2):
        requests = [kind(problem, prompt) for problem in problems for prompt in prompts]
        with stalls() as places:
            tiny.answers(runtime, requests)
    return places


@pytest.mark.parametrize("goal", [{"min_probability": 0.5, "any_of": "x"}, {"own_goal": VOWEL}])
def test_no_goal_stalls(runtime, goal):
    pair = Pair("0", "so", "ca", answers=("c", "do") * ("any_of" in goal))
    problem = runtime.model.layout.pose(pair, goal_in(goal).loaded(VOWEL))
    asked = [Score(problem, PROMPTS), Gradient(problem, PROMPTS[0]), Replay(problem, PROMPTS[0])]
    tiny.answers(runtime, asked)
    with stalls() as places:
        tiny.answers(runtime, asked)
    assert places == []


@pytest.mark.parametrize(
    "goal",
    [
        {"horizon": "1-2", "max_perplexity": 50},
        {"horizon": "1-2", "avoid": True},
        {"like": "passage", "max_divergence": 1},
    ],
)
def test_no_goal_that_reads_the_logits_stalls_the_engine(runtime, goal):
    pair = Pair("0", "so", "ca", cells=(("passage", "we"),))
    problem = runtime.run(completed(runtime.model, runtime.model.layout.pose(pair, goal_in(goal))))
    held = problem.holding((3, 2, 0)) if "horizon" in goal else problem
    asked = [Score(held, PROMPTS), Gradient(held, PROMPTS[0])]
    tiny.answers(runtime, asked)
    with stalls() as places:
        tiny.answers(runtime, asked)
    assert places == []
    rows = tiny.search(runtime.model, [pair], runtime=runtime, budget=200, **goal)
    assert not any(row.error for row in rows)


def test_scoring_never_stalls(runtime):
    assert stalls_of(runtime, Score, [PROMPTS]) == []


def test_gradients_never_stall(runtime):
    assert stalls_of(runtime, Gradient, PROMPTS) == []


def test_a_batched_replay_never_stalls(runtime):
    assert stalls_of(runtime, Replay, PROMPTS) == []


@pytest.mark.parametrize("ranking", ["attention", "embeddings"])
def test_a_step_of_auto_never_stalls(runtime, ranking):
    table = runtime.table if ranking == "attention" else None
    ranker, problem = table or runtime.embeddings, runtime.model.layout.frame([3, 4], [6])
    for _ in range(2):
        with stalls() as places:
            (reply,) = tiny.answers(runtime, [Gradient(problem, PROMPTS[0], table=table)])
            rows = PROMPTS[0], reply.answer.gradient, reply.answer.gradient
            (lists,) = tiny.answers(runtime, [Compute(ranker.shortlists, rows, {"top": 4}, True)])
    assert (places, lists.answer.shape) == ([], (3, 3, 4))
