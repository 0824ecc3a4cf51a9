"""The section on whether more budget would lower the curves."""

from collections.abc import Iterator

from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import Row, arm_of, grouped, thinned
from pipeline.report.study import StudyCurves, lines_and_panels, shortened
from pipeline.report.wording import k_axis, ranges

_FEW_PASSES = 20  # a handful of gradients, which can show no plateau
_MANY_GAINS = 0.01  # of the pairs
_MOST_LENGTHS = 10  # of each arm, in the table
_COLUMNS = (
    "model",
    "precision",
    "method",
    "k",
    "missed",
    "median_passes",
    "gained_late",
    "reading",
)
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


def sections(study: StudyCurves) -> Iterator[Section]:
    answered = study.ask("FROM convergence WHERE errors < pairs")
    rows = [row | {"reading": reading(row)} for row in answered]
    if not rows:
        return
    arms = grouped(rows, arm_of)
    table = []
    for points in arms.values():
        lengths = thinned((row["k"] for row in points), _MOST_LENGTHS)
        table += [{name: row[name] for name in _COLUMNS} for row in points if row["k"] in lengths]
    caption = (
        "Median passes: what the missed pairs were given at that length. Gained late: the pairs "
        "that took over half as many to reach. A length was barely searched if that median is "
        f"under {_FEW_PASSES}, and is still gaining if {_MANY_GAINS:.0%} of the pairs or more "
        "came late."
    )
    text = _verdict(arms.get(study.first) or arms[arm_of(rows[0])])
    yield Section("Convergence", text, list(_chart(rows)), shortened(table), caption)


def _verdict(rows: list[Row]) -> str:
    """Of one arm."""
    readings = grouped(rows, lambda row: row["reading"])
    clauses = (
        f"at k = {ranges(row['k'] for row in readings[name])} {meaning}"
        for name, meaning in _MEANINGS.items()
        if name in readings
    )
    return f"With {rows[0]['method']} on {rows[0]['model']}, {'; '.join(clauses)}."


def _chart(rows: list[Row]) -> Iterator[Chart]:
    if missing := [row for row in rows if row["missed"]]:
        y = "median_passes", "passes for a missed pair"
        plot = Lines(rows, k_axis(missing), y, *lines_and_panels(rows), level=_FEW_PASSES)
        caption = (
            "The median passes that a pair which is still missed at k was given at that length. "
            "Under the grey line it was barely searched."
        )
        yield Chart("convergence", caption, rows, plot)
