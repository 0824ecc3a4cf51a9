"""The rules of deepening, over random sequences of steps and on the studies that dac0afe stored."""

import logging
import random
import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest

from pipeline import InputError, Study, load_study, run_study
from pipeline.analysis.query import query
from pipeline.execution import worker
from pipeline.report.wording import budget_of
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.progress import of_kind
from pipeline.store.results import Results
from pipeline.workflows.study.estimate import estimate
from pipeline.workflows.units import StoredUnits
from tests import tiny
from tests.rows import assert_no_worse, keyed, shard_files

pytestmark = pytest.mark.slow

FRAGILE = "tests.methods.own_methods:Fragile"  # which POISON makes raise for the target qj
PAIRS = [
    {"id": f"{state}/{target}", "state": state, "target": target}
    for state in ("the cat ", "so ", "we ran ")
    for target in ("e", "qj", "tBt")
]


def spent(rows):
    totals = Counter()
    for key, row in rows.items():
        totals[key[:-1]] += row["passes"]
    return totals


def stored(out):
    return keyed(out) if list(out.glob("outcomes/*")) else {}


def run_until(study, commits, monkeypatch, second=None):
    """Saves at every turn, and stops after so many commits. A `second` study then tries to run."""
    commit, seen = StoredUnits.commit, []

    def stopping(*arguments):
        if len(seen) == commits:
            if second:
                with pytest.raises(InputError, match="Another run is writing"):
                    run_study(second)
            raise KeyboardInterrupt
        seen.append(commit(*arguments))

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(StoredUnits, "commit", stopping)
        patch.setattr(worker, "_SAVE_EVERY", 0)
        patch.setattr(worker, "_TELL_EVERY", 0)
        run_study(study)


def random_step(rng):
    weight = rng.choice([{}, {"weight": 2}, {"weight": 0.5}, {"weight": "much"}, {"note": "a"}])
    return {
        "budget": rng.choice([16, 30, 70]),
        "lengths": rng.sample([1, 2, 3, 5, 5, tiny.CONTEXT], rng.randint(1, 2)),
        "pairs": [pair | weight for pair in PAIRS[:1] + rng.sample(PAIRS[1:], rng.randint(1, 5))],
        "methods": rng.sample(["auto", "exhaustive", FRAGILE], rng.randint(1, 2)),
        "retry_errors": rng.random() < 0.3,
    }


def follow_up_at_random(reach, out, rng):
    """Whatever the follow-ups' views then show is about the study as it stands."""
    command = rng.choice([("calibrate", "--states", 1), ("transfer", "--precision", "bf16"), ()])
    if command:
        reach(command[0], out, *command[1:], "--workers", 0, "--no-report")
    results = Results.open(out)
    if (out / "transfer").exists():
        cells = query(results, "FROM transfer_matrix WHERE pairs NOT NULL").to_pylist()
        assert cells or command[:1] != ("transfer",)
        for cell in cells:
            own = "SELECT DISTINCT pair_id, prompt_ids FROM {} "
            own += f"method = '{cell['method']}' ORDER BY ALL"
            found = query(results, own.format("outcomes WHERE reached AND prompt_length > 0 AND"))
            assert query(results, own.format("transfer WHERE")).to_pylist() == found.to_pylist()
    if (out / "calibration").exists():
        drawn = max(each.rows for arm in results.manifest().arms for each in arm.samples)
        later = set(results.pair_ids()[drawn:])
        for row in query(results, "FROM miss_rate WHERE true_epsilon NOT NULL").to_pylist():
            own = {key[3] for key in keyed(out) if key[2] == row["method"]}
            assert own.isdisjoint(later) or "exhaustive" in {key[2] for key in keyed(out)}


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_steps_loses_anything(settings_of, tmp_path, monkeypatch, reach, seed):
    if seed % 2:  # as on an object store
        monkeypatch.setattr("pipeline.store.lock._lock", lambda *_: False)
    rng, out, cells, budgets = random.Random(seed), tmp_path / "out", set(), []
    for _ in range(6):
        step, before, files = random_step(rng), stored(out), shard_files(out)
        step["methods"] = [
            {"name": name, "max_prompts": 10**99} if name == "exhaustive" else name
            for name in step["methods"]
        ]
        study = Study(**settings_of(**step, shard_size=2))
        monkeypatch.setenv("POISON", rng.choice(["", "raises"]))
        prices, is_stopped = estimate(study), rng.random() < 0.35
        if is_stopped:
            second = study.model_copy(update={"budget": 500})
            run_until(study, rng.randint(1, 12), monkeypatch, second)
        else:
            assert not run_study(study).missing_shards
            again = estimate(study.model_copy(update={"retry_errors": False}))
            assert [(each.shards_left, each.most_passes) for each in again] == [(0, 0)] * len(again)
        after = stored(out)
        budgets.append(step["budget"])

        if after:
            follow_up_at_random(reach, out, rng)
        assert stored(out) == after
        assert_no_worse(before, after)
        for key, row in after.items():
            assert before.get(key, {}).get("status", "error") == "error" or row["status"] != "error"
            is_poisoned = row["method"] == FRAGILE and row["target"] == "qj" and row["k"] > 0
            assert not row["error"] or is_poisoned or row["k"] == tiny.CONTEXT

        cells |= {(pair["id"], name) for pair in step["pairs"] for name in pair}
        table = pd.read_parquet(out / "pairs.parquet").set_index("pair_id")
        assert all(pd.notna(table.at[row, name]) for row, name in cells if name != "id")

        more = {key: n for key, n in (spent(after) - spent(before)).items() if n > 1e-6}
        assert len(more) <= sum(each.pairs_left for each in prices)
        assert sum(more.values()) <= sum(each.most_passes for each in prices) + 1
        written = sum(files.get(path) != data for path, data in shard_files(out).items())
        assert is_stopped or written <= sum(each.shards_left for each in prices)

        for progress in of_kind(Results.open(out).scan(), OUTCOMES):
            stated = max(map(int, re.findall(r"\d+", budget_of(progress, "a pair"))))
            own = [n for key, n in spent(after).items() if key[2] == progress.arm.method]
            most = max(own, default=0)
            assert most - 1e-6 <= stated <= max(*budgets, most + 1)


@pytest.fixture
def run(settings_of):
    return lambda **changes: run_study(Study(**settings_of(**{"pairs": PAIRS} | changes)))


def test_a_length_that_does_not_fit_keeps_no_other_from_being_searched(run, tmp_path):
    assert run(lengths=[2, 45], budget=12).failed_pairs
    before = keyed(tmp_path / "out")
    assert {row["k"] for row in before.values() if row["error"]} == {45}
    run(lengths=[2], budget=60)
    assert max(spent(keyed(tmp_path / "out")).values()) > 50


def test_a_new_length_gets_its_share_and_the_old_one_nothing(run, tmp_path):
    run(lengths=[6], budget=60, pairs=PAIRS[2::3])
    before = keyed(tmp_path / "out")
    run(lengths=[1], budget=60, pairs=PAIRS[2::3])
    after, missed = (
        keyed(tmp_path / "out"),
        [k for k, r in before.items() if k[-1] and not r["reached"]],
    )
    assert missed
    for key in missed:
        assert after[key]["passes"] == before[key]["passes"]
        assert after[*key[:-1], 1]["passes"] >= 25


def test_a_sweep_that_ends_at_a_new_length_goes_on_at_the_old_one(run, tmp_path):
    settings = {"methods": "exhaustive", "pairs": PAIRS[2:3]}
    for lengths, budget in ([2], 100), ([1], 100), ([2], 2000):
        run(lengths=lengths, budget=budget, **settings)
    assert {row["status"] for row in keyed(tmp_path / "out").values()} == {"unreachable"}


def test_an_added_length_was_reached_when_so_short_a_prompt_first_held(run, tmp_path):
    pairs = [{"state": "so ", "target": letter} for letter in tiny.LETTERS]
    run(pairs=pairs, lengths=[9], budget=150, methods="random", shard_size=1)
    run(pairs=pairs, lengths=[8], budget=150, methods="random", shard_size=1)
    rows = keyed(tmp_path / "out")
    pruned = [(row, rows[*key[:-1], 9]) for key, row in rows.items() if key[-1] == 8]
    pruned = [(a, b) for a, b in pruned if a["reached"] and a["prompt_length"] and not a["passes"]]
    assert pruned and all(a["passes_to_reach"] > b["passes_to_reach"] for a, b in pruned)


def test_added_pairs_that_were_never_begun_are_taken_back_and_can_return(
    run, settings_of, tmp_path, monkeypatch, reach
):
    out = tmp_path / "out"
    run(pairs=PAIRS[:3])
    run_until(Study(**settings_of(pairs=PAIRS, budget=30)), 0, monkeypatch)
    files = shard_files(out)
    assert run(pairs=PAIRS[:3]).complete and reach("status", out).status == 0
    assert shard_files(out) == files
    assert run(pairs=PAIRS[:4]).complete and len(keyed(out)) == 4 * 3
    assert run().complete and len(keyed(out)) == len(PAIRS) * 3


def test_the_report_gives_the_budget_of_a_step_that_was_taken_back(
    run, settings_of, tmp_path, monkeypatch, reach
):
    monkeypatch.setattr("pipeline.report.drawing.render", lambda chart: {"png": b""})
    run(budget=12)
    commit = StoredUnits.commit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoredUnits, "commit", lambda *a: commit(*a) or _interrupt())
        run(budget=90)
    assert run(budget=12, report=True).complete
    assert "12 passes a pair, and for some up to 90" in (tmp_path / "out/report.html").read_text()
    assert "12 to 90" in reach("status", tmp_path / "out").out


def _interrupt():
    raise KeyboardInterrupt


def test_the_plan_is_made_under_the_lock(run, tmp_path):
    run(pairs=PAIRS[:4])
    refusals = []

    class SecondDriver(logging.Handler):
        def emit(self, record):
            if "no longer given" in record.getMessage() and not refusals:
                with pytest.raises(InputError, match="Another run") as refusal:
                    run()
                refusals.append(refusal)

    logging.getLogger("pipeline").addHandler(handler := SecondDriver())
    try:
        assert run(pairs=PAIRS[1:5]).complete
    finally:
        logging.getLogger("pipeline").removeHandler(handler)
    assert refusals


@pytest.mark.parametrize("method", ["exhaustive", "greedy"])
def test_a_sweep_is_run_and_priced_once_for_all_targets_of_a_state(settings_of, tmp_path, method):
    pairs = [{"state": "so ", "target": letter} for letter in tiny.LETTERS[:20]]
    study = Study(
        **settings_of(pairs=pairs, methods=method, lengths=[1], budget=None, shard_size=None)
    )
    (price,), (alone,) = estimate(study), estimate(study.model_copy(update={"pairs": pairs[:1]}))
    assert price.most_passes == 20 * alone.most_passes - 19 * tiny.SPECIAL
    run_study(study)
    # One sweep, and for each pair the replays of no prompt and of its best one.
    assert spent(keyed(tmp_path / "out")).total() <= tiny.SPECIAL + 2 * 20 + 1e-6


@pytest.mark.parametrize("name", ["deepened", "stopped"])
def test_a_study_of_several_steps_by_dac0afe_opens_resumes_and_deepens(
    tmp_path, monkeypatch, reach, name
):
    fixture = Path(__file__).parents[2] / "fixtures" / "version_2_steps"
    monkeypatch.chdir(shutil.copytree(fixture, tmp_path / "copy"))
    before, files = keyed(name), shard_files(Path(name))
    assert reach("status", name).status == (name == "stopped")
    replays = reach("verify", name)
    assert replays.status == 0 and "do not" not in replays.err and "(100.0%)" in replays.err
    assert run_study(load_study(f"{name}.yaml", report=False)).complete
    assert (shard_files(Path(name)) == files) == (name == "deepened")
    resumed = keyed(name)
    assert_no_worse(before, resumed)
    assert run_study(load_study(f"{name}.yaml", report=False, budget=400, lengths=[6])).complete
    assert_no_worse(resumed, keyed(name))
    assert len(keyed(name)) == len(resumed) * 5 // 4
    assert spent(keyed(name)).total() > spent(resumed).total()
