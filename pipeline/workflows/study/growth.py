"""A study's pairs are all that it has been given so far, in the order in which they joined it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.core.errors import InputError
from pipeline.core.records import Tokens
from pipeline.core.text import plain
from pipeline.pairs.columns import find_column
from pipeline.pairs.read import Pairs
from pipeline.store.arm import Addition
from pipeline.store.folder import PAIRS
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results

log = logging.getLogger(__name__)


def with_stored_pairs(given: Pairs, last: Addition, results: Results) -> tuple[Pairs, list[int]]:
    """The stored pairs and then the new ones, with the rows of those that are no longer given."""
    if len(given) >= last.rows and _first(given, last.rows).digest() == last.pairs:
        return given, []
    stored = _stored(given, last, results)
    contents = _contents(given), _contents(stored)
    if given.numbered:
        given = _with_stored_ids(given, stored, *contents, results)
    ids = given.table["pair_id"], stored.table["pair_id"]
    places = pc.index_in(ids[1], ids[0]).fill_null(-1).to_numpy()  # of each stored pair, as given
    if len(changed := np.flatnonzero((places >= 0) & (contents[0][places] != contents[1]))):
        raise _changed(given, int(places[changed[0]]), len(changed), results)
    absent, new = np.flatnonzero(places < 0), np.setdiff1d(np.arange(len(given)), places)
    if len(absent) == len(stored):
        raise InputError(
            f"{results.root.name} holds results for other pairs: {given.origin.name} has none of "
            "their ids. To add pairs, give them in one file with the earlier ones. For a new "
            "study, give another --out."
        )
    order = np.concatenate([places, new])
    order[absent] = len(given) + np.arange(len(absent))
    table = _stacked(given.table, stored.table.take(absent)).take(order)
    return replace(given, table=table.combine_chunks()), absent.tolist()


def with_stored_columns(table: pa.Table, results: Results) -> pa.Table:
    """With any of the user's columns that only the stored pairs have."""
    if not (data := results.read(PAIRS)):
        return table
    file = pq.ParquetFile(pa.BufferReader(data))
    for name in (n for n in file.schema_arrow.names if not find_column(table.column_names, [n])):
        stored = file.read(["pair_id", name])
        table = table.append_column(
            name, stored[name].take(pc.index_in(table["pair_id"], stored["pair_id"]))
        )
    return table


def never_begun(
    absent: list[int],
    pairs: Pairs,
    shards: Sequence[Sequence[int]],
    arms: Sequence[ArmProgress],
    results: Results,
) -> frozenset[int]:
    """Those of the rows that no arm has results for. They are taken back; the rest stay."""
    left = set(absent)
    for shard, progress in product(range(len(shards) if left else 0), arms):
        if not (rows := sorted(left.intersection(shards[shard]))):
            continue
        if shard in progress.damaged:
            left.difference_update(rows)
        elif shard in progress.stored and (file := results.shard_file(progress.arm.file(shard))):
            begun = set(file.read("pair_id")["pair_id"].to_pylist())
            ids = pairs.table["pair_id"].take(rows).to_pylist()
            left.difference_update(
                row for row, name in zip(rows, ids, strict=True) if name in begun
            )
    if staying := len(absent) - len(left):
        log.warning("Stored pairs that are no longer given, and stay in the study: %d.", staying)
    if left:
        log.warning(
            "Pairs that are no longer given, have no results and are left out: %d.", len(left)
        )
    return frozenset(left)


def _first(pairs: Pairs, rows: int) -> Pairs:
    return replace(pairs, table=pairs.table.slice(0, rows))


def _stored(given: Pairs, last: Addition, results: Results) -> Pairs:
    if data := results.read(PAIRS):
        stored = replace(given, table=pq.read_table(pa.BufferReader(data)).slice(0, last.rows))
        wanted = set(given.named.found_in(stored.table.column_names).values())
        if wanted <= set(stored.table.column_names) and stored.digest() == last.pairs:
            return stored
    raise InputError(
        f"{results.root.name} holds results for other pairs, or {PAIRS} is lost and they are now "
        f"in another order. It was given {last.pairs}. Give those first, in the order in which "
        "they were added, or give another --out."
    )


def _contents(pairs: Pairs) -> Tokens:
    """For each pair, a hash of all but its id."""
    texts = (repr(list(vars(pair).values())[1:]) for pair in pairs)
    return np.fromiter(map(hash, texts), np.int64, len(pairs))


def _with_stored_ids(
    given: Pairs, stored: Pairs, contents: Tokens, stored_contents: Tokens, results: Results
) -> Pairs:
    """A file with no ids may be in any order, so its pairs are known by what they hold."""
    keys = [pa.array(_numbered_repeats(each)) for each in (contents, stored_contents)]
    ids = stored.table["pair_id"].take(pc.index_in(*keys)).to_pylist()
    new = [row for row, name in enumerate(ids) if name is None]
    if new and len(ids) - len(new) < len(stored):
        raise _changed(given, new[0], len(new), results)
    taken = set(stored.table["pair_id"].to_pylist())
    free = (str(number) for number in count(len(stored)) if str(number) not in taken)
    for row, name in zip(new, free, strict=False):
        ids[row] = name
    return replace(given, table=given.table.set_column(0, "pair_id", pa.array(ids, pa.string())))


def _numbered_repeats(contents: Tokens) -> Tokens:
    """Tells a pair's second copy from its first."""
    order = contents.argsort(kind="stable")
    repeats = np.arange(len(order)) - contents[order].searchsorted(contents[order])
    numbered: Tokens = contents + repeats[order.argsort()]
    return numbered


def _changed(given: Pairs, row: int, count: int, results: Results) -> InputError:
    return InputError(
        f"{given.origin.where(row)}: this pair has changed since {results.root.name} stored its "
        f"results (pairs like this: {count:,}). Undo the change, and add the new text as a further "
        "pair, or give another --out."
    )


def _stacked(given: pa.Table, absent: pa.Table) -> pa.Table:
    """In the given file's columns. One whose type has changed gets a type that holds both."""
    columns = []
    for name in given.column_names:
        found = find_column(absent.column_names, [name])
        parts = [
            pa.table({name: given[name]}),
            pa.table({name: absent[found] if found else pa.nulls(len(absent))}),
        ]
        try:
            columns.append(pa.concat_tables(parts, promote_options="permissive")[name])
        except pa.ArrowException:
            cells = (cell for part in parts for cell in part[name].to_pylist())
            columns.append(
                pa.array(
                    [c if c is None or isinstance(c, str) else json.dumps(plain(c)) for c in cells]
                )
            )
    return pa.table(columns, given.column_names)
