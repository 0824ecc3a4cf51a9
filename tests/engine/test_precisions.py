import numpy as np
import pytest

from pipeline.config import ModelSpec
from pipeline.engine.forward import choose_forward
from pipeline.engine.packed import PackedForward
from pipeline.engine.requests import Score
from pipeline.engine.scorer import Scorer
from pipeline.models.loading import load_model
from pipeline.models.source import describe
from pipeline.records import Problem
from pipeline.verify import replay
from tests import tiny

TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.6, "int8": 0.6}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("shape", ["gpt2", "gpt_neox", "llama"])
def test_the_engine_agrees_with_the_verifier_at_every_precision(tmp_path, shape, precision, on_gpu):
    source = describe(ModelSpec(name=tiny.save(tmp_path, shape))).source
    model = load_model(source, precision, on_gpu)
    assert model.device.type == ("cuda" if on_gpu else "cpu")
    assert model.parameters == tiny.network(shape).num_parameters()
    assert any("8bit" in type(m).__name__ for m in model.network.modules()) == (precision == "int8")
    assert isinstance(choose_forward(model), PackedForward)

    problem = Problem((), (3, 4, 5), (6, 7))
    prompts = np.random.default_rng(0).integers(tiny.SPECIAL, size=(8, 3))
    (reply,) = Scorer(model).score([Score(problem, prompts)])
    margins = [replay(model, problem, prompt).margin for prompt in prompts]
    np.testing.assert_allclose(reply.answer.margin, margins, atol=TOLERANCES[precision])

    for method in ("auto", "soft"):
        rows = tiny.search(model, [("ab", target) for target in "cdefgh"], method, budget=150)
        assert not any(row.error for row in rows)
        assert any(row.reached and row.prompt_length for row in rows)
