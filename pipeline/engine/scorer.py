"""Answers many requests of one kind together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.engine import objectives
from pipeline.engine.batch import Batch, Batcher, Block, surround
from pipeline.engine.embeddings import Embeddings
from pipeline.engine.forward import Forward, choose_forward
from pipeline.engine.padded import upload
from pipeline.engine.requests import GRADIENT_PASSES, Gradient, Nearest, Reply, Score, Slope
from pipeline.models.causal import CausalModel
from pipeline.records import Floats, Tokens, is_soft

# A CPU is fastest while activations stay in its cache; a GPU needs far more to be kept busy.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


@dataclass(frozen=True)
class _Merged:
    """The distinct candidates of requests that differ in their targets' last token at most."""

    block: Block
    rows: dict[int, Tokens]  # for each request, the row of each of its candidates
    askers: Tokens  # [rows], how many candidates each row stands for


class Scorer:
    def __init__(
        self, model: CausalModel, batch_tokens: int | None = None, forward: Forward | None = None
    ) -> None:
        self.embeddings = Embeddings(model)
        self.batch_tokens = batch_tokens or _BATCH_TOKENS[model.device.type]
        self._device = model.device
        self._forward = forward or choose_forward(model)
        self._scoring = Batcher(self.batch_tokens)
        # A backward keeps every layer's activations, and a forward only one layer's.
        self._differentiating = Batcher(self.batch_tokens // 4)

    @torch.no_grad()
    def score(self, requests: Sequence[Score]) -> list[Reply]:
        started = perf_counter()
        merged = sorted(_merge(requests), key=lambda each: each.block.length)
        blocks = [each.block for each in merged]
        targets = max(block.targets.shape[1] for block in blocks)
        parts = self._scoring.map(lambda part: self._summarise(Batch.of(part, targets)), blocks)
        summaries = _by_block(parts, blocks)
        per_token = (perf_counter() - started) / sum(block.ids.size for block in blocks)

        replies = {}
        for each, summary in zip(merged, summaries, strict=True):
            for target, (index, rows) in enumerate(each.rows.items()):
                passes = float(np.sum(1 / each.askers[rows]))
                answer = objectives.scores(summary, target).take(rows)
                replies[index] = Reply(answer, passes, passes * each.block.length * per_token)
        return [replies[index] for index in range(len(requests))]

    def differentiate(self, requests: Sequence[Gradient]) -> list[Reply]:
        started = perf_counter()
        order = sorted(range(len(requests)), key=lambda i: _length(requests[i]))
        blocks = [self._block_of_vectors(requests[index]) for index in order]
        parts = self._differentiating.map(self._backward, blocks)
        summaries = _by_block([summary for summary, _ in parts], blocks)
        gradients = _split([part for _, part in parts], [len(requests[i].prompt) for i in order])
        per_token = (perf_counter() - started) / sum(block.length for block in blocks)

        replies = {}
        for index, block, summary, total in zip(order, blocks, summaries, gradients, strict=True):
            at = objectives.scores(summary)
            slope = Slope(
                float(at.loss[0]), float(at.margin[0]), total / np.float32(len(block.targets))
            )
            replies[index] = Reply(slope, GRADIENT_PASSES, block.length * per_token)
        return [replies[index] for index in range(len(requests))]

    def look_up(self, requests: Sequence[Nearest]) -> list[Reply]:
        started = perf_counter()
        answers: dict[int, Tokens] = {}
        for metric in {request.metric for request in requests}:
            chosen = {i: request for i, request in enumerate(requests) if request.metric == metric}
            found = self.embeddings.nearest(list(chosen.values()), metric)
            answers.update(zip(chosen, found, strict=True))
        seconds = (perf_counter() - started) / len(requests)
        return [Reply(answers[index], 0, seconds) for index in range(len(requests))]

    def _summarise(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        logits = self._forward(batch, vectors)
        return objectives.summarise(logits, upload(batch.targets, self._device))

    def _block_of_vectors(self, request: Gradient) -> Block:
        prompt: Any = request.prompt
        return Block(
            ids=surround(request.problem, np.full((1, len(prompt)), -1)),
            targets=np.array(request.problem.target)[:, None],
            vectors=prompt if is_soft(prompt) else self.embeddings.of(prompt),
        )

    @torch.enable_grad()
    def _backward(self, blocks: list[Block]) -> tuple[Tensor, Tensor]:
        stacked = np.concatenate([block.vectors for block in blocks if block.vectors is not None])
        vectors = upload(stacked, self._device).requires_grad_()
        summary = self._summarise(Batch.of(blocks), vectors)
        (gradient,) = torch.autograd.grad(objectives.total_loss(summary), vectors)
        return summary.detach(), gradient


def _length(request: Gradient) -> int:
    return request.problem.length(len(request.prompt))


def _merge(requests: Sequence[Score]) -> list[_Merged]:
    alike = defaultdict(list)
    for index, request in enumerate(requests):
        problem = request.problem
        alike[problem.before, problem.after, problem.target[:-1], request.prompts.shape[1]].append(
            index
        )
    merged = []
    for indices in alike.values():
        group = [requests[index] for index in indices]
        prompts, rows = _distinct(np.concatenate([request.prompts for request in group]))
        targets = np.array([request.problem.target for request in group]).T
        ends = np.cumsum([len(request.prompts) for request in group])
        own_rows = dict(zip(indices, np.split(rows, ends[:-1]), strict=True))
        block = Block(surround(group[0].problem, prompts), targets)
        merged.append(_Merged(block, own_rows, np.bincount(rows)))
    return merged


def _distinct(prompts: Tokens) -> tuple[Tokens, Tokens]:
    """Like `np.unique(axis=0, return_inverse=True)`, and many times faster."""
    order = np.lexsort(prompts.T[::-1])
    ordered = prompts[order]
    fresh = np.concatenate([[True], (ordered[1:] != ordered[:-1]).any(1)])
    rows = np.empty_like(order)
    rows[order] = fresh.cumsum() - 1
    return ordered[fresh], rows


def _by_block(summaries: list[Tensor], blocks: list[Block]) -> list[Floats]:
    """Each block's part of the batches' summaries: [rows, target length, columns]."""
    parts = _split(summaries, [len(block.ids) * len(block.targets) for block in blocks])
    return [
        part.reshape(len(block.ids), len(block.targets), -1)
        for part, block in zip(parts, blocks, strict=True)
    ]


def _split(parts: list[Tensor], sizes: list[int]) -> list[Floats]:
    """One copy from the device, so that the host waits once for any number of batches."""
    return np.split(torch.cat(parts).cpu().numpy(), np.cumsum(sizes)[:-1])
