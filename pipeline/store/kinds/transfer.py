"""The table of `reach transfer`: an arm's shortest prompts, replayed under another model."""

from collections.abc import Hashable

import pyarrow as pa

from pipeline.store.arm import Arm
from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.outcomes import OUTCOMES, schema_of
from pipeline.store.kinds.sql import STATE_KEY, resampled, with_interval

# A source with no pair to count still has its row.
_SIDES = "condition, source, source_precision, model, precision, method, goal"
_MATRIX = f"""
    WITH chosen AS (
        SELECT {_SIDES}, {STATE_KEY} AS state, holds::int AS value
        FROM internal.transfer WHERE needs_prompt AND error IS NULL
    ), {resampled(_SIDES, "share_interval")}
    SELECT condition, source, source_precision, model, precision, method,
        coalesce(pairs, 0) AS pairs, coalesce(states, 0) AS states, coalesce(total, 0) AS held,
        total / pairs AS share, ends[1] AS share_low, ends[2] AS share_high, errors, goal
    FROM (SELECT {_SIDES}, count(error) AS errors FROM internal.transfer GROUP BY ALL)
    LEFT JOIN resampled USING ({_SIDES}) ORDER BY {_SIDES}"""
_SUMMARY = f"""
    SELECT source, source_precision AS "found in", method, model, precision, pairs, held,
        {with_interval("share")} AS share
    FROM transfer_matrix"""


class Transfer(TableKind):
    def tie(self, arm: Arm) -> Hashable:
        """Its model is the one that replays. Its method names the arm that found the prompts."""
        return (
            arm.method if arm.table == self.name else f"{arm.model}, {arm.precision}, {arm.method}"
        )


TRANSFER = Transfer(
    "transfer",
    schema_of(
        "source source_precision method model precision pair_id state state_ids target prompt "
        "prompt_ids needs_prompt holds margin claimed_margin replayed_as error goal",
        needs_prompt=pa.bool_(),
        holds=pa.bool_(),
        claimed_margin=pa.float64(),
    ),
    unit="prompts",
    command="`reach transfer`",
    views={"transfer_matrix": _MATRIX},
    summary=_SUMMARY,
    heading="Of the pairs that need a prompt on both sides, those whose prompt held (95% interval)",
    source=OUTCOMES,
)
