"""The pieces of SQL that the tables' views share."""

ARM = "condition, model, parameters, precision, method, prompt_kind"
GOAL = "coalesce(goal, 'say')"  # The first release had no other, and no such column.
ARM_KEY = f"hash(condition, model, precision, method, {GOAL})"
PASSAGE = "passage_id"  # a column of the pairs. States that share one count as one in an interval.
# What an interval counts as a state. Pairs with none have nothing in common, so each stands alone.
STATE_KEY = """coalesce(internal.passage(pair_id), CASE WHEN len(state_ids) > 0 THEN hash(state_ids)
    WHEN state_ids IS NULL AND state <> '' THEN hash(state) ELSE hash('pair', pair_id) END)"""


def arms_of(table: str) -> str:
    return f"SELECT DISTINCT {ARM_KEY} AS arm, {ARM}, {GOAL} AS goal FROM {table}"


def curve_of(chosen: str, by: str | None = None, arms: str = "internal.arms") -> str:
    """ε(k) for each arm and each value of `by`.

    `chosen` is a query with the columns arm, k, state, failed, reached and any that `by` names.
    """
    keys = f"{by}, k" if by else "k"
    return f"""
        WITH chosen AS (SELECT *, coalesce(reached, false)::int AS value FROM ({chosen})),
        {estimated(f"arm, {keys}", mark="failed")}
        SELECT {ARM}, {keys}, pairs, states, total AS reached, marked AS errors,
            1 - total / pairs AS epsilon, 1 - ends[2] AS epsilon_low, 1 - ends[1] AS epsilon_high,
            goal
        FROM estimated JOIN {arms} USING (arm)
        ORDER BY condition, goal, model, precision, method, {keys}"""


def estimated(
    keys: str, bounds: str = "0, 1", mark: str = "false", *, size: str = "1", together: str = "1"
) -> str:
    """From `chosen`: the `total` of its column `value`, and the count of `mark`. The `mean` is that
    total over the total `size`, and has the `ends` that `mean_interval` gives it.
    """
    return f"""
        by_state AS (
            SELECT {keys}, count(*) AS pairs, sum({size}) AS size, sum(value) AS total,
                sum({mark}::int) AS marked
            FROM chosen GROUP BY {keys}, state
        ), kinds AS (
            SELECT {keys}, size, total, count(*) AS n, sum(pairs) AS pairs, sum(marked) AS marked
            FROM by_state GROUP BY {keys}, size, total
        ), totals AS (
            SELECT {keys}, sum(pairs)::bigint AS pairs, sum(n)::bigint AS states,
                try_cast(sum(total * n) AS bigint) AS total, sum(marked)::bigint AS marked,
                sum(total * n) / sum(size * n) AS mean, ({together})::bigint AS together,
                list_sort(list([size, total, n]::double[])) AS kinds
            FROM kinds GROUP BY {keys}
        ), estimated AS (SELECT *, mean_interval(kinds, {bounds}, together) AS ends FROM totals)"""


def with_interval(share: str) -> str:
    """A column and its interval as percentages, in one cell of text."""
    ends = f"100 * {share}_low, 100 * {share}_high"
    return f"coalesce(format('{{:.1f}}% ({{:.1f}} to {{:.1f}})', 100 * {share}, {ends}), '-')"
