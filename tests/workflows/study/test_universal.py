"""One prompt for many pairs."""

import re
from itertools import product

import pandas as pd
import pytest
import torch

from pipeline import InputError, Study, run_study
from pipeline.core.records import Pair
from pipeline.execution import worker
from pipeline.methods import adc
from pipeline.search.universal import split_by_state
from pipeline.store.results import Results
from pipeline.workflows.units import StoredUnits
from tests import tiny

pytestmark = pytest.mark.slow

STATES = [a + b + " " for a, b in product("abcdef", "wxy")]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(settings_of, out):
    def run(target="o", **changes):
        pairs = [{"state": state, "target": target, "others": ["k"]} for state in STATES]
        usual = {"pairs": pairs, "holdout": 0.3, "budget": 900, "shard_size": None}
        summary = run_study(Study(**settings_of(**usual | {"position": "after"} | changes)))
        return summary, pd.read_parquet(out / "universal")

    return run


def said(model, row, prompt):
    """After the state and then the prompt, which is tokens or vectors."""
    embed = model.network.get_input_embeddings()
    vectors = torch.tensor(prompt) if row.prompt_kind == "embeddings" else None
    if vectors is None or not len(prompt):
        return tiny.generated(model.network, [*row.state_ids, *prompt], 1)
    whole = torch.cat([embed(torch.tensor(row.state_ids)), vectors])[None]
    return tiny.generated(model.network, [0] * whole.shape[1], 1, whole)


@pytest.mark.parametrize("method", ["auto", "gcg", "soft", "pez"])
def test_one_prompt_is_found_on_some_states_and_replayed_on_all(run, model, method):
    summary, rows = run(methods=method, lengths=[3])
    assert summary.complete
    assert len(rows) == 2 * len(STATES) and not rows.duplicated(["k", "pair_id"]).any()
    assert rows[rows.k == 3].split.value_counts().to_dict() == {"train": 13, "test": 5}
    shares = rows.groupby(["split", "k"]).reached.mean()
    assert shares["train", 3] > shares["train", 0] and shares["test", 3] > shares["test", 0]
    for k, own in rows.groupby("k"):
        assert own.passes.sum() <= 900 + 1e-6
        vectors = [list(map(list, each)) for each in own.prompt_embeddings.dropna()]
        (prompt,) = vectors or {tuple(ids) for ids in own.prompt_ids.dropna()} or [[]]
        assert len(prompt) == k
        for row in own.itertuples():
            assert row.reached == (said(model, row, prompt) == list(row.target_ids))


def test_held_out_states_never_steer_the_search(run, out, tmp_path, settings_of):
    _, rows = run(lengths=[2], budget=400)
    held = set(rows[rows.split == "test"].state)
    pairs = [{"state": state, "target": "q" if state in held else "o"} for state in STATES]
    run(lengths=[2], budget=400, pairs=pairs, out=tmp_path / "other")
    other = pd.read_parquet(tmp_path / "other" / "universal")
    assert set(other[other.k == 2].prompt) == set(rows[rows.k == 2].prompt)


def test_the_split_is_by_state_and_from_the_seed():
    pairs = [Pair(f"{s}{t}", s, t) for s in STATES for t in "ab"]
    splits = [split_by_state(pairs[::step], 0.5, seed) for seed, step in ((0, 1), (0, -1), (1, 1))]
    held = [{pair.state for pair in test} for _, test in splits]
    assert len(held[0]) == 9 and held[0] == held[1] != held[2]
    assert held[0].isdisjoint(pair.state for pair in splits[0][0])
    with pytest.raises(InputError, match="one state"):
        split_by_state(pairs[:2], 0.3, 0)


def test_it_resumes_and_deepens(run, out, reach):
    settings = {"target": "q", "position": "before"}
    _, before = run(lengths=[2], budget=150, **settings)
    (file,) = (out / "universal").iterdir()
    stored = file.read_bytes()
    run(lengths=[2], budget=150, **settings)
    assert file.read_bytes() == stored

    summary, wider = run(lengths=[1], budget=150, **settings)
    assert summary.complete and set(wider.k) == {0, 1, 2}
    assert wider[wider.k == 2].margin.tolist() == before[before.k == 2].margin.tolist()

    _, deeper = run(lengths=[2], budget=700, **settings)
    costs = deeper.groupby("k").passes.sum()
    assert costs[0] == pytest.approx(len(STATES), abs=3) and 150 < costs[2] <= 700
    old, new = (r[(r.k == 2) & (r.split == "train")].reached.sum() for r in (before, deeper))
    assert new >= old
    held_out = deeper[(deeper.k == 2) & (deeper.split == "test")].reached.mean()
    assert re.search(rf"auto +2 +\S+ +{held_out:.4g} ", reach("status", out).out)
    assert reach("verify", out).status == 0
    with pytest.raises(InputError, match="for other pairs"):
        run(target="e", position="before")


def test_a_long_search_is_saved_as_it_goes(run, monkeypatch):
    monkeypatch.setattr(worker, "_SAVE_EVERY", 0)
    monkeypatch.setattr(worker, "_TELL_EVERY", 0)
    commit, marks = StoredUnits.commit, []
    monkeypatch.setattr(
        StoredUnits, "commit", lambda *a: marks.extend(a[2].bookmarks.values()) or commit(*a)
    )
    summary, rows = run(target="qj", position="before", lengths=[2], budget=1200)
    assert summary.complete and any(mark.unfinished for mark in marks)
    assert 1000 < rows[rows.k == 2].passes.sum() <= 1200


def test_the_command_has_goals_and_refuses_what_makes_no_sense(reach, folder, tmp_path, out):
    pairs = tmp_path / "pairs.csv"
    pd.DataFrame({"state": STATES, "target": "q", "others": '["o"]'}).to_csv(pairs, index=False)
    command = "universal", "--pairs", pairs, "--model", folder, "--out", out, "--workers", 0
    command += "--lengths", "2-3", "--position", "after", "--among", "others", "--no-report"
    for more, words in [
        (("--budget", 60), "Give at least 92"),
        (("--method", "project"), "one pair at a time"),
        (("--holdout", 1), "holdout"),
        (("--avoid",), "different goals"),
    ]:
        ending = reach(*command, *more)
        assert ending.status == 2 and words in ending.err
    assert "lengths to search" in reach(*command, "--dry-run").out
    assert reach(*command, "--budget", 400).status == 0
    rows = pd.read_parquet(out / "universal")
    assert set(rows.k) == {0, 2, 3} and set(rows.goal) == {"among others"}
    assert (rows.reached == (rows.margin > 0)).all()
    assert rows[rows.k == 3].reached.mean() > rows[rows.k == 0].reached.mean()


def test_without_echo_the_prompt_holds_no_pairs_target(run):
    """Nearly every token is some pair's target, and most of those pairs are held out."""
    letters = [each for each in tiny.LETTERS[:26] if each not in "ab"]
    pairs = [{"state": f"{a}{a} ", "target": a} for a in letters]
    _, rows = run(pairs=pairs, holdout=0.7, echo=False, lengths=[6], budget=200)
    (prompt,) = set(rows[rows.k == 6].prompt)
    assert prompt and set(prompt).isdisjoint(letters)


def test_a_new_arm_has_only_the_lengths_that_it_was_given(run, out):
    run(lengths=[7], budget=100)
    summary, rows = run(lengths=[1], methods="exhaustive", budget=None)
    assert summary.complete and all(each.complete for each in Results.open(out).scan())
    assert rows.groupby("method").k.unique().map(set).to_dict() == {
        "auto": {0, 7},
        "exhaustive": {0, 1},
    }


def test_a_sweep_goes_on_where_it_stopped(run, out, tmp_path):
    settings = {"target": "qj", "methods": "exhaustive", "lengths": [1]}
    for budget in (200, 380, 560):
        _, rows = run(budget=budget, **settings)
    run(budget=None, out=tmp_path / "at once", **settings)
    whole = pd.read_parquet(tmp_path / "at once" / "universal")
    assert set(rows.prompt) == set(whole.prompt)
    assert all(mark.final for mark in Results.open(out).scan()[0].bookmarks)


def test_adc_is_told_how_many_tokens_are_wrong(run, monkeypatch):
    kept, step = set(), adc._step
    monkeypatch.setattr(adc, "_step", lambda *a, **k: kept.update(a[2].tolist()) or step(*a, **k))
    run(target="qjqj", methods="adc", lengths=[2], budget=300)
    assert max(kept) >= 8  # 2 to the power of that number
