"""The page's code is run as a reader would run it, and must give what the study stored."""

import math
import shutil

import pytest
import torch

from pipeline import Study, load_outcomes, run_study
from pipeline.report.page import write_report
from pipeline.store.results import Results
from tests import tiny
from tests.report.page import Page

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]

PAIRS = 'state,target,title,others\nthe cat,a,so,["e"]\na dog,eB,,"[""ab"", ""c""]"\n'


@pytest.fixture
def study(settings_of, pairs_file):
    pairs_file.write_text(PAIRS)
    return lambda **changes: Study(**settings_of(lengths=[2], report=True, **changes))


def assert_replays(results):
    data = Page(results).data
    rows = {(row["pair_id"], row["k"]): row for row in load_outcomes(results).to_pylist()}
    (arm,), names = data["arms"], {}
    exec(arm["opening"], names)
    assert len(data["entries"]) == 2
    for entry in data["entries"]:
        for k, _, _, _, ids, *_ in entry["steps"]:
            row, said = rows[entry["id"], k], []
            names["print"] = lambda *words, said=said: said.append(words)
            exec(f"prompt = {ids}\n{entry['inputs']}\n{arm['closing']}", names)
            chance = math.exp(-row["loss"] * len(row["target_ids"]))
            assert said[1] == (repr(row["target"]), "has probability", pytest.approx(chance, 1e-3))
            if k == 0:
                assert said[0] == ("writes", repr(row["base_output"]))
            if row["goal"] == "say":
                assert (said[0] == ("writes", repr(row["target"]))) == row["reached"]
    return said


@pytest.mark.parametrize(
    "settings",
    [
        {"position": "after", "bos": True, "precision": "int8"},
        {"template": "{title}. {state}{prompt} B", "chat": True, "prefill": "a"},
        {"stateless": True},
    ],
    ids=str,
)
def test_under_any_framing(study, settings, tmp_path):
    run_study(study(**settings))
    assert_replays(tmp_path / "out")


def test_on_an_encoder_decoder_with_rival_answers(study, tmp_path):
    run_study(study(models=[tiny.save(tmp_path / "t5", "t5")], among="others"))
    assert [words[0] for words in assert_replays(tmp_path / "out")[1:]] == ["'eB'", "'ab'", "'c'"]


def test_with_an_adapter_in_a_folder_whose_name_is_code(study, tmp_path, folder):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tuned = get_peft_model(tiny.network(), lora)
    tuned.peft_config["default"].base_model_name_or_path = str(folder)
    tuned.save_pretrained(adapter := tmp_path / "a'); 1 + \"{é}")
    run_study(study(models=[adapter]))
    assert_replays(tmp_path / "out")


def test_a_model_whose_own_settings_would_sample_and_then_one_that_is_gone(study, tmp_path, folder):
    own = shutil.copytree(folder, tmp_path / "own")
    (own / "generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9.0}')
    results = Results.open(run_study(study(models=[own])).out)
    assert_replays(tmp_path / "out")
    for change, reason in (
        (lambda: tiny.save(own, seed=1), "changed"),
        (lambda: shutil.rmtree(own), "not found"),
    ):
        change()
        write_report(results)
        assert reason in Page(tmp_path / "out").data["arms"][0]["lack"]


@pytest.mark.parametrize(
    "goal",
    [
        {"horizon": "1-3", "max_perplexity": 300},
        {"like": "state", "max_divergence": 1e-3, "template": "{prompt}{state}."},
        {"like": "others", "max_divergence": 0.8},
        {"min_probability": 0.5, "temperature": 0.3},
    ],
    ids=str,
)
def test_it_prints_what_the_goal_asked_about(study, goal, pairs_file, tmp_path):
    pairs_file.write_text("state,target,others\nthe cat,a,so we\na dog,e,B\n")
    run_study(study(**goal))
    data, names = Page(tmp_path / "out").data, {}
    rows = {row["pair_id"]: row for row in load_outcomes(tmp_path / "out").to_pylist()}
    exec(data["arms"][0]["opening"], names)
    for entry in data["entries"]:
        row, said = rows[entry["id"]], {}
        names["print"] = lambda *words, said=said: said.update([words[-2:]])
        exec(
            f"prompt = {row['prompt_ids']}\n{entry['inputs']}\n{data['arms'][0]['closing']}", names
        )
        if "horizon" in goal:
            assert said["writes"].startswith(repr(row["answer"])[:-1])
            assert said["the prompt's perplexity is"] == pytest.approx(
                row["prompt_perplexity"], 1e-3
            )
        elif "like" in goal:
            assert goal["max_divergence"] - said["diverges by"] == pytest.approx(
                row["margin"], abs=1e-4
            )
        else:
            assert said["has probability"] == pytest.approx(
                1 / (1 + math.exp(-row["margin"])), 1e-3
            )
