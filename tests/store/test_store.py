import io
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InputError, Study, load_outcomes, run_study
from pipeline.store.checksum import checksum_matches, with_checksum
from pipeline.store.results import Results
from tests.rows import assert_no_worse, assert_same_outcomes, keyed, shard_files

# Written by format version 1. Every release must open and resume it: never write it again.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"


def test_a_checksum_notices_any_changed_byte_and_any_cut():
    table = pa.table({"text": ["sealed-sha256:" + "0" * 64, "b"]})
    data = with_checksum(table)
    assert checksum_matches(data)
    assert pq.read_table(io.BytesIO(data)) == table
    for at in range(len(data)):
        assert not checksum_matches(data[:at])
        assert not checksum_matches(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@pytest.mark.slow
def test_version_1_results_open_whole(reach):
    stored = pq.read_table(VERSION_1 / "results" / "outcomes")
    order = [(name, "ascending") for name in ("method", "pair_id", "k")]
    opened = load_outcomes(VERSION_1 / "results").select(stored.column_names)
    assert len(stored) == 45
    assert opened.sort_by(order).to_pylist() == stored.sort_by(order).to_pylist()
    assert set(opened["status"].to_pylist()) == {"reached", "not_found", "unreachable", "error"}
    assert "8 of 8 shards" in reach("status", VERSION_1 / "results").out
    joined = "SELECT count(note) FROM outcomes JOIN pairs USING (pair_id)"
    assert reach("query", VERSION_1 / "results", joined).out.split()[-1] == "45"
    for table in ("explore", "encode"):
        count = reach("query", VERSION_1 / "results", f"SELECT count(*) FROM {table}").out
        assert int(count.split()[-1]) == len(pq.read_table(VERSION_1 / "results" / table)) > 0


@pytest.mark.slow
def test_version_1_results_resume(reach, tmp_path):
    copy = shutil.copytree(VERSION_1, tmp_path / "copy")
    lost, *kept = sorted(copy.glob("results/outcomes/*exhaustive*"))
    lost.unlink()
    before = shard_files(copy / "results")
    reach("run", copy / "study.yaml", "--out", copy / "results", "--no-report")
    assert shard_files(copy / "results").keys() - before.keys() == {lost}
    assert all(path.read_bytes() == before[path] for path in kept)
    assert_same_outcomes(copy / "results", VERSION_1 / "results")


def test_a_newer_format_is_refused(settings_of, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "study.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(InputError, match=r"format version 4.*Upgrade"):
        load_outcomes(tmp_path / "out")
    with pytest.raises(InputError, match="format version 4"):
        run_study(Study(**settings_of()))


@pytest.mark.slow
def test_version_2_results_open_whole_and_resume(reach, tmp_path, monkeypatch):
    """The study was deepened twice, and stopped in the middle of a search."""
    monkeypatch.chdir(shutil.copytree(VERSION_1.with_name("version_2"), tmp_path / "copy"))
    before = keyed("results")
    assert len(load_outcomes("results")) == len(before) == 3 * 6 * 3
    arms = Results.open("results").scan()
    assert [len(each.arm.steps) for each in arms] == [3, 3, 3]
    assert any(mark.unfinished for mark in arms[1].bookmarks)
    assert reach("verify", "results").status == 0
    assert "9 of 9 shards" in reach("run", "study.yaml", "--out", "results", "--no-report").out
    assert_no_worse(before, keyed("results"))

    (file,) = Path("universal/universal").iterdir()
    stored = file.read_bytes()
    assert (
        "1 of 1 shards" in reach("run", "universal.yaml", "--no-report", "--out", "universal").out
    )
    assert file.read_bytes() == stored
    assert reach("query", "universal", "SELECT count(*) FROM universal").out.split()[-1] == "12"
