"""A worker's threads must not spin, which stalls them on a machine that has other work."""

import os
import subprocess
import sys

import pytest

RUN_THEN_IMPORT = """
import contextlib
from pipeline.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--version"])
import torch
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads GNU OpenMP's own report.")
@pytest.mark.parametrize(("own", "spins"), [({}, False), ({"OMP_WAIT_POLICY": "ACTIVE"}, True)])
def test_the_command_sets_the_policy_before_torch_reads_it(own, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= own | {"OMP_DISPLAY_ENV": "VERBOSE"}
    command = [sys.executable, "-c", RUN_THEN_IMPORT]
    report = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ("GOMP_SPINCOUNT = '0'" not in report.stderr) == spins
