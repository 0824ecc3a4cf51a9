"""The advice for a damaged study.json, followed."""

import pytest

from pipeline import InputError
from pipeline.core.files import StoragePath
from pipeline.store.arm import Arm
from pipeline.store.manifest import Manifest
from pipeline.store.results import Results
from pipeline.store.writer import Writer
from tests.rows import shard_files


def register(folder, *arms):
    Writer(Results(StoragePath.of(folder)), Manifest(arms=arms), {}).register()


def changed(arm, **changes):
    return Arm(**arm.model_dump() | changes)


def complete_arms(folder):
    return {each.arm.stem for each in Results.open(folder).scan() if not each.missing}


@pytest.mark.parametrize("again", range(3))
def test_any_one_command_brings_back_every_arm(driver, out, reach, again):
    drivers = [driver(), driver(model="added"), driver(method="gcg")]
    for each in drivers:
        each.run()
    probe = changed(drivers[0].arm, table="lens", shared={}, shards=1, inputs=2)
    writer = Writer(drivers[0].results, Manifest(arms=[probe]), {})
    writer.register()
    writer.commit(probe, 0, drivers[0].rows(0).rename_columns({"pair_id": "text_id"}))
    before = complete_arms(out)
    assert len(before) == 4

    (out / "study.json").write_text('{"format_ver')
    (out / "pairs.parquet").write_text("junk")
    ending = reach("status", out)
    assert (ending.status, "delete it and run" in ending.err) == (2, True)
    (out / "study.json").unlink()
    assert drivers[again].run().complete
    assert (drivers[again].done, complete_arms(out)) == ([], before)


def test_recovered_arms_still_refuse_other_settings(driver, out):
    driver().run()
    (out / "study.json").unlink()
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        driver(model="added", seed=1).run()
    assert not (out / "study.json").exists()


def test_someone_elses_parquet_files_are_refused(driver, out):
    (out / "outcomes").mkdir(parents=True)
    (out / "outcomes" / "part-0.parquet").write_text("mine")
    with pytest.raises(InputError, match="that this study did not write"):
        driver().run()


def test_old_arms_come_back_command_by_command_and_are_named_until_then(old, caplog):
    first, *added = Results.open(old).manifest().arms
    (old / "study.json").unlink()
    register(old, first)
    assert "outcomes of soft on model in fp32" in caplog.text
    assert "encode of steps=5 on model in fp32" in caplog.text
    for arm in added:
        register(old, arm)
    assert complete_arms(old) == {arm.stem for arm in (first, *added)}


def test_old_files_that_are_not_listed_admit_no_arm_that_may_differ_from_them(old):
    auto, soft, *_ = Results.open(old).manifest().arms
    (old / "study.json").unlink()
    with pytest.raises(InputError, match="First run the command that did"):
        register(old, changed(auto, model="new"))
    register(old, auto)
    with pytest.raises(InputError, match="holds outcomes of soft"):
        register(old, changed(soft, settings={"budget": 1}))


@pytest.mark.slow
def test_the_command_that_added_a_method_to_an_old_study_keeps_its_shards(old, reach):
    before = shard_files(old)
    (old / "study.json").unlink()
    ending = reach("run", old.parent / "study.yaml", "--method=soft", "--out", old, "--no-report")
    assert "2 of 2 shards" in ending.out
    assert shard_files(old) == before
