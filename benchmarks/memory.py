"""The peak memory of an actor that holds a model of gpt2-xl's shape and runs a method on it."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil
import torch
import typer

from benchmarks.shapes import save_random_model
from pipeline import load_outcomes


def watch(arguments: list[str]) -> int:
    """Runs `reach run`, and gives the most resident memory that any of its actors had."""
    command = [sys.executable, "-m", "pipeline", "run", *arguments]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, OSError, IndexError, subprocess.TimeoutExpired):
                for child in psutil.Process(driver.pid).children(recursive=True):
                    if child.name().startswith("ray::"):
                        peak = max(peak, peak_memory(child.pid))
                driver.wait(0.5)
    if driver.returncode:
        raise SystemExit(driver.returncode)
    return peak


def peak_memory(pid: int) -> int:
    """Linux's own high-water mark, in bytes, which no sampling can miss."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def main(shape: str = "gpt2-xl", budget: int = 15) -> None:
    with TemporaryDirectory() as folder:
        model = save_random_model(shape, f"{folder}/model", torch.float16)
        Path(folder, "pairs.csv").write_text("state_ids,target_ids\n1 2 3 4,5\n6 7 8 9,10\n")
        for precision in ("int8", "fp16"):
            for method in ("gcg", "soft"):
                out, started = f"{folder}/{precision}-{method}", perf_counter()
                flags = f"--precision {precision} --method {method} --lengths 2 --budget {budget}"
                places = ["--pairs", f"{folder}/pairs.csv", "--model", model, "--out", out]
                peak = watch([*places, *flags.split(), "--workers", "1"])
                passes = sum(load_outcomes(out)["passes"].to_pylist())
                print(
                    f"{precision}, {method}: peak {peak / 1e9:.1f} GB of host memory, "
                    f"{passes:.0f} passes, {perf_counter() - started:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    typer.run(main)
