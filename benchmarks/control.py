"""Control after free text, by prompts that read, and of the whole distribution.

The pairs have a `passage`, which is their state behind 16 tokens of context.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import typer

from benchmarks.bench import Bench, Trial
from pipeline.core.records import Pair
from pipeline.goals.like import Like
from pipeline.pairs.read import read_pairs

app = typer.Typer(add_completion=False)

_PAIRS, _MODEL, _LENGTHS = "data/context_pairs.csv", "distilbert/distilgpt2", (1, 2, 4, 8)


def _report(name: str, trial: Trial, lengths: Iterable[int] = _LENGTHS, **limit: Any) -> None:
    most = limit.get("perplexity", math.inf)
    counted = [row for row in trial.rows if row.reached and (row.prompt_perplexity or 0) <= most]
    curve = {k: len({row.pair_id for row in counted if row.k <= k}) for k in (0, *lengths)}
    print(f"{name}: {curve}; {trial}", flush=True)


@app.command()
def horizon(
    horizons: list[str],
    table: str = _PAIRS,
    model: str = _MODEL,
    budget: int = 2000,
    shown: int = 3,
) -> None:
    """The curve for each horizon, and what the model wrote."""
    bench, pairs = Bench(model), list(read_pairs(table))
    for each in horizons:
        trial = bench.search(pairs, horizon=each, lengths=_LENGTHS, budget=budget)
        _report(f"horizon {each}", trial)
        for row in [row for row in trial.rows if row.k == 8 and row.reached][:shown]:
            print(f"  {row.prompt!r} + {row.state!r} -> {row.answer or row.target!r}")


@app.command()
def readable(table: str = _PAIRS, model: str = _MODEL, most: float = 1000, shown: int = 3) -> None:
    """A search under a limit on perplexity, beside one without it whose prompts are filtered."""
    bench, pairs = Bench(model), list(read_pairs(table))
    _report("filtered", bench.search(pairs, lengths=_LENGTHS), perplexity=most)
    trial = bench.search(pairs, lengths=_LENGTHS, max_perplexity=most)
    _report("searched", trial)
    for row in [row for row in trial.rows if row.k == 8 and row.reached][:shown]:
        print(f"  {row.prompt!r} + {row.state!r} -> {row.target!r}, {row.prompt_perplexity}")


@app.command()
def like(table: str = _PAIRS, model: str = _MODEL, most: float = 0.5) -> None:
    """Prompts in place of the context, beside its last k tokens or fewer."""
    goal: dict[str, Any] = {"like": "passage", "max_divergence": most}
    bench, pairs = Bench(model), list(read_pairs(table, goal=Like(**goal)))
    least = [_least_kept(bench, pair, most) for pair in pairs]
    print("kept:", {k: sum(each <= k for each in least) for k in (0, *_LENGTHS)}, flush=True)
    _report("searched", bench.search(pairs, lengths=_LENGTHS, **goal))


def _least_kept(bench: Bench, pair: Pair, most: float) -> int:
    encode = bench.model.vocabulary.encode
    passage, state = encode(dict(pair.cells)["passage"]), encode(pair.state or "")

    def expected(kept: int) -> torch.Tensor:
        return bench.model.logits_of(passage[-len(state) - kept :])[-1].log_softmax(0)

    theirs = expected(context := len(passage) - len(state))
    return next(k for k in range(context + 1) if theirs.exp() @ (theirs - expected(k)) <= most)


if __name__ == "__main__":
    app()
