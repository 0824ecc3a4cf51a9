from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from pipeline import Study, load_outcomes, run_study
from pipeline.verifier.replay import replay_alone
from pipeline.workflows.audit import transfer
from tests import tiny
from tests.goals.own_goals import Letter
from tests.models.test_revisions import COMMITS, NAME
from tests.workflows.audit.test_calibration import STATES, files, pairs_of

pytestmark = pytest.mark.slow


def shortest(out):
    """The token prompts, by their model, method and pair."""
    rows = [row for row in load_outcomes(out).to_pylist() if row["reached"] and row["prompt_ids"]]
    return {(r["model"], r["method"], r["pair_id"]): r for r in reversed(rows)}


def count(out, names):
    """By plain Transformers code: `pairs` and `held`, for each source, model and method."""
    pairs, held = Counter(), Counter()
    for name in map(str, names):
        network, words = (
            AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
            AutoTokenizer.from_pretrained(name),
        )
        for (source, method, _), row in shortest(out).items():
            target = words.encode(row["target"])
            free, holds = (
                tiny.generated(network, words.encode(text + row["state"]), len(target)) == target
                for text in ("", row["prompt"])
            )
            if source != name and not free:
                pairs[source, name, method] += 1
                held[source, name, method] += holds
    return {key: (pairs[key], held[key]) for key in pairs}


def matrix(ask, out):
    rows = ask(out, "FROM transfer_matrix WHERE pairs > 0")
    assert all(
        r["share_low"] <= r["share"] == r["held"] / r["pairs"] <= r["share_high"] for r in rows
    )
    return {(r["source"], r["model"], r["method"]): (r["pairs"], r["held"]) for r in rows}


def relative(folder, letters=tiny.LETTERS):
    """The usual tiny model, a little changed, perhaps with its letters in another order."""
    network, order = tiny.network(), [tiny.LETTERS.index(letter) for letter in letters]
    for own, other in zip(network.parameters(), tiny.network(seed=1).parameters(), strict=True):
        own.lerp_(other, 0.12)
    embeddings = network.get_input_embeddings().weight
    embeddings[: len(order)] = embeddings[order]
    core = Tokenizer(models.WordLevel({c: i for i, c in enumerate([*letters, "<s>"])}, "<s>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>").save_pretrained(folder)
    network.save_pretrained(folder)
    return folder


def test_the_matrix_equals_a_plain_count(tmp_path, folder, model, settings_of, follow_up, ask):
    near, reversed_ = relative(tmp_path / "near"), relative(tmp_path / "typed", tiny.LETTERS[::-1])
    changed, letters = AutoModelForCausalLM.from_pretrained(near), tiny.LETTERS[:26]
    said = (tiny.generated(changed, [letters.index(state)], 1)[0] % 26 for state in letters)
    free = [{"id": s, "state": s, "target": letters[t]} for s, t in zip(letters, said, strict=True)]
    study = {
        "pairs": [*pairs_of(model.network)[:20], *free],
        "methods": ["random", "soft"],
        "shard_size": 64,
    }
    out = run_study(Study(**settings_of(models=[folder, near], **study))).out
    assert "held" in follow_up("transfer", out).out
    assert matrix(ask, out) == count(out, [folder, near])
    assert all(0 < held < pairs for pairs, held in matrix(ask, out).values())
    assert ask(out, "FROM transfer WHERE NOT needs_prompt")

    follow_up("transfer", out, "--model", reversed_)
    assert matrix(ask, out) == count(out, [folder, near, reversed_])
    typed = ask(out, "SELECT DISTINCT model FROM transfer WHERE replayed_as = 'text'")
    assert typed == [{"model": str(reversed_)}]


@pytest.mark.parametrize("rounding", [0, 1e3])
def test_only_narrow_margins_are_replayed_alone(
    model, settings_of, follow_up, ask, tmp_path, monkeypatch, rounding
):
    out = run_study(Study(**settings_of(pairs=pairs_of(model.network)[:8], methods="random"))).out
    monkeypatch.setattr("pipeline.runtime.runtime.Runtime.rounding", lambda *_: rounding)
    with patch("pipeline.runtime.runtime.replay_alone", wraps=replay_alone) as alone:
        follow_up("transfer", out, "--model", relative(tmp_path / "near"))
    assert (rows := ask(out, "FROM transfer"))
    assert alone.call_count == (2 * len(rows) if rounding else 0)  # with the prompt and without


def test_only_news_is_replayed_again(model, settings_of, follow_up, ask, reach, monkeypatch):
    monkeypatch.setattr(transfer, "_SHARD_SIZE", 2)
    pairs = pairs_of(model.network)
    study = {"methods": "random", "precision": "fp32,bf16", "shard_size": 64}
    out = Path(run_study(Study(**settings_of(pairs=pairs[:8], lengths=[3], budget=9, **study))).out)
    follow_up("transfer", out)
    before = files(out / "transfer")
    run_study(Study(**settings_of(pairs=pairs[:8], budget=60, **study)))
    follow_up("transfer", out)
    deepened = files(out / "transfer")
    assert before.items() - deepened.items()

    assert run_study(Study(**settings_of(pairs=pairs[:14], budget=60, **study))).complete
    follow_up("transfer", out)
    assert deepened.items() < files(out / "transfer").items()
    wanted = """SELECT precision, pair_id, prompt_ids FROM outcomes
        WHERE k = 3 AND reached AND prompt_length > 0 ORDER BY ALL"""
    stored = "SELECT source_precision AS precision, pair_id, prompt_ids FROM transfer ORDER BY ALL"
    assert ask(out, stored) == ask(out, wanted)

    min((out / "transfer").iterdir()).write_bytes(b"damaged")
    assert reach("status", out).status == 1
    follow_up("transfer", out)
    assert ask(out, stored) == ask(out, wanted)
    assert reach("status", out).status == 0


def test_the_goal_and_framing_are_the_studys(tmp_path, model, settings_of, follow_up, ask):
    asked = {"among": "others", "min_margin": 1, "template": "{others_text}{state}{prompt}"}
    pairs = [pair | {"others_text": "so"} for pair in pairs_of(model.network)[:12]]
    out = run_study(Study(**settings_of(pairs=pairs, budget=60, shard_size=64, **asked))).out
    follow_up("transfer", out, "--model", tiny.save(tmp_path / "copy"))
    rows = ask(out, "FROM transfer")
    assert len(rows) == len(shortest(out)) > 0
    for row in rows:
        assert (row["holds"], row["needs_prompt"]) == (True, True)
        assert row["margin"] == pytest.approx(row["claimed_margin"], abs=1e-4)


def test_refusals_and_pairs_that_a_model_cannot_take(tmp_path, model, settings_of, follow_up, ask):
    out = run_study(Study(**settings_of(pairs=pairs_of(model.network)[:12], budget=60))).out
    assert "Name another with --model" in follow_up("transfer", out, status=2).err
    assert "fp64" in follow_up("transfer", out, "--precision", "fp64", status=2).err
    follow_up("transfer", out, "--model", tmp_path / "nothing", status=2)
    assert not Path(out, "transfer").exists()

    lacking = next(iter(shortest(out).values()))["target"][0]
    poor = relative(tmp_path / "poor", tiny.LETTERS.replace(lacking, ""))
    assert "cannot spell" in follow_up("transfer", out, "--model", poor, status=1).err
    (row,) = ask(out, "FROM transfer_matrix")
    assert row["errors"] > 0
    assert row["pairs"] <= len(shortest(out)) - row["errors"]


def test_a_users_goal_on_two_revisions(hub, settings_of, follow_up, ask):
    seeds, goal = {NAME: 0, f"{NAME}@step10": 1}, {"name": Letter, "letters": "aclnp"}
    pairs = [{"state": state, "target": "q"} for state in STATES]
    study = {"pairs": pairs, "models": list(seeds), "goal": goal, "methods": "random"}
    out = run_study(Study(**settings_of(**study))).out
    (hub / "refs" / "step10").write_text(COMMITS["main"])  # The stored commit counts.
    follow_up("calibrate", out, "--goal", "tests.goals.own_goals:Letter")
    follow_up("transfer", out, "--goal", "tests.goals.own_goals:Letter")

    def works(name, given):
        (said,) = tiny.generated(networks[name], given, 1)
        return said in tiny.tokenizer().encode(goal["letters"])

    networks = {name: tiny.network(seed=seed) for name, seed in seeds.items()}
    swept, replayed = ask(out, "FROM calibration WHERE k = 1"), ask(out, "FROM transfer")
    for row in swept:
        prompts = [[], *([token] for token in range(tiny.SPECIAL))]
        assert row["reached"] == any(works(row["model"], p + row["state_ids"]) for p in prompts)
    for row in replayed:
        assert row["holds"] == works(row["model"], row["prompt_ids"] + row["state_ids"])
    assert {row["model"] for row in swept} == {row["model"] for row in replayed} == seeds.keys()
    assert [row["model"] for row in ask(out, "FROM miss_rate")] == list(seeds)
