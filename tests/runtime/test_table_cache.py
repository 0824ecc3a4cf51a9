"""Whatever the cache holds, a study gives the same rows."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from pipeline import Study, load_outcomes, run_study
from pipeline.core.digests import cache_folder
from pipeline.engine.attention_table import TableBuilder
from pipeline.runtime import table_cache
from pipeline.runtime.table_cache import CachedTable
from tests import tiny


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REACH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def study(settings_of, tmp_path, monkeypatch):
    """Runs a new study, and gives its rows and whether it built a table."""
    numbers, build, builds = count(), TableBuilder.build, []
    monkeypatch.setattr(TableBuilder, "build", lambda self: builds.append(1) or build(self))

    def run(**changes):
        builds.clear()
        out, method = tmp_path / f"out{next(numbers)}", {"name": "auto", "ranking": "attention"}
        run_study(Study(**settings_of(out=out, methods=[method], budget=60, **changes)))
        return load_outcomes(out).drop_columns("seconds").to_pylist(), bool(builds)

    return run


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 64
    path.write_bytes(data)


def put_a_file_in_place_of_the_folder(path):
    shutil.rmtree(path.parent)
    path.parent.write_text("so that nothing can be written there, even by root")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "is_mended"),
    [
        (os.remove, True),
        (flip_a_bit, True),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), True),
        (lambda path: path.write_bytes(b""), True),
        (put_a_file_in_place_of_the_folder, False),
    ],
)
def test_a_missing_damaged_or_unwritable_cache_changes_no_row(study, damage, is_mended):
    rows, built = study()
    assert built
    assert study() == (rows, False)
    damage(*cache_folder("attention-tables").iterdir())
    assert study() == (rows, True)
    assert study() == (rows, not is_mended)


@pytest.mark.slow
def test_other_weights_precisions_and_contexts_get_tables_of_their_own(study, tmp_path):
    own = [tiny.save(tmp_path / "model")]
    assert study(models=own)[1]
    assert not study(models=own, ban=["a"], echo=False)[1]
    assert study(models=own, precision="fp16")[1]
    assert study(models=own, position="after")[1]
    tiny.save(tmp_path / "model", seed=1)
    assert study(models=own)[1]


@pytest.mark.slow
def test_a_model_in_memory_is_not_cached(study):
    assert study(models=[tiny.network()], tokenizer=tiny.tokenizer())[1]
    assert not cache_folder("attention-tables").exists()


def test_another_models_file_is_not_taken_for_this_ones():
    CachedTable("one").save({"rows": torch.ones(3)})
    (path,) = cache_folder("attention-tables").iterdir()
    path.rename(CachedTable("other")._path)
    assert CachedTable("other").load() is None


def test_the_tables_that_were_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setattr(table_cache, "MOST_BYTES", 14_000)
    for age, name in enumerate("abc"):
        CachedTable(name).save({"rows": torch.ones(1000)})
        os.utime(CachedTable(name)._path, (age, age))
    CachedTable("a").load()
    CachedTable("d").save({"rows": torch.ones(1000)})
    assert [name for name in "abcd" if CachedTable(name).load()] == ["a", "c", "d"]


def test_workers_that_save_one_table_at_once_leave_it_whole():
    rows = torch.arange(10.0**5)

    def save_and_load(_):
        CachedTable("one").save({"rows": rows})
        return CachedTable("one").load()["rows"].equal(rows)

    with ThreadPoolExecutor(4) as workers:
        assert all(workers.map(save_and_load, range(16)))
    assert len(list(cache_folder("attention-tables").iterdir())) == 1


def test_the_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("REACH_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert str(cache_folder("attention-tables")) == "/caches/llm-reachability/attention-tables"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder("attention-tables") == tmp_path / ".cache/llm-reachability/attention-tables"
