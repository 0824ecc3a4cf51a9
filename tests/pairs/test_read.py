import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.pairs import sheet
from pipeline.pairs.read import read_pairs
from pipeline.records import Pair

ROWS = [("Café, “yes”;", " Paris"), ('a "b"\nc', " NA"), ("It costs ", "1.50"), ("x", " ")]
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def delimited(rows=ROWS, header=("state", "target"), **dialect):
    text = io.StringIO()
    csv.writer(text, **({"lineterminator": "\n"} | dialect)).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps({"state": state, "target": target}) + "\n" for state, target in rows)


@pytest.fixture
def read(tmp_path):
    def read(content, name="pairs.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_pairs(str(path), **options)

    return read


def texts(pairs):
    return [(pair.state, pair.target) for pair in pairs]


SAVED = {
    "plain": delimited(),
    "byte-order mark": delimited().encode("utf-8-sig"),
    "spreadsheet line ends": delimited(lineterminator="\r\n"),
    "converted line ends": delimited().replace("\n", "\r\n"),
    "old Mac line ends": delimited().replace("\n", "\r"),
    "semicolons": delimited(delimiter=";"),
    "separator hint": "sep=;\n" + delimited(delimiter=";"),
    "tabs": delimited(delimiter="\t"),
    "UTF-16": delimited(delimiter="\t").encode("utf-16"),
    "UTF-16 with no mark": delimited().encode("utf-16-be"),
    "Windows-1252": delimited().encode("cp1252"),
    "loose header": delimited(header=(" Initial State ", "TARGET-LABEL")),
    "title": 'My "pairs", by state,\n\n' + delimited(),
    "empty rows": delimited([ROWS[0], (), ("", ""), *ROWS[1:], ("", "")]),
    "empty columns": delimited([("", *row, "") for row in ROWS], ("", "x0", "y", "")),
    "repeated header": delimited([ROWS[0], ("state", "target"), *ROWS[1:]]),
    "JSON Lines": json_lines(),
    "JSON Lines, loosely": ("\n" + json_lines().replace("\n", "\r\n\r\n")).encode("utf-16"),
    "JSON number": json_lines().replace('"1.50"', "1.50"),
    "JSON list": json.dumps([{"Question": s, "answer": t} for s, t in ROWS], indent=2),
    "JSON wrapped": json.dumps({"data": [{"state": s, "target": t} for s, t in ROWS]}),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=list(SAVED))
def test_a_file_as_people_save_it_gives_the_clean_files_pairs(read, content):
    pairs = read(content)
    assert list(pairs) == [Pair(str(number), *row) for number, row in enumerate(ROWS)]
    assert pairs.digest() == read(delimited(), "clean.csv").digest()


REFUSED = {
    "": "is empty",
    "state,target\n": "has no pairs",
    "state,traget\na,b\n": "line 1: no column is named 'target'.*Did you mean 'traget'",
    "a,b\nc,d\n": "needs a header",
    'state,target\n"a\nb",c\nd,\n': "line 4: the target is empty",
    "state,target\nHello, world, again\n": "line 2: there are 3 cells",
    'state,target\n"open,b\nc,d\n': "line 2: a quoted cell does not end",
    "state,target,State\na,b,c\n": "two columns are named",
    "id,state,target\nx,a,b\nx,c,d\n": "line 3: the id 'x' is also on line 2",
    "id,state,target\n,a,b\n": "line 2: the id is empty",
    "id, state, target\n1, a, b\n": "a space follows every delimiter",
    'state_ids,target\n"[1, -2]",b\n': "line 2: state_ids is .* not token ids",
    "state_ids,target\n1.05,b\n": "not token ids",
    f"state,target\n{'a' * 100_001},b\n": "line 2: state has 100,001 characters",
    '{"state": "a", "target": "b"}\n{"state": "a",}\n': "line 2: this is not valid JSON",
    '{"state": "a", "target": "b"}\n{"state": "a"}\n': "line 2: the target is empty",
    '{"state": "a", "target": ["b"]}': "not text",
    '{"state": "a", "target": "b", "target": "c"}': "one key twice",
    '{"state": "\\ud83d", "target": "b"}': "surrogate",
    "state,target\né,b\n".encode() + b"\xe9,c\n": "line 3: this is not text in one known",
    "state,target\nПривет,b\n".encode("cp1251"): "Save the file as UTF-8",
    b"PK\x03\x04rest": "Save the sheet as CSV",
    b"PAR1cut short": "not a whole Parquet file",
}


@pytest.mark.parametrize(("content", "message"), REFUSED.items(), ids=list(REFUSED.values()))
def test_a_bad_file_is_refused_with_its_place_and_cause(read, content, message):
    with pytest.raises(InputError, match=f"pairs.csv.*{message}"):
        read(content)


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(sheet, "MOST_ROWS", 3)
    with pytest.raises(InputError, match="over 3 rows"):
        read(delimited())


@pytest.mark.parametrize("cell", ["[5, 60]", "5 60", "[ 5 60]", "[[5,60]]", "5.0;60.0"])
def test_ids_may_be_written_in_any_usual_way(read, cell):
    (pair,) = read(delimited([(cell, "7")], ("question_ids", "answer_ids")))
    assert (pair.state_ids, pair.target_ids) == ([5, 60], [7])


def test_parquet_keeps_the_users_columns_and_their_types(read):
    columns = {"id": [7], "state": ["a"], "target": [42], "state_ids": [[1, 2]], "weight": [0.5]}
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    pairs = read(file.getvalue(), "pairs.parquet")
    assert list(pairs) == [Pair("7", "a", "42", [1, 2], None)]
    assert pairs.table["weight"].to_pylist() == [0.5]


def test_tab_separated_text_may_have_bare_quotation_marks(read):
    assert texts(read('state\ttarget\n"Go," he\t said\n')) == [('"Go," he', " said")]


def test_missing_leading_spaces_get_one_warning_and_can_be_added(read, caplog):
    content = delimited(
        [("It is", "blue"), ("Go to", "Rome"), ("Yes", "!"), ("東", "京"), ("a ", "b")]
    )
    assert texts(read(content))[0] == ("It is", "blue")
    assert [("--add-space" in record.message) for record in caplog.records] == [True]
    targets = [pair.target for pair in read(content, add_space=True)]
    assert targets == [" blue", " Rome", "!", "京", "b"]
    assert len(caplog.records) == 1


cell = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0"), min_size=1)
rows = st.lists(st.tuples(cell.filter(str.strip), cell), min_size=1, max_size=5)


@with_files
@given(
    rows, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans()
)
def test_any_text_survives_a_delimited_file(read, rows, delimiter, encoding, windows):
    text = delimited(rows, delimiter=delimiter).replace("\n", "\r\n" if windows else "\n")
    assert texts(read(text.encode(encoding))) == rows


@with_files
@given(st.lists(st.tuples(st.text(min_size=1), st.text(min_size=1)), min_size=1, max_size=5))
def test_any_text_survives_json_lines(read, rows):
    assert texts(read(json_lines(rows))) == rows


@with_files
@given(st.sampled_from([delimited(), json_lines()]), st.integers(0, 150), st.binary(max_size=4))
def test_a_mangled_file_gives_whole_pairs_or_a_refusal(read, text, at, noise):
    data = text.encode()
    try:
        pairs = read(data[:at] + noise + data[at + 2 :])
    except InputError as error:
        assert "pairs.csv" in str(error)
    else:
        assert all(pair.state and pair.target for pair in pairs)


def test_spaces_that_may_be_padding_are_kept_with_a_warning(read, caplog):
    assert texts(read("id,state,target\n1, a, b\n")) == [(" a", " b")]
    assert not caplog.records
    assert texts(read("id,state,target\n1, a,  b\n")) == [(" a", "  b")]
    assert "a space follows every delimiter" in caplog.text
