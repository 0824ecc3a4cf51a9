"""What a private Ray needs: a scratch folder, and all that is taken from `ray._private`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import Any

import ray
from filelock import FileLock

from pipeline.core.errors import RunError

CHECKED_RELEASE = "2.61"
# Ray read these from the environment when it was imported, so it is too late to set them there.
_SWITCHES = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")

_PREFIX, _LOCK, _MARK = "reach-", "driver.lock", "private-ray"
_LONGEST_PARENT = 24  # characters, or the paths of Ray's sockets would pass the system's limit


def started_address() -> str | None:
    """The address that `ray start` last left on this machine. It outlives a killed cluster."""
    address: str | None = _module("utils", "read_ray_address").read_ray_address()
    return address


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keeps a Ray that starts in here off the network, and from uploading the folder under uv."""
    # Another release may keep the names and ignore them, and would then listen on the network.
    if not ray.__version__.startswith(f"{CHECKED_RELEASE}."):
        raise _unsupported("is not known to keep a private cluster off the network")
    constants = _module("ray_constants", *_SWITCHES)
    before = {name: getattr(constants, name) for name in _SWITCHES}
    vars(constants).update(dict.fromkeys(_SWITCHES, False))
    try:
        yield
    finally:
        vars(constants).update(before)


def _module(name: str, *attributes: str) -> Any:
    try:
        module = import_module(f"ray._private.{name}")
        for attribute in attributes:
            getattr(module, attribute)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"has changed inside ({error})") from error
    return module


def _unsupported(reason: str) -> RunError:
    return RunError(
        f"Ray {ray.__version__} {reason}. Install 'ray[default]=={CHECKED_RELEASE}.*', name a "
        "running cluster in RAY_ADDRESS, or run without Ray with --workers 0."
    )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For its logs and sockets. Also deletes those of drivers that were killed."""
    wanted = os.environ.get("RAY_TMPDIR") or gettempdir()
    parent = Path(wanted if len(wanted) <= _LONGEST_PARENT or os.name != "posix" else "/tmp")
    parent.mkdir(parents=True, exist_ok=True)
    for other in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, or another user's.
            if (other / _MARK).exists():
                with FileLock(other / _LOCK, blocking=False):
                    shutil.rmtree(other)
    folder = Path(mkdtemp(prefix=_PREFIX, dir=parent))
    try:
        with FileLock(folder / _LOCK):
            (folder / _MARK).touch()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
