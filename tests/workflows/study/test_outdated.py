"""Studies that the first release stored, with rows that later fixes change.

That release wrote tests/fixtures/outdated, which must never be made again.
"""

import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InputError, Study, load_outcomes, run_study
from pipeline.store import legacy
from pipeline.store.results import Results

METHODS = [
    {"name": "soft", "budget": 3000},
    "random",
    {"name": "random", "label": "no-echo", "echo": False},
]
STUDIES = {
    "plain": {"model": "model", "methods": METHODS, "shard_size": 2},
    "chat": {"model": "model", "chat": True},
    "quantised": {"model": "int8"},
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    fixture = Path(__file__).parents[2] / "fixtures" / "outdated"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))


def study(out, **changes):
    usual = {"pairs": "pairs.csv", "lengths": [4], "budget": 12, "shard_size": 6, "out": out}
    here = {"workers": 0, "gpus_per_worker": 0, "report": False}
    return Study(**usual | here | STUDIES[out] | changes)


def refusal(command, *arguments):
    """The reason that is given for each file."""
    with pytest.raises(InputError, match="delete these files") as refused:
        command(*arguments)
    return dict(re.findall(r"(outcomes/\S+): (.*)", str(refused.value)))


def redo(out, files):
    for file in files:
        Path(out, file).unlink()
    assert run_study(study(out)).missing_shards == 0
    return load_outcomes(out).to_pandas()


@pytest.mark.slow
def test_resuming_names_the_rows_that_would_change_and_its_advice_works():
    before = {path: path.read_bytes() for path in Path("plain").rglob("*.*")}
    reasons = refusal(run_study, study("plain"))
    assert before == {path: path.read_bytes() for path in Path("plain").rglob("?*.*")}
    impossible = "for 'unspellable', 'past the end', the model cannot be asked the pair"
    echo = "for 'bytes', parts of different characters were taken for echoes of each other"
    assert {re.sub(r".*fp32-(.*)-\w+-0000(.).*", r"\1 \2", f): r for f, r in reasons.items()} == {
        **dict.fromkeys(["soft 1", "random 1", "no-echo 1"], impossible),
        "random 2": "for 'bytes', an echo was judged otherwise",
        "no-echo 2": echo,
    }
    rows = redo("plain", reasons)
    assert set(rows.query("status == 'error'").pair_id) == {"unspellable", "past the end"}
    assert not rows.query("pair_id == 'bytes'").echo.any()
    for path in Path("plain").rglob("*-00000.*"):  # A prompt's text gains the space after it.
        now, then = (pq.read_table(pa.BufferReader(d)) for d in (path.read_bytes(), before[path]))
        kept = ["pair_id", "k", "status", "prompt_ids", "prompt_embeddings", "margin", "loss"]
        assert now.select(kept) == then.select(kept)


@pytest.mark.slow
def test_old_rows_are_checked_when_only_another_model_is_asked_for_or_study_json_is_lost():
    assert len(refusal(run_study, study("plain", model="int8", methods="gcg"))) == 5
    Path("plain/study.json").unlink()
    assert len(refusal(run_study, study("plain"))) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("out", "reason", "precision"),
    [
        ("chat", "'also sound', 'bytes', 'sound too', a replay gives another", "fp32"),
        ("quantised", "the weights were int8, not fp32", "int8"),
    ],
)
def test_a_wrong_framing_and_a_false_precision_are_redone(out, reason, precision):
    reasons = refusal(run_study, study(out))
    assert [reason in each for each in reasons.values()] == [True]
    assert set(redo(out, reasons).precision) == {precision}


def test_an_adapter_that_was_ignored_is_named():
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    Path("model/adapter_model.bin").touch()
    with pytest.raises(InputError, match="the revision of model was"):
        run_study(study("plain"))


@pytest.mark.parametrize(("name", "outdated"), [("gcg", True), ("soft", False)])
def test_rows_of_a_method_that_never_tested_its_start_are_named(name, outdated):
    (arm,) = Results.open("quantised").manifest().arms
    arm = arm.model_copy(update={"settings": {"name": name, "start": "text", "text": "so"}})
    assert bool(legacy.unseen_fault(arm, [1], {})) == outdated


def test_verify_upholds_no_claim_to_a_target_that_cannot_be_written(reach):
    ending = reach("verify", "plain", "--format", "json")
    assert {row["pair_id"]: row["holds"] for row in json.loads(ending.out)} == {
        **dict.fromkeys(["sound", "also sound", "bytes", "sound too"], True),
        **dict.fromkeys(["unspellable", "past the end"], None),
    }
    assert (ending.status, "from an earlier release" in ending.err) == (1, True)
    assert "the weights were int8, not fp32" in reach("verify", "quantised").err
