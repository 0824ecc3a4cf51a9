"""What a study costs the host, beside another checkout: torch operations, and the time between.

On a GPU an operation is a launch, and the time between operations is time that the device may
spend idle. Both can be counted on a CPU. Only the public API is used, so any release will do.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from timeit import timeit
from typing import Any

import torch
import typer
from torch.profiler import ProfilerActivity, profile

from pipeline import Study, load_outcomes, run_study

app = typer.Typer(add_completion=False)

# glibc hands a large tensor's pages back as it is freed, which would count as time between
# operations. A GPU's allocator keeps them.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
_HOST_RATE = "passes a second that the host alone could drive"


@app.command()
def compare(table: Path, other: Path, pairs: int = 400, default_pairs: int = 200) -> None:
    """The table's first pairs, under the checkout `other` and then under this one. Then
    `--default-pairs` of them under this one, with the default lengths and budget.
    """
    here = Path(__file__).parents[1]
    theirs, ours = (_in_checkout(root, table, pairs) for root in (other, here))
    for name, figure in ours.items():
        print(f"{name}: {figure:.2f}, against {theirs[name]:.2f} ({figure / theirs[name]:.3f})")
    if default_pairs:
        rate = _in_checkout(here, table, default_pairs, "--defaults")[_HOST_RATE]
        print(f"With default settings, {_HOST_RATE}: {rate:,.0f}")


def _in_checkout(root: Path, table: Path, pairs: int, *flags: str) -> dict[str, float]:
    """With an empty cache, so that any attention table counts."""
    with TemporaryDirectory() as folder:
        first = Path(folder, "pairs.csv")
        first.write_text("".join(table.read_text().splitlines(keepends=True)[: pairs + 1]))
        command = [sys.executable, __file__, "measure", str(first), *flags]
        settings = {"PYTHONPATH": str(root), "REACH_CACHE": folder, **_KEEP_FREED_MEMORY}
        return dict(json.loads(subprocess.check_output(command, env=os.environ | settings)))


def _seconds_to_launch() -> float:
    """Of an operation with next to no arithmetic. On a GPU a launch takes somewhat longer."""
    rows = torch.ones(2, 2)
    return timeit(lambda: torch.addmm(rows, rows, rows), number=10_000) / 10_000


@app.command()
def measure(pairs: Path, model: str = "distilbert/distilgpt2", defaults: bool = False) -> None:
    """One whole run under the profiler, from reading the pairs to the last commit."""
    settings: dict[str, Any] = {"pairs": pairs, "models": model}
    settings |= {} if defaults else {"lengths": [2, 4, 8], "budget": 200}
    settings |= {"batch_tokens": 32768, "workers": 0, "gpus_per_worker": 0, "report": False}
    with TemporaryDirectory() as folder:
        run_study(Study(**settings | {"lengths": [0], "out": f"{folder}/imports"}))
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            started = perf_counter()
            run_study(Study(**settings, out=f"{folder}/out"))
            seconds = perf_counter() - started
        rows = load_outcomes(f"{folder}/out").to_pylist()
    operations = [event for event in profiler.events() if event.cpu_parent is None]
    inside = sum(event.cpu_time_total for event in operations) / 1e6
    count, passes = len({row["pair_id"] for row in rows}), sum(row["passes"] for row in rows)
    figures = {
        "top-level operations a pair": len(operations) / count,
        "seconds outside them": seconds - inside,
        "seconds in all": seconds,
        "passes a pair": passes / count,
        _HOST_RATE: passes / (seconds - inside + len(operations) * _seconds_to_launch()),
    }
    for k in (2, 4, 8):
        figures[f"reached at k = {k}"] = sum(row["reached"] for row in rows if row["k"] == k)
    print(json.dumps(figures))


if __name__ == "__main__":
    app()
