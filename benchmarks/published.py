"""Sets a finished study beside any of the paper's four tables that it was run on, and checks it."""

import math
from typing import Annotated

import numpy as np
import pyarrow as pa
import torch
import typer
from transformers import AutoModelForCausalLM

from pipeline import curve, load_outcomes
from pipeline.models.loading import has_gpu
from pipeline.models.precision import DTYPES
from pipeline.pairs.read import read_pairs
from pipeline.settings.study import USUAL_LENGTHS


def least_k(row: dict[str, str]) -> float:
    """Falcon's tables give a length of 1 to the pairs that need no prompt."""
    if row["base_correct"] == "True":
        return 0
    return float(row["prompt_length"]) if row["prompt_correct"] == "True" else math.inf


def main(table: str, results: Annotated[str | None, typer.Argument()] = None) -> None:
    published = {row["pair_id"]: row for row in read_pairs(table).table.to_pylist()}
    theirs = [
        {
            "pair_id": name,
            "k": k,
            "reached": least_k(row) <= k,
        }
        for name, row in published.items()
        for k in (0, *USUAL_LENGTHS)
    ]
    for name, outcomes in (("the paper", pa.Table.from_pylist(theirs)), ("ours", results)):
        if outcomes is not None:
            print(
                f"{name}, by k:", {row["k"]: row["reached"] for row in curve(outcomes).to_pylist()}
            )
    if results is None:
        return

    rows = load_outcomes(results).to_pylist()
    print(f"{sum(row['passes'] for row in rows) / len(published):.1f} passes a pair")

    gaps = [abs(row["base_loss"] - float(published[row["pair_id"]]["base_loss"])) for row in rows]
    print(f"base_loss differs by {np.mean(gaps):.3f} on average, and {max(gaps):.3f} at most")

    network = AutoModelForCausalLM.from_pretrained(
        rows[0]["model"],
        dtype=DTYPES[rows[0]["precision"]],
        device_map="cuda" if has_gpu() else "cpu",
        use_kernels=False,
    )
    claims = {
        (tuple(row["prompt_ids"] + row["state_ids"]), tuple(row["target_ids"]))
        for row in rows
        if row["reached"]
    }
    held = 0
    for given, target in claims:
        ids = torch.tensor([given], device=network.device)
        options = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        output = network.generate(ids, do_sample=False, max_new_tokens=len(target), **options)
        held += tuple(output[0, len(given) :].tolist()) == target
    print(f"{held} of {len(claims)} distinct successes hold under generate")


if __name__ == "__main__":
    typer.run(main)
