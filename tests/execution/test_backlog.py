from types import SimpleNamespace

import pytest

from pipeline.core.errors import RunError, ShortageError
from pipeline.execution.backlog import Backlog
from pipeline.execution.unit import UnitId, UnitResult


def backlog(shards, retries=2, models="m", size=4):
    keys = [UnitId(arm, number) for arm in range(len(models)) for number in range(shards)]
    source = SimpleNamespace(
        model_of=lambda key: (models[key.arm], "fp32"),
        name_of=lambda key: f"Shard {key.shard}",
        units_of=lambda key: [
            key._replace(rows=tuple(range(key.shard * size, (key.shard + 1) * size)))
        ],
        build=lambda key, failure: SimpleNamespace(id=key, failure=failure),
    )
    return Backlog(source, keys, retries)


def work_through(work, poison, harm):
    """Each input's failure or None, for those that get rows, and how often harm was done."""
    rows, harmed = {}, 0
    while work:
        for shard in work.take(1):
            if not shard.failure and poison & set(shard.id.rows):
                harm(work, shard.id)
                harmed += 1
            else:
                rows |= dict.fromkeys(shard.id.rows, shard.failure)
                work.ended(shard.id, UnitResult({}, {}))
    return rows, harmed


def kills(work, key):
    work.lost(key, "the worker died")


def raises(work, key):
    work.ended(key, KeyError("layer"))


@pytest.mark.parametrize(("harm", "words"), [(kills, "worker died"), (raises, "KeyError")])
@pytest.mark.parametrize("poison", [{0}, {1, 2, 9}, {0, 1, 2, 3}])
def test_an_input_that_fails_alone_is_the_only_one_with_error_rows(poison, harm, words):
    rows, _ = work_through(backlog(3), poison, harm)
    assert rows.keys() == set(range(12))
    assert {row for row, failure in rows.items() if failure} == poison
    assert words in rows[min(poison)]


def test_where_every_input_fails_none_is_blamed_and_the_tries_are_bounded(caplog):
    rows, harmed = work_through(backlog(2, size=50), set(range(100)), kills)
    assert (rows, harmed) == ({}, 2 * (3 + 8 * 2))
    assert "fails on every input" in caplog.text


def test_a_shortage_of_memory_never_becomes_an_error_row(caplog):
    rows, harmed = work_through(
        backlog(2), {0}, lambda w, key: w.ended(key, ShortageError("Full."))
    )
    assert (rows, harmed) == (dict.fromkeys(range(4, 8)), 3)
    assert "was lost 3 times" in caplog.text


def test_a_part_that_was_lost_twice_shares_no_worker():
    work = backlog(3)
    for _ in range(2):
        first, second = work.take(2)
        work.put_back(second.id)
        kills(work, first.id)
    assert work.take(3, held=[second.id]) == []
    assert [shard.id for shard in work.take(3)] == [first.id]
    assert work.take(3, held=[first.id]) == []
    assert len(work.take(3)) == 2


def test_a_fault_that_every_shard_meets_is_told_once(caplog):
    work = backlog(3)
    for shard in work.take(3):
        work.failed(shard.id, RunError("The method yields nothing."))
    assert caplog.messages == ["The method yields nothing."]


def test_shards_that_are_taken_together_are_of_one_model():
    work = backlog(2, models="mn")
    assert [[shard.id.arm for shard in work.take(3)] for _ in range(2)] == [[0, 0], [1, 1]]
