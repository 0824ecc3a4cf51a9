"""Transformers is imported only by the fixtures, so that xdist starts its workers sooner."""

import atexit
import csv
import gc
import os
import tempfile
from dataclasses import dataclass

import pytest
import simulated_gpu
import torch

# No test may join a cluster that happens to be running, or look for cloud credentials.
os.environ.update(RAY_ADDRESS="local", AWS_EC2_METADATA_DISABLED="true")
_CACHE = tempfile.TemporaryDirectory(prefix="reach-cache-")  # in place of the user's own
os.environ["REACH_CACHE"] = _CACHE.name
torch.set_num_threads(1)  # Threads only slow a tiny model down.

PAIRS = [(state, target) for state in ("the cat", "a dog", "we ran", "so") for target in "aeB"]


def pytest_configure(config):
    gc.set_threshold(5_000_000)  # At the usual 700, collections take a third of the imports' time.
    atexit.register(gc.freeze)  # The last ones would take two seconds.
    # The simulation cannot be undone, and would change what other tests see.
    if config.option.markexpr == "cuda" and not torch.cuda.is_available():
        simulated_gpu.install()
    if config.pluginmanager.hasplugin("hypothesispytest"):  # A bare GPU host has none.
        from hypothesis import settings

        seeded = {"derandomize": True, "deadline": None, "max_examples": 60, "database": None}
        settings.register_profile("seeded", **seeded)
        settings.load_profile("seeded")


def pytest_report_header():
    return f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}"


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` must work on a host with no Ray and no DuckDB, which other tests import."""
    if config.option.markexpr != "cuda":
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(b"mark.cuda" in file.read_bytes() for file in files) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # One cluster at a time is all that a laptop can bear, and one server forks all drivers.
        if item.get_closest_marker("ray") or item.path.name == "test_interruptions.py":
            item.add_marker(pytest.mark.xdist_group("ray"))


def pytest_collection_finish():
    gc.freeze()  # or each collection would walk all that torch and Transformers have imported
    gc.set_threshold(100_000)  # The imports are done, and tests leave garbage.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or `-m cuda` to simulate one")


@pytest.fixture(scope="session")
def model():
    from tests import tiny

    return tiny.model()


@pytest.fixture(scope="session")
def runtime(model):
    from pipeline.runtime.runtime import Runtime

    return Runtime(model)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def pairs_file(tmp_path):
    path = tmp_path / "input.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("state", "target"), *((s + " ", t) for s, t in PAIRS)])
    return path


@pytest.fixture
def settings_of(tmp_path, folder, pairs_file):
    """A small study's settings, with any of them changed."""
    usual = {
        "pairs": pairs_file,
        "models": [folder],
        "lengths": [1, 3],
        "budget": 30,
        "shard_size": 3,
        "workers": 0,
        "report": False,
        "gpus_per_worker": 0,
        "out": tmp_path / "out",
    }
    return lambda **changes: usual | changes


@dataclass
class Ending:
    status: int
    out: str
    err: str


@pytest.fixture
def reach(capsys):
    """Runs the command in this process. Any exception but an exit would be a traceback."""
    from pipeline.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return Ending(ending.value.code, *capsys.readouterr())

    return run
