"""Users' files, on a disk or in an object store."""

import errno
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any, Self, TypeVar

import pyarrow as pa
from pyarrow import fs

from pipeline.core.errors import InputError, gist

log = logging.getLogger(__name__)
T = TypeVar("T")

LARGEST_FILE = 2**30
_SCHEMES = ("s3", "gs", "gcs", "file")

_LONGEST_OUTAGE, _RETRY_EVERY = 900.0, 2.0  # seconds
_RETRIES_PER_NOTICE = 15
# Arrow gives the kind of an S3 error only in its text, which DuckDB and our own errors quote.
_PASSING_S3_ERROR = re.compile(
    r"AWS Error (NETWORK_CONNECTION|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|SLOW_DOWN|THROTTLING"
    r"|REQUEST_TIMEOUT|NO_SUCH_UPLOAD|UNKNOWN \(HTTP status (408|429|50[0234])\))"
)
_PASSING_DISK_ERRORS = (errno.ETIMEDOUT, errno.ESTALE, errno.ENOTCONN, errno.EHOSTUNREACH)


def is_uri(location: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", location) is not None


@dataclass(eq=False)
class Outages:
    """Waits out the outages of one store, once it has answered: a wrong address fails at once.

    Arrow's retry strategies cannot tell those two apart, and wait in silence and deaf to Ctrl-C.
    """

    longest: float | None = None  # seconds
    _answered = _retrying = False

    def wait_out(self, operation: Callable[[], T], name: str) -> T:
        """Repeats an operation until it works. Of nested calls, only the outermost waits."""
        if self._retrying:  # So a pool's threads, which Ctrl-C does not reach, never sleep.
            return self._attempt(operation)
        longest = _LONGEST_OUTAGE if self.longest is None else self.longest
        self._retrying = True
        try:
            try:
                return self._attempt(operation)
            except Exception as error:
                if not (longest and self._answered and _is_passing(error)):
                    raise
            return _retry(partial(self._attempt, operation), name, longest)
        finally:
            self._retrying = False

    def _attempt(self, operation: Callable[[], T]) -> T:
        try:
            result = operation()
        except FileNotFoundError:
            self._answered = True
            raise
        self._answered = True
        return result


def _retry(operation: Callable[[], T], name: str, longest: float) -> T:
    import tenacity  # A bare GPU host has none, and needs none until its storage fails.

    def notify(state: Any) -> None:
        if state.attempt_number % _RETRIES_PER_NOTICE == 1:
            reason, left = gist(state.outcome.exception()), longest - state.seconds_since_start
            message = "Waiting for the storage of %s (%s). Giving up in %.0f s."
            log.warning(message, name, reason, left)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing),
        stop=tenacity.stop_after_delay(longest),
        wait=tenacity.wait_fixed(_RETRY_EVERY),
        sleep=sleep,
        before_sleep=notify,
        reraise=True,
    )(operation)


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _PASSING_DISK_ERRORS:
        return True
    cause = error.__context__
    return bool(_PASSING_S3_ERROR.search(str(error)) or (cause and _is_passing(cause)))


@dataclass(frozen=True)
class StoragePath:
    system: fs.FileSystem
    path: str
    name: str  # as messages show it
    outages: Outages = field(default_factory=Outages, compare=False, repr=False)

    @classmethod
    def of(cls, location: str | os.PathLike[str]) -> Self:
        name = os.fspath(location)
        if not is_uri(name):
            return cls(fs.LocalFileSystem(), Path(name).expanduser().absolute().as_posix(), name)
        shown = without_secrets(name)
        if name.split(":")[0] not in _SCHEMES:
            raise InputError(f"{shown}: give a path, an s3:// address or a gs:// address.")
        uri = _with_region(name)
        try:
            system, path = fs.FileSystem.from_uri(uri)
        except (pa.ArrowException, OSError) as error:
            reason = gist(OSError(str(error).replace(uri, shown)))
            raise InputError(
                f"{shown}: {reason}. Check the address and your credentials."
            ) from None
        return cls(system, path.rstrip("/"), shown)

    def __truediv__(self, child: str) -> "StoragePath":
        return replace(self, path=f"{self.path}/{child}", name=f"{self.name.rstrip('/')}/{child}")

    @property
    def parent(self) -> "StoragePath":
        return replace(self, path=self.path.rpartition("/")[0], name=self.name.rpartition("/")[0])

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    def retrying(self, operation: Callable[[], T]) -> T:
        """The result of an operation on this storage, which is repeated through an outage."""
        return self.outages.wait_out(operation, self.name)

    def info(self) -> fs.FileInfo:
        return self.retrying(lambda: self.system.get_file_info(self.path))

    def children(self) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return self.retrying(lambda: list(self.system.get_file_info(selector)))

    def delete(self) -> None:
        """Deletes the file, if there is one."""
        with suppress(FileNotFoundError):
            self.retrying(lambda: self.system.delete_file(self.path))

    def is_folder(self) -> bool:
        try:
            return bool(self.info().type == fs.FileType.Directory)
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {gist(error)}.") from None

    def read(self) -> bytes:
        return self.retrying(self._read)

    def _read(self) -> bytes:
        with self.system.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())


def without_secrets(location: str) -> str:
    """An address without the keys and options that it may carry."""
    if not is_uri(location):
        return location
    scheme, rest = location.split("://", 1)
    # A secret that was not escaped may hold any character, so it is taken to end at the last @.
    keys = re.match(r"[^/?#@]*@(?=[a-z0-9._-]+([/?]|$))|[^/?:]*:.*@", rest, re.DOTALL)
    return f"{scheme}://{rest[keys.end() if keys else 0 :].split('?')[0]}"


def _with_region(uri: str) -> str:
    """Arrow asks AWS for a bucket's region, even when the environment names another server."""
    other_server = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not uri.startswith("s3://") or not other_server or "region=" in uri:
        return uri
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return f"{uri}{'&' if '?' in uri else '?'}region={region}"


def read_input(path: StoragePath) -> bytes:
    """The bytes of a file that the user named."""
    try:
        info = path.info()
        if info.type == fs.FileType.NotFound:
            raise InputError(f"{path.name}: there is no such file. Check the path.")
        if info.type == fs.FileType.Directory:
            raise InputError(f"{path.name} is a folder. Name a file in it.")
        if (info.size or 0) > LARGEST_FILE:
            raise InputError(
                f"{path.name} has {info.size / 2**30:.1f} GiB, over the limit of "
                f"{LARGEST_FILE / 2**30:.0f} GiB. Split it, or save it as Parquet."
            )
        return path.read()
    except OSError as error:
        raise InputError(f"{path.name} cannot be read: {gist(error)}.") from None
