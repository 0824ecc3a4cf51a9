"""Answers many requests of one kind together. Each service starts the device and does not wait."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Tokens
from pipeline.engine import objectives
from pipeline.engine.batcher import TOKENS_PER_READ, Batcher
from pipeline.engine.embeddings import Embeddings
from pipeline.engine.forward import Forward, screening_forward
from pipeline.engine.goals import Goals, as_scores
from pipeline.engine.norm_scaling import scaled_norms
from pipeline.engine.requests import (
    GRADIENT_PASSES,
    Gradient,
    GradientResult,
    Objective,
    Predict,
    Prediction,
    Reply,
    Score,
    Scores,
    is_tokens,
)
from pipeline.engine.rows import stack
from pipeline.engine.sequences import Sequences
from pipeline.models.device import Pending, download, upload
from pipeline.models.model import Model

_READ_THE_PROMPT = Objective(fluency=1.0)


class Scorer:
    def __init__(self, model: Model, forward: Forward, batch_tokens: int) -> None:
        self.embeddings = Embeddings(model)
        self._model, self._device, self._forward = model, model.device, forward
        self._opening_loss = model.opening_loss if model.causal else np.zeros(0, np.float32)
        self._one_at_a_time = batch_tokens == 1
        self._scoring = Batcher(model, batch_tokens)
        # A backward keeps every layer's activations, and a forward only one layer's.
        self._differentiating = Batcher(model, batch_tokens // 4, backward=True)

    @torch.no_grad()
    def score(self, requests: Sequence[Score]) -> Pending[list[Reply]]:
        goals = Goals(requests)
        sequences = Sequences(goals.continuations)
        forward = self._screening if all(each.screening for each in requests) else self._forward
        batches = self._scoring.map(
            lambda rows: self._measure(forward, sequences, rows), sequences.weights
        )
        # One copy from the device, so that the host waits once for any number of batches.
        wait = download(goals.judge(torch.cat(batches), sequences.places))

        def collect() -> list[Reply]:
            scores = as_scores(wait())
            ends = [0, *accumulate(len(request.prompts) for request in requests)]
            shares = (1 / np.bincount(sequences.rows)[sequences.rows])[sequences.places]
            passes = np.add.reduceat(shares, goals.starts).tolist()
            return [
                Reply(
                    Scores(scores.loss[a:b], scores.margin[a:b], scores.top_token[a:b]),
                    round(cost, 9),
                    cost * request.problem.length(request.prompts.shape[1]),
                )
                for request, (a, b), cost in zip(requests, pairwise(ends), passes, strict=True)
            ]

        return collect

    def differentiate(self, requests: Sequence[Gradient]) -> Pending[list[Reply]]:
        weights = np.array(list(map(_weight, requests)))
        scales = np.array([request.objective.norm_scale for request in requests])
        order = np.lexsort((weights, scales))
        ordered = [requests[index] for index in order]
        batches = [
            batch
            for alike in np.split(order, np.flatnonzero(np.diff(scales[order])) + 1)
            for batch in self._differentiating.map(
                partial(self._backward, [requests[index] for index in alike]), weights[alike]
            )
        ]
        judged, stacked = (torch.cat(parts) for parts in zip(*batches, strict=True))
        wait, wait_for_sums = download(judged), download(stacked.sum(1))

        def collect() -> list[Reply]:
            table = wait()
            scores, sizes = as_scores(table), [len(request.prompt) for request in ordered]
            finite = np.isfinite(np.add.reduceat(wait_for_sums(), np.cumsum([0, *sizes[:-1]])))
            columns = scores.loss.tolist(), scores.margin.tolist(), stacked.split(sizes)
            results = list(map(GradientResult, *columns, finite.tolist(), table[:, -1].tolist()))
            return [
                Reply(results[row], GRADIENT_PASSES * request.problem.passes, weight)
                for request, row, weight in zip(
                    requests, order.argsort().tolist(), weights.tolist(), strict=True
                )
            ]

        return collect

    @torch.no_grad()
    def predict(self, requests: Sequence[Predict]) -> Pending[list[Reply]]:
        asked = [Score(each.problem, _spelling(each)[None], _READ_THE_PROMPT) for each in requests]
        sequences = Sequences(asked, owners=np.arange(len(asked)))
        prompts = [requests[index].prompt for index in sequences.order]
        batches = self._scoring.map(
            lambda rows: self._predictions(sequences, rows, prompts[rows]), sequences.weights
        )
        predictions = [prediction for batch in batches for prediction in batch]
        replies = [
            Reply(predictions[row], 1, request.problem.length(len(request.prompt)))
            for request, row in zip(requests, sequences.places, strict=True)
        ]
        return lambda: replies

    @cached_property
    def _screening(self) -> Forward:
        return screening_forward(self._model, self._forward)

    def _measure(
        self, forward: Forward, sequences: Sequences, rows: slice, vectors: Tensor | None = None
    ) -> Tensor:
        batch = sequences.batch(rows)
        queries = sequences.queries(rows, batch)
        return objectives.measure(forward(batch, vectors), queries, sequences, self._opening_loss)

    @torch.enable_grad()
    def _backward(self, alike: Sequence[Gradient], batch: slice) -> tuple[Tensor, Tensor]:
        """All of a request's answers go through one backward, since its goal weighs them."""
        requests = alike[batch]
        goals = Goals([Score(r.problem, _spelling(r)[None], r.objective) for r in requests])
        sequences, device = Sequences(goals.continuations, goals.owners), self._device
        vectors = stack([r.prompt for r in requests], device, self.embeddings.of).requires_grad_()
        sizes = np.array([len(request.prompt) for request in requests])
        owners = goals.owners[sequences.order[np.unique(sequences.rows, return_index=True)[1]]]
        slots = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])

        def measure(rows: slice) -> Tensor:
            own = upload(np.concatenate([slots[owner] for owner in owners[rows]]), device)
            return self._measure(self._forward, sequences, rows, vectors.index_select(0, own))

        step = 1 if self._one_at_a_time else len(owners)
        network = getattr(self._forward, "network", self._model.network)  # It may run a copy.
        with scaled_norms(network, requests[0].objective.norm_scale):
            measures = [measure(slice(row, row + step)) for row in range(0, len(owners), step)]
        judged = goals.judge(torch.cat(measures), sequences.places)
        # The sum over a target's positions: the gradient of their mean would underflow in fp16.
        positions = np.array([len(request.problem.target) for request in requests], np.float32)
        (gradient,) = torch.autograd.grad(judged[:, 0], vectors, upload(positions, device))
        return judged.detach(), gradient / upload(positions.repeat(sizes)[:, None], device)

    def _predictions(
        self, sequences: Sequences, rows: slice, prompts: Sequence[Any]
    ) -> list[Prediction]:
        batch, shape = sequences.batch(rows), sequences.contexts[sequences.row_contexts[rows]]
        soft = not all(map(is_tokens, prompts))
        vectors = stack(prompts, self._device, self.embeddings.of) if soft else None
        odds, reads = self._forward(batch, vectors).float().softmax(1), batch.read.sum(1)
        if (opens := objectives.opens_input(shape)).any():
            order = np.insert(np.arange(len(odds)), (reads.cumsum() - reads)[opens], len(odds))
            opening = upload(np.exp(-self._opening_loss)[None], self._device)
            odds = torch.cat([odds, opening])[upload(order, self._device)]
        sizes = np.stack([reads + opens - shape["target"], shape["target"]], axis=1)
        parts = odds.split(sizes.ravel().tolist())
        return list(map(Prediction, parts[::2], parts[1::2]))


def _weight(request: Gradient) -> int:
    """What its rows take of a batch's tokens."""
    problem, k = request.problem, len(request.prompt)
    reads = max(map(len, problem.answers)) + k * (request.objective.fluency > 0)
    return problem.passes * (problem.longest(k) + TOKENS_PER_READ * reads)


def _spelling(request: Gradient | Predict) -> Tokens:
    if isinstance(request, Gradient) and request.spelling is not None:
        return request.spelling
    prompt: Any = request.prompt
    return prompt if is_tokens(prompt) else np.zeros(len(prompt), np.int64)
