"""A stored study never mixes two experiments, goes stale in silence, or runs what it names."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import pipeline
from pipeline import InputError, Study, load_study, run_study
from pipeline.core import digests
from pipeline.core.files import StoragePath
from pipeline.store.results import Results
from pipeline.workflows.study.restate import study_file_of
from tests import tiny
from tests.rows import assert_no_worse, keyed, shard_files
from tests.simulated import outcomes, table_of

FIXTURE = Path(__file__).parents[2] / "fixtures" / "version_2_follow_ups"
HERE = {"workers": 0, "gpus_per_worker": 0, "report": False}
GOAL = ("--goal", "goals:Clear")


@pytest.fixture
def received(tmp_path, monkeypatch):
    """The study that 54eddbb wrote, in a working folder that has the goal's module."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("goals", None)


def resume(**changes):
    sys.modules.pop("goals", None)  # as in a new process
    return run_study(load_study("study.yaml", **HERE | changes))


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.mark.usefixtures("received")
def test_no_command_imports_a_module_that_only_the_folder_names(reach):
    for command in ("verify",), ("calibrate", "--dry-run"), ("transfer",):
        for flags in (), ("--goal", "tests.goals.own_goals:Letter"):
            ending = reach(*command, "results", *flags)
            assert (ending.status, "give --goal goals:Clear" in ending.err) == (2, True)
    assert reach("status", "results").status == reach("query", "results", "FROM curve").status == 0
    assert "goals" not in sys.modules
    ending = reach("verify", "results", *GOAL)
    assert ending.status == 0 and "(100.0%)" in ending.err and "do not" not in ending.err


@pytest.mark.slow
@pytest.mark.usefixtures("received")
def test_54eddbbs_study_opens_resumes_and_deepens_and_its_follow_ups_keep_up(reach, ask, follow_up):
    def shares():
        return [row["share"] for row in ask("results", "FROM transfer_matrix")]

    before, files = keyed("results"), shard_files(Path("results"))
    assert (shares(), len(ask("results", "FROM miss_rate"))) == ([0, 0, 0.5, 0.5], 4)
    assert resume().complete and shard_files(Path("results")) == files
    Path("pairs.csv").write_text(Path("pairs.csv").read_text() + '"new","a dog ","e"\n')
    assert resume(budget=200).complete
    assert_no_worse(before, keyed("results"))

    assert None in shares()
    assert {row["true_epsilon"] for row in ask("results", "FROM miss_rate")} == {None}
    status = reach("status", "results")
    assert status.status == 1 and "is complete" not in status.out
    for command in re.findall("up to date: reach (.*)", status.err):
        follow_up(*shlex.split(command))
    assert None not in shares() + [row["true_epsilon"] for row in ask("results", "FROM miss_rate")]
    assert reach("status", "results").status == 0


@pytest.mark.slow
@pytest.mark.usefixtures("received")
def test_a_changed_goal_is_refused_by_its_digest_or_by_a_replay():
    edit("goals.py", "answers[0].margins) - self.lead", "answers[0].margins) - self.lead - EXTRA")
    edit("goals.py", "\n\nclass", "\nEXTRA = 1\n\nclass")
    files = shard_files(Path("results"))
    with pytest.raises(InputError, match="a replay gives another margin"):
        resume()  # That release stored no digest.
    edit("goals.py", "EXTRA = 1", "EXTRA = 0  # A comment is no change.")
    assert resume().complete
    edit("goals.py", "EXTRA = 0", "EXTRA = 1")
    with pytest.raises(InputError, match="a replay gives another margin"):
        resume(budget=50)
    edit("goals.py", "- EXTRA", "+ 0")
    with pytest.raises(InputError, match="the goal's code has changed"):
        resume()
    assert shard_files(Path("results")) == files


@pytest.mark.parametrize("has_digests", [True, False])
def test_an_edit_between_the_samples_of_a_checkpoint_is_refused(
    tmp_path, settings_of, monkeypatch, has_digests
):
    monkeypatch.setattr("pipeline.models.checkpoint._fingerprint", lambda files: "the same")
    study = Study(**settings_of(models=[tiny.save(tmp_path / "model")], budget=8))
    path = Path(run_study(study).out, "study.json")
    if not has_digests:
        edit(path, '"digests"', '"unknown"')
    tiny.save(tmp_path / "model", seed=1)
    with pytest.raises(InputError, match="the checkpoint has changed" if has_digests else "replay"):
        run_study(study)


def test_a_large_file_is_read_once_for_each_time_that_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_WORTH_KEEPING", 0)
    (path := tmp_path / "weights").write_text("one")
    first = digests.file_digest(path)
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert digests.file_digest(path) == first
    path.write_text("other")
    assert digests.file_digest(path) != first


def test_a_hook_that_acts_only_on_the_studys_own_inputs_is_refused(settings_of):
    network, phrase = tiny.network(), torch.tensor(tiny.tokenizer().encode("ran"))

    def on_a_phrase(_layer, given, output):
        ids = given[0]
        windows = torch.stack([ids.roll(-n, 1) for n in range(3)], 2)
        return output + 2 * (windows == phrase).all(2, keepdim=True) * torch.linspace(-1, 1, 32)

    study = settings_of(models=[network], tokenizer=tiny.tokenizer(), methods="random", budget=8)
    run_study(Study(**study))
    with network.transformer.wte.register_forward_hook(on_a_phrase):  # noqa: SIM117
        with pytest.raises(InputError, match="for '6', '7', '8', a replay gives"):
            run_study(Study(**study | {"budget": 20}))


@pytest.mark.usefixtures("received")
def test_a_changed_method_is_recorded(settings_of, reach):
    source = "from pipeline import Method\nclass Try(Method):\n def search(self, task):\n"
    for tries in (1, 2):
        Path("goals.py").write_text(f"{source}  yield from task.score([[{tries}]])")
        sys.modules.pop("goals", None)
        out = run_study(Study(**settings_of(methods="goals:Try", budget=10 * tries))).out
    assert len(set(re.findall(r"method code (\w+)", reach("status", out).out))) == 2


@pytest.mark.slow
def test_calibration_weighs_each_sample_by_the_pairs_that_it_stands_for(
    model, settings_of, follow_up, ask
):
    """A pilot that no prompt reaches, and ten times as many pairs that one token does."""
    states = [first + second for first in "abcdef" for second in "ghijklmnopq"]
    pilot = [{"state": state, "target": "qjq"} for state in states[:6]]
    added = [
        {"state": state, "target": tiny.LETTERS[token]}
        for state in states[6:]
        for token in tiny.generated(model.network, model.vocabulary.encode("x" + state), 1)
        if token < tiny.SPECIAL
    ]
    for pairs in (pilot, pilot + added):
        weak = {"methods": "random", "lengths": [1], "budget": 4, "shard_size": 64}
        out = run_study(Study(**settings_of(pairs=pairs, **weak))).out
        follow_up("calibrate", out, "--states", 12)
    (row,), truth = ask(out, "FROM miss_rate"), len(pilot) / len(pairs)
    assert row["true_epsilon_low"] < truth < row["true_epsilon_high"]
    assert row["true_epsilon"] == pytest.approx(truth, abs=0.06)


def test_a_few_added_pairs_get_a_state_of_their_own_in_the_sample(settings_of, follow_up, ask):
    pairs = [{"state": letter, "target": "e"} for letter in tiny.LETTERS[:21]]
    for count in (20, 21):
        out = run_study(Study(**settings_of(pairs=pairs[:count], budget=6, shard_size=32))).out
        follow_up("calibrate", out, "--states", 1)
    assert ask(out, "FROM calibration WHERE pair_id = '20'")
    assert ask(out, "FROM miss_rate WHERE true_epsilon NOT NULL")


def test_no_curve_rests_on_the_pairs_that_were_first_to_get_a_length():
    rows = [r for r in outcomes([1, 1, None, None]) if r["k"] != 2 or r["reached"]]
    for view in pipeline.curve, pipeline.convergence:
        assert set(view(table_of(rows))["k"].to_pylist()) - {0} == {1, 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {
            "methods": [{"name": "soft", "rate": [0.1, 1]}, "exhaustive"],
            "lengths": [1],
            "budget": None,
        },
        {
            "methods": [{"name": "gcg", "budget": 9, "echo": False, "seed": 3}, "auto"],
            "trace": True,
        },
        {
            "template": "{prompt}: {state}\n",
            "ban": ["no", "1.10"],
            "vocabulary": list("abc"),
            "seed": 2,
        },
        {
            "goal": {"name": "tests.goals.own_goals:Letter", "letters": "ab"},
            "precision": "fp32,bf16",
        },
        {"holdout": 0.5, "shard_size": None, "budget": 100, "avoid": True, "min_probability": 0.5},
    ],
)
def test_the_study_file_that_status_prints_runs_and_deepens_it(
    settings, settings_of, reach, tmp_path, pairs_file
):
    pairs_file.write_text("state,target\nso ,e\nwe ,B\n")
    out = Path(run_study(Study(**settings_of(**settings))).out)
    pairs_file.unlink()
    stems = {arm.stem for arm in Results.open(out).manifest().arms}
    text = reach("status", out, "--study-file").out
    assert text in reach("status", out).out
    (file := tmp_path / "elsewhere.yaml").write_text(text)
    assert "\n0 shards to do" in reach("run", file, "--dry-run").out
    assert run_study(load_study(file, **HERE, lengths=[2])).complete
    arms = Results.open(out).manifest().arms
    assert {arm.stem for arm in arms} == stems and all(2 in arm.lengths for arm in arms)
    assert "--study-file" in reach("run", out / "study.json").err


def test_that_study_file_holds_no_credential(settings_of):
    out = run_study(Study(**settings_of(budget=6))).out
    opened = Results.open(out)
    name = "s3://KEY:hush@bucket/out?region=us-east-1"
    root = replace(opened.root, name=StoragePath.of(name).name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoragePath, "is_local", False)
        text = study_file_of(Results(root), opened.scan())
    assert yaml.safe_load(text)["out"] == "s3://bucket/out" and "hush" not in text


def test_a_vocabulary_is_stored_once_and_survives_a_lost_study_json(settings_of):
    words = [*"abc", *(f"word{number}" for number in range(2000))]
    settings = settings_of(vocabulary=words, budget=6, methods=["random", "gcg"])
    out = Path(run_study(Study(**settings)).out)
    files = shard_files(out)
    assert not any(b"word1999" in data for data in files.values())
    assert (out / "study.json").read_text().count("word1999") == 1
    (out / "study.json").unlink()
    assert run_study(Study(**settings | {"methods": "gcg"})).complete
    assert len(json.loads((out / "study.json").read_text())["arms"]) == 2
    assert shard_files(out) == files


@pytest.mark.parametrize("lengths", [[1, 3], [3]])
def test_a_universal_prompts_training_share_never_falls_as_k_grows(settings_of, ask, lengths):
    def served(**changes):
        settings = settings_of(pairs=pairs, methods="exhaustive", shard_size=None, holdout=0)
        out = run_study(Study(**settings | {"budget": 600} | changes)).out
        sql = "SELECT count(*) FILTER (reached) AS n FROM universal GROUP BY k ORDER BY k"
        return [row["n"] for row in ask(out, sql)]

    network, states = tiny.network(), ["a", "bc", "d", "ef", "g", "hi"]
    said = [tiny.generated(network, tiny.tokenizer().encode(f"m{s}"), 1)[0] for s in states]
    pairs = [{"state": s, "target_ids": [t]} for s, t in zip(states, said, strict=True)]
    pairs += [{"state": "z", "target_ids": [1, 2, 3]}]
    counts = served(lengths=lengths)
    assert counts == sorted(counts) and counts[0] < counts[-1] >= 6
