"""The sections on what `reach calibrate` and `reach transfer` measured."""

from collections.abc import Iterator
from operator import itemgetter

from pipeline.analysis.charts import Chart, Dots, Matrices, Section
from pipeline.analysis.rows import SEARCH, Row, arm_cells, arm_namer, arm_of, grouped, thin_rows
from pipeline.report.study import StudyCurves, lines_and_panels, shortened, with_share
from pipeline.report.wording import Estimate, counted, percent

_MOST_LENGTHS = 3  # in the figure of misses
_UNMEASURED = "What the search misses is not yet measured: run reach calibrate on these results."
_NOTHING_TO_MISS = (
    "Where every prompt was tried, no pair that needs a prompt has one, so the miss rate is not "
    "known until reach calibrate is given more --states."
)


def miss_rate(study: StudyCurves) -> Iterator[Section]:
    if not study.tokens or study.is_exact:
        return
    rows = [
        with_share(row, "true_") for row in study.ask("FROM miss_rate WHERE true_epsilon NOT NULL")
    ]
    judged = [row for row in rows if study.arms[arm_of(row)].method_name != "exhaustive"]
    if not judged:
        yield Section("Miss rate", _UNMEASURED)
        return
    if not any(row["known"] for row in judged):
        yield Section("Miss rate", _NOTHING_TO_MISS)
        return
    found, measure = study.y[0], "ε" if study.y[0] == "epsilon" else "share reached"
    line, panel = lines_and_panels(study.tokens)  # as on the curve, though few were calibrated
    dots = [
        row
        | {"panel": f"{what} at k = {row['k']}, {panel(row)}", "found": row.get(mark)}
        | {f"value{end}": row[column + end] for end in ("", "_low", "_high")}
        for row in thin_rows(judged, _MOST_LENGTHS)
        for what, column, mark in (
            ("miss rate", "rate", ""),
            (f"true {measure.split()[0]}", f"true_{found}", found),
        )
    ]
    plot = Dots(dots, line, itemgetter("panel"), ("estimate, with its interval", "on the curve"))
    caption = (
        "Where every prompt was tried: the share of the pairs that need a prompt and have one "
        f"which the search missed, and the true {measure} that this implies, with 95% intervals."
    )
    text = _worst(judged, found, measure)
    yield Section("Miss rate", text, [Chart("miss_rate", caption, rows, plot)])
    table = [
        arm_cells(row, "k", "states", "known", "missed")
        | {"miss rate": Estimate.of(row, "rate"), f"{measure} found": percent(row[found])}
        | {f"true {measure}": Estimate.of(row, f"true_{found}")}
        for row in judged
    ]
    title = "Miss rates as a table"
    yield Section(title, "", [], shortened(table), caption, "miss_rate", folded=True)


def _worst(rows: list[Row], found: str, measure: str) -> str:
    row = max(rows, key=lambda each: (each["rate"] or 0, each["known"]))
    true, most = Estimate.of(row, f"true_{found}"), "At worst, at" if len(rows) > 1 else "At"
    return (
        f"{most} k = {row['k']} ({arm_namer(rows)(row)}), the search missed {row['missed']:,} of "
        f"{counted(row['known'], 'pair')} known to be reachable. The true {measure} there is "
        f"about {true}, and the curve has {percent(row[found])}."
    )


def transfer(study: StudyCurves) -> Iterator[Section]:
    if not study.database.rows("SELECT 1 FROM duckdb_views() WHERE view_name = 'transfer_matrix'"):
        return
    sides = [
        (row, row | {"model": row["source"], "precision": row["source_precision"]})
        for row in study.database.rows("FROM transfer_matrix WHERE pairs NOT NULL")
    ]
    sides = [(row, source) for row, source in sides if arm_of(source) in study.last]
    if not sides:
        return
    everyone = [*study.tokens, *(row for row, _ in sides)]
    name, method = arm_namer(everyone, "model", "precision"), arm_namer(everyone, *SEARCH)
    rows, order = [row for row, _ in sides], list(grouped(everyone, name))
    cells = [row | {"from": name(source), "to": name(row)} for row, source in sides]
    plot = Matrices(
        cells, lambda row: f"% that hold, {method(row)}", order, "prompt found on", "replayed on"
    )
    sizes = " to ".join(f"{n:,}" for n in sorted({f(r["pairs"] for r in rows) for f in (min, max)}))
    caption = (
        "The percentage of shortest prompts that hold on another model or precision, with 95% "
        f"intervals. A cell counts the pairs that need a prompt on both sides: {sizes}. Under "
        "another tokenizer a prompt is typed."
    )
    yield Section("Transfer", charts=[Chart("transfer", caption, rows, plot)])
