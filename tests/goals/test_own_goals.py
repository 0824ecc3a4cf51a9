"""A goal of a user's own, named as module:Class."""

import json
import pickle
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.core.records import Pair
from pipeline.engine.requests import Gradient, Score
from pipeline.goals.registry import GoalSettings
from pipeline.methods.registry import searches_of
from pipeline.verifier.verdict import Replay
from tests import clusters, tiny
from tests.goals.own_goals import Letter
from tests.goals.test_goals import ids, shown

OWN = "tests.goals.own_goals"


@pytest.fixture
def flags(folder, pairs_file, tmp_path):
    where = ["--pairs", pairs_file, "--model", folder, "--out", tmp_path / "out", "--no-report"]
    return [*where, "--lengths", "1,3", "--budget", 40, "--shard-size", 6]


@pytest.mark.slow
def test_the_documented_goal_runs_deepens_and_is_verified_but_reading_never_imports_it(
    reach, tmp_path, monkeypatch
):
    page = (clusters.CHECKOUT / "docs" / "python.md").read_text()
    (example,) = (c for c in re.findall("```python\n(.*?)```", page, re.S) if "class Number" in c)
    (tmp_path / "my_goals.py").write_text(example)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    digits = str.maketrans("bfijkmpquv", "0123456789")
    monkeypatch.setattr(tiny, "LETTERS", tiny.LETTERS.translate(digits))
    (tmp_path / "p.csv").write_text("state,target\nso ,7\nwe ran ,8\na dog ,99\nthe cat ,7\n")
    run = ["run", "--pairs", "p.csv", "--model", tiny.save(tmp_path / "digits"), "--out", "out"]
    run += ["--workers", 0, "--no-report", "--lengths", 1, "--method", "random", "--goal"]
    assert reach(*run, "my_goals:Number", "--budget", 5).status == 0
    assert reach(*run, "{name: 'my_goals:Number', digits: 1}", "--budget", 300).status == 0
    rows, network = load_outcomes("out").to_pylist(), tiny.network()
    assert {row["goal"] for row in rows} == {"my_goals:Number digits=1"}
    assert {row["reached"] for row in rows} == {False, True}
    for row in rows:
        said = tiny.generated(network, row["prompt_ids"] + row["state_ids"], 1)
        assert row["reached"] == (said[0] in ids("0123456789"))

    del sys.modules["my_goals"]
    monkeypatch.setattr("pipeline.report.drawing.render", lambda chart: {"png": b""})
    for command in ("status", "report"):
        assert reach(command, "out").status == 0
    assert "meet the goal my_goals:Number digits=1" in (tmp_path / "out/report.html").read_text()
    assert "my_goals" not in sys.modules
    ending = reach("verify", "out", "--goal", "my_goals:Number")
    assert (ending.status, "(100.0%)" in ending.err) == (0, True)
    del sys.modules["my_goals"]
    (tmp_path / "my_goals.py").unlink()
    ending = reach("verify", "out", "--goal", "my_goals:Number")
    assert (ending.status, "cannot be imported" in ending.err) == (2, True)


def test_a_sweep_equals_brute_force(model, runtime):
    pairs, seen = [("so ", "ab"), ("we ran", "q"), ("a dog", "q")], set()
    for letters in ("qj", "aeiou", "B"):
        goal = {"name": Letter, "letters": letters}
        for row in tiny.search(model, pairs, "exhaustive", runtime, lengths=[1], goal=goal):
            every = (tiny.every_answer(model.network, tuple(row.state_ids), k) for k in (0, row.k))
            said = {token for _, choices in every for token in choices[:, -1].tolist()}
            assert row.status == ("reached" if said & set(ids(letters)) else "unreachable")
            seen.add((row.k, row.status))
    assert {(1, "reached"), (1, "unreachable")} <= seen


def test_the_engine_and_the_verifier_weigh_selected_tokens_as_autograd_does(model, runtime):
    pair, prompt = Pair("0", "so", "ca"), np.array([3, 9])
    problem = model.layout.pose(pair, GoalSettings(own_goal=f"{OWN}:Likelier").goal)
    kinds = (Gradient, prompt), (Score, prompt[None]), (Replay, prompt)
    asked = [kind(each, p) for kind, p in kinds for each in (model.layout.pose(pair), problem)]
    replies = [r.answer for r in tiny.answers(runtime, [*asked, Replay(problem, prompt, True)])]
    vectors = model.network.get_input_embeddings()(shown("|soc", pair, [prompt])).requires_grad_()
    odds = model.network(inputs_embeds=vectors).logits[0, -2:].log_softmax(1)
    lead = odds[0, ids("aeiou")].logsumexp(0) - odds[[0, 1], ids("ca")].sum()
    for reply in (*replies[1::2], replies[-1]):
        assert reply.margin == pytest.approx(lead.item(), abs=1e-4)
    (expected,) = torch.autograd.grad(-lead, vectors)
    torch.testing.assert_close(replies[1].gradient, expected[0, :2], atol=1e-4, rtol=1e-3)
    assert replies[4].loss == replies[5].loss


def test_solve_and_universal_prompts_take_the_class_itself(model, folder, settings_of, tmp_path):
    found = solve("so", "a", model=folder, goal=Letter, min_margin=1)
    assert found.goal == f'{OWN}:Letter letters="aeiou", min_margin 1'
    assert found.reached and found.margin >= 1
    run_study(Study(**settings_of(goal=Letter, holdout=0.3, shard_size=None, budget=300)))
    rows = pq.read_table(tmp_path / "out" / "universal").to_pylist()
    assert any(row["reached"] for row in rows)
    for row in rows:
        (said,) = tiny.generated(model.network, row["prompt_ids"] + row["state_ids"], 1)
        assert row["reached"] == (said in ids("aeiou"))
    other = {"name": Letter, "letters": "x"}
    with pytest.raises(InputError, match="own_goal was"):
        run_study(Study(**settings_of(goal=other, holdout=0.3, shard_size=None, budget=300)))


def test_it_travels_to_a_worker_with_its_name_and_settings():
    (search,) = searches_of(Study(pairs="-", model="m", goal={"name": Letter, "letters": "q"}))
    sent = pickle.loads(pickle.dumps(search)).goal
    assert (type(sent), sent.name) == (Letter, f'{OWN}:Letter letters="q"')


@pytest.mark.parametrize(
    ("goal", "status", "message"),
    [
        ({"name": "absent:Letter"}, 2, "cannot be imported"),
        ({"name": "pipeline:Method"}, 2, "subclass of pipeline.Goal with a `check` and a `score`"),
        ({"name": f"{OWN}:Letter", "leters": "a"}, 2, "Did you mean 'letters'"),
        ({"name": f"{OWN}:Letter", "min_margin": 1}, 2, "give --min-margin"),
        ({"name": f"{OWN}:Letter", "letters": "7"}, 2, "selects no token"),
        ({"name": f"{OWN}:Listing", "words": ["a"]}, 2, "Make a list a tuple"),
        ({"name": f"{OWN}:Faulty", "fault": "selects"}, 1, r"caused TypeError at line \d+"),
        ({"name": f"{OWN}:Faulty", "fault": "score"}, 1, "RuntimeError by what it returned"),
        ({"name": f"{OWN}:Faulty", "fault": "check"}, 1, r"caused IndexError at line \d+"),
    ],
)
def test_a_goal_that_cannot_work_gets_one_message(reach, flags, goal, status, message):
    ending = reach("run", *flags, "--workers", 0, "--goal", json.dumps(goal))
    assert (ending.status, len(re.findall(message, ending.err))) == (status, 1), ending.err


def test_it_goes_with_no_other_goal():
    with pytest.raises(InputError, match="--min-probability and --goal are different goals"):
        Study(pairs="-", model="m", goal=Letter, min_probability=0.5)


def test_solve_takes_an_instance_with_its_settings_and_ids_for_either_side(folder):
    usual = {"model": folder, "method": "exhaustive", "lengths": [1]}
    by_name = solve("so ", "e", goal={"name": Letter, "letters": "eb"}, min_margin=0.1, **usual)
    goal = Letter(letters="eb", min_margin=0.1)
    found = solve(torch.tensor(by_name.state_ids), by_name.target_ids, goal=goal, **usual)
    assert (found.goal, found.prompt_ids) == (by_name.goal, by_name.prompt_ids)
    assert '"eb"' in found.goal and found.state == "so "
    with pytest.raises(InputError, match="hold 999, which is no token"):
        solve([999], "e", **usual)
    with pytest.raises(InputError, match=r"^goal: "):
        solve("so ", "e", goal=3, **usual)


def test_the_documented_goal_sees_the_logits_and_its_cells(
    reach, settings_of, model, tmp_path, monkeypatch
):
    page = (clusters.CHECKOUT / "docs" / "python.md").read_text()
    (example,) = (c for c in re.findall("```python\n(.*?)```", page, re.S) if "Shortlisted" in c)
    (tmp_path / "listing.py").write_text(example)
    monkeypatch.syspath_prepend(tmp_path)
    pairs = [{"state": "so ", "target": c, "top": top} for c in "aeBq" for top in (1, 3, 12)]
    settings = settings_of(pairs=pairs, goal="listing:Shortlisted", lengths=[1], budget=None)
    run_study(Study(**settings | {"methods": ["exhaustive", "auto"]}))
    prompts = torch.tensor([[token, *ids("so ")] for token in range(tiny.SPECIAL)])
    logits = torch.cat([model.network(each).logits[:, -1] for each in (prompts, prompts[:1, 1:])])
    rows = [row for row in load_outcomes(settings["out"]).to_pylist() if row["k"]]
    for row in rows:
        rank = (logits > logits[:, row["target_ids"]]).sum(1).min()
        assert row["reached"] == (rank < pairs[int(row["pair_id"])]["top"])
    assert {row["reached"] for row in rows} == {True, False}
    claims = reach("verify", settings["out"], "--goal", "listing:Shortlisted", "--format", "json")
    assert {each["holds"] for each in json.loads(claims.out)} == {True}
