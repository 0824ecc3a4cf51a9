"""How the driver bears a large study, and what a second worker adds. Uses a tiny model."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import typer

from benchmarks.memory import peak_memory
from benchmarks.shapes import save_random_model
from pipeline import Study, load_outcomes, run_study
from pipeline.execution.backlog import Backlog
from pipeline.execution.executor import Executor
from pipeline.execution.unit import ProgressEvent, UnitResult
from pipeline.store.writer import Writer

app = typer.Typer(add_completion=False)


def tiny_study(folder: str, pairs: int, **settings: Any) -> Study:
    path = Path(folder, f"{pairs}.csv")
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("state,target\n")
        for _ in range(pairs):
            target, *state = map(str, rng.integers(1000, size=17).tolist())
            file.write(f"{' '.join(state)}, {target}\n")
    model = save_random_model("tiny", f"{folder}/model")
    return Study(pairs=path, models=model, precision="fp32", **{"out": f"{folder}/out"} | settings)


@app.command()
def driver(pairs: int = 1_000_000) -> None:
    """The driver alone: it plans, builds every shard and commits it, at full speed.

    No cluster here could keep it busy, so each shard is answered with a copy of the real outcomes
    of one. Ray's own cost for each call is therefore not in the figure. A new process then plans
    the study's deepening, with more budget, another length, and a tenth more pairs in a new order.
    """
    with TemporaryDirectory() as folder:
        sample = tiny_study(folder, 256, budget=12, workers=0, shard_size=256, out=f"{folder}/one")
        run_study(sample)
        table, planned = load_outcomes(f"{folder}/one").combine_chunks(), 0.0

        def answer_at_once(_: Executor, backlog: Backlog) -> Iterator[ProgressEvent]:
            nonlocal planned
            planned = perf_counter()
            while backlog:
                (shard,) = backlog.take(1)
                ids = np.repeat([pair.pair_id for pair in shard.inputs], len(table) // 256)
                rows = table[: len(ids)].set_column(4, "pair_id", pa.array(ids, pa.string()))
                yield ProgressEvent(
                    [(shard.id, UnitResult({"outcomes": rows}, {"device": "none"}))]
                )

        study = tiny_study(folder, pairs, budget=12, workers=0, report=False)
        with patch.object(Executor, "run", answer_at_once):
            started = perf_counter()
            run_study(study)
            ended = perf_counter()
        shards = len(list(Path(folder, "out", "outcomes").iterdir()))
        rate, peak = shards / (ended - planned), peak_memory(os.getpid()) / 1e9
        print(f"{pairs:,} pairs: planned in {planned - started:.1f} s; {shards:,} shards", end=" ")
        print(f"committed at {rate:.0f} a second; peak {peak:.2f} GB", flush=True)
        header, *rows = Path(tiny_study(folder, pairs + pairs // 10).pairs).read_text().splitlines()
        Path(folder, "more.csv").write_text("\n".join([header, *reversed(rows)]))
        del rows
        subprocess.run([sys.executable, "-m", __spec__.name, "deepen", folder], check=True)


@app.command(hidden=True)
def deepen(folder: str) -> None:
    def first_parts(_: Executor, backlog: Backlog) -> Iterator[ProgressEvent]:
        shards = len(backlog)
        backlog.take(100)
        peak = peak_memory(os.getpid()) / 1e9
        print(f"deepening: {shards:,} shards planned in {perf_counter() - started:.1f} s;", end=" ")
        print(f"peak {peak:.2f} GB")
        yield ProgressEvent()

    settings = {"pairs": f"{folder}/more.csv", "models": f"{folder}/model", "out": f"{folder}/out"}
    study = Study(**settings, precision="fp32", budget=100, lengths=12, workers=0, report=False)
    with patch.object(Executor, "run", first_parts):
        started = perf_counter()
        run_study(study)


@app.command()
def workers(pairs: int = 384) -> None:
    """One one-core actor against two, between the second commit and the last."""
    commit, rates = Writer.commit, []
    for count in (1, 2):
        times: list[float] = []

        def timed(*arguments: Any, times: list[float] = times, **options: Any) -> None:
            commit(*arguments, **options)
            times.append(perf_counter())

        with TemporaryDirectory() as folder, patch.object(Writer, "commit", timed):
            settings = {"workers": count, "cpus_per_worker": 1, "gpus_per_worker": 0}
            run_study(tiny_study(folder, pairs, budget=600, shard_size=8, **settings))
        rates.append((len(times) - 2) / (times[-1] - times[1]))
        print(f"{count} of one core: {rates[-1]:.2f} shards a second", flush=True)
    print(f"two are {rates[1] / rates[0]:.2f} times as fast as one")


@app.command()
def targets(counts: str = "60,600") -> None:
    """The peak memory and the time of `gcg` on so many targets of one state."""
    with TemporaryDirectory() as folder:
        model = save_random_model("tiny", f"{folder}/model")
        for count in map(int, counts.split(",")):
            pairs = Path(folder, f"{count}.csv")
            rows = (f"1 2 3 4 5 6 7 8,{target}\n" for target in range(count))
            pairs.write_text("state_ids,target_ids\n" + "".join(rows))
            flags = f"--pairs {pairs} --model {model} --out {folder}/{count} --lengths 4"
            flags += " --budget 600 --workers 0 --no-report --method"
            command = [sys.executable, "-m", "pipeline", "run", *flags.split()]
            run = subprocess.Popen(
                [*command, "{name: gcg, candidates: 256}"], stdout=subprocess.DEVNULL
            )
            peak = os.wait4(run.pid, 0)[2].ru_maxrss / 2**20  # Linux counts in KiB.
            seconds = sum(load_outcomes(f"{folder}/{count}")["seconds"].to_pylist())
            print(f"{count} targets: peak {peak:.2f} GiB, {seconds:.1f} s in the model", flush=True)


if __name__ == "__main__":
    app()
