"""Finds where the host waits for a GPU, be it real or simulated."""

import warnings
from contextlib import contextmanager

import torch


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
