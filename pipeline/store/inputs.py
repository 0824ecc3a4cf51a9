"""How a study's inputs are identified and shared out. Stored results rely on both for ever."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa

from pipeline.core.records import Pair

PAIR_COLUMNS = ["pair_id", "state", "target", "state_ids", "target_ids"]
_ROWS_AT_ONCE = 10_000


def pairs_in(
    table: pa.Table, cells: Mapping[str, str] | None = None, answers: str | None = None
) -> Iterator[Pair]:
    """`cells` gives the column for each name in a framing, and `answers` is a goal's column."""
    cells = cells or {}
    for start in range(0, len(table), _ROWS_AT_ONCE):
        part = table.slice(start, _ROWS_AT_ONCE)
        columns = [part[name].to_pylist() for name in PAIR_COLUMNS]
        if cells or answers:
            columns.append(map(tuple, part[answers].to_pylist()) if answers else [()] * len(part))
        if cells:
            texts = zip(*(part[column].to_pylist() for column in cells.values()), strict=True)
            columns.append(tuple(zip(cells, row, strict=True)) for row in texts)
        for row in zip(*columns, strict=True):
            yield Pair(*row)


def describe_pairs(
    table: pa.Table, cells: Mapping[str, str] | None = None, answers: str | None = None
) -> str:
    """Changes when a pair does, and not with the file's format or the columns that are not named.

    With named columns, it begins with what it would be without them.
    """
    digest, named = hashlib.sha256(), hashlib.sha256()
    for pair in pairs_in(table, cells, answers):
        digest.update(json.dumps([getattr(pair, name) for name in PAIR_COLUMNS]).encode())
        if cells or answers:
            named.update(json.dumps([pair.answers, pair.cells]).encode())
    plain = f"{len(table)} rows with digest {digest.hexdigest()[:16]}"
    return f"{plain}, named columns {named.hexdigest()[:16]}" if cells or answers else plain


def describe_texts(texts: dict[str, str]) -> str:
    """Likewise for a probe's texts, by id."""
    digest = hashlib.sha256(json.dumps(list((texts or {"": ""}).items())).encode())
    return f"{len(texts)} with digest {digest.hexdigest()[:16]}"


def rows_by_state(pairs: Iterable[Pair]) -> list[list[int]]:
    by_state: dict[object, list[int]] = defaultdict(list)
    for row, pair in enumerate(pairs):
        # With no state, or in other cells, pairs have no forward to share.
        state = tuple(pair.state_ids) if pair.state_ids else pair.state or row
        by_state[(state, pair.cells) if pair.cells else state].append(row)
    return list(by_state.values())


def rows_by_shard(states: Iterable[list[int]], size: int) -> list[list[int]]:
    """Each shard's rows. Those of one state stay together where they fit."""
    shards: list[list[int]] = [[]]
    for rows in states:
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            if len(shards[-1]) + len(part) > size:
                shards.append([])
            shards[-1] += part
    return shards
