"""A long opening that many sequences share, such as a system prompt, is computed once.

The requests of a round are grouped by their opening, which is cut off their problems. The packed
forward keeps its keys and values. What is cut off depends on the round alone, and never on what is
kept, so results do not depend on what ran before.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch

from pipeline.core.records import Problem
from pipeline.engine.forward import Forward, agree, plain_forward
from pipeline.engine.packed import KEPT_OPENING_TOKENS, PackedForward
from pipeline.engine.requests import GRADIENT_PASSES, Gradient, Predict, Reply, Score
from pipeline.engine.scorer import Scorer
from pipeline.engine.sequences import ContinuedProblem, Sequences
from pipeline.models.device import Pending
from pipeline.models.model import Model
from pipeline.models.vocabulary import shared_prefix

log = logging.getLogger(__name__)

R = TypeVar("R", Score, Gradient, Predict)

SHORTEST_OPENING = 48  # tokens
# An opening's sequences go in batches of their own, which must spare this share of a batch.
_LEAST_SAVING, _MOST_OPENINGS = 1 / 16, 8


def scorer_for(model: Model, forward: Forward, batch_tokens: int) -> Scorer:
    kind = OpeningScorer if isinstance(forward, PackedForward) else Scorer
    return kind(model, forward, batch_tokens)


class OpeningScorer(Scorer):
    def __init__(self, model: Model, forward: Forward, batch_tokens: int) -> None:
        super().__init__(model, forward, batch_tokens)
        self._least_saving = _LEAST_SAVING * batch_tokens

    def score(self, requests: Sequence[Score]) -> Pending[list[Reply]]:
        return self._by_opening(super().score, requests, lambda each: len(each.prompts))

    def differentiate(self, requests: Sequence[Gradient]) -> Pending[list[Reply]]:
        return self._by_opening(super().differentiate, requests, lambda _: GRADIENT_PASSES)

    def predict(self, requests: Sequence[Predict]) -> Pending[list[Reply]]:
        return self._by_opening(super().predict, requests, lambda _: 1)

    def _by_opening(
        self,
        serve: Callable[[Sequence[R]], Pending[list[Reply]]],
        requests: Sequence[R],
        passes: Callable[[R], int],
    ) -> Pending[list[Reply]]:
        groups: dict[tuple[int, ...], list[int]] = _openings(requests, passes, self._least_saving)
        if not groups or not self._agrees:
            return serve(requests)
        if rest := sorted(set(range(len(requests))).difference(*groups.values())):
            groups[()] = rest
        waits = [
            serve([_after(opening, requests[index]) for index in indices])
            for opening, indices in groups.items()
        ]

        places = np.concatenate([*groups.values()]).argsort()

        def collect() -> list[Reply]:
            replies = [reply for wait in waits for reply in wait()]
            return [replies[place] for place in places]

        return collect

    @cached_property
    @torch.no_grad()
    def _agrees(self) -> bool:
        """Like the packed forward itself, this leans on the inside of Transformers."""
        model = self._model
        tokens = np.random.default_rng(0).choice(model.vocabulary.known, (2, 8))
        whole = Score(Problem(tuple(tokens[0].tolist()), (), (0, 0)), tokens[:, :2])
        cut = _after(whole.problem.before[:-1], whole)
        ours, theirs = (Sequences([each]).batch(slice(2)) for each in (cut, whole))
        if agree(self._forward(ours, None), plain_forward(model)(theirs, None), model):
            return True
        log.warning("%s computes its opening in every batch, as a kept one differs.", model.name)
        return False


def _openings(
    requests: Sequence[R], passes: Callable[[R], int], least_saving: float
) -> dict[tuple[int, ...], list[int]]:
    """The openings that spare the most, as many as can be kept, with their requests' indices."""
    alike = defaultdict(list)
    for index, request in enumerate(requests):
        if len(request.problem.before) > SHORTEST_OPENING:
            alike[request.problem.before[:SHORTEST_OPENING]].append(index)
    found = []
    for indices in alike.values():
        # Each keeps a token, whose logits predict the first of the prompt or of the target.
        heads = [requests[index].problem.before[:-1] for index in indices]
        opening = heads[0][: shared_prefix(min(heads), max(heads))]
        rows = sum(passes(requests[index]) * requests[index].problem.passes for index in indices)
        found.append((rows * len(opening), opening, indices))
    chosen: dict[tuple[int, ...], list[int]] = {}
    room = KEPT_OPENING_TOKENS
    for saving, opening, indices in sorted(found, reverse=True)[:_MOST_OPENINGS]:
        if saving >= least_saving and (len(opening) <= room or not chosen):
            chosen[opening], room = indices, room - len(opening)
    return chosen


def _after(opening: tuple[int, ...], request: R) -> R:
    if not opening:
        return request
    return replace(request, problem=ContinuedProblem.of(request.problem, opening))
