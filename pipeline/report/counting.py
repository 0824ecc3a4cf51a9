"""The figure of what counts as reached.

A pair keeps one prompt, so to discard those that echo says little of what can be reached without
echo. A stricter rule is therefore drawn only if a search kept to it.
"""

from pipeline.analysis.charts import Chart, Lines
from pipeline.analysis.rows import ArmKey, arm_namer, arm_of, grouped
from pipeline.report.study import StudyCurves
from pipeline.report.wording import EPSILON, RESTRICTIONS, K, restriction

_NEEDING = "only pairs that need a prompt"


def chart(study: StudyCurves) -> Chart:
    curves = grouped(study.tokens, arm_of)
    needing = grouped(study.ask("FROM curve_needing_prompt WHERE prompt_kind = 'tokens'"), arm_of)
    stricter = {key: _stricter(study, key, list(curves)) for key in curves}
    partners = {other for others in stricter.values() for other in others}
    name, rows = arm_namer([curves[key][0] for key in curves if key not in partners]), []
    for key in (key for key in curves if key not in partners):
        lines = {_rule(study, key): curves[key], _NEEDING: needing.get(key, [])}
        lines |= {_rule(study, other): curves[other] for other in stricter[key]}
        labels = {"panel": name(curves[key][0])}
        rows += [labels | {"counting": rule} | row for rule, line in lines.items() for row in line]
    plot = Lines(rows, K, EPSILON, lambda r: r["counting"], lambda r: r["panel"], share=True)
    return Chart("by_counting", _caption(study), rows, plot)


def _stricter(study: StudyCurves, key: ArmKey, keys: list[ArmKey]) -> list[ArmKey]:
    """An arm of the same model for each stricter rule, and of the same method if there is one."""
    arm = study.arms[key]
    others = sorted(
        (other for other in keys if other[:2] == key[:2]),
        key=lambda other: study.arms[other].settings.get("name") != arm.settings.get("name"),
    )
    by_rule = {restriction(study.arms[other]): other for other in reversed(others)}
    rules = RESTRICTIONS[RESTRICTIONS.index(restriction(arm)) + 1 :]
    return [by_rule[rule] for rule in rules if rule in by_rule]


def _rule(study: StudyCurves, key: ArmKey) -> str:
    arm = study.arms[key]
    prompts = "typed prompts" if arm.shared.get("typed_only") else "prompts"
    return f"{prompts} with {restriction(arm)}" if restriction(arm) else f"all {prompts}"


def _caption(study: StudyCurves) -> str:
    arms = [study.arms[key] for key in grouped(study.tokens, arm_of)]
    caption = "What counts as reached."
    if methods := dict.fromkeys(arm.method for arm in arms if restriction(arm)):
        caption += f" Each rule is measured by a search that kept to it: {', '.join(methods)}."
    else:
        caption += " ε without echo was not measured: add a method with echo: false."
    if not arms[0].shared.get("typed_only"):
        caption += " ε of typed prompts was not measured: that takes a study with --typed-only."
    return caption
