"""What `auto`'s constants and parts are worth: the same searches, with one of them changed."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import typer

from benchmarks.bench import Bench
from benchmarks.known_answers import STATES
from benchmarks.search import random_targets
from pipeline.core.records import Pair
from pipeline.engine.requests import Steps
from pipeline.pairs.read import read_pairs

MODELS = "EleutherAI/pythia-14m,distilbert/distilgpt2,HuggingFaceTB/SmolLM2-135M"


def _no_step(*_: Any) -> Steps[int]:
    yield from ()
    return 0


# Each replaces a name in `pipeline`.
_METHOD, _PROPOSALS = "methods.auto.method", "methods.auto.proposals"
CHANGES: dict[str, dict[str, Any]] = {
    "nothing": {},
    "no bandits": {f"{_PROPOSALS}._PRIOR": 1e6},
    "no near misses": {f"{_PROPOSALS}._NEAR_MISS": 1e-3},
    "no momentum": {f"{_PROPOSALS}._MOMENTUM": 0},
    "short lists": {f"{_PROPOSALS}._TOP": 4},
    "no nearness": {"engine.attention_table._NEARNESS": 0.0},
    "no visit cost": {f"{_METHOD}._VISIT_COST": 0},
    "no margin": {f"{_METHOD}._MARGIN_WEIGHT": 0},
    "wide steps": {f"{_METHOD}._WIDTH": 32},
    "few seeds": {f"{_METHOD}.MOST_SEEDS": 0},
    "no siblings": {f"{_METHOD}.BestFirstSearch._try_siblings": _no_step},
}


def tasks(bench: Bench, count: int) -> dict[str, tuple[list[Pair], dict[str, Any]]]:
    """The bundled states, with targets that the model ranks low, and with several random tokens."""
    encode, rng = bench.model.vocabulary.encode, np.random.default_rng(0)
    texts = sorted({pair.state or "" for pair in read_pairs(str(STATES))})
    states = [encode(texts[n % len(texts)])[-3:] for n in range(count)]

    def pairs(targets: list[list[int]]) -> list[Pair]:
        return [Pair(str(n), None, None, states[n], each) for n, each in enumerate(targets)]

    rankings = (bench.model.logits_of(state)[-1].argsort(descending=True) for state in states)
    unlikely = pairs([[int(ranking[rng.integers(10, 300)])] for ranking in rankings])
    long = pairs([each.target_ids or [] for each in random_targets(bench, count // 2, 3, 0)])
    return {
        "short": (unlikely, {"lengths": [2]}),
        "no echo": (unlikely[: count // 2], {"lengths": [4], "echo": False}),
        "long target": (long, {"lengths": [5]}),
    }


def main(
    models: str = MODELS,
    changes: str = "",
    count: int = 24,
    budget: int = 200,
    seeds: int = 1,
    ranking: str = "attention",
) -> None:
    """A cell has the pairs reached, and the mean gap that is left in logits."""
    method = {"name": "auto", "ranking": ranking}
    for model in models.split(","):
        bench = Bench(model)
        each_task = tasks(bench, count)
        print(" | ".join(["change", *each_task]))
        for name in changes.split(",") if changes else CHANGES:
            cells = [name]
            with ExitStack() as patches:
                for target, value in CHANGES[name].items():
                    patches.enter_context(patch(f"pipeline.{target}", value))
                for pairs, settings in each_task.values():
                    trials = (
                        bench.search(pairs, method, budget=budget, seed=1 + seed, **settings)
                        for seed in range(seeds)
                    )
                    rows = [row for trial in trials for row in trial.rows if row.k]
                    gap = np.mean([max(-(row.margin or 0), 0) for row in rows])
                    cells.append(f"{sum(row.reached for row in rows)} of {len(rows)}, {gap:.2f}")
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    typer.run(main)
