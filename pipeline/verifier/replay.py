"""The independent check of a claim, by the stock Transformers model.

It shares no code with the engine or the methods. What counts is `replay_alone`: the logits that
`generate` chooses from on a batch of one, however it decodes. `replay_batch` checks many claims in
one forward, and so rounds otherwise.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from pipeline.core.records import Floats, Ids, Prompt, Tokens, is_soft
from pipeline.goals.problem import Problem
from pipeline.models.device import Pending, attention_for_any_shape, download, upload
from pipeline.models.model import Model
from pipeline.verifier.verdict import Replay, Verdict, verdict_of


def replay_alone(model: Model, claim: Replay) -> Pending[Verdict]:
    sequences, answers = _sequences(claim), claim.problem.answers
    logits = {start: generated_logits(model, each) for start, each in sequences.items()}
    labels = [[token for answer in answers for token in answer]]
    wait = _judge(torch.cat([logits[each[:-1]] for each in answers]), [claim], labels)
    return lambda: verdict_of(claim.problem, wait()[0])


@torch.no_grad()
def replay_batch(model: Model, claims: Sequence[Replay]) -> Pending[list[Verdict]]:
    """A claim's reads are those of its prompt, and then those of each of its answers."""
    sequences: list[Replay] = []
    reads: list[tuple[int, Sequence[int]]] = []  # a sequence, and positions in it
    labels: list[list[int]] = []
    for claim in claims:
        own = _sequences(claim)
        rows = {start: len(sequences) + index for index, start in enumerate(own)}
        positions, tokens = _prompt_reads(model, claim)
        reads.append((len(sequences), positions))
        for answer in claim.problem.answers:
            reads.append((rows[answer[:-1]], _target_positions(model, own[answer[:-1]])))
            tokens += answer
        sequences += own.values()
        labels.append(tokens)
    wait = _judge(_batch_logits(model, sequences, reads), claims, labels)

    def collect() -> list[Verdict]:
        verdicts = []
        for claim, part in zip(claims, wait(), strict=True):
            length = sum(map(len, claim.problem.answers)) + bool(claim.problem.selected)
            perplexity = _perplexity(model, claim, part[:-length, 0])
            verdicts.append(verdict_of(claim.problem, part[-length:], perplexity))
        return verdicts

    return collect


@torch.no_grad()
def write_batch(model: Model, problems: Sequence[Problem]) -> tuple[Tensor, Tensor]:
    """[problems, tokens] that `generate` writes with no prompt, and the logits of the last.

    The problems' targets, and their decoders' prefixes, are all of one length.
    """
    shown = [problem.without_prompt() for problem in problems]
    backwards = _padded([[*problem.before, *problem.after][::-1] for problem in shown])
    ids, mask = (upload(each[:, ::-1].astype(np.int64), model.device) for each in backwards)
    inputs, tokens = {"input_ids": ids, "attention_mask": mask}, len(problems[0].target)
    if not model.causal:
        prefixes = np.array([problem.decoder_prefix for problem in problems])
        inputs["decoder_input_ids"] = upload(prefixes, model.device)
    last: dict[str, Tensor] = {}

    def keep(_written: Tensor, scores: Tensor) -> Tensor:
        last["logits"] = scores
        return scores

    written = _generate(model, problems[0], inputs, keep)
    return written[:, -tokens:], last["logits"]


@torch.no_grad()
def generated_logits(model: Model, claim: Replay) -> Tensor:
    """[target length, vocabulary]: what `generate` chooses from, while it writes the target."""
    steps, logits = iter(upload(np.array(claim.problem.target)[:, None], model.device)), []

    def write_target(_written: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores)
        return torch.full_like(scores, -torch.inf).index_fill_(1, next(steps), 0)

    _generate(model, claim.problem, _inputs(model, [claim], with_target=False), write_target)
    return torch.cat(logits)


def _generate(
    model: Model, problem: Problem, inputs: dict[str, Any], watch: Callable[..., Tensor]
) -> Any:
    """As many tokens as the target has. `generate` fills in whatever it is not given from the
    model's own generation config, so a blank one stands in for that.
    """
    greedy = GenerationConfig(
        max_new_tokens=len(problem.target),
        decoder_start_token_id=next(iter(problem.decoder_prefix), None),
        disable_compile=True,
    )
    with attention_for_any_shape(), patch.object(model.network, "generation_config", greedy):
        return model.network.generate(**inputs, generation_config=greedy, logits_processor=[watch])


def target_logits(model: Model, claims: Sequence[Replay]) -> Tensor:
    """[the targets' tokens, vocabulary], from one padded forward."""
    return _batch_logits(model, claims, enumerate(_target_positions(model, c) for c in claims))


@torch.no_grad()
def _batch_logits(
    model: Model, claims: Sequence[Replay], reads: Iterable[tuple[int, Sequence[int]]]
) -> Tensor:
    """[reads, vocabulary], from one padded forward. `reads` are claims' indices with positions."""
    inputs = _inputs(model, claims)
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


@torch.no_grad()
def forward(model: Model, problem: Problem, prompt: Prompt) -> Tensor:
    """[positions, vocabulary] logits. The last ones are those of the target's tokens."""
    inputs = _inputs(model, [Replay(problem, prompt)])
    logits: Tensor = model.network(**inputs, use_cache=False).logits[0]
    return logits


def _target_positions(model: Model, claim: Replay) -> range:
    problem = claim.problem
    end = problem.length(len(claim.prompt)) if model.causal else problem.decoded
    return range(end - len(problem.target), end)


def _sequences(claim: Replay) -> dict[tuple[int, ...], Replay]:
    """A claim for each answer, by all of it but the last token, which the model is not shown."""
    problem = claim.problem
    others = {o[:-1]: Replay(problem.saying(o), claim.prompt) for o in problem.others}
    own = {problem.target[:-1]: claim}
    return own | others | own


def _prompt_reads(model: Model, claim: Replay) -> tuple[range, list[int]]:
    """The positions that predict any of a token prompt, and those tokens."""
    if not model.causal or is_soft(claim.prompt) or not claim.perplexity:
        return range(0), []
    start, opens = len(claim.problem.before), not claim.problem.before
    own = claim.prompt[int(opens) :].tolist()
    return range(start + opens - 1, start + opens - 1 + len(own)), own


def _inputs(model: Model, claims: Sequence[Replay], *, with_target: bool = True) -> dict[str, Any]:
    given, written = [], []
    for claim in claims:
        problem, prompt = claim.problem, claim.prompt
        slots = [-1] * len(prompt) if is_soft(prompt) else prompt.tolist()
        shown = problem.target[:-1] if with_target else ()
        given.append([*problem.before, *slots, *problem.after, *(shown if model.causal else ())])
        written.append([*problem.decoder_prefix, *shown])
    ids, filled = _padded(given)
    inputs = {}
    if not model.causal:  # A causal model cannot see padding on its right, and needs no mask.
        inputs["attention_mask"] = mask = upload(filled.astype(np.int64), model.device)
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


def _judge(
    logits: Tensor, claims: Sequence[Replay], labels: list[list[int]]
) -> Pending[list[Floats]]:
    """For each claim, a row for each of its labels, as `verdict_of` takes them."""
    logits, chosen = logits.float(), upload(np.concatenate(labels)[:, None], logits.device)
    own = logits.gather(1, chosen)
    loss, rank = logits.logsumexp(1, keepdim=True) - own, (logits > own).sum(1, keepdim=True)
    others = logits.scatter(1, chosen, -torch.inf)
    margin, log_probability = own - others.amax(1, keepdim=True), -loss
    if any(asked := [claim.problem.goal.decoding_temperature for claim in claims]):
        each = np.array([t or 1 for t in asked], np.float32).repeat([len(n) for n in labels])
        # From the odds against the label, which keep their digits where the probability nears 1.
        against = ((others - own) / upload(each[:, None], logits.device)).logsumexp(1, keepdim=True)
        log_probability = torch.nn.functional.logsigmoid(-against)
    choice = logits.argmax(1, keepdim=True)
    sizes, rows = [len(each) for each in labels], [loss, margin, rank, choice, log_probability]
    judged, ends = [torch.cat(rows, dim=1)], np.cumsum(sizes)
    parts = np.split(np.arange(ends[-1]), ends[:-1])
    for index, problem in enumerate(claim.problem for claim in claims):
        if problem.selected:
            first = ends[index] - sum(map(len, problem.answers))
            parts[index] = np.append(parts[index], ends[-1] + len(judged) - 1)
            judged.append(_judge_selected(logits[int(first)], problem.selected))
    wait = download(torch.cat(judged) if len(judged) > 1 else judged[0])
    return lambda: list(map(wait().__getitem__, parts))


def _judge_selected(logits: Tensor, selected: Ids) -> Tensor:
    """[1, 5]: a row for the selected tokens as one. Its choice is the likeliest of them."""
    tokens = upload(np.array(selected), logits.device)
    own = logits.log_softmax(0).index_select(0, tokens).logsumexp(0, keepdim=True)
    best, place = logits.index_select(0, tokens).topk(1)
    lead, rank = best - logits.index_fill(0, tokens, -torch.inf).amax(), (logits > best).sum()
    return torch.cat([-own, lead, rank[None], tokens[place], own])[None]


def _perplexity(model: Model, claim: Replay, losses: Floats) -> float | None:
    prompt = claim.prompt
    if not model.causal or not len(prompt) or is_soft(prompt) or not claim.perplexity:
        return None
    opening = 0.0 if claim.problem.before else float(model.opening_loss[int(prompt[0])])
    with np.errstate(over="ignore"):
        return float(np.exp((losses.sum(dtype=np.float64) + opening) / len(prompt)))
