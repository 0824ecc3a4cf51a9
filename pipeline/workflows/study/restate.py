"""A study file from a folder of results, so that the folder is enough to go on with."""

import json
from collections.abc import Sequence
from typing import Any

import yaml

from pipeline.settings.framing import Framing
from pipeline.store.arm import Arm
from pipeline.store.folder import PAIRS
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results


def study_file_of(results: Results, arms_progress: Sequence[ArmProgress]) -> str | None:
    """None if the folder has no study of a stored model. An address is given without its keys."""
    own = [each for each in arms_progress if each.arm.first_pairs and not each.kind.source]
    arms, manifest = [each.arm for each in own if not each.arm.in_memory], results.manifest()
    if not arms or not manifest:
        return None
    out = results.root.path if results.root.is_local else results.root.name.rstrip("/")
    is_auto = all(manifest.auto_precision.get(arm.model) == arm.precision for arm in arms)
    precisions = ["auto"] if is_auto else list(dict.fromkeys(arm.precision for arm in arms))
    deepest = sorted(arms, key=lambda arm: arm.depth.most_passes)
    budgets = {arm.method: arm.budget for arm in arms} | {a.method: a.budget for a in deepest}
    budget = deepest[0].budget if len(set(budgets.values())) == 1 else None
    methods = {arm.method: _method(arm, None if budget else budgets[arm.method]) for arm in arms}
    models = {arm.model: _model(arm) for arm in arms}
    usual = Framing().model_dump(mode="json") | {"seed": 0, "typed_only": False}
    settings = {
        "pairs": f"{out}/{PAIRS}",
        "models": list(models.values()),
        "precision": precisions,
        "methods": list(methods.values()),
        "lengths": sorted({k for arm in arms for k in arm.lengths}) or [0],
        "budget": budget,
        "trace": any(each.companions for each in own) or None,
        **{name: value for name, value in arms[0].question.items() if value != usual.get(name)},
        "out": out,
    }
    shown = {name.removeprefix("own_"): v for name, v in settings.items() if v is not None}
    text = yaml.safe_dump(shown, sort_keys=False, default_flow_style=None, width=100)
    is_whole = len(models) * len(precisions) * len(methods) == len(
        {(a.model, a.precision, a.method) for a in arms}
    )
    return (
        text if is_whole else f"# This also runs the models and methods that have not met.\n{text}"
    )


def _model(arm: Arm) -> dict[str, str]:
    return {"name": arm.model} | (
        {"folder": arm.folder} if arm.folder else {"revision": arm.revision}
    )


def _method(arm: Arm, budget: int | None) -> dict[str, Any]:
    entry, label = {"name": arm.method_name, **arm.changed_settings, "budget": budget}, arm.method
    for name, value in entry.items():
        if isinstance(value, list):  # A list makes a sweep, which adds its value to the label.
            entry[name], label = [value], label.replace(f" {name}={json.dumps(value)}", "")
    entry["label"] = None if label == arm.method_name else label
    return {
        name: value
        for name, value in entry.items()
        if value is not None or name in arm.changed_settings
    }
