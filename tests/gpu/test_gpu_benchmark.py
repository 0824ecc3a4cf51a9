"""What must work on a GPU host that has only torch, Transformers, pyarrow, pydantic and pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.__main__ import main
from tests.gpu.devices import with_this_gpu

pytestmark = pytest.mark.slow

ON_A_BARE_HOST = """
import os, runpy, sys, pytest
from importlib.machinery import PathFinder

absent = "ray duckdb matplotlib scipy pandas polars peft boto3 moto hypothesis".split()
absent += ["chardet", "psutil", "tenacity", "bitsandbytes", "accelerate"]
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
assert pytest.main(["-m", "cuda", "-k", "test_an_actor", "-rs", "--assert=plain"]) == 0
del sys.modules["benchmarks.gpu.__main__"]  # which this file imports
sys.argv[1:] = ["--shapes", "tiny", "--pairs", "4"]
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.mark.cuda
def test_the_cuda_tests_collect_and_the_benchmark_passes_on_a_bare_host():
    run = subprocess.run(
        [sys.executable, "-c", ON_A_BARE_HOST],
        cwd=Path(__file__).parents[2],
        env=with_this_gpu(os.environ),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "could not import 'ray'" in run.stdout
    assert f"{torch.cuda.get_device_name()}, driver" in run.stdout
    assert run.stdout.count("12 methods agree with the stock forward") == 3
    assert "int8 is skipped, as this host lacks bitsandbytes and accelerate" in run.stdout
    assert "tiny in fp16: " in run.stdout


def test_the_benchmark_times_whole_shards(capsys):
    assert main(["--no-check", "--shapes", "tiny", "--precisions", "fp32", "--pairs", "34"]) == 0
    said = capsys.readouterr().out
    assert re.search(r"passes a second, over 34 pairs; no busy share.* arithmetic \d+% of", said)


@pytest.mark.parametrize(("flags", "failures"), [([], 5), (["--no-check"], 1)])
def test_the_benchmark_fails_when_a_model_cannot_be_loaded(monkeypatch, capsys, flags, failures):
    def fail(*_, **__):
        raise ImportError("a kernel is not in the cache")

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", fail)
    assert main([*flags, "--shapes", "tiny", "--precisions", "int8"]) == 1
    said = capsys.readouterr().out
    assert said.count("a kernel is not in the cache") == failures
    assert f"{failures} checks failed" in said
