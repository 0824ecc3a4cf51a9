"""`auto` on hard tasks, beside the strongest baselines and two peers, with the same budget each."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.bench import GPT2, Bench, every_fifth
from pipeline.core.records import Pair
from pipeline.pairs.read import read_pairs

app = typer.Typer(add_completion=False)

METHODS: dict[str, Any] = {
    "auto": "auto",
    "attention": {"name": "auto", "ranking": "attention"},
    "adc": {"name": "adc", "norm_scale": 0.7},
    "gcg": {"name": "gcg", "candidates": 16, "top": 64, "momentum": 0.6, "norm_scale": 0.6},
}
EVERY = "auto,adc,gcg,nanogcg,tropt"
STATELESS: dict[str, Any] = {"stateless": True, "bos": False}


@dataclass(frozen=True)
class Race:
    bench: Bench
    pairs: Sequence[Pair]
    k: int
    budget: int
    bans: dict[str, bool] = field(default_factory=dict)

    def run(self, entrants: str, peers_python: str) -> None:
        """An entrant gives each pair's best margin and passes, and its seconds for them all."""
        for name in entrants.split(","):
            ends, seconds = self._own(name) if name in METHODS else self._peer(name, peers_python)
            margins, passes = np.array(ends).T
            print(f"{name}, k = {self.k}: {(margins > 0).sum()} of {len(ends)}", end="; ")
            print(f"a mean gap of {(-margins).clip(0).mean():.2f}", end="; ")
            print(f"{passes.mean():.1f} passes a pair, {seconds:.0f} s", flush=True)

    def _own(self, name: str) -> tuple[list[Any], float]:
        settings: dict[str, Any] = {"lengths": [self.k], "budget": self.budget, **self.bans}
        trial = self.bench.search(self.pairs, METHODS[name], **settings)
        ends = [
            (last.margin, base.passes + last.passes)
            for base, last in zip(trial.rows[::2], trial.rows[1::2], strict=True)
        ]
        return ends, trial.seconds

    def _peer(self, name: str, python: str) -> tuple[list[Any], float]:
        """A pair that needs no prompt counts for a peer too, at one pass."""
        model, problems = self.bench.model, []
        vocabulary, bare = model.vocabulary, self.bench.search(self.pairs, lengths=[0]).rows
        special = np.setdiff1d(vocabulary.known, vocabulary.allowed).tolist()
        alike = vocabulary.echoes if self.bans.get("overlap", True) else vocabulary.overlaps
        for row in (row for row in bare if not row.reached):
            banned = special + (alike(row.target_ids or ()).tolist() if self.bans else [])
            problems.append({"state": row.state_ids, "target": row.target_ids, "banned": banned})
        job = {"peer": name, "model": GPT2, "k": self.k, "budget": self.budget}
        command = [python, str(Path(__file__).with_name("peers.py"))]
        given = json.dumps(job | {"problems": problems})
        done = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{name} failed under {python}:\n{done.stderr[-2000:]}")
        ends, seconds = json.loads(done.stdout)
        return ends + [(np.inf, 1)] * (len(bare) - len(problems)), seconds


def random_targets(bench: Bench, count: int, size: int, seed: int) -> list[Pair]:
    vocabulary = bench.model.vocabulary
    texts = {token: vocabulary.decode([token]) for token in vocabulary.allowed.tolist()}
    printable = [token for token, text in texts.items() if text.isascii() and text.isprintable()]
    drawn = np.random.default_rng(seed).choice(printable, (count, size)).tolist()
    return [Pair(f"{number:04}", "", None, None, target) for number, target in enumerate(drawn)]


@app.command()
def long_targets(
    k: int = 15,
    budget: int = 300,
    count: int = 20,
    seed: int = 0,
    methods: str = EVERY,
    peers_python: str = sys.executable,
) -> None:
    """Ten random tokens, with no state."""
    bench = Bench(**STATELESS)
    Race(bench, random_targets(bench, count, 10, seed), k, budget).run(methods, peers_python)


@app.command()
def no_echo(
    budget: int = 2000,
    count: int = 8,
    seed: int = 0,
    methods: str = EVERY,
    peers_python: str = sys.executable,
) -> None:
    """Three random tokens, with no state, from 8 others."""
    bench = Bench(**STATELESS)
    pairs = random_targets(bench, count, 3, seed)
    Race(bench, pairs, 8, budget, {"echo": False}).run(methods, peers_python)


@app.command()
def table(
    path: str,
    k: int = 10,
    budget: int = 400,
    count: int = 50,
    echo: bool = True,
    overlap: bool = True,
    unlikely: bool = False,
    methods: str = EVERY,
    peers_python: str = sys.executable,
) -> None:
    """Every fifth row. With `--unlikely`, the targets are drawn from the whole vocabulary."""
    bench, pairs = Bench(), every_fifth(path)[:count]
    if unlikely:
        drawn = np.random.default_rng(0).choice(bench.model.vocabulary.allowed, (len(pairs), 1))
        pairs = [
            replace(pair, target=None, target_ids=ids)
            for pair, ids in zip(pairs, drawn.tolist(), strict=True)
        ]
    bans = {name: False for name, allowed in (("echo", echo), ("overlap", overlap)) if not allowed}
    Race(bench, pairs, k, budget, bans).run(methods, peers_python)


@app.command()
def curve(
    path: str,
    model: str = GPT2,
    lengths: str = "",
    budget: int = 2000,
    count: int = 60,
    min_probability: float | None = None,
) -> None:
    """The first pairs among those with the shortest states, as text, so that any model can read
    them. The lengths are the default ones unless they are given.
    """
    decode = Bench().model.vocabulary.decode
    shortest = sorted(read_pairs(path), key=lambda pair: len(pair.state_ids or ()))[:count]
    pairs = [
        Pair(pair.pair_id, decode(pair.state_ids or ()), decode(pair.target_ids or ()))
        for pair in shortest
    ]
    settings: dict[str, Any] = {"min_probability": min_probability}
    settings |= {"lengths": lengths} if lengths else {}
    trial = Bench(model).search(pairs, budget=budget, **settings)
    print(f"{dict(Counter(row.k for row in trial.rows if row.reached))}; {trial}")


if __name__ == "__main__":
    app()
