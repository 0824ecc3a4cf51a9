import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline import Study, run_study, solve
from pipeline.core.errors import InputError, LoadError
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.models.precision import weight_bytes
from pipeline.settings.study import Job, ModelSpec
from tests import tiny


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("removed", "cause"),
    [
        ("config.json", "no config.json"),
        ("*.safetensors", "no weights"),
        ("tokenizer*", "tokenizer"),
    ],
)
def test_a_folder_that_lacks_a_part_is_refused_before_loading(copy, removed, cause):
    for path in copy.glob(removed):
        path.unlink()
    with pytest.raises(InputError, match=cause):
        describe(ModelSpec(name=copy))


def test_a_model_that_is_not_causal_is_refused(copy):
    (copy / "config.json").write_text(
        '{"model_type": "bert", "architectures": ["BertForMaskedLM"]}'
    )
    with pytest.raises(InputError, match="not a causal language model"):
        describe(ModelSpec(name=copy))


def test_remote_code_runs_only_when_asked(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    mark = tmp_path / "ran"
    (copy / "custom.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Config(GPT2Config):\n    model_type = 'custom'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(copy, model_type="custom", auto_map=classes)
    spec = ModelSpec(name=copy)
    with pytest.raises(InputError, match="--trust-remote-code"):
        describe(spec)
    assert not mark.exists()
    source = describe(spec, Job(models=[spec], trust_remote_code=True)).source
    assert tiny.search(load_model(source, "fp32", False), [("ab", "c")], budget=20)[0].error is None
    assert mark.exists()


def test_missing_weights_are_not_replaced_by_random_ones(copy):
    weights = load_file(copy / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(LoadError, match="lacks 1 of its weights"):
        load_model(describe(ModelSpec(name=copy)).source, "fp32", False)


def test_a_folders_revision_follows_its_contents_and_not_its_place(folder, copy):
    assert describe(ModelSpec(name=copy)).revision == describe(ModelSpec(name=folder)).revision
    tiny.save(copy, seed=1)
    assert describe(ModelSpec(name=copy)).revision != describe(ModelSpec(name=folder)).revision


def test_int8_logits_depend_on_neither_the_batch_nor_later_tokens(tmp_path):
    network = tiny.network()
    network.transformer.h[0].ln_1.weight.mul_(3)  # makes outliers, as large models have
    network.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    loaded = load_model(describe(ModelSpec(name=tmp_path)).source, "int8", False).network
    ids = torch.arange(30).reshape(5, 6)
    torch.testing.assert_close(
        loaded(ids).logits[:1, :3], loaded(ids[:1, :3]).logits, atol=1e-3, rtol=0
    )


def test_the_estimate_of_memory_equals_the_loaded_weights(folder):
    described = describe(ModelSpec(name=folder))
    loaded = load_model(described.source, "fp16", False).network
    size = sum(parameter.nbytes for parameter in loaded.parameters())
    assert weight_bytes(described.config, "fp16", trust_remote_code=False) == (size // 2, size)
    assert (
        size / 2 < weight_bytes(described.config, "int8", trust_remote_code=False)[1] < size * 0.6
    )


def test_a_plain_folders_revision_is_the_one_that_stored_studies_hold():
    fixture = Path(__file__).parents[1] / "fixtures" / "version_1"
    stored = json.loads((fixture / "results" / "study.json").read_text())["arms"][0]
    assert describe(ModelSpec(name=fixture / "model")).revision == stored["revision"]


def test_a_folder_that_is_written_again_is_loaded_again(copy, monkeypatch):
    def loss():
        return solve("ab", "c", model=copy, lengths=[0]).base_loss

    # As when the change falls between the samples that are taken of a large file.
    monkeypatch.setattr("pipeline.models.checkpoint._fingerprint", lambda folder: "the same")
    before, source = loss(), describe(ModelSpec(name=copy)).source
    assert pickle.loads(pickle.dumps(source)) in {describe(ModelSpec(name=copy)).source}
    tiny.save(copy, seed=1)
    assert loss() != before


def test_weights_that_change_during_a_run_are_not_loaded_under_the_old_revision(copy):
    source = describe(ModelSpec(name=copy)).source
    (copy / "model.safetensors").touch()
    load_model(source, "fp32", False)
    tiny.save(copy, seed=1)
    with pytest.raises(LoadError, match="not those that the run began with"):
        load_model(source, "fp32", False)


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("generation_config.json", {"eos_token_id": [2, 7]}, r"eos_token_id of .* was \[\]"),
        ("added_tokens.json", {"<new>": tiny.SPECIAL + 1}, "added_tokens.json of"),
    ],
)
def test_a_change_outside_a_folders_revision_is_refused_too(
    tmp_path, settings_of, file, settings, cause
):
    folder = tiny.save(tmp_path / "model")
    first = settings_of(models=[folder], lengths=[1], budget=12, shard_size=12)
    run_study(Study(**first))
    (folder / "generation_config.json").write_text('{"do_sample": true}')  # which we override
    run_study(Study(**first))
    (folder / file).write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        run_study(Study(**first | {"budget": 20}))
