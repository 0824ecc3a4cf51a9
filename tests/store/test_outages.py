"""An S3 server on loopback that fails on demand."""

import errno
import logging
import os
import signal
import threading
from collections import Counter
from itertools import cycle

import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from pyarrow import fs
from werkzeug.serving import make_server

from pipeline import InputError, RunError
from pipeline.analysis.query import database
from pipeline.core import files
from pipeline.core.files import StoragePath

pytestmark = pytest.mark.slow

CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown", 507: "StorageFull"}
HANG_UP = -1


class Server:
    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.fault = lambda request: None  # the status to fail it with

    def __call__(self, environ, respond):
        request = (environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"])
        if not (status := self.fault(request)):
            return self.moto(environ, respond)
        if status == HANG_UP:
            environ["werkzeug.socket"].shutdown(2)
        respond(f"{max(status, 200)} Failed", [])
        return [f"<Error><Code>{CODES.get(status)}</Code><Message>no</Message></Error>".encode()]


@pytest.fixture(scope="module")
def server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, Server(), threaded=True)
    threading.Thread(target=http.serve_forever, args=(0.01,)).start()
    yield http
    http.shutdown()


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(files, "_RETRY_EVERY", 0.001)
    monkeypatch.setattr(files, "_LONGEST_OUTAGE", 30)
    server.app.fault = lambda request: None
    return server.app


@pytest.fixture
def root(server, s3):
    system = fs.S3FileSystem(
        access_key="test",
        secret_key="test",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{server.port}",
        allow_bucket_creation=True,
        # Arrow would spend six seconds on each failure before it passed it on.
        retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=0),
    )
    bucket = f"bucket-{os.urandom(4).hex()}"
    system.create_dir(bucket)
    return StoragePath(system, f"{bucket}/out", f"s3://{bucket}/out")


def test_every_kind_of_request_of_a_run_is_waited_out(driver, root, s3, caplog):
    ours, seen, statuses = driver(root), Counter(), cycle([HANG_UP, 429, 500, 502, 503, 504])
    ours.writer.register()
    with root.system.open_output_stream((root / ours.arm.file(1)).path) as stream:
        stream.write(b"junk")

    def first_of_its_kind(request):
        kind = (*request[:2], request[2].partition("uploadId")[0])
        seen[kind] += 1
        return next(statuses) if seen[kind] == 1 else None

    s3.fault = first_of_its_kind
    assert ours.run().complete
    assert {method for method, *_ in seen} == {"GET", "HEAD", "PUT", "POST", "DELETE"}
    seen.clear()
    assert ours.results.scan()[0].complete
    tables = ours.results.tables()
    seen.clear()
    with database(tables) as connection:  # as a report reads them, with errors of DuckDB's own
        count = root.retrying(lambda: connection.sql("SELECT count(k) FROM outcomes").fetchall())
    assert (count, max(seen.values()) > 1) == ([(8,)], True)
    assert f"Waiting for the storage of {root.name}" in caplog.text


def test_an_outage_that_lasts_ends_the_run_with_its_reason(driver, root, s3, monkeypatch):
    ours = driver(root)
    ours.writer.register()
    monkeypatch.setattr(files, "_LONGEST_OUTAGE", 0.05)
    s3.fault = lambda request: 503
    with pytest.raises(RunError, match=r"cannot be written: .*503.*same command"):
        ours.writer.commit(ours.arm, 0, ours.rows(0))


@pytest.mark.parametrize("status", [403, 507])
def test_a_refusal_is_not_waited_for(driver, root, s3, status, caplog):
    ours = driver(root)
    ours.writer.register()
    s3.fault = lambda request: status
    with pytest.raises(RunError, match="cannot be written"):
        ours.writer.commit(ours.arm, 0, ours.rows(0))
    assert "Waiting" not in caplog.text


def test_a_wrong_address_or_bucket_is_not_waited_for(driver, root, s3, caplog):
    with pytest.raises(RunError, match="NO_SUCH_BUCKET"):
        driver(StoragePath(root.system, "absent/out", "s3://absent/out")).run()
    s3.fault = lambda request: HANG_UP
    with pytest.raises(InputError, match=r"cannot be read: .*NETWORK_CONNECTION"):
        driver(root).run()
    assert "Waiting" not in caplog.text


def test_ctrl_c_ends_the_wait_of_a_scan(driver, root, s3, monkeypatch):
    ours, sleepers = driver(root), []
    ours.run()

    def interrupted(seconds):
        sleepers.append(threading.current_thread())
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(files, "sleep", interrupted)
    s3.fault = lambda request: 503 if "/outcomes/" in request[1] else None
    with pytest.raises(KeyboardInterrupt):
        ours.results.scan()
    assert sleepers == [threading.main_thread()]  # the only one that a signal reaches


def test_a_network_disk_that_goes_stale_is_waited_out(driver, monkeypatch):
    ours, sync, faults = driver(), os.fsync, [errno.ESTALE, errno.ETIMEDOUT]

    def failing(descriptor):
        if faults:
            raise OSError(faults.pop(), "gone")
        sync(descriptor)

    monkeypatch.setattr(files, "_RETRY_EVERY", 0)
    monkeypatch.setattr(os, "fsync", failing)
    assert ours.run().complete
    assert not faults
