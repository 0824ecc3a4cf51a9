"""From a file's bytes to its text."""

import logging
import math
import re

from pipeline.core.errors import InputError

log = logging.getLogger(__name__)


def decode(data: bytes, name: str) -> tuple[str, str]:
    """The text and its encoding: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    from charset_normalizer import from_bytes  # A bare GPU host lacks it, and reads no files.

    # Nearly any bytes pass for UTF-16 with no byte-order mark, so only its NULs can allow it.
    head, unmarked = data[:400], ["utf_8", "cp1252"]
    if head.count(0) > len(head) // 4 and not head.startswith(b"\xef\xbb\xbf"):
        unmarked = ["utf_16_le" if head[1::2].count(0) > head[::2].count(0) else "utf_16_be"]
    # States and targets are any text, so the library must not judge how much it looks like prose.
    match = from_bytes(
        data,
        cp_isolation=["utf_16", "utf_32", *unmarked],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    text = str(match).lstrip("\ufeff")
    if match is None or match.encoding == "cp1252":
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        where, fix = f"{name}, line {line}", "Save the file as UTF-8"
        if match is None:
            raise InputError(f"{where}: this is not text in one known encoding. {fix}.")
        sample = re.sub(r"^[\0-\x7f]*", "", text)[:20]
        message = "%s is not UTF-8, so the file is read as Windows-1252. %s if %r is garbled."
        log.warning(message, where, fix, sample)
    return text, match.encoding
