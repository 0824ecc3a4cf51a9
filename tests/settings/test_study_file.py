import pickle
import re
from pathlib import Path

import pytest

from pipeline import InputError, Study, load_study
from pipeline.methods.registry import searches_of
from pipeline.settings.study_file import bundled_study, default_out, method_entry


def test_overrides_win_and_inputs_are_found_beside_the_file(tmp_path, pairs_file):
    path = tmp_path / "trial.yaml"
    path.write_text("pairs: input.csv\nmodel: a/b\nno-echo: true\nlengths: 4, 2, 0\nseed: 1\n")
    study = load_study(path, seed=2)
    assert (study.pairs, study.out) == (str(pairs_file), "results/trial")
    assert (study.echo, study.lengths, study.seed) == (False, (2, 4), 2)


def test_a_model_folder_beside_the_file_keeps_its_name(folder):
    path = folder.parent / "beside.yaml"
    path.write_text("pairs: a.csv\nmodels: [tiny, org/hub]\n")
    local, hub = load_study(path).models
    assert (local.name, local.folder, hub.folder) == ("tiny", str(folder), None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "sample.yaml"
    path.write_bytes(bundled_study().read_text().replace("\n", "\r\n").encode(encoding))
    assert load_study(path, pairs="a.csv") == load_study(bundled_study(), pairs="a.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("budgett: 5", "line 3: budgett: .* Did you mean 'budget'"),
        ("lengths: [1, -2]", "line 3: lengths: -2 is not allowed"),
        ("lengths: []", "line 3: lengths: the list is empty"),
        ("precision: fp8", "line 3: precision: 'fp8' is not allowed.*int8"),
        ("budget: 5", "line 3: budget: 5 passes do not cover"),
        ("budget: yes", "line 3: budget: True is not allowed"),
        ("methods:\n- auto\n- gcgg", "line 5: .*Did you mean 'gcg'"),
        ("methods:\n- name: soft\n  rat: 1", "line 5: methods.rat: .*Did you mean 'rate'"),
        ("methods: [auto, auto]", "line 3: .*listed twice"),
        ("pairs: b.csv", "line 3: pairs is set twice"),
        ("model: c", "line 3: models: this is set twice"),
        ("seed: [1", "line 4: this is not valid YAML"),
        ("self: 1", "line 3: self: there is no such setting"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(tmp_path, reach, line, message):
    path = tmp_path / "study.yaml"
    path.write_text(f"pairs: a.csv\nmodels: [b]\n{line}\n")
    ending = reach("run", path)
    assert ending.status == 2
    assert re.search(f"study.yaml, {message}", ending.err), ending.err


def nested_aliases(opening, closing):
    levels = (f"a{n + 1}: &a{n + 1} {opening}{f'*a{n}, ' * 9}{closing}" for n in range(9))
    return ["a0: &a0 {b: c}", *levels]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (nested_aliases("[", "]"), "aliases .* 100,000 characters"),
        (nested_aliases("{<<: [", "]}"), "aliases .* 100,000 characters"),
        ([f"a: &a {'x' * 2000}", f"ban: [{'*a, ' * 100}]"], "aliases .* 100,000 characters"),
        (["ban: &a [*a]"], "nested over 32 levels"),
        ([f"ban: {'[' * 40}{']' * 40}"], "nested over 32 levels"),
        ([f"ban: {'{a: ' * 600}1{'}' * 600}"], "nested over 32 levels"),
        (["echo: !!bool maybe"], "not valid YAML"),
    ],
    ids=range(7),
)
def test_aliases_and_nesting_have_limits_in_a_file_and_in_a_flag(tmp_path, entries, message):
    (tmp_path / "study.yaml").write_text("\n".join(entries))
    with pytest.raises(InputError, match=f"study.yaml.*{message}"):
        load_study(tmp_path / "study.yaml")
    with pytest.raises(InputError, match=f"--method.*{message}"):
        method_entry("{" + ", ".join(entries) + "}")


def test_an_alias_may_share_settings_between_methods(tmp_path):
    methods = "methods:\n- &soft {name: soft, budget: 50}\n- {<<: *soft, label: b, budget: 70}\n"
    (tmp_path / "study.yaml").write_text(f"pairs: a.csv\nmodels: [b]\n{methods}")
    configs = searches_of(load_study(tmp_path / "study.yaml"))
    assert [(each.name, each.depth.budget) for each in configs] == [("soft", 50), ("soft", 70)]


def test_a_number_that_stands_for_text_stays_as_it_was_written(tmp_path):
    (tmp_path / "study.yaml").write_text(
        "pairs: a.csv\nmodels: [{name: b, revision: 1.10}]\nout: 2026-01-02\nseed: 0x10\n"
        "ban: [007, 1_000, 12:30, 5]\nmethods: [{name: soft, label: 3.10, rate: [0.10, 1]}]\n"
    )
    study = pickle.loads(pickle.dumps(load_study(tmp_path / "study.yaml")))
    assert (study.models[0].revision, study.out, study.seed) == ("1.10", "2026-01-02", 16)
    assert study.ban == ("007", "12:30", "1_000", "5")
    assert [each.label for each in searches_of(study)] == ["3.10 rate=0.1", "3.10 rate=1"]
    flag = method_entry("{name: auto, label: 010}")
    assert Study(pairs="a", models="b", methods=flag).methods[0].label == "010"


def test_results_are_named_after_a_file_of_pairs_if_there_is_one():
    assert default_out("s3://key:secret@bucket/mine.csv?region=x") == "results/mine"
    assert default_out([{"state": "a", "target": "b"}]) == "results/pairs"


def test_a_study_in_python_is_refused_with_the_same_errors():
    with pytest.raises(InputError, match="models: this is missing"):
        Study(pairs="a.csv")


def test_one_method_runs_under_several_labels():
    methods = ["auto", {"name": "auto", "label": "no echo", "echo": False, "budget": 50}]
    usual, strict = searches_of(Study(pairs="a", models="b", methods=methods))
    assert (usual.label, usual.echo, usual.depth.budget) == ("auto", True, 2000)
    assert (strict.label, strict.echo, strict.depth.budget) == ("no echo", False, 50)


@pytest.mark.parametrize(
    "path", sorted(bundled_study().parent.glob("*.yaml")), ids=lambda p: p.stem
)
def test_each_study_in_jobs_is_valid_and_has_its_pairs_or_says_how_to_draw_them(path):
    study = load_study(path)
    assert searches_of(study)
    advice = (f"--out {study.pairs}", f"as {study.pairs} beside this file")
    assert Path(study.pairs).exists() or any(each in path.read_text() for each in advice)
