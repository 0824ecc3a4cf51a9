"""The same command with more budget, lengths or pairs does only the new work."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import duckdb
import pandas as pd
import pytest

from pipeline import InputError, Study, load_outcomes, load_study, run_study
from pipeline.execution import worker
from pipeline.store import writer
from pipeline.store.results import Results
from pipeline.workflows.study import sharding
from pipeline.workflows.study.estimate import estimate
from pipeline.workflows.units import StoredUnits
from tests import tiny
from tests.rows import assert_no_worse, assert_same_outcomes, keyed, rows_of, shard_files

pytestmark = pytest.mark.slow

ROWS = [(s, t) for s in ("the cat ", "a dog ", "so ") for t in ("a", "e", "B", "qj", "o", "tt")]
FIXTURES = Path(__file__).parents[2] / "fixtures"


def named(rows):
    return [{"id": f"{s}/{t}", "state": s, "target": t, "note": len(t)} for s, t in rows]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def study(settings_of):
    usual = {"pairs": named(ROWS), "budget": 12, "shard_size": 6}
    return lambda **changes: Study(**settings_of(**usual | changes))


@pytest.fixture
def run(study):
    return lambda **changes: run_study(study(**changes))


def spent(rows):
    totals = Counter()
    for (*_, pair_id, _), row in rows.items():
        totals[pair_id] += row["passes"]
    return totals


@pytest.mark.parametrize("method", ["auto", "gcg", "soft", "project", "random", "exhaustive"])
def test_a_larger_budget_goes_on_from_the_stored_rows(run, study, out, model, method):
    (unprompted,) = tiny.generated(model.network, model.vocabulary.encode("we "), 1)
    settings = {"methods": method, "pairs": named([*ROWS[1:], ("we ", tiny.LETTERS[unprompted])])}
    run(**settings)
    before = keyed(out)
    (price,) = estimate(study(**settings, budget=90))
    assert run(**settings, budget=90).complete
    after = keyed(out)
    assert_no_worse(before, after)
    assert after.keys() == before.keys()
    assert sum(r["reached"] for r in after.values()) > sum(r["reached"] for r in before.values())
    more = spent(after) - spent(before)
    assert max(spent(after).values()) <= 90 + 1e-6
    assert 0 < more.total() <= price.most_passes
    settled = {key[3] for key, row in before.items() if row["k"] == 1 and row["reached"]}
    assert settled and settled.isdisjoint(more)
    assert price.pairs_left == len(ROWS) - len(settled)
    for row in load_outcomes(out).to_pandas().itertuples():
        if row.reached and row.prompt_kind == "tokens":
            given = [*row.prompt_ids, *row.state_ids]
            assert tiny.generated(model.network, given, len(row.target)) == list(row.target_ids)

    files = shard_files(out)
    for budget in (90, 12):
        assert run(**settings, budget=budget).complete
        assert shard_files(out) == files
    steps = json.loads((out / "study.json").read_text())["arms"][0]["steps"]
    assert [step["budget"] for step in steps] == [12, 90]


@pytest.mark.parametrize("method", ["exhaustive", "greedy"])
def test_a_sweep_goes_on_where_it_stopped(run, out, tmp_path, method):
    settings = {"methods": method, "lengths": [1, 2], "pairs": named([("so ", "qj")])}
    for budget in (25, 50, 600, 1200):
        run(budget=budget, **settings)
    run(budget=1200, out=tmp_path / "at once", **settings)
    ours, theirs = keyed(out), keyed(tmp_path / "at once")
    for key, row in theirs.items():
        assert (ours[key]["status"], ours[key]["prompt"]) == (row["status"], row["prompt"])
    assert spent(ours).total() <= spent(theirs).total() + 8


def test_a_search_goes_on_from_its_closest_miss(run, out):
    settings = {"methods": {"name": "gcg", "candidates": 1}, "lengths": [6]}
    settings["pairs"] = named([("so ", "qjqj")])
    run(budget=200, **settings)
    before = rows_of(out)[1]
    run(budget=205, **settings, trace=True)
    trace = Results.open(out).tables()["traces"].to_table().to_pylist()
    assert trace[0]["margin"] == pytest.approx(before["margin"], abs=1e-3)


def test_more_lengths_are_searched_even_if_the_budget_was_spent(run, out):
    run(methods="random", lengths=[1], budget=40)
    before = keyed(out)
    assert run(methods="random", lengths=[2, 5], budget=40).complete
    after = keyed(out)
    assert_no_worse(before, after)
    assert len(after) == len(ROWS) * 4
    for key, row in after.items():
        if row["k"] == 2:
            assert (row["passes"] > 0) != before[*key[:-1], 1]["reached"]
    assert sum(
        row["reached"] - before[*key[:-1], 1]["reached"]
        for key, row in after.items()
        if row["k"] == 5
    )


@pytest.mark.parametrize("with_ids", [True, False])
def test_more_pairs_in_any_order_add_only_their_own_shards(run, out, with_ids):
    def table(rows):
        return pd.DataFrame(named(rows)).drop(columns=[] if with_ids else ["id"])

    twice = [] if with_ids else ROWS[:1]
    first, second = ROWS[:8] + twice, ROWS[:14] + 2 * twice
    run(pairs=table(first))
    for rows in (second, ROWS + 2 * twice):
        files, before = shard_files(out), keyed(out)
        assert run(pairs=table(random.Random(0).sample(rows, len(rows)))).complete
        assert shard_files(out).items() > files.items()
        after = keyed(out)
        assert len(after) == 3 * len(rows) and after.items() >= before.items()
    stored = pd.read_parquet(out / "pairs.parquet").set_index("pair_id")
    for row in after.values():
        own = stored.loc[row["pair_id"]]
        assert (own.state, own.target, own.note) == (row["state"], row["target"], len(own.target))

    files = shard_files(out)
    (out / "study.json").unlink()
    assert run(pairs=table(first)).complete
    assert (shard_files(out), len(pd.read_parquet(out / "pairs.parquet"))) == (files, len(stored))
    with pytest.raises(InputError, match="row 2: this pair has changed"):
        edited = table(rows)
        edited.loc[1, "target"] = "z"
        run(pairs=edited)


def test_a_file_of_other_pairs_is_refused(run):
    run(pairs=named(ROWS[:3]))
    with pytest.raises(InputError, match="none of their ids"):
        run(pairs=named(ROWS[3:]))


def test_each_arm_keeps_its_own_depth(run, out, reach):
    run(methods=["auto", "random"], pairs=named(ROWS[:6]))
    run(methods="auto", budget=20, lengths=[2])
    arms = {progress.arm.method: progress for progress in Results.open(out).scan()}
    assert [(a.arm.budget, a.arm.lengths, a.tally.inputs) for a in arms.values()] == [
        (20, (1, 2, 3), 18),
        (12, (1, 3), 6),
    ]
    assert reach("status", out).status == 0
    assert run(methods=["auto", "random"]).complete
    assert len(keyed(out)) == 18 * (4 + 3)


def stop_after(monkeypatch, owner, name, calls):
    original, seen = getattr(owner, name), []

    def stopping(*arguments, **options):
        if len(seen) == calls:
            raise KeyboardInterrupt
        seen.append(original(*arguments, **options))

    monkeypatch.setattr(owner, name, stopping)


def test_a_step_that_was_only_begun_can_be_taken_back(run, out, monkeypatch, reach):
    run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, StoredUnits, "commit", 1)
        run(budget=50)
    assert reach("status", out).status == 1
    files = shard_files(out)
    assert run().complete
    assert shard_files(out) == files


def test_stopped_at_any_write_a_deepening_reads_whole_and_ends_the_same(
    run, out, tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(sharding._OPERATIONS_IN_A_UNIT, False, 1)  # a part for each state
    first = {"pairs": named(ROWS[::3]), "shard_size": 4}
    deeper = {
        "pairs": named(ROWS[:0:-3] + ROWS[::3]),
        "shard_size": 4,
        "lengths": [2],
        "budget": 25,
    }
    for folder in (out, tmp_path / "undisturbed"):
        run(**first, out=folder)
    run(**deeper, out=tmp_path / "undisturbed")
    for writes in (0, 1, 2, 3, 3, 3, 4):
        before = keyed(out)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop_after(patch, writer, "write", writes)
            run(**deeper)
        assert_no_worse(before, keyed(out))
        assert "pairs" in Results.open(out).tables()
    assert run(**deeper).complete
    assert_same_outcomes(out, tmp_path / "undisturbed")


def test_a_long_search_is_saved_as_it_goes_and_resumes_from_there(run, out, monkeypatch, reach):
    settings = {"methods": "gcg", "pairs": named(ROWS[:6]), "budget": 300}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(worker, "_SAVE_EVERY", 0)
        patch.setattr(worker, "_TELL_EVERY", 0)
        stop_after(patch, StoredUnits, "commit", 25)
        run(**settings)
    before = keyed(out)
    assert 20 < max(spent(before).values()) < 250
    assert reach("status", out).status == 1
    assert run(**settings).complete
    after = keyed(out)
    assert_no_worse(before, after)
    assert 250 < max(spent(after).values()) <= 300
    assert all(row["reached_as_text"] is not None for row in after.values())


def test_traces_go_on_too(run, out):
    for budget in (20, 200):
        run(methods="gcg", budget=budget, trace=True, pairs=named([("so ", "qjqj")]), lengths=[3])
    points = [p for p in Results.open(out).tables()["traces"].to_table().to_pylist() if p["k"]]
    passes, losses = ([point[name] for point in points] for name in ("passes", "loss"))
    assert passes[0] < 20 < passes[-1]
    assert (passes, losses) == (sorted(passes), sorted(losses, reverse=True))


def test_error_rows_are_tried_again_only_when_asked(run, out, monkeypatch):
    settings = {"methods": "tests.methods.own_methods:Fragile", "budget": 30}
    monkeypatch.setenv("POISON", "raises")
    assert run(**settings).failed_pairs == 3
    monkeypatch.delenv("POISON")
    before = keyed(out)
    assert run(**settings).failed_pairs == 3
    assert run(**settings, retry_errors=True).complete
    after = keyed(out)
    assert {key for key in after if after[key] != before[key]} == {
        key for key, row in before.items() if row["status"] == "error"
    }


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_released_study_deepens_and_plain_readers_still_read_it(
    tmp_path, monkeypatch, reach, version
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / "copy"))
    before, columns = keyed("results"), list(pd.read_parquet("results/outcomes").columns)
    stored = load_study("study.yaml")
    pairs = pd.read_csv(stored.pairs, keep_default_na=False)
    more = pd.concat([pairs, pairs[:1].assign(state="a new one ")])
    if "id" in more:
        more.iloc[-1, more.columns.get_loc("id")] = "new"
    changes = {"budget": 1300, "lengths": [3], "pairs": more, "report": False, "out": "results"}
    assert not run_study(load_study("study.yaml", **changes)).missing_shards
    after = keyed("results")
    assert_no_worse(before, after)
    assert any(row["k"] == 3 and row["state"] == "a new one " for row in after.values())
    plain = duckdb.sql("FROM 'results/outcomes/*.parquet'").to_arrow_table()
    assert (len(plain), plain.column_names) == (len(after), columns)
    assert len(pd.read_parquet("results/outcomes")) == len(after)
    assert "method version 5" in reach("status", "results").out
