"""Draws pairs from a corpus into a file, or adds them to one that was drawn earlier."""

import io
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import InputError, PairError, gist
from pipeline.core.files import StoragePath
from pipeline.core.records import NO_PROMPT, Pair
from pipeline.execution.executor import Executor
from pipeline.models.model import Model
from pipeline.models.source import describe
from pipeline.pairs.cells import as_text, is_missing
from pipeline.pairs.delimited import write_delimited
from pipeline.pairs.input_file import InputFile
from pipeline.settings.study import Job
from pipeline.store.atomic import write
from pipeline.verifier.replay import forward
from pipeline.workflows.corpus.documents import documents, sample
from pipeline.workflows.corpus.settings import DrawSettings
from pipeline.workflows.precision import measured_precision

log = logging.getLogger(__name__)

_STATES_COMPARED = 8  # of a file that is added to, for their targets
_ALWAYS = ("id", "state", "state_length", "state_id", "target")
_NUMBERS = ("state_length", "state_id", "rank")
_DELIMITERS = {"csv": ",", "tsv": "\t"}


@dataclass(frozen=True)
class _State:
    text: str
    ids: tuple[int, ...] = field(compare=False)
    following: tuple[int, ...] = field(compare=False)  # for `next`


def draw_pairs(corpus: str, design: DrawSettings) -> tuple[int, int]:
    """Writes the file, and says how many pairs and states it holds."""
    out = StoragePath.of(design.out)
    form = _format_of(out)
    earlier = _EarlierFile(out, design) if design.add and out.info().is_file else None
    draw = _Draw(design)
    drawn = draw.states(corpus, max(design.states, earlier.drawn if earlier else 0))
    if earlier:
        draw.check_continues(earlier, drawn)
        states = draw.further(earlier, drawn)
        if rows := draw.rows(states, earlier.drawn):
            write(out, earlier.followed_by(rows, form))
        return len(earlier.sheet.numbers) + len(rows), len(earlier.targets) + len(states)
    states = list(chain.from_iterable(drawn.values()))
    data = serialise(rows := draw.rows(states, 0), form)
    if out.info().is_file and out.read() != data:
        raise InputError(
            f"{out.name} holds something else. Delete it, give another --out, or add states to it "
            "with --add."
        )
    write(out, data)
    return len(rows), len(states)


class _EarlierFile:
    """A file that was drawn earlier, and that its user may have edited since."""

    def __init__(self, path: StoragePath, design: DrawSettings) -> None:
        self._file = InputFile(path)
        self.sheet = sheet = self._file.sheet()
        if missing := [name for name in _ALWAYS if name not in sheet.columns]:
            raise InputError(
                f"{sheet.name} has no column {missing[0]!r}, so `reach pairs` did not draw it, or "
                "it has lost that column. Put the column back, or give another --out."
            )
        self._numbers = {
            name: sheet.parse(name, _as_number) for name in _NUMBERS if name in sheet.columns
        }
        # By state's text. Rows that the user wrote have no number, but their states are taken too.
        self.targets: dict[str, Counter[str | None]] = defaultdict(Counter)
        states, targets = (sheet.parse(side, as_text) for side in ("state", "target"))
        for state, target in zip(states, targets, strict=True):
            self.targets[state][target] += 1
        numbered = zip(self._numbers["state_id"], self._numbers["state_length"], strict=True)
        self.lengths = {number: length for number, length in numbered if number is not None}
        self.drawn = max(self.lengths, default=-1) + 1  # states, with those deleted since
        if design.ids != ("state_ids" in sheet.columns):
            raise self.other_settings("--ids")
        if design.is_ranked and "rank" not in sheet.columns:
            raise self.other_settings("--targets")
        if not {*design.state_lengths, None} >= set(self.lengths.values()):
            raise self.other_settings("--state-lengths")

    def other_settings(self, flags: str) -> InputError:
        return InputError(
            f"{self.sheet.name} was drawn with other settings, or most of it has been rewritten. "
            f"Give the same {flags} as then, or another --out."
        )

    def followed_by(self, rows: list[dict[str, Any]], form: str) -> bytes:
        sheet, ids = self.sheet, set(self.sheet.parse("id", as_text))
        if taken := [row["id"] for row in rows if row["id"] in ids]:
            raise InputError(f"{sheet.name} has a row with the next id, {taken[0]!r}. Rename it.")
        if form == "parquet":
            try:
                tables = [pa.table(sheet.columns), pa.Table.from_pylist(rows)]
                return _as_parquet(pa.concat_tables(tables, promote_options="permissive"))
            except pa.ArrowException as error:
                raise InputError(
                    f"{sheet.name}: a column has changed its type ({gist(error)}). Change it back."
                ) from None
        if form == "jsonl" and sheet.unit == "line" and self._file.text.lstrip().startswith("{"):
            return (self._file.text.rstrip() + "\n").encode() + serialise(rows, form)
        columns = {name: sheet.cells(name) for name in sheet.columns} | self._numbers
        earlier = zip(*columns.values(), strict=True)
        return serialise([dict(zip(columns, row, strict=True)) for row in earlier] + rows, form)


class _Draw:
    """States, which are held by their length in tokens, and their targets under one model."""

    def __init__(self, design: DrawSettings) -> None:
        given: Any = {"models": design.model, "trust_remote_code": design.trust_remote_code}
        self._design, self._job = design, Job(**given, workers=0)
        self._described = describe(self._job.models[0], self._job)
        self._layout = self._described.layout
        self._known = set(self._layout.vocabulary.known.tolist())
        self._following = design.count if design.kind == "next" else 0  # tokens after a state
        if design.is_ranked and design.count > len(self._known):
            raise InputError(
                f"targets: {design.model} has {len(self._known):,} tokens. Ask for fewer."
            )

    def states(self, corpus: str, total: int) -> dict[int, list[_State]]:
        design, quotas = self._design, self._quotas(total)
        # One more word, so that the last token is not cut short by the passage's end.
        spare = self._following + 1
        drawn = sample(documents(corpus, design.column), quotas, spare, self._cut, design.seed)
        if not any(drawn.values()):
            raise InputError(
                f"{corpus} has no passage of {min(quotas) + self._following} tokens. Give more "
                "text, or shorter --state-lengths."
            )
        short = [f"{len(drawn[n])} of {q} at {n}" for n, q in quotas.items() if len(drawn[n]) < q]
        if short:
            log.warning("%s is too small: its states are %s tokens.", corpus, ", ".join(short))
        return drawn

    def rows(self, states: list[_State], first: int) -> list[dict[str, Any]]:
        rows, with_ids = [], self._design.ids
        for number, state in enumerate(states, first):
            shared = {"state": state.text, "state_length": len(state.ids), "state_id": number}
            for index, target in enumerate(self._targets(state)):
                row = {"id": f"{number}-{index}"} | shared | target | {"state_ids": list(state.ids)}
                rows.append({k: v for k, v in row.items() if with_ids or not k.endswith("_ids")})
        return rows

    def check_continues(self, earlier: _EarlierFile, drawn: dict[int, list[_State]]) -> None:
        """A larger draw begins, at each length, with the states of a smaller one."""
        quotas, held = self._quotas(earlier.drawn), Counter(earlier.lengths.values())
        expected = (state for n in drawn for state in drawn[n][: max(quotas[n], held[n])])
        kept = [state for state in expected if state.text in earlier.targets]
        # A draw of fewer states than lengths cuts the corpus otherwise, and may share none.
        if len(earlier.lengths) - len(kept) > max(len(kept), len(quotas) - 1):
            raise earlier.other_settings("corpus, --model, --seed, --state-lengths and --targets")
        if kept and not any(
            Counter(each["target"] for each in self._targets(state)) == earlier.targets[state.text]
            for state in kept[:: max(len(kept) // _STATES_COMPARED, 1)]
        ):
            raise earlier.other_settings("--targets or --label, --model and --precision")

    def further(self, earlier: _EarlierFile, drawn: dict[int, list[_State]]) -> list[_State]:
        """Those that the file never had. One that its user deleted or reworded stays away."""
        further = []
        for length, quota in self._quotas(earlier.drawn).items():
            absent = [state for state in drawn[length] if state.text not in earlier.targets]
            gone = quota - (len(drawn[length]) - len(absent))
            further += absent[max(gone, 0) :]
        return further

    @cached_property
    def _model(self) -> Model:
        """Only ranked targets need the weights."""
        with Executor(self._job) as executor:
            precision: str = self._design.precision
            if precision == "auto":
                precision = measured_precision(self._described, executor)
            return executor.worker.hold(self._described.source, precision).model

    def _quotas(self, states: int) -> dict[int, int]:
        lengths = self._design.state_lengths
        return {length: len(range(i, states, len(lengths))) for i, length in enumerate(lengths)}

    def _cut(self, passage: str, length: int) -> _State | None:
        """A state whose text, and its continuation's, give back the same tokens."""
        vocabulary, needed = self._layout.vocabulary, length + self._following
        ids = vocabulary.encode(passage.encode(errors="replace").decode())[:needed]
        state = _State(vocabulary.decode(ids[:length]), tuple(ids[:length]), tuple(ids[length:]))
        special = set(vocabulary.tokenizer.all_special_ids) & set(ids)  # such as the unknown token
        if special or len(ids) < needed or tuple(vocabulary.encode(state.text)) != state.ids:
            return None
        return state if not state.following or self._is_typable(state, state.following) else None

    def _targets(self, state: _State) -> Iterator[dict[str, Any]]:
        if self._design.is_ranked:
            yield from self._by_rank(state)
        elif state.following:
            yield self._target(state, state.following)
        for label in dict.fromkeys(self._design.label):
            try:
                ids = self._layout.pose(Pair("", state.text, label)).target
            except PairError as error:
                raise InputError(f"label: {label!r}. {error}") from None
            yield {"target": label, "target_ids": list(ids)}

    def _target(self, state: _State, ids: tuple[int, ...]) -> dict[str, Any]:
        text = self._layout.target_text(self._layout.frame(state.ids, ids))
        return {"target": text, "target_ids": list(ids)}

    def _is_typable(self, state: _State, ids: tuple[int, ...]) -> bool:
        try:
            pair = Pair("", None, self._target(state, ids)["target"], list(state.ids))
            return self._layout.pose(pair).target == ids
        except PairError:
            return False

    def _by_rank(self, state: _State) -> Iterator[dict[str, Any]]:
        """A token that the file could not spell gives way to the next in rank."""
        design, model, problem = self._design, self._model, self._layout.frame(state.ids, [0])
        try:
            model.check_fits(problem, 0)
        except PairError as error:
            raise InputError(f"state_lengths: {error}") from None
        logits = forward(model, problem, NO_PROMPT)[-1]
        ranked = logits.argsort(descending=True, stable=True).tolist()
        free = {rank for rank, token in enumerate(ranked) if token in self._known}
        last = len(ranked) - 1 if design.kind == "ranks" else design.count - 1
        for wanted in np.linspace(0, last, design.count).round().astype(int).tolist():
            for rank in chain(range(wanted, len(ranked)), reversed(range(wanted))):
                if rank in free and (design.ids or self._is_typable(state, (ranked[rank],))):
                    free.remove(rank)
                    yield self._target(state, (ranked[rank],)) | {"rank": rank}
                    break


def _as_number(cell: Any) -> int | None:
    """pandas makes floats of a column that has an empty cell."""
    if is_missing(cell) or cell == "":
        return None
    if not (digits := re.fullmatch(r"\s*(\d{1,7})(\.0+)?\s*", str(cell))):
        raise ValueError(f"is {str(cell)[:40]!r}, not a whole number. Put it back, or empty it")
    return int(digits[1])


def _format_of(path: StoragePath) -> str:
    suffix = path.path.lower().rpartition(".")[2]
    if suffix not in ("parquet", "jsonl", *_DELIMITERS):
        raise InputError(f"{path.name}: end the name in .parquet, .jsonl, .csv or .tsv.")
    return suffix


def serialise(rows: list[dict[str, Any]], form: str) -> bytes:
    if form == "parquet":
        return _as_parquet(pa.Table.from_pylist(rows))
    if form == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO(newline="")
    cells = [[row.get(name) for name in names] for row in rows]
    # The user's own columns stay as the user wrote them.
    write_delimited(text, names, lambda: cells, ("state", "target"), _DELIMITERS[form])
    return text.getvalue().encode()


def _as_parquet(table: pa.Table) -> bytes:
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()
