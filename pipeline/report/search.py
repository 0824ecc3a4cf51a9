"""The sections on the search: whether it converged, what it cost, and what it found."""

from collections.abc import Iterator
from itertools import zip_longest

from pipeline.analysis.charts import Chart, Lines, Section, TokenBars
from pipeline.analysis.rows import (
    KEY,
    Database,
    Row,
    arm_cells,
    arm_namer,
    arm_of,
    grouped,
    ranges,
    thin_rows,
)
from pipeline.report.study import StudyCurves, lines_and_panels, shortened
from pipeline.report.wording import k_axis

_FEW_PASSES = 20  # a handful of gradients, which can show no plateau
_MANY_GAINS = 0.01  # of the pairs
_MOST_LENGTHS = 10  # of each arm, in a table or a figure
_COLUMNS = ("k", "missed", "median_passes", "gained_late", "reading")
_SPENT = "passes", "passes spent on the pair"
_FOUND = "reached AND prompt_kind = 'tokens' AND prompt_length > 0 AND {longest}"
_STEPS_PER_DOUBLING = 4  # of the passes, in a trace
_DECIMALS = 2  # of a trace's values
_STARVED, _GAINING, _LEVEL, _DONE = "barely searched", "still gaining", "levelled off", "none left"
_MEANINGS = {
    _STARVED: "the missed pairs were barely searched, so the true ε may be much lower",
    _GAINING: "the search was still gaining pairs, so more budget should lower ε",
    _LEVEL: "the search had levelled off, so a little more budget is unlikely to lower ε",
    _DONE: "no pair is left to gain",
}


def reading(row: Row) -> str:
    """Of a row of the view `convergence`."""
    if not row["missed"]:
        return _DONE
    if row["median_passes"] < _FEW_PASSES:
        return _STARVED
    return _GAINING if row["gained_late"] >= _MANY_GAINS * row["pairs"] else _LEVEL


def convergence(study: StudyCurves) -> Iterator[Section]:
    answered = study.ask("FROM convergence WHERE errors < pairs")
    rows = [row | {"reading": reading(row)} for row in answered]
    if not rows:
        return
    arms = grouped(rows, arm_of)
    shown = (row for points in arms.values() for row in thin_rows(points, _MOST_LENGTHS))
    table = [arm_cells(row, *_COLUMNS) for row in shown]
    table_caption = (
        "Median passes: what the missed pairs were given at that length. Gained late: the pairs "
        "that took over half as many to reach. A length was barely searched if that median is "
        f"under {_FEW_PASSES}, and is still gaining if {_MANY_GAINS:.0%} of the pairs or more "
        "came late."
    )
    missing = [row for row in rows if row["missed"]]
    y = "median_passes", "passes for a missed pair"
    plot = Lines(rows, k_axis(missing), y, *lines_and_panels(rows), level=_FEW_PASSES)
    caption = (
        "The median passes that a pair which is still missed at k was given at that length. "
        "Under the grey line it was barely searched."
    )
    charts = [Chart("convergence", caption, rows, plot)] if missing else []
    text = _verdict(arms.get(study.first) or arms[arm_of(rows[0])])
    yield Section("Convergence", text, charts, shortened(table), table_caption, folded=True)


def _verdict(rows: list[Row]) -> str:
    """Of one arm."""
    readings = grouped(rows, lambda row: row["reading"])
    clauses = (
        f"at k = {ranges(row['k'] for row in readings[name])} {meaning}"
        for name, meaning in _MEANINGS.items()
        if name in readings
    )
    model, _, *search = arm_of(rows[0])
    return f"With {', '.join(search)} on {model}, {'; '.join(clauses)}."


def cost(study: StudyCurves) -> Iterator[Section]:
    rows = study.ask_of_longest("FROM curve_by_passes WHERE {longest}")
    lengths = {row["k"] for row in rows}
    line, panel = lines_and_panels(rows)

    def question(row: Row) -> str:
        """Arms share a panel only if they had as many tokens, or as many vectors."""
        kind = ", soft prompts" * (row["prompt_kind"] == "embeddings" and "soft" not in panel(row))
        return f"{panel(row)}{kind}" + (f", k = {row['k']}" if len(lengths) > 1 else "")

    doublings = [  # The view has a row only where a pair was gained.
        row | {"passes": row["passes"] << step}
        for own in grouped(rows, arm_of).values()
        for row, after in zip_longest(own, own[1:])
        for step in range((after["passes"] // row["passes"]).bit_length() - 1 if after else 1)
    ]
    plot = study.lines(doublings, line, question, x=_SPENT, log_x=True)
    length = f"k = {min(lengths)}" if len(lengths) == 1 else "each method's longest k"
    caption = f"At {length}, had each pair's search been cut off after so many passes."
    table = study.database.rows(
        f"""SELECT {KEY}, round(sum(passes))::bigint AS passes,
            sum(passes) / count(*) FILTER (k = 0) AS "passes a pair", sum(seconds) AS seconds
        FROM internal.facts JOIN internal.arms USING (arm) GROUP BY ALL ORDER BY ALL"""
    )
    text = "A pass is one sequence through the model, and a gradient is three."
    charts = [Chart("by_passes", caption, rows, plot)]
    yield Section("Cost", text, charts, shortened(table), folded=True)


def commonest_tokens(study: StudyCurves) -> Iterator[Section]:
    rows = study.ask_of_longest(
        f"""SELECT token, count(*) AS prompts
        FROM (SELECT unnest(list_distinct(prompt_tokens)) AS token
            FROM internal.outcomes WHERE {_FOUND})
        GROUP BY token ORDER BY prompts DESC, token LIMIT 20"""
    )
    if rows:
        plot = TokenBars(rows, ("prompts", "prompts that hold the token"))
        caption = "Among the prompts that worked, over all models and methods."
        charts = [Chart("tokens", caption, rows, plot)]
        yield Section("Commonest prompt tokens", charts=charts, folded=True)


def progress(database: Database) -> Iterator[Section]:
    """From the table `traces`: how the searches' best loss and margin improved."""
    loss = "The loss is each method's own objective, so methods may differ in what it means."
    margin = "The margin is how far a prompt is past what its goal asks. Below 0 it misses."
    charts = []
    for column, caption, sign, level in (("loss", loss, 1, None), ("margin", margin, -1, 0)):
        if rows := _medians(database, column, sign):
            shown, y = thin_rows(rows, _MOST_LENGTHS), (column, f"median best {column}")
            line, panel = "k = {k}".format_map, arm_namer(rows)
            plot = Lines(shown, _SPENT, y, line, panel, log_x=True, level=level, ordered="k")
            charts.append(Chart(f"trace_{column}", caption, rows, plot))
    if charts:
        text = (
            "For each length, the median over the pairs that were searched at it. A pair keeps its "
            "last value once its search ends, and ranks last until its search begins, so a line "
            "starts when more than half have begun."
        )
        yield Section("Search progress", text, charts, folded=True)


def _medians(database: Database, column: str, sign: int) -> list[Row]:
    """The median of the pairs' best `column` against passes. `sign` is 1 if lower is better.

    DuckDB's `median` would hold every pair's value at every step in memory. This counts the pairs
    at each rounded value instead, and reads the median from the running count.
    """
    return database.rows(
        f"""WITH points AS NOT MATERIALIZED (
            SELECT {KEY}, hash({KEY}) AS arm, k, hash(pair_id) AS pair, {sign} * {column} AS value,
                ceil({_STEPS_PER_DOUBLING} * log2(greatest(passes, 1)))::int AS step
            FROM internal.traces
        ), curves AS MATERIALIZED (
            SELECT {KEY}, arm, k, count(DISTINCT pair) AS pairs,
                max(max(step)) OVER (PARTITION BY arm) + 1 AS stop
            FROM points GROUP BY {KEY}, arm, k
        ), spans AS (
            SELECT arm, k, round(min(value), {_DECIMALS}) AS best, step AS start,
                lead(step) OVER (PARTITION BY arm, k, pair ORDER BY step) AS stop
            FROM points WHERE isfinite(value) GROUP BY arm, k, pair, step
        ), carried AS (
            SELECT arm, k, best, unnest(range(start, coalesce(spans.stop, curves.stop))) AS step
            FROM spans JOIN curves USING (arm, k)
        ), ranks AS (
            SELECT arm, k, step, best,
                sum(count(*)) OVER (PARTITION BY arm, k, step ORDER BY best) AS rank
            FROM carried GROUP BY arm, k, step, best
        )
        SELECT {KEY}, k, 2 ** (step / {_STEPS_PER_DOUBLING}) AS passes, pairs,
            {sign} * (min(best) FILTER (2 * rank >= pairs) + min(best) FILTER (2 * rank > pairs))
                / 2 AS {column}
        FROM ranks JOIN curves USING (arm, k)
        GROUP BY {KEY}, k, step, pairs HAVING 2 * max(rank) > pairs ORDER BY ALL"""
    )
