"""The rows behind a chart: how they are fetched, grouped and named."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:  # A probe must run on a host that has no DuckDB.
    import duckdb

Row: TypeAlias = dict[str, Any]
ArmKey: TypeAlias = tuple[str, str, str]

ARM = "model, precision, method"  # the columns that name an arm


class Database:
    """The results, to be asked in SQL."""

    def __init__(self, connection: "duckdb.DuckDBPyConnection", arms: list[ArmKey]) -> None:
        self._connection = connection
        self._places = {arm: place for place, arm in enumerate(dict.fromkeys(arms))}

    def rows(self, sql: str, *values: Any) -> list[Row]:
        """Arms come in the study's order, so that each keeps its colour from figure to figure."""
        table = pa.table(self._connection.sql(sql, params=list(values) or None))
        rows: list[Row] = table.to_pylist()
        if {"model", "precision", "method"} <= set(table.column_names):
            rows.sort(key=lambda row: self._places.get(arm_of(row), len(self._places)))
        return rows


def grouped(rows: list[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def arm_of(row: Row) -> ArmKey:
    return row["model"], row["precision"], row["method"]


def short_names(models: Iterable[str]) -> dict[str, str]:
    """Each model without its owner or parent folders, unless that leaves two with one name."""
    last = {model: model.rstrip("/").rsplit("/")[-1] for model in models}
    counts = Counter(last.values())
    return {model: name if counts[name] == 1 else model for model, name in last.items()}


def arm_namer(rows: list[Row]) -> Callable[[Row], str]:
    """Names an arm by as little as tells it from the others among these rows."""
    short = short_names(row["model"] for row in rows)
    keys = [key for key in ARM.split(", ") if len({row[key] for row in rows}) > 1] or ["model"]
    return lambda row: ", ".join(short[row[key]] if key == "model" else row[key] for key in keys)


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
