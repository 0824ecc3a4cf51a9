"""The report's first screen: a study's result, and what a reader needs to judge it."""

from collections.abc import Iterator

from pipeline.analysis.charts import MOST_LINES, MOST_PANELS
from pipeline.analysis.rows import Row, arm_of
from pipeline.report import wording
from pipeline.report.study import StudyCurves, shortened
from pipeline.report.wording import NOTHING, counted, percent
from pipeline.store.footer import TIES, ties_in_words
from pipeline.store.progress import ArmProgress


def headline(study: StudyCurves) -> str:
    base, last = study.main[0], study.last[study.first]
    return (
        f"A {wording.prompt_of(study.arms[study.first], last)} "
        f"{wording.achievement(study.arms[study.first], last['model'])} for "
        f"{wording.share_reached(last)}, "
        f"against {1 - base['epsilon']:.1%} with no prompt."
    )


def qualifications(study: StudyCurves) -> str:
    sentences = [wording.budget_of(study.progress[study.first], "a pair")]
    if found := study.successes.get(study.first):
        sentences.append(
            f"Of the {counted(found['pairs'], 'pair')} that needed a prompt and got one, "
            f"{percent(found['echo'])} have a prompt that echoes the target, and "
            f"{percent(found['typed'])} one that works when typed."
        )
    return " ".join([*sentences, wording.EXACT if study.is_exact else wording.UPPER_BOUND])


def overview(study: StudyCurves) -> list[Row]:
    """The same for each arm, if there are several."""
    if len(study.last) < 2:
        return []
    table = [
        described(study, row)
        | {"k": row["k"], "reached": percent(1 - row["epsilon"])}
        | shares(study, row)
        for row in study.last.values()
    ]
    return without_constants(shortened(table), "budget", "pairs", "k")[0]


def described(study: StudyCurves, row: Row) -> Row:
    """The columns that say which arm a row is, and what that was given."""
    given = study.progress.get(arm_of(row))  # The best known is no arm.
    is_unsaid = row["prompt_kind"] == "embeddings" and "soft" not in row["method"]
    return {
        "model": row["model"],
        "precision": row["precision"],
        "method": row["method"] + " (soft)" * is_unsaid,
        "budget": wording.budget_cell(given.arm.budget, given.most_given) if given else NOTHING,
        "pairs": row["pairs"],
    }


def without_constants(table: list[Row], *names: str) -> tuple[list[Row], set[str]]:
    """Drops those of these columns that have one value, for a sentence to give, and names them."""
    constant = {name for name in names if len({row[name] for row in table} - {NOTHING}) == 1}
    return [{name: row[name] for name in row if name not in constant} for row in table], constant


def shares(study: StudyCurves, row: Row) -> Row:
    found = study.successes.get(arm_of(row), {})
    return {name: percent(found.get(name)) for name in ("echo", "typed")}


def notes(study: StudyCurves, arms_progress: list[ArmProgress]) -> Iterator[str]:
    if study.arms:
        yield _state_of_study(study, [p for p in arms_progress if p.arm.table == "outcomes"])
    for each in arms_progress:
        made = (way for shard in each.stored.values() for way in shard.provenance or ())
        if ties := next((way[TIES] for way in made if TIES in way), None):
            yield ties_in_words(each.arm.model, each.arm.precision, ties)
    if any(each.missing and len(each.arm.steps) > 1 for each in arms_progress):
        yield "A deepening is under way, so some rows have not yet had the budget given here."
    if lengths := {row["k"] for row in study.unfinished}:
        yield (
            f"Only some pairs have been searched at k = {wording.ranges(lengths)}. A curve leaves "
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


def _state_of_study(study: StudyCurves, arms_progress: list[ArmProgress]) -> str:
    wanted = sum(arm.inputs * (len(arm.lengths) + 1) for arm in study.arms.values())
    stored, failed = (sum(row[name] for row in study.stored) for name in ("pairs", "errors"))
    is_unfinished = stored < wanted or any(each.missing for each in arms_progress)
    return (
        f"Of {wanted:,} rows, {wanted - stored:,} are missing and {failed:,} failed."
        + " Failed rows count as not reached." * bool(failed)
        + " The study is unfinished, and its command resumes it." * is_unfinished
    )
