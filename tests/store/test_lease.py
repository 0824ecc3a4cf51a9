"""One driver at a time on storage that has no locks. A folder stands in for the bucket."""

import os
import socket
import subprocess
import sys
import time

import pytest

from pipeline import InputError, RunError
from pipeline.core.files import StoragePath
from pipeline.store import lock


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_lock", lambda *_: False)
    return StoragePath.of(tmp_path)


def age(folder, seconds):
    for path in folder.glob(".lock.*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_second_driver_is_refused_until_the_first_has_ended(root, tmp_path):
    with lock.exclusive(root) as check:
        with pytest.raises(InputError, match="Another run is writing"), lock.exclusive(root):
            pass
        check()
    with lock.exclusive(root):
        pass
    assert not list(tmp_path.iterdir())


def test_a_killed_drivers_lease_ends_at_once_here_and_after_a_minute_elsewhere(root, tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    (tmp_path / f".lock.a.{ended.pid}.{socket.gethostname()}").touch()
    with lock.exclusive(root):
        (tmp_path / f".lock.b.{ended.pid}.another.host").touch()
    with pytest.raises(InputError, match="within a minute"), lock.exclusive(root):
        pass
    age(tmp_path, 61)
    with lock.exclusive(root):
        assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_driver_that_slept_writes_only_if_nobody_took_over(
    root, tmp_path, driver, monkeypatch, is_taken
):
    ours, later = driver(), time.time() + 100
    with lock.exclusive(root) as check:
        ours.writer._check_lock = check
        age(tmp_path, 100)
        if is_taken:
            with lock.exclusive(root):
                pass
        monkeypatch.setattr(lock, "time", lambda: later)
        if is_taken:
            with pytest.raises(RunError, match="took over"):
                ours.run()
        else:
            assert ours.run().complete
    assert (tmp_path / "out").exists() != is_taken
