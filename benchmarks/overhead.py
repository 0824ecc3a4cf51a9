"""The share of a whole study's search time that is spent inside the model."""

from collections import Counter
from contextlib import ExitStack
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
import typer
from transformers import GPT2LMHeadModel

from benchmarks.bench import Bench, every_fifth
from pipeline.engine.embeddings import Embeddings

STOPWATCHES = {
    "the network's forwards": (GPT2LMHeadModel, "__call__"),
    "its backwards": (torch.autograd, "grad"),
    "ranking tokens by their embeddings": (Embeddings, "nearest"),
}


def main(table: str, echo: bool = True) -> None:
    bench = Bench()
    spent: Counter[str] = Counter()

    def timed(name: str, work: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            started = perf_counter()
            result = work(*arguments, **options)
            if bench.model.device.type == "cuda":
                torch.cuda.synchronize()
            spent[name] += round((perf_counter() - started) * 1e6)
            return result

        return wrapper

    with ExitStack() as stack:
        for name, (owner, method) in STOPWATCHES.items():
            stack.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        trial = bench.search(every_fifth(table), echo=echo)
    print(trial)
    for name, microseconds in spent.items():
        print(f"{name}: {microseconds / 1e6 / trial.seconds:.1%}")


if __name__ == "__main__":
    typer.run(main)
