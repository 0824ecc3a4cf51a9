"""The one reader of users' files: pairs, claims, a probe's texts and corpora."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.encoding import decode
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, read_input
from pipeline.pairs.cells import as_text
from pipeline.pairs.columns import PAIR_HEADER, ROLES, Header
from pipeline.pairs.delimited import delimited_rows, read_delimited
from pipeline.pairs.sheet import Sheet
from pipeline.pairs.tables import read_json, read_parquet

JSON, DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")

_SAMPLE = _LONGEST_DOCUMENT = 2**20
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    _GZIP: "compressed. Unpack it first",
}
# The longest start of some bytes that ends between two characters, in UTF-8, UTF-16 and UTF-32.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:.{4})*(?=[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf])|")


def suffix_of(name: str) -> str:
    """In lower case, and without a final .gz. A number, as in part.001, is no suffix."""
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    return "" if suffix[1:].isdigit() else suffix


class InputFile:
    """Mostly the content decides the format, as files are often misnamed."""

    def __init__(self, path: StoragePath, *, streamed: bool = False) -> None:
        """Of a `streamed` file only the start is held. It may have any size, and be gzipped."""
        self.name, self._path, self._streamed = path.name, path, streamed
        if streamed:
            with self._open() as stream:
                self._held = stream.read(_SAMPLE)
            if len(self._held) == _SAMPLE and (whole := _WHOLE_CHARACTERS.match(self._held)):
                self._held = whole.group()
        else:
            self._held = read_input(path)
        for start, kind in _NOT_TEXT.items():
            if self._held.startswith(start):
                raise InputError(f"{self.name} is {kind}.")

    def sheet(self, header: Header = PAIR_HEADER) -> Sheet:
        if self._held.startswith(b"PAR1"):
            return read_parquet(self._held, self.name, header)
        if self._is_json(r'\s*+(\{|\[\s*+[{[])\s*+"'):
            return read_json(self.text, self.name, header)
        return read_delimited(lambda: self.lines(newline=""), self.name, header)

    def documents(self, header: Header) -> Iterator[str]:
        """The cells of the header's one column or, if the file is no table, its paragraphs."""
        if self._held.startswith(b"PAR1"):
            with self._path.system.open_input_file(self._path.path) as source:
                file = pq.ParquetFile(source)
                column = _column(file.schema_arrow.names, self.name, header)
                for batch in file.iter_batches(1000, columns=[column]):
                    yield from (_document(cell, self.name) for cell in batch[0].to_pylist())
        elif self._is_json(r'\W{0,400}\{\s*"\w+"\s*:'):  # Prose may begin with a bracket too.
            for number, line in enumerate(self.lines(), 1):
                if line.strip():
                    yield _json_document(line, f"{self.name}, line {number}", header)
        elif suffix_of(self.name) in DELIMITED:
            titles, rows = delimited_rows(self.lines, self.name, header)
            index = titles.index(header.columns(titles)[0])
            yield from (row.cells[index] for row in rows)
        else:
            yield from _paragraphs(self.lines(_LONGEST_DOCUMENT))

    @property
    def text(self) -> str:
        return self._decoded[0]

    def lines(self, longest: int = -1, newline: str | None = None) -> Iterator[str]:
        """With their line breaks, which are \\n unless `newline` is empty."""
        with self._open() if self._streamed else io.BytesIO(self._held) as stream:
            text, first = io.TextIOWrapper(stream, self._decoded[1], newline=newline), True
            try:
                while line := text.readline(longest):
                    # A corpus is often many files joined, each with its byte-order mark.
                    yield line.lstrip("\ufeff") if first or self._streamed else line
                    first = False
            except UnicodeError:
                raise InputError(
                    f"{self.name} is not text in one encoding. Save the file as UTF-8."
                ) from None

    @cached_property
    def _decoded(self) -> tuple[str, str]:
        return decode(self._held, self.name)

    def _is_json(self, start: str) -> bool:
        return bool(re.match(r"\s*\S" if suffix_of(self.name) in JSON else start, self.text))

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self._path.system.open_input_file(self._path.path) as file:
            gzipped = file.read(2) == _GZIP
            file.seek(0)
            raw: Any = pa.CompressedInputStream(file, "gzip") if gzipped else file
            yield io.BufferedReader(raw, _SAMPLE)


def read_texts(kind: str, typed: Sequence[str], file: str | None) -> dict[str, str]:
    """A probe's distinct texts by id: those that were `typed` as flags, or those of a file."""
    if typed and file:
        raise InputError(f"Give --{kind} or --{kind}s, not both.")
    names = (kind, "text", *ROLES["state"])
    if file is None:
        sheet = Sheet(f"--{kind}", {kind: list(typed)}, range(1, len(typed) + 1), "number")
    elif (path := StoragePath.of(file)).path.lower().endswith((*JSON, *DELIMITED, ".parquet")):
        sheet = InputFile(path).sheet(Header((names,), kind, f'{{"{kind}": "The sky is"}}'))
    else:
        lines = enumerate(InputFile(path).lines(), 1)
        filled = {number: line.removesuffix("\n") for number, line in lines if line.strip()}
        sheet = Sheet(path.name, {kind: list(filled.values())}, list(filled))
    if file and not sheet.numbers:
        raise InputError(f"{sheet.name} has no {kind}s. Add a line for each.")

    texts = sheet.parse(sheet.choose(names), as_text)
    sheet.check_filled(texts, kind, "remove it")
    ids: list[Any] = [str(row) for row in range(len(texts))]
    if column := sheet.choose((f"{kind}_id", "id")):
        sheet.check_unique(ids := sheet.parse(column, as_text))
    first = dict(zip(reversed(texts), reversed(ids), strict=True))
    return {name: text for name, text in zip(ids, texts, strict=True) if first[text] == name}


def _paragraphs(lines: Iterator[str]) -> Iterator[str]:
    held = io.StringIO()
    for line in lines:
        if line.strip():
            held.write(line)
        if held.tell() and (not line.strip() or held.tell() >= _LONGEST_DOCUMENT):
            yield held.getvalue()
            held = io.StringIO()
    yield held.getvalue()


def _json_document(line: str, where: str, header: Header) -> str:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise InputError(
            f"{where}: this is not a JSON object. A corpus in JSON has one a line, as in "
            f"{header.example}."
        )
    ((column,),) = header.needs
    return _document(row[column if column in row else _column(list(row), where, header)], where)


def _column(names: list[str], where: str, header: Header) -> str:
    if header.missing(names):
        header.check(names, where)
    return header.columns(names)[0]


def _document(cell: Any, where: str) -> str:
    if cell is not None and not isinstance(cell, str):
        raise InputError(f"{where}: {repr(cell)[:40]} is not text. Choose another --column.")
    return (cell or "").replace("\r\n", "\n")
