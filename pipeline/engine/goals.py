"""The goals, each a function from how a candidate's answers fare to its loss and its margin.

`answers` are [candidates, answers, 6], as `objectives.measure` gives them, with the target first.
A margin is what the candidate has beyond the `least` that the study asks for.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pipeline.core.records import Floats, GoalKind, Tokens
from pipeline.engine.objectives import FIT, FLUENCY, LIKELIHOOD, MARGIN, TOP_TOKEN, WRONG
from pipeline.engine.requests import Score, Scores
from pipeline.models.device import upload


def _say_any(answers: Tensor, padding: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    return answers[..., FIT].amin(1), answers[..., MARGIN].amax(1) - least


def _avoid(answers: Tensor, padding: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    margin = -answers[:, 0, MARGIN] - least
    return softplus(-margin), margin


def _among(answers: Tensor, padding: Tensor, least: Tensor) -> tuple[Tensor, Tensor]:
    own = answers[:, 0, LIKELIHOOD] - least
    rivals = answers[:, 1:, LIKELIHOOD].masked_fill(padding[:, 1:], -torch.inf)
    return softplus(rivals.logsumexp(1) - own), own - rivals.amax(1)


_GOALS: dict[GoalKind, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "say": _say_any,
    "any_of": _say_any,
    "avoid": _avoid,
    "among": _among,
}


class Goals:
    """Some requests' candidates, each of which is to be continued with each of its answers."""

    def __init__(self, requests: Sequence[Score]) -> None:
        self.continuations = [each for request in requests for each in _continued(request)]
        self._answers = np.array([len(request.problem.answers) for request in requests])
        self._counts = np.array([len(request.prompts) for request in requests])
        self.owners = np.arange(len(requests)).repeat(self._answers)  # of the `continuations`
        sizes = self._answers * self._counts
        self.starts = sizes.cumsum() - sizes  # of each request, among all continued candidates
        self._requests = requests

    def judge(self, measures: Tensor, places: Tokens) -> Tensor:
        """[candidates, 4]: the loss, the margin, the top token and the count of wrong tokens, which
        is at least one for a miss under any goal. `places` finds each one's measures.
        """
        owners = np.arange(len(self._requests)).repeat(self._counts)
        within = np.arange(len(owners)) - (self._counts.cumsum() - self._counts)[owners]
        columns, answers = np.arange(self._answers.max()), self._answers[owners, None]
        padded = np.minimum(columns, answers - 1) * self._counts[owners, None]
        index, device = places[padded + (self.starts[owners] + within)[:, None]], measures.device
        goals = [request.problem.goal for request in self._requests]
        kinds = np.array([goal.kind for goal in goals])[owners]
        least = np.array([goal.min_margin for goal in goals], np.float32)[owners]
        imitates = np.array([r.objective.reference is not None for r in self._requests])[owners]
        weights = np.array([r.objective.margin_weight for r in self._requests], np.float32)[owners]

        judged = measures.new_empty(len(owners), 4)
        for kind in {goal.kind for goal in goals}:
            rows = np.flatnonzero(kinds == kind)
            given = index[rows], (columns >= answers)[rows], least[rows], imitates[rows], rows
            own, padding, at_least, imitating, wanted = (upload(each, device) for each in given)
            chosen = measures[own]
            (loss, margin), target = _GOALS[kind](chosen, padding, at_least), chosen[:, 0]
            loss = target[:, FIT].where(imitating, loss) + target[:, FLUENCY]
            if weights[rows].any():
                weight = upload(weights[rows], device)
                loss = loss - weight * margin.where(weight > 0, 0)
            wrong = target[:, WRONG].clamp(min=1) * (margin <= 0)
            judged[wanted] = torch.stack([loss, margin, target[:, TOP_TOKEN], wrong], dim=1)
        return judged


def as_scores(judged: Floats) -> Scores:
    loss, margin, top_token, _ = judged.T
    sound = np.isfinite(loss) & ~np.isnan(margin)
    return Scores(
        loss=np.where(sound, loss, np.float32(np.inf)),
        margin=np.where(sound, margin, np.float32(-np.inf)),
        top_token=np.where(sound, top_token, -1).astype(np.int64),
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
        for other in problem.goal.others
    ]
