"""The sections that compare a study's curves."""

from collections.abc import Iterator

from pipeline.analysis import views
from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import Row, arm_namer, arm_of, grouped, thinned
from pipeline.analysis.views import BEST_KNOWN
from pipeline.report import summary, wording
from pipeline.report.study import StudyCurves, lines_and_panels, shortened
from pipeline.report.wording import EPSILON, counted, k_axis, percent

_MOST_COLUMNS = 8  # of lengths, in a table that must fit a page


def main(study: StudyCurves) -> Section:
    by_model = grouped(study.main + study.best_known, lambda row: (row["model"], row["precision"]))
    rows = [row for each in by_model.values() for row in each]
    plot = Lines(
        rows, k_axis(rows), EPSILON, *lines_and_panels(rows), share=True, dashed=BEST_KNOWN
    )
    caption = "The share of pairs not reached, with 95% intervals that resample states."
    if study.best_known:
        caption += (
            " Best known counts a pair as reached if any token method reached it on that model, "
            "so it allows whatever the least restricted method allows."
        )
    table, table_caption = _main_table(study, rows)
    charts = [Chart("curve", caption, rows, plot)]
    return Section("The curve", "", charts, table, table_caption, table_name="table")


def epsilon_columns(curves: list[list[Row]]) -> list[Row]:
    """For each curve, its ε at some of the lengths. The cell is a dash where it has none."""
    shown = thinned((row["k"] for points in curves for row in points), _MOST_COLUMNS)
    ends = thinned((points[-1]["k"] for points in curves), _MOST_COLUMNS // 2)
    for end in sorted(set(ends) - set(shown)):  # It takes the place of the length nearest to it.
        _, nearest = min((abs(k - end), k) for k in shown[1:] if k not in ends)
        shown = sorted({*shown, end} - {nearest})
    by_k = ({row["k"]: row["epsilon"] for row in points} for points in curves)
    return [{f"ε({k})": percent(epsilons.get(k)) for k in shown} for epsilons in by_k]


def _main_table(study: StudyCurves, rows: list[Row]) -> tuple[list[Row], str]:
    curves = list(grouped(rows, arm_of).values())
    table = [
        summary.described(study, last)
        | epsilons
        | (summary.shares(study, last) if study.tokens else {})
        for (*_, last), epsilons in zip(curves, epsilon_columns(curves), strict=True)
    ]
    table, constant = summary.without_constants(shortened(table), "budget", "pairs")
    return table, _table_caption(study, rows, constant)


def _table_caption(study: StudyCurves, rows: list[Row], constant: set[str]) -> str:
    ends = ("epsilon_low", "epsilon_high")
    widest = max(abs(row[end] - row["epsilon"]) for row in rows for end in ends)
    pairs = counted(rows[0]["pairs"], "pair") if "pairs" in constant else "pairs"
    prompt = "prompt of at most k tokens" if study.tokens else "soft prompt of at most k vectors"
    budget = wording.budget_of(study.progress[study.first], "a pair")
    sentences = [
        f"ε(k), the share of {pairs} for which no {prompt} was found that "
        f"{wording.achievement(study.arms[study.first], 'the model')}.",
        f"Each is {'exact for these pairs' if study.is_exact else 'an upper bound'}, "
        f"with a 95% interval within ±{100 * widest:.1f} points.",
        budget if "budget" in constant else "The budget is in passes a pair.",
    ]
    if study.tokens:
        sentences.append(
            "Echo and typed are the shares of the prompts found that repeat a token of the "
            "target, and that work when typed as text."
        )
    return " ".join(sentences)


def soft_against_hard(study: StudyCurves) -> Iterator[Section]:
    if study.tokens and study.soft:
        rows = study.tokens + study.soft
        plot = Lines(rows, k_axis(rows), EPSILON, arm_namer(rows), _kind, share=True)
        caption = "A soft prompt is free vectors, which no text gives. The two never share a curve."
        yield Section("Soft against hard", charts=[Chart("soft_against_hard", caption, rows, plot)])


def differences(study: StudyCurves) -> Iterator[Section]:
    which = "(b.model, b.precision, b.method) = ($1, $2, $3) AND a.prompt_kind = b.prompt_kind"
    compared = study.ask(views.differences(which), *study.first)
    lengths = {row["k"] for row in study.main if arm_of(row) == study.first}
    if rows := [row for row in compared if row["k"] in lengths]:
        name, y = arm_namer(study.main), ("difference", "difference in the share reached")
        baseline = name(study.main[0])
        plot = Lines(rows, k_axis(study.main), y, name, lambda _: f"against {baseline}", level=0)
        caption = (
            f"Each against {baseline}, on the pairs that both have, with 95% intervals. "
            "Above 0 it reaches more."
        )
        yield Section("Paired differences", charts=[Chart("differences", caption, rows, plot)])


def _kind(row: Row) -> str:
    return "token prompts" if row["prompt_kind"] == "tokens" else "soft prompts"
