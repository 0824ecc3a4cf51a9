"""Scores each candidate with each of its pair's answers, and lets the goal weigh them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Floats, Tokens
from pipeline.engine.objectives import FIT, FLUENCY, LIKELIHOOD, MARGIN, TOP_TOKEN, WRONG
from pipeline.engine.requests import Score, Scores
from pipeline.goals.goal import Goal, ScoredAnswers
from pipeline.models.device import upload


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

    def judge(self, measures: Tensor, places: Tokens) -> Tensor:
        """[candidates, 4]: the loss, the margin, the top token and the count of wrong tokens, which
        is at least one for a miss under any goal. `places` finds each one's measures.
        """
        owners = np.arange(len(self._asked)).repeat(self._counts)
        within = np.arange(len(owners)) - (self._counts.cumsum() - self._counts)[owners]
        columns, answers = np.arange(self._answers.max()), self._answers[owners, None]
        padded = np.minimum(columns, answers - 1) * self._counts[owners, None]
        index, device = places[padded + (self.starts[owners] + within)[:, None]], measures.device
        imitates = np.array([r.objective.reference is not None for r in self._asked])[owners]
        goals: dict[Goal, int] = {}
        numbers = np.array([goals.setdefault(r.problem.goal, len(goals)) for r in self._asked])
        weights = np.array([r.objective.margin_weight for r in self._asked], np.float32)[owners]

        judged = measures.new_empty(len(owners), 4)
        for goal, number in goals.items():
            rows = np.flatnonzero(numbers[owners] == number)
            given = index[rows], (columns >= answers)[rows], imitates[rows], rows
            own, padding, imitating, wanted = (upload(each, device) for each in given)
            chosen = measures[own]
            fit, likelihood, lead = (chosen[..., each] for each in (FIT, LIKELIHOOD, MARGIN))
            loss, margin = goal.score(ScoredAnswers(fit, likelihood, lead, padding))
            margin, target = margin - goal.min_margin, chosen[:, 0]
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
        for other in problem.others
    ]
