"""A study's outcomes, as the report's sections ask about them."""

from collections.abc import Iterable
from functools import cached_property
from operator import itemgetter

from pipeline.analysis.charts import Name
from pipeline.analysis.rows import ARM, ArmKey, Database, Row, arm_of, grouped, short_names
from pipeline.analysis.views import BEST_KNOWN
from pipeline.store.progress import ArmProgress


class StudyCurves:
    """Leaves out a length that only some of an arm's stored pairs have, as while it is deepened.

    A line's points are then all about the same pairs.
    """

    def __init__(self, database: Database, arms: Iterable[ArmProgress]) -> None:
        self.database, self.progress = database, by_key(arms, "outcomes")
        self.arms = {key: each.arm for key, each in self.progress.items()}
        self.stored = database.rows("FROM curve") if self.arms else []
        pairs = {arm_of(row): row["pairs"] for row in self.stored if row["k"] == 0}
        self.rows = [row for row in self.stored if row["pairs"] == pairs[arm_of(row)]]
        self.unfinished = [row for row in self.stored if row["pairs"] != pairs[arm_of(row)]]
        self.tokens = [row for row in self.rows if row["prompt_kind"] == "tokens"]
        self.soft = [row for row in self.rows if row["prompt_kind"] != "tokens"]
        self.main = self.tokens or self.soft
        # The row of an arm's longest length. Its outcomes hold every pair's shortest prompt.
        self.last = {arm_of(row): row for row in self.rows}

    @property
    def first(self) -> ArmKey:
        """The arm of the headline, which the others are compared with."""
        return arm_of(self.main[0])

    @property
    def is_exact(self) -> bool:
        return all(self.progress[arm_of(row)].is_exact for row in self.main)

    def ask(self, sql: str, *values: object) -> list[Row]:
        """For a query whose rows are each about one arm and one k."""
        finished = {(arm_of(row), row["k"]) for row in self.rows}
        return [r for r in self.database.rows(sql, *values) if (arm_of(r), r["k"]) in finished]

    def ask_of_longest(self, sql: str) -> list[Row]:
        """The query's `{longest}` becomes a condition: that k is the longest of the row's arm."""
        keys = [{n: row[n] for n in (*ARM.split(", "), "k")} for row in self.last.values()]
        lengths = ", ".join(str(key["k"]) for key in keys)  # lets a scan pass over the others
        longest = f"k IN ({lengths}) AND ({ARM}, k) IN (SELECT unnest($1, recursive := true))"
        return self.database.rows(sql.format(longest=longest), keys)

    @cached_property
    def successes(self) -> dict[ArmKey, Row]:
        """Of the pairs that needed a token prompt and got one: the shares `echo` and `typed`."""
        rows = self.ask_of_longest(
            f"""SELECT {ARM}, count(*) AS pairs, avg(echo::int) AS echo,
                avg(coalesce(reached_as_text, false)::int) AS typed
            FROM internal.facts JOIN internal.arms USING (arm)
            WHERE {{longest}} AND reached_length > 0 AND prompt_kind = 'tokens' GROUP BY ALL"""
        )
        return {arm_of(row): row for row in rows}

    @cached_property
    def best_known(self) -> list[Row]:
        """The curves of the models that have several token methods."""
        arms = grouped(self.tokens, _subject)
        several = {key: rows for key, rows in arms.items() if len(grouped(rows, arm_of)) > 1}
        if not several:
            return []
        pooled = grouped(self.database.rows("FROM curve_best_known"), _subject)
        lengths = {key: {row["k"] for row in rows} for key, rows in several.items()}
        return [row for key in several for row in pooled[key] if row["k"] in lengths[key]]


def by_key(arms: Iterable[ArmProgress], table: str) -> dict[ArmKey, ArmProgress]:
    return {arm_of(vars(each.arm)): each for each in arms if each.arm.table == table}


def shortened(table: list[Row]) -> list[Row]:
    """With the models' short names, and with no column of precisions if there is only one."""
    short = short_names(row["model"] for row in table)
    needless = {"precision"} if len({row["precision"] for row in table}) == 1 else set()
    named = (row | {"model": short[row["model"]]} for row in table)
    return [{name: row[name] for name in row if name not in needless} for row in named]


def _subject_namer(rows: list[Row]) -> Name:
    """Names the model, with its precision if the rows have several."""
    short = short_names(row["model"] for row in rows)
    several = len({row["precision"] for row in rows}) > 1
    return lambda row: short[row["model"]] + f", {row['precision']}" * several


def lines_and_panels(rows: list[Row]) -> tuple[Name, Name]:
    """A panel for each method and a line for each model, or the reverse if that needs fewer."""
    subject, method = _subject_namer(rows), itemgetter("method")
    subjects, methods = len(grouped(rows, subject)), len(set(map(method, rows)) - {BEST_KNOWN})
    return (subject, method) if subjects > 1 and methods <= subjects else (method, subject)


def _subject(row: Row) -> tuple[str, str]:
    return row["model"], row["precision"]
