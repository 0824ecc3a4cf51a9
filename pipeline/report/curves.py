"""The sections that draw and compare the curves."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any

from pipeline.analysis import comparisons
from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import (
    FIELDS,
    SEARCH,
    Row,
    arm_cells,
    arm_namer,
    arm_of,
    grouped,
    label_of,
    thin_rows,
)
from pipeline.analysis.views import BEST_KNOWN
from pipeline.report.study import StudyCurves, condition_of, lines_and_panels, other_side, shortened
from pipeline.report.summary import cost_cells, prompt_cells
from pipeline.report.wording import SPLITS, Estimate, counted, k_axis, percent
from pipeline.store.kinds.universal import UNIVERSAL

_MOST_LENGTHS = 3  # in the figure of sizes
_MOST_CURVES = 5  # in a panel. With more, each family of models gets a row of its own.
_SIZE = "parameters", "parameters"


def main(study: StudyCurves) -> Iterator[Section]:
    rows = _with_best_known(study)
    line, panel = lines_and_panels(rows)
    plot = study.lines(rows, line, panel, dashed=BEST_KNOWN)
    families, lines, panels = (grouped(rows, name) for name in (_family, line, panel))
    are_models = all(len(grouped(own, itemgetter("model"))) == 1 for own in lines.values())
    if are_models and len(lines) > _MOST_CURVES and 1 < len(families) <= len(lines) / 2:
        plot = replace(plot, panel=lambda row: f"{_family(row)} family, {panel(row)}")
        plot = replace(
            plot,
            rows=[*chain(*families.values())],
            columns=len(panels) if len(panels) in (2, 3) else None,
        )
    caption = f"{_what(study)} at each length, with 95% intervals over states."
    if study.best_known:
        caption += (
            " Best known counts a pair as reached if any token method reached it on that model, "
            "so it allows whatever the least restricted method allows."
        )
    if study.choices.log:
        caption += " An ε of 0 has no place on the log axis."
    yield Section("The curve", charts=[Chart("curve", caption, rows, plot)])


def table(study: StudyCurves) -> Iterator[Section]:
    curves = list(grouped(_with_best_known(study), arm_of).values())
    rows = [
        arm_cells(last, "pairs")
        | cost_cells(study.summary.get(arm_of(last), {}))
        | columns
        | (prompt_cells(study.summary.get(arm_of(last), {})) if study.tokens else {})
        for (*_, last), columns in zip(curves, study.columns(curves), strict=True)
    ]
    rows = shortened(rows, "pairs")
    pairs = "pairs" if "pairs" in rows[0] else counted(curves[0][0]["pairs"], "pair")
    prompt = "prompt of at most k tokens" if study.tokens else "soft prompt of at most k vectors"
    symbol, article = ("The", "a") if study.y[0] == "share" else ("ε(k), the", "no")
    goals = {arm.goal.achievement("the model") for arm in study.arms.values()}
    caption = (
        f"{symbol} share of {pairs} for which {article} {prompt} was found that "
        f"{goals.pop() if len(goals) == 1 else 'meets its own goal'}, with 95% intervals. "
        f"Each is {'exact for these pairs' if study.is_exact else study.bound}. "
        "The passes spent and the budget are for one pair."
    )
    if study.tokens:
        caption += (
            " Echo and typed are the shares of the prompts found that repeat a token of the "
            "target, and that work when typed as text."
        )
    yield Section("The curve as a table", "", [], rows, caption, "table", folded=True)


def _with_best_known(study: StudyCurves) -> list[Row]:
    by_model = grouped(study.main + study.best_known, itemgetter("model", "precision"))
    return [row for each in by_model.values() for row in each]


def _family(row: Row) -> str:
    return str(row["model"].look["family"])


def _what(study: StudyCurves) -> str:
    return f"The share of pairs {'not ' * (study.y[0] == 'epsilon')}reached"


def soft_against_hard(study: StudyCurves) -> Iterator[Section]:
    if study.tokens and study.soft:
        rows = study.tokens + study.soft
        plot = study.lines(rows, arm_namer(rows, *SEARCH), arm_namer(rows, "model", "precision"))
        caption = "A soft prompt is free vectors, which no text gives. The two never share a curve."
        yield Section("Soft against hard", charts=[Chart("soft_against_hard", caption, rows, plot)])


def differences(study: StudyCurves) -> Iterator[Section]:
    """Each model against the first, and each model's other methods and precisions against its
    own arm with the first of those. Or else each condition against the first.
    """
    which, values = (
        "(b.precision, b.method) = ($2, $3) AND b.model IN (a.model, $1)",
        study.first[:3],
    )
    if study.is_compared:
        which, values = "b.condition = $1 AND a.condition <> $1", (condition_of(study.main[0]),)
    lengths = {(arm_of(row), row["k"]) for row in study.main}
    rows = [
        row
        for row in study.ask(
            comparisons.differences(f"a.prompt_kind = b.prompt_kind AND {which}"), *values
        )
        if (arm_of(other_side(row)), row["k"]) in lengths
    ]
    if not rows:
        return
    is_named = study.is_compared or len({row["model"] for row in study.main}) == 1  # by its line

    def comparison(row: Row) -> str:
        fields = [name for name in FIELDS if row.get(name) != row.get(f"other_{name}")]
        own = "" if fields == ["model"] or is_named else f"{label_of(row[fields[0]])} "
        return f"{own}against {', '.join(label_of(row[f'other_{name}']) for name in fields)}"

    line = arm_namer(study.main) if is_named else arm_namer(rows, "model")
    columns = 2 if len(grouped(rows, line)) > _MOST_CURVES else None  # for room between the bars
    y = "difference", "gain in share reached"
    plot = Lines(rows, k_axis(study.main), y, line, comparison, level=0, columns=columns)
    caption = (
        "On the pairs that both have. Above 0, more pairs are reached. Each 95% interval stands by "
        "itself, so among many, some will miss."
    )
    charts = [Chart("differences", caption, rows, plot)]
    cells = [
        {"arm": line(row), "against": comparison(row).split("against ", 1)[1]}
        | {name: row[name] for name in ("k", "pairs", "gained", "lost")}
        | {"difference": Estimate.of(row, "difference", 2)}
        for row in thin_rows(rows, _MOST_CURVES) * study.is_compared
    ]
    name, folded = ("differences", False) if cells else (None, True)
    yield Section("Paired differences", "", charts, cells, caption, name, folded)


def model_size(study: StudyCurves) -> Iterator[Section]:
    """Of a run's checkpoints it takes the last."""
    runs = grouped(study.main, lambda row: row["model"].look["run"]).values()
    last = {max((r["model"] for r in own), key=lambda m: m.look["step"] or 0) for own in runs}
    rows = [
        row | {"family": _family(row)}
        for row in study.main
        if row["model"] in last or row["model"].look["step"] is None
    ]
    if len({row["parameters"] for row in rows}) < 2:
        return
    line, method = arm_namer(rows, "model", "precision"), arm_namer(rows, *SEARCH)
    shown = [row for each in grouped(rows, method).values() for row in _telling_lengths(each)]
    columns = min(len({row["k"] for row in shown}), _MOST_LENGTHS)
    options: dict[str, Any] = {"log_x": True, "joined": lambda r: _family(r) + r["precision"]}
    plot = study.lines(
        shown,
        line,
        lambda row: f"{method(row)}, k = {row['k']}",
        x=_SIZE,
        columns=columns,
        **options,
    )
    legend = "against the model's size, with 95% intervals. A line joins the models of one family."
    charts = [Chart("by_size", f"{_what(study)} {legend} The CSV has every k.", rows, plot)]
    means = [study.summary[key] for key in grouped(rows, arm_of)]
    if len({row["k"] for row in means}) == 1 and means[0]["k"]:  # or a miss would count unequally
        plot = Lines(
            means, _SIZE, ("mean_least_k", "mean least k"), line, method, level=0, **options
        )
        charts.insert(0, Chart("least_k_by_size", f"The mean least k {legend}", means, plot))
    yield Section("Model size", charts=charts)


def training(study: StudyCurves) -> Iterator[Section]:
    steps = [row | {n: row["model"].look[n] for n in ("run", "step")} for row in study.main]
    runs = grouped([row for row in steps if row["step"] is not None], itemgetter("run")).values()
    rows = [row for own in runs if len(grouped(own, itemgetter("step"))) > 1 for row in own]
    if rows:
        shown = [row | {"model": row["run"]} for row in thin_rows(rows, _MOST_CURVES)]
        x, line = ("step", "training step"), "k = {k}".format_map
        is_wide = max(r["step"] for r in rows) >= 30 * min(r["step"] for r in rows if r["step"])
        plot = study.lines(shown, line, arm_namer(shown), x=x, log_x=is_wide, ordered="k")
        caption = f"{_what(study)} through training, with 95% intervals. The CSV has every k."
        yield Section("Training", charts=[Chart("by_step", caption, rows, plot)])


def _telling_lengths(rows: list[Row]) -> list[Row]:
    """Of the lengths with a prompt, those that the most models have, and at which they differ."""
    by_k = grouped([row for row in rows if row["k"]] or rows, itemgetter("k"))
    worth = {k: (len(own), len({row["epsilon"] for row in own}) > 1) for k, own in by_k.items()}
    best = [row for k in sorted(by_k) if worth[k] == max(worth.values()) for row in by_k[k]]
    return thin_rows(best, _MOST_LENGTHS)


def universal(study: StudyCurves, rows: list[Row]) -> Section:
    """One prompt for all the pairs, from the rows of `curve_universal`."""
    has_baseline = all(points[0]["k"] == 0 for points in grouped(rows, arm_of).values())
    plot = study.lines(
        sorted(rows, key=lambda row: row["split"], reverse=True),
        lambda row: f"{SPLITS[row['split']]}s",
        arm_namer(rows),
        baseline="with no prompt" if has_baseline else None,
    )
    caption = (
        f"{_what(study)} by one prompt, with 95% intervals over states. "
        "The search saw only the training pairs."
    )
    prompts = study.database.rows(UNIVERSAL.summary)
    table = shortened([row | {split: percent(row[split]) for split in SPLITS} for row in prompts])
    table_caption = (
        "The prompt for each k, and the shares of the training and the held-out pairs that it "
        "reaches. \N{OPEN BOX} is a space. A soft prompt has no text."
    )
    charts = [Chart("universal", caption, rows, plot)]
    return Section("One prompt for all", "", charts, table, table_caption, "universal")
