"""What the report says of a run as a whole: its result, what it lacks, and how it was made."""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.analysis.charts import MOST_LINES, MOST_PANELS, Section
from pipeline.analysis.rows import Row, arm_of, grouped
from pipeline.report.study import StudyCurves, by_key
from pipeline.report.wording import SPLITS, budget_cell, budget_of, counted, percent, ranges, result
from pipeline.store.footer import TIES, ties_in_words
from pipeline.store.manifest import Arm, Manifest
from pipeline.store.progress import ArmProgress

# These keep a study's first values when it is deepened, and an arm has the present ones.
_DEEPENED = ("budget", "lengths", "pairs")
_BOUND = "ε, the share of pairs not reached, is an upper bound: a better search may lower it."
_EXACT = "Every pair is reached or proven unreachable, so ε, the share not reached, is exact."


def opening(study: StudyCurves) -> tuple[str, str]:
    """The headline, and what a reader needs to judge it."""
    curve = [row for row in study.main if arm_of(row) == study.first]
    lead = budget_of(study.progress[study.first], "a pair")
    if found := study.successes.get(study.first):
        lead += (
            f" Of the {counted(found['pairs'], 'pair')} that needed a prompt and got one, "
            f"{percent(found['echo'])} have a prompt that echoes the target, and "
            f"{percent(found['typed'])} one that works when typed."
        )
    lead += f" {_EXACT if study.is_exact else _BOUND}"
    return f"A {result(study.arms[study.first], curve)}", lead


def universal_opening(rows: list[Row], arms: list[ArmProgress]) -> tuple[str, str]:
    """The headline and its caveats, for the first arm of token prompts, or else the first arm."""
    first = arm_of(min(rows, key=lambda row: row["prompt_kind"] != "tokens"))
    curves = grouped([row for row in rows if arm_of(row) == first], lambda row: row["split"])
    split = "test" if "test" in curves else "train"
    progress, trained = by_key(arms, "universal")[first], curves["train"][-1]
    return f"One {result(progress.arm, curves[split], SPLITS[split])}", (
        f"It was found on {counted(trained['pairs'], 'training pair')}, and reaches "
        f"{1 - trained['epsilon']:.1%} of those. {budget_of(progress, 'for each length')} "
        "A better search may find a prompt that reaches more."
    )


def notes(study: StudyCurves, arms_progress: list[ArmProgress]) -> Iterator[str]:
    if study.arms:
        yield _state_of_study(study)
    for each in arms_progress:
        made = (way for shard in each.stored.values() for way in shard.provenance or ())
        if ties := next((way[TIES] for way in made if TIES in way), None):
            yield ties_in_words(each.arm.model, each.arm.precision, ties)
    if any(each.missing and len(each.arm.steps) > 1 for each in arms_progress):
        yield "A deepening is under way, so some rows have not yet had the budget given here."
    if lengths := {row["k"] for row in study.unfinished}:
        yield (
            f"Only some pairs have been searched at k = {ranges(lengths)}. A curve leaves "
            "a length out until all of its pairs have it."
        )
    for each in arms_progress:
        if each.arm.table != "outcomes" and not each.complete:
            inputs = "lengths" if each.arm.table == "universal" else "inputs"
            yield (
                f"{each.arm.table} ({each.arm.method}) on {each.arm.model}: of {each.arm.inputs:,} "
                f"{inputs}, {each.arm.inputs - each.tally.inputs:,} are missing and "
                f"{each.tally.errors:,} failed."
            )
    if len(study.last) > MOST_PANELS:
        yield (
            f"A figure shows up to {MOST_PANELS} panels and {MOST_LINES} lines, and its CSV has "
            "all. `reach report` chooses among them with --model and --method."
        )


def _state_of_study(study: StudyCurves) -> str:
    wanted = sum(arm.inputs * (len(arm.lengths) + 1) for arm in study.arms.values())
    stored, failed = (sum(row[name] for row in study.stored) for name in ("pairs", "errors"))
    is_unfinished = stored < wanted or any(each.missing for each in study.progress.values())
    return (
        f"Of {wanted:,} rows, {wanted - stored:,} are missing and {failed:,} failed."
        + " Failed rows count as not reached." * bool(failed)
        + " The study is unfinished, and its command resumes it." * is_unfinished
    )


def settings(arms: list[Arm], manifest: Manifest | None) -> Iterator[Section]:
    shared = {arm.table: _listed(_lasting(arm.shared)) for arm in arms}
    libraries = manifest.libraries[-1] if manifest and manifest.libraries else {}
    sentences = [f"For {table}, {listed}" for table, listed in shared.items() if listed]
    text = ". ".join(filter(None, (*sentences, _listed(libraries))))
    yield Section("Settings", f"{text}." if text else "", table=list(map(_settings_row, arms)))
    if steps := [row for arm in arms if len(arm.steps) > 1 for row in _steps(arm)]:
        text = (
            "What each deepened arm had been asked for in all, from each step on. Its results may "
            "differ from those of one run with the last step's settings."
        )
        yield Section("Steps", text, table=steps)


def _steps(arm: Arm) -> Iterator[Row]:
    for number, step in enumerate(arm.steps, 1):
        yield {
            "model": arm.model,
            "precision": arm.precision,
            "method": arm.method,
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
        "precision": arm.precision,
        "method": arm.method,
        "inputs": arm.inputs,
        "settings": _listed(present | _lasting(arm.defaults | arm.settings)),
    }


def _lasting(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _DEEPENED}


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{key}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
        if value is not None
    )
