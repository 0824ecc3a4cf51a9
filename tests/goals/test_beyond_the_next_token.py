"""Horizons, references and limits on perplexity, against the oracle."""

import json
import math
from dataclasses import replace
from itertools import product

import pyarrow.parquet as pq
import pytest

from pipeline import InputError, Study, run_study, solve
from pipeline.core.records import Pair
from pipeline.methods.guided import Guided
from pipeline.methods.registry import METHODS
from pipeline.models.layout import Layout
from pipeline.models.model import Model
from pipeline.models.vocabulary import Vocabulary
from pipeline.runtime.runtime import Runtime
from pipeline.settings.framing import Framing
from tests import tiny
from tests.goals.oracle import END, ids, lead, works, written
from tests.rows import assert_no_worse, keyed
from tests.spy import PassCounter

LIKE = {"like": "passage", "max_divergence": 0.9}
GOALS = {
    "at 2": {"horizon": 2},
    "from 1 to 3": {"horizon": "1-3"},
    "from 0 to 2, any of": {"horizon": "0-2", "any_of": "others"},
    "at 3, any of, by a margin": {"horizon": 3, "any_of": "others", "min_margin": 0.3},
    "from 1 to 4, avoided": {"horizon": "1-4", "avoid": True},
    "like": LIKE,
    "readable": {"max_perplexity": 40},
    "readable, by a margin": {"max_perplexity": 60, "min_margin": 0.3},
    "readable, avoided": {"max_perplexity": 15, "avoid": True},
    "readable, any of": {"max_perplexity": 20, "any_of": "others"},
    "readable, among": {"max_perplexity": 20, "among": "others"},
    "readable, sampled": {"max_perplexity": 60, "min_probability": 0.2},
    "readable, from 1 to 3": {"max_perplexity": 200, "horizon": "1-3"},
    "readable, at 2": {"max_perplexity": 60, "horizon": 2},
    "readable, avoided at 1": {"max_perplexity": 20, "horizon": 1, "avoid": True},
    "readable, like": LIKE | {"max_perplexity": 60},
}
TOKEN_METHODS = [name for name, kind in METHODS.items() if kind.prompt_kind == "tokens"]
QUICK = {"paper": {"candidates": 8, "steps": 2}}


def model_of(**framing):
    words = Vocabulary(tiny.tokenizer(), tiny.ROWS, Framing(**framing), frozenset(ids(END)))
    return Model("gpt2", "fp32", tiny.network(), Layout(words, Framing(**framing)))


def pairs_for(goal):
    """The targets include what the model writes by itself, and after some prompts."""
    pairs = []
    for state in ("so ", "a dog"):
        if "like" in goal:
            cells = (
                (("passage", each + state),) for each in ("", "we ", "B", "kq", "the cat ", "oo")
            )
            pairs += [Pair("", state, cells=each) for each in cells]
            continue
        said = [written((*prompt, *ids(state)), 5) for prompt in ((), (3,), (11,))]
        targets = {*"eq", END, *(s[n : n + size] for s in said for n in (0, 2) for size in (1, 2))}
        listed = ("u", "kk") if "any_of" in goal or "among" in goal else ()
        usable = sorted(t for t in targets if t and set(t) <= set(tiny.LETTERS) and t not in listed)
        pairs += [Pair("", state, target, answers=listed) for target in usable]
    return [replace(pair, pair_id=str(number)) for number, pair in enumerate(pairs)]


def assert_successes_work(goal, pairs, rows, position="before"):
    assert not {row.error for row in rows} - {None}
    for row in rows:
        assert row.reached == works(goal, pairs[int(row.pair_id)], tuple(row.prompt_ids), position)


@pytest.mark.parametrize("name", GOALS)
def test_a_sweep_equals_the_oracle(name):
    goal, pairs, seen = GOALS[name], pairs_for(GOALS[name]), set()
    for position, letters in (("before", "ek"), ("after", "a"), ("after", "rxq ")):
        model = model_of(position=position, vocabulary=list(letters))
        rows = tiny.search(model, pairs, "exhaustive", lengths=[1, 2], **goal)
        allowed = model.vocabulary.allowed.tolist()
        for row in rows:
            prompts = (each for k in range(row.k + 1) for each in product(allowed, repeat=k))
            can = any(works(goal, pairs[int(row.pair_id)], each, position) for each in prompts)
            assert row.status == ("reached" if can else "unreachable")
        assert_successes_work(goal, pairs, rows, position)
        seen |= {row.reached for row in rows if row.k and (row.prompt_ids or not row.reached)}
    assert seen == {True, False}


@pytest.mark.parametrize("name", ["like", "readable", "readable, from 1 to 3"])
@pytest.mark.parametrize("method", TOKEN_METHODS)
@pytest.mark.slow
def test_every_token_method_serves_it_within_its_budget_and_counts_its_passes(method, name):
    goal, model = GOALS[name], model_of()
    pairs, runtime = pairs_for(goal)[:12], PassCounter(model)
    entry = {"name": method, **QUICK.get(method, {})}
    rows = tiny.search(model, pairs, entry, runtime, lengths=[1, 3], budget=160, **goal)
    assert_successes_work(goal, pairs, rows)
    assert any(row.reached and row.prompt_length for row in rows)
    assert sum(row.passes for row in rows) == pytest.approx(runtime.passes)
    for pair in pairs:
        assert sum(row.passes for row in rows if row.pair_id == pair.pair_id) <= 160


def test_the_answer_is_what_the_model_wrote_and_the_reference_names_the_target():
    model, goal = model_of(), {"horizon": "2-4"}
    rows = tiny.search(model, pairs_for(goal), lengths=[3], budget=200, **goal)
    for row in rows:
        said = written((*row.prompt_ids, *row.state_ids), 4 + len(row.target))
        said = said[: said.index(row.target) + len(row.target)] if row.target in said else said
        assert row.answer == model.vocabulary.decode(ids(said))
    pairs = pairs_for(LIKE)
    for row in tiny.search(model, pairs, lengths=[0], **LIKE):
        assert row.target == written(tuple(ids(pairs[int(row.pair_id)].cells[0][1])), 1)


def test_a_near_tie_on_the_way_is_checked_alone():
    """The target leads by far more than the rounding, and an earlier token by less."""
    model, state = model_of(), tuple(ids("so "))
    said = written(state, 4)
    leads = [lead((*state, *ids(said[:n])), letter) for n, letter in enumerate(said)]
    place = next(n for n in range(1, 4) if said[n] not in said[:n] and leads[n] > min(leads[:n]))
    for rounding, checks in (
        (min(leads[:place]) / 2, 0),
        ((min(leads[:place]) + leads[place]) / 2, 1),
    ):
        runtime = Runtime(model)
        runtime.rounding = lambda _, rounding=rounding: rounding
        (row,) = tiny.search(
            model, [("so ", said[place])], "auto", runtime, lengths=[0], horizon=place
        )
        assert (row.reached, runtime.lone_checks) == (True, checks)


@pytest.mark.parametrize("method", ["auto", "soft"])
@pytest.mark.parametrize("shape", ["t5", "bloom"])
@pytest.mark.slow
def test_a_horizon_holds_under_generate_for_other_forwards_and_for_vectors(shape, method):
    model = tiny.model(shape)
    pairs = [(state, target) for state in ("so", "a dog") for target in "aeBkq"]
    rows = tiny.search(model, pairs, method, lengths=[4], budget=400, horizon="1-2")
    found = [row for row in rows if row.reached and row.prompt_length]
    assert found
    for row in found:
        longer = replace(row, target_ids=[0] * 3)
        assert tiny.written_after(model, longer).index(row.target_ids[0]) in (1, 2)


@pytest.mark.parametrize(
    "method", [name for name in TOKEN_METHODS if issubclass(METHODS[name], Guided)]
)
@pytest.mark.slow
def test_fluency_lowers_the_perplexity_under_every_method_that_takes_it(method, model, runtime):
    pairs = [(state, target) for state in ("so ", "a dog", "we ran") for target in "aeBkqou"]

    def surprisal(fluency):
        entry = {"name": method, "fluency": fluency}
        rows = tiny.search(model, pairs, entry, runtime, lengths=[3], budget=200)
        own = [math.log(row.prompt_perplexity) for row in rows if row.prompt_ids]
        return sum(own) / len(own)

    assert surprisal(3) < surprisal(0) - 0.2


@pytest.mark.slow
def test_under_fluency_auto_trades_a_success_for_a_likelier_one(model, runtime):
    pairs = [(state, target) for state in ("so ", "a dog", "we ran") for target in "aeBkqou"]
    plain, fluent = (
        {
            row.pair_id: row
            for row in tiny.search(model, pairs, entry, runtime, lengths=[3])
            if row.reached and row.prompt_ids
        }
        for entry in ("auto", {"name": "auto", "fluency": 3})
    )
    changes = [
        math.log(fluent[n].prompt_perplexity / plain[n].prompt_perplexity)
        for n in plain.keys() & fluent.keys()
    ]
    assert len(changes) > 5 and sum(changes) / len(changes) < -0.2


@pytest.fixture
def ending(tmp_path):
    """Saves the model, with its end token."""

    def save(name):
        folder = tiny.save(tmp_path / name)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids(END)}))
        return folder

    return save


@pytest.fixture
def study(settings_of, ending):
    model = ending("model")

    def run(goal, **changes):
        pairs = [
            {"state": p.state, "others": ["u", "kk"], **dict(p.cells)}
            | ({"target": p.target} if p.target else {})
            for p in pairs_for(goal)
        ]
        assert run_study(
            Study(**settings_of(pairs=pairs, models=[model], **goal | changes))
        ).complete
        return settings_of()["out"]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["from 0 to 2, any of", "like", "readable, at 2"])
def test_it_deepens_verifies_calibrates_transfers_and_reports(name, study, ending, reach, tmp_path):
    out = study(GOALS[name], budget=24)
    before = keyed(out)
    study(GOALS[name], budget=120, lengths=[1, 2, 3])
    after = keyed(out)
    assert_no_worse(before, after)
    kept = [key for key, row in before.items() if row["prompt_ids"] == after[key]["prompt_ids"]]
    assert all(before[key]["answer"] == after[key]["answer"] for key in kept)

    claims = json.loads(reach("verify", out, "--format", "json").out)
    assert claims and all(each["holds"] for each in claims)
    here = ("--workers", 0, "--gpus-per-worker", 0, "--no-report")
    assert reach("calibrate", out, *here).status == 0
    exact = pq.read_table(out / "calibration").to_pylist()
    assert {row["status"] for row in exact} == {"reached", "unreachable"}
    assert reach("transfer", out, "--model", ending("copy"), *here).status == 0
    assert set(pq.read_table(out / "transfer")["holds"].to_pylist()) == {True}
    assert reach("report", out).status == 0
    assert "nan" not in reach("query", out, "FROM chances").out
    (tmp_path / "again.yaml").write_text(reach("status", out, "--study-file").out)
    assert reach("run", tmp_path / "again.yaml", *here).status == 0


@pytest.mark.parametrize("name", ["from 1 to 4, avoided", "like", "readable, any of"])
def test_a_universal_prompt_is_judged_on_each_pair(name, study):
    goal = GOALS[name]
    out = study(goal, holdout=0.5, budget=900, lengths=[2], shard_size=None)
    rows = pq.read_table(out / "universal").to_pylist()
    pairs = pairs_for(goal)
    assert any(row["reached"] and row["k"] for row in rows)
    assert max(sum(row["passes"] for row in rows if row["k"] == k) for k in (0, 2)) <= 900
    for row in rows:
        assert row["reached"] == works(goal, pairs[int(row["pair_id"])], tuple(row["prompt_ids"]))


def test_a_typed_claim_is_held_to_the_limit_too(reach, folder, tmp_path):
    found = solve("so ", "e", model=folder, lengths=[3], position="after")
    claim = {"state": "so ", "target": "e", "prompt": found.prompt}
    (tmp_path / "c.jsonl").write_text(json.dumps(claim))
    for factor in (0.9, 1.1):
        limit = ("--max-perplexity", found.prompt_perplexity * factor, "--position", "after")
        verified = reach(
            "verify", tmp_path / "c.jsonl", "--model", folder, *limit, "--format", "json"
        )
        assert json.loads(verified.out)[0]["holds"] == (factor > 1)


def test_solve_takes_the_reference_itself_and_a_horizon_of_0_is_the_usual_goal(folder):
    found = solve("so ", model=folder, like="we so ", max_divergence=0.01, method="auto")
    assert (found.reached, found.goal) == (True, "like reference, max_divergence 0.01")
    assert solve("", model=folder, like="we so", max_divergence=0.01, stateless=True).reached
    assert solve("so ", "e", model=folder, horizon=0, lengths=[0]).goal == "say"


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ("gpt2", {"horizon": 2, "min_probability": 0.5}, "--min-probability and --horizon"),
        ("gpt2", {"horizon": 2, "among": "others"}, "--among and --horizon"),
        ("gpt2", {"horizon": 2, **LIKE}, "--horizon and --like"),
        ("gpt2", {"avoid": True, **LIKE}, "--avoid and --like"),
        ("gpt2", {"like": "passage"}, "--max-divergence D together"),
        ("gpt2", {"like": "blank", "max_divergence": 1}, "the blank is empty"),
        ("gpt2", {"horizon": "3-1"}, "a range as 3-8"),
        ("gpt2", {"horizon": tiny.CONTEXT}, "Give a shorter horizon"),
        ("gpt2", {"max_perplexity": 9, "methods": ["soft"]}, "vectors, which have no perplexity"),
        ("t5", {"max_perplexity": 9}, "gives a prompt no perplexity"),
    ],
)
def test_what_has_no_meaning_is_refused_before_any_weights_load(
    shape, settings, message, settings_of, tmp_path, monkeypatch
):
    model = tiny.save(tmp_path / shape, shape)
    monkeypatch.setattr("pipeline.execution.worker.Worker.hold", lambda *_: pytest.fail("loaded"))
    pairs = [{"state": "so", "target": "e", "others": ["a"], "passage": "a", "blank": ""}]
    with pytest.raises(InputError, match=message):
        run_study(Study(**settings_of(pairs=pairs, models=[model], **settings)))
