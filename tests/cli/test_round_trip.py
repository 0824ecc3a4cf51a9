"""What one command writes, another reads with the same meaning."""

import contextlib
import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline import InputError, Study, run_study
from pipeline.cli.output import Format, print_table
from pipeline.core.files import StoragePath
from pipeline.goals.problem import SAY
from pipeline.pairs.read import read_pairs
from pipeline.settings.framing import Framing
from pipeline.workflows.audit.claim_files import claims_in_file
from pipeline.workflows.corpus.drawn_file import serialise

NAMES = ["state", "target", "prompt", "My topic"]
PIECES = [*"=+-@'\",;|\t\r\n a\ufeff\u2028\x1f", "\r\n", "007", "3.10", "NULL", *NAMES]
texts = st.lists(
    st.sampled_from(PIECES) | st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=4
).map("".join)
tables = st.lists(st.tuples(texts, texts, texts, texts), min_size=1, max_size=4)
TOPIC = Framing(template="{my topic}{prompt}{state}")


def queried(rows, form, names=NAMES):
    with contextlib.redirect_stdout(io.StringIO(newline="")) as out:
        print_table(pa.table(list(map(list, zip(*rows, strict=True))), names), form)
    return out.getvalue()


def assert_no_formula(text, delimiter=","):
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter):
        assert not any(cell.startswith(tuple("=+-@\t\r")) for cell in row)


@pytest.mark.parametrize("form", [Format.csv, Format.json])
@given(tables)
@example([("-", "'-", "=1", "@"), ("'=", "-", "'", "+")])
@example([tuple(NAMES), tuple(reversed(NAMES))])
@example([("a\r\nb", "\r", "c", "d")])
@example([(" ", " ", " ", " ")])
def test_run_and_verify_read_what_a_query_wrote(tmp_path_factory, form, rows):
    path = tmp_path_factory.getbasetemp() / "queried"
    path.write_bytes((text := queried(rows, form)).encode())
    (group,) = claims_in_file(StoragePath.of(path), TOPIC, SAY)
    claims = list(group.claims)
    assert [(c.pair.state, c.pair.target, c.prompt, c.pair.cells[0][1]) for c in claims] == rows
    assert list(read_pairs(path, framing=TOPIC)) == [claim.pair for claim in claims]
    if form == Format.csv:
        assert_no_formula(text)


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "parquet"])
@given(st.lists(st.tuples(texts | st.just("a\0"), texts), min_size=1, max_size=4))
def test_run_reads_what_pairs_wrote(tmp_path_factory, form, pairs):
    path = tmp_path_factory.getbasetemp() / f"drawn.{form}"
    rows = [{"id": f"n{i}", "state": s, "target": t} for i, (s, t) in enumerate(pairs)]
    path.write_bytes(data := serialise(rows, form))
    assert [(pair.state, pair.target) for pair in read_pairs(path)] == pairs
    if form in ("csv", "tsv"):
        assert_no_formula(data.decode(), "," if form == "csv" else "\t")


def test_quoted_spaces_and_repeated_names_raise_no_doubt(tmp_path, caplog):
    rows = [("It is", " late", " so", "It is"), ("We", " ran", " then", "We")]
    (tmp_path / "q.csv").write_text(queried(rows, Format.csv, [*NAMES[:3], "state"]))
    assert [pair.target for pair in read_pairs(tmp_path / "q.csv")] == [" late", " ran"]
    assert not caplog.records


def test_what_cannot_be_read_back_names_the_format_that_can(tmp_path, caplog):
    queried([("\0" * 200, "\0", "a", "b")], Format.csv)
    (warning,) = caplog.messages
    assert "NUL" in warning and "JSON" in warning
    (tmp_path / "shown").write_text(queried([("a", "b", "c", "d")], Format.table))
    with pytest.raises(InputError):
        read_pairs(tmp_path / "shown")
    assert "--format csv or json" in caplog.text


def test_a_table_aligns_its_columns_and_takes_no_markup():
    rows = [("[red]:smile:", 5, "東京"), ("x" * 300, 1000, "a")]
    assert queried(rows, Format.table, ["[b]", "n", "c"]).splitlines() == [
        f"{'[b]':300}     n  c",
        f"{'-' * 300}  ----  ----",
        f"{'[red]:smile:':300}     5  東京",
        f"{'x' * 300}  1000  a",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "settings"),
    [
        ("outcomes", {"precision": ["fp32", "bf16"], "lengths": [2]}),
        ("universal", {"holdout": 0.5, "lengths": [3], "budget": 400, "shard_size": None}),
    ],
)
def test_a_whole_table_is_replayed_as_its_folder_is(reach, settings_of, tmp_path, table, settings):
    out = run_study(Study(**settings_of(methods=["auto", "soft"], **settings))).out

    def replays(source):
        ending = reach("verify", source, "--format", "json")
        assert (ending.status, "same role" in ending.err) == (0, False)
        names = "pair_id", "model", "precision", "holds", "margin", "replayed_as", "prompt_length"
        return {tuple(row[name] for name in names) for row in json.loads(ending.out)}

    expected = replays(out)
    assert {row[5] for row in expected} == {"ids", "vectors"}
    for form in ("csv", "json"):
        written = reach("query", out, f"SELECT * FROM {table}", "--format", form).out
        (tmp_path / "all").write_text(written)
        assert replays(tmp_path / "all") == expected


@pytest.mark.parametrize(
    ("cells", "status", "message"),
    [
        ({"precision": 0.93}, 0, "of 1 claims hold"),
        ({"goal": "avoid"}, 0, "has the goal 'avoid', but is replayed under 'say'"),
        ({"state_ids": [9], "prompt": "", "prompt_ids": []}, 0, '"replayed_as": "text"'),
        ({"model": None}, 2, "Give --model"),
        (
            {"prompt_kind": "embeddings"},
            2,
            "line 1: this soft prompt's vectors are not in the file",
        ),
        ({"prompt_embeddings": [1, 2]}, 2, "not a list of vectors"),
    ],
)
def test_a_file_says_what_it_is_about(reach, folder, tmp_path, cells, status, message):
    row = {"model": str(folder), "precision": "fp32", "method": "m", "reached": True}
    row |= {"state": "a", "target": "b", "prompt": "c"} | cells
    (tmp_path / "claims.jsonl").write_text(json.dumps(row))
    ending = reach("verify", tmp_path / "claims.jsonl", "--format", "json")
    assert (ending.status, message in ending.out + ending.err) == (status, True)
