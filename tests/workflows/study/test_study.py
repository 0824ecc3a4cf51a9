import errno
import json
import os
import shutil
from importlib import metadata

import duckdb
import pandas as pd
import pytest

from pipeline import InputError, RunError, Study, load_outcomes, run_study, solve
from pipeline.pairs.read import read_pairs
from pipeline.store.lock import exclusive
from pipeline.store.results import Results
from pipeline.workflows.study.sharding import cut_into_shards
from tests import tiny
from tests.conftest import PAIRS
from tests.rows import assert_same_outcomes, rows_of, shard_files

CONTRACT = """model parameters precision method pair_id state state_ids target target_ids k status
reached prompt_kind prompt prompt_ids prompt_length prompt_embeddings margin loss base_rank
base_loss echo reached_as_text passes seconds error"""


@pytest.fixture
def run(settings_of):
    return lambda **changes: run_study(Study(**settings_of(**changes)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.slow
def test_a_study_has_one_row_for_each_model_precision_method_pair_and_length(run, out, folder):
    other = tiny.save(out.parent / "other", "llama")
    assert run(
        models=[folder, other], precision=["fp32", "int8"], methods=["auto", "soft"]
    ).complete
    frame = pd.read_parquet(out / "outcomes")
    assert set(CONTRACT.split()) <= set(frame.columns)
    keys = frame[["model", "precision", "method", "pair_id", "k"]]
    assert len(keys.drop_duplicates()) == len(frame) == 2 * 2 * 2 * len(PAIRS) * 3
    assert duckdb.sql(f"SELECT count(*) FROM '{out}/outcomes/*.parquet'").fetchall() == [
        (len(frame),)
    ]
    assert pd.read_parquet(out / "pairs.parquet").pair_id.tolist() == [str(i) for i in range(12)]
    manifest = json.loads((out / "study.json").read_text())
    assert manifest["format_version"] == 3
    assert "transformers" in manifest["libraries"][0]
    for progress in Results.open(out).scan():
        (made_with,) = progress.stored[0].provenance
        assert made_with["device"].startswith("CPU")
        assert made_with["torch"] == metadata.version("torch")
        assert ("% of weights" in made_with.get("quantised", "")) == (
            progress.arm.precision == "int8"
        )


@pytest.mark.slow
def test_running_again_does_only_what_is_missing_or_damaged(run, out, tmp_path):
    run()
    shutil.copytree(out, tmp_path / "undisturbed")
    before = shard_files(out)
    lost, cut, flipped, kept = before
    lost.unlink()
    cut.write_bytes(before[cut][:-9])
    flipped.write_bytes(before[flipped].replace(b"reached_as_text", b"reached_as_test"))
    assert len(load_outcomes(out)) == 3 * 3

    assert run().complete
    assert_same_outcomes(out, tmp_path / "undisturbed")
    assert kept.read_bytes() == before[kept]
    assert len(list(out.glob("damaged/*"))) == 2


def test_a_lost_manifest_costs_no_shard(run, out):
    run()
    before = shard_files(out)
    (out / "study.json").unlink()
    assert run().complete
    assert shard_files(out) == before


@pytest.mark.slow
def test_a_full_disk_damages_nothing_and_the_same_study_resumes(run, out, tmp_path, monkeypatch):
    sync = os.fsync

    def full_after_two_shards(descriptor):
        if len(shard_files(out)) == 2 and any(out.glob("outcomes/.*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_two_shards)
        with pytest.raises(RunError, match="No space left"):
            run()
    assert len(list(out.glob("outcomes/*"))) == 2
    assert run().complete
    run(out=tmp_path / "undisturbed")
    assert_same_outcomes(out, tmp_path / "undisturbed")


@pytest.mark.slow
def test_a_study_grows_by_only_what_is_new(run, out, folder, tmp_path):
    run()
    before = shard_files(out)
    grown = {"models": [folder, tiny.save(tmp_path / "other", seed=1)], "methods": ["auto", "gcg"]}
    assert run(**grown, batch_tokens=100).complete
    assert shard_files(out).items() > before.items()
    run(**grown, out=tmp_path / "at once")
    assert_same_outcomes(out, tmp_path / "at once")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"avoid": True}, "avoid was null and is now true"),
        ({"overlap": False}, "overlap of auto was null and is now false"),
        ({"echo": False}, "echo of auto was true and is now false"),
        ({"shard_size": 4}, "shard_size was 3"),
        ({"bos": True}, "bos was null"),
        ({"methods": {"name": "auto", "patience": 0.5}}, "patience of auto was 0.04"),
    ],
)
def test_a_changed_setting_is_refused_by_name_and_changes_nothing(run, out, change, named):
    run()
    before = shard_files(out), (out / "study.json").read_text()
    with pytest.raises(InputError, match=named):
        run(**change)
    assert (shard_files(out), (out / "study.json").read_text()) == before


@pytest.mark.slow
def test_changed_pairs_and_changed_weights_are_refused(run, tmp_path, pairs_file):
    model = tiny.save(tmp_path / "model")
    run(models=model)
    edited = tmp_path / "edited.csv"
    edited.write_text(pairs_file.read_text().replace("dog", "fox"))
    with pytest.raises(InputError, match="csv, line 5: this pair has changed"):
        run(models=model, pairs=edited)
    with pytest.raises(InputError, match="the revision of"):
        run(models=tiny.save(model, seed=1))


@pytest.mark.slow
def test_a_model_that_cannot_load_is_named_once_and_the_others_run(run, folder, tmp_path, caplog):
    broken = shutil.copytree(folder, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    summary = run(models=[broken, folder])
    assert (summary.missing_shards, summary.complete) == (4, False)
    assert caplog.text.count("cannot be loaded") == 1
    assert run(models=[tiny.save(broken), folder]).complete


def test_a_second_driver_is_turned_away(run, out):
    run()
    with (
        exclusive(Results.open(out).root),
        pytest.raises(InputError, match="Another run is writing"),
    ):
        run()


def test_someone_elses_files_are_not_overwritten(run, out):
    out.mkdir()
    (out / "pairs.parquet").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        run()
    assert (out / "pairs.parquet").read_text() == "mine"


@pytest.mark.slow
def test_the_search_reads_no_column_but_the_pairs(run, out, tmp_path, pairs_file):
    run()
    lines = pairs_file.read_text().splitlines()
    extra = tmp_path / "extra.csv"
    extra.write_text("\n".join([lines[0] + ",best_prompt_ids", *(f"{x},[1]" for x in lines[1:])]))
    run(pairs=extra, out=tmp_path / "other")
    assert rows_of(tmp_path / "other") == rows_of(out)
    assert "best_prompt_ids" in pd.read_parquet(tmp_path / "other" / "pairs.parquet")


@pytest.mark.parametrize(
    ("ids", "cause"), [("[1 0]", "read 'ba', not 'a b'"), ("[0 34]", "hold 34")]
)
def test_another_tokenizers_ids_are_refused(run, out, pairs_file, ids, cause):
    pairs_file.write_text(f"state,state_ids,target\na b,[0 1], c\na b,{ids}, c\n")
    with pytest.raises(InputError, match=f"line 3: the state's ids {cause}.*another tokenizer"):
        run()
    assert not out.exists()


def test_pairs_of_one_state_share_a_shard_where_they_fit(pairs_file):
    pairs_file.write_text("state,target\n" + "".join(f"{state}, x\n" for state in "abacbaddddd"))
    shards = cut_into_shards(read_pairs(str(pairs_file)), (), 4)[1]
    assert shards == [[0, 2, 5], [1, 4, 3], [6, 7, 8, 9], [10]]


def test_the_default_shard_holds_all_targets_of_a_state(pairs_file):
    pairs_file.write_text("state,target\n" + "a, x\nb, x\n" * 75)
    assert [len(rows) for rows in cut_into_shards(read_pairs(str(pairs_file)), (), None)[1]] == [
        75,
        75,
    ]


def test_solve_gives_the_shortest_prompt_found_or_the_closest_miss(folder, model):
    (target,) = tiny.generated(model.network, model.vocabulary.encode("qzab"), 1)
    found = solve("ab", tiny.LETTERS[target], model=folder, gpus_per_worker=0)
    assert found.reached
    assert tiny.generated(model.network, found.prompt_ids + found.state_ids, 1) == [target]
    missed = solve("ab", "qjqjqj", model=folder, method="gcg", lengths=[2], budget=40)
    assert (missed.status, missed.k) == ("not_found", 2)
    with pytest.raises(InputError, match="positions"):
        solve("a" * 60, "b", model=folder)
