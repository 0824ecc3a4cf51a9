"""Candidate sequences, cut into batches that fit a budget of tokens."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.errors import PairError
from pipeline.records import Floats, Problem, Tokens

T = TypeVar("T")

# One position's logits take about as much memory as this many tokens' activations.
TOKENS_PER_READ = 4


@dataclass(frozen=True)
class Block:
    """Sequences of one length, all scored against the same targets."""

    ids: Tokens  # [rows, length]; negative where a vector stands in for a token
    targets: Tokens  # [target length, targets]
    vectors: Floats | None = None  # [k, width], in a block of one row

    @property
    def length(self) -> int:
        return int(self.ids.shape[1])

    @property
    def weight(self) -> int:
        """What one row takes of a batch's budget."""
        return self.length + TOKENS_PER_READ * len(self.targets)


def surround(problem: Problem, prompts: Tokens) -> Tokens:
    """[rows, length]: each prompt in its place."""
    start, end = len(problem.before), len(problem.before) + prompts.shape[1]
    ids = np.empty((len(prompts), problem.length(prompts.shape[1])), np.int64)
    ids[:, :start], ids[:, start:end], ids[:, end:] = problem.before, prompts, problem.tail
    return ids


@dataclass(frozen=True)
class Batch:
    """The input of one forward. It is padded on the right, which a causal model cannot see."""

    ids: Tokens  # [rows, length]; the id -1 - i stands for the batch's i-th vector
    filled: NDArray[np.bool_]  # [rows, length], false on padding
    read: NDArray[np.bool_]  # [rows, length], true where logits are wanted
    targets: Tokens  # [reads, targets]

    @classmethod
    def of(cls, blocks: Sequence[Block], targets: int = 1) -> "Batch":
        rows = [len(block.ids) for block in blocks]
        lengths = np.repeat([block.length for block in blocks], rows)[:, None]
        reads = np.repeat([len(block.targets) for block in blocks], rows)[:, None]
        columns = np.arange(lengths.max())
        filled = columns < lengths
        ids = np.zeros(filled.shape, np.int64)
        ids[filled] = np.concatenate([block.ids.ravel() for block in blocks])
        ids[ids < 0] = -1 - np.arange((ids < 0).sum())
        wanted = np.zeros((reads.sum(), targets), np.int64)
        start = 0
        for block in blocks:
            tiled = np.tile(block.targets, (len(block.ids), 1))
            wanted[start : start + len(tiled), : tiled.shape[1]] = tiled
            start += len(tiled)
        return cls(ids, filled, filled & (columns >= lengths - reads), wanted)


class Batcher:
    """Feeds blocks to a function in batches, and halves the batch when memory runs out."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def map(self, run: Callable[[list[Block]], T], blocks: Sequence[Block]) -> list[T]:
        """One result for each batch. Blocks sorted by length need the least padding."""
        queue, results = deque(blocks), []
        while queue:
            taken = self._take(queue)
            try:
                results.append(run(taken))
            except RuntimeError as error:
                if not _out_of_memory(error):
                    raise
                rows = sum(len(block.ids) for block in taken)
                if rows == 1:
                    raise PairError("One sequence of this pair does not fit in memory.") from None
                self.tokens = rows * max(block.weight for block in taken) // 2
                queue.extendleft(reversed(taken))
        return results

    def _take(self, queue: deque[Block]) -> list[Block]:
        taken: list[Block] = []
        rows = weight = 0
        while queue:
            weight = max(weight, queue[0].weight)
            room = max(self.tokens // weight, 1) - rows
            if room <= 0:
                break
            block = queue.popleft()
            if len(block.ids) > room:
                queue.appendleft(replace(block, ids=block.ids[room:]))
                block = replace(block, ids=block.ids[:room])
            taken.append(block)
            rows += len(block.ids)
        return taken


def _out_of_memory(error: RuntimeError) -> bool:
    # The CPU allocator and cuBLAS raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)
