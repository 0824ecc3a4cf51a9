"""From a file's bytes to its text."""

import codecs
import logging
import math
import re

from charset_normalizer import CharsetMatch, from_bytes

from pipeline.core.errors import InputError

log = logging.getLogger(__name__)


def decode(data: bytes, name: str) -> str:
    return str(recognise(data, name)).lstrip("\ufeff")


def recognise(data: bytes, name: str) -> CharsetMatch:
    """The bytes as UTF-8, UTF-16, UTF-32 or Windows-1252."""
    # States and targets are any text, so the library must not judge how much it looks like prose.
    match = from_bytes(
        data,
        cp_isolation=["utf_16", "utf_32", *_unmarked_encodings(data[:400])],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None or (match.encoding == "cp1252" and _would_be_garbled(data)):
        raise InputError(
            f"{name}, line {_first_line_not_utf8(data)}: this is not text in one known encoding. "
            "Save the file as UTF-8."
        )
    if match.encoding == "cp1252":
        line = _first_line_not_utf8(data)
        log.warning("%s is not UTF-8, so it is read as Windows-1252. Check line %d.", name, line)
    return match


def _unmarked_encodings(head: bytes) -> list[str]:
    """Nearly any bytes pass for UTF-16, so it is allowed only to a file that has its NULs."""
    if head.count(0) <= len(head) // 4 or head.startswith(codecs.BOM_UTF8):
        return ["utf_8", "cp1252"]
    return ["utf_16_le" if head[1::2].count(0) > head[::2].count(0) else "utf_16_be"]


def _would_be_garbled(data: bytes) -> bool:
    """Under Windows-1252: if it holds some UTF-8, a word in another script's code page or a NUL."""
    return not data.decode(errors="ignore").isascii() or bool(
        re.search(rb"[\xc0-\xff]{4}|\0", data)
    )


def _first_line_not_utf8(data: bytes) -> int:
    text = data.decode(errors="surrogateescape")
    return re.split("[\udc80-\udcff]", text, maxsplit=1)[0].count("\n") + 1
