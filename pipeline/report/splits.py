"""The sections that split the curves by traits of the pairs."""

from collections.abc import Iterator
from operator import itemgetter

from pipeline.analysis import views
from pipeline.analysis.charts import Chart, Heatmaps, Section
from pipeline.analysis.rows import KEY, ArmKey, Row, arm_namer, arm_of, grouped
from pipeline.report.study import StudyCurves, condition_of, shortened, subject
from pipeline.report.wording import RESTRICTIONS, counted, k_axis, percent, prompt_noun, restriction
from pipeline.store.arm import Arm

_MOST_ARMS = 6  # for each to have a panel
_FEWEST_PAIRS = 5  # in a band. With fewer, its interval covers most of the figure.
_BAND = itemgetter("band")
_NEEDING = "only pairs that need a prompt"
_CAPTIONS = {
    "state_length": "By the state's length in tokens.",
    "base_rank": "By the target's rank with no prompt, where 0 is the model's own choice.",
    "base_loss": "By the loss with no prompt.",
}


def splits(study: StudyCurves) -> Iterator[Section]:
    banded = dict(_banded(study)) if study.tokens else {}
    charts = [*filter(None, banded.values()), *(_counting(study) if study.tokens else ())]
    if charts or banded:
        left_out = ", ".join(split.replace("_", " ") for split in banded if not banded[split])
        text = f"Not drawn, as most arms lack two bands of {_FEWEST_PAIRS} pairs: {left_out}."
        yield Section("Splits", text * bool(left_out), charts, folded=True)


def target_length(study: StudyCurves) -> Iterator[Section]:
    cells = study.ask(
        f"""SELECT {KEY}, prompt_kind, target_length, k, pairs, 1 - epsilon AS share_reached,
            epsilon
        FROM curve_by_target_length"""
    )
    if not _is_worth_drawing(study, cells, "target_length"):
        return
    shown, which = _some_arms(study, cells, "target_length")
    x, y = k_axis(shown), ("target_length", "target tokens")
    plot = Heatmaps(shown, x, y, study.y, arm_namer(shown), _BAND)
    sizes = [row["pairs"] for row in cells if arm_of(row) == study.first and not row["k"]] or [0]
    caption = (
        f"By the target's length and k. A row of cells holds {min(sizes):,} to "
        f"{max(sizes):,} pairs.{which}"
    )
    table = study.database.rows(
        f"""SELECT {KEY}, count(ratio) AS pairs, round(median(ratio), 2) AS median_ratio,
            avg((ratio > 1)::int) AS compressed
        FROM compression GROUP BY {KEY}"""
    )
    yield Section(
        "Target length",
        charts=[Chart("by_target_length", caption, cells, plot)],
        table=shortened([row | {"compressed": percent(row["compressed"])} for row in table]),
        table_caption="Of the pairs that needed a prompt and got one. The ratio is the target's "
        "length over the shortest prompt's, and a pair is compressed if that is above 1.",
        folded=True,
    )


def _banded(study: StudyCurves) -> Iterator[tuple[str, Chart | None]]:
    """The loss says much what the rank says, so it is drawn only on request."""
    everything = study.choices.everything
    for split, caption in _CAPTIONS.items():
        if split == "base_loss" and not everything:
            continue
        rows = study.ask(f"FROM curve_by_{split} WHERE prompt_kind = 'tokens'")
        kept = [r for own in grouped(rows, arm_of).values() for r in _telling(own, everything)]
        shown, which = _some_arms(study, kept, split)
        if _is_worth_drawing(study, shown, split):
            which += " The CSV also has the bands that are not drawn." * (len(kept) < len(rows))
            plot = study.lines(shown, _BAND, arm_namer(shown), ordered=split)
            yield split, Chart(f"by_{split}", caption + which, rows, plot)
        elif len({row[split] for row in rows}) > 1:
            yield split, None


def _is_worth_drawing(study: StudyCurves, rows: list[Row], split: str) -> bool:
    """Most arms must have bands to compare. Another tokenizer alone gives a few odd lengths."""
    if study.choices.everything:
        return len({row[split] for row in rows}) > 1
    arms = grouped(rows, arm_of).values()
    bands = [{row[split] for row in own if row["pairs"] >= _FEWEST_PAIRS} for own in arms]
    return 2 * sum(len(each) > 1 for each in bands) > len(bands)


def _telling(rows: list[Row], with_rank_0: bool) -> list[Row]:
    """One arm's bands that are worth a line. It always has some, so that it keeps its panel."""
    prompted = [row for row in rows if with_rank_0 or row.get("base_rank") != 0]
    prompted = prompted if sum(not row["k"] for row in prompted) > 1 else rows
    large = [row for row in prompted if row["pairs"] >= _FEWEST_PAIRS]
    return large if len(grouped(large, itemgetter("k")).get(0, ())) > 1 else prompted


def _some_arms(study: StudyCurves, rows: list[Row], split: str) -> tuple[list[Row], str]:
    """The rows to draw, each with its `band`, and a sentence if some are left out."""
    which = ""
    if len(grouped(rows, arm_of)) > _MOST_ARMS:
        models = grouped(study.main, lambda row: (row["model"], condition_of(row)))
        leading = {arm_of(each[0]) for each in models.values()}
        rows = [row for row in rows if arm_of(row) in leading]
        which = " Each model's first method is drawn, and the CSV has all."
    is_banded = study.database.rows(f"SELECT {views.IS_BANDED.get(split, 'true')} AS it")[0]["it"]
    return [row | {"band": _band(split, row[split], is_banded)} for row in rows], which


def _band(split: str, edge: int, is_banded: bool) -> str:
    if split == "base_rank":
        return f"rank {edge:,}\N{EN DASH}{10 * edge - 1:,}" if edge else "rank 0"
    if split == "base_loss":
        return f"loss {edge} to {edge + 3}" if edge < 15 else "loss over 15"
    if is_banded and edge > 1:
        return f"{edge} to {2 * edge - 1}" + " tokens" * (split == "state_length")
    return counted(edge, "token") if split == "state_length" else str(edge)


def _counting(study: StudyCurves) -> Iterator[Chart]:
    """The figure of what counts as reached.

    A pair keeps one prompt, so to discard those that echo says little of what can be reached
    without echo. A stricter rule is therefore drawn only if a search kept to it.
    """
    curves = grouped(study.tokens, arm_of)
    arms = {key: study.arms[key] for key in curves}
    stricter = {key: _stricter(key, arms) for key in arms}
    if not study.choices.everything and not any(stricter.values()):
        return
    needing = grouped(study.ask("FROM curve_needing_prompt WHERE prompt_kind = 'tokens'"), arm_of)
    panels = [key for key in arms if not any(key in others for others in stricter.values())]
    name, rows = arm_namer([curves[key][0] for key in panels]), []
    for key in panels:
        lines = {_rule(arms[key]): curves[key], _NEEDING: needing.get(key, [])}
        lines |= {_rule(arms[other]): curves[other] for other in stricter[key]}
        labels = {"panel": name(curves[key][0])}
        rows += [labels | {"counting": rule} | row for rule, line in lines.items() for row in line]
    caption = "What counts as reached."
    if methods := dict.fromkeys(arm.method for arm in arms.values() if restriction(arm)):
        caption += f" Each rule is measured by a search that kept to it: {', '.join(methods)}."
    else:
        caption += " The curve without echo was not measured: add a method with echo: false."
    if not arms[study.first].typed_only:
        caption += " That of typed prompts was not measured: it takes a study with --typed-only."
    plot = study.lines(rows, itemgetter("counting"), itemgetter("panel"))
    yield Chart("by_counting", caption, rows, plot)


def _stricter(key: ArmKey, arms: dict[ArmKey, Arm]) -> list[ArmKey]:
    """An arm of the same model for each stricter rule, and of the same method if there is one."""
    method, own = arms[key].method_name, subject(vars(arms[key]))
    others = [each for each, arm in arms.items() if subject(vars(arm)) == own]
    others.sort(key=lambda other: arms[other].method_name != method)
    by_rule = {restriction(arms[other]): other for other in reversed(others)}
    rules = RESTRICTIONS[RESTRICTIONS.index(restriction(arms[key])) + 1 :]
    return [by_rule[rule] for rule in rules if rule in by_rule]


def _rule(arm: Arm) -> str:
    return "all " * (not restriction(arm)) + prompt_noun(arm, "s")
