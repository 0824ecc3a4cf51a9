"""The table of `reach universal`, in which one prompt serves all the pairs."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from pipeline.core.records import Claim
from pipeline.store.arm import Arm
from pipeline.store.due import Depth
from pipeline.store.kinds.kind import TableKind, claim_of, rows_where
from pipeline.store.kinds.outcomes import schema_of
from pipeline.store.kinds.sql import ARM_KEY, STATE_KEY, arms_of, curve_of

_OF_A_PROMPT = (
    "prompt",
    "prompt_ids",
    "prompt_length",
    "prompt_embeddings",
    "reached",
    "margin",
    "loss",
)
_SUMMARY = """
    SELECT model, precision, method, k, avg(reached::int) FILTER (split = 'train') AS train,
        avg(reached::int) FILTER (split = 'test') AS test, any_value(prompt) AS prompt
    FROM universal GROUP BY model, precision, method, k ORDER BY model, precision, method, k"""

_CURVE = curve_of(
    f"""SELECT {ARM_KEY} AS arm, split, k, {STATE_KEY} AS state, reached,
        error IS NOT NULL AS failed FROM internal.universal""",
    by="split",
    arms=f"({arms_of('internal.universal')})",
)


class Universal(TableKind):
    def asked(self, arm: Arm) -> Depth:
        """Its inputs are the lengths themselves."""
        return Depth(arm.budget)

    def settled(self, rows: pa.Table) -> pa.Table:
        """k means at most k, so a length takes a shorter one's prompt if that serves more."""
        best: list[dict[str, Any]] = []
        settled = []
        for _, group in groupby(rows.to_pylist(), itemgetter("k")):
            own = list(group)
            if served(own) < served(best):
                for row, shorter in zip(own, best, strict=True):
                    row |= {name: shorter[name] for name in _OF_A_PROMPT}
                    row["error"] = None if row["reached"] else row["error"]
            best = own
            settled += own
        return pa.Table.from_pylist(settled, rows.schema)


def served(rows: Iterable[dict[str, Any]]) -> int:
    return sum(row["split"] == "train" and row.get("reached", False) for row in rows)


def _claims(rows: ds.Dataset, misses: bool) -> Iterator[Claim]:
    """A soft prompt stands on just one row of its k, which need not be reached."""
    holders = rows_where(rows, ds.field("prompt_embeddings").is_valid())
    vectors = {row["k"]: row["prompt_embeddings"] for row in holders}
    wanted = (
        ds.field("margin").is_valid() & ds.field("error").is_null()
        if misses
        else ds.field("reached")
    )
    return (claim_of(row, vectors.get(row["k"])) for row in rows_where(rows, wanted))


UNIVERSAL = Universal(
    "universal",
    schema_of(
        "model parameters precision method prompt_kind goal pair_id state state_ids target "
        "target_ids k split prompt prompt_ids prompt_length prompt_embeddings reached margin loss "
        "passes seconds error"
    ),
    key="k",
    unit="lengths",
    claims=_claims,
    views={"curve_universal": _CURVE},
    summary=_SUMMARY,
)
