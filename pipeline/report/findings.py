"""What the paired tests show, in sentences that claim no more than their intervals allow."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

from pipeline.analysis.charts import Section
from pipeline.analysis.intervals import SMALLEST_EFFECT
from pipeline.analysis.rows import FIELDS, SEARCH, Row, arm_namer, arm_of, grouped, label_of
from pipeline.report.study import StudyCurves, other_side, shortened
from pipeline.report.wording import NOTHING, Estimate, counted, restriction

_FEWEST_IN_A_TREND = 3  # models. Two are better told by their difference.
_MOST_OPEN_ROWS = 12  # of a table that is not folded
# What a study is taken to ask about, in this order, and how a sentence points to one of them.
_QUESTIONS = {"condition": "with", "model": "on", "method": "with", "precision": "in"}
_TRENDS = {"size": ("larger models", "family"), "step": ("later checkpoints", "run")}
_TOGETHER = (
    "The 95% intervals hold together. Cut off: the same, had each search ended at a quarter of its "
    "budget. States needed: about how many would show an effect of that size, or of "
    f"{SMALLEST_EFFECT} tokens."
)


@dataclass(frozen=True)
class Finding:
    headline: str
    details: list[str]


def finding(study: StudyCurves) -> Finding | None:
    """The question follows from what the study varies, and never from how it came out."""
    first = study.last[study.first]
    lines = [row for row in study.trends if _alike(row, first, "condition", "method", "precision")]
    lines = [row for row in lines if row["models"] >= _FEWEST_IN_A_TREND]
    if lines and not study.is_compared:
        return _of_trends(study, next(iter(grouped(lines, itemgetter("against")).values())))
    for field in _QUESTIONS:
        if rows := _differing_in(study, field):
            return _of_differences(study, field, rows)
    return None


def _alike(row: Row, other: Row, *fields: str) -> bool:
    return all(row.get(field) == other.get(field) for field in fields)


def _differing_in(study: StudyCurves, field: str) -> list[Row]:
    """The comparisons of that field, among arms that are otherwise the first one."""
    rows = [row for row in study.gaps if not _alike(row, other_side(row), field)]
    first, others = study.last[study.first], [name for name in FIELDS if name != field]
    sides = [
        (row, _alike(row, first, *others), _alike(other_side(row), first, *others)) for row in rows
    ]
    both = [row for row, ours, theirs in sides if ours and theirs]
    # Folders may differ in their models or methods as well.
    return both or [row for row, ours, theirs in sides if field == "condition" and (ours or theirs)]


def _of_differences(study: StudyCurves, field: str, rows: list[Row]) -> Finding:
    clear = [row for row in rows if _sign(row, "difference") < 0]
    row = min(clear or rows, key=itemgetter("difference"))
    sides = [row, other_side(row)]
    ours, theirs = (f"{_QUESTIONS[field]} {arm_namer(sides)(side)}" for side in sides)
    gap = f"{-row['difference']:.2f} tokens shorter {ours} than {theirs}"
    interval = f"95% interval {-row['difference_high']:.2f} to {-row['difference_low']:.2f}"
    count = len({side.get(field) for side in rows})
    claim = f"prompts are {gap}, on average ({interval})"
    details = [_if_cut_off(row, "difference", -1)]
    if not clear:
        details.insert(0, f"Prompts average {gap}, which may be chance ({interval}).")
        claim = f"this study cannot tell its {count} {field}s apart"
    elif count > 2:
        shown = f"{len(clear)} of the {len(rows) // 2} comparisons of {field}s"
        details.insert(0, f"That is the largest difference. In all, {shown} show one.")
    shared = [name for name in FIELDS if _alike(row, sides[1], name)]
    return Finding(_sentence(study, row, shared, claim), [" ".join(details)])


def _of_trends(study: StudyCurves, rows: list[Row]) -> Finding:
    subject, group = _TRENDS[rows[0]["against"]]
    verbs = {-1: "need shorter prompts", 1: "need longer prompts", 0: "show no clear difference"}
    by_sign = grouped(rows, lambda row: _sign(row, "slope"))
    clauses = [
        f"{verb} in " + " and ".join(f"the {row['family']} {group}" for row in by_sign[sign])
        for sign, verb in verbs.items()
        if sign in by_sign
    ]
    details = [
        f"In the {row['family']} {group}, mean least k changes by {row['slope']:+.2f} tokens for "
        f"each tenfold {row['against']} (95% interval {row['slope_low']:+.2f} to "
        f"{row['slope_high']:+.2f}). {_if_cut_off(row, 'slope', 1)}"
        for row in rows
    ]
    claim = f"{subject} {', and '.join(clauses)}"
    return Finding(_sentence(study, rows[0], ["method"], claim), details)


def _sentence(study: StudyCurves, row: Row, shared: list[str], claim: str) -> str:
    """It opens with what the claim is limited to, where the study has others."""
    limits = [
        f"{word} {label_of(row[field])}"
        for field, word in _QUESTIONS.items()
        if field in shared and field in row and _is_worth_saying(study, row, field)
    ]
    text = ", ".join(filter(None, [" ".join(limits), claim]))
    return f"{text[0].upper()}{text[1:]}."


def _is_worth_saying(study: StudyCurves, row: Row, field: str) -> bool:
    among = study.rows if field == "method" else study.main
    is_only = all(_alike(row, each, field) for each in among)
    is_usual = study.tokens and not restriction(study.arms[study.first])
    return field == "model" or not is_only or (field == "method" and not is_usual)


def _sign(row: Row, name: str) -> int:
    """0 unless the whole interval has it."""
    return int(row[f"{name}_low"] > 0) - int(row[f"{name}_high"] < 0)


def _if_cut_off(row: Row, name: str, sign: int) -> str:
    value, *ends = (sign * row[f"cut_off_{name}{end}"] + 0.0 for end in ("", "_low", "_high"))
    cut_off = (
        "ad each search been cut off at a quarter of its budget, it would be "
        f"{value:.2f} ({min(ends):.2f} to {max(ends):.2f})."
    )
    if not _sign(row, name):
        return f"{_to_settle(row, name)} H{cut_off}"
    if _sign(row, f"cut_off_{name}") == _sign(row, name):
        return f"It survives the search: h{cut_off}"
    return f"It may be the search's doing, so deepen the study: h{cut_off}"


def _to_settle(row: Row, name: str) -> str:
    effect = f"{max(abs(row[name]), SMALLEST_EFFECT):.2f} tokens"
    if row["states_needed"] <= row["states"]:
        return f"These {counted(row['states'], 'state')} would likely have shown {effect}."
    return (
        f"About {_roughly(row['states_needed']):,} states would show an effect of {effect}, and "
        f"this study has {row['states']:,}."
    )


def _roughly(count: int) -> int:
    return round(count, 2 - len(str(count)))


def _cells(row: Row, name: str) -> Row:
    needed = row["states_needed"]
    return {
        "pairs": row["pairs"],
        name: Estimate.of(row, name, 2),
        "cut off": Estimate.of(row, f"cut_off_{name}", 2),
        "states needed": _roughly(needed) if needed else NOTHING,
    }


def differences(study: StudyCurves) -> Iterator[Section]:
    """Each comparison once, against the arm that comes first in the study."""
    order, name = list(study.last), arm_namer(study.rows)
    table = [
        {"arm": name(row), "against": name(other)} | _cells(row, "difference")
        for row in study.gaps
        if order.index(arm_of(other := other_side(row))) < order.index(arm_of(row))
    ]
    if table:
        caption = f"Below 0, the arm needs shorter prompts on the pairs that both have. {_TOGETHER}"
        title, folded = "Differences in mean least k", len(table) > _MOST_OPEN_ROWS
        yield Section(title, "", [], table, caption, "least_k_differences", folded)


def trends(study: StudyCurves) -> Iterator[Section]:
    table = [
        {name: row[name] for name in ("family", "against", "precision", *SEARCH) if name in row}
        | {"models": row["models"]}
        | _cells(row, "slope")
        for row in study.trends
    ]
    if table:
        caption = f"The change in mean least k for each tenfold size or step. {_TOGETHER}"
        yield Section("Trend", "", [], shortened(table, "method"), caption, "trend")
