"""What int8 loses with LLM.int8's outliers turned off, as a search must have them."""

from pathlib import Path
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from pipeline.pairs.read import read_pairs


def main(
    table: Path,
    models: str = "openai-community/gpt2,EleutherAI/pythia-160m,HuggingFaceTB/SmolLM2-135M",
    states: int = 60,
) -> None:
    """The loss on the tokens of a table's last states, each of which is run alone."""
    texts = [pair.state for pair in read_pairs(table)][-states:]
    for name in models.split(","):
        tokenizer, choices = AutoTokenizer.from_pretrained(name), None
        rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        tokens = torch.cat([ids[0, 1:] for ids in rows])
        for threshold in (None, 6.0, 0.0):
            options: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
            if threshold is not None:
                options["quantization_config"] = BitsAndBytesConfig(
                    load_in_8bit=True, llm_int8_threshold=threshold
                )
            network = AutoModelForCausalLM.from_pretrained(name, **options)
            with torch.no_grad():
                logits = torch.cat([network(ids).logits[0, :-1] for ids in rows])
            choices = logits.argmax(1) if choices is None else choices
            loss = torch.nn.functional.cross_entropy(logits, tokens)
            changed = (logits.argmax(1) != choices).float().mean()
            form = "fp32" if threshold is None else f"int8 at {threshold:g}"
            print(f"{name}, {form}: loss {loss:.3f}; {changed:.1%} of {len(tokens)} choices change")


if __name__ == "__main__":
    typer.run(main)
