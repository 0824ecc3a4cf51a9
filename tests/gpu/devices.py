"""Helpers that work alike on a real GPU and on the simulated one."""

import os
import warnings
from contextlib import contextmanager
from pathlib import Path

import simulated_gpu
import torch


def with_this_gpu(environment):
    """For another process, so that it finds the kind of GPU that this one has."""
    if not simulated_gpu.installed:
        return dict(environment)
    path = [str(Path(__file__).parent / "simulator"), environment.get("PYTHONPATH")]
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, path))}


@contextmanager
def stalls():
    """A list that, on leaving, has the file and line of each wait for all queued work."""
    places = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    places += [f"{each.filename}:{each.lineno}" for each in waits]
