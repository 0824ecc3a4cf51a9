"""The usual questions about `outcomes`, as SQL. docs/analysis.md explains their columns."""

from typing import Literal, TypeAlias

import duckdb

from pipeline.analysis.intervals import mean_interval, share_interval

Split: TypeAlias = Literal["state_length", "base_rank", "base_loss"]
Counting: TypeAlias = Literal["any", "no_echo", "text"]

ARM = "model, parameters, precision, method, prompt_kind"

MANY_LENGTHS = "(SELECT count(DISTINCT state_length) FROM internal.facts) > 8"
# Each gives the lower edge of a pair's band.
SPLITS: dict[str, str] = {
    "state_length": f"""CASE WHEN {MANY_LENGTHS}
        THEN (2 ** floor(log2(greatest(state_length, 1))))::int ELSE state_length END""",
    "base_rank": """CASE WHEN base_rank = 0 THEN 0
        ELSE (10 ** floor(log10(base_rank::double)))::int END""",
    "base_loss": "CASE WHEN base_loss > 15 THEN 15 ELSE (3 * floor(base_loss / 3))::int END",
}
COUNTINGS: dict[str, str] = {
    "any": "reached",
    "no_echo": "reached AND NOT echo",
    "text": "reached AND reached_as_text",
}

# Narrow, so that millions of rows can be held and grouped.
_FACTS = """hash(model, precision, method) AS arm, hash(pair_id) AS pair, k, reached,
    coalesce(status = 'error', false) AS failed, echo, reached_as_text, base_rank,
    base_loss::float AS base_loss, passes_to_reach::float AS passes_to_reach, passes, seconds,
    len(state_ids)::int AS state_length,
    CASE WHEN state_ids IS NULL THEN hash(coalesce(state, pair_id)) ELSE hash(state_ids) END
        AS state"""
_VIEWED = f"""
    CREATE VIEW internal.facts AS SELECT {_FACTS} FROM outcomes;
    CREATE VIEW internal.arms AS
        SELECT DISTINCT hash(model, precision, method) AS arm, {ARM} FROM outcomes"""
# The arms' names ride on few rows, which spares a second reading of every file.
_HELD = f"""
    CREATE TABLE internal.facts AS
        SELECT {_FACTS}, CASE WHEN k = 0 THEN struct_pack({ARM}) END AS names FROM outcomes;
    CREATE TABLE internal.arms AS SELECT DISTINCT arm, names.* FROM internal.facts WHERE k = 0"""


def curve(by: str | None = None, *, needing_prompt: bool = False, counting: str = "any") -> str:
    keys = f"arm, {by}, k" if by else "arm, k"
    band = f"{SPLITS[by]} AS {by}," if by else ""
    conditions = [f"facts.{by} IS NOT NULL" if by else "true"]
    if needing_prompt:
        conditions.append(
            "(arm, pair) IN (SELECT arm, pair FROM internal.facts WHERE k = 0 AND NOT reached)"
        )
    if counting != "any":
        conditions.append(
            "arm NOT IN (SELECT arm FROM internal.arms WHERE prompt_kind = 'embeddings')"
        )
    return f"""
        WITH chosen AS (
            SELECT arm, {band} k, state, failed,
                coalesce({COUNTINGS[counting]}, false)::int AS value
            FROM internal.facts WHERE {" AND ".join(conditions)}
        ), {_resampled(keys, "share_interval", "failed")}
        SELECT {ARM}, {keys.removeprefix("arm, ")}, pairs, states, total AS reached,
            marked AS errors, 1 - total / pairs AS epsilon,
            1 - ends[2] AS epsilon_low, 1 - ends[1] AS epsilon_high
        FROM resampled JOIN internal.arms USING (arm)
        ORDER BY model, precision, method, {keys}"""


def differences(which: str = "true") -> str:
    """Between arms `a` and `b` that differ in one of model, precision and method."""
    return f"""
        WITH compared AS (
            SELECT a.arm, b.arm AS other FROM internal.arms a, internal.arms b
            WHERE (a.model IS DISTINCT FROM b.model)::int
                + (a.precision IS DISTINCT FROM b.precision)::int
                + (a.method IS DISTINCT FROM b.method)::int = 1 AND {which}
        ), chosen AS (
            SELECT a.arm, other, a.k, a.state, a.reached AND NOT b.reached AS gained,
                a.reached::int - b.reached::int AS value
            FROM compared JOIN internal.facts a USING (arm)
            JOIN internal.facts b ON b.arm = other AND b.pair = a.pair AND b.k = a.k
            WHERE NOT a.failed AND NOT b.failed
        ), {_resampled("arm, other, k", "mean_interval", "gained")}
        SELECT a.model, a.precision, a.method, b.model AS other_model,
            b.precision AS other_precision, b.method AS other_method, k, pairs, states,
            marked AS gained, marked - total AS lost, total / pairs AS difference,
            ends[1] AS difference_low, ends[2] AS difference_high
        FROM resampled JOIN internal.arms a USING (arm) JOIN internal.arms b ON b.arm = other
        ORDER BY ALL"""


def _resampled(keys: str, interval: str, mark: str) -> str:
    """From `chosen`: the total of `value` with its interval, and the count of `mark`."""
    return f"""
        by_state AS (
            SELECT {keys}, count(*) AS size, sum(value)::bigint AS total,
                sum({mark}::int)::bigint AS marked
            FROM chosen GROUP BY {keys}, state
        ), kinds AS (
            SELECT {keys}, size, total, count(*) AS states, sum(marked) AS marked
            FROM by_state GROUP BY {keys}, size, total
        ), resampled AS (
            SELECT {keys}, sum(size * states)::bigint AS pairs, sum(states)::bigint AS states,
                sum(total * states)::bigint AS total, sum(marked)::bigint AS marked,
                {interval}(list_sort(list([size, total, states]))) AS ends
            FROM kinds GROUP BY {keys}
        )"""


VIEWS = {
    "curve": curve(),
    **{f"curve_by_{split}": curve(split) for split in SPLITS},
    "curve_needing_prompt": curve(needing_prompt=True),
    "curve_without_echo": curve(counting="no_echo"),
    "curve_as_text": curve(counting="text"),
    "curve_by_size": "FROM curve ORDER BY precision, method, k, parameters, model",
    "curve_by_passes": f"""
        WITH steps AS (
            SELECT arm, k, (2 ** ceil(log2(greatest(passes_to_reach, 1))))::bigint AS passes,
                count(*) AS pairs, sum(reached::int) AS reached
            FROM internal.facts GROUP BY 1, 2, 3
        ), running AS (
            SELECT arm, k, passes, (sum(pairs) OVER (PARTITION BY arm, k))::bigint AS pairs,
                (sum(reached) OVER (PARTITION BY arm, k ORDER BY passes))::bigint AS reached
            FROM steps
        )
        SELECT {ARM}, k, passes, pairs, reached, 1 - reached / pairs AS epsilon
        FROM running JOIN internal.arms USING (arm) ORDER BY model, precision, method, k, passes""",
    "least_k": f"""
        SELECT {ARM}, pair_id, min(k) FILTER (reached) AS least_k,
            min(prompt_length) FILTER (reached) AS prompt_length,
            coalesce(bool_or(status = 'error'), false) AS failed
        FROM outcomes GROUP BY {ARM}, pair_id
        ORDER BY model, precision, method, len(pair_id), pair_id""",
    "differences": differences(),
}


def add_views(connection: duckdb.DuckDBPyConnection, *, held: bool = False) -> None:
    """`held` reads the outcomes once and keeps them, which pays if there are many questions."""
    kinds, ends = connection.dtype("BIGINT[][]"), connection.dtype("DOUBLE[]")
    for interval in (share_interval, mean_interval):
        connection.create_function(interval.__name__, interval, [kinds], ends)
    connection.execute("CREATE SCHEMA internal")
    connection.execute(_HELD if held else _VIEWED)
    for name, sql in VIEWS.items():
        connection.execute(f"CREATE VIEW {name} AS {sql}")
