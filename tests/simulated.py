"""Folders of results that no model made, in which a test decides what each pair took."""

import pyarrow as pa

from pipeline.core.files import StoragePath
from pipeline.store.arm import Arm
from pipeline.store.folder import PAIRS
from pipeline.store.inputs import PAIR_COLUMNS, describe_pairs
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.manifest import Manifest
from pipeline.store.results import Results
from pipeline.store.writer import Writer


def outcomes(least, lengths=(1, 2, 4), first=0, **columns):
    """A pair for each of `least`: the length of its shortest prompt, or None.

    A column may be a function of the pair's number and k.
    """
    rows = []
    for pair, length in enumerate(least, first):
        for k in (0, *lengths):
            reached = length is not None and length <= k
            ids = list(range(length if reached else k))
            row = {
                "model": "org/m",
                "parameters": 1000,
                "precision": "fp32",
                "method": "auto",
                "prompt_kind": "tokens",
                "pair_id": str(pair),
                "state_ids": [pair],
                "target_ids": [1],
                "k": k,
                "status": "reached" if reached else "not_found",
                "reached": reached,
                "prompt": "x" * len(ids),
                "prompt_ids": ids,
                "prompt_tokens": ["x"] * len(ids),
                "prompt_length": len(ids),
                "echo": False,
                "reached_as_text": reached,
                "passes": 1.0,
                "passes_to_reach": 1.0 + length if reached else None,
            }
            rows.append(row | {n: v(pair, k) if callable(v) else v for n, v in columns.items()})
    return rows


def table_of(rows):
    return pa.Table.from_pylist(rows, OUTCOMES.schema)


def store(folder, *arms, table="outcomes", shared=None, **pair_columns):
    """Each of the arms is its rows and its settings."""
    ids = list(dict.fromkeys(row["pair_id"] for rows, _ in arms for row in rows))
    blank = dict.fromkeys(PAIR_COLUMNS, pa.nulls(len(ids), pa.string()))
    pairs = pa.table(blank | {"pair_id": ids} | pair_columns)
    shared = {"pairs": describe_pairs(pairs), "shard_size": len(ids)} | (shared or {})
    records = [
        Arm(
            table=table,
            revision="-",
            **{name: rows[0][name] for name in ("model", "precision", "method")},
            settings={"name": "auto", "budget": 60, "echo": True} | settings,
            defaults={},
            shared=shared | {"lengths": sorted({row["k"] for row in rows} - {0})},
            shards=1,
            inputs=len({row["pair_id"] for row in rows}),
        )
        for rows, settings in arms
    ]
    writer = Writer(Results(StoragePath.of(folder)), Manifest(arms=tuple(records)), {PAIRS: pairs})
    writer.register()
    schema = (
        OUTCOMES.schema.append(pa.field("split", pa.string()))
        if table == "universal"
        else OUTCOMES.schema
    )
    for arm, (rows, _) in zip(records, arms, strict=True):
        writer.commit(arm, 0, pa.Table.from_pylist(rows, schema))
    return folder
