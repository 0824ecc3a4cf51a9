"""What is stored with a shard: what made it, and its traces."""

import contextlib
import shutil

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer

from pipeline import RunError, load_outcomes
from pipeline.cli.results import conclude
from pipeline.store import writer
from pipeline.store.footer import Footer
from pipeline.store.results import Results

GPU = {"torch": "2.13.0", "driver": "580.65", "device": "NVIDIA H100\x1b[2J"}
TRACED = {"traces": pa.table({"pair_id": ["0"], "passes": [3.0], "loss": [0.5]})}


def traces(folder):
    table = Results.open(folder).tables().get("traces")
    return None if table is None else table.count_rows()


def test_status_counts_each_provenance_as_the_run_does(driver, out, reach, capsys):
    ours, gcg, soft = driver(), driver(method="gcg"), driver(method="soft")
    ours.run({"device": "cpu"})
    ours.path(0).unlink()
    arms = [ours.run(GPU), gcg.run(dict(reversed(GPU.items()))), soft.run()]
    with contextlib.suppress(typer.Exit):
        conclude(ours.results, arms, in_full=True)
    closing = capsys.readouterr().out
    assert reach("status", out).out == closing
    assert [line.strip() for line in closing.split("made with\n")[1].splitlines()[1:4]] == [
        "3  device NVIDIA H100\\x1b[2J, driver 580.65, torch 2.13.0",
        "1  device cpu",
        "2  no device or versions recorded",
    ]
    assert not any(progress.unnamed for progress in Results.open(out).scan())


def test_old_and_new_files_are_read_together_and_told_apart(old):
    results = Results.open(old)
    arm = results.manifest().arms[0]
    rows = pq.read_table(old / arm.file(0)).replace_schema_metadata()
    writer.Writer(results, results.manifest(), {}).commit(arm, 0, rows, Footer([GPU]))
    progress = results.scan([arm])[0]
    assert (progress.whole, progress.unnamed) == ({0, 1}, {1})
    assert pd.read_parquet(old / "outcomes").shape == (45, rows.num_columns)
    assert len(duckdb.sql(f"FROM '{old}/outcomes/*.parquet'").fetchall()) == 45


def test_traces_are_offered_for_the_whole_shards_that_have_them(driver, out, reach):
    ours = driver()
    ours.run()
    assert traces(out) is None
    ours.path(1).unlink()
    assert ours.run(companions=TRACED).complete
    assert reach("query", out, "SELECT sum(passes) FROM traces").out.split()[-1] == "3"
    ours.path(1).unlink()
    assert traces(out) is None


def test_a_shard_that_is_redone_without_a_trace_loses_its_old_one(driver, out):
    ours = driver()
    ours.run(companions=TRACED)
    ours.path(0).write_text("junk")
    ours.run()
    assert (traces(out), ours.path(0, "traces").exists()) == (1, False)


def test_a_shard_whose_trace_cannot_be_written_is_not_done(driver, out):
    out.mkdir()
    (out / "traces").write_text("in the way")
    ours = driver()
    ours.writer.register()
    with pytest.raises(RunError, match="cannot be written"):
        ours.writer.commit(ours.arm, 0, ours.rows(0), companions=TRACED)
    assert not ours.path(0).exists()


@pytest.mark.parametrize("source", ["junk", "another trace", "its shard"])
def test_a_damaged_trace_breaks_no_reader_and_is_redone(driver, out, reach, source):
    ours = driver()
    ours.run(companions=TRACED)
    (out / "junk").write_text("junk")
    sources = {"another trace": ours.path(0, "traces"), "its shard": ours.path(1)}
    shutil.copy(sources.get(source, out / "junk"), ours.path(1, "traces"))
    assert (traces(out), len(load_outcomes(out))) == (1, 8)
    ending = reach("status", out)
    assert (ending.status, "traces/" in ending.err) == (1, True)
    progress = ours.run(companions=TRACED)
    assert (ours.done, progress.complete, progress.tally.inputs, traces(out)) == ([1], True, 4, 2)
