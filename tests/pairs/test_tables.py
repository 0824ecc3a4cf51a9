import io
import json
from decimal import Decimal
from functools import reduce

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from pipeline import Study, run_study
from pipeline.analysis.query import database
from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.pairs.read import read_pairs
from pipeline.pairs.sheet import DEEPEST_CELL

ROWS = [
    {"id": "a", "state": "It is", "target": " late", "target_ids": [5, 6], "kind": "x"},
    {"id": "b", "state": "Café ", "target": "7", "target_ids": None, "kind": None},
]
FRAME = pd.DataFrame(ROWS)
IN_MEMORY = {
    "dicts": ROWS,
    "dicts from pandas, with NaN": FRAME.assign(target_ids=[[5, 6], np.nan]).to_dict("records"),
    "dicts of NumPy's values": (ROWS[0] | {"target_ids": list(np.arange(5, 7))}, ROWS[1]),
    "Arrow": pa.Table.from_pylist(ROWS),
    "Arrow batch": pa.RecordBatch.from_pylist(ROWS),
    "pandas": FRAME,
    "pandas, filtered": FRAME.set_axis([9, 9]),
    "pandas, by id": FRAME.set_index("id"),
    "pandas, by id and kind": FRAME.set_index(["id", "kind"]),
    "pandas, by an id that it keeps": FRAME.set_index("id", drop=False),
    "pandas categories": FRAME.astype({"state": "category", "kind": "category"}),
    "pandas' missing value": FRAME.convert_dtypes().assign(target_ids=[[5, 6], pd.NA]),
    "pandas, mixed": FRAME.assign(target=[" late", np.int64(7)]),
    "pandas arrays": FRAME.assign(target_ids=[np.array([5, 6]), None]),
    "polars": pl.DataFrame(ROWS),
    "polars categories": pl.DataFrame(ROWS).cast({"state": pl.Categorical, "kind": pl.Categorical}),
}


def stored(table, folder):
    """The table as a query sees it, once it has been a study's pairs.parquet."""
    pq.write_table(table, folder / "stored.parquet")
    with database({"pairs": ds.dataset(folder / "stored.parquet")}) as connection:
        return pa.table(connection.sql("FROM pairs"))


def parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file)
    return file.getvalue()


@pytest.mark.parametrize("source", IN_MEMORY.values(), ids=list(IN_MEMORY))
def test_pairs_in_memory_are_those_of_the_same_file(read, source):
    pairs = read_pairs(source)
    assert list(pairs) == [Pair("a", "It is", " late", None, [5, 6]), Pair("b", "Café ", "7")]
    assert pairs.digest() == read(json.dumps(ROWS)).digest()
    assert pairs.table.take([1, 0]).select(range(5, pairs.table.num_columns)).to_pydict() == {
        "kind": [None, "x"]
    }


def test_a_long_array_of_ids_is_read_whole():
    (pair,) = read_pairs(pd.DataFrame({"state_ids": [np.arange(2000)], "target_ids": [3.0]}))
    assert (pair.state_ids, pair.target_ids) == (list(range(2000)), [3])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "pairs has no pairs"),
        (FRAME[:0], "pairs has no pairs"),
        ([("a", "b")], "pairs, row 1: a pair is an object"),
        (FRAME.assign(target=["a", np.nan]), "pairs, row 2: the target is empty"),
        (FRAME.assign(target=["a", 1.5]), "pairs, row 2: target is 1.5, not text"),
        (FRAME.assign(id=1), "pairs, row 2: the id '1' is also on row 1"),
        (FRAME.rename(columns={"kind": "state"}), "two columns are named 'state'"),
        (pd.DataFrame([("a", "b")]), "no column is named 'state'; the names are '0', '1'"),
        (pl.DataFrame(ROWS).drop("state"), "no column is named 'state'"),
        (FRAME.state, "this Series is not a table"),
        (pl.Series(["a"]), "this Series is not a table"),
    ],
    ids=range(11),
)
def test_pairs_in_memory_get_the_checks_of_a_file(source, message):
    with pytest.raises(InputError, match=message):
        read_pairs(source)


def test_other_columns_of_any_type_and_name_can_be_queried(tmp_path):
    columns = {
        "half": pa.array(np.float16([0.5])),
        "wide": pa.array([Decimal(1)], pa.decimal256(60, 1)),
        "view": pa.array([["a"]], pa.list_(pa.string_view())),
        "nothing": pa.array([{}]),
        "record": pa.array([{"a": 1}]),
        "__filename": ["f"],
    }
    table = read_pairs(pa.table({"state": ["a"], "target": [" b"]} | columns)).table
    row = stored(table, tmp_path).to_pylist()[0]
    assert [*row.values()][5:] == [0.5, 1, ["a"], "{}", {"a": 1}, "f"]

    odd = pd.DataFrame([["a", " b", 1j, {1, 2}, "x"], ["c", " d", 2j, object, 1]])
    table = read_pairs(odd.set_axis(["state", "target", 7, 7, "\ud83d"], axis=1)).table
    assert stored(table, tmp_path).column_names[5:] == ["7", "7_4", "\\ud83d"]


def nested(depth, wrap):
    row = {"state": "a", "target": " b"}
    return [row | {"extra": reduce(lambda inner, _: wrap(inner), range(depth), 1)}]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}], ids=["lists", "objects"])
def test_nesting_is_refused_beyond_a_depth_that_queries_can_read(read, tmp_path, wrap):
    forms = [
        read_pairs,
        lambda rows: read_pairs(pd.DataFrame(rows)),
        lambda rows: read_pairs(pa.Table.from_pylist(rows)),
        lambda rows: read(json.dumps(rows)),
        lambda rows: read(parquet(pa.Table.from_pylist(rows))),
    ]
    for form in forms:
        assert len(stored(form(nested(DEEPEST_CELL, wrap)).table, tmp_path)) == 1
        for depth in (DEEPEST_CELL + 1, 120):
            with pytest.raises(InputError, match="nested over 48 levels"):
                form(nested(depth, wrap))


def test_endless_nesting_is_refused_too(read):
    endless = []
    endless += [endless] * 9
    with pytest.raises(InputError, match="row 1: state is nested over 48 levels"):
        read_pairs([{"state": endless, "target": "b"}])
    with pytest.raises(InputError, match="line 1: a value is nested over 48 levels"):
        read('{"state": ' + "[" * 100_000)


@pytest.mark.slow
def test_a_study_begun_from_a_frame_resumes_from_a_file(settings_of, pairs_file, tmp_path):
    small = {"lengths": [1], "budget": 12, "shard_size": 12}
    assert run_study(Study(**settings_of(pairs=pd.read_csv(pairs_file), **small))).complete
    (shard,) = (tmp_path / "out").glob("outcomes/*")
    written = shard.stat().st_mtime_ns
    for pairs in (pairs_file, pl.read_csv(pairs_file)):
        assert run_study(Study(**settings_of(pairs=pairs, **small))).complete
    assert shard.stat().st_mtime_ns == written
