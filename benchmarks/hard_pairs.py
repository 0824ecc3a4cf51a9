"""The hard cases at k = 10: with no echo, and with targets drawn from the whole vocabulary."""

from dataclasses import replace

import numpy as np
import typer

from benchmarks.bench import Bench, every_fifth


def main(table: str, budget: int = 400, methods: str = "auto,gcg,random") -> None:
    bench, pairs = Bench(), every_fifth(table)
    drawn = np.random.default_rng(0).choice(bench.model.vocabulary.allowed, len(pairs)).tolist()
    unlikely = [
        replace(pair, target=None, target_ids=[token])
        for pair, token in zip(pairs, drawn, strict=True)
    ]
    for method in methods.split(","):
        for name, chosen, echo in (("no echo", pairs, False), ("uniform targets", unlikely, True)):
            trial = bench.search(chosen, method, lengths=[10], budget=budget, echo=echo)
            print(f"{method}, {name}: {trial}", flush=True)


if __name__ == "__main__":
    typer.run(main)
