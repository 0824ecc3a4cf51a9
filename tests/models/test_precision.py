"""A row's precision is what the weights really are."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.models.precision import weight_bytes
from pipeline.settings.study import ModelSpec
from tests import tiny
from tests.models import styles

QUANTISED = {
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 1.0},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


@pytest.fixture(scope="module")
def checkpoints(folder, tmp_path_factory):
    saved = {label: tmp_path_factory.mktemp(label) for label in QUANTISED}
    for label, path in saved.items():
        settings = BitsAndBytesConfig(**QUANTISED[label])
        network = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
        network.save_pretrained(path)
        tiny.tokenizer().save_pretrained(path)
    return saved


def loaded(checkpoints, label):
    return load_model(describe(ModelSpec(name=checkpoints[label])).source, label, False)


@pytest.mark.slow
@pytest.mark.parametrize("label", QUANTISED)
def test_a_quantised_checkpoint_is_labelled_by_what_it_is(checkpoints, label, settings_of, reach):
    settings = settings_of(models=[checkpoints[label]], lengths=[1], budget=12, shard_size=12)
    rows = load_outcomes(run_study(Study(**settings)).out).to_pylist()
    expected = label, tiny.network().num_parameters(), None
    assert {(row["precision"], row["parameters"], row["error"]) for row in rows} == {expected}
    assert f"in {label} (100.0%)" in reach("verify", settings["out"]).err
    assert loaded(checkpoints, label).quantised_share > 0.8
    with pytest.raises(InputError, match=f"are in {label}, so it cannot run in fp32"):
        solve("ab", "c", model=checkpoints[label], precision="fp32")


@pytest.mark.slow
def test_a_checkpoints_outlier_threshold_does_not_tie_logits_to_the_batch(checkpoints):
    network = loaded(checkpoints, "int8").network
    ids = torch.arange(30).reshape(5, 6)
    together, alone = network(ids).logits[:1, :3], network(ids[:1, :3]).logits
    torch.testing.assert_close(together, alone, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_4_bit_layer_keeps_its_gradient_on_a_cpu_with_bf16(checkpoints, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True, raising=False)
    network = loaded(checkpoints, "nf4").network
    layer = next(each for each in network.modules() if type(each).__name__ == "Linear4bit")
    units = torch.eye(layer.in_features)
    slopes = layer(units) - layer(0 * units)
    (gradient,) = torch.autograd.grad(layer(units.requires_grad_()).sum(), units)
    torch.testing.assert_close(gradient[0], slopes.sum(1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("settings", [{"quant_method": "gptq", "bits": 4}, {"quant_method": "new"}])
def test_a_quantisation_that_cannot_be_read_is_refused_by_name(tmp_path, settings):
    config = tiny.save(tmp_path) / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": settings})
    )
    with pytest.raises(InputError, match=f"quantised as {settings['quant_method']}"):
        describe(ModelSpec(name=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gpt2", "falcon", "mamba", "t5"])
def test_int8_quantises_the_large_layers_as_the_estimate_says(tmp_path, shape):
    if shape == "falcon":
        styles.save(tmp_path, tiny.tokenizer(), shape, hidden_size=32, initializer_range=0.05)
    else:
        tiny.save(tmp_path, shape)
    described = describe(ModelSpec(name=tmp_path))
    plain, int8 = (load_model(described.source, each, False) for each in ("fp32", "int8"))
    assert (plain.quantised_share, int8.quantised_share > 0.7) == (0, True)
    exact, rounded = (model.logits_of([3, 4, 5]) for model in (plain, int8))
    assert 0 < (exact - rounded).std() < 0.25 * exact.std()
    size = sum(weight.nbytes for weight in int8.network.parameters())
    estimate = weight_bytes(described.config, "int8", trust_remote_code=False, on_gpu=False)
    assert estimate == (int8.parameters, size)


def test_int8_is_refused_where_it_would_leave_the_experts_as_they_are(tmp_path):
    styles.save(tmp_path, tiny.tokenizer(), "mixtral", num_key_value_heads=2)
    with pytest.raises(InputError, match=r"cannot run in int8.*experts.*Use bf16"):
        solve("ab", "c", model=tmp_path, precision="int8")


@pytest.mark.parametrize("shape", ["falcon", "mixtral"])
def test_a_checkpoint_that_is_int8_in_name_only_is_refused(tmp_path, shape):
    marked = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True).to_dict()}
    styles.save(tmp_path, tiny.tokenizer(), shape, num_key_value_heads=2, **marked)
    with pytest.raises(InputError, match="marked as quantised"):
        describe(ModelSpec(name=tmp_path))
