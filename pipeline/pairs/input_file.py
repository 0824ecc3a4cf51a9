"""The one reader of users' files: pairs, claims, a probe's texts and corpora."""

import io
import json
import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import accumulate
from pathlib import PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO, Any

import pyarrow as pa

from pipeline.core.encoding import content_of, lines_of
from pipeline.core.errors import InputError, gist
from pipeline.core.files import LARGEST_FILE, StoragePath, read_input
from pipeline.pairs import columnar, compression
from pipeline.pairs.cells import as_text
from pipeline.pairs.columns import PAIR_HEADER, ROLES, Header
from pipeline.pairs.delimited import LONGEST_LINE, delimited_rows, line_too_long, read_delimited
from pipeline.pairs.sheet import Sheet, too_deep
from pipeline.pairs.tables import check_json_cells, read_in_memory, read_json

log = logging.getLogger(__name__)

JSON, DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
TABLES = (*JSON, *DELIMITED, *columnar.SUFFIXES)

_SAMPLE = _LONGEST_DOCUMENT = 2**20
_BLOCK = 2**23
_UNKNOWN = "application/octet-stream"
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"version https://git-lfs": "only a pointer to a file in Git LFS. Run `git lfs pull`",
}


def suffix_of(name: str) -> str:
    """In lower case, and without that of a compression. A number, as in part.001, is no suffix."""
    path = PurePosixPath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in compression.SUFFIXES else path).suffix
    return "" if suffix[1:].isdigit() else suffix


def read_sheet(path: StoragePath, header: Header) -> Sheet:
    """Of a file, or of the folder of a saved data set."""
    if not (files := columnar.saved_files(path) if path.is_folder() else []):
        return InputFile(path).sheet(header)
    if len(splits := sorted({file.name.rpartition("/")[0] for file in files})) > 1:
        raise InputError(f"{path.name} has {len(splits)} splits. Name one, such as {splits[0]}.")
    table = pa.concat_tables(InputFile(file).table(header) for file in files)
    return read_in_memory(table, path.name, header)


class InputFile:
    """Mostly the content decides the format, as files are often misnamed."""

    def __init__(self, path: StoragePath, *, streamed: bool = False) -> None:
        """A `streamed` file is never held whole, and may have any size."""
        self.name, self._path, self._streamed = path.name, path, streamed
        self._warn = cache(log.warning)  # Its lines may be read several times.
        self._held = None if streamed else read_input(path)
        with self._open() as stream:
            self._start = stream.read(_SAMPLE)
        self._is_columnar = self._start.startswith(columnar.STARTS)
        self._is_compressed = bool(self._held and compression.opener_of(self._held))
        if not self._is_columnar:
            self._refuse_other_than_text()
        if self._is_compressed:
            self._refuse_if_too_large()

    def sheet(self, header: Header = PAIR_HEADER) -> Sheet:
        if self._is_columnar:
            return read_in_memory(self.table(header), self.name, header)
        if not self._is_json(r'\s*+(\{|\[\s*+[{[])\s*+"'):
            return read_delimited(self._rows, self.name, header)
        if self._is_compressed:
            check_json_cells(self._blocks(), self.name, header)
        return read_json(self.text, self.name, header)

    def table(self, header: Header) -> pa.Table:
        with self._seekable() as file:
            return columnar.table_in(file, self.name, header)

    def documents(self, header: Header) -> Iterator[str]:
        """The cells of the header's one column or, if the file is no table, its paragraphs."""
        if self._is_columnar:
            with self._seekable() as file:
                for batch in columnar.batches_in(file, header):
                    cells = batch[_column(batch.schema.names, self.name, header)]
                    yield from (_document(cell.as_py(), self.name) for cell in cells)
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

    @cached_property
    def text(self) -> str:
        return "".join(self.lines(newline=""))

    def lines(self, longest: int = -1, newline: str | None = None) -> Iterator[str]:
        """With their line breaks, which are \\n unless `newline` is empty."""
        with self._open() as stream:
            lines = lines_of(stream, self._encoding, self.name, longest, newline, self._warn)
            for number, line in enumerate(lines):
                # A corpus is often many files joined, each with its byte-order mark.
                yield line.lstrip("\ufeff") if self._streamed or not number else line

    def _rows(self) -> Iterator[str]:
        for number, line in enumerate(self.lines(LONGEST_LINE, newline=""), 1):
            if len(line) == LONGEST_LINE:
                raise line_too_long(self.name, number)
            yield line

    def _blocks(self) -> Iterator[str]:
        with self._open() as stream:
            text = io.TextIOWrapper(stream, self._encoding, "replace")
            yield from iter(lambda: text.read(_BLOCK), "")

    @cached_property
    def _encoding(self) -> str:
        """A corpus goes by its start, and a compressed file by its first block beyond ASCII."""
        if self._held is not None and not self._is_compressed:
            return content_of(self._held).encoding
        if not self._start.isascii() or b"\0" in self._start or self._streamed:
            return content_of(self._start).encoding
        with self._open() as stream:
            blocks = iter(lambda: stream.read(_SAMPLE) + stream.readline(_SAMPLE), b"")
            return content_of(next((b for b in blocks if not b.isascii()), b"")).encoding

    def _is_json(self, start: str) -> bool:
        text = self._start.decode(self._encoding, "replace").lstrip("\ufeff")
        return bool(re.match(r"\s*\S" if suffix_of(self.name) in JSON else start, text))

    def _refuse_other_than_text(self) -> None:
        kind = content_of(self._start).media_type
        for start, what in _NOT_TEXT.items():
            if self._start.startswith(start):
                raise InputError(f"{self.name} is {what}.")
        # A pair may hold any control character, and a file of pairs must have a header anyway.
        if not kind.startswith("text/") and (kind != _UNKNOWN or self._streamed):
            raise InputError(
                f"{self.name} is not text, but {'binary data' if kind == _UNKNOWN else kind}. "
                "Unpack an archive, and save anything else as text, JSON Lines or Parquet."
            )

    def _refuse_if_too_large(self) -> None:
        with self._open() as stream:
            sizes = accumulate(map(len, iter(lambda: stream.read(_BLOCK), b"")))
            if any(size > LARGEST_FILE for size in sizes):
                raise InputError(
                    f"{self.name} expands to over the limit of {LARGEST_FILE / 2**30:.0f} GiB. "
                    "Split it, or save it as Parquet."
                )

    @contextmanager
    def _stored(self) -> Iterator[pa.NativeFile]:
        """Its bytes as they are. Whatever goes wrong while they are read is the file's fault."""
        system, held = self._path.system, self._held
        try:
            with (
                system.open_input_file(self._path.path) if held is None else pa.BufferReader(held)
            ) as file:
                yield file
        except compression.ERRORS as error:
            if "too deeply nested" in str(error):
                raise too_deep(f"{self.name}: a column") from None
            raise InputError(
                f"{self.name} cannot be read, and may be cut short: {gist(error)}."
            ) from None

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self._stored() as file:
            yield compression.expanded(file)

    @contextmanager
    def _seekable(self) -> Iterator[pa.NativeFile]:
        """A compressed file is expanded on the disk."""
        with self._stored() as file:
            is_plain = not compression.opener_of(file.read(_SAMPLE))
            file.seek(0)
            if is_plain:
                yield file
                return
            with NamedTemporaryFile() as copy:
                shutil.copyfileobj(compression.expanded(file), copy)
                copy.flush()
                yield pa.memory_map(copy.name)


def read_texts(kind: str, typed: Sequence[str], file: str | None) -> dict[str, str]:
    """A probe's distinct texts by id: those that were `typed` as flags, or those of a file."""
    if typed and file:
        raise InputError(f"Give --{kind} or --{kind}s, not both.")
    names = (kind, "text", *ROLES["state"])
    if file is None:
        sheet = Sheet(f"--{kind}", {kind: list(typed)}, range(1, len(typed) + 1), "number")
    elif (path := StoragePath.of(file)).is_folder() or suffix_of(path.path) in TABLES:
        sheet = read_sheet(path, Header((names,), kind, f'{{"{kind}": "The sky is"}}'))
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
