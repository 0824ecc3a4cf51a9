"""What a driver keeps beside its results while it runs: a heartbeat, and the run's log."""

import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event, Thread
from time import monotonic

from pipeline.core.errors import RunError, gist
from pipeline.core.files import Outages, StoragePath
from pipeline.core.text import printable
from pipeline.store.activity import ACTIVITY, LOGS, Activity
from pipeline.store.atomic import delete, write
from pipeline.store.lock import HEARTBEAT

_PROGRESS_EVERY = 60.0  # seconds between the log's lines of progress
_MOST_LINES = 50_000  # An object store cannot append, so the whole log is written each time.


class Journal(logging.Handler):
    def __init__(self, root: StoragePath, progress: Callable[[], str]) -> None:
        super().__init__()
        self._root, self._progress = root, progress
        self._file = f"{LOGS}/{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}.log"
        self._lines: deque[str] = deque(maxlen=_MOST_LINES)
        self._unsaved, self._noted = False, monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        self.note(f"{record.levelname.lower()}: {record.getMessage()}")

    def note(self, message: str) -> None:
        text = "\n    ".join(map(printable, message.split("\n")))
        self._lines.append(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}Z {text}\n")
        self._unsaved = True

    def beat(self) -> None:
        if monotonic() - self._noted >= _PROGRESS_EVERY:
            self._noted = monotonic()
            self.note(self._progress())
        activity = Activity(
            host=socket.gethostname(),
            pid=os.getpid(),
            updated=datetime.now(UTC),
            progress=self._progress(),
            log=self._file,
        )
        with self._if_possible() as root:
            self._save_log(root)
            write(root / ACTIVITY, activity.model_dump_json(indent=2).encode())

    def end(self, how: str) -> None:
        self.note(f"{how} {self._progress()}")
        with self._if_possible() as root:
            self._save_log(root)
            delete(root / ACTIVITY)

    def _save_log(self, root: StoragePath) -> None:
        if self._unsaved:
            lines = self._lines.copy()
            write(root / self._file, "".join(lines).encode(errors="backslashreplace"))
            self._unsaved = lines != self._lines

    @contextmanager
    def _if_possible(self) -> Iterator[StoragePath]:
        """It neither waits out an outage nor ends a run: only the results matter that much."""
        with suppress(RunError):
            yield replace(self._root, outages=Outages(longest=0))


@contextmanager
def keep_journal(root: StoragePath, opening: str, progress: Callable[[], str]) -> Iterator[None]:
    journal, logger, ended = Journal(root, progress), logging.getLogger("pipeline"), Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT):
            journal.beat()

    journal.note(f"Started on {socket.gethostname()}, as process {os.getpid()}.\n{opening}")
    journal.beat()
    heart, how = Thread(target=beat, daemon=True), "Ended."
    # With any handler, Python no longer shows the warnings of a program that has set none.
    handlers = [journal] if logger.hasHandlers() else [journal, logging.StreamHandler()]
    try:
        heart.start()
        for handler in handlers:
            logger.addHandler(handler)
        yield
    except BaseException as error:
        how = f"Stopped: {gist(error)}."
        raise
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        ended.set()
        heart.join()
        journal.end(how)
