"""SQL over results. Its views are functions too, of folders, an Arrow table or a data frame."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from pipeline.analysis import views
from pipeline.analysis.conditions import Conditions
from pipeline.analysis.schema import Parts, add_views
from pipeline.analysis.views import Counting, Split
from pipeline.core.errors import InputError, gist, suggest
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.sql import GOAL, PASSAGE
from pipeline.store.results import Results

_NEEDED = ("pair_id", "k", "reached")
_KEY = ("model", "precision", "method", "pair_id", "k")


@contextmanager
def database(
    tables: Mapping[str, Any], *, held: bool = False, **settings: str
) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database in memory that sees each Arrow table by its name, and the views of those.

    Arrow reads the files, so object stores need no DuckDB extension.
    """
    with TemporaryDirectory() as spill:
        config: Any = {"autoinstall_known_extensions": False, "temp_directory": spill} | settings
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            add_views(connection, tables, held=held)
            yield connection


def query(results: Results, sql: str) -> pa.Table:
    if not sql.strip("; \t\r\n"):
        raise InputError('The query is empty. Try "SELECT * FROM outcomes LIMIT 5".')
    with database(results.tables()) as connection:
        try:
            answer = connection.sql(sql)
            return pa.table({}) if answer is None else pa.table(answer)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            tables = ", ".join(name for (name,) in connection.sql("SHOW TABLES").fetchall())
            raise InputError(f"The query failed: {error}\nThe tables are: {tables}.") from None


def curve(
    results: Any,
    by: Split | None = None,
    *,
    needing_prompt: bool = False,
    counting: Counting = "any",
) -> pa.Table:
    """ε(k) with its 95% interval, for each model, precision and method, and each band of `by`.

    Like each function below, it compares the folders of a list, on the pairs that they share.
    """
    if by is not None and by not in views.SPLITS:
        advice = (
            "Give folders in one list." if Path(str(by)).is_dir() else suggest(by, views.SPLITS)
        )
        raise InputError(f"by: there is no split {by!r}. {advice}")
    if counting not in views.COUNTINGS:
        raise InputError(f"counting: {counting!r} is unknown. {suggest(counting, views.COUNTINGS)}")
    return _answer(results, views.curve(by, needing_prompt=needing_prompt, counting=counting))


def curve_by_passes(results: Any) -> pa.Table:
    """ε(k), had each pair's search been cut off after 1, 2, 4, ... passes."""
    return _answer(results, "FROM curve_by_passes")


def least_k(results: Any) -> pa.Table:
    """The least of the study's lengths at which each pair was reached, or null."""
    return _answer(results, "FROM least_k")


def differences(results: Any) -> pa.Table:
    """How much more one method, model, precision or folder reaches than another, pair by pair."""
    return _answer(results, "FROM differences")


def least_k_differences(results: Any) -> pa.Table:
    """How many more tokens a pair needs under one arm than under another, on average."""
    return _answer(results, "FROM least_k_differences")


def trend(results: Any) -> pa.Table:
    """The change in mean least k for each tenfold of size in a family, or of steps in a run."""
    return _answer(results, "FROM trend")


def best_known(results: Any) -> pa.Table:
    """For each model, precision, pair and k, the shortest prompt that any token method found."""
    return _answer(results, "FROM best_known")


def curve_best_known(results: Any) -> pa.Table:
    """ε(k) with its 95% interval, counting a pair as reached if any token method reached it."""
    return _answer(results, "FROM curve_best_known")


def convergence(results: Any) -> pa.Table:
    """At each k, the passes that the missed pairs were given, and the pairs gained late in them."""
    return _answer(results, "FROM convergence")


def miss_rate(results: Any) -> pa.Table:
    """At each k with exact answers, the reachable pairs that a search missed, and the true ε."""
    return _answer(results, "FROM miss_rate")


def compression(results: Any) -> pa.Table:
    """For each pair, the target's tokens over those of its shortest prompt."""
    return _answer(results, "FROM compression")


def _answer(results: Any, sql: str) -> pa.Table:
    folders = [results] if isinstance(results, str | os.PathLike) else results
    if isinstance(folders, list | tuple) and all(isinstance(f, str | os.PathLike) for f in folders):
        tables = Conditions.open(folders).read().tables
    else:
        tables = {OUTCOMES.name: _with_every_column(given := pa.table(results))}
        if PASSAGE in given.column_names:
            ids = tables[OUTCOMES.name]["pair_id"]
            tables["pairs"] = pa.table({"pair_id": ids, PASSAGE: given[PASSAGE]})
    outcomes = tables.setdefault(OUTCOMES.name, OUTCOMES.schema.empty_table())
    with database(tables) as connection:
        if isinstance(outcomes, pa.Table):
            _refuse_repeats(connection)
        answer = pa.table(connection.sql(sql))
    if isinstance(outcomes, Parts):
        return answer
    return answer.select([name for name in answer.column_names if name != "condition"])


def _with_every_column(given: pa.Table) -> pa.Table:
    if missing := [name for name in _NEEDED if name not in given.column_names]:
        raise InputError(f"The outcomes have no column {missing[0]!r}. They need {_NEEDED}.")
    try:
        columns = [
            given[name].cast(kind) if name in given.column_names else pa.nulls(len(given), kind)
            for name, kind in zip(OUTCOMES.schema.names, OUTCOMES.schema.types, strict=True)
        ]
    except pa.ArrowException as error:
        raise InputError(f"A column of the outcomes has another type: {gist(error)}.") from None
    return pa.table(columns, schema=OUTCOMES.schema)


def _refuse_repeats(connection: duckdb.DuckDBPyConnection) -> None:
    key = ", ".join(_KEY)
    repeats = f"SELECT {key}, count(*) AS n FROM outcomes GROUP BY {key}, {GOAL} HAVING n > 1"
    for *values, copies in connection.sql(f"{repeats} ORDER BY ALL LIMIT 1").fetchall():
        named = (f"{n} {v!r}" for n, v in zip(_KEY, values, strict=True) if v is not None)
        raise InputError(
            f"The outcomes have {copies} rows for {', '.join(named)}, which would count that pair "
            "more than once. Drop the repeated rows, or give each run its own name in the column "
            "`method`. To add budget, lengths or pairs to a study, run it again into its folder."
        )
