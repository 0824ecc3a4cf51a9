import csv
import gzip
import io
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fsspec.implementations.dirfs import DirFileSystem

from pipeline.core.errors import InputError
from pipeline.models.loading import load_model
from pipeline.pairs.read import read_pairs
from pipeline.workflows.corpus.documents import documents, files_of, sample
from tests import tiny

RNG = np.random.default_rng(0)
PARAGRAPHS = [
    " ".join("".join(RNG.choice(list("abcdefghij"), 3)) for _ in range(40)) + ".\n"
    for _ in range(12)
]
TEXT = "\n".join(PARAGRAPHS)
LINES = "".join(json.dumps({"Text": text, "n": 1}) + "\n" for text in PARAGRAPHS)


def delimited(texts, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([("n", "Text"), *enumerate(texts)])
    return file.getvalue()


@pytest.fixture
def draw(reach, folder, tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)

    def run(*flags, corpus=tmp_path / "corpus.txt", status=0):
        out = tmp_path / "pairs.csv"
        out.unlink(missing_ok=True)
        usual = ["--model", folder, "--states", 5, "--state-lengths", "4,7", "--out", out]
        ending = reach("pairs", corpus, *usual, "--precision", "fp32", *flags)
        assert ending.status == status
        return ending.err if status else read_pairs(out).table.to_pylist()

    return run


def test_next_gives_seeded_states_of_each_length_with_their_true_continuations(draw):
    rows = draw("--targets", "next:3")
    assert [len(row["state"]) for row in rows] == [4, 4, 4, 7, 7]
    assert all(len(row["target"]) == 3 and row["state"] + row["target"] in TEXT for row in rows)
    assert all(row["state_ids"] is None for row in rows)  # so that any tokenizer can read it
    assert draw("--targets", "next:3") == rows != draw("--targets", "next:3", "--seed", 1)


@pytest.mark.parametrize("targets", ["top:4", "ranks:4"])
def test_ranked_targets_follow_the_models_own_ranking(draw, model, targets):
    rows = draw("--targets", targets, "--ids")
    assert len(rows) == 20
    for start in range(0, 20, 4):
        own = rows[start : start + 4]
        logits = model.network(torch.tensor([own[0]["state_ids"]])).logits[0, -1]
        ranks = [int((logits > logits[row["target_ids"][0]]).sum()) for row in own]
        assert ranks == [int(row["rank"]) for row in own]
        wanted = np.arange(4) if targets == "top:4" else np.linspace(0, tiny.ROWS - 1, 4)
        # The model's four rows that are no token give way to their neighbours.
        assert len(set(ranks)) == 4
        assert np.abs(ranks - wanted).max() <= 4


@pytest.mark.parametrize(("ties", "expected"), [(0.0, "fp16"), (0.5, "fp32")])
def test_auto_on_a_gpu_ranks_in_fp32_where_halves_would_tie(draw, monkeypatch, ties, expected):
    used = []

    def load(source, precision, _on_gpu):
        used.append(precision)
        return load_model(source, precision, False)

    monkeypatch.setattr("pipeline.execution.executor.has_gpu", lambda: True)
    monkeypatch.setattr("pipeline.execution.worker.require_gpu", lambda: None)
    monkeypatch.setattr("pipeline.execution.worker.load_model", load)
    monkeypatch.setattr("pipeline.workflows.precision.free_bytes", lambda _: 2**30)
    monkeypatch.setattr("pipeline.runtime.rounding.Sample.ties", ties)
    rows = draw("--targets", "top:3", "--precision", "auto")
    assert used == list(dict.fromkeys(["fp16", expected]))
    assert rows == draw("--targets", "top:3", "--precision", expected)


@pytest.mark.parametrize(
    ("targets", "ranks"),
    [("ranks:7,0,2", [0, 2, 7]), ("ranks:5,", [5]), ("ranks:tens", [0, 1, 10])],
)
def test_ranks_can_be_listed_or_spaced_by_tens(draw, model, targets, ranks):
    rows = draw("--targets", targets, "--ids")
    assert len(rows) == 5 * len(ranks)
    for row, wanted in zip(rows, ranks * 5, strict=True):
        logits = model.network(torch.tensor([row["state_ids"]])).logits[0, -1]
        rank = int((logits > logits[row["target_ids"][0]]).sum())
        assert rank == int(row["rank"])
        # Only rows that are no token, or a rank already taken, may have been passed over.
        passed = logits.argsort(descending=True)[wanted:rank]
        assert (passed > tiny.SPECIAL).sum() >= len(passed) - (wanted == 1)


def test_another_passages_target_is_of_the_corpus_and_not_to_be_expected(draw):
    rows = draw("--targets", "next:3", "--targets", "other:3", "--states", 20)
    assert [row["target_kind"] for row in rows] == ["next:3", "other:3"] * 20
    for true, other in zip(rows[::2], rows[1::2], strict=True):
        assert true["state"] + true["target"] in TEXT
        assert other["target"] in TEXT
        assert other["target"][0] not in true["state"] + true["target"][0]
    assert len({row["target"] for row in rows[1::2]}) > 10
    alone = draw("--targets", "other:3", "--states", 20)
    assert [row["target"] for row in alone] == [row["target"] for row in rows[1::2]]


def test_nested_states_end_at_one_place_and_share_their_targets(draw, tmp_path):
    flags = "--nested", "--state-lengths", "2,4,7", "--targets", "next", "--targets", "top:1"
    rows = draw(*flags)
    assert [len(row["state"]) for row in rows] == [2, 2, 4, 4, 7, 7] * 5
    for number in range(5):
        own = rows[6 * number :][:6]
        assert {row["passage_id"] for row in own} == {str(number)}
        assert all(own[4]["state"].endswith(row["state"]) for row in own)
        assert [row["target"] for row in own] == [own[4]["target"], own[5]["target"]] * 3
        assert own[4]["state"] + own[4]["target"] in TEXT


def test_labels_are_given_to_every_state(draw):
    rows = draw("--label", " yes", "--label", " no")
    assert [row["target"] for row in rows] == [" yes", " no"] * 5


@pytest.mark.slow
def test_every_form_of_a_corpus_gives_the_same_pairs(draw, tmp_path, monkeypatch):
    hub = tmp_path / "hub/datasets/Salesforce/wikitext/wikitext-103-raw-v1"
    hub.mkdir(parents=True)
    for part, texts in enumerate([PARAGRAPHS[:5], [None, *PARAGRAPHS[5:]]]):
        pq.write_table(pa.table({"text": texts}), hub / f"train-{part}.parquet")
    monkeypatch.setattr(
        "huggingface_hub.HfFileSystem",
        lambda: DirFileSystem(f"{tmp_path}/hub", target_protocol="file"),
    )
    files = {
        "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.txt": TEXT.encode("utf-16"),
        "packed.txt.gz": gzip.compress(TEXT.encode()),
        "lines.jsonl": LINES.encode(),
        "misnamed.txt": LINES.encode("utf-8-sig"),
        "table.csv": delimited(PARAGRAPHS).encode("utf-8-sig"),
        "table.tsv.gz": gzip.compress(delimited(PARAGRAPHS, delimiter="\t").encode("utf-16")),
    }
    (tmp_path / "bare").mkdir()
    for number, text in enumerate(PARAGRAPHS):
        (tmp_path / "bare" / f"part_{number:02}").write_text(text)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    corpora = [*(tmp_path / name for name in files), hub, hub / "*.parquet", "wikitext"]
    corpora.append(tmp_path / "bare")
    expected = draw()
    assert [draw(corpus=corpus) for corpus in corpora] == [expected] * len(corpora)


def test_a_folder_stands_for_one_kind_of_file_and_names_those_left_out(tmp_path, caplog):
    for name, text in {"LICENSE": "free", "list.csv": "text\nrow\n", ".hidden": "no"}.items():
        (tmp_path / name).write_text(text)
    assert list(documents(files_of(str(tmp_path)), "text")) == ["row"]
    assert "(1, such as LICENSE)" in caplog.text
    (tmp_path / "book.txt").write_text("prose")
    assert list(documents(files_of(str(tmp_path)), "text")) == ["prose"]


def test_a_table_as_a_corpus_is_read_by_the_rules_for_pairs(tmp_path):
    path = tmp_path / "corpus.tsv"
    path.write_text('n\ttext\n1\t"Go\n2\ton\n3\tnow"\n')
    assert list(documents(files_of(str(path)), "text")) == ['"Go', "on", 'now"']
    with pytest.raises(InputError, match=r"line 1: no column is named 'body'.*--column"):
        list(documents(files_of(str(path)), "body"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_encoding_is_found_wherever_the_sample_ends(tmp_path, monkeypatch, caplog, encoding):
    monkeypatch.setattr("pipeline.pairs.input_file._SAMPLE", 512)
    for shift in range(4):
        text = "a" * (200 + shift) + "😀猫😀é" * 100
        (tmp_path / "corpus.txt").write_bytes(text.encode(encoding))
        assert list(documents(files_of(str(tmp_path / "corpus.txt")), "text")) == [text]
    assert not caplog.records


@pytest.mark.slow
def test_the_sample_is_even_over_the_corpus_and_tokenizes_little_of_it():
    cut, picks = [], Counter()
    for seed in range(200):
        documents = (f"{number} a" for number in range(500))
        drawn = sample(documents, {1: 5}, 1, lambda text, _: cut.append(1) or text, seed)
        picks.update(int(text.split()[0]) // 100 for text in drawn[1])
    assert all(160 < picks[fifth] < 240 for fifth in range(5))
    assert len(cut) < 200 * 50


@pytest.mark.parametrize(
    ("corpus", "flags", "message"),
    [
        (b"a b", [], "no passage of 5 tokens"),
        (b'{"body": "a"}', [], "--column"),
        (b'{"text": "a"}\n{"text": ', [], "line 2"),
        (b'{"text": 3}', [], "not text"),
        (b"PAR1", [], "cannot be read"),
        (None, [], "no such file"),
        (TEXT.encode(), ["--targets", "top"], "top:N"),
        (TEXT.encode(), ["--targets", "top:99"], "has 32 tokens"),
        (TEXT.encode(), ["--targets", "ranks:0,99"], "lower ranks"),
        (b"aaaa aaaa aaaa", ["--targets", "other", "--state-lengths", 6], "Give more text"),
        (TEXT.encode(), ["--out", "pairs.xlsx"], ".parquet"),
    ],
    ids=range(11),
)
def test_bad_input_is_refused(draw, tmp_path, corpus, flags, message):
    if corpus:
        (tmp_path / "bad").write_bytes(corpus)
    assert message in draw(*flags, corpus=tmp_path / "bad", status=2)


def test_another_file_is_not_overwritten(draw, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    assert "holds something else" in draw("--out", tmp_path / "mine.csv", status=2)
    assert (tmp_path / "mine.csv").read_text() == "mine"
