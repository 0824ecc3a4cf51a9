"""How many lone checks a pair takes: replays by `generate` on a batch of one, which stall a GPU."""

from pathlib import Path

import typer

from benchmarks.bench import GPT2, Bench
from pipeline.pairs.read import read_pairs


def main(
    table: Path,
    model: str = GPT2,
    precision: str = "fp16",
    rounding: float | None = None,
    every: int = 1,
) -> None:
    """Default settings on the table's pairs. `rounding` stands in for the measured one."""
    bench = Bench(model, precision)
    checked = bench.runtime.checked
    checked.rounding = rounding or checked.rounding
    before = bench.runtime.lone_checks
    trial = bench.search(list(read_pairs(table))[::every])
    lengths = sorted({row.k for row in trial.rows})
    curve = [sum(row.reached for row in trial.rows if row.k == k) for k in lengths]
    print(
        f"With a rounding of {checked.rounding:.2g}: "
        f"{(bench.runtime.lone_checks - before) / trial.pairs:.2f} lone checks a pair. "
        f"Reached {trial}: {curve} at k = {lengths}."
    )


if __name__ == "__main__":
    typer.run(main)
