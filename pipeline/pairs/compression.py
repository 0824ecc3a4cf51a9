"""A file's bytes as a stream, whether or not they are compressed."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, pa.ArrowException)  # of a damaged file

# By how a file begins. A zstd file may begin with a frame that is to be skipped.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
}


def opener_of(start: bytes) -> Callable[[Any], Any] | None:
    return next((each for magic, each in _OPENERS.items() if re.match(magic, start)), None)


def expanded(file: pa.NativeFile) -> IO[bytes]:
    opener = opener_of(file.read(10))
    file.seek(0)
    return io.BufferedReader(opener(file) if opener else file, 2**20)
