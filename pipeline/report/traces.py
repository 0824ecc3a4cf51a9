"""The section on the table `traces`: how the searches' best loss and margin improved."""

from collections.abc import Iterator

from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import ARM, Database, Row, arm_namer, thinned

_STEPS_PER_DOUBLING = 4  # of the passes
_DECIMALS = 2
_MOST_LENGTHS = 10  # that are drawn


def sections(database: Database) -> Iterator[Section]:
    loss = "The loss is each method's own objective, so methods may differ in what it means."
    margin = "The margin is how far a prompt is past what its goal asks. Below 0 it misses."
    charts = [
        *_chart(medians(database, "loss", sign=1), "loss", loss),
        *_chart(medians(database, "margin", sign=-1), "margin", margin, level=0),
    ]
    if charts:
        text = (
            "For each length, the median over the pairs that were searched at it. A pair keeps its "
            "last value once its search ends, and ranks last until its search begins, so a line "
            "starts when more than half have begun."
        )
        yield Section("Search progress", text, charts)


def medians(database: Database, column: str, sign: int) -> list[Row]:
    """The median of the pairs' best `column` against passes. `sign` is 1 if lower is better.

    DuckDB's `median` would hold every pair's value at every step in memory. This counts the pairs
    at each rounded value instead, and reads the median from the running count.
    """
    return database.rows(
        f"""WITH points AS NOT MATERIALIZED (
            SELECT {ARM}, hash({ARM}) AS arm, k, hash(pair_id) AS pair, {sign} * {column} AS value,
                ceil({_STEPS_PER_DOUBLING} * log2(greatest(passes, 1)))::int AS step
            FROM traces
        ), curves AS MATERIALIZED (
            SELECT {ARM}, arm, k, count(DISTINCT pair) AS pairs,
                max(max(step)) OVER (PARTITION BY arm) + 1 AS stop
            FROM points GROUP BY {ARM}, arm, k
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
        SELECT {ARM}, k, 2 ** (step / {_STEPS_PER_DOUBLING}) AS passes, pairs,
            {sign} * (min(best) FILTER (2 * rank >= pairs) + min(best) FILTER (2 * rank > pairs))
                / 2 AS {column}
        FROM ranks JOIN curves USING (arm, k)
        GROUP BY {ARM}, k, step, pairs HAVING 2 * max(rank) > pairs ORDER BY ALL"""
    )


def _chart(
    rows: list[Row], column: str, caption: str, level: float | None = None
) -> Iterator[Chart]:
    if rows:
        x, y = ("passes", "passes spent on the pair"), (column, f"median best {column}")
        lengths = thinned((row["k"] for row in rows), _MOST_LENGTHS)
        shown = [row for row in rows if row["k"] in lengths]
        plot = Lines(
            shown,
            x,
            y,
            lambda row: f"k = {row['k']}",
            arm_namer(rows),
            log_x=True,
            level=level,
            ordered="k",
        )
        yield Chart(f"trace_{column}", caption, rows, plot)
