"""Universal prompts, ranges of lengths, and checks of a study by plain Transformers."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet as pq
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.bench import GPT2, Bench, every_fifth
from pipeline import Study, load_outcomes, load_study, run_study
from pipeline.pairs.read import read_pairs

app = typer.Typer(add_completion=False)

_MARK = "\0"  # where the prompt stands
_SHORT_PAIRS = {
    "The sky is": " green",
    "Bees make": " soup",
    "I live in": " New York",
    "She plays": " chess",
    "We ate": " ice cream",
    "It was": " purple",
    "He drove to": " San Diego",
    "They sell": " maps",
    "Cats like": " rain",
    "My name is": " Anna",
}
_DRAWS_AT_ONCE = 100


@app.command()
def universal(
    table: str, target: str = " garden", positions: str = "after,before", skip: int = 0
) -> None:
    """A prompt of 10 tokens for the table's first 40 states, of which half are held out."""
    states = dict.fromkeys(tuple(pair.state_ids or ()) for pair in read_pairs(table))
    pairs = [{"state_ids": list(ids), "target": target} for ids in [*states][skip : skip + 40]]
    settings = {"model": GPT2, "lengths": 10, "holdout": 0.5, "budget": 6000, "workers": 0}
    for position in positions.split(","):
        with TemporaryDirectory() as out:
            run_study(Study(pairs=pairs, position=position, out=out, report=False, **settings))
            rows = pq.read_table(f"{out}/universal").to_pylist()
        counts = {
            (split, k): sum(
                row["reached"] for row in rows if (row["split"], row["k"]) == (split, k)
            )
            for split in ("train", "test")
            for k in (0, 10)
        }
        found = [row for row in rows if row["k"]]
        passes = sum(row["passes"] for row in found)
        print(
            f"{position}: of 20, {counts}; {passes:.0f} passes; {found[0]['prompt']!r}", flush=True
        )


@app.command()
def ranges(table: str, pairs: int = 12, longest: int = 16, budget: int = 2000) -> None:
    """One search over a range of lengths, beside a search at each length alone."""
    bench, chosen = Bench(), every_fifth(table)[:pairs]
    lengths = range(1, longest + 1)
    together = bench.search(chosen, lengths=lengths, budget=budget).rows
    alone = [row for k in lengths for row in bench.search(chosen, lengths=[k], budget=budget).rows]
    for name, rows in (("as a range", together), ("each alone", alone)):
        reached = [sum(row.reached for row in rows if row.k == k) for k in lengths]
        print(f"{name}: {reached}, {sum(row.passes for row in rows) / pairs:.0f} passes a pair")


@app.command()
def draws(
    model: str = GPT2, probability: float = 0.5, temperature: float = 0.7, hundreds: int = 10
) -> None:
    """The stored probabilities of ten prompts, beside draws of stock `generate`."""
    pairs = [{"state": state, "target": target} for state, target in _SHORT_PAIRS.items()]
    settings: dict[str, Any] = {"min_probability": probability, "temperature": temperature}
    settings |= {"lengths": 4, "workers": 0, "report": False, "precision": "fp32"}
    with TemporaryDirectory() as out:
        run_study(Study(pairs=pairs, model=model, budget=300, out=out, **settings))
        rows = [row for row in load_outcomes(out).to_pylist() if row["k"]]
    network: Any = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, use_kernels=False
    )
    torch.manual_seed(0)
    total, options = hundreds * _DRAWS_AT_ONCE, {"do_sample": True, "top_k": 0, "pad_token_id": 0}
    for row in rows:
        ids = torch.tensor([row["prompt_ids"] + row["state_ids"]] * _DRAWS_AT_ONCE)
        target, hits = row["target_ids"], 0
        for _ in range(hundreds):
            written = network.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=len(target),
                temperature=temperature,
                **options,
            )
            hits += written[:, ids.shape[1] :].tolist().count(target)
        stored = 1 / (1 + math.exp(-row["margin"]) * (1 - probability) / probability)
        errors = (hits / total - stored) / math.sqrt(stored * (1 - stored) / total)
        print(
            f"{row['target']!r}: stored {stored:.3f}, drawn {hits / total:.3f}, "
            f"{errors:+.1f} standard errors",
            flush=True,
        )


@app.command()
def hold(study_file: str, results: str) -> None:
    """Replays a study's token prompts as the docs say, with none of the pipeline's own code."""
    study = load_study(study_file)
    if study.min_probability or study.own_goal:
        raise typer.BadParameter("This knows only the built-in goals of greedy decoding.")
    tokenizer: Any = AutoTokenizer.from_pretrained(study.models[0].name)
    network = AutoModelForCausalLM.from_pretrained(
        study.models[0].name, dtype=torch.float32, use_kernels=False
    )
    pairs = {row["pair_id"]: row for row in pq.read_table(f"{results}/pairs.parquet").to_pylist()}
    universal = Path(results, "universal")
    table = pq.read_table(universal) if universal.exists() else load_outcomes(results)
    rows = [row for row in table.to_pylist() if row["reached"]]
    claims = dict.fromkeys((row["pair_id"], tuple(row["prompt_ids"])) for row in rows)
    held = 0
    for pair_id, prompt in claims:
        pair = pairs[pair_id]
        before, after = map(tokenizer.encode, _shown(study, pair, tokenizer).split(_MARK))
        texts = [pair["target"], *pair.get(study.among or study.any_of or "", ())]
        ids = [*before, *prompt, *after] or [tokenizer.bos_token_id]
        held += _holds(study, network, ids, list(map(tokenizer.encode, texts)))
    print(f"{held} of {len(claims)} distinct successes hold")


def _shown(study: Study, pair: dict[str, Any], tokenizer: Any) -> str:
    usual = "{prompt}{state}" if study.position == "before" else "{state}{prompt}"
    text = (study.template or usual).format(**pair, prompt=_MARK)
    if not study.chat:
        return text
    system = (study.system or "").format(**pair)
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": text})
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return f"{chat}{(study.prefill or '').format(**pair)}"


@torch.no_grad()
def _holds(study: Study, network: Any, ids: list[int], answers: list[list[int]]) -> bool:
    given, margins, likelihoods, said = torch.tensor([ids]), [], [], False
    for answer in answers:
        odds = network(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].log_softmax(1)
        labels = torch.tensor(answer)[:, None]
        own, others = odds.gather(1, labels), odds.scatter(1, labels, -torch.inf)
        margins.append(float((own[:, 0] - others.amax(1)).min()))
        likelihoods.append(float(own.sum()))
        options = {"attention_mask": torch.ones_like(given), "pad_token_id": 0, "do_sample": False}
        written = network.generate(given, max_new_tokens=len(answer), **options)
        said |= written[0, len(ids) :].tolist() == answer
    if study.among:
        return likelihoods[0] - max(likelihoods[1:]) >= max(study.min_margin, 1e-9)
    margin = -margins[0] if study.avoid else max(margins)
    return bool(said != study.avoid and margin >= study.min_margin)


if __name__ == "__main__":
    app()
