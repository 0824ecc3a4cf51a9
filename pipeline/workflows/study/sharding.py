"""How a study is cut into shards, which are files, and a shard into units, which workers take."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.core.records import Pair
from pipeline.models.architectures import rough_parameters
from pipeline.pairs.read import Pairs
from pipeline.store.arm import Addition
from pipeline.store.inputs import rows_by_shard, rows_by_state

_FEWEST_SHARDS, _SMALLEST, _LARGEST, _LARGEST_FOR_ONE_STATE = 16, 16, 256, 1024
_TOKENS_PER_PAIR, _LARGEST_FOR_A_BATCH = 64, 1024
# What a worker can afford to lose: a few minutes' arithmetic, on a CPU and on a GPU.
_OPERATIONS_IN_A_UNIT = {False: 3e13, True: 3e16}


def cut_into_shards(
    pairs: Pairs, earlier: Sequence[Addition], size: int | None, batch_tokens: int | None = None
) -> tuple[tuple[Addition, ...], list[Sequence[int]]]:
    """Each shard's rows. Pairs of one state stay together where they fit.

    Pairs beyond the `earlier` additions make another. A study whose study.json is lost must get
    the same answer.
    """
    additions, start = list(earlier), 0
    shards: list[Sequence[int]] = []
    for index, end in enumerate(dict.fromkeys([*(each.rows for each in earlier), len(pairs)])):
        states = rows_by_state(replace(pairs, table=pairs.table[start:end]))
        if index == len(additions):
            size = size or _usual_size(states, batch_tokens)
            additions.append(Addition(rows=end, pairs=pairs.digest(), shard_size=size))
        own = rows_by_shard(states, additions[index].shard_size)
        shards += [[start + row for row in rows] for rows in own] if start else own
        start = end
    return tuple(additions), shards


def cut_into_units(
    pairs: Sequence[Pair], config: Any, longest: int, passes: float, on_gpu: bool
) -> list[list[int]]:
    """Runs of whole states, for a search of about so many `passes` on a model of this `config`."""
    most = _OPERATIONS_IN_A_UNIT[on_gpu] / (2 * rough_parameters(config) * max(passes, 1))  # tokens
    units: list[list[int]] = []
    room = 0.0
    for rows in rows_by_state(pairs):
        tokens = sum(longest + pairs[row].rough_tokens for row in rows)
        if tokens > room or not units:
            units.append([])
            room = most
        units[-1] += rows
        room -= tokens
    return units


def _usual_size(states: list[list[int]], batch_tokens: int | None) -> int:
    size = min(max(sum(map(len, states)) // _FEWEST_SHARDS, _SMALLEST), _LARGEST)
    size = max(size, min(max(map(len, states)), _LARGEST_FOR_ONE_STATE))
    # On a CPU each shard runs alone, so it must be able to fill a batch that was asked for.
    return max(size, min((batch_tokens or 0) // _TOKENS_PER_PAIR, _LARGEST_FOR_A_BATCH))
