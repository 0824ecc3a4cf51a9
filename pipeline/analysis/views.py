"""The usual questions about results, as SQL. docs/analysis.md explains their columns.

Most views read `internal.facts`, a narrow row for each outcome that counts, and `internal.arms`.
The tables in `internal` have a `condition`, which is empty unless folders are compared.
"""

from typing import Literal, TypeAlias

from pipeline.analysis import comparisons
from pipeline.store.kinds.sql import ARM, ARM_KEY, GOAL, STATE_KEY, curve_of

Split: TypeAlias = Literal["state_length", "target_length", "base_rank", "base_loss"]
Counting: TypeAlias = Literal["any", "no_echo", "text"]

# The length of a prompt that worked. A user's table may say only that it was within k.
REACHED_LENGTH = "CASE WHEN reached THEN coalesce(prompt_length, k) END"
IS_TOKENS = "prompt_kind IS DISTINCT FROM 'embeddings'"

# Narrow, so that millions of rows can be held and grouped.
FACTS = f"""{ARM_KEY} AS arm, hash(pair_id) AS pair, {STATE_KEY} AS state, k, reached,
    coalesce(status = 'error', false) AS failed, coalesce(status = 'unreachable', false) AS proven,
    echo, reached_as_text, base_rank, base_loss::float AS base_loss,
    passes_to_reach::float AS passes_to_reach, passes, seconds,
    {REACHED_LENGTH} AS reached_length, len(state_ids)::int AS state_length,
    len(target_ids)::int AS target_length"""


BEST_KNOWN = "best known"  # as its curve's method is named

# Arms may differ in their lengths and pairs, so the best known judges a pair by its shortest prompt
# alone, and has a row for it at every length that any of the arms has.
_POOL = f"hash(condition, model, precision, {GOAL})"  # stands for an arm
_POOLS = f"""(
    SELECT {_POOL} AS arm, condition, model, max(parameters) AS parameters, precision,
        '{BEST_KNOWN}' AS method, 'tokens' AS prompt_kind, goal
    FROM internal.arms WHERE {IS_TOKENS} GROUP BY condition, model, precision, goal)"""
# A calibration adds prompts, but no pairs and no lengths.
_CALIBRATED_PROMPTS = "(FROM internal.calibration WHERE reached AND prompt_length > 0)"
_POOLED = f"""
    WITH token_facts AS NOT MATERIALIZED (
        SELECT {_POOL} AS arm, pair, k, state, failed, reached_length
        FROM internal.stored JOIN internal.arms USING (arm) WHERE {IS_TOKENS}
    ), shortest AS (
        SELECT arm, pair, arg_min(state, failed::int) AS state, min(reached_length) AS length,
            bool_or(failed) AS has_error,
            max(k) FILTER (NOT failed AND reached_length IS NULL) AS searched_to
        FROM token_facts GROUP BY arm, pair
    ), calibrated AS (
        SELECT {_POOL} AS arm, hash(pair_id) AS pair, min({REACHED_LENGTH}) AS swept_length
        FROM {_CALIBRATED_PROMPTS} GROUP BY 1, 2
    )
    SELECT arm, pair, k, state, coalesce(least(length, swept_length) <= k, false) AS reached,
        has_error AND NOT reached AND k > coalesce(searched_to, -1) AS failed
    FROM shortest LEFT JOIN calibrated USING (arm, pair)
    JOIN (SELECT DISTINCT arm, k FROM token_facts) USING (arm)"""

# Of equally short prompts, one that works when typed wins, and then the widest margin.
_SHORTEST_PROMPTS = f"""
    WITH found AS (
        SELECT {_POOL} AS arm, hash(pair_id) AS pair, any_value(pair_id) AS pair_id,
            arg_min(
                struct_pack(method, prompt, prompt_ids, prompt_length, margin, echo,
                    reached_as_text),
                ({REACHED_LENGTH}, NOT reached_as_text, -margin, method)
            ) FILTER (reached) AS best
        FROM (FROM internal.outcomes UNION ALL BY NAME {_CALIBRATED_PROMPTS})
        WHERE {IS_TOKENS} GROUP BY 1, 2
    )
    SELECT condition, model, parameters, precision, pair_id, k, reached,
        unnest(CASE WHEN reached THEN best END), goal
    FROM ({_POOLED}) JOIN found USING (arm, pair) JOIN {_POOLS} USING (arm)
    ORDER BY condition, goal, model, precision, len(pair_id), pair_id, k"""


# Whether there are so many lengths that they are put in bands.
IS_BANDED = {
    name: f"(SELECT count(DISTINCT {name}) FROM internal.facts) > {most}"
    for name, most in (("state_length", 8), ("target_length", 20))
}
# Each gives the lower edge of a pair's band.
SPLITS: dict[str, str] = {
    **{
        name: f"""CASE WHEN {is_banded}
            THEN (2 ** floor(log2(greatest({name}, 1))))::int ELSE {name} END"""
        for name, is_banded in IS_BANDED.items()
    },
    "base_rank": """CASE WHEN base_rank = 0 THEN 0
        ELSE (10 ** floor(log10(base_rank::double)))::int END""",
    "base_loss": "CASE WHEN base_loss > 15 THEN 15 ELSE (3 * floor(base_loss / 3))::int END",
}
COUNTINGS: dict[str, str] = {
    "any": "reached",
    "no_echo": "reached AND NOT echo",
    "text": "reached AND reached_as_text",
}


def curve(by: str | None = None, *, needing_prompt: bool = False, counting: str = "any") -> str:
    band = f"{SPLITS[by]} AS {by}," if by else ""
    conditions = [f"facts.{by} IS NOT NULL" if by else "true"]
    if needing_prompt:
        conditions.append(
            "(arm, pair) IN (SELECT arm, pair FROM internal.facts WHERE k = 0 AND NOT reached)"
        )
    if counting != "any":
        conditions.append(f"arm IN (SELECT arm FROM internal.arms WHERE {IS_TOKENS})")
    chosen = f"""SELECT arm, {band} k, state, failed, {COUNTINGS[counting]} AS reached
        FROM internal.facts WHERE {" AND ".join(conditions)}"""
    return curve_of(chosen, by)


_BY_PASSES = f"""
    WITH steps AS (
        SELECT arm, k, (2 ** ceil(log2(greatest(passes_to_reach, 1))))::bigint AS passes,
            count(*) AS pairs, sum(reached::int) AS reached
        FROM internal.facts GROUP BY 1, 2, 3
    ), running AS (
        SELECT arm, k, passes, (sum(pairs) OVER (PARTITION BY arm, k))::bigint AS pairs,
            (sum(reached) OVER (PARTITION BY arm, k ORDER BY passes))::bigint AS reached
        FROM steps
    )
    SELECT {ARM}, k, passes, pairs, reached, 1 - reached / pairs AS epsilon, goal
    FROM running JOIN internal.arms USING (arm)
    ORDER BY condition, goal, model, precision, method, k, passes"""

# A search at a length stops once it succeeds, so a reached row's passes are what success took.
_CONVERGENCE = f"""
    WITH misses AS (
        SELECT arm, k, count(*) AS missed, min(passes) AS least_passes,
            median(passes) AS median_passes
        FROM internal.facts WHERE NOT (reached OR failed OR proven) GROUP BY arm, k
    ), counts AS (
        SELECT arm, k, count(*) AS pairs, coalesce(missed, 0) AS missed, least_passes,
            median_passes, count(*) FILTER (reached AND passes > median_passes / 2) AS gained_late,
            count(*) FILTER (failed) AS errors
        FROM internal.facts LEFT JOIN misses USING (arm, k) WHERE k > 0
        GROUP BY arm, k, misses.missed, least_passes, median_passes
    )
    SELECT {ARM}, counts.* EXCLUDE (arm), goal FROM counts JOIN internal.arms USING (arm)
    ORDER BY condition, goal, model, precision, method, k"""


def _with_question(rows: str, table: str) -> str:
    """Arms ask one `question` if they share their condition, model, precision, goal and limits."""
    return f"""(
        SELECT own.*, hash({_POOL}, arms.echo IS false, arms.overlap IS false) AS question
        FROM {rows} own LEFT JOIN (FROM internal.limits WHERE table_name = '{table}') arms
        USING (condition, model, precision, method) WHERE {IS_TOKENS})"""


def _weighed(condition: str) -> str:
    """Rounded, so that the order of a sum cannot change an interval's random draws."""
    return f"round(coalesce(sum(weight) FILTER ({condition}), 0), 9)"


# A sweep that was cut short has settled the reachable pairs first, so it would be an unfair sample.
# An arm's budget cuts all of its states short, and a stopped calibration only those under way.
_SETTLED = "bool_and(reached OR proven OR failed)"
_MISS_RATE = f"""
    WITH searched AS NOT MATERIALIZED (
        SELECT arm, question, condition, pair, k, state, reached, proven, failed, reached_length
        FROM internal.facts JOIN {_with_question("internal.arms", "outcomes")} USING (arm)
    ), swept AS (
        SELECT question, pair, k, failed, reached_length FROM searched
        WHERE k > 0 AND arm IN (SELECT arm FROM internal.facts WHERE proven)
        QUALIFY {_SETTLED} OVER (PARTITION BY arm, k)
        UNION ALL
        SELECT question, pair, k, failed, reached_length FROM (
            SELECT question, {FACTS} FROM {_with_question("internal.calibration", "calibration")})
        WHERE k > 0 QUALIFY {_SETTLED} OVER (PARTITION BY arm, k, state)
    ), exact AS (
        SELECT question, pair, k, bool_and(failed) AS unsettled, min(reached_length) AS length
        FROM swept GROUP BY ALL
    ), judged AS (
        -- A pair that fails everywhere cannot be posed, and counts as unreachable, as in a curve.
        SELECT arm, k, state, reached, coalesce(NOT unsettled OR (unsettled AND failed), false)
            AS checked, checked AND coalesce(least(length, reached_length) > 0, false) AS known,
            stratum, min(stratum) OVER (PARTITION BY arm, k, state) AS first_stratum
        FROM searched SEMI JOIN exact USING (question, k) LEFT JOIN exact USING (question, pair, k)
        LEFT JOIN (SELECT condition, hash(pair_id) AS pair, stratum FROM internal.strata)
            USING (condition, pair)
    ), weighed AS (
        -- A checked pair stands for those of its stratum whose states joined when its own did.
        SELECT *, count(*) OVER alike / nullif(sum(checked::int) OVER alike, 0) AS stands_for
        FROM judged WINDOW alike AS (PARTITION BY arm, k, stratum, first_stratum)
    ), each_state AS (
        SELECT arm, k, bool_or(checked) AS is_exact, bool_or(weight IS NULL) AS is_unsampled,
            count(*) AS size, count(*) FILTER (NOT reached) AS unreached,
            count(*) FILTER (known) AS known, count(*) FILTER (known AND NOT reached) AS missed,
            {_weighed("NOT reached AND checked")} AS settled, {_weighed("known")} AS reachable,
            {_weighed("NOT reached AND checked AND NOT known")} AS stuck,
            {_weighed("known AND NOT reached")} AS lost
        FROM (SELECT *, stands_for / max(stands_for) OVER (PARTITION BY arm, k) AS weight
            FROM weighed) GROUP BY arm, k, state
    ), kinds AS (SELECT *, count(*) AS n FROM each_state GROUP BY ALL), counts AS (
        SELECT arm, k, sum(n) FILTER (is_exact)::bigint AS states, sum(known * n)::bigint AS known,
            sum(missed * n)::bigint AS missed,
            1 - sum((size - unreached) * n) / sum(size * n) AS epsilon
        FROM kinds GROUP BY arm, k HAVING states > 0
    ), estimates AS (
        SELECT arm, k, sum(lost * n) / nullif(sum(reachable * n), 0) AS rate,
            mean_interval(list_sort(list([reachable, lost, n]) FILTER (reachable > 0)), 0, 1, 1)
                AS ends,
            coalesce(sum(stuck * n) / nullif(sum(settled * n), 0), 1) AS truly,
            true_epsilon_interval(list_sort(list([size, unreached, settled, stuck, n]))) AS bounds
        FROM kinds GROUP BY arm, k HAVING NOT bool_or(is_unsampled)
    )
    SELECT {ARM}, k, states, known, missed, rate, ends[1] AS rate_low, ends[2] AS rate_high,
        epsilon, epsilon * truly AS true_epsilon, bounds[1] AS true_epsilon_low,
        bounds[2] AS true_epsilon_high, goal
    FROM counts LEFT JOIN estimates USING (arm, k) JOIN internal.arms USING (arm)
    ORDER BY condition, goal, model, precision, method, k"""

# `loss` is the target's mean cross-entropy under every goal. Other answers' chances are stored only
# in the margin of a sampling goal, which is the log-odds of meeting it less those of its bar.
_CHANCES = f"""
    WITH successes AS (
        SELECT {ARM}, pair_id, k, prompt, prompt_length, margin, answer = target AS wrote_target,
            exp(-loss * len(target_ids)) AS target_probability, {GOAL} AS goal
        FROM internal.outcomes WHERE reached
        QUALIFY k = min(k) OVER (PARTITION BY {ARM_KEY}, pair_id)
    ), goals AS (
        SELECT *, CASE WHEN goal NOT LIKE '%, horizon %' THEN regexp_extract(goal, '^[^ ,]*')
            ELSE 'horizon' END AS kind, try_cast(
            regexp_extract(goal, ', min_probability ([^,]+), temperature 1$', 1) AS double) AS bar
        FROM successes
    )
    SELECT {ARM}, pair_id, k, prompt, prompt_length,
        CASE WHEN kind = 'say' THEN target_probability
            WHEN kind = 'avoid' THEN 1 - target_probability
            WHEN bar IS NOT NULL THEN bar / (bar + (1 - bar) * exp(-margin))
            WHEN kind = 'among' OR kind = 'any_of' AND wrote_target THEN target_probability
        END AS probability,
        kind IN ('say', 'avoid') OR bar IS NOT NULL AS is_exact, target_probability, goal
    FROM goals ORDER BY condition, goal, model, precision, method, len(pair_id), pair_id"""


def _for_each_pair(columns: str) -> str:
    return f"""
        SELECT {ARM}, pair_id, {columns}, {GOAL} AS goal
        FROM internal.outcomes GROUP BY {ARM}, pair_id, {GOAL}
        ORDER BY condition, goal, model, precision, method, len(pair_id), pair_id"""


VIEWS = {
    "curve": curve(),
    **{f"curve_by_{split}": curve(split) for split in SPLITS},
    "curve_needing_prompt": curve(needing_prompt=True),
    "curve_without_echo": curve(counting="no_echo"),
    "curve_as_text": curve(counting="text"),
    "curve_by_size": f"""FROM ({curve()})
        ORDER BY condition, goal, precision, method, k, parameters, model""",
    "curve_by_passes": _BY_PASSES,
    "best_known": _SHORTEST_PROMPTS,
    "curve_best_known": curve_of(_POOLED, arms=_POOLS),
    "convergence": _CONVERGENCE,
    "miss_rate": _MISS_RATE,
    "chances": _CHANCES,
    "least_k": _for_each_pair(
        """min(k) FILTER (reached) AS least_k, min(prompt_length) FILTER (reached) AS prompt_length,
        coalesce(bool_or(status = 'error'), false) AS failed"""
    ),
    "compression": _for_each_pair(
        f"""max(len(target_ids)) AS target_length, min({REACHED_LENGTH}) AS prompt_length,
        target_length / nullif(min({REACHED_LENGTH}), 0) AS ratio"""
    ),
    "differences": comparisons.differences(),
    "least_k_differences": comparisons.least_k_differences(),
    "trend": comparisons.trend(),
}
