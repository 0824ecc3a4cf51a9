"""A headless Chromium that stays off the network, for the report's benchmark and its tests."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

PATH = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@contextmanager
def chromium() -> Iterator[Browser]:
    if not PATH:
        raise RuntimeError("No chromium is on PATH. Install it, as with: apt-get install chromium")
    flags = ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--disable-{name}" for name in _QUIET]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=PATH, args=flags)
