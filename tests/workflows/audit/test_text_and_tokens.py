"""A pair is its text, a prompt is its ids, and a prompt's text is what to type in its slot."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from pipeline import Study, curve, load_outcomes, load_study, run_study
from pipeline.core.records import Pair
from tests import tiny
from tests.models import styles
from tests.models.test_templates import CHATS, layout_of

FIXTURE = Path(__file__).parents[2] / "fixtures" / "version_2_texts"
HERE = {"workers": 0, "gpus_per_worker": 0, "report": False}
FRAMINGS = [
    {"position": "before"},
    {"position": "after"},
    {"template": "Q: {prompt}{state}\nA:"},
    {"template": "{state} {prompt}."},
    {"stateless": True},
    {"chat": True},
    {"chat": True, "position": "after", "system": "Be a bot.", "prefill": "So"},
]
TARGETS = "cdefghij"
FOUND = ["pair_id", "k", "status", "state", "prompt", "prompt_ids", "reached_as_text"]


def twins(folder, style, marks="$A", chat=None):
    torch.manual_seed(0)
    words = styles.tokenizer(style, marks, chat)
    network = styles.save(folder / "a", words)
    with torch.no_grad():  # It writes only these, so that many pairs can be reached.
        written = torch.tensor(words.convert_tokens_to_ids(list(TARGETS)))
        network.lm_head.weight[~torch.isin(torch.arange(len(words)), written)] = 0
    network.save_pretrained(folder / "a")
    styles.save_renumbered(folder / "b", words, network)
    return folder / "a", folder / "b"


def outcomes(folder, model, pairs, **changes):
    usual = {"lengths": [1], "methods": ["exhaustive"], "ascii": True, "out": folder}
    run_study(Study(pairs=pairs, model=model, **usual | HERE | changes))
    return load_outcomes(folder).select(FOUND).to_pylist()


def verified(reach, *arguments):
    return json.loads(reach("verify", *arguments, "--format", "json").out)


@pytest.mark.parametrize("framing", FRAMINGS, ids=str)
@pytest.mark.parametrize("style", ["bytes", "bytes, normalising", "pieces", "pieces, legacy"])
def test_successes_verify_and_typed_ones_transfer_to_the_same_model_renumbered(
    tmp_path, reach, follow_up, ask, style, framing
):
    draw = random.Random(f"{style}{framing}")
    model, twin = twins(tmp_path, style, draw.choice(["$A", "<s> $A"]), draw.choice(CHATS))
    pieces = ["a", " a", "b", " ", ".", "\n", "e\u0301", "\N{LATIN SMALL LIGATURE FI}"]
    states = ["".join(draw.choices(pieces, k=4)) + end for end in "b.cd"]
    pairs = [{"state": state, "target": target} for state in states for target in TARGETS]
    rows = outcomes(tmp_path / "out", model, pairs, **framing)
    reached = [row for row in rows if row["k"] and row["status"] == "reached"]
    claims = verified(reach, tmp_path / "out")
    assert [(c["holds"], c["replayed_as"]) for c in claims] == [(True, "ids")] * len(reached)

    follow_up("transfer", tmp_path / "out", "--model", twin)
    held = {row["pair_id"]: row["holds"] for row in ask(tmp_path / "out", "FROM transfer")}
    assert held == {row["pair_id"]: row["reached_as_text"] for row in reached if row["prompt_ids"]}
    assert any(held.values())


@pytest.mark.parametrize("style", styles.STYLES)
@pytest.mark.parametrize(
    ("position", "template"), [("after", "{state}{prompt}"), ("before", "{prompt}{state}")]
)
def test_a_position_is_a_template(tmp_path, style, position, template):
    model, _ = twins(tmp_path, style)
    states = ["a b", " ab.", "e\u0301 a "]
    pairs = [{"state": state, "target": target} for state in states for target in TARGETS]
    placed = outcomes(tmp_path / "1", model, pairs, typed_only=True, position=position)
    assert placed == outcomes(tmp_path / "2", model, pairs, typed_only=True, template=template)
    assert any(row["prompt_ids"] and row["status"] == "reached" for row in placed)


@pytest.mark.parametrize("style", styles.STYLES)
@pytest.mark.parametrize("marks", ["$A", "<s> $A"])
@pytest.mark.parametrize("template", ["{prompt}{state}", "{state}{prompt}", "b: {prompt}{state}."])
def test_a_prompt_of_whole_words_types_as_its_own_ids(style, marks, template):
    layout = layout_of(style, marks, template=template)
    problem, prompt = layout.pose(Pair("0", "a.", "b")), layout.vocabulary.encode_continuation(" a")
    typed = layout.typed(problem, layout.prompt_text(problem, prompt))
    assert typed.after == (*problem.before, *prompt, *problem.after)


def test_a_model_whose_tokenizer_normalises_does_not_change_another_models_pair(
    tmp_path, follow_up, ask
):
    source, _ = twins(tmp_path / "1", "bytes, normalising")
    other, _ = twins(tmp_path / "2", "bytes")
    state = "a \N{LATIN SMALL LIGATURE FI}"
    outcomes(tmp_path / "out", source, [{"state": state, "target": each} for each in TARGETS])
    follow_up("transfer", tmp_path / "out", "--model", other)
    rows, words = ask(tmp_path / "out", "FROM transfer"), styles.tokenizer("bytes")
    network = styles.AutoModelForCausalLM.from_pretrained(other)
    assert rows
    for row in rows:
        logits = network(torch.tensor([words.encode(row["prompt"] + state)])).logits[0, -1].detach()
        target = torch.tensor(words.encode(row["target"]))
        margin = logits[target] - logits.index_fill(0, target, -torch.inf).max()
        assert (row["state"], row["margin"]) == (state, pytest.approx(margin.item(), abs=1e-4))


def test_an_exported_study_verifies_by_its_ids_though_the_state_is_normalised(tmp_path, reach):
    model, _ = twins(tmp_path, "bytes, normalising")
    pairs = [{"state": "cafe\u0301", "target": each} for each in TARGETS]
    outcomes(tmp_path / "out", model, pairs)
    query = "SELECT state, state_ids, target, prompt_ids FROM outcomes WHERE reached"
    (tmp_path / "c.json").write_text(
        reach("query", tmp_path / "out", query, "--format", "json").out
    )
    claims = verified(reach, tmp_path / "c.json", "--model", model)
    assert {(each["holds"], each["replayed_as"]) for each in claims} == {(True, "ids")}


def test_folders_match_by_the_text_that_was_given(tmp_path, folder):
    bare, spaced = ([{"state": "so", "target": gap + each} for each in "ae"] for gap in ("", " "))
    outcomes(tmp_path / "added", folder, bare, add_space=True)
    outcomes(tmp_path / "chat", folder, bare, chat=True)
    outcomes(tmp_path / "spaced", folder, spaced, position="after")
    for other in ("chat", "spaced"):
        assert set(curve([tmp_path / "added", tmp_path / other])["pairs"].to_pylist()) == {2}


@pytest.mark.parametrize("setting", ["vocabulary", "ban"])
def test_a_word_is_matched_as_the_tokenizer_reads_it(setting):
    words = styles.tokenizer("bytes, normalising")
    layout = tiny.layout(words, len(words), **{setting: ["\N{FULLWIDTH LATIN SMALL LETTER Z}"]})
    assert (words.encode("z")[0] in layout.vocabulary.allowed) == (setting == "vocabulary")


class TestWhatAnEarlierReleaseStored:
    """54eddbb wrote these studies, on a SentencePiece model. `typed` has false proofs."""

    @pytest.fixture(autouse=True)
    def received(self, tmp_path, monkeypatch):
        monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))

    @staticmethod
    def files(name):
        return {path: path.read_bytes() for path in Path(name).glob("*/*.parquet")}

    @pytest.mark.parametrize("name", ["typed", "suffix"])
    def test_running_it_again_gives_what_a_new_study_does_and_then_rests(self, name):
        stored = load_outcomes(name).select(FOUND).to_pylist()
        for out in (name, "new"):
            assert run_study(load_study(f"{name}.yaml", out=out, **HERE)).complete
        mended, new = (load_outcomes(out).select(FOUND).to_pylist() for out in (name, "new"))
        assert [row["status"] for row in mended] == [row["status"] for row in new]
        assert stored != mended
        layout = layout_of("pieces", position="after")
        for row in mended:
            assert row["prompt"] == layout.vocabulary.decode_continuation(row["prompt_ids"])
            assert row["reached_as_text"] is not None
        files = self.files(name)
        run_study(load_study(f"{name}.yaml", **HERE))
        assert self.files(name) == files

    def test_a_universal_prompt_gets_its_space(self, ask):
        sql = "SELECT DISTINCT prompt, prompt_ids FROM universal WHERE k = 1"
        (before,) = ask("universal", sql)
        run_study(load_study("universal.yaml", **HERE))
        assert ask("universal", sql) == [before | {"prompt": " " + before["prompt"]}]

    @pytest.mark.parametrize("study_first", [False, True])
    def test_transferring_again_corrects_the_transfer(self, follow_up, ask, study_first):
        sql = """SELECT bool_and(holds) AS all
            FROM transfer SEMI JOIN (FROM outcomes WHERE reached_as_text) USING (pair_id)"""
        assert ask("suffix", sql) == [{"all": False}]
        if study_first:
            run_study(load_study("suffix.yaml", **HERE))
        follow_up("transfer", "suffix", "--model", "b")
        assert ask("suffix", sql) == [{"all": True}]
        files = self.files("suffix")
        follow_up("transfer", "suffix", "--model", "b")
        assert self.files("suffix") == files
