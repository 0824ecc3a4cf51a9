"""The sections on what a study cost and what it found."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from pipeline.report.curves import EPSILON
from pipeline.report.drawing import COLOURS, legible, line_chart
from pipeline.report.parts import Chart, Section, Source, namer
from pipeline.text import visible

_FOUND = "reached AND prompt_kind = 'tokens' AND prompt_length > 0 AND k = $1"


def sections(source: Source, longest: int) -> Iterator[Section]:
    """The rows of the `longest` length hold every pair's shortest prompt."""
    yield _cost(source, longest)
    yield from _commonest_tokens(source, longest)
    if examples := source.rows(
        f"""SELECT prompt, state, target, prompt_length AS length,
            split_part(model, '/', -1) AS model, method
        FROM (FROM outcomes WHERE {_FOUND} LIMIT 5000) AS found
        ORDER BY hash(pair_id, found.model, method), precision LIMIT 12""",
        longest,
    ):
        text = "A sample of the prompts that worked. \N{OPEN BOX} is a space."
        yield Section("Example prompts", text, table=examples)


def _cost(source: Source, longest: int) -> Section:
    rows = source.rows("FROM curve_by_passes WHERE k = $1", longest)
    kinds = {"tokens": "token prompts", "embeddings": "soft prompts"}
    draw = line_chart(
        sorted(rows, key=lambda row: row["prompt_kind"], reverse=True),
        ("passes", "passes spent on the pair"),
        EPSILON,
        namer(rows),
        lambda row: kinds[row["prompt_kind"]],
        log_x=True,
        share=True,
        steps=True,
    )
    caption = f"ε({longest}), had each pair's search been cut off after so many passes."
    table = source.rows(
        """SELECT model, precision, method, round(sum(passes))::bigint AS passes,
            sum(passes) / count(*) FILTER (k = 0) AS "passes a pair", sum(seconds) AS seconds
        FROM internal.facts JOIN internal.arms USING (arm) GROUP BY ALL ORDER BY ALL"""
    )
    text = "A pass is one sequence through the model, and a gradient is three."
    return Section("Cost", text, [Chart("by_passes", caption, rows, draw)], table)


def _commonest_tokens(source: Source, longest: int) -> Iterator[Section]:
    rows = source.rows(
        f"""SELECT token, count(*) AS prompts
        FROM (SELECT unnest(list_distinct(prompt_tokens)) AS token FROM outcomes WHERE {_FOUND})
        GROUP BY token ORDER BY prompts DESC, token LIMIT 20""",
        longest,
    )

    def draw(figure: Figure) -> None:
        figure.set_figheight(0.9 + 0.2 * len(rows))
        axes = figure.subplots()
        axes.barh(range(len(rows)), [row["prompts"] for row in rows], color=COLOURS[0])
        axes.set_yticks(range(len(rows)), [legible(visible(row["token"]), 30) for row in rows])
        axes.set(xlabel="prompts that hold the token", ylim=(len(rows) - 0.4, -0.6))
        axes.locator_params(axis="x", integer=True)
        axes.grid(False, axis="y")

    if rows:
        caption = "Among the prompts that worked, over all models and methods."
        yield Section("Commonest prompt tokens", charts=[Chart("tokens", caption, rows, draw)])
