"""The sections on `reach explore` and the probes."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
from matplotlib.figure import Figure

from pipeline.analysis.summaries import SUMMARIES
from pipeline.report.drawing import COLOURS, legend, legible, line_chart, panel_grid
from pipeline.report.parts import Chart, Row, Section, Source, arm_of, grouped, namer
from pipeline.text import visible

_ARM = "model, precision, method"
_GRID_COLUMNS = 8


def sections(source: Source, tables: Collection[str]) -> Iterator[Section]:
    for table, (title, charts) in _CHARTS.items():
        if table in tables and source.rows(f"SELECT 1 FROM {table} WHERE error IS NULL LIMIT 1"):
            summary = source.rows(SUMMARIES[table])
            yield Section(title, charts=list(charts(source, summary)), table=summary)


def _explore(source: Source, summary: list[Row]) -> Iterator[Chart]:
    size = "mean_tokens", "tokens reached from a state"
    draw = line_chart(summary, ("k", "k, tokens allowed"), size, namer(summary))
    yield Chart("explore_by_k", "The reachable set's size: a lower bound.", summary, draw)
    rows = source.rows(
        f"""WITH arms AS (
            SELECT {_ARM}, count(DISTINCT state_id) AS states, max(state_passes) AS most
            FROM explore WHERE error IS NULL GROUP BY ALL
        ), found AS (
            SELECT {_ARM}, states, ceil(passes_to_reach / most * 100) * most / 100 AS passes,
                count(token_id) AS tokens
            FROM explore JOIN arms USING ({_ARM}) WHERE error IS NULL GROUP BY ALL
        )
        SELECT {_ARM}, passes,
            sum(tokens) OVER (PARTITION BY {_ARM} ORDER BY passes) / states AS mean_tokens
        FROM found ORDER BY ALL"""
    )
    draw = line_chart(rows, ("passes", "passes"), size, namer(rows), steps=True)
    yield Chart("explore_by_passes", "As the search goes on, shortest prompts first.", rows, draw)


def _embeddings(source: Source, summary: list[Row]) -> Iterator[Chart]:
    measures = {
        "spread": "spread of a dimension",
        "norm": "norm of a token",
        "mean_distance": "a token's mean distance",
    }
    rows, name = [], namer(summary)
    for arm in summary:
        for measure in measures:
            sql = f"SELECT list({measure}) AS every FROM embeddings WHERE {measure} IS NOT NULL"
            (found,) = source.rows(f"{sql} AND ({_ARM}) = ($1, $2, $3)", *arm_of(arm))
            counts, edges = np.histogram(found["every"] or [], 40)
            rows += [
                {"arm": name(arm), "measure": measure, "from": low, "to": high, "count": count}
                for low, high, count in zip(
                    *(x.tolist() for x in (edges[:-1], edges[1:], counts)), strict=True
                )
            ]

    def draw(figure: Figure) -> None:
        handles = {}
        for axes, measure in zip(panel_grid(figure, 3, sharey=False), measures, strict=True):
            bins = grouped([row for row in rows if row["measure"] == measure], lambda r: r["arm"])
            for colour, (arm, each) in zip(COLOURS, bins.items(), strict=False):
                edges = [each[0]["from"], *(row["to"] for row in each)]
                handles[arm] = axes.stairs([row["count"] for row in each], edges, color=colour)
            axes.set(xlabel=measures[measure], ylabel="count")
        legend(figure, handles)

    yield Chart("embeddings", "The input embeddings.", rows, draw)


def _encode(_: Source, summary: list[Row]) -> Iterator[Chart]:
    x, y = ("tokens", "the text's length in tokens"), ("success", "share of texts written whole")
    draw = line_chart(summary, x, y, namer(summary), share=True)
    yield Chart("encode", "Texts that the model writes from free vectors alone.", summary, draw)


def _invert(source: Source, _: list[Row]) -> Iterator[Chart]:
    rows = source.rows(
        f"""SELECT {_ARM}, point.step AS step, avg(point.distance / shifted_distance) AS distance
        FROM (SELECT *, unnest(path) AS point FROM invert) GROUP BY ALL ORDER BY ALL"""
    )
    y = "distance", "distance, over the shifted input's"
    draw = line_chart(rows, ("step", "step"), y, namer(rows), log_y=True, steps=True, level=1)
    caption = "Below 1, the output is nearer than that of the true input with a little noise."
    yield Chart("invert", caption, rows, draw)


def _walk(source: Source, _: list[Row]) -> Iterator[Chart]:
    rows = source.rows(
        f"""SELECT {_ARM}, kind, step, avg(ratio) AS ratio FROM walk
        WHERE ratio > 0 GROUP BY ALL ORDER BY ALL"""
    )
    y = "ratio", "distance, input / output"
    draw = line_chart(
        rows, ("step", "step"), y, namer(rows), lambda row: row["kind"], log_y=True, level=1
    )
    if rows:
        yield Chart("walk", "Above 1, the input has moved further than the output.", rows, draw)


def _lens(source: Source, _: list[Row]) -> Iterator[Chart]:
    rows = source.rows(
        f"""FROM lens WHERE error IS NULL
        QUALIFY dense_rank() OVER (ORDER BY {_ARM}, len(text_id), text_id) = 1
        ORDER BY view, prompted, layer, position, context"""
    )
    captions = {
        "residual": "What the residual stream would predict after each layer",
        "value": "The token nearest to what each position's values write",
    }
    for view, caption in captions.items():
        cells = [row for row in rows if row["view"] == view]
        caption += f", for the first text's last tokens under {rows[0]['model']}."
        yield Chart(f"lens_{view}", caption, cells, _grids(cells))
    tails = source.rows(
        f"""SELECT {_ARM}, prompted, context, avg(divergence) AS divergence FROM lens
        WHERE view = 'ngram' GROUP BY ALL ORDER BY ALL"""
    )
    x, y = ("context", "last tokens kept"), ("divergence", "KL from the whole text's")
    draw = line_chart(tails, x, y, namer(tails), _prompting)
    yield Chart("lens_ngram", "The model as an n-gram model.", tails, draw)


def _grids(cells: list[Row]) -> Callable[[Figure], None]:
    def draw(figure: Figure) -> None:
        grids, layers = grouped(cells, _prompting), max(row["layer"] for row in cells) + 1
        figure.set_figheight((0.9 + 0.2 * layers) * len(grids))
        for axes, (title, rows) in zip(
            figure.subplots(len(grids), squeeze=False)[:, 0], grids.items(), strict=True
        ):
            columns = list(grouped(rows, lambda row: row["position"]).values())[-_GRID_COLUMNS:]
            scores = np.array([[row["score"] for row in column] for column in columns]).T
            axes.imshow(scores, "Blues", vmin=0, vmax=1.7, aspect="auto", origin="lower")
            for x, column in enumerate(columns):
                for y, row in enumerate(column):
                    axes.text(x, y, _cell(row["nearest"]), ha="center", va="center", size=7)
            axes.set_xticks(range(len(columns)), [_cell(c[0]["token"]) for c in columns], size=8)
            axes.set_yticks(range(layers), map(str, range(layers)), size=8)
            axes.set(title=title, ylabel="layer")
            axes.grid(False)

    return draw


def _cell(token: str) -> str:
    return legible(visible(token), 12)


def _prompting(row: Row) -> str:
    return "with the prompt" if row["prompted"] else "with no prompt"


def _attention_bound(source: Source, _: list[Row]) -> Iterator[Chart]:
    rows = source.rows(
        f"""SELECT {_ARM}, k, layer, min(log10_ratio) AS tightest FROM attention_bound
        WHERE error IS NULL GROUP BY ALL ORDER BY ALL"""
    )
    y = "tightest", "log10 (reach / output)"
    draw = line_chart(
        rows, ("layer", "layer"), y, lambda row: f"k = {row['k']}", namer(rows), level=0
    )
    caption = "Each layer's tightest head. At 0 and above the bound rules nothing out."
    yield Chart("attention_bound", caption, rows, draw)


_CHARTS: dict[str, tuple[str, Callable[[Source, list[Row]], Iterator[Chart]]]] = {
    "explore": ("Reachable sets", _explore),
    "embeddings": ("Embeddings", _embeddings),
    "encode": ("A text from a vector", _encode),
    "invert": ("Inverting a hidden state", _invert),
    "walk": ("Walks that keep the output", _walk),
    "lens": ("Layer by layer", _lens),
    "attention_bound": ("The self-attention bound", _attention_bound),
}
