"""From a sheet's cells to a checked table of pairs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.pairs.cells import as_answers, as_ids, as_text
from pipeline.pairs.columns import (
    candidates,
    find_column,
)
from pipeline.pairs.named import NamedColumns
from pipeline.pairs.other_columns import storable
from pipeline.pairs.sheet import Sheet
from pipeline.pairs.spaces import (
    Continuations,
    preceding_text,
    with_space,
)
from pipeline.settings.framing import Framing
from pipeline.settings.goal import GoalSettings

log = logging.getLogger(__name__)

SCHEMA = pa.schema(
    {
        "pair_id": pa.string(),
        "state": pa.large_string(),
        "target": pa.large_string(),
        "state_ids": pa.list_(pa.int32()),
        "target_ids": pa.list_(pa.int32()),
    }
)


@dataclass(frozen=True)
class Pairs:
    table: pa.Table  # the columns of SCHEMA, then the user's own
    origin: Sheet  # without its cells: it only says where each row stood
    numbered: bool = False  # The file had no ids, so each pair has its row's number.
    named: NamedColumns = field(default_factory=NamedColumns)

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Pair]:
        return self.named.pairs_in(self.table)

    def take(self, rows: Sequence[int]) -> list[Pair]:
        return list(self.named.pairs_in(self.named.select(self.table).take(rows)))

    def digest(self) -> str:
        return self.named.describe(self.table)


class ParsedColumns:
    """A sheet's columns that have a meaning: a pair's own, and those that the settings name."""

    def __init__(self, sheet: Sheet, framing: Framing, goal: GoalSettings) -> None:
        if not sheet.numbers:
            raise InputError(f"{sheet.name} has no pairs. Add a row for each.")
        self._sheet, self._goal, self._named = sheet, goal, NamedColumns.of(framing, goal)
        self._found = self._named.found_in(sheet.columns)
        self._listing = self._found.get(self._named.answers or "")
        self._roles = self._choose_roles(stateless=framing.stateless)
        self.numbered = self._roles["pair_id"] is None
        self.own = {
            role: parse_column(sheet, column, as_ids if role.endswith("_ids") else as_text)
            for role, column in self._roles.items()
        }
        if framing.stateless:
            self.own["state"] = [""] * len(sheet.numbers)
        for side in ("state", "target"):
            _refuse_empty(sheet, side, self.own[side], self.own[f"{side}_ids"])
        if self.numbered:
            self.own["pair_id"] = [str(row) for row in range(len(sheet.numbers))]
        self._cells = {
            name: parse_column(sheet, self._found[name], lambda cell: as_text(cell) or "")
            for name in self._named.cells
        }
        self._answers = parse_column(sheet, self._listing, as_answers) if self._listing else []
        self.preceding = preceding_text(framing, self._cells | {"state": self.own["state"]})

    def continuations(self) -> Iterator[Continuations]:
        """Those that are given as text."""
        targets = zip(self.own["target"], self.own["target_ids"], strict=True)
        yield Continuations("target", "pairs", (None if ids else text for text, ids in targets))
        yield Continuations("answer", "answers", self._answers)

    def add_spaces(self) -> None:
        targets = self.own["target"]
        for row, ids in enumerate(self.own["target_ids"]):
            if ids is None:
                targets[row] = with_space(targets[row], self.preceding(row))
        for row, answers in enumerate(self._answers):
            answers[:] = [with_space(answer, self.preceding(row)) for answer in answers]

    def pairs(self) -> Pairs:
        if self._goal.among:
            _check_rivals(self._sheet, str(self._listing), self._answers, self.own["target"])
        table = pa.table(self.own, schema=SCHEMA)
        parsed = {self._found[n]: pa.array(c, pa.large_string()) for n, c in self._cells.items()}
        if self._listing:
            parsed[self._listing] = pa.array(self._answers, pa.list_(pa.string()))
        for name in self._sheet.columns:
            is_own = find_column([name], SCHEMA.names)
            if name in parsed and not is_own:
                table = table.append_column(name, parsed[name])
            elif name not in self._roles.values():
                title, column = storable(self._sheet, name)
                table = table.append_column(f"unused_{title}" if is_own else title, column)
        origin = replace(self._sheet, columns={})
        return Pairs(table.combine_chunks(), origin, self.numbered, self._named)

    def _choose_roles(self, *, stateless: bool) -> dict[str, str | None]:
        sheet = self._sheet
        found = candidates((c for c in sheet.columns if c != self._listing), self._named.cells)
        if stateless:
            states = found.pop("state") + found.pop("state_ids")
            if unused := [name for name in states if name not in self._found.values()]:
                log.warning(
                    "%s: the study is stateless, so the model is not shown the column %r.",
                    sheet.name,
                    unused[0],
                )
        return {role: sheet.choose(found.get(role, ())) for role in SCHEMA.names}


def parse_column(sheet: Sheet, column: str | None, meaning: Callable[[Any], Any]) -> list[Any]:
    if column is None:
        return [None] * len(sheet.numbers)
    parsed: list[Any] = []
    try:
        for cell in sheet.cells(column):
            parsed.append(meaning(cell))
    except ValueError as error:
        raise InputError(f"{sheet.where(len(parsed))}: {column} {error}.") from None
    return parsed


def _refuse_empty(sheet: Sheet, side: str, texts: list[Any], ids: list[Any]) -> None:
    for row, text in enumerate(texts):
        if text is None and ids[row] is None:
            raise InputError(
                f"{sheet.where(row)}: the {side} is empty. Fill it in or remove the row."
            )


def check_pair_ids(sheet: Sheet, ids: list[str | None]) -> None:
    seen: dict[str, int] = {}
    for row, pair_id in enumerate(ids):
        if pair_id is None:
            raise InputError(f"{sheet.where(row)}: the id is empty. Fill it in or drop the column.")
        if (first := seen.setdefault(pair_id, row)) != row:
            raise InputError(
                f"{sheet.where(row)}: the id {pair_id!r} is also on {sheet.unit} "
                f"{sheet.numbers[first]}. Give each pair its own."
            )


def _check_rivals(sheet: Sheet, column: str, rivals: list[list[str]], targets: list[Any]) -> None:
    for row, (own, target) in enumerate(zip(rivals, targets, strict=True)):
        if not own:
            raise InputError(
                f"{sheet.where(row)}: {column} lists no rival, so the target has nothing to beat. "
                "List one or remove the row."
            )
        if target in own:
            raise InputError(
                f"{sheet.where(row)}: {column} lists the target {target[:40]!r} as its own rival. "
                "List only the other answers."
            )
