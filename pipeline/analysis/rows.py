"""The rows behind a chart: how they are fetched, grouped and named."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:  # A probe must run on a host that has no DuckDB.
    import duckdb

Row: TypeAlias = dict[str, Any]
ArmKey: TypeAlias = tuple[str, ...]

ARM = "model, precision, method"  # the columns that name an arm
# The outcomes of folders that are compared also have a condition. Without one, a row lacks the key.
KEY = f"{ARM}, condition"
FIELDS = tuple(KEY.split(", "))
SEARCH = ("method", "condition")  # the fields that say how a model was searched
_MOST_ITEMS = 10  # of a setting that is a list


class Named(str):
    """A stored name that carries how it is shown. Keys, queries and CSV files see only the name."""

    label: str
    look: dict[str, Any]  # its colour, hue and marker, and a model's family, run and step

    def __new__(cls, name: str, label: str, **look: Any) -> Self:
        named = super().__new__(cls, name)
        named.label, named.look = label, look
        return named


def label_of(name: Any) -> Any:
    return name.label if isinstance(name, Named) else name


class Database:
    """The results, to be asked in SQL."""

    def __init__(self, connection: "duckdb.DuckDBPyConnection", arms: list[ArmKey]) -> None:
        self._connection = connection
        self._places = {arm: place for place, arm in enumerate(dict.fromkeys(arms))}
        self.names: Mapping[str, Mapping[str, Named]] = {}  # by column and stored name

    def table(self, sql: str, *values: Any) -> pa.Table:
        return pa.table(self._connection.sql(sql, params=list(values) or None))

    def rows(self, sql: str, *values: Any) -> list[Row]:
        """Arms come in the study's order."""
        table = self.table(sql, *values)
        rows: list[Row] = list(map(self.named, table.to_pylist()))
        if {*FIELDS} - {*table.column_names} <= {"condition"}:
            rows.sort(key=lambda row: self._places.get(arm_of(row), len(self._places)))
        return rows

    def named(self, row: Row) -> Row:
        row = {n: value for n, value in row.items() if value or not n.endswith("condition")}
        return row | {n: own.get(row[n], row[n]) for n, own in self.names.items() if n in row}


def grouped(rows: list[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def arm_of(row: Row) -> ArmKey:
    return row["model"], row["precision"], row["method"], *filter(None, [row.get("condition")])


def arm_cells(row: Row, *more: str) -> Row:
    """The row's cells that name its arm, and these others."""
    return dict(zip(FIELDS, arm_of(row), strict=False)) | {name: row[name] for name in more}


def short_names(models: Iterable[str]) -> dict[str, str]:
    """Each model without its owner or parent folders, unless that leaves two with one name."""
    # A revision may hold slashes of its own, as refs/pr/1 does.
    last = {m: re.sub(r"^(?:[^/@]+/(?=[^/@]+@)|.*/)", "", m.rstrip("/")) for m in models}
    counts = Counter(last.values())
    return {model: name if counts[name] == 1 else model for model, name in last.items()}


def arm_namer(rows: list[Row], *fields: str) -> Callable[[Row], str]:
    """Names an arm, or some `fields` of it, by as little as tells it apart among these rows.

    A model that has only the first row's precision goes without it.
    """
    fields = fields or FIELDS
    keys = [key for key in fields if len({row.get(key) for row in rows}) > 1] or [fields[0]]
    marked = {row["model"] for row in rows if row["precision"] != rows[0]["precision"]}

    def name(row: Row) -> str:
        own = [key for key in keys if key != "precision" or row["model"] in marked] or keys
        return ", ".join(label_of(row[key]) for key in own)

    return name


def ranges(numbers: Iterable[int]) -> str:
    """As `--lengths` takes them: 1-4, 6, 8."""
    words: list[str] = []
    for _, members in groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0]):
        run = [str(number) for _, number in members]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(words)


def setting_text(value: Any) -> str:
    """A long list, such as a vocabulary, is given by its length."""
    if isinstance(value, list) and len(value) > _MOST_ITEMS:
        return f"{len(value):,} entries"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def thin_rows(rows: list[Row], most: int) -> list[Row]:
    """Those at no more than so many values of k."""
    lengths = thinned((row["k"] for row in rows), most)
    return [row for row in rows if row["k"] in lengths]


def thinned(lengths: Iterable[int], most: int) -> list[int]:
    """At most so many, with the least and the greatest. They thin out as a curve flattens."""
    left = sorted(set(lengths))
    if len(left) <= most:
        return left
    kept, last = [left.pop(0)], left[-1]
    for steps in range(most - 1, 0, -1):
        aim = kept[-1] * (last / kept[-1]) ** (1 / steps) if kept[-1] else 0
        room = left[: len(left) - steps + 1]
        at = int(np.abs(np.array(room) - aim).argmin())
        kept.append(left[at])
        del left[: at + 1]
    return kept
