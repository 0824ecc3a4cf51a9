"""Answers many requests of one kind together. Each service starts the device and does not wait."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.core.records import Ids, Tokens
from pipeline.engine.batcher import TOKENS_PER_READ, Batcher
from pipeline.engine.embeddings import Embeddings
from pipeline.engine.merging import in_batches, in_groups, stack
from pipeline.engine.objectives import Continuations, Measured, as_scores, measure, opens_input
from pipeline.engine.packed import PackedForward, openings
from pipeline.engine.padded import Forward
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
    reads_prompt,
)
from pipeline.engine.sequences import Sequences
from pipeline.goals.problem import Problem
from pipeline.models.device import Pending, download, upload
from pipeline.models.model import Model

_READ_THE_PROMPT = Objective(fluency=1.0)
_PART = 32  # candidates


class Scorer:
    def __init__(
        self,
        model: Model,
        forward: Forward,
        batch_tokens: int,
        screening: Callable[[], Forward] | None = None,
    ) -> None:
        """`screening` gives the forward for requests that allow a cheaper precision."""
        self.embeddings = Embeddings(model)
        self._model, self._device, self._forward = model, model.device, forward
        self._screening = screening or (lambda: forward)
        self._opening_loss = model.opening_loss if model.causal else np.zeros(0, np.float32)
        self._batch_tokens = batch_tokens
        self._scoring, self._parting = Batcher(model, batch_tokens), Batcher(model, batch_tokens)
        # A backward keeps every layer's activations, and a forward only one layer's.
        self._differentiating = Batcher(model, batch_tokens // 4, backward=True)

    def score(self, requests: Sequence[Score]) -> Pending[list[Reply]]:
        cuts = self._openings(requests, [len(each.prompts) for each in requests])
        ways = (self._in_parts if r.problem.goal.reads_logits else self._score for r in requests)
        keys = zip(ways, map(self._forward_for, requests), cuts, strict=True)
        return in_groups(requests, keys, lambda key, alike: key[0](key[1], key[2], alike))

    def differentiate(self, requests: Sequence[Gradient]) -> Pending[list[Reply]]:
        def serve(key: tuple[Ids, object], alike: list[Gradient]) -> Pending[list[Reply]]:
            weights, backward = (
                [_weight(r.problem, len(r.prompt), r.objective, key[0]) for r in alike],
                partial(self._backward, key[0]),
            )
            return in_batches(self._differentiating, alike, weights, backward)

        kinds = ((self._forward_for(r), r.objective.norm_scale, r.table) for r in requests)
        cuts = self._openings(requests, [GRADIENT_PASSES] * len(requests))
        return in_groups(requests, zip(cuts, kinds, strict=True), serve)

    def predict(self, requests: Sequence[Predict]) -> Pending[list[Reply]]:
        return in_groups(requests, self._openings(requests, [1] * len(requests)), self._predict)

    def _forward_for(self, request: Score | Gradient) -> Any:
        return self._screening() if request.screening else self._forward

    def _openings(
        self, requests: Sequence[Score | Gradient | Predict], passes: list[int]
    ) -> list[Ids]:
        if not isinstance(self._forward, PackedForward):
            return [()] * len(requests)
        return openings([each.problem for each in requests], passes, self._batch_tokens)

    def _in_parts(
        self, forward: Forward, opening: Ids, requests: list[Score]
    ) -> Pending[list[Reply]]:
        """A goal that reads the logits is asked batch by batch, so that only one's are held."""
        starts = sorted(
            (at, n) for n, r in enumerate(requests) for at in range(0, len(r.prompts), _PART)
        )
        parts = [
            replace(requests[n], prompts=requests[n].prompts[at : at + _PART]) for at, n in starts
        ]
        weights = [
            len(each.prompts)
            * _weight(each.problem, each.prompts.shape[1], each.objective, opening)
            for each in parts
        ]
        wait = in_batches(self._parting, parts, weights, partial(self._score, forward, opening))

        def collect() -> list[Reply]:
            replies: list[list[Reply]] = [[] for _ in requests]
            for (_, n), reply in zip(starts, wait(), strict=True):
                replies[n].append(reply)
            return [
                Reply(
                    Scores.joined([r.answer for r in own]),
                    sum(r.passes for r in own),
                    sum(r.tokens for r in own),
                )
                for own in replies
            ]

        return collect

    @torch.no_grad()
    def _score(self, forward: Forward, opening: Ids, requests: list[Score]) -> Pending[list[Reply]]:
        continued = Continuations(requests)
        sequences = Sequences(continued.requests, opening=opening)
        batches = self._scoring.map(partial(self._measure, forward, sequences), sequences.weights)
        # One copy from the device, so that the host waits once for any number of batches.
        wait = download(continued.judge(batches, sequences.places))

        def collect() -> list[Reply]:
            scores = as_scores(wait())
            ends = [0, *accumulate(len(request.prompts) for request in requests)]
            shares = (1 / np.bincount(sequences.rows)[sequences.rows])[sequences.places]
            passes = np.add.reduceat(shares, continued.starts).tolist()
            return [
                Reply(
                    Scores(
                        scores.loss[a:b],
                        scores.margin[a:b],
                        scores.top_token[a:b],
                        scores.lead[a:b],
                    ),
                    round(cost, 9),
                    cost * (request.problem.length(request.prompts.shape[1]) - len(opening)),
                )
                for request, (a, b), cost in zip(requests, pairwise(ends), passes, strict=True)
            ]

        return collect

    def _measure(
        self, forward: Forward, sequences: Sequences, rows: slice, vectors: Tensor | None = None
    ) -> Measured:
        batch = sequences.batch(rows)
        labels = sequences.labels(rows, batch)
        return measure(forward(batch, vectors), labels, sequences, self._opening_loss)

    @torch.enable_grad()
    def _backward(self, opening: Ids, requests: list[Gradient]) -> Pending[list[Reply]]:
        """All of a request's answers go through one backward, since its goal weighs them."""
        asked = Continuations([Score(r.problem, _spelling(r)[None], r.objective) for r in requests])
        sequences, device = Sequences(asked.requests, asked.owners, opening), self._device
        forward, table = self._forward_for(requests[0]), requests[0].table
        network = getattr(forward, "network", self._model.network)  # It may run a copy.
        sizes = np.array([len(request.prompt) for request in requests])
        if table:
            vectors = torch.zeros(sizes.sum(), sum(forward.widths), device=device)
            forward = forward.nudged
        else:
            vectors = stack([request.prompt for request in requests], device, self.embeddings.of)
        vectors.requires_grad_()
        owners = asked.owners[sequences.order[np.unique(sequences.rows, return_index=True)[1]]]
        slots = np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])

        def measured(rows: slice) -> Measured:
            own = upload(np.concatenate([slots[owner] for owner in owners[rows]]), device)
            return self._measure(forward, sequences, rows, vectors.index_select(0, own))

        step = 1 if self._batch_tokens == 1 else len(owners)
        with _scaled_norms(network, requests[0].objective.norm_scale):
            measures = [measured(slice(row, row + step)) for row in range(0, len(owners), step)]
        judged = asked.judge(measures, sequences.places)
        # The sum over a target's positions: the gradient of their mean would underflow in fp16.
        positions = np.array([len(request.problem.target) for request in requests], np.float32)
        (gradient,) = torch.autograd.grad(judged[:, 0], vectors, upload(positions, device))
        gradient = gradient / upload(positions.repeat(sizes)[:, None], device)
        if table:
            places = [len(each.problem.before) + np.arange(len(each.prompt)) for each in requests]
            gradient = table.compress(gradient, np.concatenate(places))
        wait, wait_for_sums = download(judged.detach()), download(gradient.sum(1))

        def collect() -> list[Reply]:
            figures = wait()
            scores = as_scores(figures)
            finite = np.isfinite(np.add.reduceat(wait_for_sums(), sizes.cumsum() - sizes))
            columns = scores.loss.tolist(), scores.margin.tolist(), gradient.split(sizes.tolist())
            results = map(GradientResult, *columns, finite.tolist(), figures[:, -1].tolist())
            return [
                Reply(
                    result,
                    GRADIENT_PASSES * each.problem.passes,
                    _weight(each.problem, len(each.prompt), each.objective, opening),
                )
                for each, result in zip(requests, results, strict=True)
            ]

        return collect

    @torch.no_grad()
    def _predict(self, opening: Ids, requests: list[Predict]) -> Pending[list[Reply]]:
        asked = [Score(each.problem, _spelling(each)[None], _READ_THE_PROMPT) for each in requests]
        sequences = Sequences(asked, np.arange(len(asked)), opening)
        prompts = [requests[index].prompt for index in sequences.order]
        batches = self._scoring.map(
            lambda rows: self._predictions(sequences, rows, prompts[rows]), sequences.weights
        )
        predictions = [prediction for batch in batches for prediction in batch]
        replies = [
            Reply(predictions[row], 1, request.problem.length(len(request.prompt)) - len(opening))
            for request, row in zip(requests, sequences.places, strict=True)
        ]
        return lambda: replies

    def _predictions(
        self, sequences: Sequences, rows: slice, prompts: Sequence[Any]
    ) -> list[Prediction]:
        batch, shape = sequences.batch(rows), sequences.templates[sequences.row_templates[rows]]
        soft = not all(map(is_tokens, prompts))
        vectors = stack(prompts, self._device, self.embeddings.of) if soft else None
        odds, reads = self._forward(batch, vectors).float().softmax(1), batch.read.sum(1)
        if (opens := opens_input(shape)).any():
            order = np.insert(np.arange(len(odds)), (reads.cumsum() - reads)[opens], len(odds))
            opening = upload(np.exp(-self._opening_loss)[None], self._device)
            odds = torch.cat([odds, opening])[upload(order, self._device)]
        at_target = shape["target_length"]
        parts = odds.split(np.column_stack([reads + opens - at_target, at_target]).ravel().tolist())
        return list(map(Prediction, parts[::2], parts[1::2]))


def _weight(problem: Problem, k: int, objective: Objective, opening: Ids) -> int:
    """What one prompt's rows take of a batch's tokens."""
    reads = max(map(len, problem.answers)) + k * reads_prompt(problem, objective)
    return problem.passes * (problem.longest(k) - len(opening) + TOKENS_PER_READ * reads)


def _spelling(request: Gradient | Predict) -> Tokens:
    if isinstance(request, Gradient) and request.spelling is not None:
        return request.spelling
    prompt: Any = request.prompt
    return prompt if is_tokens(prompt) else np.zeros(len(prompt), np.int64)


@contextmanager
def _scaled_norms(network: nn.Module, scale: float) -> Iterator[None]:
    """Forwards within it give the usual output, and a gradient scaled at each norm layer.

    That favours the skip connections over paths through many branches, which say least about what
    a change as large as a whole token will do (LSGM: Li et al., arXiv 2405.20778).
    """

    def mark(_layer: nn.Module, _arguments: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda gradient: gradient * scale)

    with ExitStack() as hooks:
        for layer in network.modules() if scale != 1 else ():
            if type(layer).__name__.endswith("Norm"):  # Most families have a class of their own.
                hooks.enter_context(layer.register_forward_hook(mark))
        yield
