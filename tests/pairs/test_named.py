"""Columns that a goal or a framing names."""

import json
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InputError
from pipeline.core.records import Pair
from pipeline.goals.among import Among
from pipeline.goals.any_of import AnyOf
from pipeline.pairs.read import read_pairs
from pipeline.settings.framing import Framing
from pipeline.store.inputs import describe_pairs

AMONG, ANY_OF = Among(among="rivals"), AnyOf(any_of="rivals")
TOPIC = Framing(template="{topic}: {state}{prompt}")
ROWS = [
    {"state": "It is", "target": " good", "Rivals": [" bad", ' it\'s "so"\n'], "Topic": "{a}"},
    {"state": "We are", "target": " 1", "Rivals": [" 猫, 2"], "Topic": ""},
]
PAIRS = [
    Pair(str(n), r["state"], r["target"], None, None, (*r["Rivals"],), (("topic", r["Topic"]),))
    for n, r in enumerate(ROWS)
]


def test_every_form_of_a_table_gives_the_same_lists_and_cells(read, tmp_path):
    frame, settings = pd.DataFrame(ROWS), {"framing": TOPIC, "goal": AMONG}
    frame.to_parquet(tmp_path / "pairs.parquet")
    of_arrays = pd.read_parquet(tmp_path / "pairs.parquet")
    as_json = frame.assign(Rivals=frame.Rivals.map(json.dumps))
    sources = [
        ROWS,
        frame,
        of_arrays,
        as_json,
        pa.Table.from_pylist(ROWS),
        tmp_path / "pairs.parquet",
    ]
    every = [read_pairs(source, **settings) for source in sources]
    every += [read(each.to_csv(index=False), **settings) for each in (frame, of_arrays, as_json)]
    every += [read(frame.to_json(orient=o), "p.json", **settings) for o in ("records", "columns")]
    assert [list(pairs) for pairs in every] == [PAIRS] * len(every)
    assert len({pairs.digest() for pairs in every}) == 1
    assert every[0].take([1]) == PAIRS[1:]


def test_the_stored_table_holds_everything(tmp_path):
    pairs = read_pairs(ROWS, framing=TOPIC, goal=AMONG)
    pq.write_table(pairs.table, tmp_path / "stored.parquet")
    table = pa.concat_tables([pq.read_table(tmp_path / "stored.parquet")[1:], pairs.table[:1]])
    assert list(replace(pairs, table=table)) == PAIRS[::-1]
    assert (pairs.numbered, read_pairs([ROWS[0] | {"id": "x"}]).numbered) == (True, False)


@pytest.mark.parametrize("change", [{"Rivals": [" poor"]}, {"Topic": "b"}])
def test_a_column_is_in_the_digest_only_when_it_is_named(change):
    def digests(**settings):
        return {read_pairs(rows, **settings).digest() for rows in (ROWS[:1], [ROWS[0] | change])}

    assert digests() == {describe_pairs(read_pairs(ROWS[:1]).table)}
    assert len(digests(framing=TOPIC, goal=AMONG)) == 2


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (" bad", "line 2: rivals is ' bad', not a list"),
        ("[“ bad”]", "straight quotes"),
        ("[' a'' b']", "not a list"),
        ("['\\q']", "not a list"),
        ('{"a": 1}', "not a list"),
        ('[" a", ""]', "empty answer"),
        ('[[" a"]]', "has an answer that is"),
        (json.dumps(list(range(257))), "limit of 256"),
        ("", "lists no rival"),
        ("[]", "lists no rival"),
        ('[" a", " good"]', "as its own rival"),
    ],
)
def test_a_bad_list_is_refused(read, cell, message):
    text = pd.DataFrame([{"state": "It is", "target": " good", "rivals": cell}]).to_csv(index=False)
    with pytest.raises(InputError, match=message):
        read(text, goal=AMONG)


def test_any_of_may_list_nothing_and_numbers_keep_their_spelling(read):
    pairs = read('state,target,rivals\na,1,\nb,2,"[1.50, 2]"\n', goal=ANY_OF)
    assert [pair.answers for pair in pairs] == [(), ("1.50", "2")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"goal": Among(among="rival")},
            "no column is named 'rival'.*Did you mean 'Rivals'",
        ),
        ({"framing": Framing(chat=True, system="{topics}")}, "Did you mean 'Topic'"),
        ({"framing": Framing(template="{prompt}{state}{state.__class__}")}, "no column is named"),
        ({"framing": Framing(template="{prompt}{state}{rivals}")}, "row 1: Rivals is .*not text"),
        ({"goal": Among(among="target")}, "has another use"),
    ],
)
def test_a_column_that_cannot_serve_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        read_pairs(ROWS, **settings)


def test_a_named_column_gives_up_a_role_that_another_can_fill(read, caplog):
    framing = Framing(template="{question} {state}{prompt}")
    goal = AnyOf(any_of="answer")
    text = 'question,question_ids,x0,answer,y\nWhy,[1],So,[" a"], b\n'
    (pair,) = read(text, framing=framing, goal=goal)
    assert pair == Pair("0", "So", " b", None, None, (" a",), (("question", "Why"),))
    (pair,) = read("question,answer\nWhy, b\n", framing=framing)
    assert (pair.state, pair.cells) == ("Why", (("question", "Why"),))
    (pair,) = read(
        "state,target,y\nSo, b, c\n", framing=Framing(template="{target}{prompt}{state}")
    )
    assert (pair.target, pair.cells) == (" b", (("target", " b"),))
    assert caplog.text.count("same role") == 1  # of target and y
    with pytest.raises(InputError, match="no column is named 'target'"):
        read('question,answer\nWhy,[" a"]\n', goal=goal)


def test_stateless_pairs_need_only_a_target(read, caplog):
    stateless = Framing(stateless=True)
    pairs = read("target\nTo be, or not\nYes\n", framing=stateless)
    assert list(pairs) == [Pair("0", "", "To be, or not"), Pair("1", "", "Yes")]
    asked = Framing(stateless=True, template="{question}{prompt}\n")
    (pair,) = read("question,answer\nWhy,So\n", framing=asked)
    assert (pair.state, pair.cells, caplog.text) == ("", (("question", "Why"),), "")
    pairs = read("state,target\nIt is,Yes\n", framing=stateless)
    assert (list(pairs), pairs.table["unused_state"][0].as_py()) == (
        [Pair("0", "", "Yes")],
        "It is",
    )
    assert "not shown the column 'state'" in caplog.text


@pytest.mark.parametrize(
    ("framing", "space"),
    [
        ({}, " "),
        ({"template": "{state}{prompt}\nLabel:"}, " "),
        ({"template": "{state}{prompt}\n"}, ""),
        ({"chat": True, "prefill": "It is"}, " "),
        ({"chat": True, "prefill": "**"}, ""),
    ],
)
def test_answers_need_a_space_where_targets_do(caplog, framing, space):
    row = {"state": "It is", "target": " good", "rivals": ["bad"]}
    settings = {"framing": Framing(**framing), "goal": AMONG}
    (pair,) = read_pairs([row | {"target": "good"}], add_space=True, **settings)
    assert (pair.target, pair.answers, caplog.text) == (f"{space}good", (f"{space}bad",), "")
    read_pairs([row], **settings)
    assert ("the answer 'bad' has no leading space" in caplog.text) == bool(space)


def test_spaces_are_minded_in_replies_and_in_rivals(caplog):
    row = {"state": "It is", "target": "good", "rivals": [" good"]}
    read_pairs([row], goal=AMONG, framing=Framing(chat=True))
    assert "the answer ' good' begins with a space" in caplog.text
    with pytest.raises(InputError, match="its own rival"):
        read_pairs([row], goal=AMONG, add_space=True)
