"""Ray for tests, in other processes and on loopback alone. Each is ended by its own process id."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil

CHECKOUT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came to hold."
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def guarded_environment():
    """An environment with a new home, in which reaching outside is blocked and fails the test."""
    from huggingface_hub.constants import HF_HOME

    # Not under pytest's folder: the path of one of Ray's sockets may have only 107 bytes.
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        blocked = Path(home) / "blocked"
        yield {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "HF_HOME": HF_HOME,
            "HF_HUB_OFFLINE": "1",
            # On a busy machine, actors would otherwise starve.
            "RAY_worker_niceness": "0",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(CHECKOUT / "tests" / "guard"),
            "BLOCKED_HOSTS_FILE": str(blocked),
        }
        assert not blocked.exists(), blocked.read_text()


@contextmanager
def cluster_environment():
    """With the settings that keep a Ray that the test itself starts from reaching outside."""
    with guarded_environment() as environment, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        Path(environment["HOME"], "ray_bootstrap_config.yaml").write_text("{}")
        yield environment | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}/",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        }


@contextmanager
def running(*command, env, **options):
    process = subprocess.Popen([str(part) for part in command], env=env, text=True, **options)
    try:
        yield process
    finally:
        children = descendants(process)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        for leftover in (process, *children):
            with suppress(psutil.NoSuchProcess):
                leftover.kill()
        process.wait()


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            return psutil.Process(process.pid).children(recursive=True)
    return []


@contextmanager
def nodes(environment):
    """A function that sends a command to a multi-node cluster, and returns its answer."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(sys.executable, __file__, env=environment, **pipes) as process:

        def send(command):
            print(command, file=process.stdin, flush=True)
            answer = next(line for line in process.stdout if line.startswith("answer "))
            return json.loads(answer.removeprefix("answer "))

        yield send


def _serve():
    """A head with no CPUs, as in cluster.yaml, and workers with a core and a logical GPU each."""
    import ray
    from ray.cluster_utils import Cluster

    store = {"object_store_memory": 100 * 2**20}
    head = {"num_cpus": 0, "num_gpus": 0, "include_dashboard": False, **store}
    cluster = Cluster(initialize_head=True, head_node_args=head, connect=True)
    workers = []

    def add(**environment):
        with patch.dict(os.environ, environment):
            workers.append(cluster.add_node(num_cpus=1, num_gpus=1, **store))

    commands = {
        "address": lambda: cluster.address,
        "add": add,
        "add with a full disk": lambda: add(DISK_IS_FULL="1"),
        "kill the newest": lambda: cluster.remove_node(workers.pop(), allow_graceful=False),
        "free cpus": lambda: ray.available_resources().get("CPU", 0),
    }
    for line in sys.stdin:
        print("answer", json.dumps(commands[line.strip()]()), flush=True)


if __name__ == "__main__":
    _serve()
