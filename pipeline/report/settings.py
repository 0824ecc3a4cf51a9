"""The section on how the results were made."""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.analysis.charts import Section
from pipeline.analysis.rows import Row
from pipeline.report.wording import budget_cell, ranges
from pipeline.store.manifest import Arm, Manifest

# These keep a study's first values when it is deepened, and an arm has the present ones.
_DEEPENED = ("budget", "lengths", "pairs")


def sections(arms: list[Arm], manifest: Manifest | None) -> Iterator[Section]:
    shared = {arm.table: _listed(_lasting(arm.shared)) for arm in arms}
    libraries = manifest.libraries[-1] if manifest and manifest.libraries else {}
    sentences = [f"For {table}, {listed}" for table, listed in shared.items() if listed]
    text = ". ".join(filter(None, (*sentences, _listed(libraries))))
    yield Section("Settings", f"{text}." if text else "", table=list(map(_row, arms)))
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


def _row(arm: Arm) -> Row:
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
