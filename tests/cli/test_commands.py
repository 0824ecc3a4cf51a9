import csv
import io
import json
import re
import shutil
import subprocess
import sys
from typing import Annotated, Literal

import pytest
import typer
from pydantic import Field

from pipeline import Study, run_study
from pipeline.cli.main import main
from pipeline.cli.options import with_flags
from pipeline.core.settings import Settings, setting
from pipeline.methods.registry import METHODS
from tests.conftest import PAIRS


@pytest.fixture
def flags(folder, pairs_file, tmp_path):
    paths = ["--pairs", pairs_file, "--model", folder, "--out", tmp_path / "out", "--no-report"]
    return ["run", *paths, "--workers", 0, "--lengths", "1,3", "--budget", 40, "--shard-size", 3]


@pytest.fixture(scope="module")
def results(folder, tmp_path_factory):
    """Shared, so a test that changes them takes a copy."""
    pairs = [{"state": f"{state} ", "target": target} for state, target in PAIRS]
    out = tmp_path_factory.mktemp("results")
    small = {"lengths": [1], "budget": 12, "shard_size": 3, "workers": 0, "report": False}
    assert run_study(Study(pairs=pairs, models=folder, out=out, **small)).complete
    return out


@pytest.fixture
def study_of(reach, monkeypatch):
    """The study that `reach run` would run with these flags."""

    def parse(arguments):
        studies = []
        monkeypatch.setattr("pipeline.workflows.study.estimate.estimate", lambda study: study)
        monkeypatch.setattr("pipeline.cli.run.show_estimate", studies.append)
        assert reach("run", "--dry-run", *arguments.split()).status == 0
        return studies[0]

    return parse


RELEASED_FLAGS = {
    "--pairs p.csv": {"pairs": "p.csv"},
    "--model a --model b,c": {"models": ["a", "b,c"]},
    "--method gcg --method soft": {"methods": ["gcg", "soft"]},
    "--precision fp16,int8 --precision bf16": {"precision": ["fp16", "int8", "bf16"]},
    "--lengths 9 --lengths 2,1": {"lengths": [1, 2]},
    "--ban a,b --ban c": {"ban": ["a,b", "c"]},
    "--budget 7 --seed 5 --shard-size 2": {"budget": 7, "seed": 5, "shard_size": 2},
    "--position after --out here": {"position": "after", "out": "here"},
    "--chat --special-tokens --ascii": {"chat": True, "special_tokens": True, "ascii": True},
    "--no-bos --no-echo --no-report": {"bos": False, "echo": False, "report": False},
    "--typed-only --add-space": {"typed_only": True, "add_space": True},
    "--trust-remote-code": {"trust_remote_code": True},
    "--workers 0 --gpus-per-worker 0.5": {"workers": 0, "gpus_per_worker": 0.5},
    "--cpus-per-worker 3 --batch-tokens 64": {"cpus_per_worker": 3, "batch_tokens": 64},
    "--retries 0 --wait 9": {"retries": 0, "wait": 9},
}


def test_every_released_flag_gives_its_setting(study_of):
    settings = {name: value for each in RELEASED_FLAGS.values() for name, value in each.items()}
    assert study_of(" ".join(RELEASED_FLAGS)) == Study(**settings)
    assert study_of("--pairs p.csv --model a") == Study(pairs="p.csv", models="a")


def test_a_flag_is_made_from_its_annotation_and_an_excluded_field_has_none():
    class Example(Settings):
        words: Annotated[tuple[str, ...], Field(min_length=1)] | None = setting(None, "Some.")
        sides: tuple[Literal["a", "b"], ...] = setting((), "Some.")
        word: str = setting("", "Repeatable.")
        rate: float | None = setting(None, "One.")
        hidden: str = Field("", exclude=True)

    app, given = typer.Typer(add_completion=False), {}
    app.command()(with_flags(Example)(lambda *, flags: given.update(flags)))
    arguments = "--words a,b --words c --sides a,b --word d --word e --rate 1"
    app(arguments.split(), standalone_mode=False)
    assert given == {"words": ["a,b", "c"], "sides": ["a", "b"], "word": "e", "rate": 1.0}
    assert "hidden" not in {option.name for option in typer.main.get_command(app).params}


def test_the_help_names_every_method(reach):
    about_methods = reach("run", "--help").out.split("--method NAME")[1].split("--lengths")[0]
    listed = re.findall(r"(\w+)(?: \(the default\))?,", " ".join(about_methods.split()))
    assert set(METHODS) <= set(listed)


@pytest.mark.slow
def test_run_prints_the_curve_that_the_query_gives_and_progress_apart(reach, flags, tmp_path):
    ending = reach(*flags, "--no-echo")
    sql = "SELECT avg(reached::int) AS share, bool_or(echo) AS echo FROM outcomes "
    sql += "GROUP BY k ORDER BY k"
    curve = json.loads(reach("query", tmp_path / "out", sql, "--format", "json").out)
    assert " ".join(f"{row['share']:.1%}" for row in curve) in " ".join(ending.out.split())
    assert not any(row["echo"] for row in curve)
    assert str(tmp_path / "out") in ending.out
    assert "12/12 pairs" in ending.err
    assert "\x1b" not in ending.err
    result, provenance = reach("status", tmp_path / "out").out.split("shards  made with")
    assert ending.out == f"{result}4 of 4 shards are in {tmp_path / 'out'}\n"
    assert "device CPU" in provenance
    least = "SELECT avg(coalesce(prompt_length, 4)) mean FROM least_k"
    (row,) = json.loads(reach("query", tmp_path / "out", least, "--format", "json").out)
    assert f" {row['mean']:.2f} (" in result


@pytest.mark.slow
def test_missing_shards_and_error_rows_give_status_1(reach, flags, results, pairs_file, tmp_path):
    results = shutil.copytree(results, tmp_path / "copy")
    next(results.glob("outcomes/*")).unlink()
    ending = reach("status", results)
    assert (ending.status, "3 of 4 shards" in ending.out) == (1, True)
    assert "lacks 1 of its shards" in reach("query", results, "FROM outcomes").err

    pairs_file.write_text(f"state,target\n{'a' * 60}, b\nab, c\n")
    ending = reach(*flags, "--out", tmp_path / "long")
    assert (ending.status, "positions" in ending.err) == (1, True)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--pairs", "absent.csv"], "absent.csv: there is no such file"),
        (["--model", "./absent"], "there is no such folder"),
        (["--method", "sotf"], "Did you mean 'soft'"),
        (["--method", "exhaustive", "--lengths", "6"], "917,087,136 prompts"),
        (["--lengths", "1,two"], "lengths: 'two' is not allowed"),
        (["--budget", "many"], "--budget"),
        (["--workers", "-1"], "workers: -1 is not allowed"),
        (["--gpus-per-worker", "2"], "one GPU"),
        (["--out", "ftp://host/results"], "s3://"),
        (["--out", __file__], "is a file"),
        (["pairs.csv"], "Give it with --pairs"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(reach, flags, monkeypatch, more, message):
    monkeypatch.setattr("pipeline.execution.worker.load_model", pytest.fail)
    ending = reach(*flags, *more)
    assert (ending.status, ending.out) == (2, "")
    assert message in ending.err


@pytest.mark.slow
def test_a_method_may_have_settings_on_the_command_line(reach, flags):
    ending = reach(*flags, "--method", "{name: soft, steps: [1, 2]}", "--method", "random")
    assert all(label in ending.out for label in ("soft steps=1", "soft steps=2", "random"))
    assert "not valid YAML" in reach(*flags, "--method", "{name: soft").err


def test_pairs_without_a_model_are_refused(reach, pairs_file):
    ending = reach("run", "--pairs", pairs_file)
    assert (ending.status, "--model" in ending.err) == (2, True)


def test_a_dry_run_loads_no_weights_and_writes_nothing(reach, flags, monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.execution.worker.load_model", pytest.fail)
    ending = reach(*flags, "--dry-run", "--precision", "fp16,int8")
    assert ending.status == 0
    assert f"8 shards to do, for at most {2 * 12 * 40} passes" in ending.out
    assert not (tmp_path / "out").exists()


def test_a_bad_query_or_folder_is_refused(reach, results, tmp_path):
    ending = reach("query", results, "SELECT * FROM outcome")
    assert (ending.status, "outcomes, pairs" in ending.err) == (2, True)
    ending = reach("status", tmp_path)
    assert (ending.status, "holds no results" in ending.err) == (2, True)


def test_text_stays_text_in_every_format(reach, results):
    texts = ["=1+1", "\x1b[31m[red]", " Paris", "a\nb", "東京"]
    values = ", ".join(f"('{text}', -1)" for text in texts)

    def shown(form):
        return reach("query", results, f"FROM (VALUES {values}) t(a, b)", "--format", form).out

    assert [row["a"] for row in json.loads(shown("json"))] == texts
    rows = list(csv.reader(io.StringIO(shown("csv"), newline="")))[1:]
    assert rows == [[text, "-1"] for text in ["'=1+1", *texts[1:]]]
    cells = [line.removesuffix("-1").strip() for line in shown("table").splitlines()[2:]]
    assert cells == ["=1+1", r"\x1b[31m[red]", '" Paris"', r"a\nb", "東京"]


def test_a_table_aligns_numbers_to_the_right_and_counts_wide_characters_twice(reach, results):
    sql = "FROM (VALUES ('東京都', 1, 'x'), ('a', 200, NULL)) t(text, n, last)"
    assert reach("query", results, sql).out.splitlines() == [
        "text      n  last",
        "------  ---  ----",
        "東京都    1  x",
        "a       200  NULL",
    ]


def printed(monkeypatch, arguments, *, encoding="utf-8", terminal=False):
    """The bytes that a command writes to a standard output of this kind."""
    out = io.TextIOWrapper(io.BytesIO(), encoding, newline="\r\n", write_through=True)
    out.isatty = lambda: terminal
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.setattr(sys, "stdout", out)
        main(list(map(str, arguments)))
    return out.buffer.getvalue()


def test_csv_and_json_are_utf8_and_a_table_survives_in_any_locale(results, monkeypatch):
    def shown(form):
        arguments = ["query", results, "SELECT '猫é' AS a", "--format", form]
        return printed(monkeypatch, arguments, encoding="cp1252")

    assert shown("csv") == "a\r\n猫é\r\n".encode()
    assert json.loads(shown("json").decode()) == [{"a": "猫é"}]
    assert b"\\u732b\xe9" in shown("table")


@pytest.mark.parametrize("form", ["table", "csv", "json"])
def test_no_format_lets_text_act_on_a_terminal(results, monkeypatch, form):
    text = "\x1b[2J\x9b\x07\x7f\b\u202e"
    sql = f"""SELECT '{text}' AS "{text}", ['{text}'] AS b, {{'{text}': 1}} AS c"""
    shown = printed(monkeypatch, ["query", results, sql, "--format", form], terminal=True).decode()
    assert "[2J" in shown
    assert shown.replace("\r\n", "").isprintable()


@pytest.mark.slow
def test_reading_results_and_refusing_pairs_import_neither_torch_nor_ray(results):
    script = """
import contextlib, sys
from pipeline.cli.main import main
for arguments in (["status", sys.argv[1]], ["query", sys.argv[1], "FROM pairs"],
                  ["run", "--pairs", "absent.csv", "--model", "m"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
sys.exit(bool({"torch", "ray", "scipy.stats"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script, results], check=False).returncode == 0
