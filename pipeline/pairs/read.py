"""From a file, or a table in memory, to a checked table of pairs."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.core.records import Pair
from pipeline.goals.goal import Goal
from pipeline.goals.problem import SAY
from pipeline.models.vocabulary import Vocabulary
from pipeline.pairs.cells import as_answers, as_ids, as_text
from pipeline.pairs.columns import PAIR_HEADER, ROLES, Header, candidates, find_column, normalise
from pipeline.pairs.input_file import read_sheet
from pipeline.pairs.sheet import Sheet
from pipeline.pairs.tables import read_in_memory
from pipeline.settings.framing import PROMPT, Framing, fill, slots_of
from pipeline.store.inputs import PAIR_COLUMNS, describe_pairs, pairs_in

log = logging.getLogger(__name__)

_WORD_START = re.compile(r"[0-9A-Za-z\u00c0-\u052f]")  # scripts that put spaces between words
_WORD_END = re.compile(r"[\w.,:;!?)]")
_ROWS_AT_ONCE = 10_000

GIVEN_TARGET = "given_target"  # a column of the stored pairs, if a space was added to any target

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
class NamedColumns:
    """The user's columns that the settings name, as the settings spell them."""

    cells: tuple[str, ...] = ()  # of text, for the framing or the goal
    answers: str | None = None  # of lists, for the goal
    needs_target: bool = True

    @classmethod
    def of(cls, framing: Framing, goal: Goal) -> Self:
        cells, answers = (
            tuple(dict.fromkeys(framing.named_columns + goal.text_columns)),
            goal.column,
        )
        if answers and find_column([answers], [*PAIR_COLUMNS, *cells]):
            raise InputError(
                f"{goal.kind}: the column {answers!r} has another use in this study. Put the "
                "lists of answers in a column of their own."
            )
        if ids := find_column(cells, ROLES["state_ids"] + ROLES["target_ids"]):
            raise InputError(f"The column {ids!r} holds token ids. Name one that holds text.")
        return cls(cells, answers, not goal.reference_column)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.cells, self.answers) if self.answers else self.cells

    def header(self, *, stateless: bool) -> Header:
        """The column of answers is never the state or the target, whatever its name."""
        taken = normalise(self.answers or "")
        sides = PAIR_HEADER.needs[stateless : 1 + self.needs_target]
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
        return pairs_in(table, *self.located(table))

    def located(self, table: pa.Table) -> tuple[dict[str, str], str | None]:
        """The table's column for each of `cells`, and for `answers`."""
        found = self.found_in(table.column_names)
        return {name: found[name] for name in self.cells}, found.get(self.answers or "")


@dataclass(frozen=True)
class Pairs:
    table: pa.Table  # the columns of SCHEMA, then the user's own
    origin: Sheet  # without its cells: it only says where each row stood
    numbered: bool = False  # The file had no ids, so each pair has its row's number.
    named: NamedColumns = field(default_factory=NamedColumns)
    warnings: tuple[str, ...] = ()  # about what they ask

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Pair]:
        return self.named.pairs_in(self.table)

    def take(self, rows: Sequence[int]) -> list[Pair]:
        return list(self.named.pairs_in(self.named.select(self.table).take(rows)))

    def digest(self) -> str:
        return describe_pairs(self.table, *self.named.located(self.table))


class ParsedColumns:
    """A sheet's columns that have a meaning: a pair's own, and those that the settings name."""

    def __init__(self, sheet: Sheet, framing: Framing, goal: Goal) -> None:
        if not sheet.numbers:
            raise InputError(f"{sheet.name} has no pairs. Add a row for each.")
        self._sheet, self._goal, self._named = sheet, goal, NamedColumns.of(framing, goal)
        self._warnings: list[str] = []
        self._found = self._named.found_in(sheet.columns)
        self._listing = self._found.get(self._named.answers or "")
        self._roles = self._choose_roles(stateless=framing.stateless)
        self.numbered = self._roles["pair_id"] is None
        self.own = {
            role: sheet.parse(column, as_ids if role.endswith("_ids") else as_text)
            for role, column in self._roles.items()
        }
        if framing.stateless:
            self.own["state"] = [""] * len(sheet.numbers)
        for side in ("state", "target")[: 1 + self._named.needs_target]:
            given = zip(self.own[side], self.own[f"{side}_ids"], strict=True)
            sheet.check_filled((ids or text for text, ids in given), side)
        if self.numbered:
            self.own["pair_id"] = [str(row) for row in range(len(sheet.numbers))]
        self._cells = {
            name: sheet.parse(self._found[name], lambda cell: as_text(cell) or "")
            for name in self._named.cells
        }
        if column := goal.reference_column:
            sheet.check_filled((text or None for text in self._cells[column]), column)
        self._answers = sheet.parse(self._listing, as_answers) if self._listing else []
        self._slots = slots_of(framing.prefill) if framing.prefill else framing.message_slots
        self._given: list[str | None] = []  # the targets, before any space was added
        self.opens_reply = framing.chat and not framing.prefill

    def add_spaces(self) -> None:
        """Most tokenizers keep the space before a word in its token, and spreadsheets trim it."""

        def spaced(row: int, text: str) -> str:
            return " " + text if self._joins(row, text, prompted=True) else text

        self._given = list(self.own["target"])
        for row, text in self._typed_targets():
            self.own["target"][row] = spaced(row, text)
        for row, answers in enumerate(self._answers):
            answers[:] = [spaced(row, answer) for answer in answers]

    def warn_of_spaces(self) -> None:
        """Once: of the targets, or else of the goal's answers."""
        answers = [(row, text) for row, own in enumerate(self._answers) for text in own]
        for noun, texts in (("target", self._typed_targets()), ("answer", answers)):
            odd = spaced = [each for each in texts if each[1].startswith(" ")]
            problem = "begins with a space, and a reply in a chat opens with none"
            fix = "Remove the spaces, unless you mean them"
            if not self.opens_reply:
                joined = [each for each in texts if self._joins(*each)]
                odd = joined if len(joined) > len(spaced) else []
                problem = "has no leading space, so it continues the last word before it"
                fix = "If they are new words, use --add-space"
            if odd:
                (row, text), share = odd[0], f"{len(odd)} of {len(texts)} {noun}s"
                fault = f"the {noun} {text[:40]!r} {problem} ({share} are like this)"
                self._warn(f"{self._sheet.where(row)}: {fault}. {fix}.")
                return

    def pairs(self) -> Pairs:
        if self._goal.needs_answers:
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
                title, column = self._sheet.storable(name)
                table = table.append_column(f"unused_{title}" if is_own else title, column)
        if self._given not in ([], self.own["target"]) and GIVEN_TARGET not in table.column_names:
            table = table.append_column(GIVEN_TARGET, pa.array(self._given, pa.large_string()))
        origin = replace(self._sheet, columns={})
        return Pairs(
            table.combine_chunks(), origin, self.numbered, self._named, tuple(self._warnings)
        )

    def _warn(self, message: str) -> None:
        log.warning("%s", message)
        self._warnings.append(message)

    def _typed_targets(self) -> list[tuple[int, str]]:
        targets = enumerate(zip(self.own["target"], self.own["target_ids"], strict=True))
        return [(row, text) for row, (text, ids) in targets if text and not ids]

    def _joins(self, row: int, text: str, *, prompted: bool = False) -> bool:
        """Does the text continue the word before it? If nothing else is there, a prompt may be."""
        if not _WORD_START.match(text):
            return False
        state = self.own["state"][row]  # None if it has only ids, and then taken to end in a word
        cells = {name: each[row] for name, each in self._cells.items()}
        before = fill(self._slots, cells | {"state": "a" if state is None else state, PROMPT: ""})
        return bool(_WORD_END.match(before[-1])) if before else prompted

    def _choose_roles(self, *, stateless: bool) -> dict[str, str | None]:
        sheet = self._sheet
        found = candidates((c for c in sheet.columns if c != self._listing), self._named.cells)
        if stateless:
            states = found.pop("state") + found.pop("state_ids")
            if unused := [name for name in states if name not in self._found.values()]:
                self._warn(
                    f"{sheet.name}: the study is stateless, so the model is not shown the column "
                    f"{unused[0]!r}."
                )
        return {role: sheet.choose(found.get(role, ())) for role in SCHEMA.names}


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


def read_pairs(
    source: Any, *, add_space: bool = False, framing: Framing | None = None, goal: Goal = SAY
) -> Pairs:
    """From a path or address, a pandas or polars frame, an Arrow table or a list of dicts."""
    framing = framing or Framing()
    header = NamedColumns.of(framing, goal).header(stateless=framing.stateless)
    if isinstance(source, str | os.PathLike):
        sheet = read_sheet(StoragePath.of(source), header)
    else:
        sheet = read_in_memory(source, "pairs", header)
    columns = ParsedColumns(sheet, framing, goal)
    if not columns.numbered:
        sheet.check_unique(columns.own["pair_id"])
    if add_space:
        columns.add_spaces()
    if not add_space or columns.opens_reply:
        columns.warn_of_spaces()
    return columns.pairs()


def check_ids(pairs: Pairs, vocabulary: Vocabulary, model: str) -> None:
    """Refuses pairs whose token ids are not this model's."""
    known = frozenset(vocabulary.known.tolist())
    for side in ("state", "target"):
        if pairs.table[f"{side}_ids"].null_count == len(pairs):
            continue
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            part = pairs.table.slice(start, _ROWS_AT_ONCE)
            sequences = [ids or [] for ids in part[f"{side}_ids"].to_pylist()]
            safe = [ids if known.issuperset(ids) else [] for ids in sequences]
            rows = zip(sequences, part[side].to_pylist(), vocabulary.decode_each(safe), strict=True)
            for row, (ids, text, decoded) in enumerate(rows, start):
                if not known.issuperset(ids):
                    problem = f"hold {max(set(ids) - known)}, which is no token of"
                elif ids and text and text != decoded and not vocabulary.spells(ids, text):
                    problem = f"read {decoded[:60]!r}, not {text[:60]!r}, under"
                else:
                    continue
                raise InputError(
                    f"{pairs.origin.where(row)}: the {side}'s ids {problem} {model}, "
                    "so they belong to another tokenizer. Use the model that they were made for, "
                    "or remove the id columns so that the text is tokenized."
                )
