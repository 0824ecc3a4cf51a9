"""A corpus as a stream of documents, from text, CSV, TSV, JSON Lines or Parquet."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.encoding import recognise
from pipeline.core.errors import InputError, gist
from pipeline.core.files import StoragePath
from pipeline.pairs.columns import Header
from pipeline.pairs.delimited import data_rows
from pipeline.pairs.dialect import Lines, dialect_of
from pipeline.workflows.corpus.sources import DELIMITED, JSON, files_of, suffix_of

_SAMPLE, _LONGEST_DOCUMENT = 2**20, 2**20
# The longest start of some bytes that ends between two characters, in UTF-8, UTF-16 and UTF-32.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:.{4})*(?=[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf])|")


def documents(corpus: str, column: str) -> Iterator[str]:
    """A table's rows, or a text's paragraphs."""
    advice = "Name the one with the text in --column."
    header = Header(((column,),), "document", f'{{"{column}": "..."}}', advice)
    for path in files_of(corpus):
        try:
            yield from _documents(path, header)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{path.name} cannot be read: {gist(error)}.") from None


def _documents(path: StoragePath, header: Header) -> Iterator[str]:
    with _unpacked(path) as stream:
        sample = stream.read(_SAMPLE)
    if sample.startswith(b"PAR1"):
        return _parquet(path, header)
    if sample.startswith(b"PK\x03\x04"):
        raise InputError(f"{path.name} is not a corpus. Save it as text, CSV or Parquet.")
    if len(sample) == _SAMPLE and (whole := _WHOLE_CHARACTERS.match(sample)):
        sample = whole.group()
    start = recognise(sample, path.name)
    lines, suffix = partial(_lines, path, start.encoding), suffix_of(path.name)
    if suffix in JSON or re.match(r'\W*\{\s*"\w+"\s*:', str(start)[:400]):
        return _json_lines(lines(), path.name, header)
    if suffix in DELIMITED:
        return _delimited(lines, path.name, header)
    return _paragraphs(lines(_LONGEST_DOCUMENT))


@contextmanager
def _unpacked(path: StoragePath) -> Iterator[IO[bytes]]:
    with path.system.open_input_file(path.path) as file:
        gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        raw: Any = pa.CompressedInputStream(file, "gzip") if gzipped else file
        yield io.BufferedReader(raw, _SAMPLE)


def _lines(path: StoragePath, encoding: str, longest: int = -1) -> Iterator[str]:
    with _unpacked(path) as stream:
        text = io.TextIOWrapper(stream, encoding)
        try:
            while line := text.readline(longest):
                yield line.lstrip("\ufeff")
        except UnicodeError:
            raise InputError(
                f"{path.name} is not text in one encoding. Save the file as UTF-8."
            ) from None


def _paragraphs(lines: Iterator[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for line in lines:
        if line.strip():
            held.append(line)
            size += len(line)
        if held and (not line.strip() or size >= _LONGEST_DOCUMENT):
            yield "".join(held)
            held, size = [], 0
    yield "".join(held)


def _delimited(lines: Lines, name: str, header: Header) -> Iterator[str]:
    dialect = dialect_of(lines, name, header)
    index = dialect.titles.index(_column(dialect.titles, name, header))
    return (row.cells[index] for row in data_rows(dialect, lines(), header))


def _json_lines(lines: Iterator[str], name: str, header: Header) -> Iterator[str]:
    ((column,),) = header.needs
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        where = f"{name}, line {number}"
        if not isinstance(row, dict):
            raise InputError(
                f"{where}: this is not a JSON object. A corpus in JSON has one a line, as in "
                f"{header.example}."
            )
        yield _text(row[column if column in row else _column(list(row), where, header)], where)


def _parquet(path: StoragePath, header: Header) -> Iterator[str]:
    with path.system.open_input_file(path.path) as source:
        file = pq.ParquetFile(source)
        column = _column(file.schema_arrow.names, path.name, header)
        for batch in file.iter_batches(1000, columns=[column]):
            yield from (_text(cell, path.name) for cell in batch[0].to_pylist())


def _column(names: list[str], where: str, header: Header) -> str:
    if header.missing(names):
        header.check(names, where)
    return header.columns(names)[0]


def _text(cell: Any, where: str) -> str:
    if cell is not None and not isinstance(cell, str):
        raise InputError(f"{where}: {repr(cell)[:40]} is not text. Choose another --column.")
    return (cell or "").replace("\r\n", "\n")
