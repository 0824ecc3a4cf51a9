"""From logits to each candidate's loss and margin, without leaving the device.

A continuation is one candidate prompt followed by one answer. `measure` says how each fares, and
the goal then weighs a candidate's continuations.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Floats, Tokens
from pipeline.engine.requests import Score, Scores
from pipeline.engine.sequences import Labels, Sequences
from pipeline.goals.goal import Goal, ScoredAnswers, softplus
from pipeline.goals.problem import Problem
from pipeline.models.device import upload

# The columns of `measure`: the objective at the answer, the prompt's mean cross-entropy, the
# answer's log-likelihood at the goal's temperature, the least margin of its tokens, the first
# choice where it begins and its lead over the second, and how many of its tokens are not the first.
FIT, FLUENCY, LIKELIHOOD, MARGIN, TOP_TOKEN, LEAD, WRONG = range(7)
# If any goal selects tokens, the fit, likelihood and margin of those follow.
_OF_ANSWER, _OF_SELECTED = (FIT, LIKELIHOOD, MARGIN), (7, 8, 9)
_AMPLE_MARGIN = 1.0  # beyond which the margin loss asks no more of a position
# A limit on perplexity adds to the loss, by so much for each nat that a prompt is over it. The term
# bends over so many nats, so that a prompt near the limit already feels it.
_LIMIT_WEIGHT, _LIMIT_BEND = 2.0, 0.25


class Measured(NamedTuple):
    """Of one batch."""

    measures: Tensor
    # If any goal reads them: its logits, and the row at which each continuation's answer begins.
    kept: tuple[Tensor, Tokens] | None


def measure(logits: Tensor, labels: Labels, sequences: Sequences, opening_loss: Floats) -> Measured:
    """[continuations, 7 or 10] measures, from [reads, vocabulary] logits."""
    logits, device = logits.float(), logits.device
    shape, at_answer = sequences.templates[labels.templates], labels.offsets >= 0
    reads, tokens = upload(np.stack([labels.reads, labels.tokens]), device)
    totals = logits.logsumexp(1)
    top_two, top_tokens = (part.index_select(0, reads) for part in logits.topk(2))
    own, top_token = logits[reads, tokens], top_tokens.select(1, 0)
    best, second = top_two.unbind(1)
    margin = own - torch.where(tokens == top_token, second, best)
    shortfall = (upload(shape["min_margin"] + np.float32(_AMPLE_MARGIN), device) - margin).relu()
    cross_entropy = tempered = totals[reads] - own
    if shape["temperature"].any():
        tempered = _tempered(logits, labels, shape["temperature"])
    terms = [cross_entropy, shortfall, _divergence(logits, totals, labels, sequences), tempered]

    entries, filled = _by_continuation(labels.starts, len(at_answer))
    weights = upload(_weights(shape, at_answer)[entries] * filled[..., None, None], device)
    sums = (torch.stack(terms, 1)[upload(entries, device), :, None] * weights).sum((1, 2))
    first = np.flatnonzero(labels.offsets == 0)
    of_answer = upload(np.maximum(entries, first[:, None]), device)
    if (opens := opens_input(shape[first])).any():
        weight = opens / shape["k"][first].clip(min=1)
        of_first = (weight * opening_loss[labels.first_tokens]).astype(np.float32)
        sums[:, FLUENCY] += upload(of_first, device)
    margins = margin[of_answer]
    wrong = ((margins <= 0) & upload(filled & at_answer[entries], device)).sum(1)
    opening = of_answer[:, 0]
    columns = [sums, margins.amin(1), top_token[opening], (best - second)[opening], wrong]
    if any(sequences.selected):
        columns.append(_of_selected(logits, labels, first, sequences))
    kept = (logits, labels.reads[first]) if sequences.keep_logits else None
    return Measured(torch.column_stack(columns), kept)


def opens_input(shape: Any) -> Any:
    """Whether a prompt's likelihood is wanted, and no position predicts its first token."""
    return shape["reads_prompt"] & (shape["k"] > 0) & (shape["prompt_start"] == 0)


def _by_continuation(starts: Any, size: int) -> tuple[Any, Any]:
    """[continuations, most entries]: each one's entries, padded with its last, and which are."""
    ends = np.append(starts[1:], size)[:, None]
    entries = starts[:, None] + np.arange((ends[:, 0] - starts).max())
    return np.minimum(entries, ends - 1), entries < ends


def _weights(shape: Any, at_answer: Any) -> Floats:
    """[labels, 4, 3]: what the cross-entropy, the margin loss, the divergence and the tempered
    cross-entropy at each label add to the fit, the fluency and the likelihood.
    """
    weights = np.zeros((len(shape), 4, 3), np.float32)
    term = np.select([shape["imitates"], shape["margin_loss"]], [2, 1])
    weights[np.arange(len(shape)), term, FIT] = at_answer / shape["target_length"]
    weights[:, 0, FLUENCY] = ~at_answer / shape["k"].clip(min=1)
    weights[at_answer, 3, LIKELIHOOD] = -1
    return weights


def _tempered(logits: Tensor, labels: Labels, temperatures: Floats) -> Tensor:
    """Each label's cross-entropy at its temperature.

    The first choice is kept out of the sum, so that a probability near 1 keeps the digits of what
    it lacks. Beside a logit of 100, fp32 would round away anything under 0.00001.
    """
    of_reads = np.ones((len(logits), 1), np.float32)
    of_reads[labels.reads, 0] = np.where(temperatures, temperatures, 1)
    reads, tokens = upload(np.stack([labels.reads, labels.tokens]), logits.device)
    best, first_choice = logits.max(1, keepdim=True)
    behind = (logits - best) / upload(of_reads, logits.device)
    others = behind.scatter(1, first_choice, -torch.inf).exp().sum(1)
    return others.log1p()[reads] - behind[reads, tokens]


def _of_selected(logits: Tensor, labels: Labels, first: Tokens, sequences: Sequences) -> Tensor:
    """[continuations, 3]: how the selected tokens fare, as one, where the answer begins."""
    used, own = np.unique(labels.templates[first], return_inverse=True)
    masks = np.zeros((len(used), logits.shape[1]), bool)
    for row, template in enumerate(used):
        masks[row, list(sequences.selected[template] or (0,))] = True  # Any token avoids a NaN.
    reads, rows = upload(np.stack([labels.reads[first], own]), logits.device)
    logits, mask = logits[reads], upload(masks, logits.device)[rows]
    inside, outside = logits.masked_fill(~mask, -torch.inf), logits.masked_fill(mask, -torch.inf)
    loss = softplus(outside.logsumexp(1) - inside.logsumexp(1))
    return torch.column_stack([loss, -loss, inside.amax(1) - outside.amax(1)])


def _divergence(logits: Tensor, totals: Tensor, labels: Labels, sequences: Sequences) -> Tensor:
    divergence = totals.new_zeros(len(labels.reads))
    wanted = sequences.templates["imitates"][labels.templates] & (labels.offsets >= 0)
    if not wanted.any():
        return divergence
    templates, which = np.unique(labels.templates[wanted], return_inverse=True)
    lengths = sequences.templates["target_length"][templates]
    places = [np.flatnonzero(wanted), labels.reads[wanted], labels.offsets[wanted]]
    places[2] += (lengths.cumsum() - lengths)[which]
    entries, reads, rows = upload(np.stack(places), logits.device)
    references: Any = [sequences.objectives[template].reference for template in templates]
    theirs, ours = torch.cat(references)[rows], logits[reads] - totals[reads, None]
    return divergence.index_copy(0, entries, (theirs.xlogy(theirs) - theirs * ours).sum(1))


class Continuations:
    """Some requests' candidates, each of which is to be continued with each of its answers."""

    def __init__(self, requests: Sequence[Score]) -> None:
        self.requests = [each for request in requests for each in _continued(request)]
        self._answers = np.array([len(request.problem.answers) for request in requests])
        self._counts = np.array([len(request.prompts) for request in requests])
        self.owners = np.arange(len(requests)).repeat(self._answers)  # of the `requests`
        sizes = self._answers * self._counts
        self.starts = sizes.cumsum() - sizes  # of each request, among all continued candidates
        self._asked = requests

    def judge(self, measured: Sequence[Measured], places: Tokens) -> Tensor:
        """[candidates, 5]: the loss, the margin, the top token, its lead and the count of wrong
        tokens, which is at least one for a miss under any goal. `places` finds each one's measures.
        """
        measures = torch.cat([each.measures for each in measured])
        owners = np.arange(len(self._asked)).repeat(self._counts)
        within = np.arange(len(owners)) - (self._counts.cumsum() - self._counts)[owners]
        columns, answers = np.arange(self._answers.max()), self._answers[owners, None]
        padded = np.minimum(columns, answers - 1) * self._counts[owners, None]
        index, device = places[padded + (self.starts[owners] + within)[:, None]], measures.device
        imitates = np.array([r.objective.reference is not None for r in self._asked])[owners]
        groups: dict[object, int] = {}
        numbers = np.array([groups.setdefault(_group(r.problem), len(groups)) for r in self._asked])
        terms = [(r.objective.fluency, -r.objective.margin_weight) for r in self._asked]
        weights, target_logits = np.array(terms, np.float32)[owners], _target_logits(measured)

        judged = measures.new_empty(len(owners), 5)
        for number in groups.values():
            rows = np.flatnonzero(numbers[owners] == number)
            goal = (problem := self._asked[owners[rows[0]]].problem).goal
            given = index[rows], (columns >= answers)[rows], imitates[rows], rows
            own, padding, imitating, wanted = (upload(each, device) for each in given)
            chosen = measures[own]
            extends = upload(self._extends()[owners[rows]], device) if len(columns) > 1 else padding
            scored = [*(chosen[..., each] for each in _OF_ANSWER), padding, extends]
            if problem.selected:
                no = padding[:, 0]
                last = [*(chosen[:, 0, each] for each in _OF_SELECTED), no, no]
                scored = [torch.column_stack(both) for both in zip(scored, last, strict=True)]
            logits = (
                target_logits(index[rows, 0], len(problem.target)) if goal.reads_logits else None
            )
            answers_fare = ScoredAnswers(
                problem if _asks(goal) else None, logits, partial(upload, device=device), *scored
            )
            with goal.blamed():
                loss, margin = (each.reshape(len(rows)) for each in goal.score(answers_fare))
            margin, target = margin - goal.min_margin, chosen[:, 0]
            loss = target[:, FIT].where(imitating, loss)
            if weights[rows, 0].any():
                loss = loss + upload(weights[rows, 0], device) * target[:, FLUENCY]
            if weights[rows, 1].any():
                weight = upload(weights[rows, 1], device)
                loss = loss + weight * margin.where(weight < 0, 0)
            if goal.max_perplexity:
                slack = goal.most_surprisal - target[:, FLUENCY]
                loss = loss + _LIMIT_WEIGHT * _LIMIT_BEND * softplus(-slack / _LIMIT_BEND)
                margin = margin.where(slack >= 0, margin.minimum(slack))
            wrong = target[:, WRONG].clamp(min=1) * (margin <= 0)
            judged[wanted] = torch.column_stack([loss, margin, target[:, TOP_TOKEN:WRONG], wrong])
        return judged

    def _extends(self) -> Any:
        """[requests, most answers]"""
        extends = np.zeros((len(self._asked), self._answers.max()), bool)
        for row, request in zip(extends, self._asked, strict=True):
            row[: len(request.problem.answers)] = request.problem.extends
        return extends


def _asks(goal: Goal) -> bool:
    return goal.reads_logits or bool(goal.reads_columns)


def _group(problem: Problem) -> object:
    """A goal scores all of its pairs' candidates at once, unless it asks about the pair."""
    return id(problem) if _asks(problem.goal) else problem.goal


def _target_logits(measured: Sequence[Measured]) -> Callable[[Tokens, int], Tensor]:
    """Gives [continuations, so many tokens, vocabulary], for goals that read them."""

    @cache
    def joined() -> tuple[Tensor, Tokens]:
        kept = [each.kept for each in measured if each.kept]
        starts = np.cumsum([0, *(len(logits) for logits, _ in kept)])
        firsts = [first + start for (_, first), start in zip(kept, starts, strict=False)]
        logits = torch.cat([each for each, _ in kept]) if len(kept) > 1 else kept[0][0]
        return logits.float(), np.concatenate(firsts)

    def of(continuations: Tokens, tokens: int) -> Tensor:
        logits, firsts = joined()
        return logits[upload(firsts[continuations, None] + np.arange(tokens), logits.device)]

    return of


def as_scores(judged: Floats) -> Scores:
    loss, margin, top_token, lead, _ = judged.T
    sound = np.isfinite(loss) & ~np.isnan(margin)
    return Scores(
        loss=np.where(sound, loss, np.float32(np.inf)),
        margin=np.where(sound, margin, np.float32(-np.inf)),
        top_token=np.where(sound, top_token, -1).astype(np.int64),
        lead=lead,
    )


def _continued(request: Score) -> list[Score]:
    problem, objective = request.problem, request.objective
    # A reference has a row for each of the target's tokens, and fits no answer of another length.
    plain = objective if objective.reference is None else replace(objective, reference=None)
    return [request] + [
        replace(
            request,
            problem=problem.saying(other),
            objective=objective if len(other) == len(problem.target) else plain,
        )
        for other in problem.others
    ]
