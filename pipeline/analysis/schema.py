"""Fills a database: the stored tables, the schema `internal`, and the views that read it."""

from collections.abc import Mapping
from typing import Any

import duckdb

from pipeline.analysis import intervals
from pipeline.analysis.lineage import lineages
from pipeline.analysis.views import FACTS, VIEWS
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.registry import KINDS
from pipeline.store.kinds.sql import ARM, GOAL, PASSAGE, arms_of

_VIEWED = f"""
    CREATE VIEW internal.stored AS SELECT {FACTS} FROM internal.outcomes;
    CREATE VIEW internal.arms AS {arms_of("internal.outcomes")}"""
# The arms' names ride on few rows, which spares a second reading of every file.
_HELD = f"""
    CREATE TABLE internal.stored AS
        SELECT {FACTS}, CASE WHEN k = 0 THEN struct_pack({ARM}, goal := {GOAL}) END AS names
        FROM internal.outcomes;
    CREATE TABLE internal.arms AS SELECT DISTINCT arm, names.* FROM internal.stored WHERE k = 0"""
# The easy pairs are the first to get a new length, so it counts only once all of an arm's have it.
_WHOLE_LENGTHS = """
    CREATE {} internal.lengths AS SELECT arm, k FROM internal.stored GROUP BY arm, k
        QUALIFY count(*) = max(count(*)) OVER (PARTITION BY arm);
    CREATE VIEW internal.facts AS FROM internal.stored SEMI JOIN internal.lengths USING (arm, k)"""

# What stands in `internal` for a table that the results lack.
_NO_ARMS = """SELECT '' AS condition, '' AS table_name, '' AS model, '' AS precision, '' AS method,
    true AS echo, true AS overlap LIMIT 0"""
_STAND_INS = {
    "calibration": "FROM internal.outcomes LIMIT 0",
    "limits": _NO_ARMS,
    "stale": _NO_ARMS,
    "strata": "SELECT '' AS condition, '' AS pair_id, 0 AS stratum LIMIT 0",
}


_PASSAGE = f"""(SELECT any_value(hash('passage', given.{PASSAGE})) FROM
    (SELECT pair_id AS own_id, {PASSAGE} FROM pairs) given
    WHERE own_id = of_pair AND given.{PASSAGE}::varchar <> '')"""


def _lineages(models: list[str]) -> list[dict[str, Any]]:
    return [{"model": model, **own._asdict()} for model, own in lineages(models).items()]


# What the views call, with the types of its arguments and then of its result.
_FUNCTIONS: dict[Any, tuple[str, ...]] = {
    intervals.mean_interval: ("DOUBLE[][]", "DOUBLE", "DOUBLE", "DOUBLE", "DOUBLE[]"),
    intervals.states_needed: ("DOUBLE[][]", "DOUBLE", "DOUBLE", "BIGINT"),
    intervals.true_epsilon_interval: ("DOUBLE[][]", "DOUBLE[]"),
    _lineages: ("TEXT[]", "STRUCT(model TEXT, family TEXT, run TEXT, step BIGINT)[]"),
}


class Parts(list[tuple[Any, Any]]):
    """A table of several folders: each one's part, with a table of the pairs to keep of it.

    That gives the `pair_id` that each `own_id` takes, and the folder's `condition`.
    """


def add_views(
    connection: duckdb.DuckDBPyConnection, tables: Mapping[str, Any], *, held: bool = False
) -> None:
    """`held` reads the outcomes once and keeps them, which pays if there are many questions.

    The views show the condition if they are held, or are of several folders.
    """
    for function, types in _FUNCTIONS.items():
        *given, result = map(connection.dtype, types)
        connection.create_function(function.__name__.lstrip("_"), function, [*given], result)
    connection.execute("CREATE SCHEMA internal")
    sources = {name: _register(connection, name, table) for name, table in tables.items()}
    has_passages = "pairs" in tables and PASSAGE in tables["pairs"].schema.names
    passage = _PASSAGE if has_passages else "NULL::ubigint"
    connection.execute(f"CREATE MACRO internal.passage(of_pair) AS {passage}")
    outcomes = tables.get(OUTCOMES.name)
    sources = ({"stale": _NO_ARMS} if outcomes is None else _STAND_INS) | sources
    for name in filter(sources.get, dict.fromkeys([*KINDS, *_STAND_INS])):
        connection.execute(f"CREATE VIEW internal.{name} AS {sources[name]}")
    shown = {
        n: sql for kind in KINDS.values() if kind.name in tables for n, sql in kind.views.items()
    }
    if outcomes is not None:
        connection.execute(_HELD if held else _VIEWED)
        connection.execute(_WHOLE_LENGTHS.format("TABLE" if held else "VIEW"))
        shown |= VIEWS
    as_it_is = held or isinstance(outcomes, Parts)
    for name, sql in shown.items():
        hidden = "condition, other_condition" if name.endswith("differences") else "condition"
        columns = "*" if as_it_is else f"* EXCLUDE ({hidden})"
        connection.execute(f"CREATE VIEW {name} AS SELECT {columns} FROM ({sql})")


def _register(connection: duckdb.DuckDBPyConnection, name: str, table: Any) -> str:
    """Gives the query that reads the table with its condition."""
    if not isinstance(table, Parts):
        connection.register(name, table)
        return f"SELECT *, '' AS condition FROM {name}"
    queries = []
    for number, (part, pairs) in enumerate(table):
        connection.register(own := f"{name}_{number}", part)
        connection.register(kept := f"{own}_pairs", pairs)
        queries.append(
            f"""SELECT {own}.* REPLACE ({kept}.pair_id AS pair_id), condition
            FROM {own} JOIN {kept} ON {own}.pair_id = own_id"""
            if "pair_id" in part.schema.names
            else f"FROM {own}, (SELECT DISTINCT condition FROM {kept})"
        )
    return " UNION ALL BY NAME ".join(queries)
