"""A seeded sample of states from a stream of documents, in one pass and in constant memory."""

import heapq
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import TypeVar

T = TypeVar("T")


def sample(
    documents: Iterable[str],
    quotas: dict[int, int],
    spare: int,
    cut: Callable[[str, int], T | None],
    seed: int,
) -> dict[int, list[T]]:
    """For each length, up to its quota of distinct states, none overlapping another.

    `cut` makes a state of so many tokens from the start of a passage, if it can. Each passage draws
    a lot and the lowest lots win, so only the few that could still win are ever tokenized.
    """
    lots = random.Random(seed)
    held: dict[int, list[tuple[float, int, T]]] = {length: [] for length in quotas}  # heaps
    seen: set[T] = set()
    lengths = [length for length, quota in quotas.items() if quota]
    for number, (length, passage) in enumerate(_passages(documents, lengths, spare)):
        lot, heap = -lots.random(), held[length]
        full = len(heap) == quotas[length]
        if (full and lot < heap[0][0]) or (state := cut(passage, length)) is None or state in seen:
            continue
        seen.add(state)
        (heapq.heapreplace if full else heapq.heappush)(heap, (lot, number, state))
    return {
        length: [each[2] for each in sorted(heap, reverse=True)] for length, heap in held.items()
    }


def _passages(
    documents: Iterable[str], lengths: Sequence[int], spare: int
) -> Iterator[tuple[int, str]]:
    """Runs of words, for each length in turn. A word is a token or more, so they are enough."""
    words = {n: re.compile(rf"(?:\s*+\S{{1,16}}+){{1,{n + spare}}}") for n in lengths}
    turns = cycle(lengths)
    length = next(turns)
    for document in documents:
        position = 0
        while passage := words[length].match(document, position):
            yield length, passage.group()
            position, length = passage.end(), next(turns)
