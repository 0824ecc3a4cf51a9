"""How often `auto` misses a prompt that is known to exist.

`sweep` makes such pairs, which takes minutes for each state. benchmarks/known/ keeps some.
"""

import csv
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.bench import Bench, Trial
from pipeline.core.records import NO_PROMPT, Pair, Tokens
from pipeline.engine.requests import Score, Scores, Steps
from pipeline.goals.problem import Problem
from pipeline.models.describe import describe
from pipeline.pairs.read import read_pairs
from pipeline.search.prompts import SWEEP_CHUNK, numbered_prompts
from pipeline.settings.study import Study

app = typer.Typer(add_completion=False)

KNOWN = Path(__file__).with_name("known")
STATES = Path(__file__).parents[1] / "data" / "sample_pairs.csv"
_SURE_MARGIN = 0.02
_FEW_TOKENS = 300


def bench_for(model: str, k: int) -> Bench:
    """Beyond k = 1, prompts are held to seeded common words that make about 300 tokens."""
    if k == 1:
        return Bench(model)
    vocabulary = describe(Study(pairs="-", models=model).models[0]).vocabulary
    texts = (vocabulary.decode([token]) for token in vocabulary.allowed[:10_000].tolist())
    common = sorted({text[1:] for text in texts if text[0] == " " and text[1:].isalpha()})
    words = np.random.default_rng(0).permutation(common).tolist()
    count = next(n for n in range(len(words)) if len(vocabulary.spelling(words[:n])) >= _FEW_TOKENS)
    return Bench(model, vocabulary=words[:count])


def known_pairs(bench: Bench, state: str, k: int, most: int) -> list[dict[str, Any]]:
    """A seeded sample of the tokens that some prompt, and not the state alone, brings about."""

    def scores(prompts: Tokens, target: int = 0, *, screening: bool = False) -> Scores:
        def steps() -> Steps[Scores]:
            request = Score(Problem((), ids, (target,)), prompts, screening=screening)
            answer: Scores = (yield request).answer
            return answer

        found: Scores = bench.runtime.run(steps())
        return found

    vocabulary = bench.model.vocabulary
    allowed, ids = vocabulary.allowed, tuple(vocabulary.encode(state))
    prompts = numbered_prompts(allowed, k, 0, len(allowed) ** k)
    chunks = np.split(prompts, range(SWEEP_CHUNK, len(prompts), SWEEP_CHUNK))
    said = np.concatenate([scores(chunk, screening=True).top_token for chunk in chunks])
    unwanted = [*scores(NO_PROMPT[None]).top_token, *vocabulary.tokenizer.all_special_ids]
    rows = []
    for target in np.random.default_rng(0).permutation(np.setdiff1d(said, unwanted)).tolist():
        hits = prompts[said == target]
        margins = scores(hits[:32], target).margin
        if margins.max() > _SURE_MARGIN:
            witness = hits[margins.argmax()].tolist()
            rows.append([list(ids), [target], witness, len(hits)])
        if len(rows) == most:
            break
    columns = "state_ids", "target_ids", "witness_ids", "hits"
    return [dict(zip(columns, row, strict=True)) for row in rows]


@app.command()
def sweep(model: str, out: Path, k: int = 1, first: int = 0, last: int = 5, most: int = 15) -> None:
    """Tries every prompt of k tokens on some bundled states, and adds their pairs to OUT."""
    bench = bench_for(model, k)
    states = sorted({pair.state or "" for pair in read_pairs(str(STATES))})
    for state in np.random.default_rng(0).permutation(states).tolist()[first : last + 1]:
        rows = known_pairs(bench, state, k, most)
        with out.open("a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerows([*rows[: not file.tell()], *(row.values() for row in rows)])
        print(f"{state!r}: {len(rows)} pairs", flush=True)


def missed(trial: Trial, k: int) -> int:
    return Counter(row.reached for row in trial.rows if row.k == k)[False]


@app.command()
def misses(model: str, pairs: str, k: int = 1, budgets: str = "2000", apart: bool = False) -> None:
    """With the default lengths. With `--apart`, each pair is as its state's only target."""
    bench, known = bench_for(model, k), list[Pair](read_pairs(pairs))
    for budget in map(int, budgets.split(",")):
        trial = bench.search(known, apart=apart, budget=budget)
        print(f"budget {budget}: {missed(trial, k)} missed at k = {k}; {trial}", flush=True)


if __name__ == "__main__":
    app()
