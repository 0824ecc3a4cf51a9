"""The user's columns that a study's settings name, and so give a meaning."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.goals.goal import Goal
from pipeline.pairs.columns import PAIR_HEADER, ROLES, Header, find_column, normalise
from pipeline.settings.framing import Framing
from pipeline.store.inputs import PAIR_COLUMNS, describe_pairs, pairs_in


@dataclass(frozen=True)
class NamedColumns:
    """As the settings spell them."""

    cells: tuple[str, ...] = ()  # of text, for the framing
    answers: str | None = None  # of lists, for the goal

    @classmethod
    def of(cls, framing: Framing, goal: Goal) -> Self:
        cells, answers = framing.named_columns, goal.column
        if answers and find_column([answers], [*PAIR_COLUMNS, *cells]):
            raise InputError(
                f"{goal.kind}: the column {answers!r} has another use in this study. Put the "
                "lists of answers in a column of their own."
            )
        if ids := find_column(cells, ROLES["state_ids"] + ROLES["target_ids"]):
            raise InputError(f"The column {ids!r} holds token ids. Name one that holds text.")
        return cls(cells, answers)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.cells, self.answers) if self.answers else self.cells

    def header(self, *, stateless: bool) -> Header:
        """The column of answers is never the state or the target, whatever its name."""
        taken = normalise(self.answers or "")
        sides = PAIR_HEADER.needs[stateless:]
        needs = [tuple(name for name in side if normalise(name) != taken) for side in sides]
        return replace(PAIR_HEADER, needs=tuple(needs), named=self.names)

    def found_in(self, columns: Iterable[str]) -> dict[str, str]:
        """Each name with the column that it stands for."""
        columns = list(columns)
        return {name: find_column(columns, [name]) or name for name in self.names}

    def select(self, table: pa.Table) -> pa.Table:
        """The columns that a `Pair` is made from."""
        named = self.found_in(table.column_names).values()
        return table.select(list(dict.fromkeys([*PAIR_COLUMNS, *named])))

    def pairs_in(self, table: pa.Table) -> Iterator[Pair]:
        return pairs_in(table, *self._located(table))

    def describe(self, table: pa.Table) -> str:
        return describe_pairs(table, *self._located(table))

    def _located(self, table: pa.Table) -> tuple[dict[str, str], str | None]:
        found = self.found_in(table.column_names)
        return {name: found[name] for name in self.cells}, found.get(self.answers or "")
