"""All that the pipeline takes from `ray._private`, which any release of Ray may change."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import ray

from pipeline.core.errors import RunError

CHECKED_RELEASE = "2.61"
# Ray read these from the environment when it was imported, so it is too late to set them there.
_SWITCHES = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")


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
