"""A LoRA adapter as a model, as docs/models.md shows it."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from pipeline import InputError, RunError, Study, load_outcomes, run_study, solve
from pipeline.models.describe import describe
from pipeline.models.loading import load_model
from pipeline.settings.study import ModelSpec
from tests import tiny

IDS = [3, 4, 5, 6]


@pytest.fixture
def base(tmp_path):
    return tiny.save(tmp_path / "base", "llama")


def adapt(base, folder, seed=0, **settings):
    torch.manual_seed(seed)
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned.eval()


def loaded(name, precision="fp32"):
    return load_model(describe(ModelSpec(name=name)).source, precision, False)


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_study_of_an_adapter_holds_under_peft(base, tmp_path, settings_of, reach, precision):
    tuned = adapt(base, tmp_path / "lora")
    settings = settings_of(
        models=[tmp_path / "lora"], precision=precision, shard_size=12, lengths=[2], budget=25
    )
    summary = run_study(Study(**settings))
    reached = [row for row in load_outcomes(summary.out).to_pylist() if row["reached"]]
    assert summary.complete and any(row["prompt_ids"] for row in reached)
    for row in reached if precision == "fp32" else ():
        assert tiny.generated(tuned, row["prompt_ids"] + row["state_ids"], 1) == row["target_ids"]
    assert f"in {precision} (100.0%)" in reach("verify", summary.out).err
    assert "(100.0%)" not in reach("verify", summary.out, "--model", base).err


@pytest.mark.parametrize(
    ("beside_the_weights", "dtype", "settings"),
    [
        (False, torch.float32, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (False, torch.float32, {"target_modules": ["embed_tokens", "q_proj"]}),
        (True, torch.bfloat16, {}),
    ],
)
@pytest.mark.slow
def test_the_logits_are_those_of_peft(base, tmp_path, beside_the_weights, dtype, settings):
    folder = tmp_path / "lora"
    adapt(base, folder, **settings)
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    expected = PeftModel.from_pretrained(plain, folder)(torch.tensor([IDS])).logits[0]
    if beside_the_weights:
        shutil.copytree(base, folder, dirs_exist_ok=True)
        shutil.rmtree(base)
    model = loaded(folder, "bf16" if dtype == torch.bfloat16 else "fp32")
    assert isinstance(model.network, PreTrainedModel)
    assert torch.equal(model.logits_of(IDS), expected)
    assert not any(row.error for row in tiny.search(model, [("ab", "c")], "soft", budget=30))


def test_an_adapter_by_its_name_on_the_hub(base, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "hub" / "models--someone--lora"
    tuned = adapt(base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    revision = describe(ModelSpec(name="someone/lora")).revision
    assert revision == f"{commit}+{describe(ModelSpec(name=base)).revision}"
    assert describe(ModelSpec(name="someone/lora", revision=revision)).revision == revision
    assert torch.equal(loaded("someone/lora").logits_of(IDS), tuned(torch.tensor([IDS])).logits[0])


def test_the_revision_follows_the_adapter_its_settings_and_its_base(base, tmp_path):
    folder, revisions = tmp_path / "lora", set()
    for change in (
        lambda: adapt(base, folder),
        lambda: adapt(base, folder, seed=1),
        lambda: edit_adapter(folder, lora_alpha=99),
        lambda: tiny.save(base, "llama", seed=1),
    ):
        change()
        revisions.add(describe(ModelSpec(name=folder)).revision)
    assert len(revisions) == 4


def test_without_peft_an_adapter_is_refused_and_never_ignored(base, monkeypatch):
    adapt(base, base)
    monkeypatch.setattr("pipeline.models.adapters.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install peft"):
        solve("ab", "c", model=base)


def test_an_adapter_that_cannot_be_applied_is_refused(base, tmp_path):
    folder = tmp_path / "lora"
    adapt(base, folder)
    weights = load_file(folder / "adapter_model.safetensors")
    weights.popitem()
    save_file(weights, folder / "adapter_model.safetensors")
    with pytest.raises(RunError, match="do not match its base model's"):
        solve("ab", "c", model=folder)
    edit_adapter(folder, base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(InputError, match="moved, which is not found"):
        solve("ab", "c", model=folder)

    virtual = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = get_peft_model(tiny.network("llama"), virtual)
    tuned.save_pretrained(folder)
    for given in ({"model": folder}, {"model": tuned, "tokenizer": tiny.tokenizer()}):
        with pytest.raises(InputError, match="ordinary LoRA adapter"):
            solve("ab", "c", **given)


@pytest.mark.parametrize(
    ("spare", "settings", "whole"),
    [
        (0, {"modules_to_save": ["embed_tokens", "lm_head"]}, "auto"),
        (0, {"target_modules": ["embed_tokens", "v_proj"]}, True),
        (0, {"trainable_token_indices": [tiny.ROWS]}, False),
        (5, {}, True),  # peft's own loader fails on such padding.
    ],
)
def test_an_adapter_with_added_tokens_has_their_embeddings(base, tmp_path, spare, settings, whole):
    folder, words = tmp_path / "lora", tiny.tokenizer()
    words.add_tokens([f"<{n}>" for n in range(6)], special_tokens=True)
    words.chat_template = "<5>{{ messages[0].content }}<4>"
    network = AutoModelForCausalLM.from_pretrained(base)
    network.resize_token_embeddings(len(words) + spare, mean_resizing=False)
    settings = {"target_modules": ["v_proj"], "init_lora_weights": False} | settings
    tuned = get_peft_model(network, LoraConfig(task_type="CAUSAL_LM", **settings))
    tuned.save_pretrained(folder, save_embedding_layers=whole)
    words.save_pretrained(folder)
    stock = tuned if spare else AutoPeftModelForCausalLM.from_pretrained(folder)
    logits = stock.eval()(torch.tensor([words.encode("<5>ab<4>")])).logits[0, -1]
    row = solve("ab", "c", model=folder, chat=True, lengths=[0])
    assert row.base_loss == pytest.approx(-logits.log_softmax(0)[2].item(), abs=1e-3)
