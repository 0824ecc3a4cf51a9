"""The independent check of a claim, by the stock Transformers model.

It shares no code with the engine or the methods. What counts is `replay_alone`: the logits that
`generate` chooses from on a batch of one, however it decodes. `replay_batch` checks many claims in
one forward, and so rounds otherwise.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import NO_PROMPT, Floats, Ids, Prompt
from pipeline.goals.problem import Problem
from pipeline.models.device import Pending, download, upload
from pipeline.models.model import Model
from pipeline.verifier.free_text import replay_freely
from pipeline.verifier.stock import (
    batch_logits,
    generate,
    inputs_of,
    perplexities,
    perplexity_of,
    prompt_reads,
)
from pipeline.verifier.verdict import Replay, Verdict, verdict_of, with_perplexity


def replay_alone(model: Model, claim: Replay) -> Pending[Verdict]:
    """It gives a perplexity only where the goal has a limit on it."""
    goal, answers = claim.problem.goal, claim.problem.answers
    perplexity = perplexities(model, [replace(claim, perplexity=False)])
    if goal.horizon_places:
        wait = replay_freely(model, [claim])
    else:
        logits = {start: generated_logits(model, c) for start, c in _sequences(claim).items()}
        labels = [[token for answer in answers for token in answer]]
        judged = _judge(torch.cat([logits[each[:-1]] for each in answers]), [claim], labels)
        wait = lambda: [verdict_of(claim.problem, *judged()[0])]  # noqa: E731
    return lambda: with_perplexity(wait()[0], goal, perplexity()[0])


def passes_of(model: Model, claim: Replay) -> int:
    """`generate` gives no logits at the prompt, so beside it a perplexity takes a pass."""
    wanted = replace(claim, perplexity=False) if claim.alone else claim
    generates = claim.alone or claim.problem.goal.horizon_places
    return claim.problem.passes + bool(generates and prompt_reads(model, wanted)[1])


@torch.no_grad()
def replay_batch(model: Model, claims: Sequence[Replay]) -> Pending[list[Verdict]]:
    """A claim's reads are those of its prompt, and then those of each of its answers."""
    if claims[0].problem.goal.horizon_places:
        written, others = replay_freely(model, claims), perplexities(model, claims)
        goals = [claim.problem.goal for claim in claims]
        return lambda: list(map(with_perplexity, written(), goals, others()))
    sequences: list[Replay] = []
    reads: list[tuple[int, Sequence[int]]] = []  # a sequence, and positions in it
    labels: list[list[int]] = []
    for claim in claims:
        own = _sequences(claim)
        rows = {start: len(sequences) + index for index, start in enumerate(own)}
        positions, tokens = prompt_reads(model, claim)
        reads.append((len(sequences), positions))
        for answer in claim.problem.answers:
            reads.append((rows[answer[:-1]], _target_positions(model, own[answer[:-1]])))
            tokens += answer
        sequences += own.values()
        labels.append(tokens)
    wait = _judge(batch_logits(model, sequences, reads), claims, labels)

    def collect() -> list[Verdict]:
        verdicts = []
        for claim, (part, logits) in zip(claims, wait(), strict=True):
            length = sum(map(len, claim.problem.answers)) + bool(claim.problem.selected)
            perplexity = perplexity_of(model, claim, part[:-length, 0])
            verdict = verdict_of(claim.problem, part[-length:], logits)
            verdicts.append(with_perplexity(verdict, claim.problem.goal, perplexity))
        return verdicts

    return collect


@torch.no_grad()
def write_batch(model: Model, problems: Sequence[Problem]) -> tuple[Tensor, Tensor]:
    """[problems, tokens] that `generate` writes with no prompt, and the logits of the last.

    The problems' targets, and their decoders' prefixes, are all of one length.
    """
    last: dict[str, Tensor] = {}

    def keep(scores: Tensor) -> Tensor:
        last["logits"] = scores
        return scores

    claims = [Replay(problem, NO_PROMPT) for problem in problems]
    return generate(model, claims, len(problems[0].target), keep), last["logits"]


@torch.no_grad()
def generated_logits(model: Model, claim: Replay) -> Tensor:
    """[target length, vocabulary]: what `generate` chooses from, while it writes the target."""
    steps, logits = iter(upload(np.array(claim.problem.target)[:, None], model.device)), []

    def write_target(scores: Tensor) -> Tensor:
        logits.append(scores)
        return torch.full_like(scores, -torch.inf).index_fill_(1, next(steps), 0)

    generate(model, [claim], len(claim.problem.target), write_target)
    return torch.cat(logits)


def target_logits(model: Model, claims: Sequence[Replay]) -> Tensor:
    """[the targets' tokens, vocabulary], from one padded forward."""
    return batch_logits(model, claims, enumerate(_target_positions(model, c) for c in claims))


@torch.no_grad()
def forward(model: Model, problem: Problem, prompt: Prompt) -> Tensor:
    """[positions, vocabulary] logits. The last ones are those of the target's tokens."""
    inputs = inputs_of(model, [Replay(problem, prompt)])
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


def _judge(
    logits: Tensor, claims: Sequence[Replay], labels: list[list[int]]
) -> Pending[list[tuple[Floats, Floats | None]]]:
    """For each claim, a row for each of its labels, and any logits that its goal reads."""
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
    shown = {}
    for index, problem in enumerate(claim.problem for claim in claims):
        first = int(ends[index]) - sum(map(len, problem.answers))
        if problem.goal.reads_logits:
            shown[index] = download(logits[first : first + len(problem.target)].clone())
        if problem.selected:
            parts[index] = np.append(parts[index], ends[-1] + len(judged) - 1)
            judged.append(_judge_selected(logits[first], problem.selected))
    wait = download(torch.cat(judged) if len(judged) > 1 else judged[0])
    return lambda: [
        (wait()[part], shown[n]() if n in shown else None) for n, part in enumerate(parts)
    ]


def _judge_selected(logits: Tensor, selected: Ids) -> Tensor:
    """[1, 5]: a row for the selected tokens as one. Its choice is the likeliest of them."""
    tokens = upload(np.array(selected), logits.device)
    own = logits.log_softmax(0).index_select(0, tokens).logsumexp(0, keepdim=True)
    best, place = logits.index_select(0, tokens).topk(1)
    lead, rank = best - logits.index_fill(0, tokens, -torch.inf).amax(), (logits > best).sum()
    return torch.cat([-own, lead, rank[None], tokens[place], own])[None]
