"""Digests of files and of a user's code, and the cache folder that spares taking one twice."""

import ast
import hashlib
import inspect
import os
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

_WORTH_KEEPING = 2**24  # bytes


def cache_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "llm-reachability")
    return Path(os.environ.get("REACH_CACHE") or usual, name).expanduser()


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """A large file is read once for each time that it is written."""
    stat = path.stat()
    written = path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    kept = cache_folder("digests") / digest_of(written)
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := kept.read_text()):
            return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size > _WORTH_KEEPING:
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(digest)
    return digest


def own_classes(instance: object) -> list[type]:
    """Those of its class and bases that a user wrote."""
    ours = ("pipeline", "pydantic", "builtins")
    return [kind for kind in type(instance).__mro__ if kind.__module__.split(".")[0] not in ours]


def code_digest(parts: Iterable[Any]) -> str | None:
    """Of classes or modules, comments and layout aside. None if no source is to be found."""
    try:
        sources = [textwrap.dedent(inspect.getsource(part)) for part in parts]
        return digest_of([ast.unparse(ast.parse(each)) for each in sources]) if sources else None
    except (OSError, TypeError, SyntaxError):
        return None
