import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.pairs.input_file import read_texts
from pipeline.workflows.probes.registry import PROBES
from tests import tiny

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"
NAMES = ["embeddings", "encode", "invert", "walk", "lens", "attention-bound"]
QUICK = {
    "encode": ["--steps", 3, "--prefixes", "1,2"],
    "invert": ["--steps", 3],
    "walk": ["--steps", 2, "--corrections", 1],
    "lens": ["--prompt", "so "],
}
WITHOUT_TORCH = """
import sys
from pipeline.cli.main import main

def run(*arguments):
    try:
        main(arguments)
    except SystemExit as ending:
        assert ending.code == 0, arguments

run("--help")
run("probe", "walk", "--help")
run("status", sys.argv[1])
run("query", sys.argv[1], "FROM lens LIMIT 1")
assert "matplotlib" not in sys.modules
run("report", sys.argv[1])
assert not {"torch", "transformers", "ray"} & sys.modules.keys()
"""


@pytest.fixture
def flags(folder, tmp_path):
    here = ["--workers", 0, "--gpus-per-worker", 0, "--no-report"]
    return ["--model", folder, "--out", tmp_path / "out", *here]


@pytest.fixture
def ask(reach, tmp_path):
    return lambda sql: json.loads(reach("query", tmp_path / "out", sql, "--format", "json").out)


@pytest.mark.slow
def test_every_probe_writes_its_table_its_summary_and_its_figure(reach, flags, ask, tmp_path):
    (tmp_path / "texts.txt").write_text("the cat\n\na dog\n")
    commands = {"explore": ["explore", "--budget", 80, "--states"]} | {
        name.replace("-", "_"): ["probe", name, *QUICK.get(name, []), "--texts"] for name in NAMES
    }
    assert commands.keys() == PROBES.keys()
    for table, command in commands.items():
        ending = reach(*command, tmp_path / "texts.txt", *flags)
        assert (ending.status, ending.out.split()[0]) == (0, f"{table}:")
        text = "state" if table == "explore" else "text"
        assert ask(f"SELECT DISTINCT {text} t FROM {table} ORDER BY t") == [
            {"t": "a dog"},
            {"t": "the cat"},
        ]
    assert reach("status", tmp_path / "out").out.count(":\n\n") == len(commands)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, tmp_path / "out"], check=True)
    figures = {
        re.split("_by_|_(?=value|residual|ngram)", path.stem)[0]
        for path in tmp_path.glob("out/figures/*.png")
    }
    assert figures == commands.keys()
    verified = json.loads(reach("verify", tmp_path / "out", "--format", "json").out)
    assert [row["holds"] for row in verified] == [True] * len(ask("FROM explore")) != []


def test_the_probes_of_version_1_resume_with_nothing_redone(reach, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))
    monkeypatch.delattr("pipeline.store.writer.Writer.commit")
    before = {path: path.read_bytes() for path in Path("results").rglob("*.parquet")}
    flags = ["--model", "model", "--out", "results", "--workers", 0, "--no-report"]
    explore = ["explore", "--state", "so ", "--lengths", "1,2", "--budget", 100]
    for command in (explore, ["probe", "encode", "--text", "ab", "--steps", 5]):
        ending = reach(*command, *flags)
        assert (ending.status, "1 of 1 shards" in ending.out) == (0, True)
    assert {path: path.read_bytes() for path in Path("results").rglob("*.parquet")} == before


@pytest.mark.slow
def test_a_probe_resumes_and_grows_as_a_study_does(reach, flags, ask, tmp_path):
    command = ["probe", "invert", "--text", "ab", "--text", "cd", "--steps", 2, *flags]
    reach(*command)
    before = ask("SELECT * EXCLUDE seconds FROM invert ORDER BY text")
    lost, kept = sorted(tmp_path.glob("out/invert/*"))
    lost.unlink()
    written = kept.stat().st_mtime_ns
    assert reach(*command).status == 0
    assert ask("SELECT * EXCLUDE seconds FROM invert ORDER BY text") == before
    assert kept.stat().st_mtime_ns == written

    ending = reach(*command, "--text", "ef")
    assert (ending.status, "texts of steps=2 was" in ending.err) == (2, True)
    assert reach(*command, "--untrained", "--precision", "int8,fp32").status == 0
    rows = ask(
        "SELECT method, precision, shifted_distance d FROM invert WHERE text = 'ab' ORDER BY ALL"
    )
    assert [(row["method"], row["precision"]) for row in rows] == [
        ("steps=2", "fp32"),
        ("untrained steps=2", "fp32"),
        ("untrained steps=2", "int8"),
    ]
    # The same fresh weights at both precisions, and not the stored ones.
    assert rows[2]["d"] == pytest.approx(rows[1]["d"], rel=0.2)
    assert rows[0]["d"] != rows[1]["d"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_probe_runs_in_int8(reach, flags, name):
    ending = reach(
        "probe", name, *QUICK.get(name, []), "--text", "abc", "--precision", "int8", *flags
    )
    assert (ending.status, ending.out.splitlines()[4].split()[1]) == (0, "int8")


def test_a_walk_runs_in_float64(reach, flags, ask):
    assert reach("probe", "walk", "--float64", "--text", "ab", *QUICK["walk"], *flags).status == 0
    assert ask("SELECT DISTINCT precision FROM walk") == [{"precision": "fp64"}]


def test_a_text_that_is_too_long_gets_an_error_row_and_spares_the_others(reach, flags, ask):
    ending = reach("probe", "lens", "--text", "a" * 60, "--text", "ab", *flags)
    assert (ending.status, "positions" in ending.err) == (1, True)
    assert ask("SELECT DISTINCT text FROM lens WHERE error IS NULL") == [{"text": "ab"}]


@pytest.mark.parametrize(
    ("shape", "command", "message"),
    [
        ("gpt2", ["encode"], "--text"),
        ("gpt2", ["encode", "--text", ""], "the text is empty"),
        ("gpt2", ["invert", "--text", "a", "--blocks", 3], "has 2, not 3"),
        ("gpt2", ["invert", "--text", "a", "--mix", 2], "mix: 2.0 is not allowed"),
        ("gpt2", ["walk", "--text", "a", "--float64", "--precision", "int8"], "--precision"),
        ("t5", ["lens", "--text", "a"], "knows the usual blocks of"),
        ("bloom", ["attention-bound", "--text", "a"], "does not hold"),
        ("mistral", ["attention-bound", "--text", "a"], "sliding window"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(
    reach, flags, tmp_path, monkeypatch, shape, command, message
):
    monkeypatch.setattr("pipeline.execution.worker.load_model", pytest.fail)
    ending = reach("probe", *command, "--model", tiny.save(tmp_path / "m", shape), *flags[2:])
    assert (ending.status, message in ending.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.txt", "a, b\r\n\r\n c\r\na, b".encode("utf-16")),
        ("t.csv", b'\xef\xbb\xbfText\n"a, b"\n c\n'),
        ("t.csv", b"text\na, b\n c\n"),
        ("t.csv", b"state;target\na, b;x\n c;y\na, b;z\n"),
        ("t.jsonl", b'{"text": "a, b"}\n{"text": " c"}\n'),
    ],
)
def test_texts_come_from_lines_or_a_column(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_texts("text", [], str(tmp_path / name)) == {"0": "a, b", "1": " c"}
