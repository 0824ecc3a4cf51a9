"""Each precision on a CPU and on a GPU. This file must import neither Ray nor DuckDB."""

import numpy as np
import pytest

from pipeline.core.records import Problem
from pipeline.core.settings import validated
from pipeline.engine.forward import choose_forward
from pipeline.engine.packed import PackedForward
from pipeline.engine.requests import Score
from pipeline.methods.registry import METHODS
from pipeline.models.loading import load_model
from pipeline.models.source import describe
from pipeline.runtime.runtime import Runtime
from pipeline.settings.study import ModelSpec
from pipeline.verifier.replay import Replay, replay
from pipeline.workflows.probes.registry import PROBES
from pipeline.workflows.probes.work import probe_shard
from tests import tiny

TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.6, "int8": 0.6}
PAIRS = [("ab", target) for target in "cdefgh"]


def assert_successes_hold(model, rows):
    assert not any(row.error for row in rows)
    firsts = {row.pair_id: row for row in reversed(rows) if row.reached}
    assert any(row.prompt_length for row in firsts.values())
    for row in firsts.values():
        assert tiny.written_after(model, row) == row.target_ids


@pytest.mark.slow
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

    runtime, problem = Runtime(model), Problem((), (3, 4, 5), (6, 7))
    prompts = np.random.default_rng(0).integers(tiny.SPECIAL, size=(8, 3))
    asked = [Score(problem, prompts), *(Replay(problem, prompt) for prompt in prompts)]
    scored, *batched = tiny.answers(runtime, asked)
    margins = [replay(model, problem, prompt).margin for prompt in prompts]
    np.testing.assert_allclose(scored.answer.margin, margins, atol=TOLERANCES[precision])
    assert runtime.traits.batches
    np.testing.assert_allclose(
        [r.answer.margin for r in batched], margins, atol=runtime.traits.band
    )

    for method in ("auto", "soft"):
        assert_successes_hold(
            model, tiny.search(model, PAIRS, method, runtime, lengths=[4], budget=40)
        )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", METHODS)
def test_every_method_runs_on_a_gpu(folder, name, precision):
    model = load_model(describe(ModelSpec(name=folder)).source, precision, True)
    pairs = [(state, letter) for state in ("ab", "the cat") for letter in tiny.LETTERS]
    assert_successes_hold(model, tiny.search(model, pairs, name, lengths=[1, 2], budget=150))


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", PROBES)
def test_every_probe_runs_in_half_precision(folder, name, on_gpu):
    runtime = Runtime(load_model(describe(ModelSpec(name=folder)).source, "fp16", on_gpu))
    quick = {"steps": 2, "budget": 40}
    probe = validated(PROBES[name], {k: quick[k] for k in quick if k in PROBES[name].model_fields})
    table = runtime.run(probe_shard(probe, "-", 0, runtime, [("0", "abc")]))[name]
    assert table["error"].null_count == len(table) > 0
