import csv
import io
import json
import random
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.pairs import sheet
from pipeline.pairs.input_file import read_texts
from pipeline.settings.framing import Framing

ROWS = [("Café, “yes”;", " Paris"), ('a "b"\nc', " NA"), ("It costs ", "1.50"), ("x", " ")]
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
FRAME = pd.DataFrame(ROWS, columns=["state", "target"], index=[7, 3, 10, 2])


def delimited(rows=ROWS, header=("state", "target"), **dialect):
    text = io.StringIO()
    csv.writer(text, **({"lineterminator": "\n"} | dialect)).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps({"state": state, "target": target}) + "\n" for state, target in rows)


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
    "UTF-16, little end first, with no mark": delimited().encode("utf-16-le"),
    "UTF-32": delimited().encode("utf-32"),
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
    "JSON columns": json.dumps(FRAME.to_dict("list")),
    **{
        f"pandas {orient}": FRAME.to_json(orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "joined files": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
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
    "state, target\na,  b\n": "line 2: a space follows every delimiter.*in the header too",
    "state,target\na,b\ntarget,state\nc,d\n": "line 3: the header comes again, in another order",
    FRAME.to_json(orient="values"): "item 1: a pair is an object",
    '{"state": {"0": "a", "1": "b"}, "target": {"0": "c"}}': "item 2: the target is empty",
    '{"state": ["a", "b"], "target": ["c"]}': "its lists differ in length",
    '{"columns": ["state", "target"], "data": [["a"]]}': "1 cells for 2 columns",
    '{"train": [{"state": "a"}], "test": [{"state": "b"}]}': "2 lists of objects",
    '{"state": "a", "target": NaN}': "line 1: the target is empty",
    json.dumps(dict.fromkeys(range(2001))): "over 2,000 different keys",
    'state_ids,target\n"[1, -2]",b\n': "line 2: state_ids is .* not token ids",
    "state_ids,target\n1.05,b\n": "not token ids",
    f"state,target\n{'a' * 100_001},b\n": "line 2: state has 100,001 characters",
    '{"state": "a", "target": "b"}\n{"state": "a",}\n': "line 2: this is not valid JSON",
    '{"state": "a", "target": "b"}\n{"state": "a"}\n': "line 2: the target is empty",
    '{"state": "a", "target": ["b"]}': "not text",
    '{"state": "a", "target": "b", "target": "c"}': "one key twice",
    '{"state": "\\ud83d", "target": "b"}': "surrogate",
    "state,target\né,b\n".encode() + b"\x81,c\n": "line 3: this is not text in one known",
    b"PK\x03\x04rest": "Save the sheet as CSV",
    b"PAR1cut short": "may be cut short: Parquet",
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


PIECES = [*'""" ,;|\t\n\r\\\'\0\x1f\x85\xa0\u2028\ufeffa1é猫😀', "NA", "state", "target", "\r\n"]


def random_rows(seed, without=""):
    """Texts that are thick with what a file's syntax is made of."""
    rng = random.Random(seed)
    pieces = rng.sample([piece for piece in PIECES if not set(piece) & set(without)], 6)
    cells = ("".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(12))
    return [(next(cells), next(cells)) for _ in range(rng.randint(1, 6))]


def by_pandas(rows, **options):
    return pd.DataFrame(rows, columns=["state", "target"]).to_csv(**options)


def tab_joined(rows):
    return "".join("\t".join(row) + "\n" for row in [("state", "target"), *rows])


WRITERS = {
    "csv": (lambda rows: delimited(rows, lineterminator="\r\n"), ""),
    "csv with tabs": (lambda rows: delimited(rows, delimiter="\t"), ""),
    "pandas": (lambda rows: by_pandas(rows, index=False), ""),
    "pandas with tabs and its index": (lambda rows: by_pandas(rows, sep="\t"), ""),
    "tab-joining": (tab_joined, "\t\n"),  # it cannot write these
}


@pytest.mark.slow
@pytest.mark.parametrize(("write", "without"), WRITERS.values(), ids=list(WRITERS))
def test_any_file_is_read_back_exactly_or_gets_a_message(read, caplog, write, without):
    exact = 0
    for seed in range(150):
        rows = random_rows(seed, without)
        caplog.clear()
        try:
            got = texts(read(write(rows)))
        except InputError:
            continue
        exact += got == rows
        assert got == rows or any("--add-space" not in each for each in caplog.messages), rows
    assert exact > 90


@pytest.mark.slow
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_any_text_survives_a_delimited_file(read, delimiter):
    for seed in range(60):
        rows = random_rows(seed, without="\r\0")
        quoting = csv.QUOTE_ALL if delimiter == "\t" else csv.QUOTE_MINIMAL
        text = delimited(rows, delimiter=delimiter, quoting=quoting)
        text = text.replace("\n", "\r\n") if seed % 2 else text
        assert texts(read(text.encode(["utf-8", "utf-8-sig", "utf-16"][seed % 3]))) == rows


def test_any_text_survives_json_lines(read):
    for rows in map(random_rows, range(60)):
        assert texts(read(json_lines(rows))) == rows


RESAVED = {
    "CSV UTF-8": ("utf-8-sig", {}),
    "CSV for Windows": ("cp1252", {}),
    "CSV with semicolons": ("cp1252", {"delimiter": ";"}),
    "CSV for an old Mac": ("utf-8", {"lineterminator": "\r"}),
    "Unicode text": ("utf-16", {"delimiter": "\t"}),
    "every cell quoted": ("utf-8", {"quoting": csv.QUOTE_ALL}),
}


@pytest.mark.parametrize("sample", ["sample_pairs", "chat_pairs", "t5_capital"])
def test_the_samples_saved_again_by_a_spreadsheet_give_the_same_pairs(read, sample):
    path = Path(__file__).parents[2] / "data" / f"{sample}.csv"
    header, *rows = csv.reader(path.read_text().splitlines())
    expected = [Pair(row[0], *row[-2:]) for row in rows]
    padded = [(*row, "") for row in [header, *rows, [""] * len(header)]]
    for encoding, dialect in RESAVED.values():
        text = delimited(padded[1:], padded[0], **({"lineterminator": "\r\n"} | dialect))
        assert list(read(text.encode(encoding))) == expected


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


SWALLOWED = [("She wrote:", '"'), ("The sky is", " blue"), ("Then:", '"'), ("A", " B")]
STRAY = [("He said:", ' "'), *SWALLOWED]
AS_TEXT, AS_QUOTES = "quotation marks are read as part", "quotation marks are read as enclosing"
TWO_READINGS = [
    (tab_joined(SWALLOWED), SWALLOWED, f"line 2: {AS_TEXT}"),
    (tab_joined(STRAY), STRAY, f"line 3: {AS_TEXT}"),
    (tab_joined(STRAY).replace("\t", ","), STRAY, f"line 3: {AS_TEXT}"),
    ('state\ttarget\n"Go"\t on\nA 5"\t nail\n', [('"Go"', " on"), ('A 5"', " nail")], AS_TEXT),
    ('state\ttarget\nIt is\t" late"\n', [("It is", " late")], f"line 2: {AS_QUOTES}"),
    ('state,target\na,"\nb,"\n', [("a", "\nb,")], f"line 2: {AS_QUOTES}"),
    ("question,answer,state\nAustin?, Texas,TX\n", [("TX", " Texas")], "'state' and 'question'"),
    ("state,y,target\na,1, b\n", [("a", " b")], "'target' and 'y' .* the first is used"),
    ("id,pair_id,state,target\n1,2,a, b\n", [("a", " b")], "'pair_id' and 'id'"),
    ("x0_ids,state_ids,target\n1,2, b\n", [(None, " b")], "'state_ids' and 'x0_ids'"),
    ("id, state, target\n1, a, b\n2,c,!\n", [(" a", " b"), ("c", "!")], "a space follows"),
    ("state,target,n\na, b, 1\nc, d, 2\ne, f,3\n", [("a", " b"), ("c", " d"), ("e", " f")], "pad"),
    ("state,target\nab  ,c\ndefg,!\n", [("ab  ", "c"), ("defg", "!")], "a space precedes"),
    ("state  |target\nIt is  |1\nSo     |!\n", [("It is  ", "1"), ("So     ", "!")], "precedes"),
    (" state , target\nNo. ,01\nAt ,2\nb,!\n", [("No. ", "01"), ("At ", "2"), ("b", "!")], "prec"),
    ("id, state, target\n1, a, b\n2,c, d\n", [(" a", " b"), ("c", " d")], "a space follows"),
    ("id,\tstate,\ttarget\n1,\ta,\tb\n", [("\ta", "\tb")], "a space follows"),
    ("state,target\n a , b\n", [(" a ", " b")], "a space precedes"),
    ("state,target\na, b\nc, d,\n", [("a", " b"), ("c", " d")], "line 3 ends in a spare"),
    ("state,target\na, b\r\n", [("a", " b")], "line 2 ends in another line break"),
    ("state,target\n , \n", [(" ", " ")], "line 2 holds only white space"),
]


@pytest.mark.parametrize(("content", "rows", "message"), TWO_READINGS, ids=range(len(TWO_READINGS)))
def test_a_file_with_two_readings_gets_the_likelier_and_one_warning(
    read, caplog, content, rows, message
):
    assert texts(read(content)) == rows
    (warning,) = caplog.messages
    assert re.search(f"pairs.csv.*{message}", warning)


ONE_READING = [
    ('state,target\n" ","\n"\na, b\n \n,\n', [(" ", "\n"), ("a", " b")]),
    ('"state"\t"target"\na\t" b\nc\t d"\n', [("a", " b\nc\t d")]),
    ('state\ttarget\n"a\nb"\t c\n', [("a\nb", " c")]),
    ('state\ttarget\nHe said "go"\t on\n', [('He said "go"', " on")]),
    ("state, target\nIt is, late\n", [("It is", " late")]),
    ("id, state, target\n1,It is, late\n", [("It is", " late")]),
    ("question,state,target\na,a, b\n", [("a", " b")]),
    ('{"state_ids": [1, 2], "target_ids": [3, 4]}', [(None, None)]),
    ('{"state_ids": [[1], [2]], "target": [" a", " b"]}', [(None, " a"), (None, " b")]),
]


@pytest.mark.parametrize(("content", "rows"), ONE_READING, ids=range(len(ONE_READING)))
def test_a_file_with_one_sound_reading_gets_no_warning(read, caplog, content, rows):
    assert texts(read(content)) == rows
    assert not caplog.records


def test_numbers_in_json_stay_as_they_were_written(read):
    line = '{"id": %s, "state": "a", "target": %s, "version": %s, "weight": %s}\n'
    pairs = read(
        line % ("1.10", "2.50", "3.10", "0.5") + line % ("1.1", "1e3", "3", "1.0"), "p.json"
    )
    assert pairs.table.select(["pair_id", "target", "version", "weight"]).to_pydict() == {
        "pair_id": ["1.10", "1.1"],
        "target": ["2.50", "1e3"],
        "version": ["3.10", "3"],
        "weight": [0.5, 1.0],
    }


def test_a_reply_that_opens_with_a_space_gets_one_warning(read, caplog):
    chat = Framing(chat=True)
    read(delimited([("Hi", "Red"), ("Hi", "Hello")]), framing=chat)
    assert not caplog.records
    read(delimited([("Hi", "No"), ("Hi", " Red"), ("Hi", " Hello")]), framing=chat)
    (warning,) = caplog.messages
    assert re.search("line 3: the target ' Red' begins with a space.*2 of 3", warning)


def test_a_table_of_texts_is_read_by_the_same_rules(tmp_path, caplog):
    path = tmp_path / "texts.csv"
    path.write_text('text\n" "\n \na\nOne, text, more\n')
    assert read_texts("text", [], str(path)) == {"0": " ", "1": "a", "2": "One, text, more"}
    path.write_text("text,state\na,b\n")
    assert read_texts("state", [], str(path)) == {"0": "b"}
    assert "'state' and 'text'" in caplog.text
