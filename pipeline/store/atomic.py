"""Writes a file so that a reader sees all of it or none of it."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.errors import RunError, gist
from pipeline.core.files import StoragePath

TEMPORARY = ".reach-*.tmp"


def write(path: StoragePath, data: bytes) -> None:
    with changing(path):
        path.retrying(lambda: _write(path, data))


def delete(path: StoragePath) -> None:
    with changing(path):
        path.delete()


@contextmanager
def changing(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"{path.name} cannot be written: {error.strerror or gist(error)}. Finished shards "
            "are safe. Put that right, and run the same command to resume."
        ) from error


def _write(path: StoragePath, data: bytes) -> None:
    if path.is_local:
        _write_and_rename(Path(path.path), data)
        return
    # In a thread, out of the reach of Ctrl-C: closing an open stream publishes the object.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_upload, path, data).result()


def _upload(path: StoragePath, data: bytes) -> None:
    with path.system.open_output_stream(path.path, compression=None) as stream:
        stream.write(data)


def _write_and_rename(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".reach-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # The new name survives a power cut only once its folder is synced.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
