"""How claims are put to the stock model: in one forward, or to `generate`."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from pipeline.core.records import Floats, Tokens, is_soft
from pipeline.models.device import Pending, attention_for_any_shape, download, upload
from pipeline.models.model import Model
from pipeline.verifier.verdict import Replay


def generate(
    model: Model, claims: Sequence[Replay], steps: int, watch: Callable[[Tensor], Tensor]
) -> Tensor:
    """[claims, steps] that it writes, choosing from what `watch` makes of each step's logits.

    `generate` fills in whatever it is not given from the model's own generation config, so a blank
    one stands in for that. The claims' decoders' prefixes are all of one length.
    """
    greedy = GenerationConfig(
        max_new_tokens=steps,
        decoder_start_token_id=next(iter(claims[0].problem.decoder_prefix), None),
        disable_compile=True,
    )
    inputs, watching = inputs_of(model, claims, with_target=False), [lambda _, each: watch(each)]
    with attention_for_any_shape(), patch.object(model.network, "generation_config", greedy):
        written: Tensor = model.network.generate(
            **inputs, generation_config=greedy, logits_processor=watching
        )
    return written[:, -steps:]


@torch.no_grad()
def batch_logits(
    model: Model, claims: Sequence[Replay], reads: Iterable[tuple[int, Sequence[int]]]
) -> Tensor:
    """[reads, vocabulary], from one padded forward. `reads` are claims' indices with positions."""
    inputs = inputs_of(model, claims)
    rows, columns = np.array([(row, at) for row, positions in reads for at in positions]).T
    if "logits_to_keep" in inspect.signature(model.network.forward).parameters:
        kept, columns = np.unique(columns, return_inverse=True)
        inputs["logits_to_keep"] = upload(kept, model.device)
    with attention_for_any_shape():
        # With neither a mask nor a cache, Transformers would stall a GPU to look for packed rows.
        logits: Tensor = model.network(**inputs, use_cache=model.device.type != "cpu").logits
    return logits.flatten(0, 1).index_select(
        0, upload(rows * logits.shape[1] + columns, model.device)
    )


def inputs_of(
    model: Model, claims: Sequence[Replay], *, with_target: bool = True
) -> dict[str, Any]:
    given, written = [], []
    for claim in claims:
        problem, prompt = claim.problem, claim.prompt
        slots = [-1] * len(prompt) if is_soft(prompt) else prompt.tolist()
        shown = problem.target[:-1] if with_target else ()
        given.append([*problem.before, *slots, *problem.after, *(shown if model.causal else ())])
        written.append([*problem.decoder_prefix, *shown])
    (ids, filled), inputs = _padded(given), {}
    if on_the_left := model.causal and not with_target and len(claims) > 1:
        ids, filled = (each[:, ::-1].copy() for each in _padded([row[::-1] for row in given]))
    if on_the_left or not model.causal:  # A causal model cannot see padding on its right.
        inputs["attention_mask"] = mask = upload(filled.astype(np.int64), model.device)
    if not model.causal:
        if with_target:  # Transformers would stall to see whether a 2-D mask hides anything.
            dtype = model.network.dtype
            inputs["attention_mask"] = (1 - mask[:, None, None]).to(dtype) * torch.finfo(dtype).min
        inputs["decoder_input_ids"] = upload(_padded(written)[0], model.device)
    tokens = upload(ids.clip(min=0), model.device)
    if not (soft := [claim.prompt for claim in claims if is_soft(claim.prompt)]):
        return inputs | {"input_ids": tokens}
    embedded = model.network.get_input_embeddings()(tokens)
    vectors = upload(np.concatenate(soft), model.device).to(embedded.dtype)
    embedded.flatten(0, 1).index_copy_(0, upload(np.flatnonzero(ids < 0), model.device), vectors)
    return inputs | {"inputs_embeds": embedded}


def _padded(rows: list[list[int]]) -> tuple[Tokens, Any]:
    width = max(map(len, rows))
    ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int64)
    return ids, np.arange(width) < np.array(list(map(len, rows)))[:, None]


def prompt_reads(model: Model, claim: Replay) -> tuple[range, list[int]]:
    """The positions that predict any of a token prompt, and those tokens."""
    if not model.causal or is_soft(claim.prompt) or not claim.perplexity:
        return range(0), []
    start, opens = len(claim.problem.before), not claim.problem.before
    own = claim.prompt[int(opens) :].tolist()
    return range(start + opens - 1, start + opens - 1 + len(own)), own


def perplexity_of(model: Model, claim: Replay, losses: Floats) -> float | None:
    prompt = claim.prompt
    if not model.causal or not len(prompt) or is_soft(prompt) or not claim.perplexity:
        return None
    opening = 0.0 if claim.problem.before else float(model.opening_loss[int(prompt[0])])
    with np.errstate(over="ignore"):
        return float(np.exp((losses.sum(dtype=np.float64) + opening) / len(prompt)))


def perplexities(model: Model, claims: Sequence[Replay]) -> Pending[list[float | None]]:
    """From a forward of their own, which ends with the prompt, for those that have any to read."""
    reads = [prompt_reads(model, claim) for claim in claims]
    shown = [
        Replay(replace(claim.problem, after=(), target=(0,)), claim.prompt)
        for claim, (_, tokens) in zip(claims, reads, strict=True)
        if tokens
    ]
    losses = torch.zeros(0)
    if shown:
        logits = batch_logits(model, shown, enumerate(at for at, tokens in reads if tokens)).float()
        labels = upload(np.array([token for _, own in reads for token in own]), model.device)
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    wait, ends = download(losses), np.cumsum([len(tokens) for _, tokens in reads])[:-1]
    return lambda: [
        perplexity_of(model, *each) for each in zip(claims, np.split(wait(), ends), strict=True)
    ]
