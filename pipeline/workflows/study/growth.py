"""A study's pairs are all that it has been given so far, in the order in which they joined it."""

import logging
from dataclasses import replace
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.core.errors import InputError
from pipeline.core.records import Tokens
from pipeline.pairs.parse import Pairs
from pipeline.store.folder import PAIRS
from pipeline.store.manifest import Addition
from pipeline.store.results import Results

log = logging.getLogger(__name__)


def with_stored_pairs(given: Pairs, last: Addition, results: Results) -> Pairs:
    """The stored pairs, and then those of the given ones that are new."""
    if len(given) >= last.rows and _first(given, last.rows).digest() == last.pairs:
        return given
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
    if len(absent):
        log.warning(
            "Stored pairs that are no longer given, and stay in the study: %d.", len(absent)
        )
    order = np.concatenate([places, new])
    order[absent] = len(given) + np.arange(len(absent))
    table = _stacked(given.table, stored.table.take(absent)).take(order)
    return replace(given, table=table.combine_chunks())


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
    """The user's own columns are the given file's."""
    columns = [_as(absent, field) for field in given.schema]
    return pa.concat_tables([given, pa.table(columns, schema=given.schema)])


def _as(table: pa.Table, field: pa.Field) -> pa.ChunkedArray | pa.Array:
    try:
        return table[field.name].cast(field.type)
    except (KeyError, pa.ArrowException):
        return pa.nulls(len(table), field.type)
