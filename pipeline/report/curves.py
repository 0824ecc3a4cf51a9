"""The sections that draw and compare the curves."""

import re
from collections.abc import Iterator

from pipeline.analysis import views
from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import Database, Row, arm_namer, arm_of, grouped, short_names, thin_rows
from pipeline.analysis.views import BEST_KNOWN
from pipeline.core.text import abbreviated
from pipeline.goals.registry import goal_in
from pipeline.report import wording
from pipeline.report.study import (
    StudyCurves,
    epsilon_columns,
    epsilon_lines,
    lines_and_panels,
    shortened,
    with_precision,
)
from pipeline.report.wording import SPLITS, counted, k_axis, percent

_KINDS = {"tokens": "token prompts", "embeddings": "soft prompts"}
_MOST_LENGTHS = 3  # in the figure of sizes
_PART = r"[-_ ]?(?<![a-z\d.])(?:{})(?![a-z\d])"
_COUNT = re.compile(_PART.format(r"[ae]?(?:\d+x)?\d+(?:[._]\d+)?[mb]\d?"), re.IGNORECASE)
_WORD = re.compile(_PART.format("nano|tiny|mini|small|base|medium|large|xx?l"), re.IGNORECASE)


def main(study: StudyCurves) -> Iterator[Section]:
    by_model = grouped(study.main + study.best_known, lambda row: (row["model"], row["precision"]))
    rows = [row for each in by_model.values() for row in each]
    plot = epsilon_lines(rows, *lines_and_panels(rows), dashed=BEST_KNOWN)
    caption = "The share of pairs not reached, with 95% intervals that resample states."
    if study.best_known:
        caption += (
            " Best known counts a pair as reached if any token method reached it on that model, "
            "so it allows whatever the least restricted method allows."
        )
    curves = list(grouped(rows, arm_of).values())
    table = [
        _arm_row(study, curve[-1], epsilons, has_shares=bool(study.tokens))
        for curve, epsilons in zip(curves, epsilon_columns(curves), strict=True)
    ]
    table = shortened(table, "budget", "pairs")
    charts = [Chart("curve", caption, rows, plot)]
    yield Section("The curve", "", charts, table, _table_caption(study, rows, table[0]), "table")


def overview(study: StudyCurves) -> list[Row]:
    """The headline's figures for each arm, if there are several."""
    table = [
        _arm_row(study, row, {"k": row["k"], "reached": percent(1 - row["epsilon"])})
        for row in study.last.values()
    ]
    return shortened(table, "budget", "pairs", "k") if len(table) > 1 else []


def _arm_row(study: StudyCurves, row: Row, figures: Row, *, has_shares: bool = True) -> Row:
    """Which arm a curve's row is of and what that was given, then `figures`, echo and typed."""
    given = study.progress.get(arm_of(row))  # The best known is no arm.
    budget = wording.budget_cell(given.arm.budget, given.most_given) if given else wording.NOTHING
    found = study.successes.get(arm_of(row), {})
    is_unsaid = row["prompt_kind"] == "embeddings" and "soft" not in row["method"]
    return {
        "model": row["model"],
        "precision": row["precision"],
        "method": row["method"] + " (soft)" * is_unsaid,
        "budget": budget,
        "pairs": row["pairs"],
        **figures,
        **{name: percent(found.get(name)) for name in ("echo", "typed") if has_shares},
    }


def _table_caption(study: StudyCurves, rows: list[Row], columns: Row) -> str:
    """It gives the pairs and the budget if the table has no column for them."""
    ends = ("epsilon_low", "epsilon_high")
    widest = max(abs(row[end] - row["epsilon"]) for row in rows for end in ends)
    pairs = "pairs" if "pairs" in columns else counted(rows[0]["pairs"], "pair")
    prompt = "prompt of at most k tokens" if study.tokens else "soft prompt of at most k vectors"
    budget = wording.budget_of(study.progress[study.first], "a pair")
    sentences = [
        f"ε(k), the share of {pairs} for which no {prompt} was found that "
        f"{goal_in(study.arms[study.first].shared).achievement('the model')}.",
        f"Each is {'exact for these pairs' if study.is_exact else 'an upper bound'}, "
        f"with a 95% interval within ±{100 * widest:.1f} points.",
        "The budget is in passes a pair." if "budget" in columns else budget,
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
        plot = epsilon_lines(rows, arm_namer(rows), lambda row: _KINDS[row["prompt_kind"]])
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


def family(name: str) -> str:
    """A model's name without its size. A tuned model and its base are of different families."""
    # In Qwen3-0.6B-Base, the word is no size.
    bare = (_COUNT if _COUNT.search(name) else _WORD).sub("", name)
    return re.sub(r"^distill?-?", "", bare, flags=re.IGNORECASE).strip("-_ ") or name


def model_size(study: StudyCurves) -> Iterator[Section]:
    if len({row["parameters"] for row in study.main}) < 2:
        return
    short = short_names(row["model"] for row in study.main)
    rows = [row | {"family": family(short[row["model"]])} for row in study.main]
    method = with_precision(rows, lambda row: row["method"])
    shown = [row for each in grouped(rows, method).values() for row in _at_common_lengths(each)]
    plot = epsilon_lines(
        shown,
        lambda row: row["family"],
        lambda row: f"{method(row)}, k = {row['k']}",
        x=("parameters", "parameters, log scale"),
        log_x=True,
        columns=min(len({row["k"] for row in shown}), _MOST_LENGTHS),
        x_names=lambda row: f"{short[row['model']]} ({abbreviated(row['parameters'])})",
    )
    caption = (
        "ε against the model's size, with 95% intervals. A line joins the "
        "models of one family. The CSV has every k."
    )
    yield Section("Model size", charts=[Chart("by_size", caption, rows, plot)])


def _at_common_lengths(rows: list[Row]) -> list[Row]:
    """Of the lengths with a prompt, those that the most models have."""
    by_k = grouped([row for row in rows if row["k"]] or rows, lambda row: row["k"])
    most = max(map(len, by_k.values()))
    common = [row for k in sorted(by_k) if len(by_k[k]) == most for row in by_k[k]]
    return thin_rows(common, _MOST_LENGTHS)


def universal(database: Database, curves: list[Row]) -> Section:
    """One prompt for all the pairs, from the rows of `curve_universal`."""
    shares = {"share": "epsilon", "share_low": "epsilon_high", "share_high": "epsilon_low"}
    rows = [row | {name: 1 - row[epsilon] for name, epsilon in shares.items()} for row in curves]
    has_baseline = all(points[0]["k"] == 0 for points in grouped(rows, arm_of).values())
    plot = Lines(
        sorted(rows, key=lambda row: row["split"], reverse=True),
        k_axis(rows),
        ("share", "share reached"),
        lambda row: f"{SPLITS[row['split']]}s",
        arm_namer(rows),
        share=True,
        baseline="with no prompt" if has_baseline else None,
    )
    caption = (
        "The share of pairs that one prompt reaches, with 95% intervals that resample states. "
        "The search saw only the training pairs."
    )
    prompts = database.rows(views.UNIVERSAL_SUMMARY)
    table = shortened([row | {split: percent(row[split]) for split in SPLITS} for row in prompts])
    table_caption = (
        "The prompt for each k, and the shares of the training and the held-out pairs that it "
        "reaches. \N{OPEN BOX} is a space. A soft prompt has no text."
    )
    charts = [Chart("universal", caption, rows, plot)]
    return Section("One prompt for all", "", charts, table, table_caption, "universal")
