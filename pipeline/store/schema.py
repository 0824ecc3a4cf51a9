"""The columns of a study's tables, which docs/results.md explains."""

from collections.abc import Collection

import pyarrow as pa

# Further tables of a shard, each in a folder of its name, under the name of the shard's file.
COMPANIONS = ("traces",)
# Tables made from a study's pairs, under its goal and framing, and the commands that make them.
FOLLOW_UPS = {"calibration": "`reach calibrate`", "transfer": "`reach transfer`"}

_IDS = pa.list_(pa.int32())

OUTCOMES = pa.schema(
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

TRACES = pa.schema(
    [OUTCOMES.field(name) for name in ("model", "precision", "method", "pair_id", "k")]
    + [OUTCOMES.field(name) for name in ("passes", "loss", "margin")]
)

UNIVERSAL = pa.schema(
    [OUTCOMES.field(name) for name in ("model", "parameters", "precision", "method", "prompt_kind")]
    + [OUTCOMES.field(name) for name in ("goal", "pair_id", "state", "state_ids", "target")]
    + [OUTCOMES.field("target_ids"), OUTCOMES.field("k"), pa.field("split", pa.string())]
    + [OUTCOMES.field(name) for name in ("prompt", "prompt_ids", "prompt_length")]
    + [OUTCOMES.field(name) for name in ("prompt_embeddings", "reached", "margin", "loss")]
    + [OUTCOMES.field(name) for name in ("passes", "seconds", "error")]
)

TRANSFER = pa.schema(
    [pa.field(name, pa.string()) for name in ("source", "source_precision", "method")]
    + [OUTCOMES.field(name) for name in ("model", "precision", "pair_id", "state", "state_ids")]
    + [OUTCOMES.field(name) for name in ("target", "prompt", "prompt_ids")]
    + [pa.field(name, pa.bool_()) for name in ("needs_prompt", "holds")]
    + [pa.field(name, pa.float64()) for name in ("margin", "claimed_margin")]
    + [pa.field("replayed_as", pa.string()), OUTCOMES.field("error"), OUTCOMES.field("goal")]
)

# What an arm's prompts may hold, which its rows do not say. It is offered if any arm has a limit.
LIMITS = pa.schema(
    dict.fromkeys(("table_name", "model", "precision", "method"), pa.string())
    | dict.fromkeys(("echo", "overlap"), pa.bool_())
)


def input_column(columns: Collection[str]) -> str:
    """The column that says which of a shard's inputs a row belongs to."""
    if "split" in columns:  # One prompt serves all pairs, and is searched for length by length.
        return "k"
    return next(name for name in ("text_id", "state_id", "pair_id") if name in columns)
