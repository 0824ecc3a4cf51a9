"""What must work on a GPU host that has only torch, Transformers, pyarrow, pydantic and pytest."""

import re
import subprocess
import sys

import pytest

from tests.clusters import CHECKOUT

pytestmark = pytest.mark.slow

ON_A_BARE_HOST = """
import os, runpy, sys, pytest
from importlib.machinery import PathFinder

absent = "ray duckdb matplotlib scipy pandas polars peft boto3 moto hypothesis".split()
absent.append("charset_normalizer")
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
assert pytest.main(["-m", "cuda", "--collect-only", "-q", "--assert=plain"]) == 0
sys.argv[1:] = ["--pairs", "34"]
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_the_cuda_tests_collect_and_the_gpu_benchmark_runs_on_a_bare_host():
    command = [sys.executable, "-c", ON_A_BARE_HOST]
    run = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "test_every_method_runs_on_a_gpu" in run.stdout
    assert run.stdout.count("12 methods agree with the stock forward") == 4
    assert re.search(r"passes a second, over 34 pairs; .* \d+% of the time; .* \d+% of", run.stdout)
