"""The sections on which pairs are hard."""

from collections.abc import Iterator
from operator import itemgetter

from pipeline.analysis import views
from pipeline.analysis.charts import Chart, Heatmaps, Lines, Section
from pipeline.analysis.rows import ARM, Row, arm_namer, arm_of, grouped
from pipeline.report import counting
from pipeline.report.study import StudyCurves, shortened
from pipeline.report.wording import EPSILON, K, counted, k_axis, percent

_MOST_ARMS = 6  # for each to have a panel
_FEWEST_PAIRS = 5  # in a band. With fewer, its interval covers most of the figure.
_BAND = itemgetter("band")
_CAPTIONS = {
    "state_length": "By the state's length in tokens.",
    "base_rank": "By the target's rank with no prompt. Rank 0 is the model's own choice.",
    "base_loss": "By the loss with no prompt.",
}


def splits(study: StudyCurves) -> Iterator[Section]:
    if study.tokens:
        yield Section("Splits", charts=[*_banded(study), counting.chart(study)])


def target_length(study: StudyCurves) -> Iterator[Section]:
    cells = study.ask(
        f"""SELECT {ARM}, prompt_kind, target_length, k, pairs, 1 - epsilon AS share_reached
        FROM curve_by_target_length"""
    )
    if len({row["target_length"] for row in cells}) < 2:
        return
    shown, which = _some_arms(study, cells, "target_length")
    x, y = k_axis(shown), ("target_length", "target tokens")
    plot = Heatmaps(shown, x, y, ("share_reached", "share reached"), arm_namer(cells), _BAND)
    sizes = grouped(
        [row for row in cells if arm_of(row) == study.first], lambda r: r["target_length"]
    )
    pairs = sorted(rows[0]["pairs"] for rows in sizes.values()) or [0]
    caption = (
        f"The share reached, by the target's length and k. A row of cells holds {pairs[0]:,} to "
        f"{pairs[-1]:,} pairs.{which}"
    )
    table = study.database.rows(
        f"""SELECT {ARM}, count(ratio) AS pairs, round(median(ratio), 2) AS median_ratio,
            avg((ratio > 1)::int) AS compressed
        FROM compression GROUP BY {ARM}"""
    )
    yield Section(
        "Target length",
        charts=[Chart("by_target_length", caption, cells, plot)],
        table=shortened([row | {"compressed": percent(row["compressed"])} for row in table]),
        table_caption="Of the pairs that needed a prompt and got one. The ratio is the target's "
        "length over the shortest prompt's, and a pair is compressed if that is above 1.",
    )


def _banded(study: StudyCurves) -> Iterator[Chart]:
    for split, caption in _CAPTIONS.items():
        rows = study.ask(f"FROM curve_by_{split} WHERE prompt_kind = 'tokens'")
        if len({row[split] for row in rows}) > 1:
            shown, which = _some_arms(study, rows, split)
            large = [row for row in shown if row["pairs"] >= _FEWEST_PAIRS]
            if len(large) < len(shown) and len({row[split] for row in large}) > 1:
                shown, which = large, f" Bands of under {_FEWEST_PAIRS} pairs are not drawn.{which}"
            plot = Lines(shown, K, EPSILON, _BAND, arm_namer(rows), share=True, ordered=split)
            yield Chart(f"by_{split}", caption + which, rows, plot)


def _some_arms(study: StudyCurves, rows: list[Row], split: str) -> tuple[list[Row], str]:
    """The rows to draw, each with its `band`, and a sentence if some are left out."""
    which = ""
    if len(grouped(rows, arm_of)) > _MOST_ARMS:
        leading = {arm_of(each[0]) for each in grouped(study.main, lambda r: r["model"]).values()}
        rows = [row for row in rows if arm_of(row) in leading]
        which = " Each model's first method is drawn, and the CSV has all."
    is_banded = study.database.rows(f"SELECT {views.IS_BANDED.get(split, 'true')} AS it")[0]["it"]
    return [row | {"band": _band(split, row[split], is_banded)} for row in rows], which


def _band(split: str, edge: int, is_banded: bool) -> str:
    if split == "base_rank":
        return f"rank {edge:,} to {10 * edge - 1:,}" if edge else "rank 0"
    if split == "base_loss":
        return f"loss {edge} to {edge + 3}" if edge < 15 else "loss over 15"
    if is_banded and edge > 1:
        return f"{edge} to {2 * edge - 1}" + " tokens" * (split == "state_length")
    return counted(edge, "token") if split == "state_length" else str(edge)
