"""Drivers that are stopped at any moment, on a disk and on an S3 server."""

import os
import random
import signal
import time
from contextlib import ExitStack

import boto3
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

from pipeline import Study, run_study
from pipeline.core.files import StoragePath
from pipeline.store.atomic import write
from pipeline.store.results import Results
from tests.clusters import until
from tests.drivers import driving
from tests.rows import assert_no_worse, assert_same_outcomes, keyed

pytestmark = pytest.mark.slow

PAIRS = "state,target\n" + "".join(f"{'ab' * n} ,{t}\n" for n in range(1, 16) for t in "qe")
# The shorter a search, the more of the stops fall inside a commit.
SETTINGS = {"lengths": "1,3", "budget": 12, "shard_size": 1, "workers": 0, "gpus_per_worker": 0}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, folder):
    home = tmp_path_factory.mktemp("undisturbed")
    (home / "input.csv").write_text(PAIRS)
    out = home / "out"
    run_study(Study(pairs=home / "input.csv", models=[folder], out=out, report=False, **SETTINGS))
    return out


@pytest.fixture(scope="module")
def s3_server():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    if request.param == "disk":
        return str(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("s3_server"))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    bucket = f"bucket-{os.urandom(4).hex()}"
    boto3.client("s3").create_bucket(Bucket=bucket)
    return f"s3://{bucket}"


@pytest.fixture
def start(root, folder):
    """Starts a driver whose pairs and results are under `root`."""
    pairs = StoragePath.of(f"{root}/input.csv")
    with pairs.system.open_output_stream(pairs.path) as stream:
        stream.write(PAIRS.encode())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    arguments = ["run", "--pairs", pairs.name, "--model", str(folder), "--out", f"{root}/out"]
    arguments += [*flags, "--no-report"]

    with ExitStack() as drivers:
        yield lambda *more: drivers.enter_context(driving(*arguments, *more))


def test_a_driver_stopped_at_random_moments_loses_nothing(start, root, undisturbed):
    results, rng = Results(StoragePath.of(f"{root}/out")), random.Random(0)

    def committed():
        return {file for file in results.files("outcomes") if file.endswith(".parquet")}

    before = {}
    for stop in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        driver = start()
        until(lambda before=before: len(committed()) > len(before))
        time.sleep(rng.random() * 0.03)
        driver.signal(stop)
        assert driver.status() == (-stop if stop == signal.SIGKILL else 1)
        after = {file: results.read(file) for file in committed()}
        assert all(after.values())
        assert after.items() > before.items()
        before = after

    assert start().status() == 0
    assert results.files("outcomes") == committed()
    assert_same_outcomes(f"{root}/out", undisturbed)


def test_a_deepening_killed_at_random_moments_is_never_worse(start, root, undisturbed):
    """With more budget, another length and more pairs, in another order."""
    out, rng, lines = f"{root}/out", random.Random(0), PAIRS.splitlines(keepends=True)
    fs.copy_files(str(undisturbed), (path := StoragePath.of(out)).path, None, path.system)
    more = [f"{'cd' * n} ,{target}\n" for n in range(1, 16) for target in "qeoB"]
    write(StoragePath.of(f"{root}/input.csv"), "".join([lines[0], *more, *lines[:0:-1]]).encode())
    before = keyed(out)

    def stamps(folder):
        files = path.system.get_file_info(fs.FileSelector(f"{path.path}/{folder}", True))
        return {(each.path, each.size) for each in files if each.extension in ("log", "parquet")}

    # Half of the kills come as a driver starts, and half once it has begun to commit.
    for folder in ("logs", "outcomes") * (10 if path.is_local else 1):
        earlier, driver = stamps(folder), start("--budget=20", "--lengths=2")
        until(lambda folder=folder, earlier=earlier: stamps(folder) != earlier)
        time.sleep(rng.random() * 0.06)
        driver.signal(signal.SIGKILL)
        assert driver.status() == -signal.SIGKILL
        assert_no_worse(before, before := keyed(out))
    assert len(keyed(undisturbed)) < len(before) < 90 * 4 or not path.is_local
    assert start("--budget=20", "--lengths=2").status() == 0
    assert_no_worse(before, after := keyed(out))
    assert len(after) == 90 * 4


def test_two_drivers_at_once_cannot_corrupt_the_results(start, root, undisturbed, reach):
    drivers = [start(), start()]
    assert sorted(driver.status() for driver in drivers) in ([0, 0], [0, 2])
    assert_same_outcomes(f"{root}/out", undisturbed)
    assert reach("query", f"{root}/out", "SELECT count(*) FROM pairs").out.split()[-1] == "30"
