"""A report on a million outcome rows: its time, memory and size, and how fast its browser of pairs
answers in Chromium. It needs no model.
"""

import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow as pa
import typer

from benchmarks.chromium import chromium
from pipeline.core.files import StoragePath
from pipeline.store.arm import Arm
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.manifest import Manifest
from pipeline.store.results import Results
from pipeline.store.writer import Writer

LENGTHS = np.array([0, 1, 2, 3, 4, 6, 8, 10])
SHARD = 256
WORDS = pa.array([f" word{number}" for number in range(50_000)])
USES = [
    *(["[name=search]", text] for text in ("w", "word1", "")),
    *(["[name=model]", name] for name in ("large", "")),
    *(["[name=k]", k] for k in ("2", "10")),
    *(["[name=outcome]", outcome] for outcome in ("missed", "")),
    *(["[name=echo]", echo] for echo in ("true", "")),
    *([f"#headings .{column}", None] for column in ("state", "margin")),
]
USE = """async ([selector, value]) => {
    const control = document.querySelector(selector), started = performance.now();
    if (value === null) control.click();
    else Object.assign(control, { value }).dispatchEvent(new Event("input", { bubbles: true }));
    await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    return performance.now() - started;
}"""


def simulated(arm: Arm, size: int, shard: int, rng: np.random.Generator) -> pa.Table:
    """A shard in which every pair has a state of its own, which is the most to resample."""
    pair = np.arange(SHARD).repeat(len(LENGTHS))
    k, least = np.tile(LENGTHS, SHARD), rng.poisson(3, SHARD)[pair]
    states = np.random.default_rng(shard).integers(50_000, size=(SHARD, 32))
    state_ids = [row[: (8, 10, 16, 22, 32)[i % 5]] for i, row in enumerate(states)]
    prompts = pa.array([rng.zipf(1.5, 4) % 50_000 for _ in range(SHARD)]).take(pair)
    tokens = pa.ListArray.from_arrays(prompts.offsets, WORDS.take(prompts.values))
    columns = {
        "pair_id": pair + shard * SHARD,
        "state": pa.array([" ".join(map(str, ids)) for ids in state_ids]).take(pair),
        "state_ids": pa.array(state_ids).take(pair),
        "target": WORDS.take(pair),
        "target_ids": pa.array([row[: 1 + i % 4] for i, row in enumerate(states)]).take(pair),
        "k": k,
        "status": np.where(least <= k, "reached", "not_found"),
        "reached": least <= k,
        "prompt": pa.array(["".join(each) for each in tokens.to_pylist()]),
        "prompt_ids": prompts,
        "prompt_tokens": tokens,
        "prompt_length": np.minimum(least, k),
        "base_rank": (4**least - 1).clip(max=50_000),
        "base_loss": 2.0 * least,
        "echo": pair % 3 > 0,
        "reached_as_text": (pair % 7 > 0) & (least <= k),
        "passes_to_reach": pa.array(2.0**least, mask=least > k),
        **{name: rng.random(len(k)) for name in ("margin", "loss", "passes", "seconds")},
    }
    kind = "embeddings" if arm.method == "soft" else "tokens"
    same = {"model": arm.model, "parameters": size, "precision": "fp16", "method": arm.method}
    columns |= {name: [value] * len(k) for name, value in (same | {"prompt_kind": kind}).items()}
    nothing = pa.nulls(len(k))
    return pa.table({name: columns.get(name, nothing) for name in OUTCOMES.schema.names}).cast(
        OUTCOMES.schema
    )


def answer_times(report: Path) -> tuple[float, list[float]]:
    """In milliseconds: to open the page, and for each use of a filter or a heading."""
    with chromium() as browser:
        page, started = browser.new_page(), perf_counter()
        page.goto(report.as_uri())
        opening = 1000 * (perf_counter() - started)
        print(page.text_content("#pairs .note"), page.text_content("#count"))
        page.locator("#filters").scroll_into_view_if_needed()
        return opening, [page.evaluate(USE, each) for each in USES * 5]


def main(rows: int = 1_000_000) -> None:
    sizes = {"small": 10**8, "large": 10**9}
    shards = -(-rows // (len(sizes) * 3 * SHARD * len(LENGTHS)))
    arms = [
        Arm(
            table="outcomes",
            model=model,
            revision="-",
            precision="fp16",
            method=method,
            settings={},
            defaults={},
            shared={"lengths": LENGTHS[1:].tolist()},
            shards=shards,
            inputs=shards * SHARD,
        )
        for model in sizes
        for method in ("auto", "gcg", "soft")
    ]
    with TemporaryDirectory() as folder:
        writer = Writer(Results(StoragePath.of(folder)), Manifest(arms=tuple(arms)), {})
        writer.register()
        rng = np.random.default_rng(0)
        for arm in arms:
            for shard in range(shards):
                writer.commit(arm, shard, simulated(arm, sizes[arm.model], shard, rng))
        started = perf_counter()
        subprocess.run([sys.executable, "-m", "pipeline", "report", folder], check=True)
        seconds = perf_counter() - started
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # Linux counts in KiB
        size = (report := Path(folder, "report.html")).stat().st_size
        opening, answers = answer_times(report)
    files = len(arms) * shards
    print(f"{files * SHARD * len(LENGTHS):,} rows in {files:,} files: ", end="")
    print(f"{seconds:.0f} s, peak {peak / 1e9:.2f} GB")
    print(f"The page is {size / 1e6:.1f} MB and opens in {opening:.0f} ms.")
    print(f"{len(answers)} filters and sorts: median {np.median(answers):.0f} ms, ", end="")
    print(f"slowest {max(answers):.0f} ms, each until the next frame is drawn.")


if __name__ == "__main__":
    typer.run(main)
