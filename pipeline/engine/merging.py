"""Merges many requests: in groups that can share a call, and as rows stacked on the device."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Tokens
from pipeline.engine.batcher import TOKENS_PER_READ, Batcher
from pipeline.engine.requests import Compute, Reply
from pipeline.models.device import Pending, download, upload

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")
A = TypeVar("A")


def in_groups(
    requests: Sequence[R], keys: Iterable[K], serve: Callable[[K, list[R]], Pending[list[A]]]
) -> Pending[list[A]]:
    """Serves the requests of each key together, and gives the answers in the requests' order."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    waits = [serve(key, [requests[index] for index in own]) for key, own in groups.items()]
    return _reordered(waits, np.concatenate([*groups.values()]))


def in_batches(
    batcher: Batcher,
    requests: Sequence[R],
    weights: Sequence[int],
    serve: Callable[[list[R]], Pending[list[A]]],
) -> Pending[list[A]]:
    """Likewise in batches that fit, with requests of like weight together."""
    order = np.argsort(weights, kind="stable")
    ordered = [requests[index] for index in order]
    return _reordered(batcher.map(lambda rows: serve(ordered[rows]), np.sort(weights)), order)


def _reordered(waits: list[Pending[list[A]]], order: Tokens) -> Pending[list[A]]:
    def collect() -> list[A]:
        answers = [answer for wait in waits for answer in wait()]
        return [answers[place] for place in order.argsort().tolist()]

    return collect


def stack(
    parts: Sequence[Any], device: torch.device, embed: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Arrays and tensors end to end, with one copy to the device for each kind of array.

    `embed` turns the arrays that hold tokens into vectors.
    """
    kinds = defaultdict(list)
    for index, part in enumerate(parts):
        kinds[part.dtype.kind if isinstance(part, np.ndarray) else None].append(index)
    stacked = []
    for kind, indices in kinds.items():
        alike = [parts[index] for index in indices]
        rows = upload(np.concatenate(alike), device) if kind else torch.cat(alike)
        stacked.append(embed(rows) if embed and kind == "i" else rows)
    if len(stacked) == 1:
        return stacked[0]
    order = np.concatenate(list(kinds.values()))
    owners = order.repeat([len(parts[index]) for index in order])
    return torch.cat(stacked)[upload(owners.argsort(kind="stable"), device)]


@torch.no_grad()
def compute(
    requests: Sequence[Compute], device: torch.device, batcher: Batcher
) -> Pending[list[Reply]]:
    def serve(_: Hashable, alike: list[Compute]) -> Pending[list[Reply]]:
        # A function may make a vocabulary's worth of numbers for each row, as a read does.
        weights = [TOKENS_PER_READ * len(each.rows[0]) for each in alike]
        return in_batches(batcher, alike, weights, partial(_call, device))

    keys = (
        (each.function, *each.settings.items(), each.to_host, *(p.shape[1:] for p in each.rows))
        for each in requests
    )
    return in_groups(requests, keys, serve)


def _call(device: torch.device, requests: Sequence[Compute]) -> Pending[list[Reply]]:
    first, sizes = requests[0], [len(request.rows[0]) for request in requests]
    columns = zip(*(request.rows for request in requests), strict=True)
    result = first.function(*(stack(parts, device) for parts in columns), **first.settings)
    outputs = result if isinstance(result, tuple) else (result,)
    copies = [download(output) for output in outputs] if first.to_host else []

    def collect() -> list[Reply]:
        pieces: list[Any] = (
            [np.split(wait(), np.cumsum(sizes[:-1], dtype=np.int64)) for wait in copies]
            if first.to_host
            else [output.split(sizes) for output in outputs]
        )
        answers = zip(*pieces, strict=True) if isinstance(result, tuple) else pieces[0]
        return [Reply(answer, 0, size) for answer, size in zip(answers, sizes, strict=True)]

    return collect
