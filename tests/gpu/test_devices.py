"""Each precision on a CPU and on a GPU. This file must import neither Ray nor DuckDB."""

import socket

import numpy as np
import pytest
import torch

from pipeline.core.settings import validated
from pipeline.engine.packed import PackedForward
from pipeline.engine.requests import Score
from pipeline.goals.problem import Problem
from pipeline.methods.registry import METHODS
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.models.model import Model
from pipeline.runtime.runtime import Runtime
from pipeline.runtime.self_check import SelfCheck
from pipeline.settings.study import ModelSpec
from pipeline.verifier.verdict import Replay
from pipeline.workflows.probes.registry import PROBES
from pipeline.workflows.probes.work import probe_shard
from tests import tiny
from tests.tiny import replay

TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.6, "int8": 0.6}
PAIRS = [("ab", target) for target in "cdefgh"]
SHAPES = ["gpt2", "gpt_neox", "llama"]
ON_A_GPU = [("gpt2", "fp32"), ("gpt2", "int8"), ("gpt_neox", "fp16"), ("llama", "bf16")]


def load(folder, precision, on_gpu=True):
    return load_model(describe(ModelSpec(name=folder)).source, precision, on_gpu)


@pytest.fixture(scope="module")
def in_int8(folder):
    """Its other layers are in fp16. The benchmark's test runs each method in each float type."""
    return Runtime(load(folder, "int8"))


def assert_successes_hold(model, rows):
    assert not any(row.error for row in rows)
    firsts = {row.pair_id: row for row in reversed(rows) if row.reached}
    assert any(row.prompt_length for row in firsts.values())
    for row in firsts.values():
        assert tiny.written_after(model, row) == row.target_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "precision", "on_gpu"),
    [(shape, precision, False) for shape in SHAPES for precision in TOLERANCES]
    + [pytest.param(*each, True, marks=pytest.mark.cuda) for each in ON_A_GPU],
)
def test_the_engine_agrees_with_the_verifier_at_every_precision(tmp_path, shape, precision, on_gpu):
    model = load(tiny.save(tmp_path, shape), precision, on_gpu)
    assert model.device.type == ("cuda" if on_gpu else "cpu")
    assert model.parameters == tiny.network(shape).num_parameters()
    assert any("8bit" in type(m).__name__ for m in model.network.modules()) == (precision == "int8")
    assert isinstance(SelfCheck(model).forward, PackedForward)

    runtime, problem = Runtime(model), Problem((), (3, 4, 5), (6, 7))
    prompts = np.random.default_rng(0).integers(tiny.SPECIAL, size=(8, 3))
    asked = [Score(problem, prompts), *(Replay(problem, prompt) for prompt in prompts)]
    scored, *batched = tiny.answers(runtime, asked)
    margins = [replay(model, problem, prompt).margin for prompt in prompts]
    np.testing.assert_allclose(scored.answer.margin, margins, atol=TOLERANCES[precision])
    assert runtime.checked.batches
    np.testing.assert_allclose(
        [r.answer.margin for r in batched], margins, atol=runtime.checked.rounding
    )

    for method in ("auto", "soft"):
        assert_successes_hold(
            model, tiny.search(model, PAIRS, method, runtime, lengths=[4], budget=40)
        )


@pytest.mark.cuda
@pytest.mark.parametrize("name", METHODS)
def test_every_method_runs_on_a_gpu(in_int8, name):
    pairs = [("ab", letter) for letter in tiny.LETTERS]
    rows = tiny.search(in_int8.model, pairs, name, in_int8, lengths=[2], budget=40)
    assert_successes_hold(in_int8.model, rows)


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", PROBES)
def test_every_probe_runs_in_half_precision(folder, name, on_gpu):
    runtime = Runtime(load(folder, "fp16", on_gpu))
    quick = {"steps": 2, "budget": 40}
    probe = validated(PROBES[name], {k: quick[k] for k in quick if k in PROBES[name].model_fields})
    table = runtime.run(probe_shard(probe, "-", 0, runtime, [("0", "abc")]))[name]
    assert table["error"].null_count == len(table) > 0


def code_of(network):
    """What each layer runs. A kernel from the hub is put on the layer itself, not on its class."""
    return [(name, type(each), vars(each).get("forward")) for name, each in network.named_modules()]


@pytest.mark.cuda
@pytest.mark.parametrize("shape", SHAPES)
def test_a_folder_loads_on_a_gpu_with_no_network_and_its_own_layers(tmp_path, monkeypatch, shape):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("There is no network.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    network = load(tiny.save(tmp_path, shape), "fp16").network
    assert network.device.type == "cuda"
    assert code_of(network) == code_of(tiny.network(shape))
    assert not attempts


@pytest.mark.cuda
def test_int8_layers_take_a_transposed_input(tmp_path):
    """Mamba gives them one in a batch of one, which is how the verifier runs it."""
    network = load(tiny.save(tmp_path, "mamba"), "int8").network
    ids = torch.arange(6, device="cuda").repeat(2, 1)
    alone, batched = (network(rows).logits[0] for rows in (ids[:1], ids))
    torch.testing.assert_close(alone, batched, atol=TOLERANCES["fp16"], rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["auto", "soft"])
def test_a_model_may_be_on_another_gpu_than_the_current_one(method):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    network = tiny.network().to("cuda:1")
    model = Model("gpt2", "fp32", network, tiny.layout(tiny.tokenizer()))
    assert_successes_hold(model, tiny.search(model, PAIRS, method, lengths=[4], budget=40))
