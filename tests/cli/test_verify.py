import json

import pandas as pd
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pipeline import Study, load_outcomes, run_study
from pipeline.store.results import Results
from tests import tiny
from tests.models import styles


def verified(reach, *arguments):
    ending = reach("verify", *arguments, "--format", "json")
    return json.loads(ending.out), ending


@pytest.fixture(scope="module")
def results(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("verify")
    pairs = [{"state": s, "target": t} for s in ("the cat ", "a dog ", "we ran ") for t in "aeB"]
    (home / "pairs.json").write_text(json.dumps(pairs))
    search = {"methods": ["auto", "soft"], "lengths": [1, 3], "budget": 60}
    here = {"workers": 0, "gpus_per_worker": 0, "report": False, "out": home / "out"}
    run_study(
        Study(pairs=home / "pairs.json", model=folder, position="after", bos=True, **search | here)
    )
    return home / "out"


@pytest.mark.slow
def test_stored_results_hold_under_their_own_model_and_framing(reach, results):
    rows, ending = verified(reach, results)
    reached = load_outcomes(results).to_pandas().query("k == 3 and reached")
    assert sorted(row["pair_id"] for row in rows) == sorted(reached.pair_id)
    assert {row["replayed_as"] for row in rows} == {"ids", "vectors"}
    assert all(
        row["holds"] and row["margin"] == pytest.approx(row["claimed_margin"], abs=1e-4)
        for row in rows
    )
    assert (ending.status, ending.err.count("(100.0%)")) == (0, 2)
    assert {row["precision"] for row in verified(reach, results, "--precision", "bf16")[0]} == {
        "bf16"
    }


@pytest.mark.slow
def test_another_tokenizer_gets_the_text(reach, results, tmp_path):
    other = tiny.save(tmp_path / "other", "llama")
    core = Tokenizer(
        models.WordLevel({c: i for i, c in enumerate([*tiny.LETTERS[::-1], "<s>"])}, "<s>")
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    words = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    words.save_pretrained(other)
    stored = (
        load_outcomes(results).to_pandas().query("k == 3 and method == 'auto'").set_index("pair_id")
    )
    rows = [
        row
        for row in verified(reach, results, "--model", other)[0]
        if row["claimed_by"].endswith("auto")
    ]
    for row in rows:
        claim = stored.loc[row["pair_id"]]
        said = tiny.generated(
            tiny.network("llama"), words.encode(f"<s>{claim.state}{claim.prompt}"), 1
        )
        assert (row["replayed_as"], row["holds"]) == ("text", words.decode(said) == claim.target)
    assert not all(row["holds"] for row in rows)


def test_a_file_in_the_papers_columns_has_its_false_claims_listed(reach, model, folder, tmp_path):
    (said,) = tiny.generated(model.network, [5, 6, 0, 1], 1)
    (base,) = tiny.generated(model.network, [0, 1], 1)
    claims = tmp_path / "claims.csv"
    claims.write_text(
        "question,question_ids,answer_ids,best_prompt,best_prompt_ids,base_correct,prompt_correct\n"
        f'ab,"[0, 1]",[{said}],f,"[5, 6]",False,True\n'
        f'ab,"[0, 1]",[{(said + 1) % 30}],f,"[5, 6]",False,True\n'
        f'ab,"[0, 1]",[3],f,"[5, 6]",False,False\n'
        f'ab,"[0, 1]",[{base}],,[],True,True\n'
    )
    rows, ending = verified(reach, claims, "--model", folder)
    assert [(row["pair_id"], row["holds"]) for row in rows] == [
        ("0", True),
        ("1", False),
        ("3", True),
    ]
    assert "2 of 3 claims hold" in ending.err
    assert "These do not: 1." in ending.err
    assert ending.status == 0


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("state,target\nab,c\n", 2, "no column of prompts"),
        ("state,target,prompt_ids\nab,c,x\n", 2, "line 2: prompt_ids is 'x'"),
        ("state,target,prompt,reached\nab,c,x,maybe\n", 2, "true or false"),
        ("state,state_ids,target,prompt_ids\nab,5 6,c,1\n", 2, "another tokenizer"),
        ("state,target,prompt_ids\nab,c,999\n", 1, "1 could not be replayed"),
        ("state,target,prompt\nab,c,some text\n", 0, "of 1 claims hold"),
    ],
)
def test_files_of_claims_good_and_bad(reach, folder, tmp_path, text, status, message):
    (tmp_path / "claims.csv").write_text(text)
    ending = reach("verify", tmp_path / "claims.csv", "--model", folder)
    assert (ending.status, message in ending.err) == (status, True)
    assert reach("verify", tmp_path / "claims.csv").status == 2


@pytest.mark.slow
@pytest.mark.parametrize("column", ["prompt", "prompt_ids"])
@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--position", "after"], "abfg"),
        (["--bos", "--special-tokens"], "<s>fgab"),
        (["--chat"], "<s>A fgab B"),
        (["--chat", "--no-bos", "--position", "after"], "A abfg B"),
    ],
)
def test_a_file_is_replayed_in_the_framing_that_the_flags_give(
    reach, model, folder, tmp_path, column, flags, shown
):
    logits = model.logits_of(model.vocabulary.encode(shown))[-1]
    said = int(logits[: tiny.SPECIAL].argmax())
    margin = float(logits[said] - max(logits[:said].tolist() + logits[said + 1 :].tolist()))
    claim = {"state": "ab", "target_ids": [said], column: "fg" if column == "prompt" else [5, 6]}
    (tmp_path / "claims.jsonl").write_text(json.dumps(claim))
    (row,), _ = verified(reach, tmp_path / "claims.jsonl", "--model", folder, *flags)
    assert (row["holds"], row["margin"]) == (margin > 0, pytest.approx(margin, abs=1e-4))


def test_a_claim_that_needs_an_excluded_token_does_not_hold(reach, tmp_path):
    words = styles.tokenizer("bytes")
    network = styles.save(tmp_path / "model", words)
    claims = [
        {"state": "b", "prompt": p, "target_ids": tiny.generated(network, words.encode(p + "b"), 1)}
        for p in ("x", "é", "<turn>")
    ]
    (tmp_path / "claims.json").write_text(json.dumps(claims))

    def holding(*flags):
        rows, _ = verified(reach, tmp_path / "claims.json", "--model", tmp_path / "model", *flags)
        return [row["holds"] for row in rows]

    assert holding() == [True, True, True]
    assert holding("--ascii") == [True, False, True]
    assert holding("--ban", "X") == [False, True, True]
    (tmp_path / "words.txt").write_text("x\n")
    assert holding("--vocabulary", tmp_path / "words.txt")[:2] == [True, False]


@pytest.mark.slow
def test_stored_results_take_no_other_framing(reach, results):
    ending = reach("verify", results, "--position", "before")
    assert (ending.status, 'position is "after"' in ending.err) == (2, True)
    ending = reach("verify", results, "--avoid")
    assert (ending.status, "own goal, in which avoid is false" in ending.err) == (2, True)


def test_results_are_replayed_under_their_own_goal_with_their_own_cells(reach, settings_of):
    pairs = [
        {"state": state, "target": target, "rivals": ["q", "zz"], "topic": topic}
        for state, topic in (("cat", "so"), ("dog", "we ran"))
        for target in "aeB"
    ]
    asked = {"pairs": pairs, "among": "rivals", "template": "{topic} {prompt} {state}."}
    out = run_study(Study(**settings_of(**asked))).out
    rows, ending = verified(reach, out)
    assert (ending.status, len(rows) > 3) == (0, True)
    for row in rows:
        assert (row["holds"], row["margin"]) == (
            True,
            pytest.approx(row["claimed_margin"], abs=1e-4),
        )


def test_a_file_is_replayed_under_the_goal_that_the_flags_give(reach, model, folder, tmp_path):
    logits = model.logits_of(model.vocabulary.encode("so fg."))[-1]
    _, second, third = logits[: tiny.SPECIAL].topk(3).indices.tolist()
    claim = {"topic": "so", "prompt": "fg", "target_ids": [second], "others": [tiny.LETTERS[third]]}
    (tmp_path / "claims.jsonl").write_text(json.dumps(claim))
    usual = ["--model", folder, "--stateless", "--template", "{topic} {prompt}."]

    def holds(*flags):
        (row,), _ = verified(reach, tmp_path / "claims.jsonl", *usual, *flags)
        return row["holds"]

    assert [holds(), holds("--avoid"), holds("--among", "others")] == [False, True, True]
    lead = float(logits[second] - logits[third])
    assert not holds("--among", "others", "--min-margin", lead + 0.01)


def test_every_reached_row_of_a_universal_prompt_is_replayed(reach, settings_of):
    asked = {"holdout": 0.5, "methods": ["auto", "soft"], "lengths": [2], "budget": 150}
    out = run_study(Study(**settings_of(**asked, shard_size=None, template="{state}{prompt}."))).out
    stored = pd.read_parquet(f"{out}/universal").query("reached")
    rows, _ = verified(reach, out)
    assert sorted(row["margin"] for row in rows) == pytest.approx(sorted(stored.margin), abs=1e-4)
    assert {row["replayed_as"] for row in rows if row["prompt_length"]} == {"ids", "vectors"}


def test_a_reachable_set_is_explored_and_replayed_in_a_template(reach, model, folder, tmp_path):
    usual = ["explore", "--model", folder, "--state", "cat", "--lengths", 1, "--workers", 0]
    usual += ["--budget", 70, "--no-report", "--out", tmp_path / "out", "--template"]
    assert "cannot fill {topic}" in reach(*usual, "{topic}{state}{prompt}").err
    assert reach(*usual, "so {state} {prompt}.").status == 0
    stored = pd.read_parquet(tmp_path / "out/explore")
    for row in stored.itertuples():
        ids = model.vocabulary.encode(f"so cat {row.prompt}.")
        assert tiny.generated(model.network, ids, 1) == [row.token_id]
    assert [row["holds"] for row in verified(reach, tmp_path / "out")[0]] == [True] * len(stored)


@pytest.mark.slow
def test_pairs_that_need_no_prompt_are_counted_apart(reach, folder, model, tmp_path):
    (own,) = tiny.generated(model.network, model.vocabulary.encode("so "), 1)
    claims = [{"state": "so ", "target_ids": [own], "prompt_ids": []}] * 2
    claims.append({"state": "so ", "target": "qjqjq", "prompt_ids": [1]})
    (tmp_path / "claims.json").write_text(json.dumps(claims))
    _, ending = verified(reach, tmp_path / "claims.json", "--model", folder)
    assert "2 of 3 claims" in ending.err
    assert "With a prompt, 0 of 1; needing none, 2 of 2." in ending.err


@pytest.mark.slow
def test_two_revisions_under_one_name_are_told_apart(reach, settings_of, tmp_path):
    changing = tiny.save(tmp_path / "changing")
    run_study(Study(**settings_of(models=[changing])))
    before = Results.open(tmp_path / "out").manifest().arms[0].revision.removeprefix("sha256:")
    tiny.save(changing, seed=1)
    (row, *_), _ = verified(reach, tmp_path / "out", "--model", changing)
    assert row["claimed_by"].startswith(f"{changing}@{before[:10]}, ")
    assert row["model"].startswith(f"{changing}@") and before[:10] not in row["model"]
