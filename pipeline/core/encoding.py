"""From a file's bytes to its text, which is read rightly or refused with the line."""

import io
import logging
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, NamedTuple

from pipeline.core.errors import InputError

log = logging.getLogger(__name__)

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_UNDECODED = "\udc80-\udcff"  # what the error handler `surrogateescape` makes of a byte
_WIDE = f"[^\0-\x7f{_UNDECODED}]"
# In a line of Windows-1252 that is read as UTF-8, what chance would hardly give: no wrong byte at
# all, two characters in a row that are not ASCII, or an accented letter or typographic sign.
_UTF_8 = re.compile(f"\\A[^{_UNDECODED}]*\\Z|{_WIDE}{{2}}|[\xa0-\xff\u2010-\u20ac\ufeff]")
_ASCII = re.compile(rb"[ -~\t\r\n]{32}|[ -~\r]{5}\n\Z")  # likewise, in the bytes of UTF-16


class Content(NamedTuple):
    encoding: str
    media_type: str  # text/plain for text, and application/octet-stream for unknown bytes


def content_of(data: bytes) -> Content:
    """A pair may hold any control character, so even unknown bytes get a reading as UTF-8."""
    import chardet  # A bare GPU host lacks it, and reads no files.

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    return Content((found["encoding"] or "utf-8").lower(), str(found["mime_type"]))


def decode(data: bytes, name: str) -> str:
    lines = lines_of(io.BytesIO(data), content_of(data).encoding, name, newline="")
    return "".join(lines).lstrip("\ufeff")


def lines_of(
    stream: IO[bytes],
    encoding: str,
    name: str,
    longest: int = -1,
    newline: str | None = None,
    warn: Callable[[str], None] = log.warning,
) -> Iterator[str]:
    """With their line breaks, which are \\n unless `newline` is empty."""
    text, number = io.TextIOWrapper(stream, encoding, "surrogateescape", newline), 1
    first = 0  # line of Windows-1252
    try:
        while line := text.readline(longest):
            if encoding == "windows-1252" and not line.isascii():
                if _UTF_8.search(_as_utf_8(line)):
                    rest = enumerate(map(_as_utf_8, chain([line], text)), number)
                    strays = (n for n, each in rest if _is_garbled(each, "utf-8"))
                    number = first or next(strays, number)
                    raise UnicodeError
                if not first:
                    first = number
                    warn(_read_as_windows(line, f"{name}, line {number}"))
            if not line.isascii() and _is_garbled(line, encoding):
                raise UnicodeError
            yield line
            number += line.endswith(("\n", "\r"))
    except UnicodeError:
        raise InputError(
            f"{name}, line {number}: this is not text in one known encoding, or not in that of "
            "the other lines. Save the file as UTF-8."
        ) from None


def _as_utf_8(line: str) -> str:
    return line.encode("windows-1252", "surrogateescape").decode(errors="surrogateescape")


def _is_garbled(line: str, encoding: str) -> bool:
    if re.search(f"[{_UNDECODED}]", line):
        return True
    return encoding.startswith("utf-16") and bool(_ASCII.search(line.encode("utf-16-le")))


def _read_as_windows(line: str, where: str) -> str:
    sample = re.sub(r"^[\0-\x7f]*", "", line)[:20]
    return (
        f"{where} is not UTF-8, so the file is read as Windows-1252. Save the file as UTF-8 if "
        f"{sample!r} is garbled."
    )
