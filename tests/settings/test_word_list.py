"""`--vocabulary`: prompts hold only tokens that spell the words given."""

import pytest

from pipeline import InputError, Study, load_outcomes, load_study, run_study
from pipeline.methods.registry import METHODS
from pipeline.store.results import Results
from tests import tiny

WORDS = ("a", "e", "q", "z")
ALLOWED = [tiny.LETTERS.index(letter) for letter in "aeqzA"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_gives_its_words_however_it_is_saved(tmp_path, encoding, end):
    (tmp_path / "words.txt").write_bytes(end.join([" The", "", "café\t", "the"]).encode(encoding))
    (tmp_path / "study.yaml").write_text("pairs: p.csv\nmodel: m\nvocabulary: words.txt")
    assert load_study(tmp_path / "study.yaml").vocabulary == ("café", "the")


def test_the_other_limits_apply_within_the_words():
    assert tiny.model(vocabulary=[*WORDS, "<s>"]).vocabulary.allowed.tolist() == ALLOWED
    assert tiny.model(vocabulary=WORDS, ban="a").vocabulary.allowed.tolist() == ALLOWED[1:4]


@pytest.mark.slow
def test_every_method_keeps_to_the_words_and_a_sweep_is_exact_over_them():
    model = tiny.model(vocabulary=WORDS)
    pairs = [("so ", target) for target in "aeoB"]
    for method in METHODS:
        budget = None if method == "exhaustive" else 60
        rows = tiny.search(model, pairs, method, lengths=[2], budget=budget)
        assert {token for row in rows for token in row.prompt_ids or ()} <= set(ALLOWED), method
        assert not any(row.error for row in rows), method
        for row in rows if method == "exhaustive" else ():
            least = tiny.least_length(model, row.state_ids, row.target_ids, row.k, ALLOWED)
            assert row.status == ("unreachable" if least is None else "reached")


def test_a_study_is_known_by_its_words_and_keeps_them(settings_of, tmp_path, reach, caplog):
    file, out = tmp_path / "words.txt", tmp_path / "out"
    file.write_text("z\nq\nE\na\nlong\n")
    run_study(Study(**settings_of(vocabulary=file)))
    assert "1 of 5 words are no single token" in caplog.text
    before = load_outcomes(out)
    file.unlink()
    (arm,) = Results.open(out).manifest().arms
    assert tiny.model(**vars(arm.framing)).vocabulary.allowed.tolist() == ALLOWED
    assert reach("verify", out).status == 0
    run_study(Study(**settings_of(vocabulary=[*WORDS, "long"])))
    assert load_outcomes(out).equals(before)
    with pytest.raises(InputError, match="vocabulary was with 'long' and is now without 'long'"):
        run_study(Study(**settings_of(vocabulary=WORDS)))


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "no such file"), (" \n\n", "holds no word"), ("a,b,c", "no word, such as 'a,b,c'")],
)
def test_a_file_that_allows_nothing_is_refused(reach, folder, pairs_file, tmp_path, text, message):
    file, out = tmp_path / "words.txt", tmp_path / "out"
    if text is not None:
        file.write_text(text)
    ending = reach(
        "run", "--pairs", pairs_file, "--model", folder, "--vocabulary", file, "--out", out
    )
    assert ending.status == 2
    assert message in ending.err
    assert not out.exists()
