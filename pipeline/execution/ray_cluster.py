"""Joins a Ray cluster, or starts a private one, and says what workers it can hold."""

import json
import logging
import os
import re
import secrets
import signal
import site
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from pipeline.core.errors import InputError, RunError, gist
from pipeline.execution.ray_private import loopback_only, scratch_folder, started_address
from pipeline.settings.study import ExecutionConfig

_CORES_PER_WORKER = 4
# For private clusters. Ray keeps the first token that it sees for the life of the process.
_TOKEN = secrets.token_hex(32)


@dataclass(frozen=True)
class WorkerResources:
    """What one worker asks of the cluster."""

    cpus: int
    gpus: float

    def __str__(self) -> str:
        return f"{self.gpus:g} GPU and {self.cpus} CPU" if self.gpus else f"{self.cpus} CPU"


@dataclass(frozen=True)
class Cluster:
    private: bool  # started for this run, so that no node will ever join it

    def resources(self, job: ExecutionConfig) -> WorkerResources:
        cpus = [int(node.get("CPU", 0)) for node in _nodes()]
        gpus = job.gpus_per_worker
        if gpus is None:  # A head that offers no CPUs is waiting for its GPU workers.
            gpus = 1 if self.offers("GPU") or not any(cpus) else 0
        share = sum(cpus) // job.workers if job.workers else _CORES_PER_WORKER
        resources = WorkerResources(
            job.cpus_per_worker or (1 if gpus else max(min(share, max(cpus)), 1)), gpus
        )
        if self.private and not self.capacity(resources):
            raise InputError(
                f"A worker asks for {resources}, and this machine has {self}. "
                "Lower --gpus-per-worker or --cpus-per-worker."
            )
        return resources

    def capacity(self, resources: WorkerResources) -> int:
        """How many such workers the nodes that are up could hold."""
        total = 0
        for node in _nodes():
            by_cpu = int(node.get("CPU", 0)) // resources.cpus
            by_gpu = (
                int(node.get("GPU", 0)) * int(1 / resources.gpus + 1e-9)
                if resources.gpus
                else by_cpu
            )
            total += min(by_cpu, by_gpu)
        return total

    def autoscaler_report(self) -> str:
        """The lines of `ray status` on nodes that are starting, or that could not be had."""
        address = ray.get_runtime_context().gcs_address
        command = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "status",
            "-v",
            "--address",
            address,
        ]
        try:
            status = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        except subprocess.TimeoutExpired:
            status = ""
        found = re.search(r"^Pending:$.*?(?=\s*^Resources$)", status, re.MULTILINE | re.DOTALL)
        return f"`ray status` says:\n{found[0]}" if found else "`ray status` may say why."

    def offers(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in _nodes())

    def __str__(self) -> str:
        return f"{self.offers('GPU'):g} GPU and {self.offers('CPU'):g} CPU"


@contextmanager
def connect() -> Iterator[Cluster]:
    if ray.is_initialized():  # by the caller, who then also ends it
        yield Cluster(private=False)
        return
    address = _running_cluster()
    with ExitStack() as stack:
        home = None if address else stack.enter_context(scratch_folder())
        stack.callback(ray.shutdown)
        if home:
            stack.enter_context(loopback_only())
        try:
            if home:
                print("Starting Ray", file=sys.stderr, flush=True)
                _start_private(home, stack)
            else:
                _init(address=address)
        except (OSError, RuntimeError, ValueError) as error:
            failure = f"Ray cannot join {address}" if address else "Ray cannot start"
            raise RunError(f"{failure}: {gist(error)}. --workers 0 runs without Ray.") from error
        yield Cluster(private=not address)


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _running_cluster() -> str | None:
    named = os.environ.get("RAY_ADDRESS")
    if named == "local":
        return None
    if named and named.startswith("http"):
        raise InputError(
            f"RAY_ADDRESS is {named}, a dashboard. Use `ray job submit jobs/reachability.py`, "
            "or unset it to run on this machine."
        )
    address = named or started_address()
    if not address or address == "auto" or _answers(address):
        return address or None
    if named:
        raise InputError(f"RAY_ADDRESS is {named}, and nothing answers there. Correct or unset it.")
    return None


def _answers(address: str) -> bool:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10):
            return True
    except (OSError, ValueError):
        return False


def _init(env_vars: dict[str, str] | None = None, **options: Any) -> None:
    environment: dict[str, Any] = {"env_vars": env_vars} if env_vars else {}
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if not submitted.get("runtime_env", {}).get("py_modules"):
        # Workers then run the driver's code, whatever their nodes have installed.
        environment["py_modules"] = [str(Path(__file__).parents[1])]
    on_terminate = signal.getsignal(signal.SIGTERM)
    ray.init(runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False, **options)
    if callable(on_terminate) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's own handler exits without a word.


def _start_private(home: Path, stack: ExitStack) -> None:
    """Starts a Ray that listens on loopback alone and connects to nothing outside.

    Ray asks the clouds' metadata addresses where it is, even with usage statistics off, unless it
    finds a cluster's configuration in its home folder. Workers get the real home back.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
        "PYTHONUSERBASE": site.getuserbase(),
    }
    stack.enter_context(_environment(settings))
    real_home = str(Path.home())
    with _environment({"HOME": str(home)}):
        _init({"HOME": real_home}, address="local", include_dashboard=False, _temp_dir=str(home))


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
