"""Whether a driver is at work: its lock on a local folder, and its heartbeat in run.json."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from filelock import FileLock, Timeout
from pyarrow import fs
from pydantic import AwareDatetime, BaseModel, ValidationError

from pipeline.core.errors import InputError, gist
from pipeline.core.files import StoragePath
from pipeline.store.atomic import TEMPORARY, write
from pipeline.store.folder import Folder

_LOCK = ".lock"
_LONGEST_LOOK = 0.2  # seconds for which `is_locked` may itself hold the lock

ACTIVITY, LOGS = "run.json", "logs"
HEARTBEAT = 10.0  # seconds
_MISSED_HEARTBEATS = 6


@contextmanager
def exclusive(root: StoragePath) -> Iterator[None]:
    """Keeps a second driver out. The system frees the lock if its holder dies."""
    if not root.is_local:
        write(root / _LOCK, b"")  # Storage that denies writes then fails before any wait.
        yield
        return
    if root.info().type == fs.FileType.File:
        raise InputError(f"{root.name} is a file. Give a folder as --out.")
    folder = Path(root.path)
    lock = FileLock(folder / _LOCK, timeout=_LONGEST_LOOK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # Some network disks are then like an object store.
            lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {root.name}. Wait for it, or give another --out."
        ) from None
    except OSError as error:
        reason = error.strerror or gist(error)
        raise InputError(f"{root.name} cannot be written: {reason}. Give another --out.") from None
    try:
        for leftover in (*folder.glob(TEMPORARY), *folder.glob(f"*/{TEMPORARY}")):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def is_locked(root: StoragePath) -> bool | None:
    """None where there are no locks, or this user may not try them."""
    if not root.is_local:
        return None
    try:
        with FileLock(Path(root.path, _LOCK), blocking=False):
            return False
    except Timeout:
        return True
    except (OSError, NotImplementedError):
        return None


class Activity(BaseModel):
    host: str
    pid: int
    updated: AwareDatetime
    progress: str  # in words
    log: str


def read_activity(folder: Folder) -> tuple[Activity, bool] | None:
    """The last word of a driver that has not ended in order, and whether it is alive."""
    with suppress(ValidationError):
        activity = Activity.model_validate_json(folder.read_unchecked(ACTIVITY) or "")
        silence = datetime.now(UTC) - activity.updated
        recent = silence < timedelta(seconds=_MISSED_HEARTBEATS * HEARTBEAT)
        locked = is_locked(folder.root)
        return activity, recent if locked is None else locked
    return None
