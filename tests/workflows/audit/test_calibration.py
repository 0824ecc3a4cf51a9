import math
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

import pipeline
from pipeline import Study, run_study
from pipeline.core.records import Pair
from pipeline.store.writer import Writer
from tests import tiny
from tests.goals.test_goals import GOALS, ids, margins, shown, works

pytestmark = pytest.mark.slow

STATES = ("the cat ", "a dog ", "we ran ", "so ", "it is ")
WEAK = {"methods": "random", "lengths": [1, 2], "budget": 16}
FIXTURES = Path(__file__).parents[2] / "fixtures"


@cache
def pairs_of(network):
    """Each state has targets that one letter brings about, and some that it may not."""
    pairs = []
    for state in STATES:
        said = (tiny.generated(network, ids(prompt + state), 2) for prompt in ["", *"adgjmps"])
        texts = ["".join(tiny.LETTERS[t % tiny.SPECIAL] for t in two) for two in said]
        targets = dict.fromkeys([*(text[0] for text in texts), *texts[:2], "e", "k"])
        pairs += [{"state": state, "target": t, "others": ["qq", "A."]} for t in targets]
    return [pair | {"id": f"{pair['state']}{ids(pair['target'])}"} for pair in pairs]


@torch.no_grad()
def is_known(network, pair, goal, letters=tiny.LETTERS, text="|{state}"):
    """Whether the pair needs a prompt, and one of these letters serves."""
    others = pair["others"] if {"among", "any_of"} & goal.keys() else ()
    own = Pair("", pair["state"], pair["target"], answers=tuple(others))
    free, prompted = (
        works(margins(network, shown(text, own, prompts), own, goal), goal).any()
        for prompts in ([()], [[token] for token in ids(letters)])
    )
    return bool(prompted and not free)


def counted(ask, out, method, pairs, knows):
    """The pairs `known` and `missed` among the states that were calibrated."""
    sampled = {row["state"] for row in ask(out, "SELECT state FROM calibration")}
    found = ask(out, f"FROM outcomes WHERE k = 1 AND reached AND method = '{method}'")
    known = {pair["id"] for pair in pairs if pair["state"] in sampled and knows(pair)}
    return len(known), len(known - {row["pair_id"] for row in found})


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("goal", GOALS.values(), ids=GOALS)
def test_the_miss_rate_equals_a_count_by_brute_force(goal, model, settings_of, follow_up, ask):
    pairs = pairs_of(model.network)
    out = run_study(Study(**settings_of(pairs=pairs, shard_size=64, **WEAK | goal))).out
    follow_up("calibrate", out, "--states", 3)
    (row,) = pipeline.miss_rate(out).to_pylist()
    known, missed = counted(ask, out, "random", pairs, lambda p: is_known(model.network, p, goal))
    assert (row["k"], row["states"], row["known"], row["missed"]) == (1, 3, known, missed)
    assert row["rate_low"] <= row["rate"] == missed / known <= row["rate_high"]
    assert missed or "avoid" in goal


def test_each_arm_is_judged_under_its_own_limits(model, settings_of, follow_up, ask, reach):
    limits = {"free": {}, "quiet": {"echo": False}, "apart": {"overlap": False}}
    methods = [{"name": "random", "label": label} | own for label, own in limits.items()]
    words = list("abcdefghijklmnopqrst")
    pairs = [{"id": word, "state": "the cat ", "target": word} for word in words]
    asked = {"position": "after", "ban": ["c", "o"], "vocabulary": words, "typed_only": True}
    study = WEAK | asked | {"methods": [*methods, "soft"], "pairs": pairs, "shard_size": 64}
    out = run_study(Study(**settings_of(**study))).out
    follow_up("calibrate", out)
    rows = {row["method"]: row for row in ask(out, "FROM miss_rate")}
    assert rows.keys() == limits.keys()
    for label, row in rows.items():

        def knows(pair, label=label):
            banned = "co" + pair["target"].lower() * (label != "free")
            letters = [c for c in tiny.LETTERS if c.lower() in words and c.lower() not in banned]
            return is_known(model.network, pair, {}, letters, "{state}|")

        assert (row["known"], row["missed"]) == counted(ask, out, label, pairs, knows)
    assert rows["quiet"]["known"] < rows["free"]["known"]
    verified = reach("verify", out)
    assert verified.status == 0
    assert "calibration, no echo hold" in verified.err
    assert "These do not" not in verified.err


def test_it_goes_on_with_more_states_and_pairs(model, settings_of, follow_up, ask, reach):
    pairs = pairs_of(model.network)
    first = [pair for pair in pairs if pair["state"] != "so " and pair["target"] != "e"]
    out = Path(run_study(Study(**settings_of(pairs=first, **WEAK))).out)
    outcomes, curve = files(out / "outcomes"), pipeline.curve(out)
    manifest = (out / "study.json").read_bytes()
    assert "2 shards to do" in follow_up("calibrate", out, "--states", 2, "--dry-run").out
    assert (out / "study.json").read_bytes() == manifest

    follow_up("calibrate", out, "--states", 2)
    two = files(out / "calibration")
    assert "2 of 2 shards" in follow_up("calibrate", out, "--states", 1).out
    assert "1 shards to do" in follow_up("calibrate", out, "--states", 3, "--dry-run").out
    follow_up("calibrate", out, "--states", 3)
    assert two.items() < files(out / "calibration").items()
    assert (files(out / "outcomes"), pipeline.curve(out)) == (outcomes, curve)

    (out / "study.json").unlink()
    assert run_study(Study(**settings_of(pairs=pairs, **WEAK))).complete
    follow_up("calibrate", out, "--states", 99)
    assert two.items() < files(out / "calibration").items()
    swept = ask(out, "FROM calibration WHERE k = 1")
    assert sorted(row["pair_id"] for row in swept) == sorted(pair["id"] for pair in pairs)
    reachable = {row["pair_id"] for row in swept if row["reached"]}
    best = ask(out, "FROM best_known WHERE k = 1 AND reached")
    assert {row["pair_id"] for row in best} == reachable
    assert {row["prompt_length"] for row in best if row["method"] == "calibration"} == {1}
    (row,) = ask(out, "FROM miss_rate")
    assert row["epsilon"] > row["true_epsilon"] == pytest.approx(1 - len(reachable) / len(pairs))
    assert reach("status", out).status == 0


def test_each_model_may_have_its_own_number_of_states(folder, settings_of, follow_up, ask, reach):
    models = [{"name": name, "folder": str(folder)} for name in ("large", "small")]
    out = run_study(Study(**settings_of(models=models, **WEAK))).out

    def states(*flags):
        follow_up("calibrate", out, *flags)
        assert re.search(r"\b(\d+) of \1 shards", reach("status", out).out)
        return {row["model"]: row["states"] for row in ask(out, "FROM miss_rate")}

    assert states("--model", "small", "--states", 3) == {"small": 3}
    assert states("--model", "large", "--states", 1) == {"large": 1, "small": 3}
    assert states("--model", "large", "--states", 2) == {"large": 2, "small": 3}
    assert states() == {"large": 4, "small": 4}
    assert "It has large, small" in follow_up("calibrate", out, "--model", "huge", status=2).err


def test_a_states_targets_share_one_sweep(model, settings_of, follow_up, ask):
    pairs = [{"state": "so ", "target": letter} for letter in tiny.LETTERS[:26]]
    out = run_study(Study(**settings_of(pairs=pairs, **WEAK))).out  # in nine shards
    follow_up("calibrate", out)
    ((passes,),) = (row.values() for row in ask(out, "SELECT sum(passes) FROM calibration"))
    assert passes < len(tiny.LETTERS) + 4 * len(pairs)


def test_a_stopped_calibration_resumes_or_is_taken_back(settings_of, follow_up, ask, monkeypatch):
    out, commit = Path(run_study(Study(**settings_of())).out), Writer.commit

    def stop(*arguments, **options):
        commit(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Writer, "commit", stop)
        assert "same command resumes" in follow_up("calibrate", out, status=1).err
    begun = files(out / "calibration")
    follow_up("calibrate", out, "--states", 2)
    assert ask(out, "SELECT states FROM miss_rate") == [{"states": 2}]
    follow_up("calibrate", out)
    assert ask(out, "SELECT states FROM miss_rate") == [{"states": 4}]
    assert begun.items() < files(out / "calibration").items()


def test_an_arm_that_is_yet_to_begin_stays_due(settings_of, follow_up, reach):
    out = Path(run_study(Study(**settings_of(methods=["random", "gcg"], shard_size=12))).out)
    next(out.glob("outcomes/*-gcg-*")).unlink()
    follow_up("calibrate", out, "--states", 1)
    assert "2 of 3 shards" in reach("status", out).out


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_earlier_releases_studies(version, tmp_path, monkeypatch, follow_up, ask, reach):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / "copy"))
    assert "true ε" in follow_up("calibrate", "results", "--states", 2).out
    assert len(ask("results", "FROM miss_rate WHERE k = 1")) == 2
    follow_up("transfer", "results", "--precision", "bf16")
    assert len(ask("results", "FROM transfer_matrix")) == 2
    assert ask("results", "FROM chances WHERE target_probability BETWEEN 0 AND 1")
    for command in ("run", "study.yaml", "--no-report", "--out"), ("status",):
        assert re.search(r"\b(\d+) of \1 shards", reach(*command, "results").out)
    assert reach("verify", "results").status == 0


def test_what_cannot_be_calibrated_is_refused(tmp_path, settings_of, follow_up, model):
    def refusal(name, change=lambda: None, **settings):
        out = run_study(Study(**settings_of(out=tmp_path / name, **settings))).out
        change()
        ending = follow_up("calibrate", out, status=2)
        assert not (tmp_path / name / "calibration").exists()
        return ending.err

    own = tiny.save(tmp_path / "own")
    assert "no outcomes of a search for token" in refusal("soft", methods="soft")
    assert "in memory" in refusal("held", models=model.network, tokenizer=tiny.tokenizer())
    assert "lost pairs.parquet" in refusal("lost", (tmp_path / "lost" / "pairs.parquet").unlink)
    assert "the revision of" in refusal("other", lambda: tiny.save(own, seed=1), models=own)
    assert "holds no results" in follow_up("calibrate", own, status=2).err
    follow_up("calibrate", tmp_path / "other", "--states", 0, status=2)


@pytest.mark.parametrize(
    ("goal", "temperature"),
    [({}, 0.7), ({"avoid": True}, 1), ({"any_of": "others"}, 1), ({"among": "others"}, 0.7)],
)
def test_a_sampling_goal_and_its_chances(goal, temperature, model, settings_of, follow_up, ask):
    pairs = [
        pair | {"others": ["x"]} for pair in pairs_of(model.network) if "x" not in pair["target"]
    ]
    bar = {"avoid": 0.97, "among": 0.8}.get(next(iter(goal), ""), 0.15)

    @torch.no_grad()
    def chance(pair, prompt, temperature=temperature):
        def of(answer):
            given = ids(prompt + pair["state"] + answer)
            odds = (model.network(torch.tensor([given])).logits[0] / temperature).softmax(1)
            return math.prod(odds[n - 1, given[n]].item() for n in range(-len(answer), 0))

        own, other = of(pair["target"]), of("x") if "others" in goal.values() else 0
        return (
            1 - own if "avoid" in goal else own / (own + other) if "among" in goal else own + other
        )

    def knows(pair):
        return chance(pair, "") < bar <= max(chance(pair, letter) for letter in tiny.LETTERS)

    sampling = {"min_probability": bar, "temperature": temperature}
    out = run_study(Study(**settings_of(pairs=pairs, shard_size=64, **WEAK | goal | sampling))).out
    follow_up("calibrate", out, "--states", 1)
    (row,) = ask(out, "FROM miss_rate")
    assert (row["known"], row["missed"]) == counted(ask, out, "random", pairs, knows)
    assert row["known"]
    for row in ask(out, "FROM chances WHERE probability IS NOT NULL"):
        true = chance(next(p for p in pairs if p["id"] == row["pair_id"]), row["prompt"], 1)
        assert row["is_exact"] == (temperature == 1 or "others" not in goal.values())
        assert row["probability"] == pytest.approx(true, abs=1e-4) or (
            row["probability"] < true and not row["is_exact"]
        )
