"""A study's outcomes, as the report's sections ask about them."""

from collections.abc import Iterable
from functools import cached_property
from operator import itemgetter
from typing import Any

from pipeline.analysis.charts import Lines, Name
from pipeline.analysis.rows import ARM, ArmKey, Database, Row, arm_of, grouped, short_names, thinned
from pipeline.analysis.views import BEST_KNOWN
from pipeline.report.wording import NOTHING, k_axis, percent
from pipeline.store.progress import ArmProgress

_MOST_COLUMNS = 8  # of lengths, in a table that must fit a page


class StudyCurves:
    """Leaves out a length that only some of an arm's stored pairs have, as while it is deepened.

    A line's points are then all about the same pairs.
    """

    def __init__(self, database: Database, arms: Iterable[ArmProgress], by: str | None) -> None:
        self.database, self.progress = database, by_key(arms, "outcomes")
        self.by = by  # a column of the pairs, to split the curves by
        self.arms = {key: each.arm for key, each in self.progress.items()}
        self.stored = database.rows("FROM curve") if self.arms else []
        pairs = {arm_of(row): row["pairs"] for row in self.stored if row["k"] == 0}
        self.rows = [row for row in self.stored if row["pairs"] == pairs[arm_of(row)]]
        self.unfinished = [row for row in self.stored if row["pairs"] != pairs[arm_of(row)]]
        self.tokens = [row for row in self.rows if row["prompt_kind"] == "tokens"]
        self.soft = [row for row in self.rows if row["prompt_kind"] != "tokens"]
        self.main = self.tokens or self.soft
        self.is_exact = all(self.progress[arm_of(row)].is_exact for row in self.main)
        # The row of an arm's longest length. Its outcomes hold every pair's shortest prompt.
        self.last = {arm_of(row): row for row in self.rows}

    @property
    def first(self) -> ArmKey:
        """The arm of the headline, which the others are compared with."""
        return arm_of(self.main[0])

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
        subject = itemgetter("model", "precision")
        own = grouped(self.tokens, subject)
        several = [key for key, rows in own.items() if len(grouped(rows, arm_of)) > 1]
        pooled = grouped(self.database.rows("FROM curve_best_known"), subject) if several else {}
        lengths = {key: {row["k"] for row in own[key]} for key in several}
        return [row for key in several for row in pooled[key] if row["k"] in lengths[key]]


def by_key(arms: Iterable[ArmProgress], table: str) -> dict[ArmKey, ArmProgress]:
    return {arm_of(vars(each.arm)): each for each in arms if each.arm.table == table}


def shortened(table: list[Row], *optional: str) -> list[Row]:
    """With the models' short names. Drops `precision` and `optional` columns of only one value."""
    short = short_names(row["model"] for row in table)
    needless = [n for n in ("precision", *optional) if len({r[n] for r in table} - {NOTHING}) == 1]
    named = (row | {"model": short[row["model"]]} for row in table)
    return [{name: row[name] for name in row if name not in needless} for row in named]


def epsilon_lines(rows: list[Row], line: Name, panel: Name, **options: Any) -> Lines:
    """ε against k, unless the options name another `x`."""
    x, y = options.pop("x", k_axis(rows)), ("epsilon", "ε, share not reached")
    return Lines(rows, x, y, line, panel, share=True, **options)


def with_precision(rows: list[Row], name: Name) -> Name:
    """Adds the precision to a name, if the rows have several."""
    several = len({row["precision"] for row in rows}) > 1
    return lambda row: name(row) + f", {row['precision']}" * several


def lines_and_panels(rows: list[Row]) -> tuple[Name, Name]:
    """A panel for each method and a line for each model, or the reverse if that needs fewer."""
    short = short_names(row["model"] for row in rows)
    model, method = with_precision(rows, lambda row: short[row["model"]]), itemgetter("method")
    models, methods = len(grouped(rows, model)), len(set(map(method, rows)) - {BEST_KNOWN})
    return (model, method) if models > 1 and methods <= models else (method, model)


def epsilon_columns(curves: list[list[Row]]) -> list[Row]:
    """For each curve, its ε at some of the lengths. The cell is a dash where it has none."""
    shown = thinned((row["k"] for points in curves for row in points), _MOST_COLUMNS)
    ends = thinned((points[-1]["k"] for points in curves), _MOST_COLUMNS // 2)
    for end in sorted(set(ends) - set(shown)):  # It takes the place of the length nearest to it.
        _, nearest = min((abs(k - end), k) for k in shown[1:] if k not in ends)
        shown = sorted({*shown, end} - {nearest})
    by_k = ({row["k"]: row["epsilon"] for row in points} for points in curves)
    return [{f"ε({k})": percent(epsilons.get(k)) for k in shown} for epsilons in by_k]
