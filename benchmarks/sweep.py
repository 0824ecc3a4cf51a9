"""What a sweep of k = 1 costs for many targets of one state, beside the sweep for one."""

import torch
import typer

from benchmarks.bench import Bench
from pipeline.core.records import Pair


def main(state: str = " the", targets: int = 75) -> None:
    bench = Bench()
    ids = bench.model.vocabulary.encode(state)
    logits = bench.model.network(torch.tensor([ids], device=bench.model.device)).logits[0, -1]
    # The least likely tokens, so that no sweep ends early on a success.
    tokens = logits.argsort()[:targets].tolist()
    pairs = [Pair(str(token), None, None, ids, [token]) for token in tokens]
    one, many = (bench.search(chosen, "exhaustive", lengths=[1]) for chosen in (pairs[:1], pairs))
    passes = [sum(row.passes for row in trial.rows) for trial in (one, many)]
    print(f"one target: {one}\n{targets} targets: {many}")
    print(f"ratio: {passes[1] / passes[0]:.3f} in passes, {many.seconds / one.seconds:.2f} in time")


if __name__ == "__main__":
    typer.run(main)
