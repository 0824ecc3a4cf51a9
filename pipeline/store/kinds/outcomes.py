"""The table of `reach run`. docs/results.md has its columns, and analysis/views.py its views."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.dataset as ds

from pipeline.core.records import Claim
from pipeline.store.kinds.kind import TableKind, claim_of, rows_where

_IDS = pa.list_(pa.int32())

_SCHEMA = pa.schema(
    {
        "model": pa.string(),
        "parameters": pa.int64(),
        "precision": pa.string(),
        "method": pa.string(),
        "pair_id": pa.string(),
        "state": pa.string(),
        "state_ids": _IDS,
        "target": pa.string(),
        "target_ids": _IDS,
        "k": pa.int32(),
        "status": pa.string(),
        "reached": pa.bool_(),
        "prompt_kind": pa.string(),
        "prompt": pa.string(),
        "prompt_ids": _IDS,
        "prompt_tokens": pa.list_(pa.string()),
        "prompt_length": pa.int32(),
        "prompt_embeddings": pa.list_(pa.list_(pa.float32())),
        "margin": pa.float64(),
        "loss": pa.float64(),
        "base_rank": pa.int32(),
        "base_loss": pa.float64(),
        "echo": pa.bool_(),
        "reached_as_text": pa.bool_(),
        "passes": pa.float64(),
        "seconds": pa.float64(),
        "passes_to_reach": pa.float64(),
        "prompt_perplexity": pa.float64(),
        "soft_reached": pa.bool_(),
        "error": pa.string(),
        "goal": pa.string(),
        "answer": pa.string(),
        "base_output": pa.string(),
    }
)


def schema_of(names: str, **others: pa.DataType) -> pa.Schema:
    """A column has the type that it has in `outcomes`, or else that in `others`, or is text."""
    types = dict(zip(_SCHEMA.names, _SCHEMA.types, strict=True)) | others
    return pa.schema({name: types.get(name, pa.string()) for name in names.split()})


def _claims(rows: ds.Dataset, misses: bool) -> Iterator[Claim]:
    """Each prompt once, though it stands on the row of every k that allows it."""
    last = None
    for row in rows_where(rows, ds.field("margin").is_valid() if misses else ds.field("reached")):
        own = row["pair_id"], row["prompt_length"], row["prompt_ids"]
        is_whole = row["prompt_ids"] or row["prompt_embeddings"] or not row["prompt_length"]
        if is_whole and own != last:  # The vectors of a soft prompt that misses are not stored.
            yield claim_of(row, row["prompt_embeddings"])
            last = own


TRACES = TableKind("traces", schema_of("model precision method pair_id k passes loss margin"))
OUTCOMES = TableKind("outcomes", _SCHEMA, companions=(TRACES,), has_outcomes=True, claims=_claims)
