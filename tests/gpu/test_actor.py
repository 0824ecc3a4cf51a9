"""A study whose driver sees no GPU, on a Ray node that has one."""

import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline import load_outcomes
from tests import tiny
from tests.gpu.devices import with_this_gpu


@pytest.mark.cuda
@pytest.mark.ray
def test_an_actor_searches_on_the_gpu_that_ray_gives_it(folder, pairs_file, tmp_path):
    pytest.importorskip("ray")
    from tests import clusters

    command = [clusters.BIN / "reach", "run", "--pairs", pairs_file, "--model", folder]
    command += ["--precision", "fp16", "--lengths", "3", "--budget", "40", "--no-report"]
    command += ["--out", tmp_path / "out"]
    captured = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with clusters.cluster_environment() as env, clusters.nodes(with_this_gpu(env)) as cluster:
        cluster("add")
        env |= {"RAY_ADDRESS": cluster("address"), "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "300"}
        with clusters.running(*command, env=env, **captured) as run:
            output = run.communicate(timeout=600)[0]
    assert run.returncode == 0, output
    status = [clusters.BIN / "reach", "status", tmp_path / "out"]
    made_with = subprocess.check_output(status, env=env, text=True)
    assert f"device {torch.cuda.get_device_name()}" in made_with

    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).cuda()
    reached = [row for row in load_outcomes(tmp_path / "out").to_pylist() if row["reached"]]
    assert any(row["prompt_ids"] for row in reached)
    for row in reached:
        assert tiny.generated(network, row["prompt_ids"] + row["state_ids"], 1) == row["target_ids"]
