"""The section on the table `universal`: one prompt for all the pairs."""

from collections.abc import Iterable, Iterator

from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import Database, Row, arm_namer, arm_of, grouped
from pipeline.analysis.views import UNIVERSAL_SUMMARY
from pipeline.report import wording
from pipeline.report.study import by_key, shortened
from pipeline.report.wording import counted, percent
from pipeline.store.progress import ArmProgress

_SPLITS = {"train": "training pairs", "test": "held-out pairs"}


class UniversalCurves:
    def __init__(self, database: Database, arms: Iterable[ArmProgress], *, is_stored: bool) -> None:
        self._database, self._arms = database, by_key(arms, "universal")
        curve = database.rows("FROM curve_universal") if is_stored else []
        self.rows = [row | _as_shares(row) for row in curve]

    def headline(self) -> str:
        train, test = self._first("train"), self._first("test")
        points, noun = (test, "held-out pair") if test else (train, "training pair")
        base, last = points[0], points[-1]
        sentence = (
            f"One {wording.prompt_of(self._arms[arm_of(last)].arm, last)} "
            f"{wording.achievement(self._arms[arm_of(last)].arm, last['model'])} for "
            f"{wording.share_reached(last, noun)}"
        )
        if base["k"] == 0:
            sentence += f", against {base['share']:.1%} with no prompt"
        return f"{sentence}."

    def qualifications(self) -> str:
        last = self._first("train")[-1]
        return (
            f"It was found on {counted(last['pairs'], 'training pair')}, and reaches "
            f"{last['share']:.1%} of those. "
            f"{wording.budget_of(self._arms[arm_of(last)], 'for each length')} "
            "A better search may find a prompt that reaches more."
        )

    def sections(self) -> Iterator[Section]:
        if not self.rows:
            return
        has_baseline = all(p[0]["k"] == 0 for p in grouped(self.rows, arm_of).values())
        plot = Lines(
            sorted(self.rows, key=lambda row: row["split"], reverse=True),
            wording.k_axis(self.rows),
            ("share", "share reached"),
            lambda row: _SPLITS[row["split"]],
            arm_namer(self.rows),
            share=True,
            baseline="with no prompt" if has_baseline else None,
        )
        caption = (
            "The share of pairs that one prompt reaches, with 95% intervals that resample states. "
            "The search saw only the training pairs."
        )
        table = [
            row | {split: percent(row[split]) for split in _SPLITS}
            for row in self._database.rows(UNIVERSAL_SUMMARY)
        ]
        table_caption = (
            "The prompt for each k, and the shares of the training and the held-out pairs that it "
            "reaches. \N{OPEN BOX} is a space. A soft prompt has no text."
        )
        charts = [Chart("universal", caption, self.rows, plot)]
        yield Section(
            "One prompt for all", "", charts, shortened(table), table_caption, "universal"
        )

    def _first(self, split: str) -> list[Row]:
        """The curve of the first arm of token prompts, or else of the first arm."""
        first = arm_of(min(self.rows, key=lambda row: row["prompt_kind"] != "tokens"))
        return [row for row in self.rows if arm_of(row) == first and row["split"] == split]


def _as_shares(row: Row) -> Row:
    ends = {"share": "epsilon", "share_low": "epsilon_high", "share_high": "epsilon_low"}
    return {name: 1 - row[epsilon] for name, epsilon in ends.items()}
