"""The sections on what a study cost and what it found."""

from collections.abc import Iterator

from pipeline.analysis.charts import Chart, Lines, Section, TokenBars
from pipeline.analysis.rows import Row
from pipeline.report.study import StudyCurves, lines_and_panels, shortened
from pipeline.report.wording import EPSILON

_FOUND = "reached AND prompt_kind = 'tokens' AND prompt_length > 0 AND {longest}"


def sections(study: StudyCurves) -> Iterator[Section]:
    yield _cost(study)
    yield from _commonest_tokens(study)
    if examples := study.ask_of_longest(
        f"""SELECT prompt, state, target, prompt_length AS length,
            split_part(model, '/', -1) AS model, method
        FROM (FROM outcomes WHERE {_FOUND} LIMIT 5000) AS found
        ORDER BY hash(pair_id, found.model, method), precision LIMIT 12"""
    ):
        text = "A sample of the prompts that worked. \N{OPEN BOX} is a space."
        yield Section("Example prompts", text, table=examples)


def _cost(study: StudyCurves) -> Section:
    rows = study.ask_of_longest("FROM curve_by_passes WHERE {longest}")
    rows.sort(key=lambda row: row["prompt_kind"], reverse=True)  # Tokens keep the curve's colours.
    lengths = {row["k"] for row in rows}
    line, panel = lines_and_panels(rows)

    def question(row: Row) -> str:
        """Arms share a panel only if they had as many tokens, or as many vectors."""
        kind = ", soft prompts" * (row["prompt_kind"] == "embeddings")
        return f"{panel(row)}{kind}" + (f", k = {row['k']}" if len(lengths) > 1 else "")

    x = "passes", "passes spent on the pair"
    plot = Lines(rows, x, EPSILON, line, question, log_x=True, share=True, steps=True)
    epsilon = f"ε({min(lengths)})" if len(lengths) == 1 else "ε at each method's longest k"
    caption = f"{epsilon}, had each pair's search been cut off after so many passes."
    table = study.database.rows(
        """SELECT model, precision, method, round(sum(passes))::bigint AS passes,
            sum(passes) / count(*) FILTER (k = 0) AS "passes a pair", sum(seconds) AS seconds
        FROM internal.facts JOIN internal.arms USING (arm) GROUP BY ALL ORDER BY ALL"""
    )
    text = "A pass is one sequence through the model, and a gradient is three."
    return Section("Cost", text, [Chart("by_passes", caption, rows, plot)], shortened(table))


def _commonest_tokens(study: StudyCurves) -> Iterator[Section]:
    rows = study.ask_of_longest(
        f"""SELECT token, count(*) AS prompts
        FROM (SELECT unnest(list_distinct(prompt_tokens)) AS token FROM outcomes WHERE {_FOUND})
        GROUP BY token ORDER BY prompts DESC, token LIMIT 20"""
    )
    if rows:
        plot = TokenBars(rows, ("prompts", "prompts that hold the token"))
        caption = "Among the prompts that worked, over all models and methods."
        yield Section("Commonest prompt tokens", charts=[Chart("tokens", caption, rows, plot)])
