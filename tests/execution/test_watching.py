"""What a run tells while it goes on, and what it leaves."""

import json
import logging
import re
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from pipeline import Study, run_study
from pipeline.execution import worker
from pipeline.execution.journal import Journal
from pipeline.execution.ray_private import scratch_folder
from pipeline.store import activity
from pipeline.store.results import Results
from pipeline.workflows import progress
from pipeline.workflows.units import StoredUnits

pytestmark = pytest.mark.slow


def test_progress_moves_within_a_shard(settings_of, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(worker, "_TELL_EVERY", 0)
    run_study(Study(**settings_of(shard_size=12, budget=100)))
    lines = capsys.readouterr().err.splitlines()
    done = [int(line.split("/")[0]) for line in lines]
    assert done == sorted(done) and len(set(done)) > 3 and done[-1] == 12
    form = r"\d+/12 pairs, [\d,.]+ passes a second, 1 worker, about \d:\d\d:\d\d left"
    assert any(re.fullmatch(form, line) for line in lines)


def test_status_tells_a_live_driver_from_a_dead_one(settings_of, tmp_path, monkeypatch, reach):
    out, seen, commit = tmp_path / "out", [], StoredUnits.commit

    def look(*arguments):
        commit(*arguments)
        handlers = logging.getLogger("pipeline").handlers
        next(each for each in handlers if isinstance(each, Journal)).beat()
        seen.append((reach("status", out), (out / "run.json").read_text()))

    monkeypatch.setattr(StoredUnits, "commit", look)
    run_study(Study(**settings_of()))
    ending, last_word = seen[2]
    assert ending.status == 1
    assert "run again" not in ending.err
    assert re.search(
        r"A driver is running, .*passes a second.* left\. Its log is logs/", ending.out
    )
    assert reach("status", out).out.endswith("No driver is running.\n")

    (out / "run.json").write_text(last_word)  # as `kill -9` leaves it
    ending = reach("status", out)
    assert (ending.status, "fell silent" in ending.out) == (0, False)
    assert "The study is complete" in ending.out
    sorted(out.glob("outcomes/*"))[0].rename(tmp_path / "aside")
    assert "fell silent" in reach("status", out).out

    monkeypatch.setattr(activity, "is_locked", lambda _: None)  # as on an object store
    assert activity.read_activity(Results.open(out))[1]
    long_ago = (datetime.now(UTC) - timedelta(minutes=2)).isoformat()
    (out / "run.json").write_text(json.dumps(json.loads(last_word) | {"updated": long_ago}))
    assert not activity.read_activity(Results.open(out))[1]


def test_each_run_that_works_leaves_a_log_with_its_warnings(settings_of, tmp_path):
    methods = ["auto", "tests.methods.own_methods:Plain"]
    run_study(Study(**settings_of(methods=methods)))
    run_study(Study(**settings_of()))
    (log,) = (tmp_path / "out" / "logs").iterdir()
    text = log.read_text()
    assert "budget 30, lengths [1, 3]" in text and "error: The `search` of Plain" in text
    assert "Ended. 12/24 pairs" in text.splitlines()[-1]


def test_a_scratch_folder_goes_with_its_run_or_else_with_the_next(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setenv("RAY_TMPDIR", parent)
        for name, file in (("reach-killed", "private-ray"), ("reach-theirs", "notes")):
            Path(parent, name).mkdir()
            Path(parent, name, file).touch()
        with scratch_folder() as live, scratch_folder():
            assert live.is_dir()
        assert [each.name for each in Path(parent).iterdir()] == ["reach-theirs"]


def test_a_reader_is_not_upset_by_files_that_are_replaced_under_it(settings_of, monkeypatch):
    out = run_study(Study(**settings_of(budget=10))).out
    commit, first = StoredUnits.commit, []

    def read_and_commit(*arguments):
        if not first:
            outcomes = Results.open(out).tables(quietly=True)["outcomes"]
            first.extend([outcomes, outcomes.to_table()])
        commit(*arguments)

    monkeypatch.setattr(StoredUnits, "commit", read_and_commit)
    run_study(Study(**settings_of(lengths=[2, 4])))
    assert first[0].to_table() == first[1]
