"""Sets a finished gpt2 study beside the published table that it was run on, and checks it."""

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM

from pipeline import load_outcomes
from pipeline.pairs.read import read_pairs


def main(table: str, results: str) -> None:
    published = {row["pair_id"]: row for row in read_pairs(table).table.to_pylist()}
    rows = load_outcomes(results).to_pylist()
    lengths = [int(r["prompt_length"]) for r in published.values() if r["prompt_correct"] == "True"]
    for k in sorted({row["k"] for row in rows}):
        ours = sum(row["reached"] for row in rows if row["k"] == k)
        print(f"k = {k}: {ours} reached; the paper {sum(length <= k for length in lengths)}")
    print(f"{sum(row['passes'] for row in rows) / len(published):.1f} passes a pair")

    gaps = [abs(row["base_loss"] - float(published[row["pair_id"]]["base_loss"])) for row in rows]
    print(f"base_loss differs by {np.mean(gaps):.3f} on average, and {max(gaps):.3f} at most")

    network = AutoModelForCausalLM.from_pretrained(rows[0]["model"], dtype=torch.float32)
    claims = {
        (tuple(row["prompt_ids"] + row["state_ids"]), tuple(row["target_ids"]))
        for row in rows
        if row["reached"]
    }
    held = 0
    for given, target in claims:
        ids = torch.tensor([given])
        options = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        output = network.generate(ids, do_sample=False, max_new_tokens=len(target), **options)
        held += tuple(output[0, len(given) :].tolist()) == target
    print(f"{held} of {len(claims)} distinct successes hold under generate")


if __name__ == "__main__":
    typer.run(main)
