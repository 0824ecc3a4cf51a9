import os
import re
import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.clusters import CHECKOUT

# The CUDA of each torch's Linux wheel on PyPI, and the oldest driver that runs each CUDA.
# A new pin needs a new line here.
CUDA_OF_TORCH = {"2.13.0": "13.0"}
DRIVER_FOR_CUDA = {"13.0": 580}


def text(name):
    return (CHECKOUT / name).read_text()


def pinned(package):
    (version,) = re.findall(rf"^{package}==(.+)$", text("constraints.txt"), re.MULTILINE)
    return version


def prepared():
    """With Ray's defaults merged in, as `ray up` sees it."""
    return prepare_config(yaml.safe_load(text("cluster.yaml")))


def kuberay_cluster():
    return yaml.safe_load(text("jobs/rayjob.yaml"))["spec"]["rayClusterSpec"]


def test_it_passes_rays_own_schema():
    validate_config(prepared())


def test_no_default_opens_the_dashboard_or_installs_a_nightly():
    config = prepared()
    commands = " ".join(line for key in config if key.endswith("_commands") for line in config[key])
    assert "--dashboard-host=127.0.0.1" in commands
    assert not re.search(r"0\.0\.0\.0|ray-wheels", commands)


def test_both_clusters_are_given_a_token():
    assert prepared()["auth_mode"] == "token"
    assert kuberay_cluster()["authOptions"] == {"mode": "token"}


def test_every_node_runs_the_tested_ray_on_the_pinned_torchs_cuda():
    cuda = CUDA_OF_TORCH[pinned("torch")].replace(".", "")
    image = f"rayproject/ray:{pinned('ray')}-py311-cu{cuda}"
    assert prepared()["docker"]["image"] == image
    assert re.findall(r"^ *FROM (.+)$", text("docs/cluster.md"), re.MULTILINE) == [image]
    cluster = kuberay_cluster()
    assert cluster["rayVersion"] == pinned("ray")
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    assert len({c["image"] for g in groups for c in g["template"]["spec"]["containers"]}) == 1


@pytest.mark.parametrize("name", ["cluster.yaml", "jobs/rayjob.yaml", "docs/cluster.md"])
def test_the_driver_that_is_asked_for_runs_that_cuda(name):
    driver = DRIVER_FOR_CUDA[CUDA_OF_TORCH[pinned("torch")]]
    assert set(re.findall(r"driver\s+(\d+)\s+or\s+later", text(name))) == {str(driver)}


@pytest.mark.parametrize(("newer_by", "status"), [(-1, 1), (0, 0), (15, 0), (None, 0)])
def test_a_node_whose_driver_is_too_old_stops_as_it_is_set_up(tmp_path, newer_by, status):
    driver = DRIVER_FOR_CUDA[CUDA_OF_TORCH[pinned("torch")]] + (newer_by or 0)
    no_driver = "echo Module nvidia not found >&2; exit 1"
    fake = tmp_path / "modinfo"  # which answers on the head too, where there is no GPU
    fake.write_text(f"#!/bin/sh\n{no_driver if newer_by is None else f'echo {driver}.65.06'}\n")
    fake.chmod(0o755)
    (command,) = prepared()["initialization_commands"]
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    ended = subprocess.run(["bash", "-c", command], env=path, capture_output=True, text=True)
    assert (ended.returncode, "too old" in ended.stdout, ended.stderr) == (status, bool(status), "")
