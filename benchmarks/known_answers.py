"""How often `auto` misses a prompt that is known to exist."""

import numpy as np
import torch
import typer

from benchmarks.bench import Bench
from pipeline.core.records import Pair
from pipeline.pairs.read import read_pairs


def planted(bench: Bench, states: list[list[int]], k: int, count: int) -> list[Pair]:
    """Pairs whose target is the model's choice under a random prompt, and not without one."""
    rng, network = np.random.default_rng(k), bench.model.network

    def choice(ids: list[int]) -> int:
        return int(network(torch.tensor([ids], device=network.device)).logits[0, -1].argmax())

    pairs: list[Pair] = []
    while len(pairs) < count:
        state = states[rng.integers(len(states))]
        target = choice([*rng.choice(bench.model.vocabulary.allowed, k).tolist(), *state])
        if target != choice(state) and all(pair.state_ids != state for pair in pairs):
            pairs.append(Pair(str(len(pairs)), None, None, state, [target]))
    return pairs


def main(table: str, count: int = 30) -> None:
    bench, published = Bench(), read_pairs(table)
    # The table's results only choose the pairs. The search does not see them.
    results = published.table.select(["prompt_length", "prompt_correct"]).to_pylist()
    exact = [
        pair
        for pair, result in zip(published, results, strict=True)
        if int(result["prompt_length"]) <= 1 and result["prompt_correct"] == "True"
    ]
    trial = bench.search(exact, lengths=[1])
    print(f"exact successes at k <= 1: {trial}")
    costs = [row.passes_to_reach for row in trial.rows if row.k and row.passes_to_reach]
    for passes in (50, 100, 200, 500):
        print(f"  within {passes} passes: {sum(cost <= passes for cost in costs)}", flush=True)

    states = [pair.state_ids for pair in published if pair.state_ids and len(pair.state_ids) <= 16]
    for k in (1, 2, 4):
        trial = bench.search(planted(bench, states, k, count), lengths=[k])
        print(f"planted at k = {k}: {trial}", flush=True)


if __name__ == "__main__":
    typer.run(main)
