"""The setting `ranking`: what `auto` comes to mean, where that is kept, and what the user sees."""

import json

import pytest

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.engine.attention_table import AttentionTable
from pipeline.store.results import Results
from pipeline.workflows.study import ranking
from tests import tiny

pytestmark = pytest.mark.slow

ATTENTION = {"name": "auto", "ranking": "attention"}


@pytest.fixture
def uses(monkeypatch):
    """Grows whenever a gradient is taken for a table."""
    compress, calls = AttentionTable.compress, []
    monkeypatch.setattr(AttentionTable, "compress", lambda *a: calls.append(1) or compress(*a))
    return calls


def steps(out):
    arms = json.loads((out / "study.json").read_text())["arms"]
    return {arm["method"]: [step["ranking"] for step in arm["steps"]] for arm in arms}


def searched_by(out):
    (arm,) = Results.open(out).scan()
    return {way["ranking"] for shard in arm.stored.values() for way in shard.provenance}


@pytest.fixture
def repaid_at_100(monkeypatch):
    """Of the small study's budgets, 30 is then too little for a table, and 100 is enough."""
    monkeypatch.setattr(ranking, "_BUDGET_IN_TABLES", 25)


def test_auto_takes_the_table_once_the_work_repays_it(settings_of, tmp_path, uses, repaid_at_100):
    run_study(Study(**settings_of()))
    assert (steps(tmp_path / "out"), uses) == ({"auto": ["embeddings"]}, [])
    run_study(Study(**settings_of(budget=100)))
    assert steps(tmp_path / "out") == {"auto": ["embeddings", "attention"]}
    assert uses
    assert searched_by(tmp_path / "out") == {"embeddings", "attention"}


def test_a_resumed_arm_keeps_its_choice(settings_of, tmp_path, uses, monkeypatch):
    run_study(Study(**settings_of()))
    rows = load_outcomes(tmp_path / "out").drop_columns("seconds")
    min((tmp_path / "out/outcomes").iterdir()).unlink()
    monkeypatch.setattr(ranking, "_BUDGET_IN_TABLES", 10**9)
    run_study(Study(**settings_of()))
    assert steps(tmp_path / "out") == {"auto": ["attention"]}
    assert load_outcomes(tmp_path / "out").drop_columns("seconds") == rows


def test_each_method_has_its_own_default(settings_of, tmp_path):
    table = {"name": "gcg", "ranking": "attention", "label": "table"}
    run_study(Study(**settings_of(methods=["auto", "gcg", table, "random"])))
    assert steps(tmp_path / "out") == {
        "auto": ["attention"],
        "gcg": ["embeddings"],
        "table": ["attention"],
        "random": [None],
    }


@pytest.mark.parametrize("name", ["auto", "gcg"])
@pytest.mark.parametrize(
    "settings",
    [
        {"bos": True},
        {"chat": True},
        {"template": "so {prompt} a {state}"},
        {"position": "after", "echo": False},
        {"precision": "int8"},
        {"precision": "fp16", "min_probability": 0.3},
        {"holdout": 0.3, "budget": 200, "shard_size": None},
    ],
    ids=str,
)
def test_the_table_serves_every_kind_of_study(settings_of, tmp_path, uses, name, settings):
    method = ATTENTION | {"name": name}
    summary = run_study(Study(**settings_of(methods=[method], **{"budget": 60} | settings)))
    assert uses
    assert summary.complete
    assert searched_by(tmp_path / "out") == {"attention"}


def test_a_model_without_a_table_goes_on_by_embeddings(settings_of, tmp_path, caplog):
    models = [tiny.save(tmp_path / "opt", "opt:350m")]
    run_study(Study(**settings_of(models=models)))
    assert "attention table" not in caplog.text
    run_study(Study(**settings_of(models=models, methods=[ATTENTION | {"label": "table"}])))
    assert "gives no attention table, so table ranks its tokens by embeddings" in caplog.text
    assert steps(tmp_path / "out") == {"auto": ["embeddings"], "table": ["embeddings"]}


def test_solve_builds_no_table_of_a_model_in_memory_unless_asked(folder, uses):
    memory = {"model": tiny.network(), "tokenizer": tiny.tokenizer(), "lengths": [2], "budget": 200}
    solve("the cat", "qjqj", **memory)
    assert not uses
    solve("the cat", "qjqj", **memory, method=ATTENTION)
    assert uses
    uses.clear()
    solve("the cat", "qjqj", model=folder, lengths=[2], budget=200)
    assert uses


def test_another_ranking_is_refused(settings_of):
    with pytest.raises(InputError, match=r"ranking.*attention"):
        run_study(Study(**settings_of(methods=[{"name": "gcg", "ranking": "values"}])))


def test_a_dry_run_prices_the_table_and_a_run_shows_its_building(
    reach, folder, pairs_file, tmp_path, monkeypatch
):
    monkeypatch.setenv("REACH_CACHE", str(tmp_path / "cache"))
    command = ["run", "--pairs", pairs_file, "--model", folder, "--out", tmp_path / "out"]
    command += ["--budget", 30, "--lengths", "1,3", "--workers", 0, "--no-report"]
    assert "in fp32 takes the forward of 128 tokens" in reach(*command, "--dry-run").out
    assert "attention table" not in reach(*command, "--dry-run", "--method", "gcg").out
    assert not (tmp_path / "cache").exists()
    assert f"building the attention table of {folder} (0%)" in reach(*command).err
    assert "attention table" not in reach(*command, "--dry-run").out
    assert "ranking attention" in reach("status", tmp_path / "out").out
