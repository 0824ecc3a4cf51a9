"""Paired comparisons of arms, as SQL: differences, and slopes against size or training."""

from pipeline.analysis.rows import KEY
from pipeline.store.kinds.sql import estimated

_SIDES = """a.condition, a.model, a.precision, a.method, b.condition AS other_condition,
    b.model AS other_model, b.precision AS other_precision, b.method AS other_method"""
_BOTH_ARMS = "JOIN internal.arms a USING (arm) JOIN internal.arms b ON b.arm = other"
_LINE = "condition, against, family, precision, method, prompt_kind, goal"  # of a trend


def _compared(which: str = "true") -> str:
    """Arms `a` and `b` of one goal that differ in one of model, precision and method, and those of
    two conditions that differ in as few of them as any do.
    """
    return f"""
        SELECT a.arm, b.arm AS other, (a.model IS DISTINCT FROM b.model)::int
            + (a.precision IS DISTINCT FROM b.precision)::int
            + (a.method IS DISTINCT FROM b.method)::int AS changes
        FROM internal.arms a, internal.arms b
        WHERE (a.condition <> b.condition OR changes = 1 AND a.goal = b.goal) AND {which}
        QUALIFY changes = min(changes) OVER (PARTITION BY a.condition, b.condition)"""


def differences(which: str = "true") -> str:
    return f"""
        WITH chosen AS (
            SELECT a.arm, other, a.k, a.state, a.reached AND NOT b.reached AS gained,
                a.reached::int - b.reached::int AS value
            FROM ({_compared(which)}) JOIN internal.facts a USING (arm)
            JOIN internal.facts b ON b.arm = other AND b.pair = a.pair AND b.k = a.k
            WHERE NOT a.failed AND NOT b.failed
        ), {estimated("arm, other, k", "-1, 1", "gained")}
        SELECT {_SIDES}, k, pairs, states, marked AS gained, marked - total AS lost,
            mean AS difference, ends[1] AS difference_low, ends[2] AS difference_high, a.goal
        FROM estimated {_BOTH_ARMS} ORDER BY ALL"""


def _shortest(length: str, facts: str) -> str:
    """Each arm's pairs, with that `length` and the longest k. One that only failed is left out."""
    return f"""
        SELECT arm, pair, arg_min(state, k) AS state, max(k) AS longest, {length} AS length
        FROM {facts} GROUP BY arm, pair
        HAVING max(k) > 0 AND (bool_or(reached) OR NOT bool_or(failed))"""


SHORTEST = _shortest("min(reached_length)", "internal.facts")
# Had each search been cut off at its arm's `cutoff`, which $1 lists. Only the time at which each k
# was first reached is stored, so a prompt that was later bettered counts as long as its k.
SHORTEST_IF_CUT_OFF = _shortest(
    """CASE WHEN min(k) FILTER (in_time) = min(k) FILTER (reached) THEN min(reached_length)
        ELSE min(k) FILTER (in_time) END""",
    f"""(SELECT *, reached AND passes_to_reach <= cutoff AS in_time
        FROM internal.facts JOIN internal.arms USING (arm)
        JOIN (SELECT unnest($1, recursive := true)) USING ({KEY}))""",
)


def _ends(name: str, most: str) -> str:
    return f"""pairs, states, mean AS {name}, ends[1] AS {name}_low, ends[2] AS {name}_high,
        together AS comparisons, CASE WHEN ends[1] <= 0 AND ends[2] >= 0
            THEN states_needed(kinds, {most}, together) END AS states_needed"""


def least_k_differences(shortest: str = SHORTEST) -> str:
    """Both arms count a pair as missed beyond the longest k that both have."""
    both_ways = "count(*) OVER () / 2"
    return f"""
        WITH shortest AS ({shortest}), chosen AS (
            SELECT a.arm, other, a.state, least(a.longest, b.longest) AS k,
                least(a.length, k + 1) - least(b.length, k + 1) AS value
            FROM ({_compared()}) JOIN shortest a USING (arm)
            JOIN shortest b ON b.arm = other AND b.pair = a.pair
        ), {estimated("arm, other, k", "-k - 1, k + 1", together=both_ways)}
        SELECT {_SIDES}, k, {_ends("difference", "k + 1")}, a.goal
        FROM estimated {_BOTH_ARMS} ORDER BY ALL"""


def _slopes(keys: str) -> str:
    """From `points`, the least-squares slope of their `length` against `x`, up to their `k`.

    It is a mean over states too. It is steepest if lengths leap from 0 to a miss at the mean x.
    """
    return f"""
        centred AS (
            SELECT *, x - avg(x) OVER whole AS dx,
                least(length, k + 1) - avg(least(length, k + 1)) OVER whole AS dy
            FROM points WINDOW whole AS (PARTITION BY {keys})
            QUALIFY min(x) OVER whole < max(x) OVER whole
        ), steepest AS (
            SELECT {keys}, (max(k) + 1) * sum(abs(dx)) / 2 / sum(dx * dx) AS most
            FROM centred GROUP BY {keys}
        ), chosen AS (SELECT *, dx * dy AS value FROM centred JOIN steepest USING ({keys})),
        {estimated(f"{keys}, k, most", "-most, most", size="dx * dx", together="count(*) OVER ()")}
    """


def trend(shortest: str = SHORTEST) -> str:
    """On the pairs that all of a line's models have. Sizes take each run's last checkpoint."""
    return f"""
        WITH shortest AS ({shortest}), named AS (
            FROM internal.arms JOIN (
                SELECT unnest(lineages(list(DISTINCT model)), recursive := true)
                FROM internal.arms WHERE model NOT NULL) USING (model)
            WHERE arm IN (SELECT arm FROM shortest)
        ), placed AS (
            SELECT *, 'size' AS against, log10(parameters) AS x FROM named WHERE parameters > 0
            QUALIFY step IS NULL OR step = max(step)
                OVER (PARTITION BY condition, run, precision, method, goal)
            UNION ALL
            SELECT * REPLACE (run AS family), 'step', log10(step) FROM named WHERE step > 0
        ), lines AS (
            SELECT {_LINE}, hash({_LINE}) AS line, count(*) AS models, list(arm) AS arms,
                list(x) AS xs
            FROM placed GROUP BY {_LINE}
        ), points AS (
            SELECT line, x, length, min(state) OVER own AS state, min(longest) OVER own AS k
            FROM (SELECT line, models, unnest(arms) AS arm, unnest(xs) AS x FROM lines)
            JOIN shortest USING (arm) WINDOW own AS (PARTITION BY line, pair)
            QUALIFY count(*) OVER own = models
        ), {_slopes("line")}
        SELECT {_LINE.removesuffix(", goal")}, models, k, {_ends("slope", "most")}, goal
        FROM (SELECT * REPLACE (pairs // models AS pairs) FROM estimated JOIN lines USING (line))
        ORDER BY ALL"""


def slopes_by(table: str) -> str:
    """Each arm's, against the column `x` of a table with a `pair_id`."""
    return f"""
        WITH points AS (
            SELECT arm, state, x, length, longest AS k
            FROM ({SHORTEST}) JOIN {table} ON pair = hash(pair_id) WHERE isfinite(x)
        ), {_slopes("arm")}
        SELECT {KEY}, prompt_kind, k, pairs, states, mean AS slope, ends[1] AS slope_low,
            ends[2] AS slope_high, goal
        FROM estimated JOIN internal.arms USING (arm) ORDER BY ALL"""
