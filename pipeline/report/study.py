"""A study's outcomes, as the report's sections ask about them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.analysis import comparisons, query
from pipeline.analysis.charts import Axis, Lines, Name
from pipeline.analysis.headline import headline
from pipeline.analysis.rows import (
    FIELDS,
    KEY,
    ArmKey,
    Database,
    Row,
    arm_namer,
    arm_of,
    grouped,
    thinned,
)
from pipeline.analysis.views import BEST_KNOWN, IS_TOKENS
from pipeline.report.wording import NOTHING, Estimate, k_axis, restriction
from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.sql import curve_of
from pipeline.store.progress import ArmProgress

_MEMORY = "700MB"  # for the database, which spills the rest to disk
_MOST_COLUMNS = 8  # of lengths, in a table that must fit a page
_TRAITS = {"echo": "echo", "typed": "reached_as_text"}  # of a prompt, with their columns
_OTHER_END = {"": "", "_low": "_high", "_high": "_low"}


@dataclass(frozen=True)
class Choices:
    """What a report shows. By default that is every model and method, as shares reached."""

    models: Sequence[str] = ()
    methods: Sequence[str] = ()
    renames: Sequence[str] = ()  # each as OLD=NEW
    by: str | None = None  # a column of the pairs, to split the curves by
    epsilon: bool = False
    log: bool = False  # of ε
    everything: bool = False  # also the figures that seldom say much


@contextmanager
def opened(tables: Mapping[str, Any], arms: Iterable[ArmProgress]) -> Iterator[Database]:
    with query.database(tables, held=True, memory_limit=_MEMORY, threads="2") as connection:
        yield Database(connection, [arm_of(vars(each.arm)) for each in arms])


def headlines(database: Database, arms: Iterable[ArmProgress]) -> dict[ArmKey, Row]:
    """For each arm that has rows: its headline, its cost, and, of the `prompted` pairs that needed
    a token prompt and got one, the shares `echo` and `typed`; and the median `probability`.
    """
    traits = ", ".join(f"avg({c}::int) FILTER (is_prompted) AS {n}" for n, c in _TRAITS.items())
    counts = database.rows(
        f"""SELECT {KEY}, k, count(*) AS pairs, coalesce(sum(passes), 0) AS passes,
            count(*) FILTER (is_prompted) AS prompted, {traits}
        FROM (SELECT *, reached_length > 0 AND {IS_TOKENS} AS is_prompted
            FROM internal.facts JOIN internal.arms USING (arm)) GROUP BY ALL ORDER BY k"""
    )
    medians = database.rows(  # One that is not known is at least 0.
        f"""SELECT {KEY}, median(coalesce(probability, 0)) AS median, bool_and(is_exact) AS is_exact
        FROM chances WHERE prompt_length > 0 GROUP BY ALL HAVING count(probability) > 0"""
    )
    rows, chances = {}, {arm_of(row): row for row in medians}
    progress = by_key(arms, OUTCOMES)
    for key, own in grouped(counts, arm_of).items():
        finished = [row for row in own if row["pairs"] == own[0]["pairs"]]
        rows[key] = headline(database, key, [row["k"] for row in finished]) | {
            "passes_a_pair": sum(row["passes"] for row in own) / own[0]["pairs"],
            "budget": progress[key].arm.budget,
            "most_budget": progress[key].most_given,
            **{name: finished[-1][name] for name in ("prompted", *_TRAITS)},
            "probability": chances.get(key, {}).get("median"),
            "probability_is_exact": chances.get(key, {}).get("is_exact"),
        }
    return rows


class StudyCurves:
    """Leaves out a length that only some of an arm's stored pairs have, as while it is deepened.

    A line's points are then all about the same pairs.
    """

    def __init__(self, database: Database, arms: Iterable[ArmProgress], choices: Choices) -> None:
        self.database, self.progress, self.choices = database, by_key(arms, OUTCOMES), choices
        self.arms = {key: each.arm for key, each in self.progress.items()}
        self.stored = self.ask_all(curve_of("FROM internal.stored")) if self.arms else []
        pairs = {arm_of(row): row["pairs"] for row in self.stored if row["k"] == 0}
        self.rows = [row for row in self.stored if row["pairs"] == pairs[arm_of(row)]]
        self.unfinished = [row for row in self.stored if row["pairs"] != pairs[arm_of(row)]]
        self.tokens = [row for row in self.rows if row["prompt_kind"] == "tokens"]
        self.soft = [row for row in self.rows if row["prompt_kind"] != "tokens"]
        self.main = self.tokens or self.soft
        self.is_compared = len(grouped(self.main, condition_of)) > 1
        self.is_exact = all(self.progress[arm_of(row)].is_exact for row in self.main)
        # The row of an arm's longest length. Its outcomes hold every pair's shortest prompt.
        self.last = {arm_of(row): row for row in self.rows}
        # The one polarity of every figure and table, and the way in which a search may err.
        self.y: Axis = ("share", "share reached")
        self.bound = "a lower bound"
        if choices.epsilon or choices.log:
            self.y, self.bound = ("epsilon", "ε, share not reached"), "an upper bound"

    @property
    def first(self) -> ArmKey:
        """The arm of the headline, which the others are compared with."""
        return arm_of(self.main[0])

    def ask_all(self, sql: str, *values: object) -> list[Row]:
        return [with_share(r) if "epsilon" in r else r for r in self.database.rows(sql, *values)]

    def ask(self, sql: str, *values: object) -> list[Row]:
        """For a query whose rows are each about one arm and one k."""
        finished = {(arm_of(row), row["k"]) for row in self.rows}
        rows = self.ask_all(sql, *values)
        return [row for row in rows if (arm_of(row), row["k"]) in finished]

    def ask_of_longest(self, sql: str) -> list[Row]:
        """The query's `{longest}` becomes a condition: that k is the longest of the row's arm."""
        keys = [{n: row.get(n, "") for n in (*FIELDS, "k")} for row in self.last.values()]
        lengths = ", ".join(str(key["k"]) for key in keys)  # lets a scan pass over the others
        longest = f"k IN ({lengths}) AND ({KEY}, k) IN (SELECT unnest($1, recursive := true))"
        return self.ask_all(sql.replace("{longest}", longest), keys)

    @cached_property
    def summary(self) -> dict[ArmKey, Row]:
        """Each arm's `headlines`, with its curve's end and the intervals of `echo` and `typed`."""
        found = headlines(self.database, self.progress.values())
        rows = {key: last | found[key] for key, last in self.last.items()}
        for name, column in _TRAITS.items():
            chosen = f"""SELECT arm, k, state, failed, {column} AS reached
                FROM internal.facts JOIN internal.arms USING (arm)
                WHERE {{longest}} AND reached_length > 0 AND prompt_kind = 'tokens'"""
            shares = {arm_of(row): row for row in self.ask_of_longest(curve_of(chosen))}
            for key, row in rows.items():
                row |= {name + end: shares.get(key, {}).get(f"share{end}") for end in _OTHER_END}
        return rows

    @cached_property
    def best_known(self) -> list[Row]:
        """The curves of the models on which several token methods had the same question."""
        own = grouped(self.tokens, subject)
        arms = [self.arms[key] for key in grouped(self.tokens, arm_of)]
        rules = Counter((subject(vars(arm)), restriction(arm)) for arm in arms)
        several = list(dict.fromkeys(key for (key, _), arms in rules.items() if arms > 1))
        pooled = grouped(self.ask_all("FROM curve_best_known"), subject) if several else {}
        lengths = {key: {row["k"] for row in own[key]} for key in several}
        return [row for key in several for row in pooled[key] if row["k"] in lengths[key]]

    @cached_property
    def gaps(self) -> list[Row]:
        """The `least_k_differences` between arms with prompts of one kind."""
        kind = {key: row["prompt_kind"] for key, row in self.last.items()}
        rows = self._with_cut_off(comparisons.least_k_differences, "difference")
        return [row for row in rows if kind[arm_of(row)] == kind[arm_of(other_side(row))]]

    @cached_property
    def trends(self) -> list[Row]:
        order = list(dict.fromkeys(key[2] for key in self.last))
        rows = self._with_cut_off(comparisons.trend, "slope")
        return sorted(rows, key=lambda row: (row["against"], order.index(row["method"])))

    def _with_cut_off(self, view: Callable[[str], str], name: str) -> list[Row]:
        """A view's rows, each with its figure had every search had a quarter of its budget.

        Where there was no limit, the passes that a pair took on average stand for the budget.
        """
        cutoffs = [
            {field: row.get(field, "") for field in FIELDS}
            | {"cutoff": (row["budget"] or row["passes_a_pair"]) / 4}
            for row in self.summary.values()
        ]
        whole = self.database.rows(view(comparisons.SHORTEST))
        early = self.database.rows(view(comparisons.SHORTEST_IF_CUT_OFF), cutoffs) if whole else []
        return [
            row | {f"cut_off_{name}{end}": cut[name + end] for end in _OTHER_END}
            for row, cut in zip(whole, early, strict=True)
        ]

    def lines(self, rows: list[Row], line: Name, panel: Name, **options: Any) -> Lines:
        """The share reached, or ε, against k unless the options name another `x`."""
        x = options.pop("x", None) or k_axis(rows)
        return Lines(rows, x, self.y, line, panel, share=True, log_y=self.choices.log, **options)

    def heading(self, k: int) -> str:
        """Of a table's column of the curve at that length."""
        return f"ε({k})" if self.y[0] == "epsilon" else f"k={k}"

    def columns(self, curves: list[list[Row]]) -> list[Row]:
        """For each curve, its value at some of the lengths. A cell is a dash where it has none."""
        shown = thinned((row["k"] for points in curves for row in points), _MOST_COLUMNS)
        ends = thinned((points[-1]["k"] for points in curves), _MOST_COLUMNS // 2)
        for end in sorted(set(ends) - set(shown)):  # It takes the place of the nearest length.
            _, nearest = min((abs(k - end), k) for k in shown[1:] if k not in ends)
            shown = sorted({*shown, end} - {nearest})
        by_k = ({row["k"]: row for row in points} for points in curves)
        return [
            {self.heading(k): Estimate.of(rows.get(k, {}), self.y[0]) for k in shown}
            for rows in by_k
        ]


def with_share(row: Row, prefix: str = "") -> Row:
    """Adds the `share` reached, with any interval, to a row that has its `epsilon`."""
    ends = {end: row.get(f"{prefix}epsilon{other}") for end, other in _OTHER_END.items()}
    return row | {f"{prefix}share{end}": 1 - e for end, e in ends.items() if e is not None}


def other_side(row: Row) -> Row:
    """The arm that a row of differences is against."""
    return {name: row[f"other_{name}"] for name in FIELDS if f"other_{name}" in row}


def condition_of(row: Row) -> str:
    return row.get("condition") or ""


def subject(row: Row) -> tuple[str, str, str]:
    """What a method searches."""
    return row["model"], row["precision"], condition_of(row)


def by_key(arms: Iterable[ArmProgress], kind: TableKind) -> dict[ArmKey, ArmProgress]:
    return {arm_of(vars(each.arm)): each for each in arms if each.kind is kind}


def shortened(table: list[Row], *optional: str) -> list[Row]:
    """Drops `precision` and the `optional` columns if they hold at most one value."""
    needless = [n for n in ("precision", *optional) if len({r[n] for r in table} - {NOTHING}) < 2]
    return [{name: row[name] for name in row if name not in needless} for row in table]


def lines_and_panels(rows: list[Row]) -> tuple[Name, Name]:
    """A panel for each method and a line for each model, or the reverse if that needs fewer.

    Conditions are always lines, with whatever else differs only between them.
    """
    if len(conditions := grouped(rows, condition_of).values()) > 1:
        most = {n: max(len({row[n] for row in own}) for own in conditions) for n in FIELDS}
        tied = [n for n in FIELDS if most[n] == 1 < len({row[n] for row in rows})]
        others = [n for n in ("model", "method", "precision") if n not in tied]
        return arm_namer(rows, *tied), arm_namer(rows, *others)
    model, method = arm_namer(rows, "model", "precision"), arm_namer(rows, "method")
    models, methods = len(grouped(rows, model)), len(set(map(method, rows)) - {BEST_KNOWN})
    return (model, method) if models > 1 and methods <= models else (method, model)
