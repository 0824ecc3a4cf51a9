"""Keeps attention tables in the user's cache folder. Whatever is wrong there only costs time."""

import hashlib
import inspect
import os
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from pipeline.core.digests import cache_folder
from pipeline.core.errors import RunError
from pipeline.core.files import StoragePath
from pipeline.engine import attention_table
from pipeline.store import atomic

MOST_BYTES = 4 * 10**9
_DIGEST_BYTES = 32


class CachedTable:
    """A file has the table's digest, and then the table."""

    def __init__(self, *identity: object) -> None:
        """The `identity` is all that shapes the table, down to its rounding."""
        named = repr((identity, inspect.getsource(attention_table)))
        self._key = hashlib.sha256(named.encode())
        self._path = cache_folder("attention-tables") / f"{self._key.hexdigest()[:32]}.table"

    def load(self) -> dict[str, Tensor] | None:
        try:
            with self._path.open("rb") as file:
                digest, data = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(self._path)
        return safetensors.torch.load(data) if digest == self._digest(data) else None

    def save(self, tensors: dict[str, Tensor]) -> None:
        data = safetensors.torch.save({name: each.cpu() for name, each in tensors.items()})
        with suppress(OSError, RunError):
            _make_room(self._path.parent, MOST_BYTES - len(data))
            atomic.write(StoragePath.of(self._path), self._digest(data) + data)

    def _digest(self, data: bytes) -> bytes:
        digest = self._key.copy()
        digest.update(data)
        return digest.digest()


def _make_room(folder: Path, kept_bytes: int) -> None:
    """Deletes the tables that were used longest ago, and what killed workers left half written."""
    files = {}
    for path in (*folder.glob("*.table"), *folder.glob(atomic.TEMPORARY)):
        with suppress(FileNotFoundError):  # Another worker may be doing the same.
            files[path] = path.stat()
    for path in sorted(files, key=lambda each: -files[each].st_mtime_ns):
        kept_bytes -= files[path].st_size
        if kept_bytes < 0:
            path.unlink(missing_ok=True)
