"""Keeps a second driver out of a folder of results: by the system's lock, or else by a lease."""

import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread
from time import time
from urllib.parse import quote

from filelock import FileLock, Timeout
from pyarrow import fs

from pipeline.core.errors import InputError, RunError, gist
from pipeline.core.files import Outages, StoragePath
from pipeline.store.atomic import TEMPORARY, changing, delete, write

_LOCK = ".lock"
_LONGEST_LOOK = 0.2  # seconds for which `is_locked` may itself hold the lock
HEARTBEAT, SILENCE = 10.0, 60.0  # seconds: between a driver's signs of life, and until it is dead


@contextmanager
def exclusive(root: StoragePath) -> Iterator[Callable[[], None]]:
    """Gives a check to make before each write. It raises if another driver has taken over."""
    with ExitStack() as stack:
        is_held = root.is_local and _lock(root, stack)
        yield (lambda: None) if is_held else stack.enter_context(_Lease(root).held())


def _lock(root: StoragePath, stack: ExitStack) -> bool:
    """The system frees it if its holder dies. Some network disks have no locks."""
    if root.info().type == fs.FileType.File:
        raise InputError(f"{root.name} is a file. Give a folder as --out.")
    folder = Path(root.path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / _LOCK, timeout=_LONGEST_LOOK))
    except NotImplementedError:
        return False
    except Timeout:
        raise _taken(root) from None
    except OSError as error:
        reason = error.strerror or gist(error)
        raise InputError(f"{root.name} cannot be written: {reason}. Give another --out.") from None
    for leftover in (*folder.glob(TEMPORARY), *folder.glob(f"*/{TEMPORARY}")):
        leftover.unlink(missing_ok=True)
    return True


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


class _Lease:
    """A file for each driver, which it keeps writing. Each writes its own and then looks for
    others, so of two that start together, at least one sees the other.
    """

    def __init__(self, root: StoragePath) -> None:
        self._root, self._host = root, quote(socket.gethostname(), safe="")
        self._name = f"{_LOCK}.{uuid.uuid4().hex}.{os.getpid()}.{self._host}"
        self._renewed, self._is_lost = time(), False

    @contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        ended, impatient = Event(), replace(self._root, outages=Outages(longest=0))

        def beat() -> None:
            while not ended.wait(HEARTBEAT):
                with suppress(RunError):
                    self._renew(impatient)

        heart = Thread(target=beat, daemon=True)
        try:
            if not self._claim(self._root):
                raise _taken(self._root, " If it was killed, its hold ends within a minute.")
            heart.start()
            yield self._check
        finally:
            ended.set()
            with suppress(RunError, RuntimeError):  # The second is of a thread that never began.
                heart.join()
            with suppress(RunError):
                delete(impatient / self._name)

    def _check(self) -> None:
        if time() - self._renewed > SILENCE / 2:  # as after an outage, or a laptop's sleep
            self._renew(self._root)
        if self._is_lost:
            raise RunError(
                f"Another run took over {self._root.name} while this one was out of touch. Once "
                "that has ended, the same command resumes."
            )

    def _renew(self, root: StoragePath) -> None:
        if not self._is_lost:
            lapsed = time() - self._renewed > SILENCE / 2
            self._is_lost = self._name not in _leases(root) or (not self._claim(root) and lapsed)

    def _claim(self, root: StoragePath) -> bool:
        """Says whether no other is alive. Ages are by the storage's own clock."""
        began = time()
        write(root / self._name, b"")
        others = _leases(root)
        now = others.pop(self._name, 0.0)
        for name in [n for n in others if now - others[n] > SILENCE or self._has_died(n)]:
            delete(root / name)
            del others[name]
        self._renewed = began
        return bool(now) and not others

    def _has_died(self, name: str) -> bool:
        _, pid, host = name.removeprefix(f"{_LOCK}.").split(".", 2)
        try:
            if host == self._host and os.name == "posix":
                os.kill(int(pid), 0)  # This sends no signal.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


def _leases(root: StoragePath) -> dict[str, float]:
    """When each was last written."""
    with changing(root):
        files = root.children()
    return {f.base_name: f.mtime_ns / 1e9 for f in files if f.base_name.startswith(f"{_LOCK}.")}


def _taken(root: StoragePath, more: str = "") -> InputError:
    return InputError(
        f"Another run is writing to {root.name}. Wait for it, or give another --out.{more}"
    )
