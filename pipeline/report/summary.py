"""What the report says of a run as a whole: its result, what it lacks, and how it was made."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from pipeline.analysis.charts import MOST_LINES, MOST_PANELS, Section
from pipeline.analysis.rows import (
    Row,
    arm_cells,
    arm_of,
    grouped,
    label_of,
    ranges,
    setting_text,
)
from pipeline.core.text import Numeral
from pipeline.report.findings import Finding, finding
from pipeline.report.study import StudyCurves, by_key, condition_of, shortened
from pipeline.report.wording import (
    NOTHING,
    SPLITS,
    Estimate,
    budget_cell,
    budget_of,
    counted,
    restriction,
    result,
)
from pipeline.store.arm import Arm
from pipeline.store.footer import TIES, ties_in_words
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.registry import kind_of
from pipeline.store.kinds.universal import UNIVERSAL
from pipeline.store.manifest import Manifest
from pipeline.store.progress import ArmProgress

GLOSSES = {
    "mean least k": "Mean least k: the length of a pair's shortest prompt, or {missed} for a miss.",
    "rate": "Rate: r in ε(k) = ε(0) exp(-rk), where that fits; ε is the share not reached.",
    "echo": "Echo and typed: of the prompts found, those that repeat the target, and those that "
    "work as text.",
    "probability": "Probability: the median chance that a prompt found works under sampling at "
    "temperature 1.",
}
_TERMS = (
    "A pair is a text and a target. Its least k is the length of the shortest prompt found for it, "
    "or {missed} if none was. A pass is one sequence through the model."
)
_ECHO = " A prompt echoes if it repeats a token of the target."


def opening(study: StudyCurves) -> tuple[str, list[str]]:
    """The headline, and the paragraphs that a reader needs to judge it."""
    curve = [row for row in study.main if arm_of(row) == study.first]
    article = f"With {label_of(condition_of(curve[0]))}, a" if study.is_compared else "A"
    reach = f"{article} {result(study.arms[study.first], curve)}"
    measure = "ε, the share not reached," if study.y[0] == "epsilon" else "The share reached"
    bound = f"{study.bound}, since a search may miss a prompt"
    bound = "exact: every pair is reached or proven unreachable" if study.is_exact else bound
    lead = f"{budget_of(study.progress[study.first], 'a pair')} {measure} is {bound}."
    if not curve[-1]["k"]:
        return reach, [lead]
    found = finding(study) or Finding(_mean_of_first(study), [])
    lengths = {study.last[arm_of(row)]["k"] for row in study.main}
    terms = _TERMS.format(missed=min(lengths) + 1 if len(lengths) == 1 else "the longest k + 1")
    terms += _ECHO * any(map(restriction, study.arms.values()))
    return found.headline, [*found.details, f"{reach} {lead}", terms]


def _mean_of_first(study: StudyCurves) -> str:
    row = study.summary[study.first]
    is_alone = len({row["method"] for row in study.main}) == 1 and study.tokens
    opening = "The" if is_alone else f"With {label_of(row['method'])}, the"
    return (
        f"{opening} mean least k is {row['mean_least_k']:.2f} on {label_of(row['model'])} (95% "
        f"interval {row['mean_least_k_low']:.2f} to {row['mean_least_k_high']:.2f})."
    )


def headline_cells(row: Row) -> Row:
    """A table's cells, from a row of `headlines`. That row is empty for the best known."""
    return {name.replace("_", " "): Estimate.of(row, name, 2) for name in ("mean_least_k", "rate")}


def cost_cells(row: Row) -> Row:
    budget = budget_cell(row["budget"], row["most_budget"]) if row else NOTHING
    return {"passes": Numeral(f"{row['passes_a_pair']:,.0f}") if row else NOTHING, "budget": budget}


def prompt_cells(row: Row) -> Row:
    return {name: Estimate.of(row, name) for name in ("echo", "typed")}


def chance_cell(row: Row) -> Row:
    """Where other answers count, their chances are not stored."""
    bound = "" if row["probability_is_exact"] else "at least "
    known = row["probability"] is not None
    return {"probability": Numeral(f"{bound}{row['probability']:.3f}") if known else NOTHING}


def overview(study: StudyCurves) -> Iterator[Section]:
    lengths = {row["k"] for row in study.last.values()}
    end = study.heading(max(lengths)) if len(lengths) == 1 else f"{study.y[0]} at k"
    table = [
        arm_cells(row, "pairs", "k")
        | headline_cells(row)
        | {end: Estimate.of(row, study.y[0])}
        | prompt_cells(row)
        | chance_cell(row)
        for rows in grouped(list(study.summary.values()), itemgetter("method")).values()
        for row in rows
    ]
    table = without_blanks(shortened(table, "pairs", "k"))
    missed = max(lengths) + 1 if len(lengths) == 1 else "one more than the longest k"
    caption = " ".join(
        (
            f"The {study.y[1].removeprefix('ε, ')} at the longest length, and a summary of each "
            "curve, with 95% intervals.",
            *(text.format(missed=missed) for name, text in GLOSSES.items() if name in table[0]),
        )
    )
    yield Section("Summary", "", [], table, caption, "summary")


def without_blanks(table: list[Row]) -> list[Row]:
    filled = [name for name in table[0] if any(row[name] != NOTHING for row in table)]
    return [{name: row[name] for name in filled} for row in table]


def universal_opening(rows: list[Row], arms: list[ArmProgress]) -> tuple[str, list[str]]:
    """The headline and its caveats, for the first arm of token prompts, or else the first arm."""
    first = arm_of(min(rows, key=lambda row: row["prompt_kind"] != "tokens"))
    curves = grouped([row for row in rows if arm_of(row) == first], lambda row: row["split"])
    split = "test" if "test" in curves else "train"
    progress, trained = by_key(arms, UNIVERSAL)[first], curves["train"][-1]
    return f"One {result(progress.arm, curves[split], SPLITS[split])}", [
        f"It was found on {counted(trained['pairs'], 'training pair')}, and reaches "
        f"{1 - trained['epsilon']:.1%} of those. {budget_of(progress, 'for each length')} "
        "A better search may find a prompt that reaches more."
    ]


def notes(study: StudyCurves, arms_progress: list[ArmProgress]) -> Iterator[str]:
    yield from (warning for each in arms_progress for warning in each.arm.warnings)
    if study.unfinished or not all(each.complete for each in study.progress.values()):
        yield _state_of_study(study)
    for each in arms_progress:
        made = (way for shard in each.stored.values() for way in shard.provenance or ())
        if ties := next((way[TIES] for way in made if TIES in way), None):
            yield ties_in_words(each.arm.model, each.arm.precision, ties)
    budgets = {(arm.condition, arm.method, arm.budget) for arm in study.arms.values()}
    if len(budgets) > len({each[:2] for each in budgets}):
        yield "Some models had a larger budget than others, which can pass for a difference."
    if any(each.missing and len(each.arm.steps) > 1 for each in arms_progress):
        yield "A deepening is under way, so some rows have not yet had the budget given here."
    if lengths := {row["k"] for row in study.unfinished}:
        yield (
            f"Only some pairs have been searched at k = {ranges(lengths)}. A curve leaves "
            "a length out until all of its pairs have it."
        )
    for each in arms_progress:
        if each.kind.source and not each.complete:
            yield f"The {each.arm.table} is unfinished or stale. reach status says how."
        elif each.kind is not OUTCOMES and not each.complete:
            yield (
                f"{each.arm.table} ({each.arm.method}) on {each.arm.model}: of {each.arm.inputs:,} "
                f"{each.kind.unit}, {each.arm.inputs - each.tally.inputs:,} are missing and "
                f"{each.tally.errors:,} failed."
            )
    if len(study.last) > MOST_LINES:
        yield (
            f"A figure shows up to {MOST_PANELS} panels and {MOST_LINES} lines, and its CSV has "
            "all. `reach report` chooses among them with --model and --method."
        )


def _state_of_study(study: StudyCurves) -> str:
    wanted = sum(arm.inputs * (len(arm.lengths) + 1) for arm in study.arms.values())
    stored = sum(each.tally.pairs.total() for each in study.progress.values())
    failed = sum(row["errors"] for row in study.stored)
    is_unfinished = stored < wanted or any(each.missing for each in study.progress.values())
    return (
        f"Of {wanted:,} rows, {wanted - stored:,} are missing and {failed:,} failed."
        + " Failed rows count as not reached." * bool(failed)
        + " The study is unfinished, and its command resumes it." * is_unfinished
    )


def settings(study: StudyCurves, arms: list[Arm], manifests: list[Manifest]) -> Iterator[Section]:
    arms = [arm for arm in arms if not kind_of(arm).source]  # They have the study's settings.
    shared = {arm.condition or arm.table: _listed(arm.question) for arm in arms}
    libraries = (_listed(versions) for each in manifests for versions in each.libraries[-1:])
    sentences = [f"For {name}, {listed}" for name, listed in shared.items() if listed]
    text = ". ".join(filter(None, dict.fromkeys((*sentences, *libraries))))
    text = f"{_state_of_study(study) if study.arms else ''} {text}{'.' * bool(text)}".strip()
    yield Section("Settings", text, table=list(map(_settings_row, arms)), folded=True)
    if steps := [row for arm in arms if len(arm.steps) > 1 for row in _steps(arm)]:
        text = (
            "What each deepened arm had been asked for in all, from each step on. Its results may "
            "differ from those of one run with the last step's settings."
        )
        yield Section("Steps", text, table=steps, folded=True)


def _steps(arm: Arm) -> Iterator[Row]:
    for number, step in enumerate(arm.steps, 1):
        yield arm_cells(vars(arm)) | {
            "step": number,
            "budget": budget_cell(step.budget),
            "lengths": ranges(step.lengths),
            "inputs": step.inputs,
        }


def _settings_row(arm: Arm) -> Row:
    present = {"budget": arm.budget, "lengths": ranges(arm.lengths) or None}
    return {
        "table": arm.table,
        "model": arm.model,
        "revision": arm.revision.removeprefix("sha256:")[:10],
        **arm_cells(vars(arm)),
        "inputs": arm.inputs,
        "settings": _listed(present | arm.method_settings),
    }


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {setting_text(v)}" for key, v in settings.items() if v is not None)
