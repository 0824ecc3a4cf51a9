import re

import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.clusters import CHECKOUT


def prepared():
    """With Ray's defaults merged in, as `ray up` sees it."""
    return prepare_config(yaml.safe_load((CHECKOUT / "cluster.yaml").read_text()))


def test_it_passes_rays_own_schema():
    validate_config(prepared())


def test_no_default_opens_the_dashboard_or_installs_a_nightly():
    config = prepared()
    commands = " ".join(line for key in config if key.endswith("_commands") for line in config[key])
    assert "--dashboard-host=127.0.0.1" in commands
    assert not re.search(r"0\.0\.0\.0|ray-wheels", commands)


def test_every_node_runs_the_ray_that_is_tested():
    (version,) = re.findall(
        r"^ray==(.+)$", (CHECKOUT / "constraints.txt").read_text(), re.MULTILINE
    )
    assert prepared()["docker"]["image"].startswith(f"rayproject/ray:{version}-")
    job = yaml.safe_load((CHECKOUT / "jobs" / "rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == version
